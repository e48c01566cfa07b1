//! What all parts of the worker use: the config, the servers, the handlers and telemetry.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Once};

use parking_lot::{Mutex, RwLock};
use tokio_util::sync::CancellationToken;

use super::decoders::Decoders;
use super::guard::Guard;
use super::link::Link;
use super::sequencer_status::SequencerStatus;
use super::unsettled::Unsettled;
use super::witness::Witness;
use crate::broker::Broker;
use crate::config::{Config, ConfigError};
use crate::handler::{Handler, Handlers};
use crate::store::{LocalLine, RunningJob, SessionRole, Store};
use crate::telemetry::{JobMetrics, Metrics, Tracer};

/// All that the jobs of one name share.
pub(super) struct JobType {
    pub name: Arc<str>,
    pub queue: Arc<str>,
    pub handler: Handler,
    pub database: Option<Arc<Link>>,
    pub uses_redis: bool,
    /// Its keys may have state, so it waits while Redis has lost data.
    pub needs_state: bool,
    pub metrics: JobMetrics,
    pub warned_of_no_id: Once,
}

/// What the replica was doing a moment ago, for its report.
#[derive(Clone, Default)]
pub(super) struct Activity {
    pub running: Vec<RunningJob>,
    pub lines: Vec<LocalLine>,
    pub youngest_run_ms: u64,
}

pub(super) struct Shared {
    config: RwLock<Arc<Config>>,
    pub broker: Broker,
    pub store: Option<Store>,
    pub databases: BTreeMap<String, Arc<Link>>,
    pub guard: Guard,
    pub decoders: Decoders,
    pub witness: Witness,
    pub metrics: Metrics,
    pub tracer: Tracer,
    /// In the order of the config's jobs, and of its work queues.
    pub types: Vec<JobType>,
    pub queues: Vec<String>,
    pub unsettled: Vec<Unsettled>,
    pub sequencers: Vec<SequencerStatus>,
    pub activity: Mutex<Activity>,
    /// The fleet has been told that this replica is ready.
    pub is_listed: AtomicBool,
    pub draining: CancellationToken,
}

impl Shared {
    /// Starts the handlers, and connecting to Redis.
    pub fn new(config: Config, handlers: &Handlers, metrics: Metrics) -> Result<Self, ConfigError> {
        let databases: BTreeMap<_, _> = config
            .used_databases()
            .map(|(name, it)| (name.clone(), Link::open(name, it, metrics.databases[name].clone())))
            .collect();
        let types = config.jobs.iter().map(|(name, job)| {
            Ok(JobType {
                name: name.as_str().into(),
                queue: job.queue.as_str().into(),
                handler: Handler::start(name, &config, handlers)?,
                database: job.database.as_ref().and_then(|name| databases.get(name)).cloned(),
                uses_redis: job.needs_redis(),
                needs_state: job.needs_state(),
                metrics: metrics.jobs[name].clone(),
                warned_of_no_id: Once::new(),
            })
        });
        let types = types.collect::<Result<_, _>>()?;
        let store =
            config.redis.as_ref().map(|redis| Store::open(&config, redis, SessionRole::Replica));
        let gauges = config.work_queues().map(|(name, _)| metrics.queues[name].unsettled.clone());
        Ok(Self {
            unsettled: gauges.map(Unsettled::new).collect(),
            sequencers: config.work_queues().map(|_| SequencerStatus::default()).collect(),
            broker: Broker::new(&config),
            decoders: Decoders::default(),
            guard: Guard::new(store.clone(), &config.namespace),
            witness: Witness::new(&config),
            store,
            databases,
            metrics,
            tracer: Tracer::from_environment(),
            types,
            queues: config.work_queues().map(|(name, _)| name.clone()).collect(),
            activity: Mutex::default(),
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

    pub fn type_named(&self, name: &str) -> Option<usize> {
        self.types.binary_search_by(|job_type| (*job_type.name).cmp(name)).ok()
    }
}
