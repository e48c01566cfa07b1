//! The job document: all that a handler is told about one run.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;
use serde_json::value::RawValue;

use super::Message;
use super::digest::digest;
use super::identity::Identity;

/// A job's keys. Each list is sorted, and no key stands twice in the two.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Keys {
    write: Vec<String>,
    read: Vec<String>,
}

impl Keys {
    /// Equal keys count once, as a write if any is.
    pub fn new(mut write: Vec<String>, mut read: Vec<String>) -> Self {
        for keys in [&mut write, &mut read] {
            keys.sort_unstable();
            keys.dedup();
        }
        read.retain(|key| write.binary_search(key).is_err());
        Self { write, read }
    }

    pub fn write(&self) -> &[String] {
        &self.write
    }

    pub fn read(&self) -> &[String] {
        &self.read
    }

    /// The write keys, then the read keys.
    pub fn iter(&self) -> impl Iterator<Item = &String> {
        self.write.iter().chain(&self.read)
    }

    pub fn len(&self) -> usize {
        self.write.len() + self.read.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn contains(&self, key: &str) -> bool {
        self.writes(key) || self.read.binary_search_by(|held| held.as_str().cmp(key)).is_ok()
    }

    pub fn writes(&self, key: &str) -> bool {
        self.write.binary_search_by(|held| held.as_str().cmp(key)).is_ok()
    }
}

#[derive(Debug)]
pub(crate) struct JobDocument {
    pub queue: Arc<str>,
    pub job: Arc<str>,
    pub id: Arc<str>,
    /// The id comes from the job's `id` template.
    pub has_own_id: bool,
    /// Counts from 1.
    pub attempt: u32,
    /// `None` for a job with no keys.
    pub fence: Option<u64>,
    /// For a job with a database: what its handler gives to `leasehold.commit`.
    pub claim: Option<String>,
    pub message: Arc<Message>,
    pub keys: Arc<Keys>,
    /// A value for each of `keys`, in its order; JSON null where unset.
    pub state: Vec<Box<RawValue>>,
    /// When the job's timeout ends.
    pub deadline: SystemTime,
    pub traceparent: Option<String>,
    /// For the `then` job of a fan-in: a JSON array that tells how each child has ended.
    pub children: Option<Arc<RawValue>>,
    /// For a batch, its jobs. They have no `state` of their own: this has the keys and state of all.
    pub jobs: Vec<JobDocument>,
}

impl JobDocument {
    /// The document of a batch, which has no state yet; `None` for no jobs.
    pub fn of_batch(jobs: Vec<Self>) -> Option<Self> {
        let first = jobs.first()?;
        let all = |of: fn(&Keys) -> &[String]| {
            jobs.iter().flat_map(|job| of(&job.keys)).cloned().collect()
        };
        Some(Self {
            queue: first.queue.clone(),
            job: first.job.clone(),
            id: first.id.clone(),
            has_own_id: first.has_own_id,
            attempt: jobs.iter().map(|job| job.attempt).max()?,
            fence: jobs.iter().filter_map(|job| job.fence).max(),
            claim: None,
            message: first.message.clone(),
            keys: Keys::new(all(Keys::write), all(Keys::read)).into(),
            state: Vec::new(),
            deadline: first.deadline,
            traceparent: first.traceparent.clone(),
            children: None,
            jobs,
        })
    }

    pub fn idempotency_key(&self) -> String {
        if !self.jobs.is_empty() {
            let keys: Vec<_> = self.jobs.iter().map(Self::idempotency_key).collect();
            return digest(&keys.iter().map(String::as_bytes).collect::<Vec<_>>());
        }
        let body = (!self.has_own_id).then_some(self.message.body.as_slice());
        Identity { queue: &self.queue, job: &self.job, id: &self.id, body }.idempotency_key()
    }

    /// `None` for a body that is not JSON. Borrowed only if it is valid JSON as it stands.
    pub fn payload(&self) -> Option<Cow<'_, RawValue>> {
        // Decoding has held the body to its bound.
        self.message.read_payload(usize::MAX).ok()
    }
}
