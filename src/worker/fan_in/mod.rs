//! A fan-in runs a `then` job once all follow-ups of a reply have ended.
//!
//! The job that replied is the *parent*, and its follow-ups are the *children*. As the parent is settled,
//! it begins the fan-in in Redis. Each child reports its end there before its ack, and whichever job finds
//! that all have ended publishes the `then` job. That job reads the children's results before it runs.

use std::time::Duration;

use tracing::warn;

use super::job::Job;
use super::job_publisher::{IfTooLarge, JobPublisher};
use super::outcome::Outcome;
use super::redis_calls::{GaveUp, retry_redis_waiting_out_data_loss};
use crate::broker::{NewJob, truncate_middle};
use crate::job::{DeathReason, FailureCause, FanIn, Origin};
use crate::store::{
    EndedChild, FanInChildren, NewFanIn, Outputs, StoreError, ThenJob, record_name,
};
use crate::telemetry::OutcomeLabel;

/// A child's error is cut to this length, as a fan-in may have thousands of children.
const MAX_CHILD_ERROR: usize = 1024;
/// A finished fan-in's counts are shown to the operator for at least this long.
const SHOWN_FOR: Duration = Duration::from_secs(3600);

/// A fan-in's counts are state, so each call about them waits while Redis has lost data.
async fn call_redis<T, F>(job: &Job, call: impl Fn() -> F) -> Result<T, GaveUp>
where
    F: Future<Output = Result<T, StoreError>>,
{
    let needs_state = true;
    retry_redis_waiting_out_data_loss(job, needs_state, call).await
}

/// Begins the fan-in of a parent that has this many `children`, or finds it begun. Returns the indexes
/// of the children that have not ended, and so are to be sent. `GaveUp` sends the delivery back to the broker.
pub(super) async fn begin(
    publisher: &JobPublisher<'_>,
    fan_in: &FanIn,
    children: usize,
) -> Result<Vec<usize>, GaveUp> {
    let job = publisher.job;
    let (store, new) = job.store().zip(describe(job, fan_in, children)).ok_or(GaveUp)?;
    let (mut open, due) = call_redis(job, || store.begin_fan_in(&fan_in.name, &new)).await?;
    send_then_job(publisher, &fan_in.name, due).await?;
    open.retain(|&index| index < children);
    Ok(open)
}

/// What Redis is told of a new fan-in. Nothing is missing for a reply that has been checked and given its ids.
fn describe(parent: &Job, fan_in: &FanIn, children: usize) -> Option<NewFanIn> {
    let then = &fan_in.job;
    let (_, then_settings) = parent.config.job_by_any_name(&then.job)?;
    Some(NewFanIn {
        children,
        then: ThenJob {
            queue: then_settings.queue.clone(),
            job: then.job.clone(),
            id: then.id.clone()?,
            payload: then.payload.clone(),
            delay_ms: then.delay_ms,
            headers: then.headers.clone(),
        },
        // A record's name can also cover the message's body, for a job with no `id` in its config. `None` leaves the
        // body out, so that the operator can find the fan-in by the parent's id alone, as with the parent's result.
        parent: record_name(parent.queue_name(), parent.name()?, parent.id.as_ref()?, None),
        keep: parent.settings()?.remember().max(SHOWN_FOR),
    })
}

