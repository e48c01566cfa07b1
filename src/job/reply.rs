//! What a handler answers.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

/// The longest that a job can be delayed.
pub(crate) const MAX_DELAY: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Debug)]
pub(crate) enum Reply {
    Done(Done),
    /// A failed attempt, whether the handler said so or crashed.
    Retry {
        error: String,
        after: Option<Duration>,
    },
    Reject {
        error: String,
    },
    /// The answer was past a bound, as that of another attempt most likely would be.
    TooLarge {
        error: String,
    },
}

/// A job's success: the state to commit, its result, and the jobs that follow from it.
///
/// ```
/// # fn main() -> serde_json::Result<()> {
/// let done = leasehold::Done::new().set("account:a", &95)?.result(&"paid")?;
/// # Ok(()) }
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Done {
    /// JSON null deletes a key.
    pub(crate) state: BTreeMap<String, Box<RawValue>>,
    pub(crate) result: Option<Box<RawValue>>,
    pub(crate) enqueue: Vec<FollowUp>,
}

/// A job to publish once its parent is committed. It is stored in the parent's record.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FollowUp {
    pub job: String,
    pub payload: Box<RawValue>,
    /// By default, one derived from the parent's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub delay_ms: u64,
}

impl FollowUp {
    pub fn new(job: String, payload: Box<RawValue>, delay: Duration) -> Self {
        let delay_ms = u64::try_from(delay.as_millis()).unwrap_or(u64::MAX);
        Self { job, payload, id: None, delay_ms }
    }

    pub fn delay(&self) -> Duration {
        Duration::from_millis(self.delay_ms)
    }
}

impl Done {
    /// Success, with nothing changed.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets one of the job's write keys.
    pub fn set(
        mut self,
        key: impl Into<String>,
        value: &impl Serialize,
    ) -> serde_json::Result<Self> {
        self.state.insert(key.into(), to_raw_value(value)?);
        Ok(self)
    }

    /// Deletes one of the job's write keys.
    pub fn delete(mut self, key: impl Into<String>) -> Self {
        self.state.insert(key.into(), RawValue::NULL.to_owned());
        self
    }

    /// Sets the result, which is kept for `remember` and sent to a caller that waits.
    pub fn result(mut self, result: &impl Serialize) -> serde_json::Result<Self> {
        self.result = Some(to_raw_value(result)?);
        Ok(self)
    }

    /// Adds a follow-up job, to start once this one is committed.
    pub fn enqueue(
        self,
        job: impl Into<String>,
        payload: &impl Serialize,
    ) -> serde_json::Result<Self> {
        self.enqueue_after(Duration::ZERO, job, payload)
    }

    /// Adds a follow-up job, to start `delay` after this one is committed.
    pub fn enqueue_after(
        mut self,
        delay: Duration,
        job: impl Into<String>,
        payload: &impl Serialize,
    ) -> serde_json::Result<Self> {
        self.enqueue.push(FollowUp::new(job.into(), to_raw_value(payload)?, delay));
        Ok(self)
    }
}
