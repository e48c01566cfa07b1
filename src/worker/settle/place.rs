//! Ending a job's place in an ordered queue, where its commit has not already freed that place.

use tracing::warn;

use crate::config::AfterDead;
use crate::job::DeathReason;
use crate::telemetry::OutcomeLabel;
use crate::worker::job::Job;
use crate::worker::outcome::Outcome;
use crate::worker::redis_calls::{GaveUp, retry_redis_waiting_out_data_loss};

#[derive(Debug, PartialEq)]
enum PlaceEnd {
    /// The job goes on as a copy, which has the same place.
    Keep,
    /// The next jobs on the job's keys get their turn.
    Free,
    /// Later jobs on the job's keys wait until its dead letter is replayed or purged.
    Halt,
}

/// `after_dead` is the queue's setting for dead letters. A job that has expired halts nothing even so.
fn place_end(label: OutcomeLabel, reason: Option<DeathReason>, after_dead: AfterDead) -> PlaceEnd {
    match label {
        OutcomeLabel::Retried | OutcomeLabel::Deferred | OutcomeLabel::Requeued => PlaceEnd::Keep,
        OutcomeLabel::Dead
            if after_dead == AfterDead::Halt && reason != Some(DeathReason::Expired) =>
        {
            PlaceEnd::Halt
        }
        OutcomeLabel::Done
        | OutcomeLabel::Duplicate
        | OutcomeLabel::Dead
        | OutcomeLabel::Cancelled
        | OutcomeLabel::Superseded => PlaceEnd::Free,
    }
}

/// If Redis cannot be told, the delivery is not acked, and its redelivery ends the place.
pub(super) async fn end_place(
    job: &Job,
    outcome: &Outcome,
    label: OutcomeLabel,
) -> Result<(), GaveUp> {
    let (Some(store), Some(place)) = (job.store(), job.message().own_headers.place) else {
        return Ok(());
    };
    let queue = job.queue_name();
    // If any job of the queue may have state, the calls below also wait while Redis has lost data. What they
    // wrote meanwhile would be gone once the operator puts the data back.
    let (places, needs_state) = (store.places(queue), job.config.needs_state(queue));
    let reason = outcome.failure().map(|cause| cause.reason);
    match place_end(label, reason, job.config.queues[queue].after_dead) {
        PlaceEnd::Keep => {}
        PlaceEnd::Free if job.has_freed_place => {}
        PlaceEnd::Free => {
            Box::pin(retry_redis_waiting_out_data_loss(job, needs_state, || places.free(place)))
                .await?;
        }
        PlaceEnd::Halt => {
            // The call returns whether the place is now a halt.
            if Box::pin(retry_redis_waiting_out_data_loss(job, needs_state, || places.halt(place)))
                .await?
            {
                warn!("later jobs on its keys wait until it is replayed or purged");
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::PlaceEnd::{Free, Halt, Keep};
    use super::*;

    #[test]
    fn a_copy_keeps_its_place_and_only_a_dead_letter_that_has_not_expired_halts() {
        let cases = [
            (OutcomeLabel::Done, None, [Free, Free]),
            (OutcomeLabel::Duplicate, None, [Free, Free]),
            (OutcomeLabel::Cancelled, None, [Free, Free]),
            (OutcomeLabel::Superseded, None, [Free, Free]),
            (OutcomeLabel::Retried, Some(DeathReason::Exhausted), [Keep, Keep]),
            (OutcomeLabel::Deferred, None, [Keep, Keep]),
            (OutcomeLabel::Dead, Some(DeathReason::Rejected), [Halt, Free]),
            (OutcomeLabel::Dead, Some(DeathReason::Expired), [Free, Free]),
            (OutcomeLabel::Dead, None, [Halt, Free]),
        ];
        for (label, reason, expected) in cases {
            let ends =
                [AfterDead::Halt, AfterDead::Continue].map(|it| place_end(label, reason, it));
            assert_eq!(ends, expected, "{label:?} {reason:?}");
        }
    }
}
