//! Taking deliveries from one queue.
//!
//! If the node of a channel crashes, a quorum queue takes deliveries back only from subscriptions
//! that are not cancelled, and keeps the others unacknowledged. So no subscription to such a queue
//! is cancelled while its jobs wait or run. A window widens by one more subscription. To narrow it,
//! a new channel takes over while the old one drains.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use tokio::time::timeout;

use super::channel::ConsumerChannel;
use super::delivery::Delivery;
use super::draining::DrainingChannels;
use crate::broker::connection::connect::{Connection, Connector, Transport};
use crate::broker::error::BrokerError;
use crate::broker::queues::declaration::Declaration;
use crate::broker::queues::topology::{QueueCounts, count};
use crate::broker::queues::work_queue::WorkQueue;
use crate::job::Priorities;

/// How long closing waits for the broker.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Consumes one queue. A consumer takes nothing until it is given a window.
pub(crate) struct Consumer {
    pub(in crate::broker) queue: Arc<WorkQueue>,
    declaration: Declaration,
    pub(in crate::broker) connection: Arc<Connection>,
    /// The channel of the current window, unless that is 0.
    current: Option<ConsumerChannel>,
    draining: DrainingChannels,
    /// Whether subscriptions ask the broker to wait so long for an ack that no job runs into that timeout.
    lifts_ack_timeout: bool,
    /// Whether a fixed window is stopped, which is done by leaving its deliveries unread.
    is_stopped: bool,
}

impl Consumer {
    /// Connects, and declares the queue if it is missing.
    pub(in crate::broker) async fn open(
        connector: &Connector,
        queue: &Arc<WorkQueue>,
    ) -> Result<Self, BrokerError> {
        let filtered = queue.needs_frame_filter.load(Ordering::Relaxed);
        let transport = if filtered { Transport::Filtered } else { Transport::Direct };
        Self::on_connection(connector.connect(&queue.name, transport).await?.into(), queue).await
    }

    /// Does the same as `open`, on a connection that may consume other queues too.
    pub(in crate::broker) async fn on_connection(
        connection: Arc<Connection>,
        queue: &Arc<WorkQueue>,
    ) -> Result<Self, BrokerError> {
        queue.ensure(&connection).await?;
        let declaration = queue.declaration(&connection).await?;
        if declaration.kind() == Some("stream") {
            connection.close().await;
            return Err(BrokerError::Stream(queue.name.clone()));
        }
        Ok(Self {
            // Older brokers ignore the timeout argument on a classic queue, and 4.3 refuses it.
            lifts_ack_timeout: declaration.kind() != Some("classic"),
            queue: queue.clone(),
            declaration,
            connection,
            current: None,
            draining: DrainingChannels::default(),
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

    pub fn priorities(&self) -> Priorities {
        self.declaration.priorities()
    }

    /// How many unsettled deliveries the current channel may have.
    pub fn window(&self) -> usize {
        self.current.as_ref().map_or(0, |channel| channel.window)
    }

    /// Sets the window. A narrower one begins empty, and the deliveries of the wider one can still
    /// be settled.
    pub async fn set_window(&mut self, window: usize) -> Result<(), BrokerError> {
        if self.has_fixed_window() && self.current.is_some() {
            self.is_stopped = window == 0;
            return Ok(());
        }
        self.resize(window).await.inspect_err(|error| self.note_if_unreadable(error))
    }

    async fn resize(&mut self, window: usize) -> Result<(), BrokerError> {
        if window < self.window() {
            // A classic queue takes deliveries back from a channel whatever its subscriptions. The
            // channel is still the current one meanwhile, so a close that cuts this short sends its
            // acks.
            let is_classic = self.declaration.kind() == Some("classic");
            if let Some(channel) = self.current.as_mut().filter(|_| is_classic) {
                channel.cancel_subscriptions().await?;
            }
            if let Some(channel) = self.current.take() {
                self.draining.add(channel);
            }
        }
        if window == self.window() {
            return Ok(());
        }
        match self.widen(window).await {
            // Only a first subscription gets this refusal, so the closed channel had no deliveries.
            Err(error) if error.refuses_consumer_timeout() && self.window() == 0 => {
                self.lifts_ack_timeout = false;
                self.current = None;
                self.widen(window).await
            }
            widened => widened,
        }
    }

    async fn widen(&mut self, window: usize) -> Result<(), BrokerError> {
        let channel = match &mut self.current {
            Some(channel) => channel,
            none => {
                let (connection, closing) = (&self.connection, self.draining.closing.clone());
                let opening =
                    ConsumerChannel::open(connection, &self.queue, &self.declaration, closing);
                none.insert(opening.await?)
            }
        };
        channel.widen(window, self.lifts_ack_timeout).await
    }

    pub fn draining_channels(&self) -> &DrainingChannels {
        &self.draining
    }

    /// How many subscriptions this consumer has. The broker counts each as a consumer of the queue.
    pub fn subscriptions(&self) -> usize {
        self.current.as_ref().map_or(0, ConsumerChannel::subscriptions)
            + self.draining.subscriptions()
    }

    pub fn count(&self) -> BoxFuture<'static, Result<QueueCounts, BrokerError>> {
        let (connection, queue) = (self.connection.clone(), self.queue.clone());
        async move { count(&connection, &queue.name).await }.boxed()
    }

    /// The bytes in the bodies of the current channel's unsettled deliveries.
    pub(in crate::broker) fn held_bytes(&self) -> usize {
        let Some(channel) = &self.current else { return 0 };
        channel.context.held_bytes.load(Ordering::Relaxed)
    }

    /// Fails if the connection or the current channel has closed.
    pub fn check_open(&self) -> Result<(), BrokerError> {
        let is_open = self.connection.status().connected()
            && self.current.as_ref().is_none_or(|channel| channel.context.status.connected());
        if is_open { Ok(()) } else { Err(BrokerError::ConsumerEnded) }
    }

    /// Waits for the next delivery. After an error the consumer is of no more use. This is cancel safe.
    pub async fn next(&mut self) -> Result<Delivery, BrokerError> {
        let current = self.current.as_mut().filter(|_| !self.is_stopped);
        let delivery = tokio::select! {
            biased;
            delivery = self.draining.next() => delivery,
            Some(delivery) = OptionFuture::from(current.map(ConsumerChannel::next)) => delivery,
        };
        delivery.inspect_err(|error| self.note_if_unreadable(error))
    }

    /// After a message that `lapin` cannot parse, the queue's next connection goes through a frame filter.
    fn note_if_unreadable(&self, error: &BrokerError) {
        if matches!(error, BrokerError::Unreadable) {
            self.queue.needs_frame_filter.store(true, Ordering::Relaxed);
        }
    }

    /// Sends the pending acks, and closes the connection. The broker takes back all other deliveries.
    pub async fn close(self) {
        self.close_after(async {}).await;
    }

    /// As `close`, but the connection stays open until `others` has closed the other consumers on it.
    pub async fn close_after(self, others: impl Future<Output = ()>) {
        let connection = self.connection.clone();
        tokio::join!(self.close_channels(), others);
        connection.close().await;
    }

    /// Sends the pending acks, and leaves the connection open.
    pub async fn close_channels(self) {
        // Only a draining channel takes care to hand its deliveries back in their order (see `hand_back_order.rs`).
        // This one leaves them to the broker, with those that arrive during the close and are passed to `drop`.
        let keeps_order = false;
        let current =
            OptionFuture::from(self.current.map(|channel| channel.close(keeps_order, drop)));
        let _ =
            timeout(CLOSE_TIMEOUT, async { tokio::join!(self.draining.close(), current) }).await;
    }
}
