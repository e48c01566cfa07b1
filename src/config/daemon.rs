//! The small sections that set up the daemon as a whole, from `[admin]` to `[bounds]`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::secret::{Secret, UnreadableCredentialFile};
use super::values::{Period, Size};

/// The read-only listener for /metrics, /livez and /readyz.
#[derive(Clone, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AdminConfig {
    /// An IP address and a port.
    #[schemars(with = "String")]
    #[default((Ipv4Addr::UNSPECIFIED, 9464).into())]
    pub listen: SocketAddr,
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
    pub fn read_token(&self) -> Result<Option<Secret>, UnreadableCredentialFile> {
        Secret::read(&self.token, &self.token_file)
    }
}

#[derive(Clone, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LogConfig {
    /// The least severe lines to write: error, warn, info or debug.
    #[default(LogLevel::Info)]
    pub level: LogLevel,
    #[default(LogFormat::Auto)]
    pub format: LogFormat,
    /// Write a line for each delivery that is settled, with its id, keys, outcome and times.
    pub jobs: bool,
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

#[derive(Clone, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct PoolConfig {
    /// Jobs running at once in this replica. By default 64, or as many as any one job's config asks for.
    pub(super) concurrency: Option<usize>,
}

impl PoolConfig {
    /// The pool's size if no job asks for more.
    pub(super) const DEFAULT_CONCURRENCY: usize = 64;

    pub fn slots(&self) -> usize {
        self.concurrency.unwrap_or(Self::DEFAULT_CONCURRENCY)
    }
}

#[derive(Clone, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct LocksConfig {
    /// How long a lock outlives its last renewal.
    #[default(Period::seconds(10))]
    pub lease: Period,
    /// How long a job waits for its keys in the daemon; a longer wait goes on in a delay queue.
    #[default(Period::seconds(300))]
    pub max_wait: Period,
}

#[derive(Clone, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ShutdownConfig {
    /// How long running jobs may take to finish after SIGTERM.
    #[default(Period::seconds(25))]
    pub drain: Period,
}

const MIB: usize = 1 << 20;

/// The largest things that the daemon accepts.
#[derive(Clone, Copy, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Bounds {
    /// One message's body.
    #[default(Size(16 * MIB))]
    pub body: Size,
    /// The bodies of all the deliveries that a replica holds.
    #[default(Size(256 * MIB))]
    pub held: Size,
    /// One reply of a handler.
    #[default(Size(16 * MIB))]
    pub reply: Size,
    /// One key's state.
    #[default(Size(4 * MIB))]
    pub state: Size,
    /// Keys of one job.
    #[default(1000)]
    pub keys: usize,
    /// One key, or one job id.
    #[default(Size(1024))]
    pub key_length: Size,
}

impl Bounds {
    /// The most state that all the keys of one job may have. There is a limit because Redis serves
    /// nobody else while it reads the state.
    pub fn max_job_state(&self) -> Size {
        self.state.max(Size(64 * MIB))
    }
}
