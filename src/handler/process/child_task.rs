//! The task that talks to one child of a `process` handler, from its start to its end. A separate monitor has such a task
//! too. This file writes job documents to the child. `output` handles the lines that the child writes, `commands` carries
//! out what it asks of the daemon, `stopping` stops its calls, `pending_call` gives each call its result, and `retiring`
//! ends a child that is no longer needed.

mod commands;
mod output;
mod pending_call;
mod retiring;
mod stopping;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until};

use super::context::{ProcessContext, ProcessRole};
use super::monitor::Monitor;
use super::request::{CallSubject, ChildRequest, RequestSender};
use super::stdin::Stdin;
use crate::handler::child::{ChildOutput, OutputTail, ProcessExit, ProcessGroup};
use crate::handler::protocol::{FIRST_SEQ, JobNotice};
use crate::job::{StopReason, TimeoutStart};
use commands::WantedNotices;
use pending_call::{EndOfChild, PendingCall, StopCause};

/// A child that is stopped while it has calls has this long between TERM and KILL.
const TIME_TO_EXIT: Duration = Duration::from_millis(500);

/// The log warns if the handler's first call has no reply after this long. A reply that is never
/// flushed would otherwise show only at the job's timeout, minutes later.
const FIRST_REPLY_WARNING: Duration = Duration::from_secs(10);

/// The time until a new child first reads its stdin does not count towards its jobs' timeouts, up to this limit.
const MAX_START_UP: Duration = Duration::from_secs(60);
/// Nothing signals that a pipe has been read, so a child that is starting up is looked at this often.
const START_UP_POLL: Duration = Duration::from_millis(20);

/// A monitor that has left so many bytes unread gets no more notices until it catches up.
const MAX_UNREAD_NOTICES: usize = 32 << 20;

pub(super) enum ChildEnd {
    /// We ended the child.
    Retired,
    /// The child has passed `max_jobs` or `max_memory`, or the handler shuts down. It has yet to be retired.
    NoLongerNeeded(Box<ChildTask>),
    /// The child takes no more calls, as one of them is stuck, but it has others to finish.
    HasStuckCall(Box<ChildTask>),
    /// The child ended by itself, or could not be started.
    Died { error: String, answered: bool, read_a_job: bool },
}

/// Why a child's task has stopped serving calls.
enum ServingEnd {
    Exited(ProcessExit),
    NoLongerNeeded,
    /// The child has given up its index in the pool because of a stuck call.
    HasStuckCall,
}

pub(super) struct ChildTask {
    context: Arc<ProcessContext>,
    role: ProcessRole,
    /// The child's index in the pool, unless it is a separate monitor or has been replaced.
    pool_index: Option<usize>,
    pid: i32,
    /// This is set until the child has read from its stdin, and says when `MAX_START_UP` ends.
    start_up_ends: Option<Instant>,
    wanted_notices: WantedNotices,
    has_told_of_drain: bool,
    /// The process is a plain child that takes notices, or a monitor that has started, so it needs no TERM once its stdin has closed.
    exits_by_itself: bool,
    sender: RequestSender,
    requests: mpsc::UnboundedReceiver<ChildRequest>,
    stdin: Stdin,
    /// The monitor's latest note waits here while stdin is full, so that a busy child does not collect them all.
    unsent_note: Option<Vec<u8>>,
    output: ChildOutput,
    /// This task finishes once the child's whole process group has exited.
    exit: JoinHandle<ProcessExit>,
    /// Setting this sends TERM to the process group, and gives the time at which it is killed.
    stop: watch::Sender<Option<Instant>>,
    /// The pending calls, by `seq`.
    running: BTreeMap<u64, PendingCall>,
    answered: u64,
    /// The child has more than `max_memory`, and is replaced as soon as it has no job.
    has_outgrown: bool,
    /// One of the child's calls has been stuck, so the child takes no more.
    has_stuck_call: bool,
    /// The process is the monitor too, and has said that a plain child could take over its jobs.
    pub may_separate: bool,
    /// No pending call has a deadline before this time.
    next_deadline: Option<Instant>,
    /// How many lines have been read since `next_deadline` has passed.
    lines_past_deadline: usize,
    /// When to warn of a missing reply. This is set only while the handler's very first call waits.
    first_reply_due: Option<Instant>,
    tail: OutputTail,
    /// What was wrong with the last line that seemed meant as a reply.
    malformed: Option<String>,
}

