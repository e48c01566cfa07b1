//! The job document, and the job's keys.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;
use serde_json::value::RawValue;

use super::Message;
use super::call_status::CallStatus;
use super::ids::{Identity, digest};

/// A job's keys. Each list is sorted, and no key stands twice in the two.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Keys {
    write: Vec<String>,
    read: Vec<String>,
}

impl Keys {
    /// A key that is given several times counts once, and as a write key if it is in `write`.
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
    /// Whether the id comes from the job's `id` template.
    pub has_own_id: bool,
    /// The number of this attempt, counted from 1.
    pub attempt: u32,
    /// The fencing token of the job's lock. A job with no keys has none.
    pub fence: Option<u64>,
    /// The claim that the handler of a job with a database gives to the SQL function `leasehold.commit`.
    pub claim: Option<String>,
    pub message: Arc<Message>,
    pub keys: Arc<Keys>,
    /// The state of each key, in the order of `Keys::iter`. A key without state has JSON null.
    pub state: Vec<Box<RawValue>>,
    /// When the job's timeout ends.
    pub deadline: SystemTime,
    pub traceparent: Option<String>,
    /// A JSON array that tells how each child has ended, if this is the `then` job of a fan-in.
    pub children: Option<Arc<RawValue>>,
    /// The last checkpoint that an earlier run of the job has saved.
    pub checkpoint: Option<Arc<RawValue>>,
    /// All jobs of a call share its status.
    pub status: Arc<CallStatus>,
    /// The jobs of a batch. Their `state` is empty, as the batch's document has the keys and state of
    /// all.
    pub jobs: Vec<JobDocument>,
}

impl JobDocument {
    /// Makes the document of a batch, without its state. Returns `None` if `jobs` is empty.
    pub fn of_batch(mut jobs: Vec<Self>) -> Option<Self> {
        let status = jobs.first()?.status.clone();
        jobs.iter_mut().for_each(|job| job.status = status.clone());
        let first = jobs.first()?;
        let write = jobs.iter().flat_map(|job| job.keys.write()).cloned().collect();
        let read = jobs.iter().flat_map(|job| job.keys.read()).cloned().collect();
        Some(Self {
            queue: first.queue.clone(),
            job: first.job.clone(),
            id: first.id.clone(),
            has_own_id: first.has_own_id,
            attempt: jobs.iter().map(|job| job.attempt).max()?,
            fence: jobs.iter().filter_map(|job| job.fence).max(),
            claim: None,
            message: first.message.clone(),
            keys: Keys::new(write, read).into(),
            state: Vec::new(),
            deadline: first.deadline,
            traceparent: first.traceparent.clone(),
            children: None,
            checkpoint: None,
            status,
            jobs,
        })
    }

    /// A digest that is the same for every run of this job. It covers the body too, unless the job has an
    /// `id` template.
    pub fn idempotency_key(&self) -> String {
        if !self.jobs.is_empty() {
            let keys: Vec<_> = self.jobs.iter().map(Self::idempotency_key).collect();
            return digest(&keys.iter().map(String::as_bytes).collect::<Vec<_>>());
        }
        let body = (!self.has_own_id).then_some(self.message.body.as_slice());
        Identity { queue: &self.queue, job: &self.job, id: &self.id, body }.idempotency_key()
    }

    /// The payload, or `None` if the body is not JSON. It is borrowed from the body, unless that had to be decompressed
    /// or had a `NaN` or `Infinity`, which becomes null.
    pub fn payload(&self) -> Option<Cow<'_, RawValue>> {
        // No bound is needed, as decoding has already checked the body's size.
        self.message.read_payload(usize::MAX).ok()
    }
}
