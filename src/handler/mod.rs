//! Calling a job's code: a child process, an HTTP endpoint, or a Rust function.
//!
//! Every call runs on threads apart from the daemon's, so that nothing which a handler does, sends
//! or prints can delay the renewal of a lease.

mod breaker;
mod child;
mod codes;
mod ending;
mod exec;
mod http;
mod process;
mod protocol;
mod registry;
mod rust;
mod stop;
mod threads;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tracing::{Instrument, Span};

use crate::config::{Config, ConfigError, HandlerKind, JobConfig};
use crate::job::{JobDocument, Reply};

use breaker::Breaker;
pub(crate) use child::Group;
pub(crate) use ending::HandlerResult;
use exec::Exec;
use http::Http;
use process::Process;
pub(crate) use protocol::{encode_document, read_outputs, why_unreadable};
pub use registry::Handlers;
use rust::Rust;
pub use rust::{Batch, Child, Failure, Job};
pub(crate) use stop::Stop;
use threads::Threads;

/// One job's handler.
pub(crate) struct Handler {
    kind: Arc<Kind>,
    threads: Arc<Threads>,
    /// Open while this job's code says that it is unavailable. Other jobs may not need what is down.
    dependency: Arc<Breaker>,
}

enum Kind {
    Process(Arc<Process>),
    Exec(Box<Exec>),
    Http(Box<Http>),
    Rust(Rust),
}

impl Handler {
    /// Starts the handler of the job `name`: the one in its config, or else its entry in `rust`.
    pub fn start(name: &str, config: &Config, rust: &Handlers) -> Result<Self, ConfigError> {
        let job = config
            .jobs
            .get(name)
            .ok_or_else(|| ConfigError::at("jobs", format!("no job is named {name:?}")))?;
        rust.check_batches(name, job)?;
        Self::start_job(name, job, config, rust)
            .map_err(|problem| ConfigError::at(job.handler_section(name), problem))
    }

    fn start_job(
        name: &str,
        job: &JobConfig,
        config: &Config,
        handlers: &Handlers,
    ) -> Result<Self, String> {
        let no_threads = |cause| format!("cannot start the handlers' threads: {cause}");
        let (kind, threads) = match (&job.handler, handlers.function(name)) {
            (Some(handler), None) => {
                let threads = handlers.threads.for_io().map_err(no_threads)?;
                // Pipes and tasks belong to the runtime in which they are made.
                let entered = threads.enter();
                let bound = config.bounds.reply;
                let kind = match handler.kind {
                    HandlerKind::Process => {
                        let start = || Process::start(name, job.handler_name(), handler, bound);
                        Kind::Process(handlers.processes.find_or_start(job.handler_name(), start)?)
                    }
                    HandlerKind::Exec => Kind::Exec(Exec::new(handler, bound)?.into()),
                    HandlerKind::Http => {
                        Kind::Http(Http::new(handler, *job.timeout, bound)?.into())
                    }
                };
                drop(entered);
                (kind, threads)
            }
            (None, Some(function)) => {
                (Kind::Rust(function), handlers.threads.for_rust().map_err(no_threads)?)
            }
            (Some(_), Some(_)) => {
                return Err(format!(
                    "this program also has a Rust handler for the job {name}; remove one of the two"
                ));
            }
            (None, None) => {
                return Err("is missing, and this program has no Rust handler for the job; \
                            give one, as in { kind = \"exec\", command = [\"./job.sh\"] }"
                    .into());
            }
        };
        Ok(Self {
            kind: Arc::new(kind),
            threads,
            dependency: Arc::new(Breaker::new(Duration::from_secs(1))),
        })
    }

    /// False while calls are bound to fail: the breaker is open, or no child can be started.
    /// It can stay false after `ready` resolves, until a call has shown otherwise.
    pub fn is_up(&self) -> bool {
        self.dependency.is_up()
            && match &*self.kind {
                Kind::Process(process) => process.is_up(),
                Kind::Exec(exec) => exec.breaker.is_up(),
                Kind::Http(http) => http.breaker.is_up(),
                Kind::Rust(_) => true,
            }
    }

    /// Resolves when a call is worth making. Cancel safe.
    pub async fn ready(&self) {
        self.dependency.ready().await;
        match &*self.kind {
            Kind::Process(process) => process.ready().await,
            Kind::Exec(exec) => exec.breaker.ready().await,
            Kind::Http(http) => http.breaker.ready().await,
            Kind::Rust(_) => {}
        }
    }

    /// Starts one job, and has `ended` called on the handler's thread with how it went. The caller
    /// keeps within the job's slots.
    pub fn begin(
        &self,
        document: JobDocument,
        stop: Stop,
        logs: Span,
        ended: impl FnOnce(HandlerResult) + Send + 'static,
    ) {
        let (kind, dependency) = (Arc::clone(&self.kind), Arc::clone(&self.dependency));
        let call = async move {
            if stop.borrow().is_some() {
                return HandlerResult::Stopped { hint: None };
            }
            if dependency.is_paused() {
                return HandlerResult::Unavailable;
            }
            // The two large futures are boxed, or every call of any kind would carry their size.
            let ending = match &*kind {
                Kind::Process(process) => process.call(document, stop).await,
                Kind::Exec(exec) => Box::pin(exec.call(document, stop)).await,
                Kind::Http(http) => Box::pin(http.call(document, stop)).await,
                Kind::Rust(rust) => rust.call(document, stop).await,
            };
            match &ending {
                HandlerResult::Replied(Reply::Unavailable { error }) => dependency.trip(error),
                HandlerResult::Replied(_) => dependency.reset(),
                _ => {}
            }
            ending
        };
        let call = AssertUnwindSafe(call.instrument(logs)).catch_unwind();
        self.threads.spawn(call.map(|ending| ended(ending.unwrap_or(HandlerResult::Unavailable))));
    }

    /// As `begin`, for a caller that waits.
    pub async fn call(&self, document: JobDocument, stop: Stop) -> HandlerResult {
        let (reply, ending) = oneshot::channel();
        self.begin(document, stop, Span::current(), |ending| drop(reply.send(ending)));
        ending.await.unwrap_or(HandlerResult::Unavailable)
    }

    /// Ends and reaps any children, within about a second. No call is running.
    pub async fn shut_down(&self) {
        if let Kind::Process(process) = &*self.kind {
            process.shut_down().await;
        }
    }
}

#[cfg(test)]
mod tests;
