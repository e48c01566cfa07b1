//! What the dispatcher holds, and how a job leaves it.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use rustc_hash::FxHashMap;
use serde_json::value::RawValue;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;
use tokio::time::Instant;

use super::confirmations::Unconfirmed;
use crate::admission::{
    Admission, BatchSettings, GroupId, JobId, RunResult, Settings, Time, TypeSettings,
};
use crate::broker::Delivery;
use crate::config::{Config, JobConfig};
use crate::job::Keys;
use crate::store::{
    Author, Change, Controls, Durability, Grant, HistoryWrite, LockClient, LockRequest, Outputs,
};
use crate::worker::event::{Command, Event, Events};
use crate::worker::fate::Fate;
use crate::worker::received::{Prepared, Received, Runnable};
use crate::worker::run::Run;
use crate::worker::settle::{settle, settle_at_once};
use crate::worker::shared::Shared;

pub(super) struct Job {
    pub received: Received,
    pub runnable: Runnable,
    pub arrived: Instant,
    /// From its grant to its start.
    pub grant: Option<Grant>,
    /// That of its latest run.
    pub fence: Option<u64>,
    /// From the end of its run to its commit.
    pub changes: BTreeMap<String, Change>,
    pub history: Vec<HistoryWrite>,
    pub fate: Option<Fate>,
    /// How often an optimistic run has been repeated.
    pub conflicts: u32,
    /// Its handler has been called for this delivery.
    pub has_run: bool,
    /// Only its database knew it for a duplicate. It commits in Redis, which then knows it too.
    pub was_done_before: bool,
    pub turn: Option<AckTurn>,
}

/// Where no record keeps what a batch sends, a crash must have all of its jobs run again. So the
/// job that sends it is acked first, and tells the others.
pub(super) enum AckTurn {
    First(watch::Sender<bool>),
    Later(watch::Receiver<bool>),
}

/// A call of a handler for several jobs.
pub(super) struct Batch {
    /// All of its jobs, with the result of each that is left out of the call.
    pub jobs: Vec<(JobId, Option<RunResult>)>,
}

impl Job {
    /// One that is acked after the sender of its batch runs again after a crash, and needs its place then.
    pub fn frees_place_in_commit(&self, shared: &Shared) -> bool {
        let Some(Fate::Done(outputs)) = &self.fate else { return false };
        self.turn.is_none() && !self.received.has_to_send(shared, outputs)
    }

    pub fn settings(&self, shared: &Shared) -> &JobConfig {
        &self.received.config.jobs[&*shared.types[self.runnable.job_type].name]
    }

    pub fn duplicate(&self, outputs: Outputs) -> Fate {
        if self.has_run { Fate::Duplicate(outputs) } else { self.received.duplicate(outputs) }
    }

    /// What its changes add to the histories of their keys.
    pub fn history_writes(&self, shared: &Shared) -> Vec<HistoryWrite> {
        let keep @ 1.. = self.settings(shared).history else { return Vec::new() };
        let fence = self.fence.unwrap_or_default();
        let author = Author {
            job: &shared.types[self.runnable.job_type].name,
            id: &self.runnable.id,
            fence,
        };
        let changes = self.changes.iter();
        changes
            .map(|(key, it)| HistoryWrite::new(key, &it.value, it.expiry, author, keep))
            .collect()
    }
}

/// A request to Redis, and the jobs that run under it.
pub(super) struct Group {
    pub first: JobId,
    pub job_type: usize,
    pub granted_at: Option<Instant>,
    /// The jobs of the call to extend it, or to commit it, that is under way.
    pub invited: Vec<JobId>,
    pub committing: Vec<JobId>,
    /// The job that has started last, with its claim and its token.
    pub running: Option<(JobId, Arc<LockRequest>, u64)>,
    /// For grouped commits: the keys of its first job, and the state as its jobs have left it so far.
    pub first_keys: Option<Arc<Keys>>,
    pub state: HashMap<String, Box<RawValue>>,
}

#[derive(Default)]
pub(super) struct Queue {
    /// Set while it is connected.
    pub commands: Option<UnboundedSender<Command>>,
    pub has_fixed_window: bool,
    pub is_open: bool,
    /// Deliveries that take time to prepare, and those behind them, which must keep their order.
    pub preparing: FuturesOrdered<BoxFuture<'static, (JobId, Prepared)>>,
    /// Deliveries to hand back, once any resize is on its way.
    pub returns: Vec<Delivery>,
}

/// The connection to Redis, as the jobs that wait for it see it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RedisLink {
    Up,
    Down,
    /// Redis is back, and the broker has yet to confirm the deliveries that have waited.
    Returning,
}

