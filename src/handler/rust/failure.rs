//! How a Rust handler fails. Each kind of [`Reply`] that a handler can give, other than `done`, has
//! a constructor and a `FailureKind` here.

use std::error::Error;
use std::fmt::{self, Display};
use std::time::Duration;

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use crate::job::{MAX_DELAY, Reply, RetryAfter};
use crate::text::with_causes;

/// Any outcome of a Rust handler but success. Nothing is committed. `?` turns any error into a
/// failure that is retried.
#[derive(Debug)]
pub struct Failure {
    error: String,
    kind: FailureKind,
    pub(super) checkpoint: Option<Box<RawValue>>,
}

#[derive(Debug)]
enum FailureKind {
    Retry { after: Option<Duration> },
    Reject,
    Defer { after: Duration },
    Unavailable,
}

impl Failure {
    fn new(error: impl Display, kind: FailureKind) -> Self {
        Self { error: error.to_string(), kind, checkpoint: None }
    }

    /// The job runs again after its `retry.delay`, if it has an attempt left.
    pub fn retry(error: impl Display) -> Self {
        Self::new(error, FailureKind::Retry { after: None })
    }

    /// The job is retried as with [`retry`](Self::retry), but `after`, cut to 30 days, replaces the
    /// delay.
    pub fn retry_after(after: Duration, error: impl Display) -> Self {
        Self::new(error, FailureKind::Retry { after: Some(after.min(MAX_DELAY)) })
    }

    /// No retry can help: the job goes to the dead letters at once.
    pub fn reject(error: impl Display) -> Self {
        Self::new(error, FailureKind::Reject)
    }

    /// The job runs again after this long, which is cut to 30 days, and spends no attempt.
    pub fn defer(after: Duration) -> Self {
        Self::new("deferred", FailureKind::Defer { after: after.min(MAX_DELAY) })
    }

    /// A service that the job depends on is down. The job spends no attempt, and all jobs of its
    /// name back off.
    pub fn unavailable(error: impl Display) -> Self {
        Self::new(error, FailureKind::Unavailable)
    }

    /// Has the job's next run go on from this [checkpoint](crate::Job::save_checkpoint).
    #[must_use]
    pub fn with_checkpoint(self, checkpoint: &impl Serialize) -> Self {
        match to_raw_value(checkpoint) {
            Ok(checkpoint) => Self { checkpoint: Some(checkpoint), ..self },
            Err(cause) => Self::retry(format!("the checkpoint cannot be JSON: {cause}")),
        }
    }

    pub(super) fn into_reply(self) -> Reply {
        match self.kind {
            FailureKind::Retry { after } => {
                Reply::Retry { error: self.error, after: after.map(RetryAfter::Exactly) }
            }
            FailureKind::Defer { after } => {
                Reply::Defer { after: Some(RetryAfter::Exactly(after)) }
            }
            FailureKind::Unavailable => Reply::Unavailable { error: self.error },
            FailureKind::Reject => Reply::reject(self.error),
        }
    }
}

// This conversion is why `Failure` is not an `Error` itself: it would then have two conversions
// from its own type.
impl<E: Into<Box<dyn Error + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::retry(with_causes(&*error.into()))
    }
}

impl Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defer_and_unavailable_become_the_replies_that_spend_no_attempt() {
        let deferred = Failure::defer(Duration::MAX).into_reply();
        assert!(matches!(deferred, Reply::Defer { after: Some(RetryAfter::Exactly(MAX_DELAY)) }));
        let down = Failure::unavailable("no bank").into_reply();
        assert!(matches!(down, Reply::Unavailable { error } if error == "no bank"));
    }
}
