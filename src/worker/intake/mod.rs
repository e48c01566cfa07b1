//! The intake of one queue keeps a connection to the broker, and passes the deliveries on it to the dispatcher.
//!
//! `source` consumes the queue itself or one of its overflow queues, and `overflow` opens those as they are needed.

mod overflow;
mod source;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::event::{Events, QueueConnection, ReplicaEvent};
use super::shared::Shared;
use crate::backoff::Backoff;
use crate::broker::{BrokerError, Consumer};
use crate::telemetry::QueueMetrics;
use overflow::OverflowIntake;
use source::SourceIntake;

/// How often the queue's messages are counted for the metrics.
const DEPTH_PERIOD: Duration = Duration::from_secs(5);

/// The task that consumes one queue, and sets its windows as the dispatcher commands.
pub(super) struct Intake {
    shared: Arc<Shared>,
    queue: usize,
    events: Events,
    metrics: QueueMetrics,
    connected: Notify,
    /// Says that another replica may have declared the queue's first overflow queues.
    may_have_overflow: Notify,
}

impl Intake {
    pub fn new(shared: &Arc<Shared>, queue: usize, events: Events) -> Arc<Self> {
        let metrics = shared.metrics.queues[&shared.queues[queue]].clone();
        let (connected, may_have_overflow) = Default::default();
        Arc::new(Self {
            shared: shared.clone(),
            queue,
            events,
            metrics,
            connected,
            may_have_overflow,
        })
    }

    fn name(&self) -> &str {
        &self.shared.queues[self.queue]
    }

    /// Ends once the worker is `closing`, or drains while the queue is not connected.
    pub async fn run(self: Arc<Self>, closing: CancellationToken) {
        tokio::select! {
            () = self.keep_consuming(&closing) => {}
            () = self.maintain_queue() => {}
            // This keeps a policy's `expires` from deleting the delay queues and the dead letters.
            _ = self.shared.broker.prevent_expiry(self.name()) => {}
        }
    }

    async fn keep_consuming(self: &Arc<Self>, closing: &CancellationToken) {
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
        self: &Arc<Self>,
        mut consumer: Consumer,
        closing: &CancellationToken,
    ) -> Result<(), BrokerError> {
        let (commands, mut inbox) = mpsc::unbounded_channel();
        let (wanted_overflow_queues, wanted) = watch::channel(0);
        let connection = QueueConnection {
            wanted_overflow_queues,
            has_fixed_window: consumer.has_fixed_window(),
            priorities: consumer.priorities(),
        };
        self.events.send(ReplicaEvent::Connected { queue: self.queue, commands, connection });
        let mut overflow = OverflowIntake::new(self, &consumer, wanted);
        let mut work_queue = SourceIntake::new(self, None);
        let consuming = async {
            tokio::select! {
                error = work_queue.consume(&mut consumer, &mut inbox) => error,
                error = overflow.consume() => error,
            }
        };
        let ended = closing.run_until_cancelled(consuming).await;
        self.events.send(ReplicaEvent::Disconnected { queue: self.queue });
        self.metrics.consumer_up.set(0);
        self.metrics.prefetch.set(0);
        // Dropping the inbox hands back the deliveries that are still in it.
        drop(inbox);
        consumer.close_after(overflow.close()).await;
        let Some(Err(error)) = ended else { return Ok(()) };
        self.shared.metrics.amqp_reconnects.inc();
        Err(error)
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
            // Every twelfth count also looks for delay and overflow queues that other processes have added.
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
