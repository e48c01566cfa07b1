//! The result of one call of a handler.

use crate::job::Reply;

/// How a call ended. In every case but `Abandoned` and `Disconnected`, the job's code is no longer
/// running.
#[derive(Clone, Debug)]
pub(crate) enum HandlerResult {
    /// The handler answered, or failed in a way that spends an attempt.
    Replied(Reply),
    /// The call did not run to its end, through no fault of the job: the endpoint is down, or the
    /// child was stopped for another job. The job runs again, at no attempt, once the handler is
    /// `ready`.
    Unavailable,
    /// The call was told to stop and has stopped. `hint` may explain a timeout, for example with
    /// the child's last output.
    Stopped { hint: Option<String> },
    /// The call was stopped at a timeout that its handler had set, and called final.
    TimedOut { error: String },
    /// The call was told to stop, but the job's code may still be running elsewhere.
    Abandoned,
    /// The connection ended before the answer did. That spends an attempt, and as the job may still
    /// be running elsewhere, its lease must be left to lapse.
    Disconnected { error: String },
}

impl HandlerResult {
    /// Makes the result of a failed attempt, which is retried after the job's usual back-off.
    pub fn failed(error: impl Into<String>) -> Self {
        Self::Replied(Reply::Retry { error: error.into(), after: None })
    }
}
