//! Replacing a delivery with a copy: a retry, a deferral or a dead letter.
//!
//! `GaveUp` means that the delivery is not to be acked, so the broker gets it back.

use std::time::{Duration, SystemTime};

use serde::Serialize;
use serde_json::value::RawValue;
use tracing::{debug, error, warn};

use super::Settlement;
use super::copy_plan::{CopyPlanner, PlannedCopy};
use crate::broker::{AnswerKind, BrokerError, NewJob, truncate_middle};
use crate::decode;
use crate::job::{DeathReason, FailureCause, OwnHeaders, RetryAfter, random_id};
use crate::telemetry::OutcomeLabel;
use crate::worker::job::Job;
use crate::worker::job_publisher::{IfTooLarge, JobPublisher, PublishTry};
use crate::worker::outcome::{Deferral, Outcome};
use crate::worker::receipts::effects::confirm_effect;
use crate::worker::redis_calls::GaveUp;

/// The error in the payload of an `on_dead` job is cut to this length.
const MAX_HOOK_ERROR: usize = 8 * 1024;

fn planner(job: &Job) -> CopyPlanner<'_> {
    CopyPlanner {
        headers: &job.message().own_headers,
        attempts: job.attempts(),
        retry: job.retry_settings(),
        expires: job.timing.expires,
        time_to_live: job.delivery.time_to_live(),
        now: SystemTime::now(),
    }
}

pub(super) async fn retry(
    publisher: &JobPublisher<'_>,
    cause: &FailureCause,
    after: Option<RetryAfter>,
) -> Result<Settlement, GaveUp> {
    let copy = planner(publisher.job).plan_retry(cause, after);
    warn!(
        attempt = publisher.job.attempts().earlier_failures(cause) + 1,
        retry_in_ms = copy.delay.as_millis() as u64,
        error = cause.error,
        "the attempt failed"
    );
    republish(publisher, copy, OutcomeLabel::Retried).await
}

pub(super) async fn defer(
    publisher: &JobPublisher<'_>,
    deferral: &Deferral,
) -> Result<Settlement, GaveUp> {
    let copy = planner(publisher.job).plan_deferral(deferral);
    match deferral {
        Deferral::CameEarly(rest) => debug!(?rest, "came out of its delay early"),
        _ => debug!(delay = ?copy.delay, "deferred"),
    }
    let settlement = republish(publisher, copy, OutcomeLabel::Deferred).await?;
    // A debounced job is acked only after the previous message of its debounce key, so that a crash leaves only the
    // latest to be numbered again. The `CancellationToken` is a mere signal, and cancels nothing.
    if let Deferral::Debounced { ack_after: Some(previous_is_settled), .. } = deferral {
        previous_is_settled.cancelled().await;
    }
    Ok(settlement)
}

/// The headers of the copy of a job whose outcome is a deferral.
pub(super) fn headers_of_deferred_copy(job: &Job) -> OwnHeaders {
    let headers = match &job.outcome {
        Some(Outcome::Deferred(deferral)) => planner(job).plan_deferral(deferral).headers,
        _ => job.message().own_headers.clone(),
    };
    with_trace_and_expiry(job, headers)
}

fn with_trace_and_expiry(job: &Job, mut headers: OwnHeaders) -> OwnHeaders {
    headers.traceparent = job.span.traceparent().or(headers.traceparent);
    headers.expires = job.timing.expires.or(headers.expires);
    headers
}

async fn republish(
    publisher: &JobPublisher<'_>,
    PlannedCopy { headers, delay }: PlannedCopy,
    label: OutcomeLabel,
) -> Result<Settlement, GaveUp> {
    let (job, queue) = (publisher.job, publisher.job.queue_name());
    let headers = with_trace_and_expiry(job, headers);
    publish_copy(publisher, label, |this_try| {
        // A copy with no delay goes straight to the work queue, which may be full. Once it has been refused for a
        // while, `delay_to` gives it a short delay, so that it waits for room in a delay queue.
        job.shared.broker.republish(queue, &job.delivery, &headers, this_try.delay_to(queue, delay))
    })
    .await
}

/// As `dead_letter`, and then tells a producer that waits for an answer.
pub(super) async fn dead_letter_and_answer(
    publisher: &JobPublisher<'_>,
    cause: &FailureCause,
    attempts: u32,
) -> Result<Settlement, GaveUp> {
    let settlement = dead_letter(publisher, cause, attempts).await?;
    // The producer of a message that is rejected has been answered already.
    if let Settlement::Ack(_) = settlement {
        publisher.answer_error(AnswerKind::Dead, &cause.error, cause.answer.as_deref()).await;
    }
    Ok(settlement)
}

