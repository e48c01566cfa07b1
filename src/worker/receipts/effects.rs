//! What a delivery may still do, going by the receipts: whether it may make a copy or be acked, and
//! whether a duplicate must send the messages of the commit that it repeats.
//!
//! An *effect* is something that a delivery does outside Redis, such as publishing a copy, and whose receipt must be
//! stored first. *Equal* messages have the same content, which is all that a receipt is found by. `GaveUp` means
//! that the delivery is not to be acked, so its message comes again.

use std::slice;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::follow_up_receipts;
use crate::store::{Outputs, PendingEffect, Receipt, StoreError};
use crate::worker::job::Job;
use crate::worker::outcome::Outcome;
use crate::worker::redis_calls::{GaveUp, retry_redis, retry_redis_waiting_out_data_loss};

/// If storing an effect takes this long, the broker is asked whether the delivery is still ours. In less time, a
/// redelivery cannot have run, been acked and had its receipts removed.
const LATE_RECEIPT: Duration = Duration::from_millis(500);
/// How often a job that is being settled checks whether the broker has taken its delivery back.
const CHECK_PERIOD: Duration = Duration::from_millis(500);

/// Waits until Redis has stored an effect that the job is about to have. It fails if a redelivery
/// has taken over from this delivery.
pub(in crate::worker) async fn confirm_effect(
    job: &Job,
    effect: PendingEffect,
) -> Result<(), GaveUp> {
    let Some(store) = job.store() else { return Ok(()) };
    let began = Instant::now();
    let confirm = || store.confirm_effects(slice::from_ref(&effect));
    let is_stored = retry_redis_waiting_out_data_loss(job, effect.needs_state, confirm).await?;
    // While Redis did not know of the delivery, its message may have come again and been forgotten.
    if is_stored && (began.elapsed() < LATE_RECEIPT || job.delivery.confirm_can_be_acked().await) {
        Ok(())
    } else {
        Err(GaveUp)
    }
}

/// Whether `lineage`, as receipts name it, is the job's own.
fn has_lineage(job: &Job, lineage: &str) -> bool {
    job.receipt.as_ref().is_some_and(|receipt| receipt.name().lineage() == lineage)
}

/// The outcome of a job that Redis has found done, with these outputs.
///
/// A producer's second message sends no follow-ups. That is for the first message to do, and jobs
/// that enqueue each other in a ring would otherwise go round for ever.
pub(in crate::worker) fn duplicate_outcome(job: &Job, outputs: Outputs) -> Outcome {
    let lineage = job.delivery.lineage();
    // `has_run` says that the handler was called for this very delivery. Outputs with no lineage are from
    // format 1, the earlier layout of Redis, where any duplicate may be the one to send them.
    let sends_again = job.has_run
        || lineage.was_redelivered
        || lineage.is_replayed
        || outputs.lineage.as_deref().is_none_or(|committed| has_lineage(job, committed));
    Outcome::Duplicate(if sends_again { outputs } else { outputs.without_messages() })
}

/// A cancel can come after a job's commit and before its ack. The job is done then, and its follow-ups
/// may still have to be sent.
pub(in crate::worker) async fn cancel_unless_done(job: &Job) -> Result<Outcome, GaveUp> {
    let Some(store) = job.store() else { return Ok(Outcome::Cancelled) };
    let read_outputs = || async {
        match store.outputs_if_done(&job.request).await {
            Err(error @ StoreError::Unavailable(_)) => Err(error),
            answer => Ok(answer.ok().flatten()),
        }
    };
    if !job.delivery.can_be_acked() {
        return Err(GaveUp);
    }
    Ok(retry_redis(job, read_outputs).await?.map_or(Outcome::Cancelled, Outcome::Duplicate))
}

/// With no record, a redelivery is known for a duplicate only by its content. To drop it is then an effect like any
/// other, so Redis must first store that, and confirm that no later redelivery has replaced this one.
pub(in crate::worker) async fn confirm_duplicate(job: &Job) -> Result<(), GaveUp> {
    // With a record, equal messages are one job, so it does not matter which of them this is.
    let has_record = job.database().is_some() || job.request.duplicate_record().is_some();
    // A job has no lock request if decoding gave it an outcome at once, as for a bad message or one that is not due.
    // It has then not been found a duplicate by its content, and there is nothing to confirm.
    let receipt = job.receipt.as_ref().filter(|_| job.has_lock_request && !has_record);
    // There is an effect to confirm only for a redelivery that may have been matched with an equal message.
    match receipt.and_then(Receipt::note_duplicate) {
        Some(effect) => confirm_effect(job, effect).await,
        None => Ok(()),
    }
}

/// Returns the outputs of an earlier commit, without their messages if those are known to have been sent.
pub(in crate::worker) async fn unsent_outputs(
    job: &Job,
    outputs: Outputs,
) -> Result<Outputs, GaveUp> {
    let (Some(store), Some(lineage)) = (job.store(), outputs.lineage.as_deref()) else {
        return Ok(outputs);
    };
    // A job can commit in its database and not in Redis, and then has no receipt of that commit.
    let may_lack_receipt = job.database().is_some() && has_lineage(job, lineage);
    let may_be_unsent = || async {
        Ok(match store.read_receipt(lineage).await? {
            Some(committed) => !committed.is_sent,
            // A job that does not wait during a loss of data sends its messages again instead.
            None => may_lack_receipt || store.loss().is_some(),
        })
    };
    // A job whose keys may have state waits while Redis has lost data.
    let needs_state = job.job_type.as_ref().is_some_and(|job_type| job_type.needs_state);
    let mut is_unsent = retry_redis_waiting_out_data_loss(job, needs_state, may_be_unsent).await?;
    // A follow-up that is sent twice is applied once only while it has a receipt, and the delivery that committed may
    // be about to release those. So we add our own, and then check that the outputs still count as unsent.
    if let Some(receipt) = job.receipt.as_ref().filter(|_| is_unsent && !outputs.enqueue.is_empty())
    {
        confirm_effect(job, receipt.keep_follow_ups(follow_up_receipts(job, &outputs))).await?;
        is_unsent = retry_redis_waiting_out_data_loss(job, needs_state, may_be_unsent).await?;
    }
    Ok(if is_unsent { outputs } else { outputs.without_messages() })
}

/// Awaits `settling`. If the broker takes the delivery of one of `jobs` back meanwhile, its receipt tells its redelivery
/// not to wait for this replica, which may be cut off from the broker and keep trying to publish.
pub(in crate::worker) async fn while_settling<T>(
    jobs: &[&Job],
    settling: impl Future<Output = T>,
) -> T {
    let watching = async {
        let mut watched: Vec<_> =
            jobs.iter().filter_map(|job| Some((&job.delivery, job.receipt.as_ref()?))).collect();
        loop {
            for (_, receipt) in watched.extract_if(.., |(delivery, _)| !delivery.can_be_acked()) {
                receipt.note_ended();
            }
            if watched.is_empty() {
                return std::future::pending().await;
            }
            sleep(CHECK_PERIOD).await;
        }
    };
    tokio::select! {
        biased;
        settled = settling => settled,
        never = watching => never,
    }
}
