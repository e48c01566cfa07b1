//! One process's connection to Redis: the task that keeps it up, calls to the lock table, and the
//! notices that come for waiting requests.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{Script, ScriptInvocation};
use tokio::sync::{RwLock, mpsc, watch};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::batch::Batch;
use super::connect::{Finder, Messages, Node, PATIENCE, Sentinels, Subscription};
use super::error::{FORMAT, StoreError};
use super::permissions;
use super::wire::{self, Answer, Reply, SCRIPT};
use crate::backoff::Backoff;
use crate::config::RedisConfig;
use crate::job::{digest, random_id};

/// How often an idle connection, and Sentinel, are checked.
const PULSE: Duration = Duration::from_millis(500);
const REPLICA_WAIT_MS: u64 = 500;
/// A larger reply takes a millisecond or more to read, so that is done on another thread.
const QUICK_REPLY: usize = 256 << 10;

#[derive(Clone)]
pub(super) enum Health {
    Connecting,
    Down(StoreError),
    /// Redis answers; with `trouble`, it grants nothing. `serial` tells connections apart.
    Connected {
        connection: MultiplexedConnection,
        serial: u64,
        trouble: Option<StoreError>,
    },
}

impl Health {
    pub fn is_up(&self) -> bool {
        matches!(self, Self::Connected { trouble: None, .. })
    }

    pub fn connection(&self) -> Result<&MultiplexedConnection, StoreError> {
        match self {
            Self::Connected { connection, .. } => Ok(connection),
            Self::Down(error) => Err(error.clone()),
            Self::Connecting => Err(StoreError::Unavailable("still connecting".to_owned())),
        }
    }

    fn serial(&self) -> Option<u64> {
        if let Self::Connected { serial, .. } = self { Some(*serial) } else { None }
    }
}

/// The reply to a call, and why some of its answers do not count.
pub(super) struct Called {
    pub reply: Reply,
    /// Too few of Redis's replicas have confirmed it.
    pub unreplicated: Option<StoreError>,
}

impl Called {
    pub fn trouble(&self) -> Option<StoreError> {
        let full = || StoreError::Unavailable("it is out of memory (maxmemory)".to_owned());
        self.reply.full.then(full).or_else(|| self.unreplicated.clone())
    }
}

pub(super) struct Session {
    pub id: String,
    pub prefix: String,
    pub config: RedisConfig,
    pub started: Instant,
    pub health: watch::Sender<Health>,
    pub reconnects: AtomicU64,
    /// Where notices go, by what stands before the last dot of their owner.
    pub listeners: Mutex<HashMap<String, mpsc::UnboundedSender<Answer>>>,
    pub listener_serial: AtomicU64,
    /// Held for reading by each call. A pulse behind a large call would take Redis for silent.
    calls: RwLock<()>,
}

impl Session {
    pub fn new(namespace: &str, config: &RedisConfig) -> Self {
        Self {
            id: digest(&[random_id().as_bytes()])[..12].to_owned(),
            prefix: format!("{{{namespace}}}:"),
            config: config.clone(),
            started: Instant::now(),
            health: watch::Sender::new(Health::Connecting),
            reconnects: AtomicU64::new(0),
            listeners: Mutex::default(),
            listener_serial: AtomicU64::new(0),
            calls: RwLock::new(()),
        }
    }

    pub fn meta_key(&self) -> String {
        format!("{}meta", self.prefix)
    }

