//! The task that talks to one child of a `process` handler. The task writes job documents to the
//! child, matches its replies with the calls, logs its other output, and ends it.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};

use super::context::ProcessContext;
use super::request::{ChildRequest, RequestSender};
use super::stdin::Stdin;
use crate::handler::child::{
    ChildOutput, OutputLine, OutputTail, ProcessExit, ProcessGroup, Stream, printable,
};
use crate::handler::protocol::{self, FIRST_SEQ, ParsedLine};
use crate::handler::result::HandlerResult;
use crate::job::Reply;

/// A child that is no longer needed has this long to exit after its stdin closes, and again after
/// TERM.
const TIME_TO_EXIT: Duration = Duration::from_millis(500);

/// The log warns if the handler's first call has no reply after this long. A reply that is never
/// flushed would otherwise show only at the job's timeout, minutes later.
const FIRST_REPLY_WARNING: Duration = Duration::from_secs(10);

pub(super) enum ChildEnd {
    /// We ended the child: it was stopped, had done `max_jobs`, or is no longer needed.
    Retired,
    /// The child ended by itself, or could not be started.
    Died { error: String, answered: bool, read_a_job: bool },
}

/// A call that was sent to the child and has no result yet.
struct PendingCall {
    job: Arc<str>,
    id: Arc<str>,
    caller: oneshot::Sender<HandlerResult>,
    /// Where the call's job document starts in the child's stdin.
    offset: u64,
    stop_cause: Option<StopCause>,
}

/// Why a child is being stopped on a job's account.
enum StopCause {
    /// The call was asked to stop. The hint says what may have kept the child from replying.
    Requested { no_reply_hint: String },
    /// The child wrote a line past `bounds.reply`, which may be this call's reply.
    TooLarge,
}

pub(super) struct ChildTask {
    context: Arc<ProcessContext>,
    child_index: usize,
    sender: RequestSender,
    requests: mpsc::UnboundedReceiver<ChildRequest>,
    stdin: Stdin,
    output: ChildOutput,
    /// This task finishes once the child's whole process group has exited.
    exit: JoinHandle<ProcessExit>,
    /// Setting this sends TERM to the process group, and gives the time at which it is killed.
    stop: watch::Sender<Option<Instant>>,
    /// The pending calls, by `seq`.
    running: BTreeMap<u64, PendingCall>,
    answered: u64,
    /// When to warn of a missing reply. This is set only while the handler's very first call waits.
    first_reply_due: Option<Instant>,
    tail: OutputTail,
    /// What was wrong with the last line that seemed meant as a reply.
    malformed: Option<String>,
}

impl ChildTask {
    pub fn start(context: &Arc<ProcessContext>, child_index: usize) -> Result<Self, String> {
        let spawn = || {
            let (stdin, childs_end) = Stdin::new()?;
            let mut command = context.program.command();
            command.stdin(childs_end);
            Ok((stdin, ProcessGroup::spawn(command, context.reply_bound.0)?))
        };
        let (stdin, (mut group, output)) =
            spawn().map_err(|cause| context.program.cannot_start(&cause))?;
        let (sender, requests) = mpsc::unbounded_channel();
        let (stop, stopped) = watch::channel(None);
        Ok(Self {
            context: Arc::clone(context),
            child_index,
            sender,
            requests,
            stdin,
            output,
            exit: tokio::spawn(async move { group.wait(stopped).await }),
            stop,
            running: BTreeMap::new(),
            answered: 0,
            first_reply_due: None,
            tail: OutputTail::default(),
            malformed: None,
        })
    }

    pub fn start_taking_calls(&self) {
        self.context.pool.start_giving_calls(
            self.child_index,
            self.sender.clone(),
            self.context.max_jobs,
        );
    }

    /// Serves calls until the child has ended. A child that takes no calls yet waits for `take_calls_after` first.
    pub async fn run(mut self, take_calls_after: Option<Duration>) -> ChildEnd {
        let mut first_call_delay = pin!(sleep(take_calls_after.unwrap_or_default()).fuse());
        let mut shutdown = pin!(self.context.shutdown.clone().cancelled_owned());
        let exit = loop {
            tokio::select! {
                biased;
                Some(request) = self.requests.recv() => self.take_requests(request).await,
                () = self.stdin.send(), if self.stdin.has_unsent() => {}
                exit = &mut self.exit => break exit.unwrap_or_default(),
                () = &mut first_call_delay, if take_calls_after.is_some() => self.start_taking_calls(),
                () = &mut shutdown => break self.retire().await,
                Some(line) = self.output.next() => self.handle_line(&line),
                () = sleep_until_if_set(self.first_reply_due) => self.warn_of_missing_reply(),
            }
            if self.answered == self.context.max_jobs {
                break self.retire().await;
            }
        };
        self.context.pool.stop_giving_calls(self.child_index);
        while let Some(line) = self.output.next_after_exit().await {
            self.handle_line(&line);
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
            ChildRequest::Run { .. } if self.is_stopping() => {}
            ChildRequest::Run { seq, job, id, line, caller } => {
                if seq == FIRST_SEQ {
                    self.first_reply_due = Some(Instant::now() + FIRST_REPLY_WARNING);
                }
                let offset = self.stdin.push(&line);
                self.running.insert(seq, PendingCall { job, id, caller, offset, stop_cause: None });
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
        self.context.pool.stop_giving_calls(self.child_index);
        // A child that catches TERM to finish its job would otherwise wait for the next one.
        self.stdin.close();
        self.stop
            .send_modify(|time| *time = Some(time.map_or(force_at, |time| time.min(force_at))));
    }

    /// Ends a child that has no job.
    async fn retire(&mut self) -> ProcessExit {
        self.context.pool.stop_giving_calls(self.child_index);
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
        self.answered += 1;
        self.output.throttle.reset_if_log_has_room();
        self.first_reply_due = None;
        if self.running.is_empty() {
            self.tail.clear();
            self.malformed = None;
        }
        // The capacity is released first, so that the call which follows this one finds it.
        self.context.pool.release_capacity(self.child_index);
        let _ = call.caller.send(HandlerResult::Replied(reply));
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
        self.only_call().map(|call| &*call.id)
    }

    fn job_name(&self) -> Option<&str> {
        self.context.job_name.as_deref().or_else(|| self.only_call().map(|call| &*call.job))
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
        let jobs_read = self.running.values().filter(|call| call.offset < bytes_read).count();
        let bound = self.context.reply_bound;
        for call in self.running.into_values() {
            let was_read = call.offset < bytes_read;
            let result = match call.stop_cause {
                Some(StopCause::Requested { mut no_reply_hint }) => {
                    if !was_read {
                        no_reply_hint = "the child never read the job from its stdin".to_owned();
                    }
                    HandlerResult::Stopped { hint: Some(self.tail.appended_to(no_reply_hint)) }
                }
                Some(StopCause::TooLarge) if was_read && jobs_read == 1 => {
                    HandlerResult::Replied(protocol::too_large(bound))
                }
                Some(StopCause::TooLarge) if was_read => HandlerResult::failed(format!(
                    "the reply to one of the child's jobs is larger than bounds.reply ({bound})"
                )),
                None if was_read && !retired => {
                    let when = match &self.malformed {
                        Some(cause) => format!("after a malformed reply ({cause})"),
                        None => "before it replied".to_owned(),
                    };
                    HandlerResult::failed(self.tail.appended_to(format!("the child {exit} {when}")))
                }
                // The child never read the job, or was stopped for another. The job runs again at no attempt.
                _ => HandlerResult::Unavailable,
            };
            let _ = call.caller.send(result);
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
