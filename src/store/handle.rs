//! The handle on a session, through which all else in this module reaches Redis.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use redis::aio::MultiplexedConnection;
use redis::{FromRedisValue, Script, ScriptInvocation};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::error::StoreError;
use super::session::{Health, Session};
use crate::config::RedisConfig;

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
    pub fn open(namespace: &str, config: &RedisConfig) -> Self {
        let session = Arc::new(Session::new(namespace, config));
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

    /// Runs plain commands, away from the lock table.
    pub(super) async fn query<T: FromRedisValue>(
        &self,
        commands: &redis::Pipeline,
    ) -> Result<T, StoreError> {
        Ok(commands.query_async(&mut self.connection()?).await?)
    }
}
