//! How a call of a handler ends.

use crate::job::Reply;

/// In every case but `Abandoned` and `Disconnected`, the job's code is no longer running.
#[derive(Debug)]
pub(crate) enum HandlerResult {
    /// The handler answered, or failed in a way that spends an attempt.
    Replied(Reply),
    /// Through no fault of this job, it did not run to its end: the endpoint is down, or its child
    /// was stopped for another job. It runs again, with no attempt spent, once the handler is `ready`.
    Unavailable,
    /// It was told to stop and has stopped. `hint` is what may explain a timeout, such as its last output.
    Stopped { hint: Option<String> },
    /// It was told to stop, but may still be running elsewhere.
    Abandoned,
    /// The connection ended before the answer did. That spends an attempt, and as the job may still
    /// be running elsewhere, its lease must be left to lapse.
    Disconnected { error: String },
}

impl HandlerResult {
    pub(super) fn failed(error: impl Into<String>) -> Self {
        Self::Replied(Reply::Retry { error: error.into(), after: None })
    }
}
