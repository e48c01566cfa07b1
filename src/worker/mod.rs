//! The worker takes each job from its delivery to its ack, and drains the replica.
//!
//! **Start with `dispatcher/path.rs`**, whose one function tells a job's life. Each queue's `intake`
//! passes deliveries to that one dispatcher. A `job` holds all that is known of one delivery, and its
//! `outcome` says how it ends. The steps that do more than decide are `prepare`, `call` and `settle`.
//!
//! Each feature has a folder, and meets the path at the steps that its header names: `batch`,
//! `crash_guard`, `database`, `debounce`, `fan_in`, `monitors`, `order`, `receipts`, `relay`, `schedules`, `series` and
//! `witness`. This file starts the worker's tasks, and ends them in their order.

mod answer_bodies;
mod batch;
mod call;
mod checkpoints;
mod crash_guard;
mod database;
mod debounce;
mod decoder_pool;
mod dispatcher;
mod event;
mod fan_in;
mod intake;
mod job;
mod job_log;
mod job_publisher;
mod monitors;
mod order;
mod outcome;
mod output_ids;
mod prepare;
mod receipts;
mod redis_calls;
mod relay;
mod reply_checks;
mod report;
mod schedules;
mod series;
mod settle;
mod shared;
mod unsettled;
mod witness;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::info;

use crate::config::{Config, ConfigError};
use crate::handler::{Handler, Handlers, MonitorEvent};
use crate::store::{LockClient, Report, Store};
use crate::telemetry::Metrics;
pub(crate) use batch::reply::{CalledJob, CalledJobs};
pub(crate) use call::outcomes::{CallEnd, outcomes_of_call};
pub(crate) use checkpoints::validate as validate_checkpoint;
pub(crate) use database::claim::add_claim;
pub(crate) use database::outcome::ClaimResult;
use dispatcher::Dispatcher;
use event::{Event, Events, ReplicaEvent};
use intake::Intake;
pub(crate) use outcome::{Attempts, Interruption, Outcome, RerunCause};
pub(crate) use schedules::check_schedules;
use shared::Shared;
use witness::WitnessKeeper;

/// How long the replica has, after the drain's deadline, to stop its jobs and hand them back.
const HAND_BACK_TIMEOUT: Duration = Duration::from_millis(2800);
/// How long the replica then has to close. With `HAND_BACK_TIMEOUT` and the process's own exit, this stays
/// under the 5 s after that deadline within which we promise to exit.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(1500);
/// Of that time, a relay has this much to end its round. The rows of a round that does not end are sent again.
const ROUND_TIMEOUT: Duration = Duration::from_millis(700);
/// Of that time too, the handlers' children have this much to clean up, even if nothing is left of the drain.
const MIN_TIME_TO_CLEAN_UP: Duration = Duration::from_secs(1);

pub(crate) struct Worker {
    shared: Arc<Shared>,
    started: Instant,
    events: Events,
    /// `run` takes these.
    receivers: Mutex<Option<EventReceivers>>,
}

struct EventReceivers {
    of_dispatcher: mpsc::UnboundedReceiver<Event>,
    from_monitors: mpsc::UnboundedReceiver<MonitorEvent>,
}

fn spawn<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(tokio::spawn(task))
}

