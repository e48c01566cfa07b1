//! What is to become of a delivery, and how the end of a run decides that.

use std::time::{Duration, SystemTime};

use tokio_util::sync::CancellationToken;

use crate::config::Period;
use crate::handler::Ending;
use crate::job::{Death, Done, Reason, Reply, RetryAfter};
use crate::store::Outputs;

pub(super) enum Fate {
    Done(Outputs),
    Duplicate(Outputs),
    /// Either it or an equal message has committed, with these outputs.
    MaybeDone(Outputs),
    Cancelled,
    /// An attempt is spent: the job is retried, or dead if that was its last.
    Failed {
        death: Death,
        after: Option<RetryAfter>,
    },
    /// An attempt is spent, and no other could do better.
    Rejected(Death),
    /// It goes to the dead letters without running.
    Dead(Death),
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
        Self::Failed { death: Death::new(Reason::Exhausted, error), after }
    }

    /// For a message that cannot run.
    pub fn undecoded(death: Death) -> Self {
        match death.reason {
            // A newer replica may know it.
            Reason::Unrouted => Self::Failed { death, after: None },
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
pub(super) fn conclude(ending: Ending, interruption: Option<Interruption>) -> Conclusion {
    let rejected = |reason, error| Fate::Rejected(Death::new(reason, error));
    Conclusion::Settle(match (ending, interruption) {
        (_, Some(Interruption::Cancel)) => Fate::Cancelled,
        // Work that finished as it was being stopped is kept, if the lease still allows.
        (Ending::Replied(Reply::Done(done)), _) => return Conclusion::Commit(done),
        (_, Some(Interruption::LeaseLost)) => return Conclusion::LeaseLost,
        (_, Some(Interruption::Drain)) => Fate::Requeued,
        (Ending::Stopped { hint: Some(hint) }, Some(Interruption::Timeout(limit))) => {
            Fate::failed(format!("timed out after {limit}; {hint}"), None)
        }
        (_, Some(Interruption::Timeout(limit))) => {
            Fate::failed(format!("timed out after {limit}"), None)
        }
        (Ending::Replied(Reply::Retry { error, after }), None) => Fate::failed(error, after),
        (Ending::Disconnected { error }, None) => Fate::failed(error, None),
        (Ending::Replied(Reply::Reject { error }), None) => rejected(Reason::Rejected, error),
        (Ending::Replied(Reply::TooLarge { error }), None) => rejected(Reason::TooLarge, error),
        (Ending::Replied(Reply::Defer { after }), None) => Fate::AskedToWait(after),
        (
            Ending::Replied(Reply::Unavailable { .. })
            | Ending::Unavailable
            | Ending::Stopped { .. }
            | Ending::Abandoned,
            None,
        ) => {
            return Conclusion::HandlerUnavailable;
        }
    })
}
