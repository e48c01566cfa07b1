//! [`Database`], which has a method for each thing that leasehold asks of a database, and tracks
//! whether that database is usable.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::Notify;
use tokio_postgres::types::Type;

use super::call_queue::{AnswerRow, CallQueue, CallResult};
use super::claim::{Claim, CommittedTransaction, JobRows, RevokeAnswer};
use super::connect::with_connect_timeout;
use super::error::DatabaseError;
use super::outbox::Outbox;
use super::pacing::RunTimes;
use super::pool::ConnectionPool;
use super::schema;
use crate::config::DatabaseConfig;
use crate::job::random_id;

/// How long a confirmation waits for others to share its write to the disk. The wait blocks no job,
/// as no key is held while a job is confirmed.
const CONFIRM_LINGER: Duration = Duration::from_millis(10);

pub(crate) struct ServerInfo {
    pub version: String,
    /// Which of the settings `fsync`, `synchronous_commit` and `autovacuum` are off for our role.
    pub switched_off: Vec<String>,
}

/// One database of the config.
///
/// A caller that tries again after [`DatabaseError::Busy`] passes `separately`. Its request then
/// gets a statement of its own, so that its locked row does not fail the requests of others.
pub(crate) struct Database {
    pool: ConnectionPool,
    claims: CallQueue,
    revocations: CallQueue,
    confirmations: CallQueue,
    run_times: RunTimes,
    /// The error of the latest call that failed, which stays until `check` succeeds.
    last_error: Mutex<Option<DatabaseError>>,
    went_down: Notify,
}

fn by_job(answers: Vec<AnswerRow>) -> HashMap<String, AnswerRow> {
    answers.into_iter().map(|answer| (answer.job.clone(), answer)).collect()
}

impl Database {
    /// Prepares to use the database. No connection is made until the first call.
    pub fn open(settings: &DatabaseConfig) -> Self {
        let pool = ConnectionPool::new(settings);
        let not_yet_used = DatabaseError::Unavailable("it has not answered yet".into());
        Self {
            claims: CallQueue::start(&pool, "claim", Duration::ZERO),
            revocations: CallQueue::start(&pool, "revoke", Duration::ZERO),
            confirmations: CallQueue::start(&pool, "confirm", CONFIRM_LINGER),
            pool,
            run_times: RunTimes::default(),
            last_error: Mutex::new(Some(not_yet_used)),
            went_down: Notify::new(),
        }
    }

