//! One job's settings.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::List;
use super::{HandlerConfig, LocksConfig, Period, Rate};
use crate::job::Template;

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct JobConfig {
    /// The queue that its messages arrive on.
    pub queue: String,
    /// The message types that it takes. Without any, it takes what no other job of its queue does.
    #[serde(default, rename = "type")]
    pub types: List<String>,
    /// What makes two messages one job. By default, the message id and the body.
    pub id: Option<Template>,
    /// The keys that it changes; it holds each alone.
    #[serde(default)]
    pub write: List<Template>,
    /// The keys that it only reads; it shares them with other readers.
    #[serde(default)]
    pub read: List<Template>,
    #[serde(default)]
    pub locking: Locking,
    pub limit: Option<LimitConfig>,
    /// How many run at once in this replica. By default, as many as the pool allows.
    pub concurrency: Option<usize>,
    /// How long one attempt may run.
    #[serde(default = "default_timeout")]
    pub timeout: Period,
    #[serde(default)]
    pub retry: RetryConfig,
    /// How long its id and result are kept once it is done: "1h" with keys or an `id`, otherwise "0s".
    remember: Option<Period>,
    /// Replaces `locks.lease`.
    lease: Option<Period>,
    /// Replaces `locks.max_wait`.
    max_wait: Option<Period>,
    /// The state that it writes is deleted this long after the write. By default, never.
    pub state_expiry: Option<Period>,
    /// Left out for a handler that is written in Rust.
    pub handler: Option<HandlerConfig>,
}

fn default_timeout() -> Period {
    Period::seconds(300)
}

impl JobConfig {
    pub(super) fn complete(&mut self, locks: &LocksConfig) {
        let remembered = self.has_keys() || self.id.is_some();
        self.remember.get_or_insert(Period::seconds(if remembered { 3600 } else { 0 }));
        self.lease.get_or_insert(locks.lease);
        self.max_wait.get_or_insert(locks.max_wait);
    }

    /// Takes over the keys that can change while jobs run.
    pub(super) fn tune(&mut self, new: &Self) {
        self.concurrency = new.concurrency;
        self.timeout = new.timeout;
        self.retry = new.retry;
        self.limit = new.limit.clone();
        self.lease = new.lease;
        self.max_wait = new.max_wait;
        self.remember = new.remember;
        self.state_expiry = new.state_expiry;
    }

    pub fn remember(&self) -> Duration {
        *self.remember.unwrap_or_default()
    }

    pub fn lease(&self) -> Duration {
        *self.lease.unwrap_or_default()
    }

    pub fn max_wait(&self) -> Duration {
        *self.max_wait.unwrap_or_default()
    }

    pub fn has_keys(&self) -> bool {
        !(self.write.is_empty() && self.read.is_empty())
    }

    pub fn needs_redis(&self) -> bool {
        self.has_keys() || self.limit.is_some() || !self.remember().is_zero()
    }

    /// How many can run at once in a pool of this size.
    pub fn slots(&self, pool: usize) -> usize {
        let capacity = self.handler.as_ref().and_then(HandlerConfig::capacity);
        [self.concurrency, capacity].into_iter().flatten().fold(pool, usize::min)
    }
}

/// `lease` waits for the keys. `optimistic` runs at once, and again if a key changed meanwhile.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Locking {
    #[default]
    Lease,
    Optimistic,
}

/// A fleet-wide limit on the jobs that share a key.
#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct LimitConfig {
    /// By default, the job's name.
    pub key: Option<Template>,
    /// How many may run at once.
    pub running: Option<u32>,
    /// How fast they may start, such as "10/s" or "600/m".
    pub rate: Option<Rate>,
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RetryConfig {
    /// Runs before the job goes to the dead letters, the first included.
    pub attempts: u32,
    /// The wait after the first failure. It doubles each time, with jitter down to half.
    pub delay: Period,
    /// Where the doubling stops.
    pub max_delay: Period,
}

impl Default for RetryConfig {
    fn default() -> Self {
        Self { attempts: 15, delay: Period::seconds(1), max_delay: Period::seconds(600) }
    }
}
