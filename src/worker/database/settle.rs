//! What a job's database must say, or be told, before the job's delivery is acked.
//!
//! A job's rows are found by the record names in its lock request, so a job that has none skips these calls.
//! `session.retry` repeats a call while the delivery can be acked and the replica does not drain. It sets `alone` after
//! the call has met a locked row, so that the call shares no statement with other jobs.

use super::claim::rows_of;
use super::outcome::duplicate_of;
use super::session::DatabaseSession;
use crate::job::DeathReason;
use crate::worker::job::Job;
use crate::worker::outcome::Outcome;
use crate::worker::redis_calls::GaveUp;

/// If an outcome ends the job without a commit, this revokes all of the job's claims, so that the
/// handler of an earlier run cannot commit later. If one has committed, the job is a duplicate instead.
pub(in crate::worker) async fn end_unless_done(
    job: &Job,
    session: &DatabaseSession,
    outcome: Outcome,
) -> Result<Outcome, GaveUp> {
    let ends_the_job = match &outcome {
        // An uncommitted job replied `done` without committing, and its claim has just been revoked. To ask
        // again could fail, and hand the job back to be run.
        Outcome::Dead { cause, .. } => cause.reason != DeathReason::Uncommitted,
        Outcome::Cancelled => true,
        // A debounced job is *overtaken* if it was the last of its burst, but a later job with its debounce key has
        // started since. An earlier run of it may therefore still have a claim.
        Outcome::Superseded => job.debounced.as_ref().is_some_and(|it| it.is_overtaken()),
        _ => false,
    };
    let Some(settings) = job.settings().filter(|_| ends_the_job && job.has_lock_request) else {
        return Ok(outcome);
    };
    // A dead letter may be replayed after the database has forgotten a commit of its job, and only a receipt stops it
    // then. A cancelled job leaves no dead letter, so it needs none. A superseded job leaves none either, but gets one.
    let rows = rows_of(job);
    let rows = if matches!(outcome, Outcome::Cancelled) { rows.with_receipt(None) } else { rows };
    let revoke = |alone| session.database.revoke_any_claim(&rows, alone);
    let revoking = session.retry(&job.shared.draining, || job.is_worth_waiting(), revoke);
    Ok(match revoking.await.or(Err(GaveUp))? {
        // As a duplicate the job would free its place, and a later job could send before this one's batch has.
        Some(commit)
            if commit.awaits_sender && job.holds_place() && outcome.failure().is_some() =>
        {
            outcome
        }
        Some(commit) => duplicate_of(commit, job.attempts(), settings, &job.config),
        None => outcome,
    })
}

/// Starts the time for which the database remembers a job that is done, unless its commit has, and has the delivery's
/// receipt there released once its ack is safe. Without this the job's row would stay for good, so after a
/// failure the delivery is not acked, and comes again as a duplicate.
pub(in crate::worker) async fn confirm(job: &mut Job, outcome: &Outcome) -> Result<(), GaveUp> {
    let Some(session) = job.database().filter(|_| job.has_lock_request) else { return Ok(()) };
    let rows = rows_of(job);
    let confirm = |alone| session.database.confirm(&rows, job.request.records.remember, alone);
    let confirmed = match outcome {
        Outcome::Done(success) if success.is_confirmed => Ok(()),
        _ => session.retry(&job.shared.draining, || job.is_worth_waiting(), confirm).await,
    };
    let release = session.release_when_safe(rows);
    job.delivery.watch_ack(release);
    confirmed.or(Err(GaveUp))
}
