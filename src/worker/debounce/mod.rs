//! Of a burst of jobs with the same `debounce` key, only the last one runs.
//!
//! 1. Only a queue's sole consumer sees its order, so the queue has a sequencer. The sequencer has Redis
//!    give each job a number, and puts a copy with that number into a delay queue (`numbering`).
//! 2. When the copy reaches a replica, it ends as superseded unless it was the last job of its burst.
//! 3. The job locks its debounce key, and runs unless a job with a higher number has started meanwhile.

pub(super) mod numbering;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tracing::warn;

use super::job::Job;
use super::outcome::Outcome;
use super::redis_calls::retry_redis;
use super::shared::Shared;
use crate::job::digest;
use crate::store::DebouncedJob;

/// Redis takes numbers from its clock in microseconds, so it has given none that is lower than this. A
/// job with a lower number may come from format 1, the earlier layout of what leasehold stores.
const LOWEST_NUMBER_FROM_REDIS: u64 = 1 << 47;
/// The pause before a job whose start Redis has not noted starts again.
const START_PAUSE: Duration = Duration::from_millis(100);

/// What Redis is told of a job whose debounce key is `key`.
pub(super) fn describe(job: &Job, key: &str) -> Arc<DebouncedJob> {
    let (queue, name) = (job.queue_name().as_bytes(), job.name().unwrap_or_default().as_bytes());
    let id = job.id.as_deref().unwrap_or_default().as_bytes();
    let number = job.message().own_headers.debounce_number;
    Arc::new(DebouncedJob {
        key: digest(&[queue, name, key.as_bytes()]),
        number,
        // Under this name, format 1 noted whether the job was superseded.
        format_1_name: number
            .filter(|&number| number < LOWEST_NUMBER_FROM_REDIS)
            .map(|_| digest(&[queue, name, id, &job.message().body])),
        // Step 3 sets this if a job with a higher number has started.
        is_overtaken: false.into(),
    })
}

/// Step 2: returns the outcome of a job whose wait is over, if a later job came during that wait.
pub(super) async fn check_last_of_burst(job: &Job) -> Result<(), Outcome> {
    let (Some(store), Some(debounced)) = (job.store(), &job.debounced) else { return Ok(()) };
    let is_last = retry_redis(job, || store.is_last_of_burst(debounced)).await?;
    if is_last { Ok(()) } else { Err(Outcome::Superseded) }
}

/// Step 3: says whether the handler may be called for these jobs, which hold their locks. If not, they
/// start again, and those that a later job has overtaken then end as superseded.
pub(super) async fn may_start(shared: &Shared, jobs: &[Arc<DebouncedJob>]) -> bool {
    let Some(store) = shared.store.as_ref().filter(|_| !jobs.is_empty()) else { return true };
    if let Err(error) = store.start_debounced(jobs).await {
        // An outage is in the log already.
        if store.is_up() {
            warn!("the job is held: {error}");
        }
        sleep(START_PAUSE).await;
        return false;
    }
    !jobs.iter().any(|job| job.is_overtaken())
}
