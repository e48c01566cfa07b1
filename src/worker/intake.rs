//! The intake of one queue keeps a consumer connected, and passes its deliveries to the dispatcher.
//!
//! A window that is narrowed or set to 0 leaves a *draining channel*. Deliveries that the replica hands back reach the
//! queue only when that channel closes, after its last job is settled. To *redistribute* those is to return them
//! sooner. `ReplicaEvent::HandedBack` says that the queue has them all again.

use std::convert::Infallible;
use std::iter::successors;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::event::{Events, IntakeCommand, JobEvent, ReplicaEvent};
use super::prepare::decoding::held_size;
use super::shared::Shared;
use crate::backoff::Backoff;
use crate::broker::{BrokerError, Consumer, QueueCounts};
use crate::config::Prefetch;
use crate::telemetry::QueueMetrics;

/// How often the queue's messages are counted for the metrics.
const DEPTH_PERIOD: Duration = Duration::from_secs(5);
/// How often a connection that takes nothing is checked.
const CHECK_PERIOD: Duration = Duration::from_millis(250);
/// How often the queue's other consumers are counted.
const COUNT_PERIOD: Duration = Duration::from_millis(500);
/// A window with no `prefetch` is widened in steps that end at powers of two, from this one on. Each
/// step is a subscription, and replicas that have the same steps get equal shares of the jobs.
const FIRST_STEP: usize = 16;

/// Returns the queue's counts after `COUNT_PERIOD`, with how many subscriptions the consumer had before
/// that.
fn count_later(consumer: &Consumer) -> impl Future<Output = (Option<QueueCounts>, usize)> + use<> {
    let (counting, subscriptions) = (consumer.count(), consumer.subscriptions());
    async move {
        sleep(COUNT_PERIOD).await;
        (counting.await.ok(), subscriptions)
    }
}

/// The task that consumes one queue, and sets its window as the dispatcher commands.
pub(super) struct Intake {
    shared: Arc<Shared>,
    queue: usize,
    events: Events,
    metrics: QueueMetrics,
    connected: Notify,
}

impl Intake {
    pub fn new(shared: &Arc<Shared>, queue: usize, events: Events) -> Self {
        let metrics = shared.metrics.queues[&shared.queues[queue]].clone();
        Self { shared: shared.clone(), queue, events, metrics, connected: Notify::new() }
    }

    fn name(&self) -> &str {
        &self.shared.queues[self.queue]
    }

    /// Ends once the worker is `closing`, or drains while the queue is not connected.
    pub async fn run(self, closing: CancellationToken) {
        tokio::select! {
            () = self.keep_consuming(&closing) => {}
            () = self.maintain_queue() => {}
            // This keeps a policy's `expires` from deleting the delay queues and the dead letters.
            _ = self.shared.broker.prevent_expiry(self.name()) => {}
        }
    }

    async fn keep_consuming(&self, closing: &CancellationToken) {
        let draining = &self.shared.draining;
        let mut backoff = Backoff::reconnecting();
        while let Some(connected) =
            draining.run_until_cancelled(self.shared.broker.consumer(self.name())).await
        {
            let began = Instant::now();
            let error = match connected {
                Err(error) => error,
                Ok(consumer) => match self.serve(consumer, closing).await {
                    Ok(()) => return,
                    Err(error) => error,
                },
            };
            backoff.reset_after(began.elapsed());
            if backoff.is_worth_a_warning() {
                warn!(queue = self.name(), "{error}; trying again");
            }
            draining.run_until_cancelled(sleep(backoff.next())).await;
        }
    }

    /// Consumes on one connection until it fails, or until the worker is `closing`.
    async fn serve(
        &self,
        mut consumer: Consumer,
        closing: &CancellationToken,
    ) -> Result<(), BrokerError> {
        let (commands, mut inbox) = mpsc::unbounded_channel();
        // A queue that is auto-delete or has a single active consumer keeps its first window, whatever its `prefetch`.
        // A later resize only stops or starts the reading of its deliveries.
        let has_fixed_window = consumer.has_fixed_window();
        self.events.send(ReplicaEvent::Connected { queue: self.queue, commands, has_fixed_window });
        let ended = closing.run_until_cancelled(self.consume(&mut consumer, &mut inbox)).await;
        self.events.send(ReplicaEvent::Disconnected { queue: self.queue });
        self.metrics.consumer_up.set(0);
        self.metrics.prefetch.set(0);
        // Dropping the inbox hands back the deliveries that are still in it.
        drop(inbox);
        consumer.close().await;
        let Some(Err(error)) = ended else { return Ok(()) };
        self.shared.metrics.amqp_reconnects.inc();
        Err(error)
    }

