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
use super::connect::{Finder, Messages, Node, RESPONSE_TIMEOUT, Sentinels, Subscription};
use super::durability::{Durability, Position, Summary};
use super::error::{FORMAT, StoreError};
use super::health::Health;
use super::receipt::Updates;
use super::replication::Rounds;
use super::scripts::{JOIN, TABLE};
use super::wire::{self, Answer, Granting, Reply, milliseconds};
use super::{permissions, server};
use crate::backoff::Backoff;
use crate::config::{Config, RedisConfig};
use crate::job::{digest, random_id};

/// How often an idle connection, and Sentinel, are checked.
pub(super) const PULSE: Duration = Duration::from_millis(500);
/// A larger reply takes a millisecond or more to read, so that is done on another thread.
const QUICK_REPLY: usize = 256 << 10;

/// Whose session it is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SessionRole {
    Replica,
    /// It never migrates a namespace, as that stops the replicas of the last release.
    Client,
}

/// The reply to a call, and why some of its answers do not count.
pub(super) struct Called {
    pub reply: Reply,
    /// Too few of Redis's replicas have confirmed it.
    pub unreplicated: Option<StoreError>,
}

impl Called {
    pub fn trouble(&self) -> Option<StoreError> {
        self.reply.granting.trouble().or_else(|| self.unreplicated.clone())
    }
}

pub(super) struct Session {
    pub id: String,
    pub prefix: String,
    pub config: RedisConfig,
    role: SessionRole,
    /// In milliseconds: of the config, and of any request since.
    pub longest_lease: AtomicU64,
    /// The token at which the namespace was migrated from format 1, or 0.
    pub migrated_at: AtomicU64,
    pub started: Instant,
    pub health: watch::Sender<Health>,
    pub durability: watch::Sender<Durability>,
    pub rounds: Rounds,
    pub receipts: Updates,
    pub reconnects: AtomicU64,
    /// Where notices go, by what stands before the last dot of their owner.
    pub listeners: Mutex<HashMap<String, mpsc::UnboundedSender<Answer>>>,
    pub listener_serial: AtomicU64,
    /// Held for reading by each call. A pulse behind a large call would take Redis for silent.
    calls: RwLock<()>,
}

