//! Calls to Redis that a job cannot go on without.

use tracing::warn;

use super::job::Job;
use super::outcome::Outcome;
use crate::backoff::{Backoff, EarlierTries, retry};
use crate::store::StoreError;

/// A job has stopped waiting for a server. Its delivery must not be acked, and goes back to the broker.
#[derive(Debug)]
pub(super) struct GaveUp;

/// Repeats a call to Redis until it succeeds or the job is no longer worth the wait: its delivery can
/// no longer be acked, or the replica drains.
pub(super) async fn retry_redis<T, F>(job: &Job, call: impl Fn() -> F) -> Result<T, GaveUp>
where
    F: Future<Output = Result<T, StoreError>>,
{
    let call = &call;
    let try_once = |EarlierTries { is_worth_a_warning, .. }: EarlierTries<StoreError>| async move {
        Box::pin(call()).await.inspect_err(|error| {
            // While the job waits, it does not count towards its queue's window.
            job.note_held_up();
            // An outage or a loss of data is in the log already.
            let is_up = job.store().is_some_and(|store| store.is_up());
            if is_worth_a_warning && is_up && job.shared.epoch_unless_lost().is_ok() {
                warn!("the job is held: {error}");
            }
        })
    };
    let backoff = Backoff::reconnecting();
    retry(backoff, &job.shared.draining, || job.is_worth_waiting(), try_once).await.or(Err(GaveUp))
}

/// As `retry_redis`, but with `needs_state` it also waits while Redis has lost data. An answer may be
/// wrong then, and what the call writes is gone once the data is put back. `call` must be safe to repeat.
pub(super) async fn retry_redis_waiting_out_data_loss<T, F>(
    job: &Job,
    needs_state: bool,
    call: impl Fn() -> F,
) -> Result<T, GaveUp>
where
    F: Future<Output = Result<T, StoreError>>,
{
    let checked_call = || async {
        let Some(store) = job.store().filter(|_| needs_state) else { return call().await };
        let epoch = job.shared.epoch_unless_lost()?;
        let answer = call().await?;
        // Only a call to the lock table notices an eviction, and flushing the receipts makes such a call.
        store.flush_receipts().await?;
        if job.shared.epoch_unless_lost()? == epoch {
            Ok(answer)
        } else {
            Err(StoreError::Unavailable("it has restarted or failed over".to_owned()))
        }
    };
    retry_redis(job, checked_call).await
}

impl From<GaveUp> for Outcome {
    fn from(_: GaveUp) -> Self {
        Self::Requeued
    }
}
