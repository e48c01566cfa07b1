//! Trying a job that has a database. Its claim is a real one, and so is its commit.

use std::slice;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::backoff::{Backoff, retry};
use crate::cli::output;
use crate::config::{Config, JobConfig};
use crate::database::{Claim, Database, DatabaseError, JobRows, retry_only_if_busy};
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
    /// Puts a claim into the document. `former` has each of its jobs' records under their former names.
    pub async fn issue(
        (name, database): (&'a String, &'a Database),
        document: &mut JobDocument,
        former: Vec<Vec<String>>,
        config: &Config,
    ) -> Result<Self, Error> {
        database.check().await.map_err(|error| Error::of_database(name, &error))?;
        let jobs =
            if document.jobs.is_empty() { slice::from_ref(document) } else { &document.jobs };
        let ids: Vec<_> = jobs.iter().map(|job| job.id.clone()).collect();
        if let Some(id) = ids.iter().find(|&id| ids.iter().filter(|&other| other == id).count() > 1)
        {
            return Err(Error::invalid(format!(
                "two payloads have the id {id:?}, and so are one job"
            )));
        }
        // `None` leaves the message's body out of the record's name. A trial has no delivery, and so no receipt.
        let rows = ids.iter().zip(former).map(|(id, former)| {
            let own = record_name(&document.queue, &document.job, id, None);
            JobRows::new(&config.namespace, &[vec![own], former].concat())
        });
        let rows = rows.collect();
        let issued = Self { name, database, claim: add_claim(document, rows, config) };
        // A job that is done gets no claim, and its commit is returned instead.
        let commits = issued.call(|| database.issue_claim(&issued.claim, SEPARATELY)).await?;
        if let Some((id, _)) = ids.iter().zip(commits).find(|(_, commit)| commit.is_some()) {
            return Err(Error::other(format!(
                "{} {id:?} has committed in the database {name:?} before, so it would not run; try another id",
                document.job
            )));
        }
        output::note(format_args!("What this job commits in the database {name:?} stays there."));
        Ok(issued)
    }

    /// Revokes the claim after the handler's run, and returns what has become of it for each job.
    pub async fn revoke(&self, end: &CallEnd, job: &JobConfig) -> Result<Vec<ClaimResult>, Error> {
        let revoked = self.call(|| self.database.revoke_claim(&self.claim, SEPARATELY)).await?;
        let results = ClaimResult::after_run(revoked, &end.result, end.interruption.is_some());
        let mut is_autocommit = false;
        for (result, rows) in results.iter().zip(self.claim.jobs()) {
            let ClaimResult::Committed(commit) = result else { continue };
            // This notes that no outputs are left to send, so the job's rows need only last for `remember`.
            self.call(|| self.database.confirm(rows, job.remember(), SEPARATELY)).await?;
            is_autocommit |= commit.is_autocommit;
        }
        // A claim is void if a later one, for the same job or a conflicting key, replaced it, or the database lost it.
        if results.iter().any(|result| matches!(result, ClaimResult::Void)) {
            return Err(Error::other("a later job overtook this one; try again"));
        }
        // A retry would repeat such a handler's writes, so a daemon runs no more of its jobs until it is restarted.
        if is_autocommit {
            return Err(Error::other(
                "the job is done, but its handler called leasehold.commit under autocommit, so a daemon \
                 would make the later jobs of its name wait; put the writes and the call in one transaction",
            ));
        }
        Ok(results)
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
