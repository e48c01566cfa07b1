//! Handlers that are Rust functions in the daemon's own program.

mod failure;
mod job;
mod threads;

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tracing::Instrument;

use super::{Ending, Stop, stop};
use crate::job::{Document, Done, Reply};
pub use failure::Failure;
pub use job::Job;
use threads::Threads;

type Function = dyn Fn(Document) -> BoxFuture<'static, Result<Done, Failure>> + Send + Sync;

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
    functions: BTreeMap<String, Arc<Function>>,
    threads: Mutex<Option<Arc<Threads>>>,
}

impl Handlers {
    /// No handlers yet.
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
        let function = move |document| match Job::read(document) {
            Ok(job) => handler(job).boxed(),
            Err(failure) => std::future::ready(Err(failure)).boxed(),
        };
        self.functions.insert(name.into(), Arc::new(function));
        self
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.functions.keys().map(String::as_str)
    }

    pub(super) fn start(&self, name: &str) -> Result<Rust, String> {
        let function = self.functions.get(name).ok_or(
            "is missing, and this program has no Rust handler for the job; \
             give one, as in { kind = \"exec\", command = [\"./job.sh\"] }",
        )?;
        let mut threads = self.threads.lock();
        let threads = match &mut *threads {
            Some(threads) => threads,
            none => none.insert(Arc::new(
                Threads::start()
                    .map_err(|cause| format!("cannot start the handlers' threads: {cause}"))?,
            )),
        };
        Ok(Rust { function: Arc::clone(function), threads: Arc::clone(threads) })
    }
}

impl fmt::Debug for Handlers {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.names()).finish()
    }
}

pub(crate) struct Rust {
    function: Arc<Function>,
    threads: Arc<Threads>,
}

impl Rust {
    pub(super) async fn call(&self, document: Document, mut stop: Stop) -> Ending {
        let function = Arc::clone(&self.function);
        let run = async move {
            let call = AssertUnwindSafe(async { function(document).await }).catch_unwind();
            tokio::select! {
                biased;
                _ = stop::asked(&mut stop) => Ending::Stopped { hint: None },
                ended = call => match ended {
                    Ok(Ok(done)) => Ending::Replied(Reply::Done(done)),
                    Ok(Err(failure)) => Ending::Replied(failure.into_reply()),
                    Err(panic) => Ending::failed(format!("the handler panicked: {}", message_of(&*panic))),
                },
            }
        };
        self.threads.run(run.in_current_span()).await.unwrap_or(Ending::Unavailable)
    }
}

fn message_of(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("(no message)")
}
