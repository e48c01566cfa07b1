//! Taking deliveries from one queue.
//!
//! If the node of a channel crashes, a quorum queue takes deliveries back only from subscriptions that are
//! not cancelled, and keeps the others unacknowledged. So no subscription to such a queue is cancelled while
//! its jobs wait or run. A window widens by one more subscription, and narrows by retiring its channel for a new one.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use tokio::time::timeout;

use super::connect::{Connection, Connector, Transport};
use super::consumer_channel::ConsumerChannel;
use super::declaration::Declaration;
use super::delivery::Delivery;
use super::error::BrokerError;
use super::queue::Queue;
use super::retired::RetiredChannels;
use super::topology::{QueueCounts, count};

/// How long closing waits for the broker.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// A connection that consumes one queue. It takes nothing until it is given a window.
pub(crate) struct Consumer {
    queue: Arc<Queue>,
    declaration: Declaration,
    pub(super) connection: Arc<Connection>,
    /// The channel of the current window, unless that is 0.
    current: Option<ConsumerChannel>,
    retired: RetiredChannels,
    lifts_ack_timeout: bool,
    /// A fixed window is stopped by leaving its deliveries unread.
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

    /// As `open`, on a connection that may consume other queues too.
    pub(super) async fn on(
        connection: Arc<Connection>,
        queue: &Arc<Queue>,
    ) -> Result<Self, BrokerError> {
        queue.ensure(&connection).await?;
        let declaration = queue.declaration(&connection).await?;
        if declaration.kind() == Some("stream") {
            connection.close().await;
            return Err(BrokerError::Stream(queue.name.clone()));
        }
        Ok(Self {
            // Older brokers ignore it on a classic queue, and 4.3 refuses it.
            lifts_ack_timeout: declaration.kind() != Some("classic"),
            queue: queue.clone(),
            declaration,
            connection,
            current: None,
            retired: RetiredChannels::default(),
            is_stopped: false,
        })
    }

    /// Whether the first window stays until `close`, so that later ones only stop and start `next`.
    ///
    /// A queue with a single active consumer would start the next one while our jobs still run, and
    /// an auto-delete queue would not survive a moment without a subscription.
    pub fn has_fixed_window(&self) -> bool {
        self.declaration.has_single_active_consumer() || self.declaration.is_auto_delete
    }

    /// How many unsettled deliveries the current channel may have.
    pub fn window(&self) -> usize {
        self.current.as_ref().map_or(0, ConsumerChannel::window)
    }

    /// A narrower window begins empty, and the deliveries of the wider one can still be settled.
    pub async fn set_window(&mut self, window: usize) -> Result<(), BrokerError> {
        if self.has_fixed_window() && self.current.is_some() {
            self.is_stopped = window == 0;
            return Ok(());
        }
        self.resize(window).await.inspect_err(|error| self.learn_from(error))
    }

    async fn resize(&mut self, window: usize) -> Result<(), BrokerError> {
        if window < self.window() {
            // A classic queue takes deliveries back from a channel whatever its subscriptions. The channel
            // is still the current one meanwhile, so a close that cuts this short sends its acks.
            let is_classic = self.declaration.kind() == Some("classic");
            if let Some(channel) = self.current.as_mut().filter(|_| is_classic) {
                channel.cancel_subscriptions().await?;
            }
            self.current.take().into_iter().for_each(|channel| self.retired.add(channel));
        }
        if window == self.window() {
            return Ok(());
        }
        match self.widen(window).await {
            // Only a first subscription meets this, so the closed channel had no deliveries.
            Err(error) if error.refuses_consumer_timeout() && self.window() == 0 => {
                (self.lifts_ack_timeout, self.current) = (false, None);
                self.widen(window).await
            }
            widened => widened,
        }
    }

    async fn widen(&mut self, window: usize) -> Result<(), BrokerError> {
        let channel = match &mut self.current {
            Some(channel) => channel,
            none => {
                let (connection, closing) = (&self.connection, self.retired.closing());
                let opening =
                    ConsumerChannel::open(connection, &self.queue, &self.declaration, closing);
                none.insert(opening.await?)
            }
        };
        channel.widen(window, self.lifts_ack_timeout).await
    }

    pub fn retired_channels(&self) -> &RetiredChannels {
        &self.retired
    }

    /// How many of the queue's consumers, as the broker counts them, are this one's.
    pub fn subscriptions(&self) -> usize {
        self.current.as_ref().map_or(0, ConsumerChannel::subscriptions)
            + self.retired.subscriptions()
    }

    pub(super) fn queue_name(&self) -> &str {
        &self.queue.name
    }

    pub fn count(&self) -> BoxFuture<'static, Result<QueueCounts, BrokerError>> {
        let (connection, queue) = (self.connection.clone(), self.queue.clone());
        async move { count(&connection, &queue.name).await }.boxed()
    }

    /// The bytes in the bodies of the current channel's unsettled deliveries.
    pub(super) fn held_bytes(&self) -> usize {
        self.current.as_ref().map_or(0, ConsumerChannel::held_bytes)
    }

    pub fn check(&self) -> Result<(), BrokerError> {
        let is_open = self.connection.status().connected()
            && self.current.as_ref().is_none_or(ConsumerChannel::is_open);
        if is_open { Ok(()) } else { Err(BrokerError::ConsumerEnded) }
    }

    /// The next delivery. After an error the consumer is of no more use. Cancel safe.
    pub async fn next(&mut self) -> Result<Delivery, BrokerError> {
        let current = self.current.as_mut().filter(|_| !self.is_stopped);
        let delivery = tokio::select! {
            biased;
            delivery = self.retired.next() => delivery,
            Some(delivery) = OptionFuture::from(current.map(ConsumerChannel::next)) => delivery,
        };
        delivery.inspect_err(|error| self.learn_from(error))
    }

    fn learn_from(&self, error: &BrokerError) {
        if matches!(error, BrokerError::Unreadable) {
            self.queue.needs_relay.store(true, Ordering::Relaxed);
        }
    }

    /// Sends what is settled, and closes. The broker takes back the rest.
    pub async fn close(self) {
        self.close_channels().await.close().await;
    }

    pub(super) async fn close_channels(self) -> Arc<Connection> {
        let current = OptionFuture::from(self.current.map(|channel| channel.close(false, drop)));
        let _ = timeout(CLOSE_TIMEOUT, async { tokio::join!(self.retired.close(), current) }).await;
        self.connection
    }
}
