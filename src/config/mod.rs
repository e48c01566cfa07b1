//! The config: its schema, how it is loaded, and what makes it valid.

mod handler;
mod job;
mod load;
mod queue;
mod reload;
mod secret;
mod servers;
mod validate;
mod values;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) use handler::{HandlerConfig, HandlerKind, Input};
pub(crate) use job::{JobConfig, Locking, RetryConfig};
pub use load::ConfigError;
pub(crate) use queue::{Prefetch, QueueConfig, QueueKind};
pub(crate) use secret::{Secret, SecretUrl, UnreadableFile};
pub(crate) use servers::{AmqpConfig, RedisConfig, SentinelConfig, TlsConfig};
pub(crate) use validate::LEASE;
pub(crate) use values::{Period, Rate, Size};

/// Everything that a daemon or a client is told: one TOML or YAML file, overridden by
/// `LEASEHOLD__SECTION__KEY` variables.
#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Replicas that share it share locks, state and records.
    pub(crate) namespace: String,
    pub(crate) amqp: AmqpConfig,
    /// Without it, Redis is used (at its default address) only if a job needs it.
    pub(crate) redis: Option<RedisConfig>,
    pub(crate) admin: AdminConfig,
    pub(crate) console: ConsoleConfig,
    pub(crate) log: LogConfig,
    pub(crate) pool: PoolConfig,
    pub(crate) locks: LocksConfig,
    pub(crate) shutdown: ShutdownConfig,
    pub(crate) bounds: Bounds,
    /// Settings by queue name. A queue that a job names needs no entry.
    pub(crate) queues: BTreeMap<String, QueueConfig>,
    /// Settings by job name.
    pub(crate) jobs: BTreeMap<String, JobConfig>,
    /// The file that this was loaded from.
    #[serde(skip)]
    pub(crate) path: Option<PathBuf>,
    /// The keys as they were given, secrets included; a reload compares them.
    #[serde(skip)]
    given: serde_json::Value,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            namespace: "leasehold".to_owned(),
            amqp: AmqpConfig::default(),
            redis: None,
            admin: AdminConfig::default(),
            console: ConsoleConfig::default(),
            log: LogConfig::default(),
            pool: PoolConfig::default(),
            locks: LocksConfig::default(),
            shutdown: ShutdownConfig::default(),
            bounds: Bounds::default(),
            queues: BTreeMap::new(),
            jobs: BTreeMap::new(),
            path: None,
            given: serde_json::Value::Null,
        }
    }
}

impl std::fmt::Debug for Config {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Config").field("namespace", &self.namespace).finish_non_exhaustive()
    }
}

impl Config {
    /// The jobs that are taken from `queue`.
    pub(crate) fn jobs_of(&self, queue: &str) -> impl Iterator<Item = (&String, &JobConfig)> {
        self.jobs.iter().filter(move |(_, job)| job.queue == queue)
    }

    /// The queues that jobs are taken from.
    pub(crate) fn work_queues(&self) -> impl Iterator<Item = (&String, &QueueConfig)> {
        self.queues.iter().filter(|(queue, _)| self.jobs_of(queue).next().is_some())
    }

    pub(crate) fn schema() -> String {
        let settings = schemars::generate::SchemaSettings::draft07();
        format!("{:#}", settings.into_generator().into_root_schema_for::<Self>().as_value())
    }

    /// Fills in the defaults that depend on other keys.
    fn complete(&mut self) {
        for job in self.jobs.values_mut() {
            job.complete(&self.locks);
            self.queues.entry(job.queue.clone()).or_default();
        }
        if self.jobs.values().any(JobConfig::needs_redis) {
            self.redis.get_or_insert_default();
        }
    }
}

/// The read-only listener for /metrics, /livez and /readyz.
#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AdminConfig {
    /// An IP address and a port.
    #[schemars(with = "String")]
    pub listen: SocketAddr,
}

impl Default for AdminConfig {
    fn default() -> Self {
        Self { listen: (Ipv4Addr::UNSPECIFIED, 9464).into() }
    }
}

/// The operator's page and its API.
#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ConsoleConfig {
    /// An IP address and a port. The console is off without it.
    #[schemars(with = "Option<String>")]
    pub listen: Option<SocketAddr>,
    /// The bearer token that the API asks for; required beyond loopback.
    pub token: Option<Secret>,
    /// A file that holds the token.
    pub token_file: Option<PathBuf>,
}

impl ConsoleConfig {
    pub fn read_token(&self) -> Result<Option<Secret>, UnreadableFile> {
        Secret::given(&self.token, &self.token_file)
    }
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LogConfig {
    /// The least severe lines to write: error, warn, info or debug.
    pub level: LogLevel,
    pub format: LogFormat,
}

impl Default for LogConfig {
    fn default() -> Self {
        Self { level: LogLevel::Info, format: LogFormat::Auto }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogLevel {
    #[serde(alias = "ERROR")]
    Error,
    #[serde(alias = "WARN", alias = "warning", alias = "WARNING")]
    Warn,
    #[serde(alias = "INFO")]
    Info,
    #[serde(alias = "DEBUG")]
    Debug,
}

/// `auto` is text on a terminal and JSON elsewhere.
#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogFormat {
    Auto,
    Json,
    Text,
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct PoolConfig {
    /// Jobs running at once in this replica.
    pub concurrency: usize,
}

impl Default for PoolConfig {
    fn default() -> Self {
        Self { concurrency: 64 }
    }
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LocksConfig {
    /// How long a lock outlives its last renewal.
    pub lease: Period,
    /// How long a job waits for its keys in the daemon; a longer wait goes on in a delay queue.
    pub max_wait: Period,
}

impl Default for LocksConfig {
    fn default() -> Self {
        Self { lease: Period::seconds(10), max_wait: Period::seconds(300) }
    }
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ShutdownConfig {
    /// How long running jobs may take to finish after SIGTERM.
    pub drain: Period,
}

impl Default for ShutdownConfig {
    fn default() -> Self {
        Self { drain: Period::seconds(25) }
    }
}

/// The largest things that the daemon accepts.
#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Bounds {
    /// One message's body.
    pub body: Size,
    /// The bodies of all the deliveries that a replica holds.
    pub held: Size,
    /// One reply of a handler.
    pub reply: Size,
    /// One key's state.
    pub state: Size,
    /// Keys of one job.
    pub keys: usize,
    /// One key, or one job id.
    pub key_length: Size,
}

impl Default for Bounds {
    fn default() -> Self {
        const MIB: usize = 1 << 20;
        Self {
            body: Size(16 * MIB),
            held: Size(256 * MIB),
            reply: Size(16 * MIB),
            state: Size(4 * MIB),
            keys: 1000,
            key_length: Size(1024),
        }
    }
}

#[cfg(test)]
mod tests;
