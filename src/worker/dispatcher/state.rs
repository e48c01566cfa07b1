//! What the dispatcher holds. A job is owned by `jobs`, `unreplicated`, `awaiting_turn`, a `to_copy` or a task of its own, and the
//! other tables name it by its id.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use serde_json::value::RawValue;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;
use tokio::time::Instant;

use super::table::{MissingEntry, Table};
use crate::admission::{
    Admission, BatchSettings, GroupId, JobId, PerJob, Settings, Time, TypeSettings,
};
use crate::broker::Delivery;
use crate::config::{Config, JobConfig};
use crate::job::Keys;
use crate::store::{Controls, Durability, LockClient, LockRequest};
use crate::worker::call::RunningCall;
use crate::worker::event::{Events, IntakeCommand, JobEvent, QueueConnection};
use crate::worker::job::Job;
use crate::worker::series::progress::SeriesProgress;
use crate::worker::shared::{JobType, Shared};

pub(in crate::worker) struct Dispatcher {
    pub(super) shared: Arc<Shared>,
    pub(super) events: Events,
    pub(super) admission: Admission,
    pub(super) queues: Vec<QueueState>,

    /// Each job from its admission until it has ended.
    pub(super) jobs: Table<Box<Job>>,
    pub(super) last_job_id: JobId,
    pub(super) groups: Table<Group>,
    /// The calls of handlers that are under way, by the id of their first job.
    pub(super) calls: Table<Call>,
    /// Jobs that have ended and wait for Redis's replicas, in the order in which they ended.
    pub(super) unreplicated: VecDeque<(JobId, Box<Job>)>,
    /// The jobs that wait for the jobs before them in their series.
    pub(super) awaiting_turn: Table<AwaitedStep>,
    pub(super) series: SeriesProgress,
    /// The jobs that had started when their connection to the broker was lost.
    pub(super) disconnected: BTreeSet<JobId>,

    /// This and `durability` are `None` if no job needs Redis.
    pub(super) locks: Option<LockClient>,
    /// Tells how far Redis's replicas have confirmed the commits.
    pub(super) durability: Option<watch::Receiver<Durability>>,
    pub(super) redis_status: RedisStatus,
    /// The operator's pauses and cancels. They are `None` until they have been read from Redis.
    pub(super) controls: Option<Controls>,
    pub(super) is_draining: bool,
    /// The time at which the current turn of the loop began.
    pub(super) now: Instant,
    /// One moment on both clocks. Admission's time is counted from it, so that it cannot jump.
    clock_origin: (Instant, Time),
}

/// One lock request to Redis, and the jobs that run under it. That is a single job, unless the jobs
/// have `batch` or `commit = "grouped"`.
pub(super) struct Group {
    /// The job that made the request, and its keys.
    pub first: JobId,
    pub first_keys: Arc<Keys>,
    pub job_type: Arc<JobType>,
    pub granted_at: Option<Instant>,
    /// The jobs that Redis has been asked to add to the request, until it answers.
    pub requested_followers: Vec<JobId>,
    /// The jobs that Redis has been asked to commit, until it answers.
    pub committing: Vec<JobId>,
    /// The first job of the group's latest call, with its request and its fencing token.
    pub last_started: Option<(JobId, Arc<LockRequest>, u64)>,
    /// The state of the group's keys as Redis has read it, and as the group's jobs have changed it since.
    pub state: HashMap<String, Box<RawValue>>,
}

pub(super) struct Call {
    /// All jobs that admission has started together. One that has an outcome already is left out of the call.
    pub jobs: PerJob<JobId>,
    /// The group is `None` for jobs that need nothing of Redis.
    pub group: Option<GroupId>,
    pub handler: RunningCall,
}

/// What a job of a series does once it has its turn.
pub(super) enum AwaitedStep {
    /// The job has its locks and its slot.
    Start {
        group: Option<GroupId>,
        lock_wait: Duration,
    },
    Settle(Box<Job>),
}

/// The way to the intake of a work queue or of an overflow queue.
#[derive(Default)]
pub(super) struct IntakeLink {
    /// This is set while the queue is connected.
    pub commands: Option<UnboundedSender<IntakeCommand>>,
    /// The deliveries that found no room, or whose jobs are not to start here. They go to the intake after any command
    /// to narrow the window, so that the broker does not deliver them here again at once.
    pub to_hand_back: Vec<Delivery>,
}

#[derive(Default)]
pub(super) struct OverflowQueueState {
    pub intake: IntakeLink,
    /// The jobs that are to be set aside here, and are in no publish yet.
    pub to_copy: VecDeque<(JobId, Box<Job>)>,
    pub is_copying: bool,
}

