//! The job document, as a Rust handler sees it.

use std::sync::Arc;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::to_raw_value;
use serde_json::{Map, Value};
use tokio_util::sync::CancellationToken;

use super::failure::Failure;
use crate::job::{JobDocument, Progress, RunUpdate, StopReason, approximate_json};

/// One run of a job, with its payload read as a `T`.
///
/// A body that is not JSON is read as `null`. So a plain `Job` takes any message, and has its bytes
/// in [`body`](Self::body).
#[derive(Debug)]
pub struct Job<T = Value> {
    /// The message's body.
    pub payload: T,
    document: JobDocument,
    draining: Arc<CancellationToken>,
    /// The document of the job's batch, if it is in one. That document has the job's state.
    pub(super) batch: Option<Arc<JobDocument>>,
}

/// How one child of a fan-in has ended.
#[derive(Debug, Deserialize)]
#[non_exhaustive]
pub struct Child<R = Value> {
    /// The child's name in the config, unless no job took its message.
    pub job: Option<String>,
    /// The child's id.
    pub id: String,
    /// `done`, `dead`, `cancelled` or `superseded`.
    pub outcome: String,
    /// The result of a child that is done, if it gave one.
    pub result: Option<R>,
    /// Why the child is dead, or why its result is left out.
    pub error: Option<String>,
}

impl<T: DeserializeOwned> Job<T> {
    pub(super) fn read(
        document: JobDocument,
        draining: &Arc<CancellationToken>,
    ) -> Result<Self, Failure> {
        // Most bodies parse as they are. `document.payload()` also reads others, such as a compressed one. The last
        // resort, `approximate_json`, replaces what `serde_json` cannot read, such as a number out of range.
        let payload = serde_json::from_slice(document.message.json_bytes()).or_else(|_| {
            let Some(payload) = document.payload() else {
                return serde_json::from_str("null")
                    .map_err(|_| Failure::reject("the body is not JSON"));
            };
            serde_json::from_str(payload.get())
                .or_else(|_| serde_json::from_str(&approximate_json(&payload)))
                .map_err(|cause| {
                    Failure::reject(format!("the payload does not fit the handler: {cause}"))
                })
        })?;
        Ok(Self { payload, document, draining: draining.clone(), batch: None })
    }
}

impl<T> Job<T> {
    /// The job's name in the config.
    pub fn name(&self) -> &str {
        &self.document.job
    }

    /// The job's id, which is the same on every attempt. Without an `id` template, two jobs may
    /// share it.
    pub fn id(&self) -> &str {
        &self.document.id
    }

    /// A key that is the same on every attempt, and that no other job has. Use it to make an
    /// outside effect happen once.
    pub fn idempotency_key(&self) -> String {
        self.document.idempotency_key()
    }

    /// The number of this attempt, counted from 1.
    pub fn attempt(&self) -> u32 {
        self.document.attempt
    }

    /// The fencing token, which is higher with each grant; `None` for a job with no keys.
    pub fn fence(&self) -> Option<u64> {
        self.document.fence
    }

    /// The claim that the job's transaction gives to `SELECT leasehold.commit($1)`, if the job has
    /// a `database`. A job in a batch has none, as the [batch](crate::Batch::claim) has one for all.
    pub fn claim(&self) -> Option<&str> {
        self.document.claim.as_deref()
    }

    /// When the job's `timeout` ends.
    pub fn deadline(&self) -> SystemTime {
        self.document.deadline
    }

    /// The message's bytes as they were sent, so still compressed if they were.
    pub fn body(&self) -> &[u8] {
        &self.document.message.body
    }

    /// The message's headers.
    pub fn headers(&self) -> &Map<String, Value> {
        &self.document.message.headers
    }

    /// The routing key that the message was first published with.
    pub fn routing_key(&self) -> &str {
        &self.document.message.routing_key
    }

    /// The W3C trace context to pass on to what the job calls.
    pub fn traceparent(&self) -> Option<&str> {
        self.document.traceparent.as_deref()
    }

    /// The keys that the job may change, sorted.
    pub fn write_keys(&self) -> &[String] {
        self.document.keys.write()
    }

    /// The keys that the job only reads, sorted.
    pub fn read_keys(&self) -> &[String] {
        self.document.keys.read()
    }

    /// The follow-ups of the reply that named this job in [`Done::then`](crate::Done::then), in
    /// order. Any other job has none.
    ///
    /// # Errors
    ///
    /// If a result is not an `R`.
    pub fn children<R: DeserializeOwned>(&self) -> Result<Vec<Child<R>>, Failure> {
        let json = self.document.children.as_ref().map_or("[]", |children| children.get());
        serde_json::from_str(json).map_err(|cause| {
            Failure::retry(format!("a child's result does not fit the handler: {cause}"))
        })
    }

    /// The last checkpoint that an earlier run of the job has saved, if any has.
    ///
    /// # Errors
    ///
    /// If the checkpoint is not a `C`.
    pub fn checkpoint<C: DeserializeOwned>(&self) -> Result<Option<C>, Failure> {
        let read = self.document.checkpoint.as_ref().map(|json| serde_json::from_str(json.get()));
        read.transpose().map_err(|cause| {
            Failure::retry(format!("the checkpoint does not fit the handler: {cause}"))
        })
    }

    /// Says from where a later run of the job should go on. This waits for nothing, and the latest checkpoint is saved
    /// within a second. The job needs an id and Redis, and the checkpoint may have 64 KiB.
    ///
    /// # Errors
    ///
    /// If the checkpoint cannot be JSON.
    pub fn save_checkpoint(&self, checkpoint: &impl Serialize) -> Result<(), Failure> {
        let checkpoint = Some(to_raw_value(checkpoint)?);
        self.document.status.update(RunUpdate { checkpoint, progress: None });
        Ok(())
    }

    /// Shows the operator how far the job has come. The note may be empty.
    pub fn report_progress(&self, done: u64, total: Option<u64>, note: &str) {
        let progress = Some(Progress::new(Some(done.into()), total.map(Into::into), note));
        self.document.status.update(RunUpdate { checkpoint: None, progress });
    }

    /// Whether the replica has begun to drain. A long job should then save a checkpoint, and return [`Failure::defer`].
    pub fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }

    /// Resolves when the replica begins to drain.
    pub async fn draining(&self) {
        self.draining.cancelled().await;
    }

    /// Why the job has been told to stop, if it has. The job's future is dropped at its next `await`, so this is for code
    /// that blocks, and for a `Drop`. A job that has been given a reason here does not count as done, whatever it returns.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.document.status.show_stop_reason_to_handler()
    }

    /// The state of one of the job's keys; `None` where it is unset.
    ///
    /// # Errors
    ///
    /// If the key is not one of the job's, or its value is not a `V`.
    pub fn state<V: DeserializeOwned>(&self, key: &str) -> Result<Option<V>, Failure> {
        state_of(self.batch.as_deref().unwrap_or(&self.document), key)
    }
}

pub(super) fn state_of<V: DeserializeOwned>(
    document: &JobDocument,
    key: &str,
) -> Result<Option<V>, Failure> {
    let mut state = document.keys.iter().zip(&document.state);
    let (_, value) = state.find(|(job_key, _)| *job_key == key).ok_or_else(|| {
        Failure::retry(format!(
            "{key:?} is not a key of this job; add it to `write` or `read` in the config"
        ))
    })?;
    serde_json::from_str(value.get()).map_err(|cause| {
        Failure::retry(format!("the state of {key:?} does not fit the handler: {cause}"))
    })
}
