//! One child's life: the jobs that it is sent, its replies, and its end.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};

use super::request::{FIRST_SEQ, Request, Requests};
use super::shared::Shared;
use super::stdin::Stdin;
use crate::handler::child::{Exit, Group, Line, Output, Stream, Tail, printable};
use crate::handler::ending::HandlerResult;
use crate::handler::protocol::{self, Parsed};
use crate::job::Reply;

/// A child that is no longer needed has this long after its stdin closes, and again after TERM.
const TIME_TO_EXIT: Duration = Duration::from_millis(500);

/// A reply that is never flushed would otherwise show only at the job's timeout, minutes later.
const FIRST_REPLY: Duration = Duration::from_secs(10);

/// Why a child is gone.
pub(super) enum Gone {
    /// It was stopped, or had done `max_jobs`.
    Retired,
    Died {
        error: String,
        answered: bool,
        read_a_job: bool,
    },
}

struct Running {
    name: Arc<str>,
    id: Arc<str>,
    caller: oneshot::Sender<HandlerResult>,
    /// Where its line starts in the child's stdin.
    offset: u64,
    stop_cause: Option<StopCause>,
}

/// Why a child is being stopped on a job's account.
enum StopCause {
    Stopped { silence: String },
    TooLarge,
}

pub(super) struct Child {
    shared: Arc<Shared>,
    member: usize,
    sender: Requests,
    requests: mpsc::UnboundedReceiver<Request>,
    stdin: Stdin,
    output: Output,
    /// Resolves once the child's whole group is gone.
    exit: JoinHandle<Exit>,
    stop: watch::Sender<Option<Instant>>,
    running: BTreeMap<u64, Running>,
    answered: u64,
    /// Set while the handler's very first job waits for its reply.
    first_reply_due: Option<Instant>,
    tail: Tail,
    /// What was wrong with the last line that seemed meant as a reply.
    malformed: Option<String>,
}

impl Child {
    pub fn start(shared: &Arc<Shared>, member: usize) -> Result<Self, String> {
        let spawn = || {
            let (stdin, childs_end) = Stdin::new()?;
            let mut command = shared.program.command();
            command.stdin(childs_end);
            Ok((stdin, Group::spawn(command, shared.reply_bound.0)?))
        };
        let (stdin, (mut group, output)) =
            spawn().map_err(|cause| shared.program.cannot_start(&cause))?;
        let (sender, requests) = mpsc::unbounded_channel();
        let (stop, stopped) = watch::channel(None);
        Ok(Self {
            shared: Arc::clone(shared),
            member,
            sender,
            requests,
            stdin,
            output,
            exit: tokio::spawn(async move { group.wait(stopped).await }),
            stop,
            running: BTreeMap::new(),
            answered: 0,
            first_reply_due: None,
            tail: Tail::default(),
            malformed: None,
        })
    }

    pub fn open(&self) {
        self.shared.pool.open(self.member, self.sender.clone(), self.shared.max_jobs);
    }

    /// Serves jobs until the child is gone. It is offered jobs after `open_after`, or is already.
    pub async fn run(mut self, open_after: Option<Duration>) -> Gone {
        let mut opening = pin!(sleep(open_after.unwrap_or_default()).fuse());
        let mut closing = pin!(self.shared.closing.clone().cancelled_owned());
        let exit = loop {
            tokio::select! {
                biased;
                Some(request) = self.requests.recv() => self.take_requests(request).await,
                () = self.stdin.send(), if self.stdin.has_unsent() => {}
                exit = &mut self.exit => break exit.unwrap_or_default(),
                () = &mut opening, if open_after.is_some() => self.open(),
                () = &mut closing => break self.retire().await,
                Some(line) = self.output.next() => self.handle_line(&line),
                () = reached(self.first_reply_due) => self.warn_of_silence(),
            }
            if self.answered == self.shared.max_jobs {
                break self.retire().await;
            }
        };
        self.shared.pool.close(self.member);
        while let Some(line) = self.output.next_left().await {
            self.handle_line(&line);
        }
        self.end_jobs(exit)
    }

    async fn take_requests(&mut self, first: Request) {
        self.handle_request(first);
        if self.shared.in_flight > 1 {
            // Lets the other calls that are about to be made join this write.
            yield_now().await;
            while let Ok(request) = self.requests.try_recv() {
                self.handle_request(request);
            }
        }
    }

    fn handle_request(&mut self, request: Request) {
        match request {
            Request::Run { .. } if self.is_stopping() => {}
            Request::Run { seq, job, id, line, caller } => {
                if seq == FIRST_SEQ {
                    self.first_reply_due = Some(Instant::now() + FIRST_REPLY);
                }
                let offset = self.stdin.push(&line);
                self.running
                    .insert(seq, Running { name: job, id, caller, offset, stop_cause: None });
            }
            Request::Stop { seq, force_at } => {
                let silence = self.explain_silence();
                if let Some(job) = self.running.get_mut(&seq) {
                    job.stop_cause.get_or_insert(StopCause::Stopped { silence });
                    self.stop_child(force_at);
                }
            }
        }
    }

    fn warn_of_silence(&mut self) {
        self.first_reply_due = None;
        let (job, id, hint) = (self.job_name(), self.sole_id(), self.explain_silence());
        warn!(
            job,
            id, hint, "the first job has had no reply for {FIRST_REPLY:?}; it may just be slow"
        );
    }

    fn explain_silence(&self) -> String {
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
        self.shared.pool.close(self.member);
        // A child that catches TERM to finish its job would otherwise wait for the next one.
        self.stdin.close();
        self.stop
            .send_modify(|time| *time = Some(time.map_or(force_at, |time| time.min(force_at))));
    }

