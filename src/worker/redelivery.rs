//! What must be known of a redelivered job before it runs: which earlier delivery it repeats, and
//! whether it has been crashing replicas.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::fate::Fate;
use super::guard::{VERDICT_WAIT, Verdict};
use super::receipts;
use super::received::{Prepared, Received, Runnable};
use super::shared::Shared;
use crate::job::{DeathCause, DeathReason, digest};
use crate::store::Match;

/// Goes on matching a job that `is_unmatched`, for as long as it takes.
pub(super) async fn await_match(shared: &Shared, received: Received, job: Runnable) -> Prepared {
    match match_redelivery(shared, (received, Ok(job)), |_, _| true).await {
        (received, Ok(_)) if received.is_unmatched() => (received, Err(Fate::Requeued)),
        matched => matched,
    }
}

/// As `await_match`, for a job that is not to run now. Returns its fate, which the match can change.
///
/// Redis could not tell a copy of an unmatched message from its original, if that came again. So a message
/// that cannot wait, as its queue is about to drop it, is copied only if a record would tell them apart.
pub(super) async fn match_before_settling(
    shared: &Shared,
    received: &mut Received,
    fate: Fate,
) -> Fate {
    let Some(receipt) = &mut received.receipt else { return fate };
    if received.delivery.is_near_delivery_limit() && !received.delivery.can_reject() {
        let error = "its queue was about to drop this message, and Redis could not say whether it has \
                     been applied; replay it only if it has not been";
        let is_safe = receipt.is_remembered() || matches!(fate, Fate::Dead(_));
        return if is_safe {
            fate
        } else {
            Fate::Dead(DeathCause::new(DeathReason::MaybeDone, error))
        };
    }
    match receipts::match_redelivery(shared, (receipt, &mut received.delivery), |_, _| true).await {
        Match::Undecided => Fate::Requeued,
        Match::MaybeDone(outputs) => Fate::MaybeDone(outputs),
        Match::Found => fate,
    }
}

pub(super) async fn match_redelivery(
    shared: &Shared,
    (mut received, job): Prepared,
    is_worth_waiting: impl Fn(Duration, bool) -> bool,
) -> Prepared {
    let is_unmatched = received.is_unmatched();
    let Some(receipt) = received.receipt.as_mut().filter(|_| is_unmatched) else {
        return (received, job);
    };
    let matching = (&mut *receipt, &mut received.delivery);
    let job = match receipts::match_redelivery(shared, matching, is_worth_waiting).await {
        Match::Undecided => job,
        Match::MaybeDone(outputs) => Err(Fate::MaybeDone(outputs)),
        Match::Found => job.map(|mut job| {
            Arc::make_mut(&mut job.claim).receipt = Some(receipt.name().clone());
            received.claim = Some(job.claim.clone());
            job
        }),
    };
    (received, job)
}

/// Asks the guard again, for a job that `awaits_verdict`.
pub(super) async fn await_verdict(shared: &Shared, received: Received, job: Runnable) -> Prepared {
    match shared.draining.run_until_cancelled(sleep(VERDICT_WAIT)).await {
        Some(()) => consult_guard(shared, received, job).await,
        None => (received, Err(Fate::Requeued)),
    }
}

pub(super) async fn consult_guard(
    shared: &Shared,
    mut received: Received,
    job: Runnable,
) -> Prepared {
    let (message, name) = (received.delivery.message(), &*shared.types[job.job_type].name);
    let id = message.properties.message_id.as_deref().unwrap_or_default();
    let queue = &shared.queues[received.queue];
    let fingerprint = digest(&[queue.as_bytes(), name.as_bytes(), id.as_bytes(), &message.body]);
    let attempts_left =
        received.config.jobs[name].retry.attempts.saturating_sub(message.own_headers.attempts);
    let suspicion = shared.guard.assess(fingerprint, attempts_left).await;
    received.attempts = message.own_headers.attempts + suspicion.crashes_caused();
    let job = match suspicion.verdict() {
        Verdict::Convicted(death) => {
            shared.guard.clear_after_ack(suspicion, &mut received.delivery);
            Err(Fate::Dead(death))
        }
        _ => Ok(Runnable { suspicion: Some(suspicion.into()), ..job }),
    };
    (received, job)
}
