//! The config: its keys, how it is loaded, and what makes it valid.
//!
//! The doc comments of types that derive `JsonSchema` are the descriptions in the published schema.

mod daemon;
mod database;
mod database_url;
mod defaults;
mod error;
mod explain;
mod file_format;
mod former_name;
mod handler;
mod job;
mod live_keys;
mod load;
mod queue;
mod reload;
mod schedule;
mod secret;
mod servers;
mod state_expiry;
mod tasks;
mod time;
mod validate;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

pub(crate) use daemon::{
    AdminConfig, Bounds, ConsoleConfig, LocksConfig, LogConfig, LogFormat, LogLevel, PoolConfig,
    ShutdownConfig,
};
pub(crate) use database::{DatabaseConfig, TlsUse};
pub(crate) use database_url::{DatabaseServer, DatabaseUrl};
pub use error::ConfigError;
pub(crate) use handler::{HandlerConfig, HandlerInput, HandlerKind, MonitorProcess};
pub(crate) use job::{CommitMode, DebounceConfig, JobConfig, Locking, RetryConfig};
pub(crate) use queue::{AfterDead, Prefetch, QueueConfig, QueueKind, SEQUENCER_QUEUE_SUFFIXES};
pub(crate) use schedule::ScheduleConfig;
pub(crate) use secret::{Secret, SecretUrl, UnreadableCredentialFile};
pub(crate) use servers::{
    AmqpConfig, RedisConfig, SentinelConfig, TlsConfig, Verification, WaitForReplicas,
};
pub(crate) use state_expiry::KeyExpiry;
pub(crate) use time::{Expiry, parse_expiry, parse_time, parse_time_in_utc};
pub(crate) use validate::LEASE_RANGE;
use validate::MAX_CONCURRENCY;
pub(crate) use values::{Period, Rate, Size};

/// Everything that a daemon or a client is told: one TOML or YAML file, overridden by
/// `LEASEHOLD__SECTION__KEY` variables.
#[derive(Clone, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Replicas that share it share locks, state and records.
    #[default("leasehold")]
    pub(crate) namespace: String,
    pub(crate) amqp: AmqpConfig,
    /// Without it, Redis is used (at its default address) only if a job needs it.
    pub(crate) redis: Option<RedisConfig>,
    /// PostgreSQL databases by name, for jobs to commit in. Replicas also relay the outbox of each.
    pub(crate) databases: BTreeMap<String, DatabaseConfig>,
    pub(crate) admin: AdminConfig,
    pub(crate) console: ConsoleConfig,
    pub(crate) log: LogConfig,
    pub(crate) pool: PoolConfig,
    pub(crate) locks: LocksConfig,
    pub(crate) shutdown: ShutdownConfig,
    pub(crate) bounds: Bounds,
    /// Settings by queue name. A queue that a job names needs no entry.
    pub(crate) queues: BTreeMap<String, QueueConfig>,
    /// Handlers by name. The jobs that name a `process` handler share its children.
    handlers: BTreeMap<String, HandlerConfig>,
    /// Any keys of a job, for every job that does not give them itself.
    #[serde(skip_serializing)]
    #[allow(
        dead_code,
        reason = "only the schema needs it, as loading moves these keys into the jobs"
    )]
    defaults: Option<JobConfig>,
    /// Settings by job name.
    pub(crate) jobs: BTreeMap<String, JobConfig>,
    /// Jobs that the fleet enqueues by the clock, by name.
    pub(crate) schedules: BTreeMap<String, ScheduleConfig>,
    /// The file that the config was loaded from.
    #[serde(skip)]
    pub(crate) path: Option<PathBuf>,
    /// The keys and values that the user has set, secrets included, with `[defaults]` copied into the jobs.
    /// A reload compares them.
    #[serde(skip)]
    raw_values: serde_json::Value,
}

impl std::fmt::Debug for Config {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Config").field("namespace", &self.namespace).finish_non_exhaustive()
    }
}

impl Config {
    pub(crate) fn jobs_of(&self, queue: &str) -> impl Iterator<Item = (&String, &JobConfig)> {
        self.jobs.iter().filter(move |(_, job)| job.queue == queue)
    }

    /// Whether any job of `queue` waits while Redis has lost data.
    pub(crate) fn needs_state(&self, queue: &str) -> bool {
        self.jobs_of(queue).any(|(_, job)| job.needs_state())
    }

    /// The part of `bounds.held` that the jobs of `queue` may use. The work queues have equal shares. Where a
    /// queue has a sequencer this is half a share, as the sequencer and the intake may each hold that much.
    pub(crate) fn held_bytes_share(&self, queue: &str) -> usize {
        let share = self.bounds.held.0 / self.work_queues().count();
        if self.queues[queue].is_sequenced() { share / 2 } else { share }
    }

    /// Finds the job of this name, or else the only job that has it as a former name, or that runs the task of Celery or
    /// Dramatiq with this name.
    pub(crate) fn job_by_any_name(&self, name: &str) -> Option<(&String, &JobConfig)> {
        self.jobs.get_key_value(name).or_else(|| {
            let was_called = |job: &JobConfig| job.formerly.iter().any(|former| former.job == name);
            let runs_task = |job| self.task_names_of(job).any(|task| task == name);
            let mut found = self.jobs.iter().filter(|(_, job)| was_called(job) || runs_task(job));
            found.next().filter(|_| found.next().is_none())
        })
    }

