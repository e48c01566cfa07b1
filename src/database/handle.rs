//! One database of the config, and all that is asked of it.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_postgres::types::Type;

use super::batch::{Answer, Batches};
use super::claim::{Claim, Commit, Revoked, Subject};
use super::connect::{Connections, in_time};
use super::error::DatabaseError;
use super::schema;
use super::server::{ServerFacts, read_facts};
use crate::config::DatabaseConfig;
use crate::job::random_id;

/// No key is held while a job is confirmed, so it can wait to share its write to the disk.
const CONFIRM_LINGER: Duration = Duration::from_millis(10);

/// Where a method takes `alone`, it is for a caller that tries again after [`DatabaseError::Busy`],
/// and keeps it out of the others' batches.
pub(crate) struct Database {
    connections: Connections,
    claims: Batches,
    revocations: Batches,
    confirmations: Batches,
    /// Set by any call that fails, until `check` succeeds.
    trouble: Mutex<Option<DatabaseError>>,
    troubled: Notify,
}

impl Database {
    /// It connects when first used.
    pub fn open(settings: &DatabaseConfig) -> Self {
        let connections = Connections::new(settings);
        Self {
            claims: Batches::start(&connections, "claim", Duration::ZERO),
            revocations: Batches::start(&connections, "revoke", Duration::ZERO),
            confirmations: Batches::start(&connections, "confirm", CONFIRM_LINGER),
            connections,
            trouble: Mutex::new(Some(DatabaseError::Unavailable("it has not answered yet".into()))),
            troubled: Notify::new(),
        }
    }

    /// Why its jobs cannot run, as far as is known.
    pub fn trouble(&self) -> Option<DatabaseError> {
        self.trouble.lock().clone()
    }

    pub fn is_up(&self) -> bool {
        self.trouble.lock().is_none()
    }

    /// Resolves when a database that had no trouble has some.
    pub async fn troubled(&self) {
        self.troubled.notified().await;
    }

    fn note<T>(&self, result: Result<T, DatabaseError>) -> Result<T, DatabaseError> {
        if let Err(error) = &result
            && !matches!(error, DatabaseError::Busy)
            && self.trouble.lock().replace(error.clone()).is_none()
        {
            self.troubled.notify_one();
        }
        result
    }

    /// Whether it has our schema, takes writes, and lets our role do all that a job needs.
    pub async fn check(&self) -> Result<(), DatabaseError> {
        let checking = async {
            schema::check(&self.connections).await?;
            self.claims.probe().await?;
            if !self.is_up() {
                self.revocations.probe().await?;
                self.confirmations.probe().await?;
                self.release(&[]).await?;
            }
            Ok(())
        };
        let checked = checking.await;
        *self.trouble.lock() = checked.clone().err();
        checked
    }

    /// Voids the earlier claims that conflict with this one. A job that is done gets no claim.
    pub async fn issue(&self, claim: &Claim, alone: bool) -> Result<Option<Commit>, DatabaseError> {
        let answer = self.note(self.claims.call(&claim.token, &claim.request, alone).await)?;
        Ok(answer.and_then(|answer| answer.commit))
    }

    /// Once this has succeeded, the claim can never commit.
    pub async fn revoke(&self, claim: &Claim, alone: bool) -> Result<Revoked, DatabaseError> {
        let request = claim.subject.revocation(&claim.token, false);
        Ok(match self.note(self.revocations.call(&claim.token, &request, alone).await)? {
            Some(answer) => answer.commit.map_or(Revoked::Unused, Revoked::Committed),
            None => Revoked::Void,
        })
    }

    /// Revokes whatever claim the job has, from any replica, and says whether it is done.
    pub async fn revoke_all(
        &self,
        job: &Subject,
        alone: bool,
    ) -> Result<Option<Commit>, DatabaseError> {
        let token = random_id();
        let answer = self.revocations.call(&token, &job.revocation(&token, true), alone).await;
        Ok(self.note(answer)?.and_then(|answer| answer.commit))
    }

    /// The job's outputs have been sent, so it need be remembered only for so long.
    pub async fn confirm(
        &self,
        job: &Subject,
        remember: Duration,
        alone: bool,
    ) -> Result<(), DatabaseError> {
        self.note(self.confirmations.call("", &job.confirmation(remember), alone).await).map(drop)
    }

    /// The acks of these jobs' deliveries are safe, so their receipts are no longer needed.
    pub async fn release(&self, jobs: &[Subject]) -> Result<(), DatabaseError> {
        let list = jobs.iter().map(Subject::release).collect::<serde_json::Value>().to_string();
        let statement = "SELECT leasehold.release($1::json)";
        self.connections.query(statement, &[(&list, Type::TEXT)]).await.map(drop)
    }

    pub async fn find(&self, job: &Subject) -> Result<Option<Commit>, DatabaseError> {
        schema::check(&self.connections).await?;
        let parameters = [(&job.records as _, Type::TEXT_ARRAY)];
        let rows =
            self.connections.query("SELECT * FROM leasehold.result($1)", &parameters).await?;
        Ok(rows.first().map(Answer::from_row).transpose()?.and_then(|answer| answer.commit))
    }

    /// Deletes up to `most` old rows of each table, and returns how many in all.
    pub async fn sweep(&self, most: i32) -> Result<u64, DatabaseError> {
        let swept: i64 =
            self.connections.value("SELECT leasehold.sweep($1)", &[(&most, Type::INT4)]).await?;
        Ok(swept.unsigned_abs())
    }

    /// Upgrades an older schema if our role may. Returns whether it has.
    pub async fn upgrade_if_allowed(&self) -> Result<bool, DatabaseError> {
        Ok(schema::may_upgrade(&self.connections).await? && in_time(self.migrate()).await?)
    }

    /// Installs or upgrades the schema. Returns false if it was up to date already.
    pub async fn migrate(&self) -> Result<bool, DatabaseError> {
        schema::migrate(self.connections.settings()).await
    }

    pub async fn facts(&self) -> Result<ServerFacts, DatabaseError> {
        read_facts(&self.connections).await
    }

    /// How many jobs committed more than an hour ago and have not been confirmed.
    pub async fn unconfirmed(&self) -> Result<i64, DatabaseError> {
        self.connections.value("SELECT leasehold.unconfirmed()", &[]).await
    }
}
