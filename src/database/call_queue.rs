//! Combines the waiting requests for one SQL function into one statement. Only one combined
//! statement for each function is under way at a time, so an idle daemon pays no delay, and a busy
//! one pays a fraction of a transaction for each job.
//!
//! A *token* here is a text that a request carries and its answer repeats, such as the random token of a claim.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{Instant, sleep};
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::claim::CommittedTransaction;
use super::error::DatabaseError;
use super::pacing::pause_after;
use super::pool::ConnectionPool;

/// A statement takes no more requests past this size, so that it stays quick. The size is about a
/// thousand jobs, or ten thousand keys.
const MAX_STATEMENT_BYTES: usize = 256 << 10;
/// How many requests may be sent separately at once. Such a request may wait for a row lock, and
/// waiting requests must not take every connection.
const MAX_SEPARATE_CALLS: usize = 2;

/// A row of the type `leasehold.answer`.
pub(super) struct AnswerRow {
    token: String,
    /// The name of the job's own record, or of the batch's row.
    pub job: String,
    /// The job's commit, if the job is done.
    pub commit: Option<CommittedTransaction>,
    /// For a batch that has committed with failures, a JSON object that has each failure by its job.
    pub failures: Option<String>,
}

impl AnswerRow {
    pub fn from_row(row: &Row) -> Result<Self, DatabaseError> {
        let (token, job, outputs) =
            (row.try_get("token")?, row.try_get("job")?, row.try_get("outputs")?);
        let Some(idempotency_key) = row.try_get("idempotency_key")? else {
            return Ok(Self { token, job, commit: None, failures: outputs });
        };
        let commit = CommittedTransaction {
            idempotency_key,
            outputs,
            is_autocommit: row.try_get("is_autocommit")?,
            is_expired: row.try_get("is_expired")?,
            is_confirmed: row.try_get("is_confirmed")?,
            awaits_sender: row.try_get("awaits_sender")?,
        };
        Ok(Self { token, job, commit: Some(commit), failures: None })
    }
}

pub(super) type CallResult = Result<Vec<AnswerRow>, DatabaseError>;

struct Request {
    token: String,
    json: String,
    run_time: Duration,
    reply: oneshot::Sender<CallResult>,
}

/// The queue of requests for one SQL function of the schema.
pub(super) struct CallQueue {
    function: SqlFunction,
    requests: mpsc::UnboundedSender<Request>,
    separate_permits: Arc<Semaphore>,
}

/// A function of the schema that takes a JSON list of requests, and returns answer rows.
#[derive(Clone)]
struct SqlFunction {
    pool: ConnectionPool,
    statement: Arc<str>,
}

impl CallQueue {
    /// Starts the task that sends the requests. Each statement waits for `linger`, so that more requests
    /// join it. While the queue is busy it also waits as `pause_after` says.
    pub fn start(pool: &ConnectionPool, function: &str, linger: Duration) -> Self {
        let statement = format!("SELECT * FROM leasehold.{function}($1::json)").into();
        let function = SqlFunction { pool: pool.clone(), statement };
        let (requests, waiting) = mpsc::unbounded_channel();
        tokio::spawn(function.clone().send_queued(waiting, linger));
        Self { function, requests, separate_permits: Arc::new(Semaphore::new(MAX_SEPARATE_CALLS)) }
    }

    /// Sends `json`, which is one request or several with commas between them, and returns the answers that have its
    /// `token`. Any statement, combined or not, waits for a locked row until the SQL function's `lock_timeout`, and then fails whole with `Busy`. Each
    /// request of a combined one is then sent separately, so that only those with a locked row fail. With `separately`,
    /// the request is sent so from the start. `run_time` is how long the job's handler usually takes.
    pub async fn call(
        &self,
        token: &str,
        json: &str,
        run_time: Duration,
        separately: bool,
    ) -> CallResult {
        if !separately {
            let (reply, receiver) = oneshot::channel();
            let _ = self.requests.send(Request {
                token: token.into(),
                json: json.into(),
                run_time,
                reply,
            });
            match receiver.await {
                Ok(Err(DatabaseError::Busy)) | Err(_) => {}
                Ok(result) => return result,
            }
        }
        let _permit = self.separate_permits.acquire().await;
        self.function.call(&[json]).await
    }

    /// Calls the function with no request, which shows whether our role may call it.
    pub async fn probe(&self) -> Result<(), DatabaseError> {
        self.function.call(&[]).await.map(drop)
    }
}

impl SqlFunction {
    async fn call(&self, requests: &[&str]) -> Result<Vec<AnswerRow>, DatabaseError> {
        let list = format!("[{}]", requests.join(","));
        let rows = self.pool.query(&self.statement, &[(&list, Type::TEXT)]).await?;
        rows.iter().map(AnswerRow::from_row).collect()
    }

    /// Sends the queued requests, until the `CallQueue` is dropped.
    async fn send_queued(self, mut waiting: mpsc::UnboundedReceiver<Request>, linger: Duration) {
        while let Some(first) = waiting.recv().await {
            if !linger.is_zero() {
                sleep(linger).await;
            }
            let mut bytes = first.json.len();
            let mut combined = vec![first];
            while bytes < MAX_STATEMENT_BYTES
                && let Ok(next) = waiting.try_recv()
            {
                bytes += next.json.len();
                combined.push(next);
            }
            // A new claim voids the job's earlier ones, so one that nobody waits for would only do harm.
            combined.retain(|request| !request.reply.is_closed());
            let requests: Vec<_> = combined.iter().map(|request| request.json.as_str()).collect();
            let (began, served) = (Instant::now(), requests.len());
            let run_time = combined.iter().map(|it| it.run_time).min().unwrap_or_default();
            let mut answers = self.call(&requests).await;
            for Request { token, reply, .. } in combined {
                let own = match &mut answers {
                    Ok(answers) => {
                        Ok(answers.extract_if(.., |answer| answer.token == token).collect())
                    }
                    Err(error) => Err(error.clone()),
                };
                let _ = reply.send(own);
            }
            // A backlog that fills whole statements has nothing to gain from a pause.
            if bytes < MAX_STATEMENT_BYTES
                && let Some(pause) = pause_after(began.elapsed(), served, waiting.len(), run_time)
            {
                sleep(pause).await;
            }
        }
    }
}
