//! What a handler's monitor, its children and the daemon tell each other.
//!
//! A *monitor* is the one process of a handler that speaks for all of its children in this replica, as the main process
//! of a framework's worker does. It is told of the endings that the daemon decides, it can see and cancel jobs, and
//! it exchanges notes with the children.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

use super::request::{ChildRequest, RequestSender};
use crate::handler::protocol::{self, ListedJob, MonitorNotice, TaskCancel};
use crate::job::JobDocument;

/// What a monitor tells the replica's worker.
pub(crate) enum MonitorEvent {
    Started,
    Cancel(TaskCancel),
}

pub(in crate::handler) struct Monitor {
    events: UnboundedSender<MonitorEvent>,
    /// This stays set while a monitor that has died is replaced.
    has_started: AtomicBool,
    state: Mutex<MonitorState>,
}

#[derive(Default)]
struct MonitorState {
    /// The channel to the monitor's task, while the monitor runs and has said that it has started.
    monitor: Option<RequestSender>,
    /// The channel to each child's task, by the child's process id.
    children: BTreeMap<i32, RequestSender>,
    /// The monitor's latest note for the children, which a new child or monitor gets as its first line.
    note_for_children: Option<Vec<u8>>,
    /// The calls that children have, by `seq`.
    running: BTreeMap<u64, RunningCall>,
    /// For each job's name, the name that its calls are listed under, and their number.
    calls: BTreeMap<String, (String, u64)>,
    is_draining: bool,
}

struct RunningCall {
    pid: i32,
    started: Instant,
    document: Arc<JobDocument>,
}

impl Monitor {
    pub fn new(events: UnboundedSender<MonitorEvent>) -> Self {
        Self { events, has_started: AtomicBool::new(false), state: Mutex::default() }
    }

    /// Has the calls of `job` counted under the name `listed_as`.
    pub fn add_job(&self, job: &str, listed_as: &str) {
        self.state.lock().calls.insert(job.to_owned(), (listed_as.to_owned(), 0));
    }

    pub fn has_started(&self) -> bool {
        self.has_started.load(Ordering::Relaxed)
    }

    pub(super) fn note_start(&self, monitor: RequestSender) {
        self.state.lock().monitor = Some(monitor);
        self.has_started.store(true, Ordering::Relaxed);
        self.tell_worker(MonitorEvent::Started);
    }

    pub fn note_end(&self) {
        self.state.lock().monitor = None;
    }

    pub fn tell_worker(&self, event: MonitorEvent) {
        // Sending fails only once the worker has ended.
        let _ = self.events.send(event);
    }

    /// Passes a request to the monitor's task. It is dropped if no monitor runs.
    pub(super) fn send(&self, request: ChildRequest) {
        if let Some(monitor) = &self.state.lock().monitor {
            let _ = monitor.send(request);
        }
    }

    pub fn tell_of_drain(&self) {
        let mut state = self.state.lock();
        // Each job that shares the handler asks for this.
        if let (false, Some(monitor)) =
            (std::mem::replace(&mut state.is_draining, true), &state.monitor)
        {
            let _ = monitor.send(ChildRequest::Notify(MonitorNotice::Draining {}.encode()));
        }
    }

    pub(super) fn add_child(&self, pid: i32, child: RequestSender) {
        self.state.lock().children.insert(pid, child);
    }

    pub fn latest_note(&self) -> Option<Vec<u8>> {
        self.state.lock().note_for_children.clone()
    }

    pub fn remove_child(&self, pid: i32) {
        let mut state = self.state.lock();
        state.children.remove(&pid);
        state.running.retain(|_, call| call.pid != pid);
    }

    pub fn tell_children(&self, note: &RawValue) {
        let (line, mut state) = (MonitorNotice::FromMonitor(note).encode(), self.state.lock());
        for child in state.children.values() {
            let _ = child.send(ChildRequest::Note(line.clone()));
        }
        state.note_for_children = Some(line);
    }

    pub fn add_call(&self, seq: u64, pid: i32, document: Arc<JobDocument>) {
        let mut state = self.state.lock();
        if let Some((_, count)) = state.calls.get_mut(&*document.job) {
            *count += 1;
        }
        state.running.insert(seq, RunningCall { pid, started: Instant::now(), document });
    }

    pub fn remove_call(&self, seq: u64) {
        self.state.lock().running.remove(&seq);
    }

    /// Returns the notice that answers the monitor's `list_running`.
    pub fn list_running(&self, known: &[u64]) -> Vec<u8> {
        let state = self.state.lock();
        let list = |(&seq, call): (&u64, &RunningCall)| {
            let line =
                (!known.contains(&seq)).then(|| protocol::encode_document(&call.document, seq));
            let document = line.and_then(|line| serde_json::from_slice(&line).ok());
            let age_ms = call.started.elapsed().as_millis() as u64;
            ListedJob { seq, pid: call.pid, age_ms, document }
        };
        let mut calls = BTreeMap::new();
        for (listed_as, count) in state.calls.values().filter(|(_, count)| *count > 0) {
            *calls.entry(listed_as.as_str()).or_default() += count;
        }
        let (jobs, children) = (state.running.iter().map(list).collect(), state.children.keys());
        MonitorNotice::Running { jobs, children: children.copied().collect(), calls }.encode()
    }
}
