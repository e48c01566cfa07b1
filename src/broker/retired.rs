//! Channels whose window has been replaced, for a drain, a pause or a narrower window.
//!
//! A retired channel keeps its subscriptions until its last job is settled, and then closes. Any ack or nack
//! lets the broker send it one more delivery. So what is handed back stays with the channel, with no body,
//! and returns to the queue at the close.
//!
//! A long job would keep those deliveries from the other replicas. They are then *passed on*: each is
//! nacked once, and whatever still comes to this channel is replaced with a copy. Its ack waits for the
//! close, so the channel soon has no room left and gets nothing more.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::acks::Settlement;
use super::consumer_channel::ConsumerChannel;
use super::delivery::{Delivery, DeliveryPurpose};
use super::error::BrokerError;

/// How long a channel has to close by itself before its deliveries are passed on.
const PASS_ON_AFTER: Duration = Duration::from_millis(500);
/// The same if the queue has a backlog. No replica is idle then, and a copy would go to its back.
const PASS_ON_BEHIND_BACKLOG_AFTER: Duration = Duration::from_secs(30);

type Arrivals = mpsc::UnboundedSender<Result<Delivery, BrokerError>>;

struct RetiredChannel {
    since: Instant,
    subscriptions: usize,
    passes_on: CancellationToken,
    task: AbortOnDropHandle<()>,
}

pub(crate) struct RetiredChannels {
    channels: Vec<RetiredChannel>,
    /// Counts the channels that keep what is handed back until they close.
    keeping: TaskTracker,
    arrivals: Arrivals,
    arrived: mpsc::UnboundedReceiver<Result<Delivery, BrokerError>>,
    closing: CancellationToken,
    keeps_order: Arc<AtomicBool>,
}

impl Default for RetiredChannels {
    fn default() -> Self {
        let ((arrivals, arrived), keeping) = (mpsc::unbounded_channel(), TaskTracker::new());
        keeping.close();
        let (channels, closing, keeps_order) = Default::default();
        Self { channels, keeping, arrivals, arrived, closing, keeps_order }
    }
}

impl RetiredChannels {
    /// It is cancelled when the consumer closes.
    pub(super) fn closing(&self) -> CancellationToken {
        self.closing.clone()
    }

    /// A channel with no subscriptions gets no more deliveries, so it hands them back at once.
    pub(super) fn add(&mut self, mut channel: ConsumerChannel) {
        channel.purpose = DeliveryPurpose::HandBack;
        let (subscriptions, passes_on) = (channel.subscriptions(), CancellationToken::new());
        let keeping = (subscriptions > 0).then(|| self.keeping.token());
        if keeping.is_some() {
            channel.tell(Settlement::KeepHandedBack);
        }
        let (arrivals, keeps_order) = (self.arrivals.clone(), self.keeps_order.clone());
        let serving = serve(channel, arrivals, passes_on.clone(), self.closing(), keeps_order);
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            serving.await;
            drop(keeping);
        }));
        self.channels.retain(|channel| !channel.task.is_finished());
        self.channels.push(RetiredChannel {
            since: Instant::now(),
            subscriptions,
            passes_on,
            task,
        });
    }

    /// Says whether the order of what is handed back matters; see `hand_back_order`.
    pub fn set_keeps_order(&self, keeps_order: bool) {
        self.keeps_order.store(keeps_order, Ordering::Relaxed);
    }

    /// Resolves once the queue has all that was handed back through these channels.
    pub fn have_handed_back(&self) -> impl Future<Output = ()> + use<> {
        let keeping = self.keeping.clone();
        async move { keeping.wait().await }
    }

    pub fn subscriptions(&self) -> usize {
        let open = self.channels.iter().filter(|channel| !channel.task.is_finished());
        open.map(|channel| channel.subscriptions).sum()
    }

    /// To be called while some other channel, of any replica, can run the queue's jobs.
    pub fn pass_on_when_due(&self, has_backlog: bool) {
        let after = if has_backlog { PASS_ON_BEHIND_BACKLOG_AFTER } else { PASS_ON_AFTER };
        let overdue = self.channels.iter().filter(|channel| channel.since.elapsed() >= after);
        overdue.for_each(|channel| channel.passes_on.cancel());
    }

    /// Cancel safe.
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

async fn serve(
    mut channel: ConsumerChannel,
    arrivals: Arrivals,
    passes_on: CancellationToken,
    closing: CancellationToken,
    keeps_order: Arc<AtomicBool>,
) {
    let unsettled = channel.unsettled();
    loop {
        let keeps_deliveries =
            channel.purpose == DeliveryPurpose::HandBack && channel.subscriptions() > 0;
        tokio::select! {
            biased;
            () = closing.cancelled() => break,
            () = unsettled.wait() => break,
            () = passes_on.cancelled(), if keeps_deliveries => {
                channel.purpose = DeliveryPurpose::PassOn;
                channel.tell(Settlement::NackHandedBack);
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
    channel.close(keeps_order, |delivery| drop(arrivals.send(Ok(delivery)))).await;
}
