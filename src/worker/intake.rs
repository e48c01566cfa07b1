//! Keeping one queue consumed, whatever the broker does.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::Worker;
use super::lines::Lines;
use super::path::{self, is_worn};
use super::pool::TUNING_PERIOD;
use super::window::{Load, Window};
use crate::backoff::Backoff;
use crate::broker::{BrokerError, Consumer, Delivery};
use crate::telemetry::QueueMetrics;

const DEPTH_PERIOD: Duration = Duration::from_secs(5);
/// How long to take deliveries one by one after a message that breaks the connection, so that it
/// alone runs up its delivery count.
const WARY_FOR: Duration = Duration::from_secs(10);

/// One queue's part of the worker.
pub(super) struct Intake {
    pub worker: Arc<Worker>,
    pub queue: String,
    pub lines: Lines,
    metrics: QueueMetrics,
    held: AtomicUsize,
    held_bytes: AtomicUsize,
    settled: AtomicUsize,
    connected: Notify,
}

/// Counts a delivery among those that its intake holds.
pub(super) struct Held {
    pub intake: Arc<Intake>,
    /// Cancelled when jobs that have not started must go back: on a pause, a drain or a lost connection.
    pub recalled: CancellationToken,
    bytes: usize,
}

impl Drop for Held {
    fn drop(&mut self) {
        self.intake.held.fetch_sub(1, Ordering::Relaxed);
        self.intake.held_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
        self.intake.worker.metrics.held_bytes.sub(self.bytes as i64);
        self.intake.settled.fetch_add(1, Ordering::Relaxed);
    }
}

/// One connection's state.
struct Shift {
    consumer: Consumer,
    window: Window,
    /// The window that the broker has been given.
    granted: usize,
    recalled: CancellationToken,
    /// The largest body of late.
    largest: usize,
    /// A delivery found no room, and none is taken until it would.
    starved: bool,
}

impl Intake {
    pub fn new(worker: &Arc<Worker>, queue: &str) -> Arc<Self> {
        Arc::new(Self {
            worker: worker.clone(),
            queue: queue.to_owned(),
            lines: Lines::new(worker.config().queues[queue].prefetch),
            metrics: worker.metrics.queues[queue].clone(),
            held: AtomicUsize::new(0),
            held_bytes: AtomicUsize::new(0),
            settled: AtomicUsize::new(0),
            connected: Notify::new(),
        })
    }

    /// Ends when the worker has drained.
    pub async fn run(self: Arc<Self>) {
        tokio::select! {
            () = self.keep_consuming() => {}
            () = self.keep_house() => {}
        }
    }

    async fn keep_consuming(self: &Arc<Self>) {
        let draining = &self.worker.draining;
        let (mut backoff, mut wary_until) = (Backoff::reconnecting(), Instant::now());
        while let Some(connected) =
            draining.run_until_cancelled(self.worker.broker.consumer(&self.queue)).await
        {
            let began = Instant::now();
            let error = match connected {
                Err(error) => error,
                Ok(consumer) => match self.work_shift(consumer, wary_until).await {
                    Ok(()) => return,
                    Err(error) => error,
                },
            };
            backoff.reset_after(began.elapsed());
            if backoff.is_worth_a_warning() {
                warn!(queue = self.queue, "{error}; trying again");
            }
            let mut pause = backoff.next();
            if error.is_unreadable_message() {
                // The broker is well, and each try brings the message nearer its delivery limit.
                pause = pause.min(Duration::from_millis(100));
                wary_until = Instant::now() + WARY_FOR;
            }
            draining.run_until_cancelled(sleep(pause)).await;
        }
    }

    async fn work_shift(
        self: &Arc<Self>,
        consumer: Consumer,
        wary_until: Instant,
    ) -> Result<(), BrokerError> {
        let window = Window::new(self.worker.config().queues[&self.queue].prefetch);
        let mut shift = Shift {
            consumer,
            window,
            granted: 0,
            recalled: CancellationToken::new(),
            largest: 0,
            starved: false,
        };
        let ended =
            self.worker.draining.run_until_cancelled(self.consume(&mut shift, wary_until)).await;
        self.metrics.consumer_up.set(0);
        self.metrics.prefetch.set(0);
        if ended.is_none() {
            // Cancel first, or what we hand back would come straight to us again.
            let _ = timeout(Duration::from_millis(500), shift.consumer.set_window(0)).await;
        }
        shift.recalled.cancel();

        if let Some(Err(error)) = ended {
            self.worker.metrics.amqp_reconnects.inc();
            shift.consumer.close().await;
            return Err(error);
        }
        let hand_back_stragglers = async { while shift.consumer.next().await.is_ok() {} };
        self.worker.closing.run_until_cancelled(hand_back_stragglers).await;
        // Jobs that were recalled just now may still have their deliveries.
        let _ = timeout(Duration::from_millis(200), self.worker.deliveries.wait()).await;
        shift.consumer.close().await;
        Ok(())
    }

