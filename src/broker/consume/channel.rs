//! One channel of a consumer: its subscriptions, and the task that settles its deliveries.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::future::OptionFuture;
use lapin::Channel;
use lapin::options::{BasicConsumeOptions, BasicQosOptions};
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::types::ShortString;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::delivery::{ChannelContext, Delivery, DeliveryPurpose};
use super::hand_back_order::{HandedBack, cancel_and_nack_to_keep_order, cancel_subscriptions};
use super::settler::{SettlerRequest, settle_all};
use super::subscriptions::Subscriptions;
use crate::broker::connection::connect::Connection;
use crate::broker::error::{BrokerError, with_timeout};
use crate::broker::inspect::delivery_limit::deliveries_before_copy;
use crate::broker::message::incoming::IncomingMessage;
use crate::broker::message::values::{self, integer, short_string};
use crate::broker::queues::declaration::Declaration;
use crate::broker::queues::delays::delay_prefix;
use crate::broker::queues::topology::{ACK_TIMEOUT_MS, CONSUMER_TIMEOUT};
use crate::broker::queues::work_queue::WorkQueue;

pub(super) struct ConsumerChannel {
    connection: Arc<Connection>,
    queue: Arc<WorkQueue>,
    channel: Channel,
    pub context: Arc<ChannelContext>,
    /// `close` takes the settler.
    settler: Option<AbortOnDropHandle<lapin::Result<Vec<HandedBack>>>>,
    subscriptions: Subscriptions,
    /// The tags of the subscriptions that are not cancelled.
    tags: Vec<ShortString>,
    /// The sum of the subscriptions' prefetch counts.
    pub window: usize,
    /// The purpose of the deliveries that arrive from now on.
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
    /// Opens a channel. `closing` is cancelled once there is no time to wait long for acks to be safe.
    pub async fn open(
        connection: &Arc<Connection>,
        queue: &Arc<WorkQueue>,
        declaration: &Declaration,
        closing: CancellationToken,
    ) -> Result<Self, BrokerError> {
        let channel = connection.channel().await?;
        let (to_settler, unsent) = mpsc::unbounded_channel();
        static LAST_SERIAL: AtomicU64 = AtomicU64::new(0);
        let context = ChannelContext {
            serial: LAST_SERIAL.fetch_add(1, Ordering::Relaxed),
            status: channel.status().clone(),
            to_settler,
            unsettled: TaskTracker::new(),
            held_bytes: 0.into(),
            delay_prefix: delay_prefix(&queue.name),
            overflow_number: queue.overflow_number,
            message_ttl: declaration.message_ttl(),
            keeps_rejected: declaration.dead_letters_to(&queue.dead_queue_name),
            deliveries_before_copy: deliveries_before_copy(declaration),
        };
        // A tracker can be waited for only once it is closed, and it still counts after that.
        context.unsettled.close();
        let settling = settle_all(channel.clone(), unsent, closing);
        Ok(Self {
            connection: connection.clone(),
            queue: queue.clone(),
            channel,
            context: Arc::new(context),
            settler: Some(AbortOnDropHandle::new(tokio::spawn(settling))),
            subscriptions: Subscriptions::default(),
            tags: Vec::new(),
            window: 0,
            purpose: DeliveryPurpose::Run,
        })
    }

    pub fn subscriptions(&self) -> usize {
        self.tags.len()
    }

    pub fn send_to_settler(&self, request: SettlerRequest) {
        let _ = self.context.to_settler.send(request);
    }

