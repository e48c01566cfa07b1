//! What all parts of the worker use: the config, the servers, the handlers and telemetry.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once};

use parking_lot::{Mutex, RwLock};
use tokio::sync::mpsc::UnboundedSender;
use tokio_util::sync::CancellationToken;

use super::crash_guard::marks::CrashGuard;
use super::database::session::DatabaseSession;
use super::decoder_pool::DecoderPool;
use super::order::status::SequencerStatus;
use super::unsettled::UnsettledJobs;
use super::witness::status::WitnessStatus;
use crate::broker::Broker;
use crate::config::{CommitMode, Config, ConfigError};
use crate::handler::{Handler, Handlers, MonitorEvent};
use crate::store::{Cancels, LocalLine, RunningJob, SessionRole, Store, StoreError, TenantReport};
use crate::telemetry::{JobMetrics, Metrics, Tracer};

/// What all jobs of one name in the config share. Nothing here changes when the config is reloaded.
pub(super) struct JobType {
    /// The index of this type in `Shared::types`, by which admission knows it.
    pub index: usize,
    pub name: Arc<str>,
    pub queue: Arc<str>,
    pub handler: Handler,
    pub commit_target: CommitTarget,
    pub uses_redis: bool,
    /// The keys of these jobs may have state, so they wait while Redis has lost data.
    pub needs_state: bool,
    pub metrics: JobMetrics,
    /// Lets the warning about a job that has no id be logged once for the type.
    pub warned_of_no_id: Once,
    /// This replica runs the type's jobs as fast as its sequencer can give them out. The dispatcher keeps this current.
    pub is_fast: AtomicBool,
}

/// Where the jobs of a type commit.
pub(super) enum CommitTarget {
    /// Each call of the handler has a commit of its own in Redis.
    Redis,
    /// Jobs that run one after another on a busy key see each other's state, and share one commit.
    RedisGrouped,
    /// The handler commits in its own transaction. The commit in Redis that follows only records that.
    Database(Arc<DatabaseSession>),
}

impl JobType {
    pub fn database(&self) -> Option<&DatabaseSession> {
        match &self.commit_target {
            CommitTarget::Database(session) => Some(session),
            CommitTarget::Redis | CommitTarget::RedisGrouped => None,
        }
    }
}

/// What the dispatcher was doing a moment ago, for the replica's report.
#[derive(Clone, Default)]
pub(super) struct Activity {
    /// The jobs that have been running longest.
    pub running: Vec<RunningJob>,
    /// The longest of the replica's lines.
    pub lines: Vec<LocalLine>,
    /// The tenants that have the most jobs waiting.
    pub tenants: Vec<TenantReport>,
    /// The age of the running job that started last.
    pub youngest_run_ms: u64,
}

pub(super) struct Shared {
    config: RwLock<Arc<Config>>,
    pub broker: Broker,
    /// The store is `None` if the config has no `redis` section and nothing in it needs Redis.
    pub store: Option<Store>,
    pub databases: BTreeMap<String, Arc<DatabaseSession>>,
    pub crash_guard: CrashGuard,
    pub decoders: DecoderPool,
    pub witness: WitnessStatus,
    pub metrics: Metrics,
    pub tracer: Tracer,
    /// The job types, sorted by name.
    pub types: Vec<Arc<JobType>>,
    /// The names of the queues that jobs are taken from, sorted. The next two have an entry for each.
    pub queues: Vec<String>,
    /// The jobs that are held up because the broker does not take their copies or follow-ups.
    pub unsettled: Vec<UnsettledJobs>,
    pub sequencers: Vec<SequencerStatus>,
    pub activity: Mutex<Activity>,
    pub cancels: Mutex<Cancels>,
    /// The fleet has been told that this replica is ready.
    pub is_listed: AtomicBool,
    pub draining: CancellationToken,
}

impl Shared {
    /// Starts the handlers, and begins to connect to Redis.
    pub fn new(
        config: Config,
        handlers: &Handlers,
        metrics: Metrics,
        monitor_events: &UnboundedSender<MonitorEvent>,
    ) -> Result<Self, ConfigError> {
        let mut databases = BTreeMap::new();
        for (name, settings) in &config.databases {
            let session = DatabaseSession::open(name, settings, metrics.databases[name].clone());
            databases.insert(name.clone(), session);
        }
        let mut types = Vec::new();
        for (index, (name, job)) in config.jobs.iter().enumerate() {
            let commit_target = match (&job.database, job.commit) {
                (Some(database), _) => CommitTarget::Database(databases[database].clone()),
                (None, CommitMode::Grouped) => CommitTarget::RedisGrouped,
                (None, _) => CommitTarget::Redis,
            };
            types.push(Arc::new(JobType {
                index,
                name: name.as_str().into(),
                queue: job.queue.as_str().into(),
                handler: Handler::start_with_monitor(
                    name,
                    &config,
                    handlers,
                    Some(monitor_events),
                )?,
                commit_target,
                uses_redis: job.needs_redis(),
                needs_state: job.needs_state(),
                metrics: metrics.jobs[name].clone(),
                warned_of_no_id: Once::new(),
                is_fast: AtomicBool::new(false),
            }));
        }
        let store =
            config.redis.as_ref().map(|redis| Store::open(&config, redis, SessionRole::Replica));
        let gauges = config.work_queues().map(|(name, _)| metrics.queues[name].unsettled.clone());
        Ok(Self {
            unsettled: gauges.map(UnsettledJobs::new).collect(),
            sequencers: config.work_queues().map(|_| SequencerStatus::default()).collect(),
            broker: Broker::new(&config),
            decoders: DecoderPool::default(),
            crash_guard: CrashGuard::new(store.clone(), &config.namespace),
            witness: WitnessStatus::new(&config),
            store,
            databases,
            metrics,
            tracer: Tracer::from_environment(),
            types,
            queues: config.work_queues().map(|(name, _)| name.clone()).collect(),
            activity: Mutex::default(),
            cancels: Mutex::default(),
            is_listed: AtomicBool::new(false),
            draining: CancellationToken::new(),
            config: RwLock::new(Arc::new(config)),
        })
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.read().clone()
    }

    pub fn set_config(&self, config: Config) {
        *self.config.write() = Arc::new(config);
    }

    pub fn type_named(&self, name: &str) -> Option<Arc<JobType>> {
        let index = self.types.binary_search_by(|job_type| (*job_type.name).cmp(name)).ok()?;
        Some(self.types[index].clone())
    }

    /// A queue is not consumed before this holds, as a monitor learns while it starts which tasks are revoked.
    pub fn have_monitors_started(&self, queue: &str) -> bool {
        !self.types.iter().any(|it| &*it.queue == queue && it.handler.awaits_monitor())
    }

    /// Redis's epoch, which changes at each restart or failover, if Redis is known to have all its data.
    /// It is 0 for a replica that uses no Redis.
    pub fn epoch_unless_lost(&self) -> Result<u64, StoreError> {
        let Some(store) = &self.store else { return Ok(0) };
        if let Some(loss) = store.loss() {
            return Err(StoreError::Unavailable(loss));
        }
        let durability = store.durability();
        let durability = durability.borrow();
        if self.witness.has_checked(&durability) {
            Ok(durability.epoch())
        } else {
            Err(StoreError::Unavailable("it has yet to be compared with the witness".to_owned()))
        }
    }
}