impl Worker {
    /// Starts the handlers, and starts connecting to Redis.
    pub fn new(
        config: Config,
        handlers: &Handlers,
        metrics: Metrics,
    ) -> Result<Arc<Self>, ConfigError> {
        let (events, of_dispatcher) = mpsc::unbounded_channel();
        let (monitor_events, from_monitors) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared::new(config, handlers, metrics, &monitor_events)?);
        Ok(Arc::new(Self {
            shared,
            started: Instant::now(),
            events: Events(events),
            receivers: Mutex::new(Some(EventReceivers { of_dispatcher, from_monitors })),
        }))
    }

    pub fn config(&self) -> Arc<Config> {
        self.shared.config()
    }

    /// Uses a new config for deliveries from now on. It must have the same jobs and queues as the old one.
    pub fn reconfigure(&self, config: Config) {
        self.shared.set_config(config);
        self.events.send(ReplicaEvent::Reconfigured);
    }

    pub fn store(&self) -> Option<&Store> {
        self.shared.store.as_ref()
    }

    /// The metrics, with those that are only read on demand brought up to date.
    pub fn metrics(&self) -> &Metrics {
        let metrics = &self.shared.metrics;
        metrics.pool_slots.set(self.config().pool.slots() as i64);
        metrics.draining.set(self.shared.draining.is_cancelled().into());
        for job_type in &self.shared.types {
            job_type.metrics.handler_up.set(job_type.handler.is_up().into());
        }
        if let (Some(store), Some(redis)) = (self.store(), &metrics.redis) {
            redis.up.set(store.is_up().into());
            // These are the Redis servers that are known to have the latest writes, the primary included.
            redis.copies.set(store.copies().into());
            redis.state_lost.set(store.loss().is_some().into());
            redis.reconnects.inc_by(store.reconnects().saturating_sub(redis.reconnects.get()));
        }
        metrics
    }

    /// Why this replica is not ready. The list is empty if it is ready.
    pub fn troubles(&self) -> Vec<String> {
        report::readiness(&self.shared)
    }

    pub fn describe(&self) -> Report {
        report::describe(&self.shared, self.started)
    }

    /// Works until `stop`, then drains. `hurry` brings the drain's deadline forward to now.
    pub async fn run(&self, stop: &CancellationToken, hurry: &CancellationToken) {
        let Some(receivers) = self.receivers.lock().take() else { return };
        let (shared, closing) = (&self.shared, CancellationToken::new());
        let mut dispatcher = spawn(
            Dispatcher::new(shared.clone(), self.events.clone()).run(receivers.of_dispatcher),
        );
        let _monitors = spawn(monitors::keep_listening(
            shared.clone(),
            receivers.from_monitors,
            self.events.clone(),
        ));
        let intake =
            |queue| spawn(Intake::new(shared, queue, self.events.clone()).run(closing.clone()));
        let intakes = (0..shared.queues.len()).map(intake);
        let config = self.config();
        // A queue has a sequencer if it is ordered, or if one of its jobs has `debounce`.
        let sequenced = (0..shared.queues.len())
            .filter(|&queue| config.queues[&shared.queues[queue]].is_sequenced());
        let sequencer =
            |queue| spawn(order::keep_sequencing(shared.clone(), queue, self.events.clone()));
        let intakes: Vec<_> = intakes.chain(sequenced.map(sequencer)).collect();
        let schedule = |name: &String| spawn(schedules::keep_firing(shared.clone(), name.clone()));
        let schedules: Vec<_> = config.schedules.keys().map(schedule).collect();
        let reporting =
            spawn(report::keep_reporting(shared.clone(), self.started, self.events.clone()));
        let _upkeep: Vec<_> =
            shared.databases.values().map(|session| spawn(session.clone().run_upkeep())).collect();
        let relay = |session| spawn(relay::keep_relaying(shared.clone(), session));
        let relays: Vec<_> = shared.databases.values().cloned().map(relay).collect();
        let witness = WitnessKeeper::new(shared, self.events.clone());
        let witness = witness.map(|keeper| spawn(keeper.run_until(closing.clone())));

        // The dispatcher ends by itself only if it panics, and a replica must not live on without it.
        let mut drained = stop.run_until_cancelled(&mut dispatcher).await;
        let drain_ends = Instant::now() + *self.config().shutdown.drain;
        shared.draining.cancel();
        shared.types.iter().for_each(|job_type| job_type.handler.tell_of_drain());
        if drained.is_none() {
            self.events.send(ReplicaEvent::Drain);
            let in_time = timeout_at(drain_ends, &mut dispatcher);
            drained = hurry.run_until_cancelled(in_time).await.and_then(Result::ok);
        }
        if drained.is_none() {
            self.events.send(ReplicaEvent::DrainTimedOut);
            drained = timeout(HAND_BACK_TIMEOUT, &mut dispatcher).await.ok();
        }
        drop((dispatcher, reporting, schedules));
        closing.cancel();

        let sign_off = async {
            // A dispatcher that has drained returns its lock client, which has releases left to send.
            let mut locks = drained.and_then(Result::ok).flatten();
            // Locks are released at once. Receipts are released as the closing channels confirm their acks.
            let flushing = OptionFuture::from(locks.as_mut().map(LockClient::flush));
            tokio::join!(flushing, join_all(intakes));
            let in_redis = async {
                if let Some((store, mut locks)) = self.store().zip(locks) {
                    locks.flush().await;
                    // This takes the replica off the fleet's list.
                    let _ = store.sign_off().await;
                }
            };
            let in_databases = shared.databases.values().map(|session| session.release_receipts());
            tokio::join!(in_redis, join_all(in_databases));
        };
        let closed = async {
            let _ = timeout(ROUND_TIMEOUT, join_all(relays)).await;
            tokio::join!(
                OptionFuture::from(witness),
                shared.broker.close(),
                sign_off,
                shared.tracer.flush(CLOSE_TIMEOUT)
            )
        };
        let _ = tokio::join!(timeout(CLOSE_TIMEOUT, closed), self.end_handlers(drain_ends, hurry));
        info!("stopped");
    }

    /// The handlers' children may use what the jobs have left of the drain to clean up.
    async fn end_handlers(&self, drain_ends: Instant, hurry: &CancellationToken) {
        let handlers = || self.shared.types.iter().map(|job_type| &job_type.handler);
        let out_of_time = async {
            sleep(MIN_TIME_TO_CLEAN_UP).await;
            hurry.run_until_cancelled(sleep_until(drain_ends)).await;
        };
        tokio::select! {
            _ = join_all(handlers().map(Handler::shut_down)) => {}
            () = out_of_time => drop(join_all(handlers().map(Handler::kill)).await),
        }
    }
}
