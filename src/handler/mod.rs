//! Calls a job's code. Each kind of handler has a module: `process`, `exec`, `http` and `rust`. `child` has
//! what the first two share, and `protocol` has the JSON of the first three.
//!
//! Every call runs on threads apart from the daemon's, so that nothing which a handler does, sends
//! or prints can delay the renewal of a lease.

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

use futures_util::FutureExt;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tracing::{Instrument, Span};

use crate::config::{Config, ConfigError, HandlerKind, JobConfig, Size};
use crate::job::{Ending, JobDocument, Reply};

use breaker::Breaker;
pub(crate) use child::ProcessGroup;
use exec::ExecHandler;
use http::HttpHandler;
pub(crate) use process::MonitorEvent;
use process::{Monitor, ProcessHandler};
pub(crate) use protocol::{
    CommittedOutputs, TaskCancel, encode_document, parse_committed_failure,
    parse_committed_outputs, why_unreadable,
};
pub use registry::Handlers;
pub(crate) use result::HandlerResult;
use runtimes::HandlerRuntime;
use rust::RustHandler;
pub use rust::{Batch, Child, Failure, Job};
pub(crate) use stop::{STOP_GRACE, StopSignal, force_is_due};

/// The running handler of one job type.
pub(crate) struct Handler {
    callee: Arc<Callee>,
    runtime: Arc<HandlerRuntime>,
    /// This breaker pauses calls while the job's code replies `unavailable`. Each job type has its own,
    /// as other types that share the handler may not need the service that is down.
    dependency_breaker: Arc<Breaker>,
}

/// The code that a call goes to.
enum Callee {
    Process(Arc<ProcessHandler>),
    Exec(Box<ExecHandler>),
    Http(Box<HttpHandler>),
    Rust(RustHandler),
}

impl Handler {
    /// Starts the handler of the job `name`: the one in its config, or else its function in
    /// `handlers`. It gets no monitor, as that would speak for a replica.
    pub fn start(name: &str, config: &Config, handlers: &Handlers) -> Result<Self, ConfigError> {
        Self::start_with_monitor(name, config, handlers, None)
    }

    /// As `start`. With `monitor_events`, the handler also gets the monitor that its config asks for.
    pub fn start_with_monitor(
        name: &str,
        config: &Config,
        handlers: &Handlers,
        monitor_events: Option<&UnboundedSender<MonitorEvent>>,
    ) -> Result<Self, ConfigError> {
        let job = config
            .jobs
            .get(name)
            .ok_or_else(|| ConfigError::at("jobs", format!("no job is named {name:?}")))?;
        handlers.check_batches(name, job)?;
        let (callee, runtime) =
            start_callee(name, job, config.bounds.reply, handlers, monitor_events)
                .map_err(|problem| ConfigError::at(job.handler_section(name), problem))?;
        Ok(Self { callee: Arc::new(callee), runtime, dependency_breaker: Arc::default() })
    }

    /// Returns false while calls are bound to fail: a breaker has tripped, or no child can start.
    /// The answer can stay false after `ready` resolves, until a call has shown otherwise.
    pub fn is_up(&self) -> bool {
        self.dependency_breaker.is_up()
            && match &*self.callee {
                Callee::Process(process) => process.is_up(),
                Callee::Exec(exec) => exec.breaker.is_up(),
                Callee::Http(http) => http.breaker.is_up(),
                Callee::Rust(_) => true,
            }
    }

