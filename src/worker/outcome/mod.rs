//! How a job ends. One `Outcome` stands for that from the handler's reply to the metric, and
//! `outcome_of_run` is the table that says which outcome each kind of reply has. There is no I/O here.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use tokio_util::sync::CancellationToken;

use crate::config::{JobConfig, Period};
use crate::handler::HandlerResult;
use crate::job::{BacklogId, DeathReason, Done, FailureCause, Reply, RetryAfter, StopReason};
use crate::store::{Outputs, StateChange};

#[derive(Debug)]
pub(crate) enum Outcome {
    /// The job has succeeded. Its state is committed, and then its outputs are sent.
    Done(Success),
    /// An earlier delivery has committed the job, with these outputs.
    Duplicate(Outputs),
    /// Either this message or an equal one has committed, with these outputs. Nothing tells which, so any unsent
    /// outputs are sent, and the job becomes a dead letter for the operator to decide on.
    MaybeDone(Outputs),
    /// The operator has cancelled the job.
    Cancelled,
    /// A later job with the same `debounce` key runs in this job's place.
    Superseded,
    /// An attempt has failed, and a copy waits in a delay queue for the next one.
    Retried { cause: FailureCause, after: Option<RetryAfter> },
    /// The job becomes a dead letter, which says how many `attempts` it has spent.
    Dead { cause: FailureCause, attempts: u32 },
    /// A copy waits in the broker, and no attempt is spent.
    Deferred(Deferral),
    /// The delivery goes back to the broker as it is.
    Requeued,
    /// The run counts for nothing. The job stays in this replica, and runs again at no attempt.
    RerunInReplica(RerunCause),
}

#[derive(Debug, Default)]
pub(crate) struct Success {
    pub state: BTreeMap<String, StateChange>,
    pub outputs: Outputs,
    /// Only the job's database knew that it was done. The job commits in Redis, so that Redis knows
    /// that too, and is then settled as a duplicate.
    pub was_done_before: bool,
    /// The job's transaction has committed, but its handler has not then answered `done`.
    pub lacks_done_reply: bool,
    /// The job's transaction has stored no messages, so its database need not be told that they are sent.
    pub is_confirmed: bool,
    /// The job's batch has committed it as done, and then replied that it failed. Its work may have been left out, so it
    /// becomes a dead letter with this error.
    pub contradiction: Option<Box<str>>,
}

/// Why a job waits in the broker.
#[derive(Clone, Debug)]
pub(crate) enum Deferral {
    /// The job goes on waiting, at the back of its own queue or in an overflow queue. `waiting_since` is when it first
    /// came to a replica, and `backlog` is set if it is set aside.
    Waiting { waiting_since: Option<SystemTime>, backlog: Option<BacklogId> },
    /// The job cannot start for this long, for example because its `run_at` has not come.
    NotDue(Duration),
    /// The job waits to see whether a later job with its `debounce` key comes.
    Debounced {
        /// The number that the sequencer has given the job, which tells the later jobs of a burst from the earlier.
        number: u64,
        wait: Duration,
        /// The ack waits for this signal, which fires once the previous message with the same `debounce` key is
        /// settled. So the messages of a key are acked in order.
        ack_after: Option<CancellationToken>,
    },
    /// The handler has answered `defer`.
    AskedByHandler(Option<RetryAfter>),
    /// A delay queue has let the job go this much too soon.
    CameEarly(Duration),
}

#[derive(Clone, Debug)]
pub(crate) enum RerunCause {
    LeaseLost,
    HandlerUnavailable,
    /// The call was stopped because another job of its batch was cancelled.
    OtherJobCancelled,
    /// The batch has failed as a whole with this error, so its halves run by themselves.
    BatchFailed(String),
}

/// Why a handler was told to stop.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Interruption {
    Timeout(Period),
    LeaseLost,
    Drain,
    Cancel,
}

impl From<Interruption> for StopReason {
    fn from(interruption: Interruption) -> Self {
        match interruption {
            Interruption::Timeout(_) => Self::Timeout,
            Interruption::LeaseLost => Self::Lease,
            Interruption::Drain => Self::Drain,
            Interruption::Cancel => Self::Cancel,
        }
    }
}

/// How many attempts a job has spent, and how many it may spend.
#[derive(Clone, Copy)]
pub(crate) struct Attempts {
    pub spent: u32,
    /// How often a replica has had no job for the message. These tries are counted apart from attempts.
    pub unrouted: u32,
    pub allowed: u32,
}

impl Attempts {
    /// How many failures like `cause` came before it.
    pub fn earlier_failures(self, cause: &FailureCause) -> u32 {
        if cause.reason == DeathReason::Unrouted { self.unrouted } else { self.spent }
    }

    /// The outcome of a failed attempt. Nothing else decides whether an attempt was the job's last.
    fn retry_or_dead(self, cause: FailureCause, after: Option<RetryAfter>) -> Outcome {
        let attempts = self.earlier_failures(&cause) + 1;
        if attempts < self.allowed {
            Outcome::Retried { cause, after }
        } else {
            Outcome::Dead { cause, attempts }
        }
    }

