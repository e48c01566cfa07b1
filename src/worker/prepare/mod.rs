//! The first step of a job's path: making a `Job` of a delivery. A job that is not to run, such as one
//! that cannot be decoded or is not due yet, leaves this step with its `outcome` set.

pub(super) mod decoding;
mod lock_request;

use std::sync::Arc;
use std::time::SystemTime;

use tracing::warn;

use super::job::Job;
use super::outcome::{Deferral, Outcome};
use super::shared::Shared;
use super::{crash_guard, debounce, fan_in, receipts};
use crate::broker::Delivery;
use crate::decode::{self, DecodedJob};
use crate::job::{DeathReason, FailureCause};
use crate::store::{Outputs, Receipt};
use decoding::{DecodedMessage, decode_any_body, decode_now, type_without_body};
use lock_request::lock_request;

/// Whether a delivery needs `prepare_slowly`, because it has a large or compressed body or has been redelivered.
pub(super) fn is_slow(delivery: &Delivery) -> bool {
    delivery.is_redelivered() || decode::is_slow(delivery.message())
}

/// Makes the job of a delivery that has been decoded. It waits for nothing.
pub(super) fn prepare(
    shared: &Arc<Shared>,
    queue: usize,
    delivery: Delivery,
    decoded: DecodedMessage,
) -> Box<Job> {
    prepare_with_receipt(shared, queue, delivery, decoded, None)
}

/// As `prepare`, for a delivery whose receipt may be open already.
pub(super) fn prepare_with_receipt(
    shared: &Arc<Shared>,
    queue: usize,
    delivery: Delivery,
    DecodedMessage { config, job_type, decoded }: DecodedMessage,
    receipt: Option<Receipt>,
) -> Box<Job> {
    let id = match &decoded {
        Ok(decoded) => Some(decoded.id.clone()),
        Err(cause) => cause.id.clone(),
    };
    let mut job = Job::new(shared, config, queue, delivery, job_type, id);
    match &decoded {
        Ok(decoded) => {
            let has_id = !decoded.has_generated_id;
            job.receipt = receipt.or_else(|| receipts::open_for(&job, has_id));
            job.timing = decoded.timing;
            // As in the broker, a time to live counts only until the message is delivered.
            let in_overflow_queue = job.message().own_headers.set_aside.and_then(|it| it.expires);
            let has_run_out = |time: &SystemTime| *time <= SystemTime::now();
            job.timing.expires = in_overflow_queue.filter(has_run_out).or(job.timing.expires);
            if let Some(log) = &mut job.log {
                log.keys = decoded.keys.clone();
            }
        }
        // Decoding this body has crashed replicas, so it was not read.
        // A replica with more memory may have run the job, and a replay must not apply it again.
        Err(cause) if cause.reason == DeathReason::Crashed => {
            job.receipt = receipts::open_for_unread_body(&job);
        }
        Err(_) => {}
    }
    job.outcome = give_lock_request(&mut job, decoded);
    job
}

/// As `prepare`, but it decodes a large body on another thread, and checks a redelivery.
pub(super) async fn prepare_slowly(
    shared: Arc<Shared>,
    queue: usize,
    mut delivery: Delivery,
) -> Box<Job> {
    let decoded = decode_any_body(&shared, queue, &mut delivery).await;
    check_redelivery(prepare(&shared, queue, delivery, decoded)).await
}

/// Finds out which earlier delivery a redelivered job repeats, and whether it has been crashing replicas.
/// The deliveries behind the job wait meanwhile, so that they keep their order.
pub(super) async fn check_redelivery(mut job: Box<Job>) -> Box<Job> {
    if let Err(outcome) = receipts::matching::try_to_match(&mut job).await {
        job.outcome = Some(outcome);
    }
    if job.outcome.is_none() && job.delivery.is_redelivered() {
        job.outcome = crash_guard::check(&mut job).await.err();
    }
    job
}

/// Whether Redis must be asked about a job before it is admitted: which earlier delivery it repeats, whether it is
/// superseded, what its children's results are, or whether another replica's run of it has crashed.
pub(super) fn needs_look_up(job: &Job) -> bool {
    receipts::matching::is_unmatched(job)
        || job.debounced.is_some()
        || fan_in::fan_in_of_then_job(job).is_some()
        || crash_guard::awaits_verdict(job)
}

/// Asks Redis about a job that `needs_look_up`, for as long as that takes. Later deliveries pass the job.
pub(super) async fn look_up(job: &mut Job) -> Result<(), Outcome> {
    receipts::matching::wait_for_match(job).await?;
    debounce::check_last_of_burst(job).await?;
    fan_in::read_children(job).await?;
    crash_guard::wait_for_verdict(job).await
}