impl ChildTask {
    pub fn start(context: &Arc<ProcessContext>, role: ProcessRole) -> Result<Self, String> {
        let spawn = || {
            let (stdin, childs_end) = Stdin::new()?;
            let mut command = context.program.command();
            command.stdin(childs_end).envs(context.environment(role));
            Ok((stdin, ProcessGroup::spawn(command, context.reply_bound.0)?))
        };
        let (stdin, (mut group, output)) =
            spawn().map_err(|cause| context.program.cannot_start(&cause))?;
        let (sender, requests) = mpsc::unbounded_channel();
        let (stop, stopped) = watch::channel(None);
        let pid = group.id().as_raw();
        if let Some(monitor) = context.monitor.as_ref().filter(|_| role != ProcessRole::Monitor) {
            monitor.add_child(pid, sender.clone());
        }
        Ok(Self {
            context: Arc::clone(context),
            role,
            pool_index: role.child_index(),
            pid,
            start_up_ends: Some(Instant::now() + MAX_START_UP),
            wanted_notices: WantedNotices::default(),
            has_told_of_drain: false,
            exits_by_itself: false,
            sender,
            requests,
            stdin,
            unsent_note: context.monitor.as_ref().and_then(Monitor::latest_note),
            output,
            exit: tokio::spawn(async move { group.wait(stopped).await }),
            stop,
            running: BTreeMap::new(),
            answered: 0,
            has_outgrown: false,
            has_stuck_call: false,
            may_separate: false,
            next_deadline: None,
            lines_past_deadline: 0,
            first_reply_due: None,
            tail: OutputTail::default(),
            malformed: None,
        })
    }

    pub fn requests(&self) -> RequestSender {
        self.sender.clone()
    }

    pub fn start_taking_calls(&self) {
        if let Some(child_index) = self.pool_index {
            let (pool, max_jobs) = (&self.context.pool, self.context.max_jobs);
            pool.start_giving_calls(child_index, self.sender.clone(), max_jobs);
        }
    }

    fn stop_taking_calls(&self) {
        if let Some(child_index) = self.pool_index {
            self.context.pool.stop_giving_calls(child_index);
        }
    }

    /// Serves calls until the child has ended or is to be replaced. A child that takes no calls yet waits for
    /// `take_calls_after` first.
    pub async fn run(mut self, take_calls_after: Option<Duration>) -> ChildEnd {
        match self.serve(take_calls_after).await {
            ServingEnd::Exited(exit) => self.end(exit).await,
            ServingEnd::NoLongerNeeded => {
                self.stop_taking_calls();
                self.pool_index = None;
                ChildEnd::NoLongerNeeded(Box::new(self))
            }
            ServingEnd::HasStuckCall => ChildEnd::HasStuckCall(Box::new(self)),
        }
    }

    /// Serves the calls of a child that has been replaced, until it has ended.
    pub async fn finish_calls(mut self: Box<Self>) {
        match self.serve(None).await {
            ServingEnd::Exited(exit) => drop(self.end(exit).await),
            ServingEnd::NoLongerNeeded | ServingEnd::HasStuckCall => self.retire().await,
        }
    }