    async fn consume(
        &self,
        consumer: &mut Consumer,
        commands: &mut mpsc::UnboundedReceiver<IntakeCommand>,
    ) -> Result<Infallible, BrokerError> {
        let mut check = interval(CHECK_PERIOD);
        check.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // Until the first count, this replica is taken to be the queue's only consumer.
        self.note_others(false, consumer);
        let mut counting = count_later(consumer).boxed();
        let mut handing_back = Fuse::<BoxFuture<()>>::terminated();
        let queue = self.queue;
        loop {
            tokio::select! {
                biased;
                Some(command) = commands.recv() => match command {
                    IntakeCommand::Resize(size) => {
                        self.resize(consumer, size).await?;
                        if size == 0 {
                            handing_back = consumer.draining_channels().wait_until_handed_back().boxed().fuse();
                        }
                    }
                    IntakeCommand::HandBack(delivery) => drop(delivery),
                },
                () = &mut handing_back => self.events.send(ReplicaEvent::HandedBack { queue }),
                (counts, own_before) = &mut counting => {
                    if let Some(counts) = counts {
                        self.on_counts(counts, own_before, consumer);
                    }
                    counting = count_later(consumer).boxed();
                }
                delivery = consumer.next() => {
                    let delivery = delivery?;
                    let bytes = held_size(&self.shared, &delivery).await;
                    self.events.send(JobEvent::Delivered { queue, delivery, bytes });
                }
                _ = check.tick() => consumer.check_open()?,
            }
        }
    }

    /// Acts on the broker's counts. `own_before` is how many subscriptions this replica had before the
    /// broker counted.
    fn on_counts(&self, counts: QueueCounts, own_before: usize, consumer: &Consumer) {
        // The broker counts each subscription as a consumer.
        let has_others = counts.consumers as usize > own_before.max(consumer.subscriptions());
        self.note_others(has_others, consumer);
        // The deliveries of draining channels are not redistributed in a pause, as no replica would run
        // them.
        let is_paused = self.metrics.paused.get() == 1;
        if !is_paused && (has_others || consumer.window() > 0) {
            // They are due later if the queue has a backlog, as no replica is idle then.
            consumer.draining_channels().redistribute_when_due(counts.ready > 0);
        }
    }

    fn note_others(&self, has_others: bool, consumer: &Consumer) {
        self.events.send(ReplicaEvent::ConsumersCounted { queue: self.queue, has_others });
        // Deliveries are handed back in their order only where that helps. Several replicas keep no
        // order anyway, and on an ordered queue the places keep it.
        let has_places = self.shared.config().queues[self.name()].ordered;
        consumer.draining_channels().set_keeps_order(!has_others && !has_places);
    }

    async fn resize(&self, consumer: &mut Consumer, size: usize) -> Result<(), BrokerError> {
        debug!(queue = self.name(), prefetch = size, "resizing the window");
        let is_automatic = self.shared.config().queues[self.name()].prefetch == Prefetch::Auto;
        if is_automatic && !consumer.has_fixed_window() {
            let from = Some(consumer.window()).filter(|&window| window <= size).unwrap_or(0);
            let steps = successors(Some(FIRST_STEP), |step| step.checked_mul(2));
            for step in steps.skip_while(|&step| step <= from).take_while(|&step| step < size) {
                consumer.set_window(step).await?;
            }
        }
        consumer.set_window(size).await?;
        self.metrics.prefetch.set(size as i64);
        self.note_consuming();
        Ok(())
    }

    /// The dispatcher has said what to take, so the queue counts as consumed, even if it is paused.
    fn note_consuming(&self) {
        let is_up = !self.shared.draining.is_cancelled();
        if is_up && self.metrics.consumer_up.get() == 0 {
            info!(queue = self.name(), "consuming");
            self.connected.notify_one();
        }
        self.metrics.consumer_up.set(is_up.into());
    }

    /// Measures the queue, and keeps its dead letters and delay queues in place.
    async fn maintain_queue(&self) {
        let (broker, queue) = (&self.shared.broker, self.name());
        self.connected.notified().await;
        let mut is_declared = false;
        for iteration in 0_u64.. {
            if !is_declared {
                let declaring = broker.declare_side_queues(queue).await;
                is_declared = declaring
                    .inspect_err(|error| {
                        warn!(queue, "cannot declare its dead letters or delay queues: {error}")
                    })
                    .is_ok();
            }
            // Every twelfth count also looks for delay queues that other processes have added.
            if let Ok(depth) = broker.depth(queue, iteration % 12 == 11).await {
                self.metrics.ready.set(depth.ready as i64);
                self.metrics.delayed.set(depth.delayed as i64);
                self.metrics.dead.set(depth.dead as i64);
            }
            // A new connection ends the wait early, and has the queues declared again.
            is_declared &= timeout(DEPTH_PERIOD, self.connected.notified()).await.is_err();
        }
    }
}
