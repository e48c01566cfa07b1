//! What is to become of a delivery, and how the end of a run decides that.

use std::time::{Duration, SystemTime};

use tokio_util::sync::CancellationToken;

use crate::config::Period;
use crate::handler::HandlerResult;
use crate::job::{DeathCause, DeathReason, Done, Reply, RetryAfter};
use crate::store::Outputs;

pub(super) enum Fate {
    Done(Outputs),
    Duplicate(Outputs),
    /// Either it or an equal message has committed, with these outputs.
    MaybeDone(Outputs),
    Cancelled,
    /// An attempt is spent: the job is retried, or dead if that was its last.
    Failed {
        death: DeathCause,
        after: Option<RetryAfter>,
    },
    /// An attempt is spent, and no other could do better.
    Rejected(DeathCause),
    /// It goes to the dead letters without running.
    Dead(DeathCause),
    /// It goes on waiting as a copy, in a delay queue or at the back of its own.
    Deferred {
        delay: Duration,
        waiting_since: Option<SystemTime>,
    },
    /// It waits in a delay queue, as its `run_at` has not come.
    NotDue(Duration),
    /// It waits in a delay queue, to see whether a later job with its `debounce` key comes.
    Debounced {
        number: u64,
        wait: Duration,
        /// It is not acked until this is cancelled, when the message before it on its key is settled.
        ack_after: Option<CancellationToken>,
    },
    /// One has come, and runs in its place.
    Superseded,
    /// It waits in a delay queue, as its handler has answered `defer`.
    AskedToWait(Option<RetryAfter>),
    /// A delay queue has let it go too soon, and it goes back for the rest of its delay.
    Early(Duration),
    /// It goes back to the broker as it is.
    Requeued,
}

impl Fate {
    pub fn failed(error: impl ToString, after: Option<RetryAfter>) -> Self {
        Self::Failed { death: DeathCause::new(DeathReason::Exhausted, error), after }
    }

    /// For a message that cannot run.
    pub fn undecoded(death: DeathCause) -> Self {
        match death.reason {
            // A newer replica may know it.
            DeathReason::Unrouted => Self::Failed { death, after: None },
            _ => Self::Dead(death),
        }
    }
}

/// Why a job was told to stop.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Interruption {
    Timeout(Period),
    LeaseLost,
    Drain,
    Cancel,
}

/// What a run amounts to.
pub(super) enum Conclusion {
    Commit(Done),
    Settle(Fate),
    /// It counts for nothing, and the job runs again with no attempt spent.
    LeaseLost,
    HandlerUnavailable,
}

/// A reply in `ending` must have been vetted.
pub(super) fn conclude(ending: HandlerResult, interruption: Option<Interruption>) -> Conclusion {
    let rejected = |reason, error| Fate::Rejected(DeathCause::new(reason, error));
    Conclusion::Settle(match (ending, interruption) {
        (_, Some(Interruption::Cancel)) => Fate::Cancelled,
        // Work that finished as it was being stopped is kept, if the lease still allows.
        (HandlerResult::Replied(Reply::Done(done)), _) => return Conclusion::Commit(done),
        (_, Some(Interruption::LeaseLost)) => return Conclusion::LeaseLost,
        (_, Some(Interruption::Drain)) => Fate::Requeued,
        (HandlerResult::Stopped { hint: Some(hint) }, Some(Interruption::Timeout(limit))) => {
            Fate::failed(format!("timed out after {limit}; {hint}"), None)
        }
        (_, Some(Interruption::Timeout(limit))) => {
            Fate::failed(format!("timed out after {limit}"), None)
        }
        (HandlerResult::Replied(Reply::Retry { error, after }), None) => Fate::failed(error, after),
        (HandlerResult::Disconnected { error }, None) => Fate::failed(error, None),
        (HandlerResult::Replied(Reply::Reject { error }), None) => {
            rejected(DeathReason::Rejected, error)
        }
        (HandlerResult::Replied(Reply::TooLarge { error }), None) => {
            rejected(DeathReason::TooLarge, error)
        }
        (HandlerResult::Replied(Reply::Defer { after }), None) => Fate::AskedToWait(after),
        (
            HandlerResult::Replied(Reply::Unavailable { .. })
            | HandlerResult::Unavailable
            | HandlerResult::Stopped { .. }
            | HandlerResult::Abandoned,
            None,
        ) => {
            return Conclusion::HandlerUnavailable;
        }
    })
}
