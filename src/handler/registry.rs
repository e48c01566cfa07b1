//! [`Handlers`], in which a program registers its Rust functions. It also holds what the handlers
//! of all jobs share: the runtimes, and the `process` handlers that have a name.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::DeserializeOwned;

use super::process::NamedProcesses;
use super::runtimes::HandlerRuntimes;
use super::rust::{Batch, Failure, Job, RustHandler};
use crate::config::{ConfigError, JobConfig};
use crate::job::Done;

/// The Rust handlers of a program, by job name. Such a job has no `handler` key in the config.
///
/// ```
/// use leasehold::{Done, Handlers, Job};
///
/// #[derive(serde::Deserialize)]
/// struct Visit {
///     page: String,
/// }
///
/// let handlers = Handlers::new().with("visit", |job: Job<Visit>| async move {
///     let key = format!("visits:{}", job.payload.page);
///     let visits: u64 = job.state(&key)?.unwrap_or(0);
///     Ok(Done::new().set(key, &(visits + 1))?)
/// });
/// ```
#[derive(Default)]
pub struct Handlers {
    pub(super) functions: BTreeMap<String, RustHandler>,
    pub(super) runtimes: HandlerRuntimes,
    pub(super) processes: NamedProcesses,
}

impl Handlers {
    /// Creates an empty set of handlers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the handler of the job `name`.
    ///
    /// A payload that is not a `T` is rejected, and a panic is retried. When a job is stopped, its
    /// future is dropped. Handlers run on a Tokio runtime of their own, so one that blocks its thread
    /// costs no job its lease; but it holds up other handlers, and cannot be stopped until it yields.
    #[must_use]
    pub fn with<T, F, R>(mut self, name: impl Into<String>, handler: F) -> Self
    where
        T: DeserializeOwned,
        F: Fn(Job<T>) -> R + Send + Sync + 'static,
        R: Future<Output = Result<Done, Failure>> + Send + 'static,
    {
        self.functions.insert(name.into(), RustHandler::new(handler));
        self
    }

    /// Sets the handler of a job that has `batch` in the config. See [`with`](Self::with).
    ///
    /// An error fails the whole batch, which is split until the job to blame runs by itself.
    /// [`Done::fail`] fails one job and commits the rest.
    #[must_use]
    pub fn with_batch<T, F, R>(mut self, name: impl Into<String>, handler: F) -> Self
    where
        T: DeserializeOwned,
        F: Fn(Batch<T>) -> R + Send + Sync + 'static,
        R: Future<Output = Result<Done, Failure>> + Send + 'static,
    {
        self.functions.insert(name.into(), RustHandler::for_batches(handler));
        self
    }

    /// Checks that the job's function takes batches if, and only if, the job has `batch`.
    pub(crate) fn check_batches(&self, name: &str, job: &JobConfig) -> Result<(), ConfigError> {
        let problem = match (self.functions.get(name), job.batch) {
            (Some(rust), None) if rust.takes_batches => {
                "is missing, but this job's Rust handler takes batches; add batch = { size = 100 }"
            }
            (Some(rust), Some(_)) if !rust.takes_batches => {
                "this job's Rust handler takes one job; set it with `Handlers::with_batch`"
            }
            _ => return Ok(()),
        };
        Err(ConfigError::at(format!("jobs.{name}.batch"), problem))
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.functions.keys().map(String::as_str)
    }
}

impl fmt::Debug for Handlers {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.names()).finish()
    }
}
