//! How a Rust handler fails.

use std::error::Error;
use std::fmt::{self, Display};
use std::time::Duration;

use crate::handler::with_causes;
use crate::job::{MAX_DELAY, Reply};

/// A failed attempt. Nothing is committed. `?` turns any error into one that is retried.
#[derive(Debug)]
pub struct Failure {
    error: String,
    next: Next,
}

#[derive(Debug)]
enum Next {
    Retry { after: Option<Duration> },
    Reject,
}

impl Failure {
    /// The job runs again after its `retry.delay`, if it has an attempt left.
    pub fn retry(error: impl Display) -> Self {
        Self { error: error.to_string(), next: Next::Retry { after: None } }
    }

    /// As [`retry`](Self::retry), but no sooner than `after`, which is cut to 30 days.
    pub fn retry_after(after: Duration, error: impl Display) -> Self {
        Self { error: error.to_string(), next: Next::Retry { after: Some(after.min(MAX_DELAY)) } }
    }

    /// No retry can help: the job goes to the dead letters at once.
    pub fn reject(error: impl Display) -> Self {
        Self { error: error.to_string(), next: Next::Reject }
    }

    pub(super) fn into_reply(self) -> Reply {
        match self.next {
            Next::Retry { after } => Reply::Retry { error: self.error, after },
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
