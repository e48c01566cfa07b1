//! [`Store`], the handle on a session with Redis.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use jiff::Timestamp;
use redis::aio::MultiplexedConnection;
use redis::{FromRedisValue, Script, ScriptInvocation};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::durability::position::Durability;
use super::error::StoreError;
use super::script::call::ScriptCall;
use super::script::reply::{AnswerKind, decode};
use super::session::health::Health;
use super::session::{Session, SessionRole, UNUSED_STATE_BOUND};
use crate::config::{Config, RedisConfig};
use crate::job::Place;

/// A session with Redis. Clones share the session, which ends with the last of them.
#[derive(Clone)]
pub(crate) struct Store(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub session: Arc<Session>,
    /// The tasks that release the locks of dropped requests.
    pub releases: TaskTracker,
    pub runtime: tokio::runtime::Handle,
    _task: AbortOnDropHandle<()>,
}

impl Store {
    /// Starts connecting, and keeps reconnecting for as long as the store lives.
    pub fn open(config: &Config, redis: &RedisConfig, role: SessionRole) -> Self {
        let session = Arc::new(Session::new(config, redis, role));
        let task = AbortOnDropHandle::new(tokio::spawn(session.clone().run()));
        let releases = TaskTracker::new();
        // A closed tracker still takes tasks, and only a closed one lets `wait` return.
        releases.close();
        Self(Arc::new(Inner {
            session,
            releases,
            runtime: tokio::runtime::Handle::current(),
            _task: task,
        }))
    }

    pub fn session_id(&self) -> &str {
        &self.0.session.id
    }

    pub fn is_up(&self) -> bool {
        self.0.session.health.borrow().is_up()
    }

    pub fn trouble(&self) -> Option<StoreError> {
        self.0.session.health.borrow().trouble()
    }

    /// Wakes when Redis's replicas confirm writes, when the epoch changes, when a loss of data begins or ends, and
    /// when the namespace first holds state.
    pub fn durability(&self) -> watch::Receiver<Durability> {
        self.0.session.durability.subscribe()
    }

    /// If Redis has lost data, returns the text that says why jobs that need state wait.
    pub fn loss(&self) -> Option<String> {
        self.0.session.durability.borrow().loss()
    }

    /// Asks Redis's replicas to confirm all writes so far: at once if `is_urgent`, and otherwise within
    /// some milliseconds.
    pub fn want_confirmation(&self, is_urgent: bool) {
        let checks = &self.0.session.checks;
        if is_urgent { &checks.wanted_now } else { &checks.wanted_soon }.notify_one();
    }

    /// Waits until Redis's replicas have every write that Redis has answered so far.
    pub async fn await_replicas(&self) -> Result<(), StoreError> {
        let session = &self.0.session;
        session.await_replicas(session.connected_serial()?).await
    }

    /// Counts the servers that are known to have the latest writes, the primary included. The count is
    /// 0 while Redis is down.
    pub fn copies(&self) -> u32 {
        if self.connection().is_ok() {
            self.0.session.checks.latest.borrow().copies.max(1)
        } else {
            0
        }
    }

    /// Whether a sequencer of format 1 gave out this place. A place can be compared with the token of the migration, as
    /// both come from Redis's clock.
    pub fn is_format_1_place(&self, place: Place) -> bool {
        place < self.0.session.migrated_at.load(Ordering::Relaxed)
    }

    pub fn reconnects(&self) -> u64 {
        self.0.session.reconnects.load(Ordering::Relaxed)
    }

    /// Resolves once Redis grants lock requests.
    pub async fn up(&self) {
        self.0.session.until(Health::is_up).await;
    }

    /// Waits for the first attempt to connect, then tells whether Redis answers.
    pub async fn check(&self) -> Result<(), StoreError> {
        let has_tried = |health: &Health| !matches!(health, Health::Connecting);
        self.0.session.until(has_tried).await.connection().map(drop)
    }