    /// Widens the window. A subscription keeps the prefetch count that it began with, so this adds
    /// a subscription for the difference. With `lifts_ack_timeout`, it asks for a timeout on acks that no job reaches.
    pub async fn widen(
        &mut self,
        window: usize,
        lifts_ack_timeout: bool,
    ) -> Result<(), BrokerError> {
        let prefetch = u16::try_from(window - self.window).unwrap_or(u16::MAX);
        with_timeout(self.channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
        let ack_timeout = lifts_ack_timeout.then(|| (CONSUMER_TIMEOUT, integer(ACK_TIMEOUT_MS)));
        let priority =
            priority_beyond(self.window).map(|priority| ("x-priority", integer(priority)));
        let arguments = values::table(ack_timeout.into_iter().chain(priority));
        // RabbitMQ 3 takes a channel's deliveries back in the order of its subscriptions' tags.
        let tag = short_string(&format!("leasehold-{:05}", self.tags.len()));
        let queue = short_string(&self.queue.name);
        let options = BasicConsumeOptions::default();
        let subscribing = self.channel.basic_consume(queue, tag.clone(), options, arguments);
        self.subscriptions.add(with_timeout(subscribing).await?);
        self.tags.push(tag);
        self.window = window;
        self.send_to_settler(SettlerRequest::Window(window));
        Ok(())
    }

    /// Cancels every subscription. Callers avoid this on a quorum queue, which does not take back what a cancelled
    /// subscription holds if the channel's node crashes.
    pub async fn cancel_subscriptions(&mut self) -> Result<(), BrokerError> {
        cancel_subscriptions(&self.channel, &mut self.tags).await
    }

    /// Waits for the next delivery. This is cancel safe.
    pub async fn next(&mut self) -> Result<Delivery, BrokerError> {
        loop {
            match self.subscriptions.next().await {
                Some(delivery) => return Ok(self.wrap(delivery?)),
                // `None` says that one subscription has ended, which is no error if we have cancelled them all.
                None if self.tags.is_empty() => {}
                None => return Err(BrokerError::ConsumerEnded),
            }
        }
    }

    fn wrap(&self, delivery: lapin::message::Delivery) -> Delivery {
        let tag = delivery.delivery_tag;
        if let Some(frame_filter) = &self.connection.frame_filter {
            frame_filter.note_read(delivery.data.len());
        }
        let unparsed = self.connection.take_unparsed(&self.channel, tag);
        let mut incoming = IncomingMessage::new(delivery, unparsed);
        if !self.queue.has_places {
            incoming.forget_place();
        }
        let subscription = self.subscriptions.subscription_of_last_delivery();
        Delivery::new(incoming, tag, subscription, self.purpose, self.context.clone())
    }

    /// Sends the pending acks, and closes the channel. The last acks make room for more deliveries,
    /// which are given to `arrived` and can no longer be settled. With `keeps_order`, the queue
    /// gets the deliveries that were handed back in the order in which they came.
    pub async fn close(mut self, keeps_order: bool, arrived: impl Fn(Delivery)) {
        self.send_to_settler(SettlerRequest::Close);
        self.purpose = DeliveryPurpose::HandBack;
        let channel = self.channel.clone();
        let settler = OptionFuture::from(self.settler.take());
        let mut last = Vec::new();
        let note_last = |delivery: Delivery| {
            last.push(delivery.as_handed_back());
            arrived(delivery);
        };
        // The settler returns the deliveries that were handed back and that it has not nacked.
        if let Some(Ok(Ok(kept))) = self.read_during(settler, note_last).await
            && keeps_order
        {
            let _ = cancel_and_nack_to_keep_order(&channel, &mut self.tags, [kept, last].concat())
                .await;
        }
        // The broker confirms a channel's close only after it has taken the acks before it.
        let _ = self.read_during(channel.close(REPLY_SUCCESS, "closing".into()), arrived).await;
    }

    /// Runs `work`. Meanwhile, once the settler takes nothing more, new deliveries go to `arrived`.
    async fn read_during<T>(
        &mut self,
        work: impl Future<Output = T>,
        mut arrived: impl FnMut(Delivery),
    ) -> T {
        let reading = async {
            self.context.to_settler.closed().await;
            while let Ok(delivery) = self.next().await {
                arrived(delivery);
            }
            std::future::pending().await
        };
        tokio::select! { biased; never = reading => never, done = work => done }
    }
}
