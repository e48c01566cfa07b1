//! Keeping one queue consumed, whatever the broker does.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::event::{Command, Event, Events};
use super::shared::Shared;
use crate::backoff::Backoff;
use crate::broker::{BrokerError, Consumer};
use crate::telemetry::QueueMetrics;

const DEPTH_PERIOD: Duration = Duration::from_secs(5);
/// How often a connection that takes nothing is checked.
const CHECK_PERIOD: Duration = Duration::from_millis(250);

/// Passes a queue's deliveries to the dispatcher, and does as that says with the window.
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
            () = self.look_after_queue() => {}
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

    /// One connection's life.
    async fn serve(
        &self,
        mut consumer: Consumer,
        closing: &CancellationToken,
    ) -> Result<(), BrokerError> {
        let (commands, mut inbox) = mpsc::unbounded_channel();
        let has_fixed_window = consumer.has_fixed_window();
        let _ =
            self.events.send(Event::Connected { queue: self.queue, commands, has_fixed_window });
        let ended = closing.run_until_cancelled(self.consume(&mut consumer, &mut inbox)).await;
        if ended.is_some() && consumer.may_strand_deliveries() {
            warn!(
                queue = self.name(),
                "jobs may be stranded: if a node of a RabbitMQ cluster has crashed, those that this \
                 replica held stay unacknowledged until you move the queue's leader"
            );
        }
        let _ = self.events.send(Event::Disconnected { queue: self.queue });
        self.metrics.consumer_up.set(0);
        self.metrics.prefetch.set(0);
        // This hands back the deliveries that are still in it.
        drop(inbox);
        consumer.close().await;
        let Some(Err(error)) = ended else { return Ok(()) };
        self.shared.metrics.amqp_reconnects.inc();
        Err(error)
    }

    async fn consume(
        &self,
        consumer: &mut Consumer,
        commands: &mut mpsc::UnboundedReceiver<Command>,
    ) -> Result<Infallible, BrokerError> {
        let mut check = interval(CHECK_PERIOD);
        check.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                Some(command) = commands.recv() => match command {
                    Command::Resize(size) => self.resize(consumer, size).await?,
                    Command::HandBack(delivery) => drop(delivery),
                },
                delivery = consumer.next() => {
                    let _ = self.events.send(Event::Delivered { queue: self.queue, delivery: delivery? });
                }
                _ = check.tick() => consumer.check()?,
            }
        }
    }

    async fn resize(&self, consumer: &mut Consumer, size: usize) -> Result<(), BrokerError> {
        let size = u16::try_from(size).unwrap_or(u16::MAX);
        debug!(queue = self.name(), prefetch = size, "resizing the window");
        consumer.set_window(size).await?;
        self.metrics.prefetch.set(size.into());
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
    async fn look_after_queue(&self) {
        let (broker, queue) = (&self.shared.broker, self.name());
        self.connected.notified().await;
        let mut is_declared = false;
        for round in 0_u64.. {
            if !is_declared {
                let declaring = broker.declare_side_queues(queue).await;
                is_declared = declaring
                    .inspect_err(|error| {
                        warn!(queue, "cannot declare its dead letters or delay queues: {error}")
                    })
                    .is_ok();
            }
            if let Ok(depth) = broker.depth(queue, round % 12 == 11).await {
                self.metrics.ready.set(depth.ready as i64);
                self.metrics.delayed.set(depth.delayed as i64);
                self.metrics.dead.set(depth.dead as i64);
            }
            is_declared &= timeout(DEPTH_PERIOD, self.connected.notified()).await.is_err();
        }
    }
}
