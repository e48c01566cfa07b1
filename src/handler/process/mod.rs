//! The `process` handler: long-lived children that take a line for each job and answer with one.
//!
//! The handler keeps `processes` children, each known by its index. For each index one task talks to the
//! child, and replaces it when it ends. A call picks a child from the pool, and sends its task a request. A handler
//! may also have a `monitor`.

mod child_task;
mod context;
mod monitor;
mod pool;
mod request;
mod stdin;
mod supervisor;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::child::Program;
use super::protocol::{self, FIRST_SEQ};
use super::result::HandlerResult;
use super::stop::{self, StopSignal};
use crate::config::{HandlerConfig, MonitorProcess, Size};
use crate::job::{Ending, JobDocument, TimeoutStart};
use child_task::ChildTask;
use context::{ProcessContext, ProcessRole};
pub(super) use monitor::Monitor;
pub(crate) use monitor::MonitorEvent;
use pool::ChildPool;
use request::{CallSubject, ChildRequest};

/// How long a call, which holds its job's keys, waits for a child that is being replaced.
const CAPACITY_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a shutdown that is out of time waits for the children that it has killed.
const KILL_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) struct ProcessHandler {
    context: Arc<ProcessContext>,
    supervisors: TaskTracker,
    next_seq: AtomicU64,
}

/// The running `process` handlers that have a name in the config, so that jobs can share them. Each
/// runs for as long as some job uses it.
#[derive(Default)]
pub(super) struct NamedProcesses(Mutex<HashMap<String, Weak<ProcessHandler>>>);

impl NamedProcesses {
    /// Returns the running handler of this name, or starts one. A handler with no name is never
    /// shared.
    pub fn find_or_start(
        &self,
        name: Option<&str>,
        start: impl FnOnce() -> Result<ProcessHandler, String>,
    ) -> Result<Arc<ProcessHandler>, String> {
        let mut running = self.0.lock();
        if let Some(process) = name.and_then(|name| running.get(name)?.upgrade()) {
            return Ok(process);
        }
        let process = Arc::new(start()?);
        if let Some(name) = name {
            running.insert(name.to_owned(), Arc::downgrade(&process));
        }
        Ok(process)
    }
}

impl ProcessHandler {
    /// Starts the children for the job type `job`. `name` is the handler's own name, if jobs share it. Without
    /// `monitor_events`, the handler gets no monitor, whatever its config says.
    pub(super) fn start(
        job: &str,
        name: Option<&str>,
        config: &HandlerConfig,
        reply_bound: Size,
        monitor_events: Option<&UnboundedSender<MonitorEvent>>,
    ) -> Result<Self, String> {
        let (monitor, events) = config.monitor().zip(monitor_events.cloned()).unzip();
        let context = Arc::new(ProcessContext {
            job_name: name.is_none().then(|| job.to_owned()),
            handler_name: name.map(str::to_owned),
            program: Program::find(config)?,
            in_flight: config.in_flight(),
            max_jobs: config.max_jobs.unwrap_or(u64::MAX),
            max_memory: config.max_memory,
            reply_bound,
            pool: ChildPool::new(config.processes(), config.in_flight()),
            monitor: events.map(Monitor::new),
            draining: CancellationToken::new(),
            shutdown: CancellationToken::new(),
            out_of_time: CancellationToken::new(),
        });
        let children = (0..config.processes()).map(ProcessRole::Child);
        let roles: Vec<_> = match monitor {
            None => children.collect(),
            Some(MonitorProcess::Separate) => children.chain([ProcessRole::Monitor]).collect(),
            Some(MonitorProcess::Child) => vec![ProcessRole::Both],
        };
        let process =
            Self { context, supervisors: TaskTracker::new(), next_seq: AtomicU64::new(FIRST_SEQ) };
        for role in roles {
            let first = ChildTask::start(&process.context, role)?;
            first.start_taking_calls();
            let context = Arc::clone(&process.context);
            process.supervisors.spawn(supervisor::supervise(context, role, first));
        }
        process.supervisors.close();
        Ok(process)
    }

    pub(super) fn monitor(&self) -> Option<&Monitor> {
        self.context.monitor.as_ref()
    }

    pub(super) fn tell_of_drain(&self) {
        self.context.draining.cancel();
        if let Some(monitor) = self.monitor() {
            monitor.tell_of_drain();
        }
    }

    pub(super) fn is_up(&self) -> bool {
        self.context.pool.is_up()
    }

    pub(super) async fn ready(&self) {
        self.context.pool.wait_until_any_takes_calls().await;
    }

    pub(super) async fn call(&self, document: JobDocument, mut stop: StopSignal) -> HandlerResult {
        // The child's task starts the job's timeout, once it has the call and its child has started.
        document.status.set_timeout_start(TimeoutStart::AwaitingChild);
        let child = tokio::select! {
            biased;
            child = self.context.pool.reserve_capacity() => child,
            _ = stop::requested(&mut stop) => None,
            // The sleep is in a block, so that the usual call makes no timer.
            () = async { sleep(CAPACITY_TIMEOUT).await } => None,
        };
        let Some(child) = child else { return HandlerResult::Unavailable };

        let seq = self.next_seq.fetch_add(1, Ordering::Relaxed);
        let line = protocol::encode_document(&document, seq);
        let (caller, mut receiver) = oneshot::channel();
        // If the child has just ended, the request is dropped, and `caller` with it.
        let subject = CallSubject::Job { document: Arc::new(document) };
        let _ = child.send(ChildRequest::Call { seq, subject, line, caller });
        // The loop must also see a stop that was asked for before now.
        stop.mark_changed();
        loop {
            tokio::select! {
                biased;
                result = &mut receiver => return result.unwrap_or(HandlerResult::Unavailable),
                force_at = stop::next_force_time(&mut stop) => drop(child.send(ChildRequest::Stop { seq, force_at })),
            }
        }
    }

    /// Tells the monitor how a job has ended, and returns its reply. The result is `Unavailable` if no monitor runs.
    pub(super) async fn tell_ending(
        &self,
        document: Arc<JobDocument>,
        ending: &Ending<'_>,
    ) -> HandlerResult {
        let Some(monitor) = self.monitor() else { return HandlerResult::Unavailable };
        let seq = self.next_seq.fetch_add(1, Ordering::Relaxed);
        let line = protocol::encode_ending(&document, ending, seq);
        let (caller, result) = oneshot::channel();
        monitor.send(ChildRequest::Call {
            seq,
            subject: CallSubject::Ending { document },
            line,
            caller,
        });
        result.await.unwrap_or(HandlerResult::Unavailable)
    }

    pub(super) async fn shut_down(&self) {
        self.context.shutdown.cancel();
        self.supervisors.wait().await;
    }

    pub(super) async fn kill(&self) {
        self.context.out_of_time.cancel();
        let _ = timeout(KILL_TIMEOUT, self.shut_down()).await;
    }
}

impl Drop for ProcessHandler {
    fn drop(&mut self) {
        self.context.shutdown.cancel();
    }
}