impl Session {
    pub fn new(config: &Config, redis: &RedisConfig, role: SessionRole) -> Self {
        let leases = config.jobs.values().map(|job| job.lease());
        Self {
            id: digest(&[random_id().as_bytes()])[..12].to_owned(),
            prefix: format!("{{{}}}:", config.namespace),
            config: redis.clone(),
            role,
            longest_lease: milliseconds(leases.fold(*config.locks.lease, Duration::max)).into(),
            migrated_at: AtomicU64::new(0),
            started: Instant::now(),
            health: watch::Sender::new(Health::Connecting),
            durability: watch::Sender::default(),
            rounds: Rounds::default(),
            receipts: Updates::default(),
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

    pub fn connected_serial(&self) -> Result<Option<u64>, StoreError> {
        let health = self.health.borrow();
        health.connection().map(|_| health.serial())
    }

    /// Resolves once the connection with this serial is given up.
    pub async fn until_replaced(&self, serial: Option<u64>) -> StoreError {
        self.until(|health| health.serial() != serial).await;
        StoreError::Unavailable("the connection was lost".to_owned())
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
                warn_of(&error);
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
        self.rounds.forget_connection();
        self.join(&mut connection).await?;
        self.repair_receipts(&mut connection).await?;
        let granting = self.send(&mut connection, self.pulse(), 0).await?.granting;
        self.health.send_replace(Health::Connected {
            connection,
            serial,
            granting,
            shortfall: None,
        });
        info!(host = node.address.0, port = node.address.1, "connected to Redis");
        granting.trouble().iter().for_each(warn_of);
        Ok((node, subscription))
    }

    /// Runs `lua/join.lua`.
    async fn join(&self, connection: &mut MultiplexedConnection) -> Result<(), StoreError> {
        #[derive(serde::Serialize)]
        struct Caller {
            seen: Position,
            commit: Position,
            has_state: bool,
            epochs: Vec<u64>,
            longest_lease: u64,
            is_replica: bool,
            is_durable: bool,
        }

        let known = self.durability.borrow().clone();
        let caller = Caller {
            seen: known.seen,
            commit: known.commit,
            has_state: known.has_state(),
            epochs: known.known_epochs(),
            longest_lease: self.longest_lease.load(Ordering::Relaxed),
            is_replica: self.role == SessionRole::Replica,
            is_durable: server::is_durable(connection).await?,
        };
        let mut script = self.script(&JOIN);
        script.arg((FORMAT, &self.id, 0)).arg(rmp_serde::to_vec_named(&caller).unwrap_or_default());
        let (summary, last_tokens, migrated_at) =
            wire::decode(&script.invoke_async::<Vec<u8>>(connection).await?)?;
        self.migrated_at.store(migrated_at, Ordering::Relaxed);
        self.durability.send_modify(|durability| durability.note_join(&summary, last_tokens));
        Ok(())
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
            failed = self.keep_replicating(node) => failed,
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
            // Each call takes a migration one step further.
            let is_migrating = matches!(
                *self.health.borrow(),
                Health::Connected { granting: Granting::Migrating, .. }
            );
            if !is_migrating {
                sleep(PULSE).await;
            }
            if is_migrating || self.calls.try_write().is_ok() {
                self.call(self.pulse(), 0, false).await?;
            }
        }
    }

    /// Runs a batch. After an error it may or may not have run, and the connection is replaced.
    /// `state_bound` is the most state that one job may be granted.
    pub async fn call(
        &self,
        batch: Vec<u8>,
        state_bound: usize,
        awaits_replicas: bool,
    ) -> Result<Called, StoreError> {
        let calling = self.calls.read().await;
        let (mut connection, serial) = {
            let health = self.health.borrow();
            (health.connection()?.clone(), health.serial())
        };
        let sent = tokio::select! {
            biased;
            sent = self.send(&mut connection, batch, state_bound) => sent,
            error = self.until_replaced(serial) => return Err(error),
        };
        drop(calling);
        self.health.send_if_modified(|health| match (&sent, health) {
            (_, health) if health.serial() != serial => false,
            (Ok(reply), Health::Connected { granting, .. }) => {
                let is_changed = std::mem::replace(granting, reply.granting) != reply.granting;
                reply.granting.trouble().filter(|_| is_changed).iter().for_each(warn_of);
                is_changed
            }
            (Ok(_), _) => false,
            (Err(error), health) => {
                *health = Health::Down(error.clone());
                true
            }
        });
        let reply = sent?;
        let unreplicated =
            if awaits_replicas { self.await_replicas(serial).await.err() } else { None };
        Ok(Called { reply, unreplicated })
    }

    async fn send(
        &self,
        connection: &mut MultiplexedConnection,
        batch: Vec<u8>,
        state_bound: usize,
    ) -> Result<Reply, StoreError> {
        connection.set_response_timeout(RESPONSE_TIMEOUT * (1 + (batch.len() >> 20)) as u32);
        let (mut script, seen) = (self.script(&TABLE), self.durability.borrow().seen);
        script.arg((FORMAT, &self.id, state_bound)).arg(batch).arg((seen.epoch, seen.token));
        let packed: Vec<u8> = script.invoke_async(connection).await?;
        let reply: Reply = if packed.len() <= QUICK_REPLY {
            wire::decode(&packed)?
        } else {
            let decoding = tokio::task::spawn_blocking(move || wire::decode(&packed));
            decoding.await.map_err(|cause| StoreError::Unavailable(cause.to_string()))??
        };
        self.note_answer(&reply.summary, self.is_confirmed_at_once());
        Ok(reply)
    }

    /// Wakes those who watch the durability only for news: a mere new position is none.
    pub fn note_answer(&self, summary: &Summary, is_confirmed: bool) {
        self.durability.send_if_modified(|durability| {
            let before = (durability.is_lost(), durability.has_state());
            durability.note_answer(summary);
            if is_confirmed {
                durability.note_confirmation(summary);
            }
            before != (durability.is_lost(), durability.has_state())
        });
    }

    pub fn note_shortfall(&self, now: Option<StoreError>) {
        self.health.send_if_modified(|health| match health {
            Health::Connected { shortfall, .. } if *shortfall != now => {
                now.iter().for_each(warn_of);
                *shortfall = now;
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

fn warn_of(trouble: &StoreError) {
    warn!("{trouble}; jobs that need it wait");
}

async fn keep_alive(mut subscriber: MultiplexedConnection) -> Result<Infallible, StoreError> {
    loop {
        sleep(RESPONSE_TIMEOUT).await;
        redis::cmd("PING").exec_async(&mut subscriber).await?;
    }
}