pub(in crate::worker) struct Dispatcher {
    pub(super) shared: Arc<Shared>,
    pub(super) events: Events,
    pub(super) admission: Admission,
    /// `None` without Redis.
    pub(super) requests: Option<LockClient>,
    pub(super) durability: Option<watch::Receiver<Durability>>,
    pub(super) redis_link: RedisLink,
    /// In the order in which they have ended.
    pub(super) unconfirmed: VecDeque<Unconfirmed>,
    pub(super) queues: Vec<Queue>,
    pub(super) jobs: FxHashMap<JobId, Box<Job>>,
    pub(super) last_job: JobId,
    pub(super) groups: FxHashMap<GroupId, Group>,
    pub(super) runs: FxHashMap<JobId, (Run, Option<GroupId>)>,
    /// The runs that are batches, by their first jobs.
    pub(super) batches: FxHashMap<JobId, Batch>,
    /// Jobs that had started when their connection was lost.
    pub(super) disconnected: BTreeSet<JobId>,
    /// `None` until they have been read, if there is a Redis to read them from.
    pub(super) orders: Option<Controls>,
    pub(super) is_draining: bool,
    pub(super) now: Instant,
    /// One moment on both clocks. Admission's time is counted from it, so that it cannot jump.
    origin: (Instant, Time),
}

impl Dispatcher {
    pub fn new(shared: Arc<Shared>, events: Events) -> Self {
        let (config, now) = (shared.config(), Instant::now());
        Self {
            events,
            admission: Admission::new(&admission_settings(&shared, &config), shared.queues.len()),
            requests: shared
                .store
                .as_ref()
                .map(|store| store.requests_of_jobs(config.bounds.job_state().0)),
            durability: shared.store.as_ref().map(|store| store.durability()),
            redis_link: RedisLink::Up,
            unconfirmed: VecDeque::new(),
            queues: shared.queues.iter().map(|_| Queue::default()).collect(),
            jobs: FxHashMap::default(),
            last_job: 0,
            groups: FxHashMap::default(),
            runs: FxHashMap::default(),
            batches: FxHashMap::default(),
            disconnected: BTreeSet::new(),
            orders: shared.store.is_none().then(Controls::default),
            is_draining: false,
            now,
            origin: (now, SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()),
            shared,
        }
    }

    pub(super) fn read_clock(&mut self) {
        self.now = Instant::now();
        self.admission.set_time(self.origin.1 + (self.now - self.origin.0));
    }

    pub(super) fn is_cancelled(&self, job: &Runnable) -> bool {
        self.orders.as_ref().is_some_and(|orders| orders.cancelled.contains(&job.claim.label))
    }

    pub(super) fn remove(&mut self, id: JobId) -> Option<Box<Job>> {
        self.disconnected.remove(&id);
        self.jobs.remove(&id)
    }

    /// Gives a job that has not started another fate.
    pub(super) fn withdraw(&mut self, id: JobId, fate: Fate) {
        if self.admission.withdraw(id)
            && let Some(job) = self.remove(id)
        {
            self.settle(id, job.received, fate);
        }
    }

    /// Carries out a delivery's fate. Admission must be done with its job.
    pub(super) fn settle(&mut self, job: JobId, received: Received, fate: Fate) {
        self.settle_with(job, received, fate, None);
    }

    /// A fate that rests on what Redis has said waits for Redis's replicas.
    pub(super) fn settle_with(
        &mut self,
        job: JobId,
        received: Received,
        fate: Fate,
        turn: Option<AckTurn>,
    ) {
        if received.position.is_none() || matches!(fate, Fate::Requeued | Fate::Deferred { .. }) {
            return self.settle_now(job, received, fate, turn);
        }
        self.unconfirmed.push_back(Unconfirmed { job, received, fate, turn });
    }

    pub(super) fn settle_now(
        &mut self,
        job: JobId,
        received: Received,
        fate: Fate,
        turn: Option<AckTurn>,
    ) {
        if let Some(turn) = turn {
            return self.settle_in_turn(job, received, fate, turn);
        }
        let Some((received, fate)) = settle_at_once(&self.shared, received, fate) else {
            return self.admission.settled(job);
        };
        let (shared, events) = (self.shared.clone(), self.events.clone());
        tokio::spawn(async move {
            let set_aside = || drop(events.send(Event::HeldUp { job }));
            settle(&shared, received, fate, &set_aside).await;
            let _ = events.send(Event::Settled { job });
        });
    }
}

pub(super) fn admission_settings(shared: &Shared, config: &Config) -> Settings {
    let pool = config.pool.concurrency;
    // A shared handler has the index of the first job that names it.
    let mut first_users = HashMap::new();
    let types = config.jobs.values().enumerate().map(|(index, job)| TypeSettings {
        queue: shared.queues.binary_search(&job.queue).unwrap_or_default(),
        handler: job.handler_name().map_or(index, |name| *first_users.entry(name).or_insert(index)),
        slots: job.slots(pool),
        needs_redis: job.needs_redis(),
        batch: job.batch.map(|batch| BatchSettings { size: batch.size, wait: *batch.wait }),
    });
    let capacity = |job: &JobConfig| job.handler.as_ref()?.capacity();
    let handlers =
        config.jobs.values().map(|job| capacity(job).map_or(pool, |size| size.min(pool)));
    Settings { pool, handlers: handlers.collect(), types: types.collect() }
}