    async fn consume(
        self: &Arc<Self>,
        shift: &mut Shift,
        wary_until: Instant,
    ) -> Result<std::convert::Infallible, BrokerError> {
        // Whether the queue is paused must be known before its first job starts.
        let mut orders = self.worker.orders.subscribe();
        let _ = orders.wait_for(Option::is_some).await;
        self.adjust(shift, wary_until).await?;
        info!(queue = self.queue, "consuming");
        self.metrics.consumer_up.set(1);
        self.connected.notify_one();

        let mut tick = interval(TUNING_PERIOD);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        tick.reset();
        loop {
            tokio::select! {
                biased;
                _ = tick.tick() => self.adjust(shift, wary_until).await?,
                // Waiters can fill the window long before the next tick.
                () = self.lines.grown() => self.adjust(shift, wary_until).await?,
                delivery = shift.consumer.next() => {
                    let delivery = delivery?;
                    if !self.has_room_for(shift, &delivery) {
                        shift.starved = true;
                        self.adjust(shift, wary_until).await?;
                    } else if shift.granted > 0 || is_worn(&delivery) {
                        self.start(delivery, shift.recalled.clone());
                    }
                }
            }
        }
    }

    /// This queue's share of `bounds.held`.
    fn budget(&self) -> usize {
        self.worker.config.read().bounds.held.0 / self.worker.metrics.queues.len()
    }

    /// One delivery always fits, and so does one that is only to be replaced with a copy.
    fn has_room_for(&self, shift: &mut Shift, delivery: &Delivery) -> bool {
        let (bytes, held) =
            (delivery.message().body.len(), self.held_bytes.load(Ordering::Relaxed));
        shift.largest = shift.largest.max(bytes);
        held == 0 || held + bytes <= self.budget() || is_worn(delivery)
    }

    fn start(self: &Arc<Self>, delivery: Delivery, recalled: CancellationToken) {
        let bytes = delivery.message().body.len();
        self.held.fetch_add(1, Ordering::Relaxed);
        self.held_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.worker.metrics.held_bytes.add(bytes as i64);
        let held = Held { intake: self.clone(), recalled, bytes };
        // Boxed, or spawning would copy the large future several times.
        self.worker.deliveries.spawn(Box::pin(path::follow(held, delivery)));
    }

    /// Fits the window to the load, to the bytes held and to the operator's orders.
    async fn adjust(&self, shift: &mut Shift, wary_until: Instant) -> Result<(), BrokerError> {
        shift.consumer.check()?;
        let (config, budget) = (self.worker.config(), self.budget());
        let (held, held_bytes) =
            (self.held.load(Ordering::Relaxed), self.held_bytes.load(Ordering::Relaxed));
        let (pool, waiters) = (config.pool.concurrency, self.lines.review());
        let load = Load {
            slots: config
                .jobs_of(&self.queue)
                .map(|(_, job)| job.slots(pool))
                .sum::<usize>()
                .min(pool),
            settled: self.settled.swap(0, Ordering::Relaxed),
            waiters,
            clogged: held >= shift.granted.max(1) && waiters * 2 >= held,
            crowded: self.lines.is_crowded(),
            // In powers of two, so that it seldom changes.
            fitting: budget / shift.largest.next_power_of_two(),
        };
        shift.starved &= held_bytes > 0 && held_bytes + shift.largest > budget;
        if !shift.starved && load.settled > 0 {
            shift.largest -= shift.largest / 16;
        }

        let paused = self
            .worker
            .orders
            .borrow()
            .as_ref()
            .is_some_and(|orders| orders.paused.contains(&self.queue));
        let widest = if Instant::now() < wary_until { 1 } else { u16::MAX.into() };
        let window =
            if paused || shift.starved { 0 } else { shift.window.adjust(&load).min(widest) };
        if load.clogged && window <= shift.granted && !paused {
            self.lines.make_room();
        }
        if window != shift.granted {
            debug!(queue = self.queue, prefetch = window, "resizing the window");
            shift.consumer.set_window(window as u16).await?;
            self.metrics.prefetch.set(window as i64);
            if (1..shift.granted).contains(&window) {
                // What was taken for fast jobs would now wait long here, while other replicas idle.
                config.jobs_of(&self.queue).for_each(|(name, _)| {
                    self.worker.pool.turns.shed(self.worker.lanes[name].index, window)
                });
            }
            shift.granted = window;
        }
        self.lines.watch_for((window / 2).max(load.slots));
        if paused != (self.metrics.paused.get() == 1) {
            info!(queue = self.queue, "{}", if paused { "paused" } else { "resumed" });
            self.metrics.paused.set(paused.into());
            if paused {
                std::mem::take(&mut shift.recalled).cancel();
            }
        }
        Ok(())
    }

    /// Measures the queue, and keeps its dead letters and delay queues in place.
    async fn keep_house(&self) {
        let (broker, queue) = (&self.worker.broker, self.queue.as_str());
        self.connected.notified().await;
        let config = self.worker.config();
        let longest = config.jobs_of(queue).map(|(_, job)| *job.timeout).max();
        let _ = broker
            .advise(
                queue,
                longest.filter(|timeout| *timeout > config.amqp.ack_timeout.mul_f64(0.8)),
            )
            .await;

        let mut mended = false;
        for round in 0_u64.. {
            if !mended {
                let mending = broker.mend(queue).await;
                mended = mending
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
            mended &= timeout(DEPTH_PERIOD, self.connected.notified()).await.is_err();
        }
    }
}
