//! The settings of one job, in `[jobs.NAME]`.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::former_name::FormerName;
use super::handler::HandlerChoice;
use super::state_expiry::StateExpiry;
use super::values::OneOrMany;
use super::{HandlerConfig, HandlerInput, HandlerKind, LocksConfig, Period, Rate};
use crate::job::{TaskFormat, Template};

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct JobConfig {
    /// The queue that its messages arrive on. Required, here or in `defaults`.
    #[serde(default)]
    pub queue: String,
    /// The message types that it takes. Without any, it takes what no other job of its queue does.
    #[serde(default, rename = "type")]
    pub types: OneOrMany<String>,
    /// What makes two messages one job. By default, the message id and the body.
    // Without this, the job's id is the `message_id` alone, but a duplicate must have the same body too. So two
    // messages with one `message_id` and different bodies are two jobs.
    pub id: Option<Template>,
    /// The jobs that took its messages before a rename or a split. What they have done is a duplicate.
    #[serde(default)]
    pub formerly: OneOrMany<FormerName>,
    /// The keys that it changes; it holds each alone.
    #[serde(default)]
    pub write: OneOrMany<Template>,
    /// The keys that it only reads; it shares them with other readers.
    #[serde(default)]
    pub read: OneOrMany<Template>,
    /// A name from `databases`. The handler commits there, exactly once, with `leasehold.commit`.
    pub database: Option<String>,
    #[serde(default)]
    pub locking: Locking,
    #[serde(default)]
    pub commit: CommitMode,
    pub limit: Option<LimitConfig>,
    /// When it may start: ISO 8601 with an offset, or a Unix time. A message with no value runs now.
    pub run_at: Option<Template>,
    /// When it may no longer start: a time as for `run_at`, or a duration from when it was due.
    pub expires: Option<Template>,
    pub batch: Option<BatchConfig>,
    pub debounce: Option<DebounceConfig>,
    /// The job that is told when this one goes to the dead letters.
    pub on_dead: Option<String>,
    /// The exchanges that its replies may `publish` to.
    #[serde(default)]
    pub publish_to: OneOrMany<String>,
    /// How many run at once in this replica. By default, as many as the pool allows.
    pub concurrency: Option<usize>,
    /// How long one attempt may run.
    #[serde(default = "default_timeout")]
    pub timeout: Period,
    #[serde(default)]
    pub retry: RetryConfig,
    /// How long its id and result are kept once it is done: "1h" with keys, an `id` or `debounce`, otherwise "0s".
    pub(super) remember: Option<Period>,
    /// Replaces `locks.lease`.
    pub(super) lease: Option<Period>,
    /// Replaces `locks.max_wait`.
    pub(super) max_wait: Option<Period>,
    /// The state that it writes is deleted this long after the write. By default, never.
    /// A table gives it by the keys' prefixes.
    pub state_expiry: Option<StateExpiry>,
    /// How many of the last changes are kept of each key that it writes. By default, none.
    #[serde(default)]
    #[schemars(range(max = 10_000))]
    pub history: u32,
    /// A name from `handlers`, or a handler of its own. Left out for one that is written in Rust.
    #[serde(rename = "handler")]
    pub(super) handler_choice: Option<HandlerChoice>,
    /// The settings that `handler_choice` stands for.
    #[serde(skip)]
    pub handler: Option<HandlerConfig>,
    /// The format of the job's messages, if its handler is our worker for a framework.
    #[serde(skip)]
    pub task_format: Option<TaskFormat>,
}

fn default_timeout() -> Period {
    Period::seconds(300)
}