    /// Ends a child that has no job.
    async fn retire(&mut self) -> Exit {
        self.shared.pool.close(self.member);
        self.stdin.close();
        let left_by_itself = timeout(TIME_TO_EXIT, self.read_until_exit()).await;
        self.stop_child(Instant::now() + TIME_TO_EXIT);
        match left_by_itself {
            Ok(exit) => exit,
            Err(_) => self.read_until_exit().await,
        }
    }

    async fn read_until_exit(&mut self) -> Exit {
        loop {
            tokio::select! {
                biased;
                exit = &mut self.exit => return exit.unwrap_or_default(),
                Some(line) = self.output.next() => self.handle_line(&line),
            }
        }
    }

    fn handle_line(&mut self, line: &Line) {
        if line.stream == Stream::Stderr {
            return self.log(line);
        }
        if line.cut {
            return self.handle_too_large(line);
        }
        match protocol::read_line(&line.bytes) {
            Parsed::Reply { seq, reply, start } if self.running.contains_key(&seq) => {
                if start > 0 {
                    self.log(&Line { bytes: line.bytes[..start].to_vec(), ..*line });
                }
                self.answer(seq, reply)
            }
            Parsed::Reply { seq, .. } => {
                self.warn_of_malformed(line, format!("no running job has the `seq` {seq}"))
            }
            Parsed::Malformed(cause) => self.warn_of_malformed(line, cause),
            Parsed::Output => self.log(line),
        }
    }

    fn answer(&mut self, seq: u64, reply: Reply) {
        // A stopped job keeps its keys until the group is gone, and TERM may be what failed another.
        let is_stopped = self.running.get(&seq).is_some_and(|job| job.stop_cause.is_some());
        if is_stopped || !matches!(reply, Reply::Done(_)) && self.is_stopping() {
            return;
        }
        let Some(job) = self.running.remove(&seq) else { return };
        self.answered += 1;
        self.output.pace.reset_if_log_has_room();
        self.first_reply_due = None;
        if self.running.is_empty() {
            self.tail.clear();
            self.malformed = None;
        }
        // The room comes first, so that the call which follows this one finds it.
        self.shared.pool.give_room_back(self.member);
        let _ = job.caller.send(HandlerResult::Replied(reply));
    }

    /// Handles a line on stdout that is past `bounds.reply`.
    fn handle_too_large(&mut self, line: &Line) {
        if let Some(seq) = protocol::seq_of_reply(&line.bytes) {
            self.answer(seq, protocol::too_large(self.shared.reply_bound));
        } else if line.bytes.starts_with(b"{") && !self.running.is_empty() {
            // It may be the reply of any job, and those that it is not may still be running.
            for job in self.running.values_mut() {
                job.stop_cause.get_or_insert(StopCause::TooLarge);
            }
            self.stop_child(Instant::now() + TIME_TO_EXIT);
        } else {
            self.log(line);
        }
    }

    /// The job that output belongs to, where the child has just one.
    fn sole_job(&self) -> Option<&Running> {
        self.running.values().next().filter(|_| self.running.len() == 1)
    }

    fn sole_id(&self) -> Option<&str> {
        self.sole_job().map(|job| &*job.id)
    }

    fn job_name(&self) -> Option<&str> {
        self.shared.job.as_deref().or_else(|| self.sole_job().map(|job| &*job.name))
    }

    fn log(&mut self, line: &Line) {
        self.output.pace.count_line();
        let text = printable(&line.bytes);
        if !text.is_empty() {
            info!(
                job = self.job_name(),
                handler = self.shared.name,
                id = self.sole_id(),
                stream = line.stream.name(),
                "{text}"
            );
            self.tail.push(&text);
        }
    }

    fn warn_of_malformed(&mut self, line: &Line, cause: String) {
        self.log(line);
        let error = printable(cause.as_bytes());
        warn!(
            job = self.job_name(),
            handler = self.shared.name,
            id = self.sole_id(),
            error,
            "a line looks like a reply, but is malformed"
        );
        self.malformed = Some(error);
    }

    /// Tells the jobs that are left what became of them.
    fn end_jobs(self, exit: Exit) -> Gone {
        let retired = self.is_stopping();
        let bytes_read = self.stdin.into_bytes_read();
        let jobs_read = self.running.values().filter(|job| job.offset < bytes_read).count();
        let bound = self.shared.reply_bound;
        for job in self.running.into_values() {
            let was_read = job.offset < bytes_read;
            let ending = match job.stop_cause {
                Some(StopCause::Stopped { silence }) => {
                    let silence = if was_read {
                        &silence
                    } else {
                        "the child never read the job from its stdin"
                    };
                    HandlerResult::Stopped { hint: Some(self.tail.after(silence)) }
                }
                Some(StopCause::TooLarge) if was_read && jobs_read == 1 => {
                    HandlerResult::Replied(protocol::too_large(bound))
                }
                Some(StopCause::TooLarge) if was_read => HandlerResult::failed(format!(
                    "the reply to one of the child's jobs is larger than bounds.reply ({bound})"
                )),
                None if was_read && !retired => {
                    let malformed = self
                        .malformed
                        .as_ref()
                        .map(|cause| format!("after a malformed reply ({cause})"));
                    let when = malformed.as_deref().unwrap_or("before it replied");
                    HandlerResult::failed(self.tail.after(format_args!("the child {exit} {when}")))
                }
                _ => HandlerResult::Unavailable,
            };
            let _ = job.caller.send(ending);
        }
        if retired {
            return Gone::Retired;
        }
        let error = self.tail.after(format_args!("it {exit}"));
        Gone::Died { error, answered: self.answered > 0, read_a_job: bytes_read > 0 }
    }
}

async fn reached(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
