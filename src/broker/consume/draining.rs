//! Draining channels: those whose window has been replaced, for a shutdown, a pause or a narrower window.
//!
//! A draining channel keeps its subscriptions until its last job is settled, and then closes. Any
//! ack or nack lets the broker send it one more delivery. So a delivery that is handed back is not
//! nacked: it stays with the channel, with no body, and returns to the queue at the close.
//!
//! A long job would keep those deliveries from the other replicas. They are then *redistributed*:
//! each is nacked once, and whatever still comes to this channel is replaced with a copy. The
//! original's ack waits for the close, so the channel soon has no room left and gets nothing more.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::channel::ConsumerChannel;
use super::delivery::{Delivery, DeliveryPurpose};
use super::settler::SettlerRequest;
use crate::broker::error::BrokerError;

/// How long a channel has to close by itself before its deliveries are redistributed.
const REDISTRIBUTE_AFTER: Duration = Duration::from_millis(500);
/// The wait is longer if the queue has a backlog. No replica is idle then, and a copy would go to
/// the back of the queue.
const REDISTRIBUTE_WITH_BACKLOG_AFTER: Duration = Duration::from_secs(30);

type Arrivals = mpsc::UnboundedSender<Result<Delivery, BrokerError>>;

struct DrainingChannel {
    since: Instant,
    subscriptions: usize,
    /// Cancelling this token tells the channel's task to redistribute its deliveries.
    redistribute: CancellationToken,
    task: AbortOnDropHandle<()>,
}

pub(crate) struct DrainingChannels {
    channels: Vec<DrainingChannel>,
    /// Counts the channels that keep handed-back deliveries until they close.
    keeping: TaskTracker,
    arrivals: Arrivals,
    arrived: mpsc::UnboundedReceiver<Result<Delivery, BrokerError>>,
    /// This token is cancelled when the consumer closes.
    pub(super) closing: CancellationToken,
    keeps_order: Arc<AtomicBool>,
}

impl Default for DrainingChannels {
    fn default() -> Self {
        let (arrivals, arrived) = mpsc::unbounded_channel();
        // A tracker can be waited for only once it is closed, and it still counts after that.
        let keeping = TaskTracker::new();
        keeping.close();
        let (channels, closing, keeps_order) = Default::default();
        Self { channels, keeping, arrivals, arrived, closing, keeps_order }
    }
}

impl DrainingChannels {
    /// Begins to drain a channel. If it has no subscriptions, a nack brings it no further delivery,
    /// so it hands deliveries back at once.
    pub(super) fn add(&mut self, mut channel: ConsumerChannel) {
        channel.purpose = DeliveryPurpose::HandBack;
        let subscriptions = channel.subscriptions();
        let redistribute = CancellationToken::new();
        let keeping = (subscriptions > 0).then(|| self.keeping.token());
        if keeping.is_some() {
            channel.send_to_settler(SettlerRequest::KeepHandedBack);
        }
        let (arrivals, keeps_order) = (self.arrivals.clone(), self.keeps_order.clone());
        let draining =
            drain(channel, arrivals, redistribute.clone(), self.closing.clone(), keeps_order);
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            draining.await;
            drop(keeping);
        }));
        self.channels.retain(|channel| !channel.task.is_finished());
        let since = Instant::now();
        self.channels.push(DrainingChannel { since, subscriptions, redistribute, task });
    }

    /// Sets whether deliveries must go back to the queue in their order, as `hand_back_order.rs` does it.
    pub fn set_keeps_order(&self, keeps_order: bool) {
        self.keeps_order.store(keeps_order, Ordering::Relaxed);
    }

    /// Resolves once the queue has all that was handed back through these channels.
    pub fn wait_until_handed_back(&self) -> impl Future<Output = ()> + use<> {
        let keeping = self.keeping.clone();
        async move { keeping.wait().await }
    }

    pub fn subscriptions(&self) -> usize {
        let open = self.channels.iter().filter(|channel| !channel.task.is_finished());
        open.map(|channel| channel.subscriptions).sum()
    }

    /// Redistributes the deliveries of the channels that have drained for too long. Call this only
    /// while some other channel, of any replica, can run the queue's jobs.
    pub fn redistribute_when_due(&self, has_backlog: bool) {
        let after = if has_backlog { REDISTRIBUTE_WITH_BACKLOG_AFTER } else { REDISTRIBUTE_AFTER };
        for channel in &self.channels {
            if channel.since.elapsed() >= after {
                channel.redistribute.cancel();
            }
        }
    }

    /// Waits for the next delivery on any of the channels. This is cancel safe.
    pub(super) async fn next(&mut self) -> Result<Delivery, BrokerError> {
        self.arrived.recv().await.unwrap_or(Err(BrokerError::ConsumerEnded))
    }

    pub(super) async fn close(self) {
        self.closing.cancel();
        drop(self.arrived);
        for channel in self.channels {
            let _ = channel.task.await;
        }
    }
}

/// Sends the channel's deliveries to `arrivals` until none is unsettled, and then closes the channel.
async fn drain(
    mut channel: ConsumerChannel,
    arrivals: Arrivals,
    redistribute: CancellationToken,
    closing: CancellationToken,
    keeps_order: Arc<AtomicBool>,
) {
    let unsettled = channel.context.unsettled.clone();
    loop {
        let keeps_deliveries =
            channel.purpose == DeliveryPurpose::HandBack && channel.subscriptions() > 0;
        tokio::select! {
            biased;
            () = closing.cancelled() => break,
            () = unsettled.wait() => break,
            () = redistribute.cancelled(), if keeps_deliveries => {
                channel.purpose = DeliveryPurpose::Redistribute;
                channel.send_to_settler(SettlerRequest::NackHandedBack);
            }
            delivery = channel.next() => {
                let has_failed = delivery.is_err();
                if arrivals.send(delivery).is_err() || has_failed {
                    break;
                }
            }
        }
    }
    let keeps_order = keeps_order.load(Ordering::Relaxed) && channel.subscriptions() > 0;
    // The last acks make room for more deliveries, which can no longer be settled. They are passed on so that the
    // receiver can leave a receipt for each, by which its redelivery is recognised.
    channel.close(keeps_order, |delivery| drop(arrivals.send(Ok(delivery)))).await;
}
