//! What a handler replies.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value};

use super::ids::random_id;
use super::publication::Publication;

/// The longest that a job can be delayed.
pub(crate) const MAX_DELAY: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_EXPIRY: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

#[derive(Clone, Debug)]
pub(crate) enum Reply {
    Done(Done),
    /// A failed attempt, whether the handler said so or crashed.
    Retry {
        error: String,
        after: Option<RetryAfter>,
    },
    Reject {
        error: String,
        /// What a producer that waits is told in place of the error.
        answer: Option<Box<RawValue>>,
    },
    /// The job is to run later, and spends no attempt.
    Defer {
        after: Option<RetryAfter>,
    },
    /// What the handler depends on is down. The job spends no attempt, and the jobs of its name back off.
    Unavailable {
        error: String,
    },
    /// The reply exceeded one of the config's `bounds`. It is not retried, as the next would most likely do so too.
    TooLarge {
        error: String,
    },
}

impl Reply {
    pub fn reject(error: String) -> Self {
        Self::Reject { error, answer: None }
    }
}

/// What a handler says about the wait before the next attempt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RetryAfter {
    /// A reply's `after`. It was written for this job, so it replaces the back-off.
    Exactly(Duration),
    /// HTTP's `Retry-After`. Any proxy may send it, so it can only lengthen the back-off.
    AtLeast(Duration),
}

impl RetryAfter {
    /// The wait, for an attempt that would otherwise wait for `backoff`.
    pub fn given(self, backoff: Duration) -> Duration {
        match self {
            Self::Exactly(wait) => wait,
            Self::AtLeast(wait) => wait.max(backoff),
        }
    }
}

/// A job's success: the state to commit, its result, and the jobs that follow from it.
///
/// ```
/// # fn main() -> serde_json::Result<()> {
/// let done = leasehold::Done::new().set("account:a", &95)?.result(&"paid")?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Done {
    /// JSON null deletes a key.
    pub(crate) state: BTreeMap<String, Box<RawValue>>,
    /// For keys of `state`, in place of the job's `state_expiry`. `None` is for good.
    pub(crate) state_expiry: BTreeMap<String, Option<Duration>>,
    pub(crate) result: Option<Box<RawValue>>,
    pub(crate) enqueue: Vec<FollowUp>,
    pub(crate) publish: Vec<Publication>,
    pub(crate) then: Option<Box<FanIn>>,
    pub(crate) each: Option<Box<EachJob>>,
}

/// What a reply says of each job of its call. A job with no `batch` is a batch of one.
#[derive(Clone, Debug, Default)]
pub(crate) struct EachJob {
    /// By index, the jobs that are not done.
    pub failed: Vec<(usize, Reply)>,
    pub results: Option<Vec<Box<RawValue>>>,
}

/// A reply's `then`: a job to publish once all of the reply's follow-ups have ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FanIn {
    /// New for each reply, as a parent that runs twice need not have the same children.
    pub name: String,
    pub job: FollowUp,
}

impl FanIn {
    pub fn new(job: FollowUp) -> Box<Self> {
        Box::new(Self { name: random_id(), job })
    }
}

/// A job to publish once its parent is committed. It is stored in the parent's record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FollowUp {
    pub job: String,
    pub payload: Box<RawValue>,
    /// By default, one derived from the parent's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub delay_ms: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub headers: Option<Map<String, Value>>,
}

impl FollowUp {
    pub fn new(job: String, payload: Box<RawValue>, delay: Duration) -> Self {
        let delay_ms = u64::try_from(delay.as_millis()).unwrap_or(u64::MAX);
        Self { job, payload, id: None, delay_ms, headers: None }
    }

    pub fn delay(&self) -> Duration {
        Duration::from_millis(self.delay_ms)
    }
}

/// Gives each message that has no id one that begins with `parent`, its job's idempotency key.
pub(crate) fn name_messages(parent: &str, enqueue: &mut [FollowUp], publish: &mut [Publication]) {
    for (index, next) in enqueue.iter_mut().enumerate() {
        next.id.get_or_insert_with(|| format!("{parent}-{index}"));
    }
    for (index, message) in publish.iter_mut().enumerate() {
        message.id.get_or_insert_with(|| format!("{parent}-p{index}"));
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
        let key = key.into();
        self.state_expiry.remove(&key);
        self.state.insert(key, to_raw_value(value)?);
        Ok(self)
    }

    /// As [`set`](Self::set), with an expiry that replaces the job's `state_expiry` for this key.
    /// `None` keeps it for good. A duration is brought to between 1 ms and ten years.
    pub fn set_with_expiry(
        self,
        key: impl Into<String>,
        value: &impl Serialize,
        expiry: Option<Duration>,
    ) -> serde_json::Result<Self> {
        let key = key.into();
        Ok(self.set(key.clone(), value)?.with_expiry(key, expiry))
    }

    pub(crate) fn with_expiry(mut self, key: String, expiry: Option<Duration>) -> Self {
        let bounded = expiry.map(|expiry| expiry.clamp(Duration::from_millis(1), MAX_EXPIRY));
        self.state_expiry.insert(key, bounded);
        self
    }

    /// The entry of the reply's `failed` for the call's job at `index`.
    pub(crate) fn failure_of(&self, index: usize) -> Option<&Reply> {
        let mut failed = self.each.iter().flat_map(|each| &each.failed);
        failed.find(|(listed, _)| *listed == index).map(|(_, reply)| reply)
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

    /// For a batch: sets one result for each of its jobs, in order.
    pub fn results(
        mut self,
        results: impl IntoIterator<Item = impl Serialize>,
    ) -> serde_json::Result<Self> {
        let results = results.into_iter().map(|result| to_raw_value(&result));
        self.each.get_or_insert_default().results = Some(results.collect::<Result<_, _>>()?);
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

    /// Sets the job that runs once all follow-ups have ended, in any way. It learns how from
    /// [`Job::children`](crate::Job::children).
    pub fn then(
        mut self,
        job: impl Into<String>,
        payload: &impl Serialize,
    ) -> serde_json::Result<Self> {
        let job = FollowUp::new(job.into(), to_raw_value(payload)?, Duration::ZERO);
        self.then = Some(FanIn::new(job));
        Ok(self)
    }

    /// Adds a message for an exchange in the job's `publish_to`, to be sent once the job is committed.
    pub fn publish(
        self,
        exchange: impl Into<String>,
        routing_key: impl Into<String>,
        payload: &impl Serialize,
    ) -> serde_json::Result<Self> {
        self.publish_with_headers(exchange, routing_key, payload, Map::new())
    }

    /// As [`publish`](Self::publish), with headers whose values are text, numbers or booleans.
    pub fn publish_with_headers(
        mut self,
        exchange: impl Into<String>,
        routing_key: impl Into<String>,
        payload: &impl Serialize,
        headers: Map<String, Value>,
    ) -> serde_json::Result<Self> {
        self.publish.push(Publication {
            exchange: exchange.into(),
            routing_key: Some(routing_key.into()),
            payload: Some(to_raw_value(payload)?),
            headers: (!headers.is_empty()).then_some(headers),
            id: None,
        });
        Ok(self)
    }
}
