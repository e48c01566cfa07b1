//! The task that talks to one child of a `process` handler. The task writes job documents to the
//! child, matches its replies with the calls, logs its other output, and ends it. A separate monitor has such a
//! task too. `commands` carries out what the process asks of the daemon, and `pending_call` says what its end means
//! for a call.

mod commands;
mod pending_call;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};

use super::context::{ProcessContext, Role};
use super::monitor::Monitor;
use super::request::{CallSubject, ChildRequest, RequestSender};
use super::stdin::Stdin;
use crate::handler::child::{
    ChildOutput, OutputLine, OutputTail, ProcessExit, ProcessGroup, Stream, printable,
    resident_memory,
};
use crate::handler::protocol::{self, FIRST_SEQ, ParsedLine};
use crate::handler::result::HandlerResult;
use crate::job::Reply;
use pending_call::{EndOfChild, PendingCall, StopCause};

/// A child that is no longer needed has this long to exit after its stdin closes, and again after
/// TERM.
const TIME_TO_EXIT: Duration = Duration::from_millis(500);

/// The log warns if the handler's first call has no reply after this long. A reply that is never
/// flushed would otherwise show only at the job's timeout, minutes later.
const FIRST_REPLY_WARNING: Duration = Duration::from_secs(10);

/// A monitor that has left so many bytes unread gets no more notices until it catches up.
const MAX_UNREAD_NOTICES: usize = 32 << 20;

pub(super) enum ChildEnd {
    /// We ended the child: it was stopped, had passed `max_jobs` or `max_memory`, or is no longer needed.
    Retired,
    /// The child ended by itself, or could not be started.
    Died { error: String, answered: bool, read_a_job: bool },
}

pub(super) struct ChildTask {
    context: Arc<ProcessContext>,
    role: Role,
    pid: i32,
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
    /// The earliest `own_timeout` of a pending call may end at this time.
    next_timeout: Option<Instant>,
    /// When to warn of a missing reply. This is set only while the handler's very first call waits.
    first_reply_due: Option<Instant>,
    tail: OutputTail,
    /// What was wrong with the last line that seemed meant as a reply.
    malformed: Option<String>,
}

impl ChildTask {
    pub fn start(context: &Arc<ProcessContext>, role: Role) -> Result<Self, String> {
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
        if let Some(monitor) = context.monitor.as_ref().filter(|_| role != Role::Monitor) {
            monitor.add_child(pid, sender.clone());
        }
        Ok(Self {
            context: Arc::clone(context),
            role,
            pid,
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
            next_timeout: None,
            first_reply_due: None,
            tail: OutputTail::default(),
            malformed: None,
        })
    }

    pub fn start_taking_calls(&self) {
        if let Some(child_index) = self.role.child_index() {
            let (pool, max_jobs) = (&self.context.pool, self.context.max_jobs);
            pool.start_giving_calls(child_index, self.sender.clone(), max_jobs);
        }
    }

    fn stop_taking_calls(&self) {
        if let Some(child_index) = self.role.child_index() {
            self.context.pool.stop_giving_calls(child_index);
        }
    }