    pub fn outbox(&self) -> Outbox<'_> {
        Outbox(&self.pool)
    }

    /// Returns why the database's jobs cannot run, as far as is known.
    pub fn last_error(&self) -> Option<DatabaseError> {
        self.last_error.lock().clone()
    }

    pub fn is_up(&self) -> bool {
        self.last_error.lock().is_none()
    }

    /// Resolves when a call fails while the database counted as up.
    pub async fn went_down(&self) {
        self.went_down.notified().await;
    }

    /// Sends a request through `queue`, and marks the database as down on any error but `Busy`.
    async fn call(
        &self,
        queue: &CallQueue,
        token: &str,
        json: &str,
        run_time: Duration,
        separately: bool,
    ) -> CallResult {
        let result = queue.call(token, json, run_time, separately).await;
        if let Err(error) = &result
            && !matches!(error, DatabaseError::Busy)
            && self.last_error.lock().replace(error.clone()).is_none()
        {
            self.went_down.notify_one();
        }
        result
    }

    /// Checks that the database has our schema, takes writes, and lets our role do all that a job needs.
    pub async fn check(&self) -> Result<(), DatabaseError> {
        let checking = async {
            schema::check(&self.pool).await?;
            self.claims.probe().await?;
            // The other functions are tried only before a database that counts as down is taken to be up.
            if !self.is_up() {
                self.revocations.probe().await?;
                self.confirmations.probe().await?;
                self.release_receipts(&[]).await?;
            }
            Ok(())
        };
        let checked = checking.await;
        *self.last_error.lock() = checked.clone().err();
        checked
    }

    /// Issues the claim, and voids the earlier claims that conflict with it. For each of its jobs, this returns the
    /// job's commit if it is done already. The claim is then void.
    pub async fn issue_claim(
        &self,
        claim: &Claim,
        separately: bool,
    ) -> Result<Vec<Option<CommittedTransaction>>, DatabaseError> {
        let run_time = self.run_times.of(claim.job_name());
        let answers =
            self.call(&self.claims, &claim.token, &claim.requests, run_time, separately).await?;
        claim.issued_at.get_or_init(Instant::now);
        let mut answers = by_job(answers);
        Ok(claim.jobs.iter().map(|job| answers.remove(job.own_record())?.commit).collect())
    }

    /// Revokes the claim, and returns an answer for each of its jobs. Once this call has succeeded, the claim can never
    /// commit.
    pub async fn revoke_claim(
        &self,
        claim: &Claim,
        separately: bool,
    ) -> Result<Vec<RevokeAnswer>, DatabaseError> {
        if let Some(issued_at) = claim.issued_at.get() {
            self.run_times.note(claim.job_name(), issued_at.elapsed());
        }
        let (requests, run_time) = (claim.revoke_requests(), self.run_times.of(claim.job_name()));
        let answers =
            self.call(&self.revocations, &claim.token, &requests, run_time, separately).await?;
        // A claim could have committed only if each of its rows was still in place.
        let unused = answers.iter().filter(|row| row.commit.is_none() && row.failures.is_none());
        let was_usable = unused.count() == claim.jobs.len() + claim.batch.iter().len();
        let failures = answers.iter().find_map(|row| row.failures.as_deref());
        let mut failures: HashMap<String, Box<RawValue>> =
            failures.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let mut answers = by_job(answers);
        let answer_for = |job: &JobRows| {
            let commit = answers.remove(job.own_record()).and_then(|row| row.commit);
            match (commit, failures.remove(job.own_record())) {
                (Some(commit), _) => RevokeAnswer::Committed(commit),
                (None, Some(entry)) => RevokeAnswer::Failed(entry.get().to_owned()),
                (None, None) if was_usable => RevokeAnswer::Unused,
                (None, None) => RevokeAnswer::Void,
            }
        };
        Ok(claim.jobs.iter().map(answer_for).collect())
    }

    /// Revokes whatever claim the job has, from any replica, and returns the job's commit if it is done.
    pub async fn revoke_any_claim(
        &self,
        job: &JobRows,
        separately: bool,
    ) -> Result<Option<CommittedTransaction>, DatabaseError> {
        // No claim has this token. It only pairs the request with its answer.
        let token = random_id();
        let revokes_any_claim = true;
        let request = job.revoke_request(&token, revokes_any_claim);
        let mut answers =
            self.call(&self.revocations, &token, &request, Duration::ZERO, separately).await?;
        Ok(answers.pop().and_then(|answer| answer.commit))
    }

    /// Records that the job's outputs have been sent, so that the job need only be kept for `remember`.
    pub async fn confirm(
        &self,
        job: &JobRows,
        remember: Duration,
        separately: bool,
    ) -> Result<(), DatabaseError> {
        let request = job.confirm_request(remember);
        // A confirmation gets no answer, so it needs no token.
        self.call(&self.confirmations, "", &request, Duration::ZERO, separately).await.map(drop)
    }

    /// Releases the receipts of these jobs' deliveries, which are not needed once their acks are safe.
    pub async fn release_receipts(&self, jobs: &[JobRows]) -> Result<(), DatabaseError> {
        let requests = jobs.iter().map(JobRows::receipt_release_request);
        let list = requests.collect::<serde_json::Value>().to_string();
        let statement = "SELECT leasehold.release($1::json)";
        self.pool.query(statement, &[(&list, Type::TEXT)]).await.map(drop)
    }

    /// Returns the job's commit, if the database remembers one.
    pub async fn find_commit(
        &self,
        job: &JobRows,
    ) -> Result<Option<CommittedTransaction>, DatabaseError> {
        schema::check(&self.pool).await?;
        let parameters = [(&job.records as _, Type::TEXT_ARRAY)];
        let rows = self.pool.query("SELECT * FROM leasehold.result($1)", &parameters).await?;
        Ok(rows.first().map(AnswerRow::from_row).transpose()?.and_then(|answer| answer.commit))
    }

    /// Deletes up to `max_rows` old rows of each table, and returns how many in all.
    pub async fn sweep(&self, max_rows: i32) -> Result<u64, DatabaseError> {
        let swept: i64 =
            self.pool.query_value("SELECT leasehold.sweep($1)", &[(&max_rows, Type::INT4)]).await?;
        Ok(swept.unsigned_abs())
    }

    /// Upgrades an older schema if our role may. Returns whether it has.
    pub async fn upgrade_if_allowed(&self) -> Result<bool, DatabaseError> {
        let migrating = with_connect_timeout(self.pool.settings(), self.migrate());
        Ok(schema::may_upgrade(&self.pool).await? && migrating.await?)
    }

    /// Installs or upgrades the schema. Returns false if it was up to date already.
    pub async fn migrate(&self) -> Result<bool, DatabaseError> {
        schema::migrate(self.pool.settings()).await
    }

    pub async fn server_info(&self) -> Result<ServerInfo, DatabaseError> {
        let statement = "SELECT name, setting FROM pg_settings \
                         WHERE name IN ('server_version', 'fsync', 'synchronous_commit', 'autovacuum')";
        let rows = self.pool.query(statement, &[]).await?;
        let settings = rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
        let mut settings: BTreeMap<String, String> =
            settings.collect::<Result<_, DatabaseError>>()?;
        let version = settings.remove("server_version").unwrap_or_default();
        let off = settings.into_iter().filter(|(_, value)| value == "off");
        Ok(ServerInfo { version, switched_off: off.map(|(name, _)| name).collect() })
    }

    /// Counts the jobs that committed more than an hour ago and have not been confirmed.
    pub async fn unconfirmed(&self) -> Result<i64, DatabaseError> {
        self.pool.query_value("SELECT leasehold.unconfirmed()", &[]).await
    }
}
