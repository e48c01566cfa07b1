//! One run of a handler, between the issue of its claim and the revocation of that claim.
//!
//! The handler can commit only while its claim is issued, and the revocation tells whether it has. The database
//! calls of several jobs share a statement. `session.retry` sets `alone` for a call that has met locked rows, which
//! then gets a statement of its own.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::outcome::ClaimResult;
use super::session::DatabaseSession;
use crate::config::Config;
use crate::database::{Claim, JobRows, Receipt, RevokeAnswer, retry_only_if_busy};
use crate::handler::{HandlerResult, StopSignal, force_is_due};
use crate::job::JobDocument;
use crate::worker::job::Job;

/// For this long a job waits in its slot for another transaction to unlock its rows. Then it is deferred.
const BUSY_TIMEOUT: Duration = Duration::from_secs(1);

/// Identifies a job in its database, with the database's own receipt of its delivery.
pub(in crate::worker) fn rows_of(job: &Job) -> JobRows {
    let receipt = Receipt::new(job.delivery.lineage(), job.delivery.is_redelivered());
    JobRows::new(&job.config.namespace, &job.request.records.names).with_receipt(Some(receipt))
}

/// Makes the claim for a call of these `jobs`, and puts its text into the call's document.
pub(crate) fn add_claim(document: &mut JobDocument, jobs: Vec<JobRows>, config: &Config) -> Claim {
    let claim = Claim::new(document, jobs, config);
    document.claim = Some(claim.text());
    claim
}

/// Issues the claim, awaits `run`, revokes the claim, and returns what has become of it for each of its jobs. A run that
/// did not begin ends as `Unavailable`.
pub(in crate::worker) async fn run_under_claim(
    session: &DatabaseSession,
    claim: &Claim,
    mut stop: StopSignal,
    draining: &CancellationToken,
    run: impl Future<Output = HandlerResult>,
) -> (HandlerResult, Vec<ClaimResult>) {
    let issued = tokio::select! {
        biased;
        _ = stop.wait_for(Option::is_some) => Err(for_each_job(claim, || ClaimResult::NotIssued)),
        issued = issue(session, claim, draining) => issued,
    };
    if let Err(claim_results) = issued {
        return (HandlerResult::Unavailable, claim_results);
    }
    // A drain waits for the database as it does for a handler, which is until the job is told to stop.
    let is_wanted = || !(draining.is_cancelled() && stop.borrow().is_some());
    let revoke =
        || session.retry(draining, is_wanted, |alone| session.database.revoke_claim(claim, alone));
    let (mut run, mut force) = (pin!(run), stop.clone());
    let (result, was_stopped, revoked) = tokio::select! {
        biased;
        result = &mut run => {
            let was_stopped = stop.borrow().is_some();
            (result, was_stopped, revoke().await)
        }
        // A stuck job may run on for long, and must not commit meanwhile.
        () = force_is_due(&mut force) => {
            let (result, revoked) = tokio::join!(run, Box::pin(revoke()));
            (result, true, revoked)
        }
    };
    let Ok(revoked) = revoked else {
        return (result, for_each_job(claim, || ClaimResult::Unknown));
    };
    for answer in &revoked {
        match answer {
            // Under autocommit the handler's writes are not in one transaction with its commit. So the later jobs of
            // this name wait until the replica is restarted.
            RevokeAnswer::Committed(commit) if commit.is_autocommit => {
                session.note_autocommit(claim.job_name());
            }
            // A later claim has replaced this one, or the database has lost it.
            RevokeAnswer::Void => session.metrics.void_claims.inc(),
            _ => {}
        }
    }
    let claim_results = ClaimResult::after_run(revoked, &result, was_stopped);
    (result, claim_results)
}

fn for_each_job(claim: &Claim, result: fn() -> ClaimResult) -> Vec<ClaimResult> {
    claim.jobs().iter().map(|_| result()).collect()
}

/// An error says for each job why the handler is not to run.
async fn issue(
    session: &DatabaseSession,
    claim: &Claim,
    draining: &CancellationToken,
) -> Result<(), Vec<ClaimResult>> {
    // No job starts whose handler has committed under autocommit. The dispatcher learns of that only at its next
    // check, and may have started more jobs by then.
    if session.is_autocommitting(claim.job_name()) {
        return Err(for_each_job(claim, || ClaimResult::NotIssued));
    }
    let began = Instant::now();
    let issue_unless_busy =
        |alone| session.database.issue_claim(claim, alone).map(retry_only_if_busy);
    let issued =
        session.retry(draining, || began.elapsed() < BUSY_TIMEOUT, issue_unless_busy).await;
    session.metrics.claim_wait.observe(began.elapsed().as_secs_f64());
    match issued {
        Ok(Ok(commits)) if commits.iter().all(Option::is_none) => Ok(()),
        // If some jobs of a batch are done already, the others go on in a batch without those.
        Ok(Ok(commits)) => {
            let result_of =
                |commit: Option<_>| commit.map_or(ClaimResult::NotIssued, ClaimResult::DoneBefore);
            Err(commits.into_iter().map(result_of).collect())
        }
        Ok(Err(_)) => Err(for_each_job(claim, || ClaimResult::NotIssued)),
        Err(_) => Err(for_each_job(claim, || ClaimResult::Busy)),
    }
}
