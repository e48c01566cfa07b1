//! A call that was sent to a child and has no result yet, and the result that it gets if the child ends first.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::config::{Period, Size};
use crate::handler::child::{OutputTail, ProcessExit};
use crate::handler::process::request::CallSubject;
use crate::handler::protocol;
use crate::handler::result::HandlerResult;
use crate::job::{CallStatus, Reply, StopReason};

pub(super) struct PendingCall {
    pub subject: CallSubject,
    pub caller: oneshot::Sender<HandlerResult>,
    /// Where the call's line starts in the child's stdin.
    pub offset: u64,
    pub own_timeout: Option<OwnTimeout>,
    pub stop_cause: Option<StopCause>,
    pub stop_notice: Option<SentStopNotice>,
}

/// A stop notice to which the child has not replied yet.
#[derive(Clone, Copy)]
pub(super) struct SentStopNotice {
    pub reason: StopReason,
    pub answer_by: Instant,
    /// The child has said that it is `stopping` the job.
    pub is_acknowledged: bool,
    /// The job has not ended by `answer_by`, and has been left to run.
    pub has_missed_deadline: bool,
}

impl SentStopNotice {
    pub fn new(reason: StopReason, answer_by: Instant) -> Self {
        Self { reason, answer_by, is_acknowledged: false, has_missed_deadline: false }
    }
}

/// A timeout that the child has set in place of the job's, or that of an ending.
#[derive(Clone, Copy)]
pub(super) struct OwnTimeout {
    pub length: Duration,
    pub ends: Instant,
    /// A job that passes this timeout is not retried.
    pub is_final: bool,
}

impl OwnTimeout {
    /// The result of a call that has passed this timeout. `explain` adds what is known of the job to the error.
    fn result(self, explain: impl FnOnce(String) -> String) -> HandlerResult {
        let error = explain(format!("timed out after {}", Period(self.length)));
        if self.is_final { HandlerResult::TimedOut { error } } else { HandlerResult::failed(error) }
    }
}

/// Why a call is being stopped.
pub(super) enum StopCause {
    /// The call was asked to stop. The hint says what may have kept the child from replying.
    Requested {
        no_reply_hint: String,
    },
    TimedOut(OwnTimeout),
    /// The child wrote a line past `bounds.reply`, which may be this call's reply.
    TooLarge,
    /// The child wrote a line past `bounds.reply` with a checkpoint of this call.
    CheckpointTooLarge,
}

/// What is known of a child that has ended.
pub(super) struct EndOfChild<'a> {
    pub exit: ProcessExit,
    pub was_stopped: bool,
    /// How much of its stdin the child had read, and how many of the pending calls that includes.
    pub bytes_read: u64,
    pub calls_read: usize,
    pub reply_bound: Size,
    pub tail: &'a OutputTail,
    /// What was wrong with the last line that seemed meant as a reply.
    pub malformed: Option<&'a str>,
}

impl PendingCall {
    pub fn new(subject: CallSubject, caller: oneshot::Sender<HandlerResult>, offset: u64) -> Self {
        Self { subject, caller, offset, own_timeout: None, stop_cause: None, stop_notice: None }
    }

    pub fn status(&self) -> &CallStatus {
        &self.subject.document().status
    }

    /// Whether the job is left to run until the child's other jobs have ended.
    pub fn is_stuck(&self) -> bool {
        self.stop_notice.is_some_and(|sent| sent.has_missed_deadline && !sent.reason.must_end_now())
    }

    /// When the child must have answered the call's stop notice, or else when the call's own timeout ends.
    pub fn deadline(&self) -> Option<Instant> {
        match self.stop_notice {
            Some(sent) => Some(sent.answer_by).filter(|_| !self.is_stuck()),
            None => self.own_timeout.filter(|_| self.stop_cause.is_none()).map(|it| it.ends),
        }
    }

    /// Passes on the child's reply. After a stop notice, a failure says no more than that the job has stopped.
    pub fn answer(self, reply: Reply) {
        let hint = match &reply {
            Reply::Retry { error, .. } => Some(error.clone()),
            _ => None,
        };
        let result = match (reply, self.stop_cause) {
            (reply @ Reply::Done(_), _) | (reply, None) => HandlerResult::Replied(reply),
            (_, Some(StopCause::TimedOut(timeout))) => timeout
                .result(|error| hint.iter().fold(error, |error, hint| format!("{error}; {hint}"))),
            (_, Some(StopCause::CheckpointTooLarge)) => checkpoint_too_large(),
            (_, Some(_)) => HandlerResult::Stopped { hint },
        };
        let _ = self.caller.send(result);
    }

    pub fn end(self, child: &EndOfChild) {
        let (was_read, bound) = (self.offset < child.bytes_read, child.reply_bound);
        let result = match self.stop_cause {
            Some(StopCause::Requested { mut no_reply_hint }) => {
                if !was_read {
                    no_reply_hint = "the child never read the job from its stdin".to_owned();
                } else if self.stop_notice.is_some() {
                    no_reply_hint = "the job did not stop when it was told to".to_owned();
                }
                HandlerResult::Stopped { hint: Some(child.tail.appended_to(no_reply_hint)) }
            }
            Some(StopCause::TimedOut(timeout)) => {
                timeout.result(|error| child.tail.appended_to(error))
            }
            Some(StopCause::CheckpointTooLarge) => checkpoint_too_large(),
            Some(StopCause::TooLarge) if was_read && child.calls_read == 1 => {
                HandlerResult::Replied(protocol::too_large(bound))
            }
            Some(StopCause::TooLarge) if was_read => HandlerResult::failed(format!(
                "the reply to one of the child's jobs is larger than bounds.reply ({bound})"
            )),
            // An ending that has no timeout yet was still waiting behind another.
            None if self.subject.is_ending() && self.own_timeout.is_none() => {
                HandlerResult::Unavailable
            }
            None if was_read && !child.was_stopped => {
                let when = match child.malformed {
                    Some(cause) => format!("after a malformed reply ({cause})"),
                    None => "before it replied".to_owned(),
                };
                HandlerResult::failed(
                    child.tail.appended_to(format!("the child {} {when}", child.exit)),
                )
            }
            // The child never read the job, or was stopped for another. The job runs again at no attempt.
            _ => HandlerResult::Unavailable,
        };
        let _ = self.caller.send(result);
    }
}

fn checkpoint_too_large() -> HandlerResult {
    let error =
        "the checkpoint is larger than bounds.reply; save only where the job stands".to_owned();
    HandlerResult::Replied(Reply::TooLarge { error })
}