    /// Each name by which a sender can ask for the job `name`.
    pub(crate) fn names_of<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let job = self.jobs.get(name).into_iter();
        let former = job.clone().flat_map(|job| job.formerly.iter().map(|it| it.job.as_str()));
        let others = former.chain(job.flat_map(|job| self.task_names_of(job)));
        let leads_here = move |other: &&str| {
            *other != name && self.job_by_any_name(other).is_some_and(|(found, _)| found == name)
        };
        [name].into_iter().chain(others.filter(leads_here))
    }

    /// The pairs of queue and name under which a job may be stored: its own, and then its former ones.
    /// A former name that is still another job's is left out, as that job has ids of its own.
    pub(crate) fn stored_names_of<'a>(&'a self, name: &'a str) -> Vec<(&'a str, &'a str)> {
        let Some(job) = self.jobs.get(name) else { return Vec::new() };
        let former = (job.formerly.iter())
            .filter(|former| former.job == name || !self.jobs.contains_key(&former.job))
            .map(|former| (former.queue_of(&job.queue), former.job.as_str()));
        [(job.queue.as_str(), name)].into_iter().chain(former).collect()
    }

    /// The queue that now feeds a job which was stored with `queue`. The job has moved only if
    /// `formerly` says so, because otherwise this replica's config may be the older one.
    pub(crate) fn current_queue<'a>(&'a self, queue: &'a str, name: &'a str) -> &'a str {
        let has_moved =
            |(called, _): &(&'a String, _)| self.stored_names_of(called).contains(&(queue, name));
        self.job_by_any_name(name).filter(has_moved).map_or(queue, |(_, job)| &job.queue)
    }

    /// Fails if the config has no job. Loading accepts such a config, as it serves the commands for
    /// locks and state.
    pub(crate) fn require_jobs(&self) -> Result<(), ConfigError> {
        if !self.jobs.is_empty() {
            return Ok(());
        }
        let file = self.path.as_deref().unwrap_or("the config".as_ref());
        let is_yaml = file.extension().is_some_and(|ending| !ending.eq_ignore_ascii_case("toml"));
        let example = if is_yaml {
            "jobs:\n  hello:\n    queue: greetings\n    handler: {kind: exec, command: [cat]}"
        } else {
            "[jobs.hello]\nqueue = \"greetings\"\nhandler = { kind = \"exec\", command = [\"cat\"] }"
        };
        let fix = format!("there is none in {}; add one, as in:\n\n{example}", file.display());
        Err(ConfigError::at("jobs", fix))
    }

    /// The queues that jobs are taken from.
    pub(crate) fn work_queues(&self) -> impl Iterator<Item = (&String, &QueueConfig)> {
        self.queues.iter().filter(|(queue, _)| self.jobs_of(queue).next().is_some())
    }

    /// Whether any job commits in the database of this name. Any other database is only used for its outbox.
    pub(crate) fn has_jobs_in(&self, database: &str) -> bool {
        self.jobs.values().any(|job| job.database.as_deref() == Some(database))
    }

    pub(crate) fn schema() -> String {
        format!("{:#}", Self::schema_as_json())
    }

    fn schema_as_json() -> serde_json::Value {
        let settings = schemars::generate::SchemaSettings::draft07();
        let mut schema = settings.into_generator().into_root_schema_for::<Self>();
        schema.insert("x-live-keys".to_owned(), live_keys::names().into());
        schema.to_value()
    }

    fn fill_dependent_defaults(&mut self) {
        for job in self.jobs.values_mut() {
            job.fill_dependent_defaults(&self.locks, &self.handlers);
            let queue = self.queues.entry(job.queue.clone()).or_default();
            queue.has_debounce |= job.debounce.is_some();
            job.task_format = tasks::task_format_of(job, queue);
            queue.task_format = queue.task_format.or(job.task_format);
        }
        if self.pool.concurrency.is_none() {
            self.size_pool_for_jobs();
        }
        let has_order = self.queues.values().any(|queue| queue.ordered);
        if has_order || !self.schedules.is_empty() || self.jobs.values().any(JobConfig::needs_redis)
        {
            self.redis.get_or_insert_default();
        }
    }

    /// Makes the pool large enough for each job to run as many at once as its config says.
    fn size_pool_for_jobs(&mut self) {
        let stated = self.jobs.values().filter_map(JobConfig::stated_slots);
        let slots = stated.fold(PoolConfig::DEFAULT_CONCURRENCY, usize::max).min(MAX_CONCURRENCY);
        self.pool.concurrency = Some(slots);
        // A job that gives no number must not start more commands or requests because of another job's number.
        for job in self.jobs.values_mut().filter(|job| job.stated_slots().is_none()) {
            job.concurrency = Some(PoolConfig::DEFAULT_CONCURRENCY).filter(|&usual| usual < slots);
        }
    }
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