    /// Resolves when a call is worth making. This method is cancel safe.
    pub async fn ready(&self) {
        self.dependency_breaker.ready().await;
        match &*self.callee {
            Callee::Process(process) => process.ready().await,
            Callee::Exec(exec) => exec.breaker.ready().await,
            Callee::Http(http) => http.breaker.ready().await,
            Callee::Rust(_) => {}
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
        let callee = Arc::clone(&self.callee);
        let breaker = Arc::clone(&self.dependency_breaker);
        let call = async move {
            let is_told_to_stop = stop.borrow().is_some();
            if is_told_to_stop {
                return HandlerResult::Stopped { hint: None };
            }
            if breaker.is_paused() {
                return HandlerResult::Unavailable;
            }
            // The two large futures are boxed, or every call of any kind would carry their size.
            let result = match &*callee {
                Callee::Process(process) => process.call(document, stop).await,
                Callee::Exec(exec) => Box::pin(exec.call(document, stop)).await,
                Callee::Http(http) => Box::pin(http.call(document, stop)).await,
                Callee::Rust(rust) => rust.call(document, stop).await,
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

    pub async fn call(&self, document: JobDocument, stop: StopSignal) -> HandlerResult {
        let (sender, receiver) = oneshot::channel();
        self.start_call(document, stop, Span::current(), |result| drop(sender.send(result)));
        receiver.await.unwrap_or(HandlerResult::Unavailable)
    }

    fn process(&self) -> Option<&ProcessHandler> {
        match &*self.callee {
            Callee::Process(process) => Some(process),
            _ => None,
        }
    }

    fn monitor(&self) -> Option<&Monitor> {
        self.process()?.monitor()
    }

    pub fn has_monitor(&self) -> bool {
        self.monitor().is_some()
    }

    /// Whether the handler has a monitor that has never said that it has started.
    pub fn awaits_monitor(&self) -> bool {
        self.monitor().is_some_and(|monitor| !monitor.has_started())
    }

    /// Tells the running jobs, and any monitor, that the replica has begun to drain.
    pub fn tell_of_drain(&self) {
        match &*self.callee {
            Callee::Process(process) => process.tell_of_drain(),
            Callee::Rust(rust) => rust.draining.cancel(),
            Callee::Exec(_) | Callee::Http(_) => {}
        }
    }

    /// Returns the monitor's reply, or `Unavailable` if no monitor runs.
    pub async fn tell_monitor_of_ending(
        &self,
        document: Arc<JobDocument>,
        ending: &Ending<'_>,
    ) -> HandlerResult {
        match self.process() {
            Some(process) => process.tell_ending(document, ending).await,
            None => HandlerResult::Unavailable,
        }
    }

    /// Ends any children, and waits for some seconds if they clean up. No call may still be running.
    pub async fn shut_down(&self) {
        if let Some(process) = self.process() {
            process.shut_down().await;
        }
    }

    /// As `shut_down`, with no more time for the children.
    pub async fn kill(&self) {
        if let Some(process) = self.process() {
            process.kill().await;
        }
    }
}

fn start_callee(
    name: &str,
    job: &JobConfig,
    reply_bound: Size,
    handlers: &Handlers,
    monitor_events: Option<&UnboundedSender<MonitorEvent>>,
) -> Result<(Callee, Arc<HandlerRuntime>), String> {
    let runtime_error = |cause| format!("cannot start the handlers' threads: {cause}");
    let config = match (&job.handler, handlers.functions.get(name)) {
        (Some(config), None) => config,
        (None, Some(function)) => {
            let runtime = handlers.runtimes.for_rust().map_err(runtime_error)?;
            return Ok((Callee::Rust(function.clone()), runtime));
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
    let runtime = handlers.runtimes.for_io().map_err(runtime_error)?;
    // Pipes and tasks belong to the runtime in which they are made.
    let entered = runtime.enter();
    let callee = match config.kind {
        HandlerKind::Process => {
            let start = || {
                ProcessHandler::start(name, job.handler_name(), config, reply_bound, monitor_events)
            };
            let process = handlers.processes.find_or_start(job.handler_name(), start)?;
            if let Some(monitor) = process.monitor() {
                let only_type = job.types.iter().next().filter(|_| job.types.len() == 1);
                monitor.add_job(name, only_type.map_or(name, String::as_str));
            }
            Callee::Process(process)
        }
        HandlerKind::Exec => Callee::Exec(ExecHandler::new(config, reply_bound)?.into()),
        HandlerKind::Http => {
            Callee::Http(HttpHandler::new(config, *job.timeout, reply_bound)?.into())
        }
    };
    drop(entered);
    Ok((callee, runtime))
}

#[cfg(test)]
mod tests;