#[derive(Default)]
pub(super) struct QueueState {
    pub intake: IntakeLink,
    /// This is set while the queue is connected.
    pub connection: Option<QueueConnection>,
    pub overflow: Vec<OverflowQueueState>,
    /// How many overflow queues admission has asked for.
    pub wanted_overflow_queues: usize,
    /// The queue is connected, and neither paused nor draining.
    pub is_open: bool,
    /// The deliveries that take time to decode, and those behind them, which must keep their order.
    pub decoding: FuturesOrdered<BoxFuture<'static, JobEvent>>,
}

/// The connection to Redis, as the jobs that wait for it see it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RedisStatus {
    Up,
    Down,
    /// Redis is back, and the broker has yet to confirm that the waiting deliveries are still ours.
    Returning,
}

impl Dispatcher {
    pub fn new(shared: Arc<Shared>, events: Events) -> Self {
        let (config, store, now) = (shared.config(), shared.store.as_ref(), Instant::now());
        Self {
            events,
            admission: Admission::new(&admission_settings(&shared, &config), shared.queues.len()),
            queues: shared.queues.iter().map(|_| QueueState::default()).collect(),
            jobs: Table::new("job"),
            last_job_id: 0,
            groups: Table::new("group"),
            calls: Table::new("call"),
            unreplicated: VecDeque::new(),
            awaiting_turn: Table::new("job that awaits its turn"),
            series: SeriesProgress::default(),
            disconnected: BTreeSet::new(),
            locks: store.map(|store| store.lock_client_for_jobs(config.bounds.max_job_state().0)),
            durability: store.map(|store| store.durability()),
            redis_status: RedisStatus::Up,
            controls: store.is_none().then(Controls::default),
            is_draining: false,
            now,
            clock_origin: (now, SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()),
            shared,
        }
    }

    pub(super) fn read_clock(&mut self) {
        let (origin, unix_time_at_origin) = self.clock_origin;
        self.now = Instant::now();
        let time = unix_time_at_origin + (self.now - origin);
        self.admission.set_time(time);
        self.series.set_time(time);
    }

    pub(super) fn locks(&mut self) -> Result<&mut LockClient, MissingEntry> {
        self.locks.as_mut().ok_or(MissingEntry("connection to Redis"))
    }

    /// The type of a job that has been admitted.
    pub(super) fn type_of(&self, id: JobId) -> Result<Arc<JobType>, MissingEntry> {
        self.jobs.get(id)?.job_type.clone().ok_or(MissingEntry("type for an admitted job"))
    }

    pub(super) fn is_cancelled(&self, job: &Job) -> bool {
        let cancels = self.shared.cancels.lock();
        job.request.cancel_labels().any(|label| cancels.contains(label))
    }

    /// Whether the job is cancelled, or its task is revoked.
    pub(super) fn must_not_start(&self, job: &Job) -> bool {
        self.is_cancelled(job) || job.is_revoked()
    }

    pub(super) fn remove_job(&mut self, id: JobId) -> Result<Box<Job>, MissingEntry> {
        self.disconnected.remove(&id);
        self.jobs.remove(id)
    }

    /// Gives a job to a task of its own. The event that `task` returns is sent back to the dispatcher. The job sends
    /// `HeldUp` if it has to wait for a server, so that it stops counting towards its queue's window.
    pub(super) fn spawn_with<F>(
        &self,
        id: JobId,
        mut job: Box<Job>,
        task: impl FnOnce(Box<Job>) -> F,
    ) where
        F: Future<Output = JobEvent> + Send + 'static,
    {
        let events = self.events.clone();
        job.on_held_up = Some(Box::new(move || events.send(JobEvent::HeldUp(id))));
        let (events, task) = (self.events.clone(), task(job));
        tokio::spawn(async move { events.send(task.await) });
    }
}

/// The bounds on how many jobs run at once, in the form that admission takes.
pub(super) fn admission_settings(shared: &Shared, config: &Config) -> Settings {
    let pool = config.pool.slots();
    // A handler that several jobs share has the index of the first job that names it.
    let mut first_users = HashMap::new();
    let types = config.jobs.values().enumerate().map(|(index, job)| TypeSettings {
        queue: shared.queues.binary_search(&job.queue).unwrap_or_default(),
        handler: job.handler_name().map_or(index, |name| *first_users.entry(name).or_insert(index)),
        slots: job.slots(pool),
        needs_redis: job.needs_redis(),
        batch: job.batch.map(|batch| BatchSettings { size: batch.size, wait: *batch.wait }),
    });
    // Only a `process` handler has a capacity.
    let capacity = |job: &JobConfig| job.handler.as_ref()?.capacity();
    let handlers =
        config.jobs.values().map(|job| capacity(job).map_or(pool, |size| size.min(pool)));
    Settings { pool, handlers: handlers.collect(), types: types.collect() }
}