    /// Resolves if the namespace turns out to be stored in a format that we do not know.
    pub async fn incompatible(&self) -> Result<(), StoreError> {
        let is_unknown = |health: &Health| matches!(health, Health::Down(StoreError::Format(_)));
        self.0.session.until(is_unknown).await.connection().map(drop)
    }

    /// Resolves once the locks that were dropped have been released.
    pub async fn flush(&self) {
        self.0.releases.wait().await;
    }

    /// The full name of one of the namespace's Redis keys.
    pub(super) fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}{name}", self.0.session.prefix)
    }

    pub(super) fn script<'a>(&self, script: &'a Script) -> ScriptInvocation<'a> {
        self.0.session.script(script)
    }

    pub(super) fn connection(&self) -> Result<MultiplexedConnection, StoreError> {
        self.0.session.health.borrow().connection().cloned()
    }

    /// Runs a verb of `data.lua` that changes nothing.
    pub(super) async fn read_data<T: DeserializeOwned>(
        &self,
        verb: impl Serialize,
    ) -> Result<T, StoreError> {
        let awaits_replicas = false;
        self.run_operation("data", verb, awaits_replicas).await
    }

    /// Runs a verb of `data.lua` that may write, and waits for Redis's replicas.
    pub(super) async fn change_data<T: DeserializeOwned>(
        &self,
        verb: impl Serialize,
    ) -> Result<T, StoreError> {
        let awaits_replicas = true;
        self.run_operation("data", verb, awaits_replicas).await
    }

    /// Runs one operation of the lock table that belongs to no lock request. After an error the
    /// operation may or may not have run.
    pub(super) async fn run_operation<T: DeserializeOwned>(
        &self,
        op: &'static str,
        fields: impl Serialize,
        awaits_replicas: bool,
    ) -> Result<T, StoreError> {
        #[derive(Serialize)]
        struct Operation<F> {
            op: &'static str,
            owner: &'static str,
            #[serde(flatten)]
            fields: F,
        }

        let session = &self.0.session;
        let mut call = ScriptCall::new(&session.prefix);
        call.operation(&Operation { op, owner: "", fields });
        let result = session.call(call.finish(&[]), UNUSED_STATE_BOUND, awaits_replicas).await?;
        result.reply.notices.into_iter().for_each(|notice| session.route_notice(notice));
        let answer = result.reply.answers.into_iter().next().unwrap_or_default();
        match result.unreplicated {
            Some(error) => Err(error),
            None if answer.is == AnswerKind::Refused => Err(StoreError::Refused(answer.error)),
            None => decode(&answer.result),
        }
    }

    /// Runs plain Redis commands, outside any script.
    pub(super) async fn query<T: FromRedisValue>(
        &self,
        commands: &redis::Pipeline,
    ) -> Result<T, StoreError> {
        Ok(commands.query_async(&mut self.connection()?).await?)
    }

    /// Runs a pipeline that has one command.
    pub(super) async fn query_one<T: FromRedisValue>(
        &self,
        command: &redis::Pipeline,
    ) -> Result<T, StoreError> {
        self.query(command).await.map(|(answer,)| answer)
    }

    /// Reads all members of one of the namespace's sorted sets.
    pub(super) async fn members(&self, set: &str) -> Result<Vec<String>, StoreError> {
        self.query_one(redis::pipe().zrange(self.key(set), 0, -1)).await
    }

    /// Reads Redis's clock, which all replicas and all expiry go by.
    pub async fn now(&self) -> Result<Timestamp, StoreError> {
        let (seconds, micros): (i64, i32) = self.query_one(redis::pipe().cmd("TIME")).await?;
        Timestamp::new(seconds, micros.saturating_mul(1000))
            .map_err(|cause| StoreError::Malformed(cause.to_string()))
    }

    pub(super) async fn now_ms(&self) -> Result<u64, StoreError> {
        Ok(self.now().await?.as_millisecond() as u64)
    }
}
