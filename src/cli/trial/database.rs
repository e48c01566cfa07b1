//! Trying a job that has a database. Its claim is a real one, and so is its commit.

use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::backoff::{Backoff, retry};
use crate::cli::output;
use crate::config::{Config, JobConfig};
use crate::database::{Claim, Database, DatabaseError, retry_only_if_busy};
use crate::error::Error;
use crate::job::JobDocument;
use crate::store::record_name;
use crate::worker::{CallEnd, ClaimResult, add_claim};

/// Locked rows are waited for this long. That outlasts the 5 s after which PostgreSQL ends a transaction that is left
/// idle after `leasehold.commit`.
const BUSY_TIMEOUT: Duration = Duration::from_secs(8);
const PAUSE: Duration = Duration::from_millis(200);
/// Each call to the database gets a statement of its own, where a daemon's jobs would share one.
const SEPARATELY: bool = true;

pub(super) struct IssuedClaim<'a> {
    name: &'a str,
    database: &'a Database,
    claim: Claim,
}

impl<'a> IssuedClaim<'a> {
    /// Puts a claim into the document. `former` are the job's records under its former names.
    pub async fn issue(
        (name, database): (&'a String, &'a Database),
        document: &mut JobDocument,
        former: Vec<String>,
        config: &Config,
    ) -> Result<Self, Error> {
        database.check().await.map_err(|error| Error::of_database(name, &error))?;
        // The first `None` leaves the message's body out of the record's name. The second says that the claim has no
        // receipt, as a trial has no delivery.
        let own = record_name(&document.queue, &document.job, &document.id, None);
        let claim = add_claim(document, &[vec![own], former].concat(), None, config);
        let issued = Self { name, database, claim };
        // A job that is done gets no claim, and its commit is returned instead.
        if issued.call(|| database.issue_claim(&issued.claim, SEPARATELY)).await?.is_some() {
            return Err(Error::other(format!(
                "{} {:?} has committed in the database {name:?} before, so it would not run; try another id",
                document.job, document.id
            )));
        }
        output::note(format_args!("What this job commits in the database {name:?} stays there."));
        Ok(issued)
    }

    /// Revokes the claim after the handler's run, and returns what has become of it.
    pub async fn revoke(&self, end: &CallEnd, job: &JobConfig) -> Result<ClaimResult, Error> {
        let revoked = self.call(|| self.database.revoke_claim(&self.claim, SEPARATELY)).await?;
        let result = ClaimResult::after_run(revoked, &end.result, end.interruption.is_some());
        // A claim is void if a later one, for the same job or a conflicting key, replaced it, or the database lost it.
        if let ClaimResult::Void = result {
            return Err(Error::other("a later job overtook this one; try again"));
        }
        if let ClaimResult::Committed(commit) = &result {
            // This notes that no outputs are left to send, so the job's rows need only last for `remember`.
            self.call(|| self.database.confirm(self.claim.rows(), job.remember(), SEPARATELY))
                .await?;
            // A retry would repeat such a handler's writes, so a daemon runs no more of its jobs until it is restarted.
            if commit.is_autocommit {
                return Err(Error::other(
                    "the job is done, but its handler called leasehold.commit under autocommit, so a daemon \
                     would make the later jobs of its name wait; put the writes and the call in one transaction",
                ));
            }
        }
        Ok(result)
    }

    /// Makes a call to the database, and repeats it for a while if it meets locked rows.
    async fn call<T, F>(&self, call: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, DatabaseError>>,
    {
        let (began, never_drains) = (Instant::now(), CancellationToken::new());
        let is_wanted = || began.elapsed() < BUSY_TIMEOUT;
        let calling = retry(Backoff::new(PAUSE, PAUSE), &never_drains, is_wanted, |_| async {
            retry_only_if_busy(call().await)
        });
        calling.await.flatten().map_err(|error| Error::of_database(self.name, &error))
    }
}
