//! Redis: the lock table, state, records and the fleet's notes. No other module knows `redis`.
//!
//! A [`Store`] is one session. All its lock operations go through one task, which sends whatever is
//! ready as a single script call (`lua/`), so under load a job costs a fraction of a round trip.
//! Every operation is safe to repeat, because a call that timed out may have run.

mod connect;
mod fleet;
mod lease;
mod listing;
mod marks;
mod operator;
mod record;
mod report;
mod request;
mod session;
mod state;
#[cfg(test)]
mod tests;
mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use redis::FromRedisValue;
use redis::aio::MultiplexedConnection;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::config::{RedisConfig, UnreadableFile};
use crate::job::{digest, random_id};
pub(crate) use fleet::{Orders, job_label};
pub(crate) use lease::{Commit, Committed, Lease};
pub(crate) use listing::{ListedLock, LockKind, Party};
pub(crate) use operator::{CANCEL_LIFE, Cancel, MAX_CANCELS, Order, Ordered, Standing};
pub(crate) use record::{Outputs, record_name};
pub(crate) use report::{JobReport, Report, RunningJob};
pub(crate) use request::{Claim, Limit, Status};
use session::{Call, Session};
use wire::{Answer, Operation};

/// The version of the layout of Redis keys.
const FORMAT: &str = "1";

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum StoreError {
    /// The call may or may not have run.
    #[error("Redis is not available: {0}")]
    Unavailable(String),
    #[error(
        "this namespace is stored in format {0}, and this version knows only format {FORMAT}; upgrade leasehold"
    )]
    Format(String),
    #[error("Redis holds something unexpected: {0}")]
    Malformed(String),
}

impl From<redis::RedisError> for StoreError {
    fn from(error: redis::RedisError) -> Self {
        match error.code() {
            Some("FORMAT") => Self::Format(error.detail().unwrap_or_default().to_owned()),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<UnreadableFile> for StoreError {
    fn from(error: UnreadableFile) -> Self {
        Self::Unavailable(error.to_string())
    }
}

#[derive(Clone)]
enum Health {
    Connecting,
    Down(StoreError),
    /// Redis answers; with `trouble`, it grants nothing.
    Connected {
        connection: MultiplexedConnection,
        trouble: Option<StoreError>,
    },
}

impl Health {
    fn is_up(&self) -> bool {
        matches!(self, Self::Connected { trouble: None, .. })
    }

    fn connection(&self) -> Result<&MultiplexedConnection, StoreError> {
        match self {
            Self::Connected { connection, .. } => Ok(connection),
            Self::Down(error) => Err(error.clone()),
            Self::Connecting => Err(StoreError::Unavailable("still connecting".to_owned())),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Store(Arc<Inner>);

struct Inner {
    session: Arc<Session>,
    calls: mpsc::UnboundedSender<Call>,
    serial: AtomicU64,
    _task: AbortOnDropHandle<()>,
}

impl Store {
    /// Starts connecting, and keeps reconnecting for as long as the store lives.
    pub fn open(namespace: &str, config: &RedisConfig) -> Self {
        let session = Arc::new(Session {
            id: digest(&[random_id().as_bytes()])[..12].to_owned(),
            prefix: format!("{{{namespace}}}:"),
            config: config.clone(),
            started: tokio::time::Instant::now(),
            health: watch::Sender::new(Health::Connecting),
            mailboxes: Default::default(),
            reconnects: AtomicU64::new(0),
        });
        let (calls, queue) = mpsc::unbounded_channel();
        let task = AbortOnDropHandle::new(tokio::spawn(session.clone().run(queue)));
        Self(Arc::new(Inner { session, calls, serial: AtomicU64::new(0), _task: task }))
    }

    pub fn session_id(&self) -> &str {
        &self.0.session.id
    }

    pub fn is_up(&self) -> bool {
        self.0.session.health.borrow().is_up()
    }

    pub fn reconnects(&self) -> u64 {
        self.0.session.reconnects.load(Ordering::Relaxed)
    }

    /// Resolves once Redis grants requests.
    pub async fn up(&self) {
        self.until(Health::is_up).await;
    }

    /// Waits for the first attempt to connect, then tells whether Redis answers.
    pub async fn check(&self) -> Result<(), StoreError> {
        self.until(|health| !matches!(health, Health::Connecting)).await.connection().map(drop)
    }

    /// Resolves if the namespace turns out to be stored in a format that we do not know.
    pub async fn incompatible(&self) -> Result<(), StoreError> {
        self.until(|health| matches!(health, Health::Down(StoreError::Format(_))))
            .await
            .connection()
            .map(drop)
    }

    /// Resolves once all operations sent so far, releases included, have been answered.
    pub async fn flush(&self) {
        let _ = self.call(&Operation::Release { owner: &self.new_owner() }).await;
    }

    async fn connected(&self) {
        self.until(|health| matches!(health, Health::Connected { .. })).await;
    }

    async fn until(&self, condition: impl FnMut(&Health) -> bool) -> Health {
        let mut health = self.0.session.health.subscribe();
        // The sender lives in `self`, so the wait ends only with the condition.
        health.wait_for(condition).await.map_or(Health::Connecting, |health| health.clone())
    }

    fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}{name}", self.0.session.prefix)
    }

    fn new_owner(&self) -> Arc<str> {
        format!("{}.{:x}", self.session_id(), self.0.serial.fetch_add(1, Ordering::Relaxed)).into()
    }

    /// Runs a lock operation in the next batch.
    async fn call(&self, operation: &Operation<'_>) -> Result<Answer, StoreError> {
        self.0.session.health.borrow().connection()?;
        let (reply, answer) = oneshot::channel();
        self.send(operation, Some(reply));
        answer
            .await
            .unwrap_or_else(|_| Err(StoreError::Unavailable("the connection was lost".to_owned())))
    }

    fn send(&self, operation: &Operation<'_>, reply: Option<session::Reply>) {
        // If the session's task has ended, so has the runtime.
        let _ = self.0.calls.send(Call { operation: operation.encode(), reply });
    }

    fn connection(&self) -> Result<MultiplexedConnection, StoreError> {
        self.0.session.health.borrow().connection().cloned()
    }

    /// Runs plain commands, away from the lock table.
    async fn query<T: FromRedisValue>(&self, commands: &redis::Pipeline) -> Result<T, StoreError> {
        Ok(commands.query_async(&mut self.connection()?).await?)
    }
}