/// Counts a child that has ended for good, or closes the fan-in of a `then` job that has.
pub(super) async fn report_end(
    publisher: &JobPublisher<'_>,
    outcome: &Outcome,
    label: OutcomeLabel,
) -> Result<(), GaveUp> {
    let job = publisher.job;
    let label = match label {
        OutcomeLabel::Done | OutcomeLabel::Duplicate => OutcomeLabel::Done,
        OutcomeLabel::Dead | OutcomeLabel::Cancelled | OutcomeLabel::Superseded => label,
        OutcomeLabel::Retried | OutcomeLabel::Deferred | OutcomeLabel::Requeued => return Ok(()),
    };
    match (job.message().own_headers.origin.as_deref(), job.store()) {
        (Some(Origin::Child { fan_in, index }), Some(store)) => {
            let error =
                outcome.failure().map(|cause| truncate_middle(&cause.error, MAX_CHILD_ERROR));
            let child = EndedChild {
                job: job.name(),
                id: job.shown_id().unwrap_or_default(),
                outcome: label.as_str(),
                result: outcome.outputs().and_then(|outputs| outputs.result.as_deref()),
                error: error.as_deref(),
            };
            // Redis keeps the children's results only while their endings together fit into `bounds.body`.
            let end_child = || store.end_child(fan_in, *index, child, job.config.bounds.body.0);
            let (is_known, due) = call_redis(job, end_child).await?;
            if !is_known {
                warn!("Redis does not know this job's fan-in, so no `then` job will follow");
            }
            send_then_job(publisher, fan_in, due).await
        }
        // A dead `then` job keeps its fan-in, as its replay needs the children's results.
        (Some(Origin::Then { fan_in }), Some(store)) if label != OutcomeLabel::Dead => {
            call_redis(job, || store.finish_fan_in(fan_in)).await
        }
        _ => Ok(()),
    }
}

/// Publishes the `then` job, if Redis has said that it is `due`.
async fn send_then_job(
    publisher: &JobPublisher<'_>,
    fan_in: &str,
    due: Option<ThenJob>,
) -> Result<(), GaveUp> {
    let job = publisher.job;
    let (Some(then), Some(store)) = (due, job.store()) else { return Ok(()) };
    let origin = Origin::Then { fan_in: fan_in.to_owned() };
    let traceparent = job.traceparent(&job.span);
    let new_jobs = [NewJob {
        origin: Some(&origin),
        traceparent: traceparent.as_deref(),
        headers: then.headers.as_ref(),
        ..NewJob::new(&job.config, &then.job, &then.id, then.payload.get())
    }];
    // The config's `formerly` may have moved the job to another queue since the fan-in began.
    let queue = job.config.current_queue(&then.queue, &then.job);
    let delay = Duration::from_millis(then.delay_ms);
    // Only Redis has the job, so it is tried until the broker takes it, even if it is too large.
    // If it goes to the sending job's own queue, and that queue has long refused it as full, `delay_to` sends it
    // through a delay queue. The full queue may get room only from our acks, which wait for this publish.
    let sending = publisher.retry(
        || job.is_worth_waiting(),
        IfTooLarge::KeepTrying,
        |this_try| job.shared.broker.enqueue(queue, &new_jobs, this_try.delay_to(queue, delay)),
    );
    sending.await?;
    call_redis(job, || store.note_then_sent(fan_in)).await
}

/// The name of the fan-in that this job follows, if it is a `then` job.
pub(super) fn fan_in_of_then_job(job: &Job) -> Option<&str> {
    match job.message().own_headers.origin.as_deref()? {
        Origin::Then { fan_in } => Some(fan_in),
        _ => None,
    }
}

/// Gives a `then` job the results of its children, or returns its outcome if it is not to run.
pub(super) async fn read_children(job: &mut Job) -> Result<(), Outcome> {
    let Some(fan_in) = fan_in_of_then_job(job) else { return Ok(()) };
    let children = match job.store() {
        Some(store) => call_redis(job, || store.read_children(fan_in)).await?,
        None => FanInChildren::Unknown,
    };
    match children {
        FanInChildren::Ended(children) => job.children = Some(children.into()),
        FanInChildren::Finished => return Err(Outcome::Duplicate(Outputs::default())),
        FanInChildren::Unknown => {
            let error = "Redis no longer knows how the children of this `then` job have ended";
            let cause = FailureCause::new(DeathReason::Expired, error);
            return Err(job.attempts().dead_without_run(cause));
        }
    }
    Ok(())
}
