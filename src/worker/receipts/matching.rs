//! Matching a redelivery with its earlier delivery.
//!
//! A producer's message carries no lineage, so each delivery of it begins a new one. When it is
//! redelivered, Redis looks for the receipt of an earlier delivery with the same content, and the
//! redelivery takes over that lineage. Until then it is *unmatched*, and must neither run nor be copied.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::backoff::{Backoff, retry};
use crate::broker::Delivery;
use crate::job::{DeathReason, FailureCause, Lineage};
use crate::store::{Receipt, RedeliveryMatch, StoreError};
use crate::worker::job::Job;
use crate::worker::outcome::Outcome;
use crate::worker::shared::Shared;

/// How long an unmatched redelivery holds up the deliveries behind it. Redis cannot match it while its
/// earlier replica may be alive, and a replica that has died counts as dead within this time.
const MATCH_WAIT: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(500);

pub(in crate::worker) fn is_unmatched(job: &Job) -> bool {
    job.receipt.is_some() && job.delivery.lineage().is_unmatched
}

/// Asks Redis until it has matched the delivery, and gives the delivery the lineage that it finds.
/// The result is `Undecided` if the delivery is gone or the replica drains first, or if `keeps_asking`
/// says no. `keeps_asking` is told whether Redis has answered the last try.
pub(in crate::worker) async fn find_match(
    shared: &Shared,
    receipt: &mut Receipt,
    delivery: &mut Delivery,
    keeps_asking: impl Fn(bool) -> bool,
) -> RedeliveryMatch {
    let Some(store) = shared.store.as_ref().filter(|_| delivery.can_be_acked()) else {
        return RedeliveryMatch::Undecided;
    };
    // The mutex only lets each try borrow the receipt in turn.
    let (receipt, is_answering) = (Mutex::new(receipt), AtomicBool::new(true));
    let ask = || async {
        // This replica may have had the earlier delivery, so Redis must first have all of its receipts.
        store.flush_receipts().await?;
        // Only the witness can tell a new replica that Redis has lost its receipts.
        if !shared.witness.has_checked(&store.durability().borrow()) {
            return Ok(RedeliveryMatch::Undecided);
        }
        store.match_redelivery(*receipt.lock().await).await
    };
    let is_wanted = || {
        delivery.can_be_acked()
            && !shared.draining.is_cancelled()
            && keeps_asking(is_answering.load(Ordering::Relaxed))
    };
    let asking =
        retry(Backoff::new(FIRST_PAUSE, MAX_PAUSE), &shared.draining, is_wanted, |_| async {
            let answer: Result<RedeliveryMatch, StoreError> = ask().await;
            is_answering.store(answer.is_ok(), Ordering::Relaxed);
            answer.ok().filter(|found| !matches!(found, RedeliveryMatch::Undecided)).ok_or(())
        });
    let Ok(found) = asking.await else { return RedeliveryMatch::Undecided };
    delivery.set_lineage(Lineage {
        id: receipt.into_inner().name().lineage_id().to_owned(),
        is_unmatched: false,
        is_maybe_done: matches!(found, RedeliveryMatch::MaybeDone(_)),
        ..delivery.lineage().clone()
    });
    found
}

/// Matches a job if it is unmatched. The error is the job's outcome, if either this message or an equal one has had
/// an effect, with nothing to tell which. That commit's unsent outputs are then sent before the dead letter is made.
async fn match_job(job: &mut Job, keeps_asking: impl Fn(bool) -> bool) -> Result<(), Outcome> {
    let Some(receipt) = job.receipt.as_mut().filter(|_| job.delivery.lineage().is_unmatched) else {
        return Ok(());
    };
    match find_match(&job.shared, receipt, &mut job.delivery, keeps_asking).await {
        RedeliveryMatch::MaybeDone(committed_outputs) => {
            return Err(Outcome::MaybeDone(committed_outputs));
        }
        // The match may have changed the lineage, by which the lock request finds a duplicate.
        RedeliveryMatch::Found if job.has_lock_request => {
            Arc::make_mut(&mut job.request).receipt = Some(receipt.name().clone());
        }
        RedeliveryMatch::Found | RedeliveryMatch::Undecided => {}
    }
    Ok(())
}

/// Tries to match a job for as long as it may hold up the deliveries behind it.
pub(in crate::worker) async fn try_to_match(job: &mut Job) -> Result<(), Outcome> {
    // The queue's order is kept through an outage of Redis, unless jobs that need no Redis would wait too.
    let all_need_redis = job.config.jobs_of(job.queue_name()).all(|(_, job)| job.needs_redis());
    let began = Instant::now();
    match_job(job, |is_answering| began.elapsed() < MATCH_WAIT || !is_answering && all_need_redis)
        .await
}

/// Matches a job however long that takes, while other deliveries pass it.
pub(in crate::worker) async fn wait_for_match(job: &mut Job) -> Result<(), Outcome> {
    if !is_unmatched(job) {
        return Ok(());
    }
    // The job stops counting in its queue's window.
    job.note_held_up();
    match_job(job, |_| true).await?;
    if is_unmatched(job) { Err(Outcome::Requeued) } else { Ok(()) }
}

/// Matches an unmatched job that is not to run now. Returns its outcome, which the match can change.
///
/// If an unmatched message were copied and its original came again, receipts would not show that the two are one job.
/// So a message that cannot wait, as its queue is about to drop it, is copied to run later only if its job leaves a
/// record, which makes the second of the two a duplicate.
pub(in crate::worker) async fn match_before_settling(job: &mut Job, outcome: Outcome) -> Outcome {
    // `can_reject` says that the queue moves what it drops to our dead letters, so nothing would be lost.
    let cannot_wait = job.delivery.is_near_delivery_limit() && !job.delivery.can_reject();
    let has_record = job.receipt.as_ref().is_some_and(Receipt::is_remembered);
    let outcome = match outcome {
        Outcome::Requeued => outcome,
        _ if !cannot_wait => wait_for_match(job).await.err().unwrap_or(outcome),
        Outcome::Dead { .. } => outcome,
        _ if has_record => outcome,
        _ => job.attempts().dead_without_run(FailureCause::new(
            DeathReason::MaybeDone,
            "its queue was about to drop this message, and Redis could not say whether it has been \
             applied; replay it only if it has not been",
        )),
    };
    // Redis may have made a match whose answer was lost. Dropping the receipt only marks this delivery as ended and
    // releases nothing, so what that match stored stays for the message's next delivery.
    if is_unmatched(job) {
        job.receipt = None;
    }
    outcome
}
