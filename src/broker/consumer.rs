//! Taking deliveries from one queue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use lapin::Channel;
use lapin::options::{BasicCancelOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::ShortString;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::acks::{OpenTags, Settlement, settle_all};
use super::connect::{Connection, Connector, Transport};
use super::declaration::Declaration;
use super::delays::delay_prefix;
use super::delivery::{Delivery, Source};
use super::envelope::Received;
use super::error::{BrokerError, in_time};
use super::queue::Queue;
use super::subscriptions::{Event, Subscriptions};
use super::topology::{ACK_TIMEOUT_MS, CONSUMER_TIMEOUT, look_up};
use super::values::{self, integer, short};

/// While deliveries are on their way, how often we look whether the queue has run empty, and for how
/// long at most.
const FILL_POLL: Duration = Duration::from_millis(5);
const FILL_PATIENCE: Duration = Duration::from_secs(2);

/// A channel, with the task that settles its deliveries.
struct SettledChannel {
    channel: Channel,
    source: Arc<Source>,
    settler: AbortOnDropHandle<lapin::Result<()>>,
}

impl SettledChannel {
    async fn open(
        connection: &Connection,
        queue: &Queue,
        declaration: &Declaration,
    ) -> Result<Self, BrokerError> {
        let channel = connection.channel().await?;
        let (settlements, unsent) = mpsc::unbounded_channel();
        static LAST_SERIAL: AtomicU64 = AtomicU64::new(0);
        let source = Source {
            serial: LAST_SERIAL.fetch_add(1, Ordering::Relaxed),
            status: channel.status().clone(),
            settlements,
            delay_prefix: delay_prefix(&queue.name),
            keeps_rejected: declaration.dead_letters_to(&queue.dead_name),
            deliveries_before_copy: super::delivery_limit::deliveries_before_copy(declaration),
        };
        let settler = AbortOnDropHandle::new(tokio::spawn(settle_all(channel.clone(), unsent)));
        Ok(Self { channel, source: Arc::new(source), settler })
    }

    fn tell(&self, settlement: Settlement) {
        let _ = self.source.settlements.send(settlement);
    }

    /// Sends no settlement until it is told a window. Returns what has been sent.
    async fn hold(&self) -> Result<OpenTags, BrokerError> {
        let (answer, sent) = oneshot::channel();
        self.tell(Settlement::Hold(answer));
        in_time(sent.map_err(|_| BrokerError::ConsumerEnded)).await
    }
}

/// A connection that consumes one queue. It takes nothing until it is given a window.
pub(crate) struct Consumer {
    queue: Arc<Queue>,
    declaration: Declaration,
    pub(super) connection: Arc<Connection>,
    open: SettledChannel,
    events: Subscriptions,
    /// Deliveries that were read while the window changed, and are not yet given out.
    arrived: VecDeque<Delivery>,
    subscription: Option<ShortString>,
    window: u16,
    /// The answer to the last cancel, unless it has been seen.
    cancelling: Option<BoxFuture<'static, lapin::Result<()>>>,
    lifts_ack_timeout: bool,
    /// Its subscription stays though its window is 0, and what arrives is left unread.
    is_stopped: bool,
}

impl Consumer {
    /// Connects, and declares the queue if it is missing.
    pub(super) async fn open(
        connector: &Connector,
        queue: &Arc<Queue>,
    ) -> Result<Self, BrokerError> {
        let relayed = queue.needs_relay.load(Ordering::Relaxed);
        let transport = if relayed { Transport::Relayed } else { Transport::Direct };
        Self::on(connector.connect(&queue.name, transport).await?.into(), queue).await
    }

    /// A consumer of another queue on the same connection.
    pub(super) async fn beside(&mut self, queue: &Arc<Queue>) -> Result<Self, BrokerError> {
        Self::on(self.connection.clone(), queue).await
    }

    async fn on(connection: Arc<Connection>, queue: &Arc<Queue>) -> Result<Self, BrokerError> {
        queue.ensure(&connection).await?;
        let declaration = queue.declaration(&connection).await?;
        if declaration.kind() == Some("stream") {
            connection.close().await;
            return Err(BrokerError::Stream(queue.name.clone()));
        }
        Ok(Self {
            open: SettledChannel::open(&connection, queue, &declaration).await?,
            // Older brokers ignore it on a classic queue, and 4.3 refuses it.
            lifts_ack_timeout: declaration.kind() != Some("classic"),
            queue: queue.clone(),
            declaration,
            connection,
            events: Subscriptions::default(),
            arrived: VecDeque::new(),
            subscription: None,
            window: 0,
            cancelling: None,
            is_stopped: false,
        })
    }

    /// True on a queue with a single active consumer. The broker starts the next consumer as soon
    /// as we cancel, though our jobs still run. So the first window stays until `close`, and later
    /// ones only stop and start `next`.
    pub fn has_fixed_window(&self) -> bool {
        self.declaration.has_single_active_consumer()
    }

    /// Lets the broker send this many deliveries, on top of those that we hold; 0 stops it.
    pub async fn set_window(&mut self, window: u16) -> Result<(), BrokerError> {
        if self.has_fixed_window() && self.subscription.is_some() {
            self.is_stopped = window == 0;
            return Ok(());
        }
        self.resubscribe(window).await.inspect_err(|error| self.learn_from(error))
    }

    /// A subscription keeps the prefetch that it began with, so it is replaced.
    async fn resubscribe(&mut self, window: u16) -> Result<(), BrokerError> {
        // An ack would let the broker send more to the old subscription, and take it back at the cancel.
        let settled = self.open.hold().await?;
        // A quorum queue deals its messages out to two subscriptions in no common order. Any other
        // queue may be auto-delete, and would not survive a moment without one.
        let cancels_first = window > 0 && self.declaration.is_quorum();
        if cancels_first && self.subscription.is_some() {
            self.await_deliveries_on_their_way(&settled).await?;
        }
        let mut old = self.subscription.take();
        let is_first = old.is_none();
        if cancels_first {
            self.cancel(old.take());
            if let Some(cancelling) = self.cancelling.take() {
                in_time(cancelling).await?;
            }
        }
        if window > 0 {
            match self.subscribe(window).await {
                // Only a first subscription meets this, so the closed channel had no deliveries.
                Err(error) if error.refuses_consumer_timeout() && is_first => {
                    self.lifts_ack_timeout = false;
                    self.open =
                        SettledChannel::open(&self.connection, &self.queue, &self.declaration)
                            .await?;
                    self.subscribe(window).await?;
                }
                subscribed => subscribed?,
            }
        }
        self.cancel(old);
        self.window = window;
        self.open.tell(Settlement::Window(window));
        Ok(())
    }

    /// A quorum queue takes back the deliveries that a cancel overtakes, and puts them behind any that
    /// it took back before. So we cancel only when none can come, or when the queue has none to pass them.
    async fn await_deliveries_on_their_way(
        &mut self,
        settled: &OpenTags,
    ) -> Result<(), BrokerError> {
        let deadline = Instant::now() + FILL_PATIENCE;
        while !self.events.is_full(self.window, settled)
            && Instant::now() < deadline
            && self.may_have_more().await
        {
            timeout(FILL_POLL, self.read_until_full(settled)).await.unwrap_or(Ok(()))?;
        }
        Ok(())
    }

    /// Cancel safe.
    async fn read_until_full(&mut self, settled: &OpenTags) -> Result<(), BrokerError> {
        while !self.events.is_full(self.window, settled) {
            let delivery = self.read().await?;
            self.arrived.extend(delivery);
        }
        Ok(())
    }

    async fn may_have_more(&mut self) -> bool {
        // A queue whose leader does not answer in time counts nothing, not even us.
        matches!(
            look_up(&self.connection, &self.queue.name).await,
            Ok(Some(queue)) if queue.message_count() > 0 || queue.consumer_count() == 0
        )
    }

    /// Sends the cancel now, and does not wait: its answer comes behind all the deliveries that are on
    /// their way. If it fails, the channel closes.
    fn cancel(&mut self, subscription: Option<ShortString>) {
        let Some(subscription) = subscription else { return };
        let channel = self.open.channel.clone();
        let mut cancelling =
            async move { channel.basic_cancel(subscription, BasicCancelOptions::default()).await }
                .boxed();
        self.cancelling = (&mut cancelling).now_or_never().is_none().then_some(cancelling);
    }

    async fn subscribe(&mut self, window: u16) -> Result<(), BrokerError> {
        let channel = &self.open.channel;
        in_time(channel.basic_qos(window, BasicQosOptions::default())).await?;
        let ack_timeout =
            self.lifts_ack_timeout.then(|| (CONSUMER_TIMEOUT, integer(ACK_TIMEOUT_MS)));
        let (queue, options) = (short(&self.queue.name), BasicConsumeOptions::default());
        let deliveries =
            in_time(channel.basic_consume(queue, short(""), options, values::table(ack_timeout)))
                .await?;
        self.subscription = Some(deliveries.tag());
        self.events.add(deliveries);
        Ok(())
    }

    /// When a node of a cluster crashes, a quorum queue takes deliveries back only from those of the
    /// node's channels that have a subscription. It finds the others when its leader next moves.
    pub fn may_strand_deliveries(&self) -> bool {
        let is_resizing = self.window > 0;
        let holds_deliveries = Arc::strong_count(&self.open.source) > 1;
        self.declaration.is_quorum()
            && self.subscription.is_none()
            && (is_resizing || holds_deliveries)
    }

    pub fn check(&self) -> Result<(), BrokerError> {
        if self.open.channel.status().connected() {
            Ok(())
        } else {
            Err(BrokerError::ConsumerEnded)
        }
    }

    /// The next delivery. After an error the consumer is of no more use. Cancel safe.
    pub async fn next(&mut self) -> Result<Delivery, BrokerError> {
        if let Some(delivery) = self.arrived.pop_front() {
            return Ok(delivery);
        }
        while !self.is_stopped {
            if let Some(delivery) = self.read().await? {
                return Ok(delivery);
            }
        }
        std::future::pending().await
    }

    /// `None` at the end of a subscription that we cancelled. Cancel safe.
    async fn read(&mut self) -> Result<Option<Delivery>, BrokerError> {
        match self.events.next().await {
            Event::Delivery(delivery) => {
                let delivery = (*delivery).map_err(BrokerError::from);
                Ok(Some(self.wrap(delivery.inspect_err(|error| self.learn_from(error))?)))
            }
            Event::Ended(tag) if Some(&tag) == self.subscription.as_ref() => {
                Err(BrokerError::ConsumerEnded)
            }
            Event::Ended(_) => Ok(None),
        }
    }

    fn learn_from(&self, error: &BrokerError) {
        if matches!(error, BrokerError::Unreadable) {
            self.queue.needs_relay.store(true, Ordering::Relaxed);
        }
    }

    fn wrap(&self, delivery: lapin::message::Delivery) -> Delivery {
        let (tag, redelivered) = (delivery.delivery_tag, delivery.redelivered);
        let relay = self.connection.relay.as_ref();
        let unparsed = relay.and_then(|relay| relay.take_unparsed(self.open.channel.id(), tag));
        let mut received = Received::new(delivery, unparsed);
        if received.message.trail.place.is_some() && !self.queue.has_places {
            Arc::get_mut(&mut received.message).into_iter().for_each(|it| it.trail.place = None);
        }
        Delivery::new(received, tag, redelivered, self.open.source.clone())
    }

    /// Sends what is settled, and closes. The broker takes back the rest.
    pub async fn close(self) {
        self.close_channel().await.close().await;
    }

    pub(super) async fn close_channel(self) -> Arc<Connection> {
        self.open.tell(Settlement::Close);
        let SettledChannel { channel, settler, .. } = self.open;
        let _ = timeout(Duration::from_secs(1), async {
            let _ = settler.await;
            // The broker confirms a channel's close only after it has taken the acks before it.
            channel.close(200, "closing".into()).await
        })
        .await;
        self.connection
    }
}