    /// Serves calls until the child has ended. A child that takes no calls yet waits for `take_calls_after` first.
    pub async fn run(mut self, take_calls_after: Option<Duration>) -> ChildEnd {
        let mut first_call_delay = pin!(sleep(take_calls_after.unwrap_or_default()).fuse());
        let mut shutdown = pin!(self.context.shutdown.clone().cancelled_owned());
        let exit = loop {
            if !self.stdin.has_unsent() {
                self.push_note();
            }
            tokio::select! {
                biased;
                Some(request) = self.requests.recv() => self.take_requests(request).await,
                () = self.stdin.send(), if self.stdin.has_unsent() => {}
                exit = &mut self.exit => break exit.unwrap_or_default(),
                () = &mut first_call_delay, if take_calls_after.is_some() => self.start_taking_calls(),
                () = &mut shutdown => break self.retire().await,
                Some(line) = self.output.next() => self.handle_line(&line),
                () = sleep_until_if_set(self.first_reply_due) => self.warn_of_missing_reply(),
                () = sleep_until_if_set(self.next_timeout) => self.enforce_own_timeouts(),
            }
            let is_worn_out = self.has_outgrown || self.answered == self.context.max_jobs;
            if is_worn_out && self.running.is_empty() {
                break self.retire().await;
            }
        };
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
                if let (Some(monitor), CallSubject::Job { document, .. }) =
                    (&self.context.monitor, &subject)
                {
                    monitor.add_call(seq, self.pid, Arc::clone(document));
                }
                let is_ending = subject.is_ending();
                self.push_note();
                let offset = self.stdin.push(&line);
                self.running.insert(seq, PendingCall::new(subject, caller, offset));
                if is_ending {
                    self.time_oldest_ending();
                }
            }
            ChildRequest::Note(line) => self.unsent_note = Some(line),
            ChildRequest::Notify(line) => {
                // The children must not be able to fill the daemon's memory while their monitor does not read.
                if self.stdin.unsent_bytes() < MAX_UNREAD_NOTICES {
                    self.stdin.push(&line);
                }
            }
            ChildRequest::Stop { seq, force_at } => {
                let no_reply_hint = self.explain_missing_reply();
                if let Some(call) = self.running.get_mut(&seq) {
                    call.stop_cause.get_or_insert(StopCause::Requested { no_reply_hint });
                    self.stop_child(force_at);
                }
            }
        }
    }

    fn push_note(&mut self) {
        if let Some(note) = self.unsent_note.take().filter(|_| !self.is_stopping()) {
            self.stdin.push(&note);
        }
    }

    fn warn_of_missing_reply(&mut self) {
        self.first_reply_due = None;
        let (job, id, hint) = (self.job_name(), self.only_job_id(), self.explain_missing_reply());
        warn!(
            job,
            id,
            hint,
            "the first job has had no reply for {FIRST_REPLY_WARNING:?}; it may just be slow"
        );
    }

    fn explain_missing_reply(&self) -> String {
        match &self.malformed {
            Some(cause) => format!("the child wrote a malformed reply ({cause})"),
            None if self.output.is_mid_line() => {
                "the child began a line on stdout, but a reply must end with a newline".into()
            }
            None if self.answered == 0 => {
                "the child has never replied; if it prints a reply, it must flush stdout".into()
            }
            None => "the child did not reply".into(),
        }
    }

    fn is_stopping(&self) -> bool {
        self.stop.borrow().is_some()
    }

    fn stop_child(&mut self, force_at: Instant) {
        self.stop_taking_calls();
        // A child that catches TERM to finish its job would otherwise wait for the next one.
        self.stdin.close();
        self.stop
            .send_modify(|time| *time = Some(time.map_or(force_at, |time| time.min(force_at))));
    }

    /// Ends a child that has no job.
    async fn retire(&mut self) -> ProcessExit {
        self.stop_taking_calls();
        self.stdin.close();
        let own_exit = timeout(TIME_TO_EXIT, self.read_until_exit()).await;
        self.stop_child(Instant::now() + TIME_TO_EXIT);
        match own_exit {
            Ok(exit) => exit,
            Err(_) => self.read_until_exit().await,
        }
    }

    async fn read_until_exit(&mut self) -> ProcessExit {
        loop {
            tokio::select! {
                biased;
                exit = &mut self.exit => return exit.unwrap_or_default(),
                Some(line) = self.output.next() => self.handle_line(&line),
            }
        }
    }

    fn handle_line(&mut self, line: &OutputLine) {
        if line.stream == Stream::Stderr {
            return self.log(line);
        }
        if line.is_truncated {
            return self.handle_too_large(line);
        }
        if self.carry_out_command(&line.bytes) {
            return;
        }
        match protocol::find_reply_in_line(&line.bytes) {
            ParsedLine::Reply { seq, reply, start } if self.running.contains_key(&seq) => {
                // The child printed other text before the reply, on the same line.
                if start > 0 {
                    self.log(&OutputLine { bytes: line.bytes[..start].to_vec(), ..*line });
                }
                self.answer(seq, reply)
            }
            ParsedLine::Reply { seq, .. } => {
                self.warn_of_malformed(line, format!("no running job has the `seq` {seq}"))
            }
            ParsedLine::Malformed(cause) => self.warn_of_malformed(line, cause),
            ParsedLine::Output => self.log(line),
        }
    }

    /// Passes a reply to its caller, unless the reply is to be ignored because the child is being
    /// stopped.
    fn answer(&mut self, seq: u64, reply: Reply) {
        // A stopped job keeps its keys until the process group has exited. The failure of any other
        // job may have been caused by our TERM, so it must not spend an attempt.
        let is_stopped = self.running.get(&seq).is_some_and(|call| call.stop_cause.is_some());
        if is_stopped || !matches!(reply, Reply::Done(_)) && self.is_stopping() {
            return;
        }
        let Some(call) = self.running.remove(&seq) else { return };
        self.output.throttle.reset_if_log_has_room();
        self.first_reply_due = None;
        if self.running.is_empty() {
            self.tail.clear();
            self.malformed = None;
        }
        // The capacity is released first, so that the call which follows this one finds it.
        match call.subject {
            CallSubject::Job { .. } => self.note_answered_job(seq, &call),
            CallSubject::Ending { .. } => self.time_oldest_ending(),
        }
        let _ = call.caller.send(HandlerResult::Replied(reply));
    }

    fn note_answered_job(&mut self, seq: u64, call: &PendingCall) {
        self.answered += 1;
        if let Some(monitor) = &self.context.monitor {
            monitor.remove_call(seq);
        }
        if call.own_timeout.is_some() {
            self.context.own_timeouts.lock().remove(&seq);
        }
        if let Some(max_memory) = self.context.max_memory.filter(|_| !self.has_outgrown)
            && let Some(bytes) = resident_memory(self.pid).filter(|&bytes| bytes > max_memory.0)
        {
            let (job, handler) = (&self.context.job_name, &self.context.handler_name);
            info!(job, handler, bytes, "a child has more than max_memory, and is replaced");
            self.has_outgrown = true;
            self.stop_taking_calls();
        }
        if let Some(child_index) = self.role.child_index() {
            self.context.pool.release_capacity(child_index);
        }
    }

    /// Handles a line on stdout that is past `bounds.reply`.
    fn handle_too_large(&mut self, line: &OutputLine) {
        if let Some(seq) = protocol::seq_of_cut_off_reply(&line.bytes) {
            self.answer(seq, protocol::too_large(self.context.reply_bound));
        } else if line.bytes.starts_with(b"{") && !self.running.is_empty() {
            // The line may be the reply to any of the jobs, and the others may still be running.
            for call in self.running.values_mut() {
                call.stop_cause.get_or_insert(StopCause::TooLarge);
            }
            self.stop_child(Instant::now() + TIME_TO_EXIT);
        } else {
            self.log(line);
        }
    }

    /// Returns the call that the child's output belongs to, if the child has just one.
    fn only_call(&self) -> Option<&PendingCall> {
        self.running.values().next().filter(|_| self.running.len() == 1)
    }

    fn only_job_id(&self) -> Option<&str> {
        self.only_call().map(|call| &*call.subject.document().id)
    }

    fn job_name(&self) -> Option<&str> {
        self.context
            .job_name
            .as_deref()
            .or_else(|| self.only_call().map(|call| &*call.subject.document().job))
    }

    fn log(&mut self, line: &OutputLine) {
        self.output.throttle.count_line();
        let text = printable(&line.bytes);
        if !text.is_empty() {
            info!(
                job = self.job_name(),
                handler = self.context.handler_name,
                id = self.only_job_id(),
                stream = line.stream.name(),
                "{text}"
            );
            self.tail.push(&text);
        }
    }

    fn warn_of_malformed(&mut self, line: &OutputLine, cause: String) {
        self.log(line);
        let error = printable(cause.as_bytes());
        warn!(
            job = self.job_name(),
            handler = self.context.handler_name,
            id = self.only_job_id(),
            error,
            "a line looks like a reply, but is malformed"
        );
        self.malformed = Some(error);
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
        for (seq, call) in self.running {
            self.context.own_timeouts.lock().remove(&seq);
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
