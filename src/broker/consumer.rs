//! Taking deliveries from one queue.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};
use lapin::options::{BasicCancelOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::ShortString;
use lapin::{Channel, ChannelStatus, Connection};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::acks::{Settlement, settle_all};
use super::envelope::Received;
use super::topology::ACK_TIMEOUT_MS;
use super::values::{self, integer, short};
use super::{Broker, BrokerError, connect, in_time};
use crate::job::Message;

/// What a delivery needs of the channel that it came on.
struct Link {
    status: ChannelStatus,
    settlements: mpsc::UnboundedSender<Settlement>,
}

/// The channel that a delivery came on.
#[derive(Clone)]
pub(crate) struct Origin(Arc<Link>);

impl Origin {
    /// False once it has closed: its deliveries can no longer be acked, and will be delivered again.
    pub fn is_current(&self) -> bool {
        !self.0.settlements.is_closed() && self.0.status.connected()
    }
}

/// A message that the broker holds for us until it is settled. Dropping it hands it back.
pub(crate) struct Delivery {
    pub(super) received: Received,
    redelivered: bool,
    settlement: Settlement,
    tag: u64,
    origin: Origin,
}

impl Delivery {
    pub fn message(&self) -> &Arc<Message> {
        &self.received.message
    }

    pub fn tag(&self) -> u64 {
        self.tag
    }

    pub fn is_redelivered(&self) -> bool {
        self.redelivered
    }

    /// How often a quorum queue has delivered it before.
    pub fn earlier_deliveries(&self) -> u32 {
        if self.redelivered { self.received.headers().count("x-delivery-count") } else { 0 }
    }

    pub fn header_bytes(&self) -> usize {
        self.received.headers().size()
    }

    pub fn origin(&self) -> Origin {
        self.origin.clone()
    }

    pub fn is_current(&self) -> bool {
        self.origin.is_current()
    }

    /// Becomes `heir`, a later delivery of the same message.
    pub fn pass_to(&mut self, mut heir: Self) {
        heir.received.given_id = self.received.given_id.take();
        *self = heir;
    }

    /// Sets the message id of its copies, if it has none.
    pub fn give_id(&mut self, id: Arc<str>) {
        self.received.given_id = Some(id);
    }

    pub fn ack(mut self) {
        self.settlement = Settlement::Ack(self.tag);
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        let _ = self.origin.0.settlements.send(self.settlement);
    }
}

enum Event {
    Delivery(Box<lapin::Result<lapin::message::Delivery>>),
    Ended(ShortString),
}

/// A connection that consumes one queue. It takes nothing until it is given a window.
pub(crate) struct Consumer {
    queue: ShortString,
    connection: Connection,
    channel: Channel,
    link: Arc<Link>,
    settler: AbortOnDropHandle<lapin::Result<()>>,
    /// The current subscription, and any cancelled ones that are not yet read to their end.
    events: SelectAll<BoxStream<'static, Event>>,
    subscription: Option<ShortString>,
}

impl Broker {
    /// Connects, and declares the queue if it is missing.
    pub async fn consumer(&self, queue: &str) -> Result<Consumer, BrokerError> {
        let connection = self.connector.connect(queue).await?;
        self.queue(queue)?.ensure(&connection).await?;
        let channel = in_time(connection.create_channel()).await?;
        let (settlements, unsent) = mpsc::unbounded_channel();
        Ok(Consumer {
            queue: short(queue),
            link: Arc::new(Link { status: channel.status().clone(), settlements }),
            settler: AbortOnDropHandle::new(tokio::spawn(settle_all(channel.clone(), unsent))),
            connection,
            channel,
            events: SelectAll::new(),
            subscription: None,
        })
    }
}

impl Consumer {
    /// Lets the broker send this many deliveries, on top of those that we hold; 0 stops it.
    pub async fn set_window(&mut self, window: u16) -> Result<(), BrokerError> {
        // A subscription keeps the prefetch that it began with, so it is replaced. The new one comes
        // first: an auto-delete queue would not survive a moment without any.
        let old = self.subscription.take();
        let _ = self.link.settlements.send(Settlement::Window(window));
        if window > 0 {
            in_time(self.channel.basic_qos(window, BasicQosOptions::default())).await?;
            let arguments = values::table([("x-consumer-timeout", integer(ACK_TIMEOUT_MS))]);
            let subscribing = self.channel.basic_consume(
                self.queue.clone(),
                short(""),
                BasicConsumeOptions::default(),
                arguments,
            );
            let deliveries = in_time(subscribing).await?;
            let ended =
                stream::iter([Event::Ended(self.subscription.insert(deliveries.tag()).clone())]);
            self.events.push(
                deliveries.map(|delivery| Event::Delivery(delivery.into())).chain(ended).boxed(),
            );
        }
        let Some(old) = old else { return Ok(()) };
        in_time(self.channel.basic_cancel(old, BasicCancelOptions::default())).await
    }

    pub fn check(&self) -> Result<(), BrokerError> {
        if self.link.status.connected() { Ok(()) } else { Err(BrokerError::ConsumerEnded) }
    }

    /// The next delivery. After an error the consumer is of no more use. Cancel safe.
    pub async fn next(&mut self) -> Result<Delivery, BrokerError> {
        loop {
            match self.events.next().await {
                Some(Event::Delivery(delivery)) => return Ok(self.wrap((*delivery)?)),
                Some(Event::Ended(tag)) if Some(&tag) == self.subscription.as_ref() => {
                    return Err(BrokerError::ConsumerEnded);
                }
                Some(Event::Ended(_)) => {}
                None => std::future::pending().await,
            }
        }
    }

    fn wrap(&self, delivery: lapin::message::Delivery) -> Delivery {
        Delivery {
            received: Received::new(delivery.data, delivery.properties, &delivery.routing_key),
            redelivered: delivery.redelivered,
            settlement: Settlement::Requeue(delivery.delivery_tag),
            tag: delivery.delivery_tag,
            origin: Origin(self.link.clone()),
        }
    }

    /// Sends what is settled, and closes. The broker takes back the rest.
    pub async fn close(self) {
        let _ = self.link.settlements.send(Settlement::Close);
        let _ = tokio::time::timeout(std::time::Duration::from_secs(1), async {
            let _ = self.settler.await;
            // The broker confirms a channel's close only after it has taken the acks before it.
            self.channel.close(200, "closing".into()).await
        })
        .await;
        connect::close(&self.connection).await;
    }
}
