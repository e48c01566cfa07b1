//! What the database must know, or say, before a delivery is acked.

use super::run::receipt_of;
use super::verdict::as_duplicate;
use crate::broker::Delivery;
use crate::config::Config;
use crate::database::Subject;
use crate::job::DeathReason;
use crate::store::Records;
use crate::worker::fate::Fate;
use crate::worker::link::Link;
use crate::worker::received::Received;
use crate::worker::shared::Shared;

/// A delivery that is gone comes again, and a drain does not wait for a database that is down.
fn is_worth_waiting(shared: &Shared, delivery: &Delivery) -> bool {
    delivery.is_current() && !shared.draining.is_cancelled()
}

/// The fate of a delivery whose job has a database. If it is the job's last, a handler of any earlier
/// run can no longer commit once this returns; and if one has, the job is done instead.
pub(in crate::worker) async fn end_unless_done(
    shared: &Shared,
    link: &Link,
    received: &Received,
    fate: Fate,
) -> Fate {
    let (Some(name), Some(claim)) = (received.name(shared), &received.claim) else { return fate };
    let (config, settings) = (&received.config, &received.config.jobs[name]);
    let is_last = match &fate {
        // Its claim has just been revoked. To ask again could fail, and hand the job back to be run.
        Fate::Rejected(death) if death.reason == DeathReason::Uncommitted => return fate,
        Fate::Cancelled | Fate::Dead(_) | Fate::Rejected(_) => true,
        Fate::Superseded => received.debounced.as_ref().is_some_and(|job| job.is_overtaken()),
        Fate::Failed { .. } => received.attempts + 1 >= settings.retry.attempts,
        _ => false,
    };
    if !is_last {
        return fate;
    }
    // A cancelled job leaves no dead letter, so it needs no receipt.
    let receipt = (!matches!(fate, Fate::Cancelled)).then(|| receipt_of(&received.delivery));
    let job = Subject::new(&config.namespace, &claim.records.names).with_receipt(receipt);
    let revoking = link.persist(
        |alone| link.database.revoke_all(&job, alone),
        |_| is_worth_waiting(shared, &received.delivery),
    );
    match revoking.await {
        Ok(None) => fate,
        Ok(Some(commit)) => as_duplicate(commit, settings, config),
        Err(_) => Fate::Requeued,
    }
}

/// Starts the time for which a job is remembered, and has the delivery's receipt released once its
/// ack is safe. Returns false if the delivery is not to be acked, as the job's row would then stay
/// for good: it comes again, as a duplicate.
pub(in crate::worker) async fn confirm(
    shared: &Shared,
    link: &Link,
    config: &Config,
    records: &Records,
    delivery: &mut Delivery,
) -> bool {
    let job =
        Subject::new(&config.namespace, &records.names).with_receipt(Some(receipt_of(delivery)));
    let confirming = link.persist(
        |alone| link.database.confirm(&job, records.remember, alone),
        |_| is_worth_waiting(shared, delivery),
    );
    let is_confirmed = confirming.await.is_ok();
    delivery.watch_ack(link.release_when_safe(job));
    is_confirmed
}
