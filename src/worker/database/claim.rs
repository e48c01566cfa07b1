//! One run of a handler, between the issue of its claim and the revocation of that claim.
//!
//! The handler can commit only while its claim is issued, and the revocation tells whether it has. The database
//! calls of several jobs share a statement. `session.retry` sets `alone` for a call that has met locked rows, which
//! then gets a statement of its own.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::outcome::ClaimResult;
use super::session::DatabaseSession;
use crate::broker::Delivery;
use crate::config::Config;
use crate::database::{Claim, Receipt, RevokeAnswer, retry_only_if_busy};
use crate::handler::{HandlerResult, StopSignal};
use crate::job::JobDocument;

/// For this long a job waits in its slot for another transaction to unlock its rows. Then it is deferred.
const BUSY_TIMEOUT: Duration = Duration::from_secs(1);

/// The database's own receipt of a delivery, which is apart from the one in Redis.
pub(super) fn receipt_of(delivery: &Delivery) -> Receipt {
    Receipt::new(delivery.lineage(), delivery.is_redelivered())
}

/// Makes a claim, and puts its text into the document. `records` has the name of the job's record, and then those
/// of its records under the former names that `formerly` lists.
pub(crate) fn add_claim(
    document: &mut JobDocument,
    records: &[String],
    delivery: Option<&Delivery>,
    config: &Config,
) -> Claim {
    let claim = Claim::new(document, records, delivery.map(receipt_of), config);
    document.claim = Some(claim.text());
    claim
}

/// Issues the claim, awaits `run`, and revokes the claim. A run that did not begin ends as `Unavailable`.
pub(in crate::worker) async fn run_under_claim(
    session: &DatabaseSession,
    claim: &Claim,
    mut stop: StopSignal,
    draining: &CancellationToken,
    run: impl Future<Output = HandlerResult>,
) -> (HandlerResult, ClaimResult) {
    let issued = tokio::select! {
        biased;
        _ = stop.wait_for(Option::is_some) => Err(ClaimResult::NotIssued),
        issued = issue(session, claim, draining) => issued,
    };
    if let Err(claim_result) = issued {
        return (HandlerResult::Unavailable, claim_result);
    }
    let result = run.await;

    let was_stopped = stop.borrow().is_some();
    // A drain waits for the database as it does for a handler, which is until the job is told to stop.
    let is_wanted = || !(draining.is_cancelled() && stop.borrow().is_some());
    let revoking =
        session.retry(draining, is_wanted, |alone| session.database.revoke_claim(claim, alone));
    let Ok(revoked) = revoking.await else { return (result, ClaimResult::Unknown) };
    match &revoked {
        // Under autocommit the handler's writes are not in one transaction with its commit. So the later jobs of
        // this name wait until the replica is restarted.
        RevokeAnswer::Committed(commit) if commit.is_autocommit => {
            session.note_autocommit(claim.job_name());
        }
        // A later claim has replaced this one, or the database has lost it.
        RevokeAnswer::Void => session.metrics.void_claims.inc(),
        _ => {}
    }
    let claim_result = ClaimResult::after_run(revoked, &result, was_stopped);
    (result, claim_result)
}

/// An error says why the handler is not to run.
async fn issue(
    session: &DatabaseSession,
    claim: &Claim,
    draining: &CancellationToken,
) -> Result<(), ClaimResult> {
    // No job starts whose handler has committed under autocommit. The dispatcher learns of that only at its next
    // check, and may have started more jobs by then.
    if session.is_autocommitting(claim.job_name()) {
        return Err(ClaimResult::NotIssued);
    }
    let began = Instant::now();
    let issue_unless_busy =
        |alone| session.database.issue_claim(claim, alone).map(retry_only_if_busy);
    let issued =
        session.retry(draining, || began.elapsed() < BUSY_TIMEOUT, issue_unless_busy).await;
    session.metrics.claim_wait.observe(began.elapsed().as_secs_f64());
    match issued {
        Ok(Ok(None)) => Ok(()),
        Ok(Ok(Some(commit))) => Err(ClaimResult::DoneBefore(commit)),
        Ok(Err(_)) => Err(ClaimResult::NotIssued),
        Err(_) => Err(ClaimResult::Busy),
    }
}
