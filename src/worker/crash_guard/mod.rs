//! The crash guard finds the job that keeps killing the daemon, and makes it a dead letter.
//!
//! A redelivered message is marked while it runs, so a mark that stays behind means a crash. A restart
//! or an outage leaves none. A job with two such marks may only have run beside the real cause, so it is
//! run alone from then on, and each further crash is its own. A large body is marked in the same way
//! while it is decoded, which comes before any run. A job that saves a new checkpoint loses its marks.
//!
//! This file has the guard's steps on a job's path, and `marks` stores the marks.

pub(super) mod marks;

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::job::Job;
use super::outcome::Outcome;
use super::shared::Shared;
use crate::job::digest;
use marks::{CrashHistory, CrashMark, CrashVerdict, VERDICT_WAIT};

/// Reads the crash history of a redelivered job. Returns its outcome if it has caused too many crashes.
pub(super) async fn check(job: &mut Job) -> Result<(), Outcome> {
    let message = job.message();
    let id = message.properties.message_id.as_deref().unwrap_or_default();
    let [queue, name, id] =
        [job.queue_name(), job.name().unwrap_or_default(), id].map(str::as_bytes);
    let fingerprint = digest(&[queue, name, id, &message.body]);
    let failed_attempts = message.own_headers.attempts;
    let attempts_left = job.attempts().allowed.saturating_sub(failed_attempts);

    let history = job.shared.crash_guard.read_history(fingerprint, attempts_left).await;
    // Only a crash while the job ran alone spends an attempt.
    job.spent_attempts = failed_attempts + history.crashes_alone;
    if let CrashVerdict::Dead(cause) = history.verdict() {
        job.shared.crash_guard.clear_after_ack(history, &mut job.delivery);
        return Err(job.attempts().dead_without_run(cause));
    }
    job.crash_history = Some(history.into());
    Ok(())
}

/// Whether the job has enough marks to be dead, but one of them may be of a run that is still going on.
pub(super) fn awaits_verdict(job: &Job) -> bool {
    let verdict = job.crash_history.as_ref().map(|history| history.verdict());
    matches!(verdict, Some(CrashVerdict::Undecided))
}

/// Reads a job's history again and again, until another replica's run of it has crashed or finished.
pub(super) async fn wait_for_verdict(job: &mut Job) -> Result<(), Outcome> {
    while awaits_verdict(job) {
        let pause = job.shared.draining.run_until_cancelled(sleep(VERDICT_WAIT));
        pause.await.ok_or(Outcome::Requeued)?;
        check(job).await?;
    }
    Ok(())
}

/// Awaits `run`, with a mark set meanwhile for each redelivered job that is in it.
pub(super) async fn run_marked<T>(
    shared: &Shared,
    histories: &[Arc<CrashHistory>],
    run: impl Future<Output = T>,
) -> T {
    // No body is decoded beside a job that runs alone, so a crash is sure to be that job's own.
    let is_alone = histories.iter().any(|history| history.must_run_alone());
    let _no_decoding = if is_alone { shared.decoders.take_all().await } else { None };
    let marks =
        join_all(histories.iter().map(|history| shared.crash_guard.mark_run(history))).await;
    let result = run.await;
    join_all(marks.into_iter().map(CrashMark::clear)).await;
    result
}
