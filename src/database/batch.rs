//! Sending the requests that are ready in one statement. One batch of a kind is under way at a time,
//! so an idle daemon pays no delay, and a busy one a fraction of a transaction for each job.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::sleep;
use tokio_postgres::Row;
use tokio_postgres::types::Type;

use super::claim::Commit;
use super::connect::Connections;
use super::error::DatabaseError;

/// A batch closes at about a thousand jobs, or ten thousand keys, so that it stays quick.
const MAX_BYTES: usize = 256 << 10;
/// A request that goes alone may wait for a lock, and those must not take every connection.
const MAX_ALONE: usize = 2;

/// A row of the type `leasehold.answer`.
pub(super) struct Answer {
    token: String,
    /// Set if the job is done.
    pub commit: Option<Commit>,
}

impl Answer {
    pub fn from_row(row: &Row) -> Result<Self, DatabaseError> {
        let commit = match row.try_get("idempotency_key")? {
            Some(idempotency_key) => Some(Commit {
                idempotency_key,
                outputs: row.try_get("outputs")?,
                is_autocommit: row.try_get("is_autocommit")?,
                is_expired: row.try_get("is_expired")?,
            }),
            None => None,
        };
        Ok(Self { token: row.try_get("token")?, commit })
    }
}

type Answered = Result<Option<Answer>, DatabaseError>;

struct Request {
    token: String,
    json: String,
    reply: oneshot::Sender<Answered>,
}

/// The calls of one function of the schema.
pub(super) struct Batches {
    function: Function,
    requests: mpsc::UnboundedSender<Request>,
    alone: Arc<Semaphore>,
}

#[derive(Clone)]
struct Function {
    connections: Connections,
    statement: Arc<str>,
}

impl Batches {
    /// A request waits for up to `linger` for others to join it.
    pub fn start(connections: &Connections, function: &str, linger: Duration) -> Self {
        let statement = format!("SELECT * FROM leasehold.{function}($1::json)").into();
        let function = Function { connections: connections.clone(), statement };
        let (requests, waiting) = mpsc::unbounded_channel();
        tokio::spawn(function.clone().serve(waiting, linger));
        Self { function, requests, alone: Arc::new(Semaphore::new(MAX_ALONE)) }
    }

    /// Returns the answer that has the request's `token`, if there is one. A batch that meets a
    /// locked row fails whole, so each of its requests is then sent alone. `alone` starts with that.
    pub async fn call(&self, token: &str, json: &str, alone: bool) -> Answered {
        if !alone {
            let (reply, answered) = oneshot::channel();
            let _ = self.requests.send(Request { token: token.into(), json: json.into(), reply });
            match answered.await {
                Ok(Err(DatabaseError::Busy)) | Err(_) => {}
                Ok(answered) => return answered,
            }
        }
        let _turn = self.alone.acquire().await;
        Ok(self.function.call(&[json]).await?.pop())
    }

    /// Calls the function with no request, which shows whether we may.
    pub async fn probe(&self) -> Result<(), DatabaseError> {
        self.function.call(&[]).await.map(drop)
    }
}

impl Function {
    async fn call(&self, requests: &[&str]) -> Result<Vec<Answer>, DatabaseError> {
        let list = format!("[{}]", requests.join(","));
        let rows = self.connections.query(&self.statement, &[(&list, Type::TEXT)]).await?;
        rows.iter().map(Answer::from_row).collect()
    }

    /// Ends when the `Batches` is dropped.
    async fn serve(self, mut waiting: mpsc::UnboundedReceiver<Request>, linger: Duration) {
        while let Some(first) = waiting.recv().await {
            if !linger.is_zero() {
                sleep(linger).await;
            }
            let (mut bytes, mut batch) = (first.json.len(), vec![first]);
            while bytes < MAX_BYTES
                && let Ok(next) = waiting.try_recv()
            {
                bytes += next.json.len();
                batch.push(next);
            }
            // A claim that nobody waits for would only void those of others.
            batch.retain(|request| !request.reply.is_closed());
            let requests: Vec<_> = batch.iter().map(|request| request.json.as_str()).collect();
            let mut answers = self.call(&requests).await;
            for Request { token, reply, .. } in batch {
                let own = answers.as_mut().map_err(|error| error.clone()).map(|answers| {
                    let at = answers.iter().position(|answer| answer.token == token);
                    at.map(|at| answers.remove(at))
                });
                let _ = reply.send(own);
            }
        }
    }
}
