//! How a Rust handler fails.

use std::error::Error;
use std::fmt::{self, Display};
use std::time::Duration;

use crate::error_text::with_causes;
use crate::job::{MAX_DELAY, Reply, RetryAfter};

/// Any ending but success. Nothing is committed. `?` turns any error into one that is retried.
#[derive(Debug)]
pub struct Failure {
    error: String,
    next: Next,
}

#[derive(Debug)]
enum Next {
    Retry { after: Option<Duration> },
    Reject,
    Defer { after: Duration },
    Unavailable,
}

impl Failure {
    /// The job runs again after its `retry.delay`, if it has an attempt left.
    pub fn retry(error: impl Display) -> Self {
        Self { error: error.to_string(), next: Next::Retry { after: None } }
    }

    /// As [`retry`](Self::retry), but `after`, cut to 30 days, replaces that delay.
    pub fn retry_after(after: Duration, error: impl Display) -> Self {
        Self { error: error.to_string(), next: Next::Retry { after: Some(after.min(MAX_DELAY)) } }
    }

    /// No retry can help: the job goes to the dead letters at once.
    pub fn reject(error: impl Display) -> Self {
        Self { error: error.to_string(), next: Next::Reject }
    }

    /// The job runs again after this long, which is cut to 30 days, and spends no attempt.
    pub fn defer(after: Duration) -> Self {
        Self { error: "deferred".to_owned(), next: Next::Defer { after: after.min(MAX_DELAY) } }
    }

    /// What the job depends on is down. It spends no attempt, and the jobs of its name back off.
    pub fn unavailable(error: impl Display) -> Self {
        Self { error: error.to_string(), next: Next::Unavailable }
    }

    pub(super) fn into_reply(self) -> Reply {
        match self.next {
            Next::Retry { after } => {
                Reply::Retry { error: self.error, after: after.map(RetryAfter::Exactly) }
            }
            Next::Defer { after } => Reply::Defer { after: Some(RetryAfter::Exactly(after)) },
            Next::Unavailable => Reply::Unavailable { error: self.error },
            Next::Reject => Reply::Reject { error: self.error },
        }
    }
}

// This is why `Failure` is not an `Error` itself: it would have two conversions from its own type.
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
