//! One run of a handler, between the issue of its claim and its revocation.

use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::verdict::{Verdict, uncommitted_error};
use crate::broker::Delivery;
use crate::config::Config;
use crate::database::{Claim, DatabaseError, Receipt, Revoked, Terms};
use crate::handler::{HandlerResult, Stop};
use crate::job::JobDocument;
use crate::worker::link::Link;

/// For this long a job waits in its slot for another's transaction to end. Then it is deferred.
const BUSY_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) fn receipt_of(delivery: &Delivery) -> Receipt {
    Receipt::new(delivery.lineage(), delivery.is_redelivered())
}

/// Makes a claim, and puts it into the document. `records` are the job's, its own first.
pub(crate) fn claim_for(
    document: &mut JobDocument,
    records: &[String],
    delivery: Option<&Delivery>,
    config: &Config,
) -> Claim {
    let claim = Claim::new(&Terms {
        namespace: &config.namespace,
        name: &document.job,
        idempotency_key: &document.idempotency_key(),
        records,
        receipt: delivery.map(receipt_of),
        keys: &document.keys,
        timeout: *config.jobs[&*document.job].timeout,
        most_bytes: config.bounds.reply.0,
    });
    document.claim = Some(claim.text());
    claim
}

/// Awaits `run` only if the claim is issued. A run that did not begin ends as `Unavailable`.
pub(in crate::worker) async fn under_claim(
    link: &Link,
    claim: &Claim,
    mut stop: Stop,
    draining: &CancellationToken,
    run: impl Future<Output = HandlerResult>,
) -> (HandlerResult, Verdict) {
    // The dispatcher learns of this only at its next check, and may have started more jobs by then.
    if link.is_autocommitting(claim.job_name()) {
        return (HandlerResult::Unavailable, Verdict::NotIssued);
    }
    let (database, began) = (&link.database, Instant::now());
    let issuing = link.persist(
        |alone| database.issue(claim, alone),
        |error| matches!(error, DatabaseError::Busy) && began.elapsed() < BUSY_TIMEOUT,
    );
    let issued = tokio::select! {
        biased;
        _ = stop.wait_for(Option::is_some) => return (HandlerResult::Unavailable, Verdict::NotIssued),
        issued = issuing => issued,
    };
    link.metrics.claiming.observe(began.elapsed().as_secs_f64());
    let ending = match issued {
        Ok(None) => run.await,
        Ok(Some(commit)) => return (HandlerResult::Unavailable, Verdict::DoneBefore(commit)),
        Err(DatabaseError::Busy) => return (HandlerResult::Unavailable, Verdict::Busy),
        Err(_) => return (HandlerResult::Unavailable, Verdict::NotIssued),
    };

    let was_stopped = stop.borrow().is_some();
    // A drain waits for the database as it does for a handler: until the job is told to stop.
    let is_worth_waiting = |_: &_| !(draining.is_cancelled() && stop.borrow().is_some());
    let revoked = link.persist(|alone| database.revoke(claim, alone), is_worth_waiting).await;
    let uncommitted = || match &ending {
        HandlerResult::Replied(reply) => uncommitted_error(reply).map(Verdict::Uncommitted),
        _ => None,
    };
    let verdict = match revoked {
        Ok(Revoked::Committed(commit)) => {
            if commit.is_autocommit {
                link.note_autocommit(claim.job_name());
            }
            Verdict::Committed(commit)
        }
        Ok(Revoked::Unused) => uncommitted().unwrap_or(Verdict::Unused { was_stopped }),
        Ok(Revoked::Void) => {
            link.metrics.void.inc();
            uncommitted().unwrap_or(Verdict::Void)
        }
        Err(_) => Verdict::Unknown,
    };
    (ending, verdict)
}