/// Makes the job of a delivery that is only to be replaced with a copy. Its body is not read.
pub(super) fn prepare_to_copy(shared: &Arc<Shared>, queue: usize, delivery: Delivery) -> Box<Job> {
    let job_type = type_without_body(shared, queue, delivery.message());
    let mut job = Job::new(shared, shared.config(), queue, delivery, job_type, None);
    job.receipt = receipts::open_for_unread_body(&job);
    job.outcome = Some(outcome_of_delivery(&job).unwrap_or_else(|| to_back_of_queue(&job)));
    job
}

/// Leaves a receipt of a delivery that is handed back without becoming a job. Its redelivery could
/// otherwise be taken for an equal message of which an earlier crash has left a receipt.
pub(super) fn note_hand_back(shared: &Shared, queue: usize, delivery: &Delivery) {
    let Some(store) = shared.store.as_ref().filter(|_| !is_slow(delivery)) else { return };
    if let DecodedMessage { config, job_type: Some(job_type), decoded: Ok(decoded) } =
        decode_now(shared, queue, delivery)
    {
        drop(receipts::open(
            store,
            &config.jobs[&*job_type.name],
            delivery,
            !decoded.has_generated_id,
        ));
    }
}

/// Gives a job its lock request, or returns the outcome of a job that is not to run now.
fn give_lock_request(job: &mut Job, decoded: Result<DecodedJob, FailureCause>) -> Option<Outcome> {
    if let Some(outcome) = outcome_of_delivery(job) {
        return Some(outcome);
    }
    let mut decoded = match decoded {
        Ok(decoded) => decoded,
        Err(cause) => return Some(job.attempts().undecodable(cause)),
    };
    // A decoded message always has a job type, as an unrouted one fails to decode and a reload keeps the same jobs.
    let Some(job_type) = job.job_type.clone() else { return Some(Outcome::Requeued) };
    job.has_generated_id = decoded.has_generated_id;
    if decoded.has_generated_id {
        job.delivery.assign_id(decoded.id.clone());
        job_type.metrics.without_id.inc();
        job_type.warned_of_no_id.call_once(|| {
            let _logs = job.log_span().entered();
            warn!("a message has no id, so it would run twice if its producer sent it twice; set this job's `id` to a key in its payload");
        });
    }
    // This message or an equal one has had an effect, and nothing tells which of them.
    if job.receipt.is_some() && job.delivery.lineage().is_maybe_done {
        return Some(Outcome::MaybeDone(Outputs::default()));
    }
    if let Some(wait) = job.timing.time_until_start(SystemTime::now()) {
        return Some(Outcome::Deferred(Deferral::NotDue(wait)));
    }
    // A delivery must be copied if it is near its delivery limit, or came to a channel that has been draining for too
    // long. There a nack would make room for it to come straight back. The ack of a copied delivery waits for the
    // channel's close, so that channel fills up and the copies go to others.
    // A debounced job that has no number yet is exempt, as the sequencer copies it when it numbers it. From the back
    // of the queue it would get a higher number than the jobs that were sent after it, and supersede them.
    let debounce_key = decoded.debounce_key.take();
    let is_unnumbered =
        debounce_key.is_some() && job.message().own_headers.debounce_number.is_none();
    if job.delivery.must_be_copied() && !is_unnumbered {
        return Some(to_back_of_queue(job));
    }
    // A former identity is what the message was under a name in its job's `formerly`.
    job.former_idempotency_keys =
        decoded.former_identities.iter().map(|former| former.idempotency_key.clone()).collect();
    job.tenant = decoded.tenant.take();
    job.debounced = debounce_key.map(|key| debounce::describe(job, &key));
    job.request = Arc::new(lock_request(job, &job_type.name, decoded));
    job.has_lock_request = true;
    None
}

/// Returns the outcome of a delivery that must not run now, whatever job it is.
fn outcome_of_delivery(job: &Job) -> Option<Outcome> {
    if let Some(parts) = job.delivery.unreadable_parts() {
        let error = format!("these are not UTF-8, or nest too deeply: {parts}");
        let cause = FailureCause::new(DeathReason::Unreadable, error);
        return Some(job.attempts().dead_without_run(cause));
    }
    // A delay queue may have let the message go too soon. It then waits for the rest of its delay.
    job.delivery.early_by().map(|rest| Outcome::Deferred(Deferral::CameEarly(rest)))
}

/// The outcome that replaces a delivery with a copy at the back of its queue, at no attempt.
pub(super) fn to_back_of_queue(job: &Job) -> Outcome {
    let waiting_since = job.message().own_headers.waiting_since;
    Outcome::Deferred(Deferral::Waiting { waiting_since, backlog: None })
}
