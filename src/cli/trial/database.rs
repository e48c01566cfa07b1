//! Trying a job that has a database. Its claim is a real one, and so is its commit.

use std::time::Duration;

use tokio::time::sleep;

use crate::cli::output;
use crate::config::{Config, JobConfig};
use crate::database::{Claim, Database, DatabaseError, Revoked};
use crate::error::Error;
use crate::job::{Done, JobDocument, Reply};
use crate::store::record_name;
use crate::worker::{claim_for, outputs_of, uncommitted_error};

/// Together they outlast a transaction that was left idle after `leasehold.commit`.
const TRIES: usize = 40;
const PAUSE: Duration = Duration::from_millis(200);

pub(super) struct Claimed<'a> {
    name: &'a str,
    database: &'a Database,
    claim: Claim,
}

impl<'a> Claimed<'a> {
    /// Puts a claim into the document. `former` are the job's records under its former names.
    pub async fn issue(
        (name, database): (&'a String, &'a Database),
        document: &mut JobDocument,
        former: Vec<String>,
        config: &Config,
    ) -> Result<Self, Error> {
        database.check().await.map_err(|error| Error::of_database(name, &error))?;
        let own = record_name(&document.queue, &document.job, &document.id, None);
        let claim = claim_for(document, &[vec![own], former].concat(), None, config);
        let claimed = Self { name, database, claim };
        if claimed.call(|| database.issue(&claimed.claim, true)).await?.is_some() {
            return Err(Error::other(format!(
                "{} {:?} has committed in the database {name:?} before, so it would not run; try another id",
                document.job, document.id
            )));
        }
        output::note(format_args!("What this job commits in the database {name:?} stays there."));
        Ok(claimed)
    }

    /// Revokes the claim. If the job has committed, returns its reply as it counts.
    pub async fn end(
        &self,
        reply: &mut Result<Reply, Error>,
        job: &JobConfig,
        config: &Config,
    ) -> Result<Option<Done>, Error> {
        let commit = match self.call(|| self.database.revoke(&self.claim, true)).await? {
            Revoked::Committed(commit) => commit,
            Revoked::Unused => return Ok(None),
            Revoked::Void if reply.as_ref().ok().and_then(uncommitted_error).is_some() => {
                return Ok(None);
            }
            Revoked::Void => return Err(Error::other("a later job overtook this one; try again")),
        };
        self.call(|| self.database.confirm(self.claim.subject(), job.remember(), true)).await?;
        if commit.is_autocommit {
            return Err(Error::other(
                "the job is done, but its handler called leasehold.commit under autocommit, so a daemon \
                 would make the later jobs of its name wait; put the writes and the call in one transaction",
            ));
        }
        let added = match reply {
            Ok(Reply::Done(done)) if done.state.is_empty() => std::mem::take(done),
            _ => {
                output::note("The handler did not end well, but its transaction has committed.");
                Done::new()
            }
        };
        outputs_of(commit, added, job, config).map(Some).map_err(Error::other)
    }

    async fn call<T, F>(&self, call: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, DatabaseError>>,
    {
        for _ in 0..TRIES {
            match call().await {
                Err(DatabaseError::Busy) => sleep(PAUSE).await,
                answer => return answer.map_err(|error| Error::of_database(self.name, &error)),
            }
        }
        Err(Error::of_database(self.name, &DatabaseError::Busy))
    }
}
