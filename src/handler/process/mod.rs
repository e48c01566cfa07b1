//! The `process` handler: long-lived children that take a line for each job and answer with one.
//!
//! For each member of the `pool`, one task talks to its `child` and replaces it when it ends
//! (`supervisor`). A call picks a member, sends that task a `request` and waits for the ending.

mod child;
mod pool;
mod request;
mod shared;
mod stdin;
mod supervisor;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::child::Program;
use super::ending::HandlerResult;
use super::protocol;
use super::stop::{self, Stop};
use crate::config::{HandlerConfig, Size};
use crate::job::JobDocument;
use child::Child;
use pool::Pool;
use request::{FIRST_SEQ, Request};
use shared::Shared;

/// How long a call, which holds its job's keys, waits for a child that is being replaced.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(1);
const SHUT_DOWN: Duration = Duration::from_millis(1500);

pub(crate) struct Process {
    shared: Arc<Shared>,
    supervisors: TaskTracker,
    next_seq: AtomicU64,
}

/// The running handlers that have a name. Each lasts for as long as a job's handler has it.
#[derive(Default)]
pub(super) struct NamedProcesses(Mutex<HashMap<String, Weak<Process>>>);

impl NamedProcesses {
    /// A handler with no name is never shared.
    pub fn find_or_start(
        &self,
        name: Option<&str>,
        start: impl FnOnce() -> Result<Process, String>,
    ) -> Result<Arc<Process>, String> {
        let mut running = self.0.lock();
        if let Some(process) = name.and_then(|name| running.get(name)?.upgrade()) {
            return Ok(process);
        }
        let process = Arc::new(start()?);
        running.extend(name.map(|name| (name.to_owned(), Arc::downgrade(&process))));
        Ok(process)
    }
}

impl Process {
    pub(super) fn start(
        job: &str,
        name: Option<&str>,
        config: &HandlerConfig,
        reply_bound: Size,
    ) -> Result<Self, String> {
        let shared = Arc::new(Shared {
            job: name.is_none().then(|| job.to_owned()),
            name: name.map(str::to_owned),
            program: Program::find(config)?,
            in_flight: config.in_flight(),
            max_jobs: config.max_jobs.unwrap_or(u64::MAX),
            reply_bound,
            pool: Pool::new(config.processes(), config.in_flight()),
            closing: CancellationToken::new(),
        });
        let process =
            Self { shared, supervisors: TaskTracker::new(), next_seq: AtomicU64::new(FIRST_SEQ) };
        for member in 0..config.processes() {
            let first = Child::start(&process.shared, member)?;
            first.open();
            process.supervisors.spawn(supervisor::supervise(
                Arc::clone(&process.shared),
                member,
                first,
            ));
        }
        process.supervisors.close();
        Ok(process)
    }

    pub(super) fn is_up(&self) -> bool {
        self.shared.pool.is_up()
    }

    pub(super) async fn ready(&self) {
        self.shared.pool.any_open().await;
    }

    pub(super) async fn call(&self, document: JobDocument, mut stop: Stop) -> HandlerResult {
        let child = tokio::select! {
            biased;
            child = self.shared.pool.take_room() => child,
            _ = stop::asked(&mut stop) => None,
            // In a block, so that the usual call makes no timer.
            () = async { sleep(WAIT_FOR_ROOM).await } => None,
        };
        let Some(child) = child else { return HandlerResult::Unavailable };

        let seq = self.next_seq.fetch_add(1, Ordering::Relaxed);
        let line = protocol::encode_document(&document, seq);
        let (caller, mut ending) = oneshot::channel();
        // If the child has just ended, the request is dropped, and `caller` with it.
        let _ = child.send(Request::Run { seq, job: document.job, id: document.id, line, caller });
        stop.mark_changed();
        loop {
            tokio::select! {
                biased;
                ending = &mut ending => return ending.unwrap_or(HandlerResult::Unavailable),
                force_at = stop::moved(&mut stop) => drop(child.send(Request::Stop { seq, force_at })),
            }
        }
    }

    pub(super) async fn shut_down(&self) {
        self.shared.closing.cancel();
        let _ = timeout(SHUT_DOWN, self.supervisors.wait()).await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.shared.closing.cancel();
    }
}
