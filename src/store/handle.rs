//! The handle on a session, through which all else in this module reaches Redis.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use redis::aio::MultiplexedConnection;
use redis::{FromRedisValue, Script, ScriptInvocation};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::batch::Batch;
use super::durability::Durability;
use super::error::StoreError;
use super::health::Health;
use super::session::{Session, SessionRole};
use super::wire::{self, Kind};
use crate::config::{Config, RedisConfig};
use crate::job::Place;

#[derive(Clone)]
pub(crate) struct Store(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub session: Arc<Session>,
    /// Releases of locks that were dropped.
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

    /// Why Redis is not up.
    pub fn trouble(&self) -> Option<StoreError> {
        self.0.session.health.borrow().trouble()
    }

    /// It changes when writes are confirmed by a round, and when the epoch, the loss or `has_state` does.
    pub fn durability(&self) -> watch::Receiver<Durability> {
        self.0.session.durability.subscribe()
    }

    /// Why jobs that need state wait, if they do.
    pub fn loss(&self) -> Option<String> {
        self.0.session.durability.borrow().loss()
    }

    /// Has Redis's replicas asked to confirm all that has been written: at once if that `is_urgent`,
    /// and otherwise within some milliseconds.
    pub fn want_confirmation(&self, is_urgent: bool) {
        self.0.session.want_round(is_urgent);
    }

    /// Waits until Redis's replicas have all that has been answered.
    pub async fn await_replicas(&self) -> Result<(), StoreError> {
        let session = &self.0.session;
        session.await_replicas(session.connected_serial()?).await
    }

    /// How many servers are known to have the latest writes, the primary included; 0 while Redis is down.
    pub fn copies(&self) -> u32 {
        if self.connection().is_ok() {
            self.0.session.rounds.latest.borrow().copies.max(1)
        } else {
            0
        }
    }

    /// Whether a sequencer of format 1 gave this place. Places and tokens both come from Redis's clock.
    pub fn is_format_1_place(&self, place: Place) -> bool {
        place < self.0.session.migrated_at.load(Ordering::Relaxed)
    }

    pub fn reconnects(&self) -> u64 {
        self.0.session.reconnects.load(Ordering::Relaxed)
    }

    /// Resolves once Redis grants requests.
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

    pub(super) fn key(&self, name: impl std::fmt::Display) -> String {
        format!("{}{name}", self.0.session.prefix)
    }

    /// See [`Session::script`].
    pub(super) fn script<'a>(&self, script: &'a Script) -> ScriptInvocation<'a> {
        self.0.session.script(script)
    }

    pub(super) fn connection(&self) -> Result<MultiplexedConnection, StoreError> {
        self.0.session.health.borrow().connection().cloned()
    }

    /// Runs a verb of `lua/table/data.lua` that changes nothing.
    pub(super) async fn read_data<T: DeserializeOwned>(
        &self,
        verb: impl Serialize,
    ) -> Result<T, StoreError> {
        self.operate("data", verb, false).await
    }

    /// Runs any other verb of that file, and waits for Redis's replicas.
    pub(super) async fn change_data<T: DeserializeOwned>(
        &self,
        verb: impl Serialize,
    ) -> Result<T, StoreError> {
        self.operate("data", verb, true).await
    }

    /// Runs one operation of the lock table that belongs to no request. After an error it may or
    /// may not have run.
    pub(super) async fn operate<T: DeserializeOwned>(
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
        let mut batch = Batch::new(&session.prefix);
        batch.operation(&Operation { op, owner: "", fields });
        let called = session.call(batch.finish(&[]), 0, awaits_replicas).await?;
        called.reply.notices.into_iter().for_each(|notice| session.pass_on(notice));
        let answer = called.reply.answers.into_iter().next().unwrap_or_default();
        match called.unreplicated {
            Some(error) => Err(error),
            None if answer.is == Kind::Refused => Err(StoreError::Refused(answer.error)),
            None => wire::decode(&answer.record),
        }
    }

    /// Runs plain commands, away from the lock table.
    pub(super) async fn query<T: FromRedisValue>(
        &self,
        commands: &redis::Pipeline,
    ) -> Result<T, StoreError> {
        Ok(commands.query_async(&mut self.connection()?).await?)
    }
}
