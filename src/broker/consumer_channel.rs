//! One channel of a consumer: its subscriptions, and the task that settles its deliveries.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::OptionFuture;
use lapin::Channel;
use lapin::options::{BasicCancelOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::ShortString;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::acks::{Settlement, settle_all};
use super::connect::Connection;
use super::declaration::Declaration;
use super::delays::delay_prefix;
use super::delivery::{Delivery, DeliveryPurpose, Source};
use super::delivery_limit::deliveries_before_copy;
use super::envelope::Received;
use super::error::{BrokerError, in_time};
use super::hand_back_order::{HandedBack, nacks_for_order, send_nacks};
use super::queue::Queue;
use super::subscriptions::Subscriptions;
use super::topology::{ACK_TIMEOUT_MS, CONSUMER_TIMEOUT};
use super::values::{self, integer, short};

pub(super) struct ConsumerChannel {
    connection: Arc<Connection>,
    queue: Arc<Queue>,
    channel: Channel,
    source: Arc<Source>,
    /// It is taken when the channel closes.
    settler: Option<AbortOnDropHandle<lapin::Result<Vec<HandedBack>>>>,
    subscriptions: Subscriptions,
    /// The tags of the subscriptions that are not cancelled.
    tags: Vec<ShortString>,
    /// The sum of their prefetches.
    window: usize,
    /// What the deliveries that arrive from now on are for.
    pub purpose: DeliveryPurpose,
}

/// The priority of the subscription that widens a window of this size.
///
/// The broker serves subscriptions of one priority in turn, so a replica that has more of them would get
/// more jobs. Instead every replica's narrow window is filled before any replica's wider one.
fn priority_beyond(window: usize) -> Option<i64> {
    window.checked_ilog2().map(|doublings| -1 - i64::from(doublings))
}

impl ConsumerChannel {
    /// `closing` is cancelled once nobody has time to wait long for its acks to be safe.
    pub async fn open(
        connection: &Arc<Connection>,
        queue: &Arc<Queue>,
        declaration: &Declaration,
        closing: CancellationToken,
    ) -> Result<Self, BrokerError> {
        let channel = connection.channel().await?;
        let (settlements, unsent) = mpsc::unbounded_channel();
        static LAST_SERIAL: AtomicU64 = AtomicU64::new(0);
        let source = Source {
            serial: LAST_SERIAL.fetch_add(1, Ordering::Relaxed),
            status: channel.status().clone(),
            settlements,
            unsettled: TaskTracker::new(),
            held_bytes: 0.into(),
            delay_prefix: delay_prefix(&queue.name),
            keeps_rejected: declaration.dead_letters_to(&queue.dead_name),
            deliveries_before_copy: deliveries_before_copy(declaration),
        };
        // A tracker can be waited for only once it is closed, and it still counts after that.
        source.unsettled.close();
        let settling = settle_all(channel.clone(), unsent, closing);
        Ok(Self {
            connection: connection.clone(),
            queue: queue.clone(),
            channel,
            source: Arc::new(source),
            settler: Some(AbortOnDropHandle::new(tokio::spawn(settling))),
            subscriptions: Subscriptions::default(),
            tags: Vec::new(),
            window: 0,
            purpose: DeliveryPurpose::Run,
        })
    }

    pub fn window(&self) -> usize {
        self.window
    }

    pub fn subscriptions(&self) -> usize {
        self.tags.len()
    }

    pub fn held_bytes(&self) -> usize {
        self.source.held_bytes.load(Ordering::Relaxed)
    }

    pub fn is_open(&self) -> bool {
        self.channel.status().connected()
    }

    /// Counts the deliveries that have been read and are not yet settled.
    pub fn unsettled(&self) -> TaskTracker {
        self.source.unsettled.clone()
    }

    pub fn tell(&self, settlement: Settlement) {
        let _ = self.source.settlements.send(settlement);
    }

    /// A subscription keeps the prefetch that it began with, so this adds one for the difference.
    pub async fn widen(
        &mut self,
        window: usize,
        lifts_ack_timeout: bool,
    ) -> Result<(), BrokerError> {
        let prefetch = u16::try_from(window - self.window).unwrap_or(u16::MAX);
        in_time(self.channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
        let ack_timeout = lifts_ack_timeout.then(|| (CONSUMER_TIMEOUT, integer(ACK_TIMEOUT_MS)));
        let priority = priority_beyond(self.window).map(|it| ("x-priority", integer(it)));
        let arguments = values::table(ack_timeout.into_iter().chain(priority));
        // RabbitMQ 3 takes a channel's deliveries back in the order of its subscriptions' tags.
        let tag = short(&format!("leasehold-{:05}", self.tags.len()));
        let (queue, options) = (short(&self.queue.name), BasicConsumeOptions::default());
        let subscribing = self.channel.basic_consume(queue, tag.clone(), options, arguments);
        self.subscriptions.add(in_time(subscribing).await?);
        self.tags.push(tag);
        self.window = window;
        self.tell(Settlement::Window(window));
        Ok(())
    }

    /// The top of `consumer.rs` says why this is avoided on a quorum queue.
    pub async fn cancel_subscriptions(&mut self) -> Result<(), BrokerError> {
        while let Some(tag) = self.tags.pop() {
            in_time(self.channel.basic_cancel(tag, BasicCancelOptions::default())).await?;
        }
        Ok(())
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Result<Delivery, BrokerError> {
        loop {
            match self.subscriptions.next().await {
                Some(delivery) => return Ok(self.wrap(delivery?)),
                None if self.tags.is_empty() => {}
                None => return Err(BrokerError::ConsumerEnded),
            }
        }
    }

    fn wrap(&self, delivery: lapin::message::Delivery) -> Delivery {
        let (tag, redelivered) = (delivery.delivery_tag, delivery.redelivered);
        let relay = self.connection.relay.as_ref();
        relay.inspect(|relay| relay.note_read(delivery.data.len()));
        let unparsed = relay.and_then(|relay| relay.take_unparsed(self.channel.id(), tag));
        let mut received = Received::new(delivery, unparsed);
        if received.message.own_headers.place.is_some() && !self.queue.has_places {
            Arc::get_mut(&mut received.message)
                .into_iter()
                .for_each(|it| it.own_headers.place = None);
        }
        let mut delivery =
            Delivery::new(received, tag, redelivered, self.purpose, self.source.clone());
        delivery.subscription = self.subscriptions.last_subscription();
        delivery
    }

    /// Sends what is settled, and closes. The last acks make room for more deliveries, which are
    /// passed to `arrived` and can no longer be settled. With `keeps_order`, the queue gets what was
    /// handed back in the order in which it came.
    pub async fn close(mut self, keeps_order: bool, arrived: impl Fn(Delivery)) {
        self.tell(Settlement::Close);
        self.purpose = DeliveryPurpose::HandBack;
        let (channel, settler) = (self.channel.clone(), OptionFuture::from(self.settler.take()));
        let mut last = Vec::new();
        let note_last = |delivery: Delivery| {
            last.push(delivery.as_handed_back());
            arrived(delivery);
        };
        if let Some(Ok(Ok(kept))) = self.read_during(settler, note_last).await
            && keeps_order
            && let nacks @ [_, ..] = &nacks_for_order([kept, last].concat())[..]
            && self.cancel_subscriptions().await.is_ok()
        {
            let _ = send_nacks(&channel, nacks).await;
        }
        // The broker confirms a channel's close only after it has taken the acks before it.
        let _ = self.read_during(channel.close(200, "closing".into()), arrived).await;
    }

    /// Passes on what arrives once the settler takes nothing more, until `work` is done.
    async fn read_during<T>(
        &mut self,
        work: impl Future<Output = T>,
        mut arrived: impl FnMut(Delivery),
    ) -> T {
        let reading = async {
            self.source.settlements.closed().await;
            while let Ok(delivery) = self.next().await {
                arrived(delivery);
            }
            std::future::pending().await
        };
        tokio::select! { biased; never = reading => never, done = work => done }
    }
}