    /// The outcome of an ordinary failed attempt, which is retried after the usual back-off unless it was the last.
    pub fn fail(self, error: impl ToString) -> Outcome {
        self.fail_with_delay(error, None)
    }

    /// The reason `Exhausted` is that of the dead letter, if this attempt was the last.
    fn fail_with_delay(self, error: impl ToString, after: Option<RetryAfter>) -> Outcome {
        self.retry_or_dead(FailureCause::new(DeathReason::Exhausted, error), after)
    }

    /// The outcome of a failed attempt after which no other could do better.
    pub fn reject(self, reason: DeathReason, error: impl ToString) -> Outcome {
        Outcome::Dead { cause: FailureCause::new(reason, error), attempts: self.spent + 1 }
    }

    pub fn dead_without_run(self, cause: FailureCause) -> Outcome {
        Outcome::Dead { cause, attempts: self.spent }
    }

    /// The outcome of a message that cannot be decoded.
    pub fn undecodable(self, cause: FailureCause) -> Outcome {
        match cause.reason {
            // A replica with a newer config may have a job for the message.
            DeathReason::Unrouted => self.retry_or_dead(cause, None),
            _ => self.dead_without_run(cause),
        }
    }
}

impl Outcome {
    /// The outputs of a job that is known to have committed.
    pub fn outputs(&self) -> Option<&Outputs> {
        match self {
            Self::Done(Success { outputs, .. }) | Self::Duplicate(outputs) => Some(outputs),
            _ => None,
        }
    }

    pub fn failure(&self) -> Option<&FailureCause> {
        match self {
            Self::Retried { cause, .. } | Self::Dead { cause, .. } => Some(cause),
            _ => None,
        }
    }
}

impl Success {
    /// Gives each key of the reply's state its expiry: the reply's own, or else the one in `settings`.
    pub fn new(done: Done, settings: &JobConfig) -> Self {
        // `each` has what the reply says of the single jobs of a batch, which is no part of a `Success`.
        let Done { state, state_expiry, result, enqueue, publish, then, each: _ } = done;
        let state = state.into_iter().map(|(key, value)| {
            let by_config = || settings.state_expiry.as_ref()?.for_key(&key);
            let expiry = state_expiry.get(&key).copied().unwrap_or_else(by_config);
            (key, StateChange { value, expiry })
        });
        let outputs = Outputs { result, enqueue, publish, then, ..Outputs::default() };
        Self { state: state.collect(), outputs, ..Self::default() }
    }
}

/// The outcome of one job's run. A `done` reply in `result` must have passed `reply_checks`.
pub(super) fn outcome_of_run(
    result: HandlerResult,
    interruption: Option<Interruption>,
    attempts: Attempts,
    settings: &JobConfig,
) -> Outcome {
    use HandlerResult::{Abandoned, Disconnected, Replied, Stopped, TimedOut, Unavailable};
    match (result, interruption) {
        (_, Some(Interruption::Cancel)) => Outcome::Cancelled,
        // Work that finished as it was being stopped is kept, if the lease still allows the commit.
        (Replied(Reply::Done(done)), _) => Outcome::Done(Success::new(done, settings)),
        (TimedOut { error }, _) => attempts.reject(DeathReason::TimedOut, error),
        (_, Some(Interruption::LeaseLost)) => Outcome::RerunInReplica(RerunCause::LeaseLost),
        (_, Some(Interruption::Drain)) => Outcome::Requeued,
        (Stopped { hint: Some(hint) }, Some(Interruption::Timeout(limit))) => {
            attempts.fail(format!("timed out after {limit}; {hint}"))
        }
        (_, Some(Interruption::Timeout(limit))) => {
            attempts.fail(format!("timed out after {limit}"))
        }
        (Replied(Reply::Retry { error, after }), None) => attempts.fail_with_delay(error, after),
        // The connection to the handler ended before its reply did.
        (Disconnected { error }, None) => attempts.fail(error),
        (Replied(Reply::Reject { error, answer }), None) => {
            let cause = FailureCause { answer, ..FailureCause::new(DeathReason::Rejected, error) };
            Outcome::Dead { cause, attempts: attempts.spent + 1 }
        }
        (Replied(Reply::TooLarge { error }), None) => attempts.reject(DeathReason::TooLarge, error),
        (Replied(Reply::Defer { after }), None) => {
            Outcome::Deferred(Deferral::AskedByHandler(after))
        }
        // The handler is down, so the job is not at fault. `Stopped` and `Abandoned` only complete the match: a call
        // that is told to stop has an interruption, which an arm above handles. `Abandoned` is an HTTP request that
        // was dropped on such a stop, so the endpoint may still be running the job.
        (Replied(Reply::Unavailable { .. }) | Unavailable | Stopped { .. } | Abandoned, None) => {
            Outcome::RerunInReplica(RerunCause::HandlerUnavailable)
        }
    }
}
