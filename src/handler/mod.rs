//! Calls a job's code. Each kind of handler has a module: `process` (long-lived children), `exec`
//! (a command for each job), `http` (an endpoint) and `rust` (a function in this program). `child`
//! has what the first two share, and `protocol` has the JSON of the first three. A *call* is one
//! run of a handler, for one job or one batch, and ends as a [`HandlerResult`].
//!
//! Every call runs on threads apart from the daemon's, so that nothing which a handler does, sends
//! or prints can delay the renewal of a lease.
//!
//! docs/architecture.md lists the files to change for a new kind of reply.

mod breaker;
mod child;
mod codes;
mod exec;
mod http;
mod process;
mod protocol;
mod registry;
mod result;
mod runtimes;
mod rust;
mod stop;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tracing::{Instrument, Span};

use crate::config::{Config, ConfigError, HandlerKind, JobConfig};
use crate::job::{JobDocument, Reply};

use breaker::Breaker;
pub(crate) use child::ProcessGroup;
use exec::ExecHandler;
use http::HttpHandler;
use process::ProcessHandler;
pub(crate) use protocol::{encode_document, parse_committed_outputs, why_unreadable};
pub use registry::Handlers;
pub(crate) use result::HandlerResult;
use runtimes::HandlerRuntime;
use rust::RustHandler;
pub use rust::{Batch, Child, Failure, Job};
pub(crate) use stop::StopSignal;

/// The longest that a call is expected to take to find that a service which it needs is down. If no
/// call has replied `unavailable` this long after the breaker's pause, the outage counts as over.
const TIME_TO_FAIL: Duration = Duration::from_secs(1);

/// The running handler of one job type.
pub(crate) struct Handler {
    kind: Arc<Kind>,
    runtime: Arc<HandlerRuntime>,
    /// This breaker pauses calls while the job's code replies `unavailable`. Each job type has its own,
    /// as other types that share the handler may not need the service that is down.
    dependency_breaker: Arc<Breaker>,
}

enum Kind {
    Process(Arc<ProcessHandler>),
    Exec(Box<ExecHandler>),
    Http(Box<HttpHandler>),
    Rust(RustHandler),
}

impl Handler {
    /// Starts the handler of the job `name`: the one in its config, or else its function in
    /// `handlers`.
    pub fn start(name: &str, config: &Config, handlers: &Handlers) -> Result<Self, ConfigError> {
        let job = config
            .jobs
            .get(name)
            .ok_or_else(|| ConfigError::at("jobs", format!("no job is named {name:?}")))?;
        // A Rust function must take batches if the job has `batch`, and only then.
        handlers.check_batches(name, job)?;
        Self::start_job(name, job, config, handlers)
            .map_err(|problem| ConfigError::at(job.handler_section(name), problem))
    }

    fn start_job(
        name: &str,
        job: &JobConfig,
        config: &Config,
        handlers: &Handlers,
    ) -> Result<Self, String> {
        let runtime_error = |cause| format!("cannot start the handlers' threads: {cause}");
        let (kind, runtime) = match (&job.handler, handlers.function(name)) {
            (Some(handler), None) => {
                let runtime = handlers.runtimes.for_io().map_err(runtime_error)?;
                // Pipes and tasks belong to the runtime in which they are made.
                let entered = runtime.enter();
                let bound = config.bounds.reply;
                let kind = match handler.kind {
                    HandlerKind::Process => {
                        let start =
                            || ProcessHandler::start(name, job.handler_name(), handler, bound);
                        // Job types that name the same entry of `handlers` share its children.
                        Kind::Process(handlers.processes.find_or_start(job.handler_name(), start)?)
                    }
                    HandlerKind::Exec => Kind::Exec(ExecHandler::new(handler, bound)?.into()),
                    HandlerKind::Http => {
                        Kind::Http(HttpHandler::new(handler, *job.timeout, bound)?.into())
                    }
                };
                drop(entered);
                (kind, runtime)
            }
            (None, Some(function)) => {
                (Kind::Rust(function), handlers.runtimes.for_rust().map_err(runtime_error)?)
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
            runtime,
            dependency_breaker: Arc::new(Breaker::new(TIME_TO_FAIL)),
        })
    }

    /// Returns false while calls are bound to fail: a breaker has tripped, or no child can start.
    /// The answer can stay false after `ready` resolves, until a call has shown otherwise.
    pub fn is_up(&self) -> bool {
        self.dependency_breaker.is_up()
            && match &*self.kind {
                Kind::Process(process) => process.is_up(),
                Kind::Exec(exec) => exec.breaker.is_up(),
                Kind::Http(http) => http.breaker.is_up(),
                Kind::Rust(_) => true,
            }
    }

    /// Resolves when a call is worth making. This method is cancel safe.
    pub async fn ready(&self) {
        self.dependency_breaker.ready().await;
        match &*self.kind {
            Kind::Process(process) => process.ready().await,
            Kind::Exec(exec) => exec.breaker.ready().await,
            Kind::Http(http) => http.breaker.ready().await,
            Kind::Rust(_) => {}
        }
    }

    /// Starts a call, and passes its result to `on_result` on the handler's thread. The caller must
    /// not start more calls than the job type has slots.
    pub fn start_call(
        &self,
        document: JobDocument,
        stop: StopSignal,
        log_span: Span,
        on_result: impl FnOnce(HandlerResult) + Send + 'static,
    ) {
        let kind = Arc::clone(&self.kind);
        let breaker = Arc::clone(&self.dependency_breaker);
        let call = async move {
            // `stop` holds a time once the call has been told to stop.
            if stop.borrow().is_some() {
                return HandlerResult::Stopped { hint: None };
            }
            if breaker.is_paused() {
                return HandlerResult::Unavailable;
            }
            // The two large futures are boxed, or every call of any kind would carry their size.
            let result = match &*kind {
                Kind::Process(process) => process.call(document, stop).await,
                Kind::Exec(exec) => Box::pin(exec.call(document, stop)).await,
                Kind::Http(http) => Box::pin(http.call(document, stop)).await,
                Kind::Rust(rust) => rust.call(document, stop).await,
            };
            match &result {
                HandlerResult::Replied(Reply::Unavailable { error }) => breaker.trip(error),
                HandlerResult::Replied(_) => breaker.reset(),
                _ => {}
            }
            result
        };
        let call = AssertUnwindSafe(call.instrument(log_span)).catch_unwind();
        self.runtime
            .spawn(call.map(|result| on_result(result.unwrap_or(HandlerResult::Unavailable))));
    }

    /// Starts a call and waits for its result.
    pub async fn call(&self, document: JobDocument, stop: StopSignal) -> HandlerResult {
        let (sender, receiver) = oneshot::channel();
        self.start_call(document, stop, Span::current(), |result| drop(sender.send(result)));
        receiver.await.unwrap_or(HandlerResult::Unavailable)
    }

    /// Ends and reaps any children, within about a second. No call may still be running.
    pub async fn shut_down(&self) {
        if let Kind::Process(process) = &*self.kind {
            process.shut_down().await;
        }
    }
}

#[cfg(test)]
mod tests;
