//! A batch, as a Rust handler sees it and answers for it.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::failure::Failure;
use super::job::{Job, state_of};
use crate::job::{Done, JobDocument};

/// The jobs of one call to a handler whose job has `batch` in the config. The call holds the keys
/// of all of them.
#[derive(Debug)]
pub struct Batch<T = Value> {
    /// The batch's jobs, oldest first. There is at least one.
    pub jobs: Vec<Job<T>>,
    document: Arc<JobDocument>,
}

impl<T: DeserializeOwned> Batch<T> {
    pub(super) fn read(
        mut document: JobDocument,
        draining: &Arc<CancellationToken>,
    ) -> Result<Self, Failure> {
        let jobs = std::mem::take(&mut document.jobs);
        let document = Arc::new(document);
        let mut jobs: Vec<Job<T>> =
            jobs.into_iter().map(|job| Job::read(job, draining)).collect::<Result<_, _>>()?;
        for job in &mut jobs {
            job.batch = Some(Arc::clone(&document));
        }
        Ok(Self { jobs, document })
    }
}

impl<T> Batch<T> {
    /// The highest fencing token of its jobs; `None` if they have no keys.
    pub fn fence(&self) -> Option<u64> {
        self.document.fence
    }

    /// The one claim that the batch's transaction gives to `SELECT leasehold.commit($1)`, if its jobs
    /// have a `database`.
    pub fn claim(&self) -> Option<&str> {
        self.document.claim.as_deref()
    }

    /// The state of a key of any of its jobs, as it was before the batch; `None` where it is unset.
    ///
    /// # Errors
    ///
    /// If no job of the batch has the key, or its value is not a `V`.
    pub fn state<V: DeserializeOwned>(&self, key: &str) -> Result<Option<V>, Failure> {
        state_of(&self.document, key)
    }
}

impl Done {
    /// Fails the job at this index of a batch, which is then retried, rejected or deferred. The
    /// other jobs are committed. The state that is set must leave out what the failed job would
    /// have changed.
    pub fn fail(mut self, index: usize, failure: Failure) -> Self {
        self.each.get_or_insert_default().failed.push((index, failure.into_reply()));
        self
    }
}