impl JobConfig {
    /// Looks up a named handler, and fills in the defaults that depend on other keys.
    pub(super) fn fill_dependent_defaults(
        &mut self,
        locks: &LocksConfig,
        named: &BTreeMap<String, HandlerConfig>,
    ) {
        self.handler = self.handler_choice.as_ref().and_then(|choice| match choice {
            HandlerChoice::Named(name) => named.get(name).cloned(),
            HandlerChoice::Own(handler) => Some(*handler.clone()),
        });
        let remembered = self.has_keys() || self.id.is_some() || self.debounce.is_some();
        self.remember.get_or_insert(Period::seconds(if remembered { 3600 } else { 0 }));
        self.lease.get_or_insert(locks.lease);
        self.max_wait.get_or_insert(locks.max_wait);
    }

    /// This and the next two are always set once `fill_dependent_defaults` has run.
    pub fn remember(&self) -> Duration {
        *self.remember.unwrap_or_default()
    }

    pub fn lease(&self) -> Duration {
        *self.lease.unwrap_or_default()
    }

    pub fn max_wait(&self) -> Duration {
        *self.max_wait.unwrap_or_default()
    }

    /// The name of the job's handler, if that is one of the config's `handlers`.
    pub fn handler_name(&self) -> Option<&str> {
        match &self.handler_choice {
            Some(HandlerChoice::Named(name)) => Some(name),
            _ => None,
        }
    }

    /// The dotted key of the section that has the handler's settings. `job` is this job's name.
    pub fn handler_section(&self, job: &str) -> String {
        self.handler_name()
            .map_or_else(|| format!("jobs.{job}.handler"), |name| format!("handlers.{name}"))
    }

    pub fn has_keys(&self) -> bool {
        !(self.write.is_empty() && self.read.is_empty())
    }

    /// Whether the job's keys may have state in Redis, so that the job waits while Redis has lost data.
    pub fn needs_state(&self) -> bool {
        self.has_keys() && self.database.is_none()
    }

    /// Whether the job's handler is given the payload, and not only the body's bytes.
    pub fn is_given_payload(&self) -> bool {
        self.handler.as_ref().is_none_or(|handler| {
            handler.kind == HandlerKind::Process || handler.input == Some(HandlerInput::Job)
        })
    }

    pub fn needs_redis(&self) -> bool {
        self.has_keys()
            || self.limit.is_some()
            || self.debounce.is_some()
            || !self.remember().is_zero()
    }

    /// How many of these jobs can run at once in a pool of this size.
    pub fn slots(&self, pool: usize) -> usize {
        self.stated_slots().map_or(pool, |slots| slots.min(pool))
    }

    /// How many of these jobs may run at once by their `concurrency` and their handler's capacity, if either is given.
    pub(super) fn stated_slots(&self) -> Option<usize> {
        let capacity = self.handler.as_ref().and_then(HandlerConfig::capacity);
        [self.concurrency, capacity].into_iter().flatten().min()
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

/// `each` commits every job by itself. With `grouped`, jobs that follow each other on a key in one
/// replica run on state in memory and commit together; a handler can then see state that is never committed.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum CommitMode {
    #[default]
    Each,
    Grouped,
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

#[derive(Clone, Copy, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RetryConfig {
    /// Runs before the job goes to the dead letters, the first included.
    #[default(15)]
    pub attempts: u32,
    /// The wait after the first failure. It doubles each time, with jitter down to half.
    #[default(Period::seconds(1))]
    pub delay: Period,
    /// Where the doubling stops.
    #[default(Period::seconds(600))]
    pub max_delay: Period,
}

/// Gives the handler several jobs in one call.
#[derive(Clone, Copy, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct BatchConfig {
    /// The most jobs in one call.
    #[default(100)]
    pub size: usize,
    /// How long a job waits for others to fill its batch.
    #[default(Period(Duration::from_millis(50)))]
    pub wait: Period,
}

/// Of the jobs that share a key and follow each other closely, only the last runs.
#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct DebounceConfig {
    /// By default, all jobs of this name share one key.
    pub key: Option<Template>,
    /// The last job runs once none has come for this long.
    pub quiet: Period,
    /// If jobs keep coming, the latest runs this long after the first. By default, it waits for quiet.
    pub at_most: Option<Period>,
}