    /// An invocation whose first key is the meta hash, and whose second never exists. While the
    /// namespace's slot moves, a Cluster refuses a call that has a missing key, so no script runs on
    /// half of the namespace.
    pub fn script<'a>(&self, script: &'a Script) -> ScriptInvocation<'a> {
        script.key(&[self.meta_key(), format!("{}never", self.prefix)])
    }

    pub async fn until(&self, condition: impl FnMut(&Health) -> bool) -> Health {
        let mut health = self.health.subscribe();
        // The sender lives in `self`, so the wait ends only with the condition.
        health.wait_for(condition).await.map_or(Health::Connecting, |health| health.clone())
    }

    pub async fn run(self: Arc<Self>) {
        let (mut backoff, mut finder) = (Backoff::reconnecting(), Finder::default());
        for serial in 0.. {
            let began = Instant::now();
            let (error, had_connected) = match self.connect(&mut finder, serial).await {
                Ok((node, subscription)) => {
                    let Err(error) = self.attend(&node, subscription).await;
                    (error, true)
                }
                Err(error) => (error, false),
            };
            self.health.send_replace(Health::Down(error.clone()));
            if had_connected {
                self.reconnects.fetch_add(1, Ordering::Relaxed);
                backoff.reset_after(began.elapsed());
            }
            if backoff.is_worth_a_warning() {
                warn!("{error}; jobs that need it wait");
            }
            sleep(backoff.next()).await;
        }
    }

    async fn connect(
        &self,
        finder: &mut Finder,
        serial: u64,
    ) -> Result<(Node, Subscription), StoreError> {
        let (node, mut connection) = finder.find(&self.config, &self.meta_key()).await?;
        permissions::check(&mut connection, &self.prefix).await?;
        let subscription = node.subscribe(&format!("{}notices:{}", self.prefix, self.id)).await?;
        let trouble = self.send(&mut connection, self.pulse(), 0).await?.trouble();
        self.health.send_replace(Health::Connected { connection, serial, trouble: None });
        self.report(serial, trouble);
        info!(host = node.address.0, port = node.address.1, "connected to Redis");
        Ok((node, subscription))
    }

    /// Looks after a connection until anything fails.
    async fn attend(
        &self,
        node: &Node,
        subscription: Subscription,
    ) -> Result<Infallible, StoreError> {
        let given_up = async {
            loop {
                self.until(|health| health.serial().is_none()).await.connection()?;
            }
        };
        tokio::select! {
            failed = given_up => failed,
            failed = self.keep_pulsing() => failed,
            failed = self.pass_on_notices(subscription.messages) => failed,
            failed = keep_alive(subscription.connection) => failed,
            failed = self.follow_sentinels(node) => failed,
        }
    }

    fn pulse(&self) -> Vec<u8> {
        Batch::new(&self.prefix).finish(&[])
    }

    async fn keep_pulsing(&self) -> Result<Infallible, StoreError> {
        loop {
            sleep(PULSE).await;
            if self.calls.try_write().is_ok() {
                self.call(self.pulse(), 0).await?;
            }
        }
    }

    /// Runs a batch. After an error it may or may not have run, and the connection is replaced.
    /// `state_bound` is the most state that one job may be granted.
    pub async fn call(&self, batch: Vec<u8>, state_bound: usize) -> Result<Called, StoreError> {
        let _calling = self.calls.read().await;
        let (mut connection, serial) = {
            let health = self.health.borrow();
            (health.connection()?.clone(), health.serial())
        };
        let called = tokio::select! {
            biased;
            called = self.send(&mut connection, batch, state_bound) => called,
            _ = self.until(|health| health.serial() != serial) => {
                return Err(StoreError::Unavailable("the connection was lost".to_owned()));
            }
        };
        match &called {
            Ok(called) => self.report(serial.unwrap_or_default(), called.trouble()),
            Err(error) => drop(self.health.send_if_modified(|health| {
                let is_current = health.serial() == serial;
                if is_current {
                    *health = Health::Down(error.clone());
                }
                is_current
            })),
        }
        called
    }

    async fn send(
        &self,
        connection: &mut MultiplexedConnection,
        batch: Vec<u8>,
        state_bound: usize,
    ) -> Result<Called, StoreError> {
        connection.set_response_timeout(PATIENCE * (1 + (batch.len() >> 20)) as u32);
        let mut script = SCRIPT.key(self.meta_key());
        script.arg(FORMAT).arg(&self.id).arg(state_bound).arg(batch);
        let packed: Vec<u8> = script.invoke_async(connection).await?;
        let reply = if packed.len() <= QUICK_REPLY {
            wire::decode(&packed)?
        } else {
            let decoding = tokio::task::spawn_blocking(move || wire::decode(&packed));
            decoding.await.map_err(|cause| StoreError::Unavailable(cause.to_string()))??
        };
        Ok(Called { reply, unreplicated: self.wait_for_replicas(connection).await? })
    }

    /// Every call writes, so this covers all that its answers rest on. Returns the shortfall, if any.
    pub async fn wait_for_replicas(
        &self,
        connection: &mut MultiplexedConnection,
    ) -> Result<Option<StoreError>, StoreError> {
        let wanted = self.config.wait_for_replicas;
        if wanted == 0 {
            return Ok(None);
        }
        let reached: u32 =
            redis::cmd("WAIT").arg(wanted).arg(REPLICA_WAIT_MS).query_async(connection).await?;
        let problem = || {
            format!(
                "only {reached} of redis.wait_for_replicas = {wanted} replicas confirm its writes"
            )
        };
        Ok((reached < wanted.into()).then(|| StoreError::Unavailable(problem())))
    }

    fn report(&self, serial: u64, trouble: Option<StoreError>) {
        self.health.send_if_modified(|health| match health {
            Health::Connected { serial: current, trouble: old, .. }
                if *current == serial && old.is_some() != trouble.is_some() =>
            {
                if let Some(trouble) = &trouble {
                    warn!("{trouble}; jobs that need it wait");
                }
                *old = trouble;
                true
            }
            _ => false,
        });
    }

    async fn pass_on_notices(&self, mut messages: Messages) -> Result<Infallible, StoreError> {
        loop {
            let notices: Vec<Answer> = wire::decode(&messages.next().await?)?;
            notices.into_iter().for_each(|notice| self.pass_on(notice));
        }
    }

    pub fn pass_on(&self, notice: Answer) {
        let (name, _) = notice.owner.rsplit_once('.').unwrap_or_default();
        if let Some(listener) = self.listeners.lock().get(name) {
            let _ = listener.send(notice);
        }
    }

    /// An old primary can go on taking writes for a while, so only Sentinel can tell us to leave it.
    async fn follow_sentinels(&self, node: &Node) -> Result<Infallible, StoreError> {
        let Some(config) = &self.config.sentinel else { return std::future::pending().await };
        let mut sentinels = Sentinels::new(config, &self.config.tls);
        loop {
            sleep(PULSE).await;
            if let Ok((host, port)) = sentinels.primary().await
                && (&host, port) != (&node.address.0, node.address.1)
            {
                return Err(StoreError::Unavailable(format!(
                    "Sentinel has made {host}:{port} the primary"
                )));
            }
        }
    }
}

async fn keep_alive(mut subscriber: MultiplexedConnection) -> Result<Infallible, StoreError> {
    loop {
        sleep(PATIENCE).await;
        redis::cmd("PING").exec_async(&mut subscriber).await?;
    }
}