/// Publishes a job's dead letter, and enqueues its `on_dead` job if it has one.
pub(super) async fn dead_letter(
    publisher: &JobPublisher<'_>,
    cause: &FailureCause,
    attempts: u32,
) -> Result<Settlement, GaveUp> {
    let job = publisher.job;
    let (broker, name_and_id) = (&job.shared.broker, (job.name(), job.id.as_deref()));
    let publishing = publish_copy(publisher, OutcomeLabel::Dead, |_| {
        broker.dead_letter(job.queue_name(), &job.delivery, name_and_id, attempts, cause)
    });
    let settlement = publishing.await?;
    enqueue_on_dead(publisher, cause).await?;
    if let Settlement::Ack(_) = settlement {
        let (reason, error) = (cause.reason.as_str(), &cause.error);
        error!(attempts, reason, error, "the job went to the dead letters");
    }
    Ok(settlement)
}

/// Waits until Redis has a receipt of a job's copy, so that a redelivery knows that one may exist.
pub(super) async fn prepare_copy(job: &Job) -> Result<(), GaveUp> {
    if let Some(receipt) = job.receipt.as_ref().filter(|_| job.delivery.can_be_acked()) {
        Box::pin(confirm_effect(job, receipt.note_copy())).await?;
    }
    if job.delivery.can_be_acked() { Ok(()) } else { Err(GaveUp) }
}

/// Publishes a copy, and tries for as long as the delivery can be acked. After that its redelivery is the one to be
/// copied. Returns `Reject` if the copy is too large: the broker then dead-letters the original itself.
async fn publish_copy<F: Future<Output = Result<(), BrokerError>>>(
    publisher: &JobPublisher<'_>,
    label: OutcomeLabel,
    publish: impl Fn(PublishTry) -> F,
) -> Result<Settlement, GaveUp> {
    let delivery = &publisher.job.delivery;
    prepare_copy(publisher.job).await?;
    // `can_reject` says that the queue moves a rejected message to our dead letters. Any other queue may lose it.
    let if_too_large =
        if delivery.can_reject() { IfTooLarge::Return } else { IfTooLarge::KeepTrying };
    let Some(too_large) =
        publisher.retry(|| delivery.can_be_acked(), if_too_large, publish).await?
    else {
        return Ok(Settlement::Ack(label));
    };
    error!("the job goes to the dead letters, as it cannot be copied: {too_large}");
    publisher.answer_error(AnswerKind::Dead, &too_large.to_string(), None).await;
    Ok(Settlement::Reject)
}

/// Enqueues the job's `on_dead` job. The dead job's payload is left out if it would make that too large.
async fn enqueue_on_dead(publisher: &JobPublisher<'_>, cause: &FailureCause) -> Result<(), GaveUp> {
    #[derive(Serialize)]
    struct OnDeadPayload<'a> {
        job: Option<&'a str>,
        id: Option<&'a str>,
        reason: &'a str,
        error: &'a str,
        payload: Option<&'a RawValue>,
    }

    let job = publisher.job;
    let Some(hook) = job.settings().and_then(|settings| settings.on_dead.as_ref()) else {
        return Ok(());
    };
    let (queue, bound) = (&job.config.jobs[hook].queue, job.config.bounds.body.0);
    let (hook_id, traceparent) = (random_id(), job.traceparent(&job.span));
    let (reason, error) = (cause.reason.as_str(), &truncate_middle(&cause.error, MAX_HOOK_ERROR));
    // Reading a large or compressed body, which `is_slow` finds, may be what has killed the daemon.
    let may_read = cause.reason != DeathReason::Crashed || !decode::is_slow(job.message());
    let payload = may_read.then(|| job.message().read_payload(bound).ok()).flatten();
    for payload in [payload.as_deref(), None] {
        let body = OnDeadPayload { job: job.name(), id: job.id.as_deref(), reason, error, payload };
        let body = serde_json::to_string(&body).unwrap_or_default();
        if body.len() > bound && payload.is_some() {
            continue;
        }
        let traceparent = traceparent.as_deref();
        let new_job = NewJob { traceparent, ..NewJob::new(&job.config, hook, &hook_id, &body) };
        let too_large = publisher.enqueue(queue, vec![new_job], Duration::ZERO).await?;
        if too_large.is_none() {
            break;
        }
    }
    Ok(())
}