    async fn serve(&mut self, take_calls_after: Option<Duration>) -> ServingEnd {
        let mut first_call_delay = pin!(sleep(take_calls_after.unwrap_or_default()).fuse());
        let mut shutdown = pin!(self.context.shutdown.clone().cancelled_owned());
        let mut draining = pin!(self.context.draining.clone().cancelled_owned());
        let mut start_up_poll = interval(START_UP_POLL);
        start_up_poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if !self.stdin.has_unsent() {
                self.push_note();
            }
            let awaits_start_up = self.start_up_ends.is_some() && !self.running.is_empty();
            let awaits_drain = self.wanted_notices.drain && !self.has_told_of_drain;
            // The output comes before the deadlines, so that an answer which was written in time counts.
            tokio::select! {
                biased;
                Some(request) = self.requests.recv() => self.take_requests(request).await,
                () = self.stdin.send(), if self.stdin.has_unsent() => {}
                exit = &mut self.exit => return ServingEnd::Exited(exit.unwrap_or_default()),
                () = &mut first_call_delay, if take_calls_after.is_some() => self.start_taking_calls(),
                () = &mut shutdown => return ServingEnd::NoLongerNeeded,
                () = &mut draining, if awaits_drain => self.send_drain_notices(),
                _ = start_up_poll.tick(), if awaits_start_up => self.check_start_up(),
                Some(line) = self.output.next() => {
                    self.handle_line(&line);
                    self.count_line_towards_deadlines();
                }
                () = sleep_until_if_set(self.next_deadline) => self.enforce_deadlines(),
                () = sleep_until_if_set(self.first_reply_due) => self.warn_of_missing_reply(),
            }
            let must_be_replaced =
                self.has_outgrown || self.has_stuck_call || self.answered == self.context.max_jobs;
            if must_be_replaced && self.running.is_empty() {
                return ServingEnd::NoLongerNeeded;
            }
            self.stop_if_all_are_stuck();
            if self.has_stuck_call && !self.is_stopping() && self.pool_index.take().is_some() {
                return ServingEnd::HasStuckCall;
            }
        }
    }

    /// Starts the timeouts of the child's calls, if its start-up is over.
    fn check_start_up(&mut self) {
        let now = Instant::now();
        if self.start_up_ends.take_if(|ends| *ends <= now || self.stdin.has_been_read()).is_some() {
            for call in self.running.values().filter(|call| call.own_timeout.is_none()) {
                call.status().set_timeout_start(TimeoutStart::At(now));
            }
        }
    }

    async fn end(mut self, exit: ProcessExit) -> ChildEnd {
        self.stop_taking_calls();
        while let Some(line) = self.output.next_after_exit().await {
            self.handle_line(&line);
        }
        if let Some(monitor) = &self.context.monitor {
            monitor.remove_child(self.pid);
            if self.role.is_monitor() {
                monitor.note_end();
            }
        }
        self.end_pending_calls(exit)
    }

    async fn take_requests(&mut self, first: ChildRequest) {
        self.handle_request(first);
        if self.context.in_flight > 1 {
            // Yielding lets the other calls that are about to be made join this write.
            yield_now().await;
            while let Ok(request) = self.requests.try_recv() {
                self.handle_request(request);
            }
        }
    }

    fn handle_request(&mut self, request: ChildRequest) {
        match request {
            // This drops `caller`, which makes the call end as `Unavailable`.
            ChildRequest::Call { .. } if self.is_stopping() => {}
            ChildRequest::Call { seq, subject, line, caller } => {
                if seq == FIRST_SEQ {
                    self.first_reply_due = Some(Instant::now() + FIRST_REPLY_WARNING);
                }
                if let (Some(monitor), CallSubject::Job { document }) =
                    (&self.context.monitor, &subject)
                {
                    monitor.add_call(seq, self.pid, Arc::clone(document));
                }
                let is_ending = subject.is_ending();
                self.push_note();
                let offset = self.stdin.push(&line);
                let call = PendingCall::new(subject, caller, offset);
                if self.start_up_ends.is_none() {
                    call.status().set_timeout_start(TimeoutStart::At(Instant::now()));
                }
                self.running.insert(seq, call);
                if is_ending {
                    self.time_oldest_ending();
                } else if self.has_told_of_drain {
                    self.stdin.push(&JobNotice::drain(seq).encode());
                }
            }
            ChildRequest::StopChild => self.stop_child(Instant::now() + TIME_TO_EXIT),
            ChildRequest::Note(line) => self.unsent_note = Some(line),
            ChildRequest::Notify(line) => {
                // The children must not be able to fill the daemon's memory while their monitor does not read.
                if self.stdin.unsent_bytes() < MAX_UNREAD_NOTICES {
                    self.stdin.push(&line);
                }
            }
            ChildRequest::Stop { seq, force_at } => {
                let cause = StopCause::Requested { no_reply_hint: self.explain_missing_reply() };
                let reason = self.running.get(&seq).and_then(|call| call.status().stop_reason());
                self.stop_call(seq, cause, reason.unwrap_or(StopReason::Cancel), force_at);
            }
        }
    }

    fn push_note(&mut self) {
        if let Some(note) = self.unsent_note.take().filter(|_| !self.is_stopping()) {
            self.stdin.push(&note);
        }
    }

    /// Gives each call that is still pending its result, now that the child has ended.
    fn end_pending_calls(self, exit: ProcessExit) -> ChildEnd {
        let retired = self.is_stopping();
        let bytes_read = self.stdin.into_bytes_read();
        let end = EndOfChild {
            exit,
            was_stopped: retired,
            bytes_read,
            calls_read: self.running.values().filter(|call| call.offset < bytes_read).count(),
            reply_bound: self.context.reply_bound,
            tail: &self.tail,
            malformed: self.malformed.as_deref(),
        };
        for call in self.running.into_values() {
            call.end(&end);
        }
        if retired {
            return ChildEnd::Retired;
        }
        let error = self.tail.appended_to(format_args!("it {exit}"));
        ChildEnd::Died { error, answered: self.answered > 0, read_a_job: bytes_read > 0 }
    }
}

async fn sleep_until_if_set(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
