//! A session keeps a connection up, makes the calls to the lock table, and routes notices.
//!
//! An *idle call* is a call with no operations. It checks the connection, and lets the script do its upkeep.
//!
//! - `connect.rs` finds the primary, and connects to it.
//! - `permissions.rs` and `join.rs`, each with its script, run on every new connection.
//! - `health.rs` says whether Redis is up.
//! - `server.rs` reads the server's settings.

pub(super) mod connect;
pub(super) mod health;
mod join;
mod permissions;
pub(super) mod server;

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

use self::connect::{
    ChannelMessages, Node, PrimaryFinder, RESPONSE_TIMEOUT, Sentinels, Subscription,
};
use self::health::Health;
use crate::backoff::Backoff;
use crate::config::{Config, RedisConfig};
use crate::job::{digest, random_id};
use crate::store::checkpoints::CheckpointedJobs;
use crate::store::durability::checks::ReplicationChecks;
use crate::store::durability::position::{Durability, NamespaceSummary};
use crate::store::error::{FORMAT, StoreError};
use crate::store::receipts::updates::SessionReceipts;
use crate::store::script::MAIN;
use crate::store::script::call::ScriptCall;
use crate::store::script::reply::{
    LockTableStatus, ScriptAnswer, ScriptReply, decode, milliseconds,
};

/// An idle connection, and Sentinel, are checked this often.
pub(super) const POLL_PERIOD: Duration = Duration::from_millis(500);
/// A reply of more bytes than this takes a millisecond or more to decode, so another thread decodes it.
const MAX_INLINE_REPLY: usize = 256 << 10;
/// The `state_bound` of a call that asks for no state, and so needs no limit on the state's size.
pub(super) const UNUSED_STATE_BOUND: usize = 0;
const SESSION_ID_LENGTH: usize = 12;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SessionRole {
    Replica,
    /// A client never migrates a namespace, as a migration stops the replicas of the last release.
    Client,
}

pub(super) struct CallResult {
    pub reply: ScriptReply,
    /// This is set if too few of Redis's replicas have confirmed the call, so its answers do not count.
    pub unreplicated: Option<StoreError>,
}

pub(super) struct Session {
    pub id: String,
    /// Every Redis key of the namespace begins with this prefix.
    pub prefix: String,
    pub config: RedisConfig,
    role: SessionRole,
    /// The longest lease of the config and of any request so far, in milliseconds.
    pub longest_lease: AtomicU64,
    /// The token at which the namespace was migrated from format 1, or 0.
    pub migrated_at: AtomicU64,
    pub started: Instant,
    pub health: watch::Sender<Health>,
    pub durability: watch::Sender<Durability>,
    pub checks: ReplicationChecks,
    pub receipts: SessionReceipts,
    pub checkpointed_jobs: CheckpointedJobs,
    pub reconnects: AtomicU64,
    /// The receivers of notices, by listener name. A notice's owner is `<listener name>.<suffix>`.
    listeners: Mutex<HashMap<String, mpsc::UnboundedSender<ScriptAnswer>>>,
    listener_serial: AtomicU64,
    /// Each call holds this for reading, and no idle call starts meanwhile. An idle call that queued
    /// behind a large call would time out, and Redis would be taken for silent.
    calls: RwLock<()>,
}

impl Session {
    pub fn new(config: &Config, redis: &RedisConfig, role: SessionRole) -> Self {
        let leases = config.jobs.values().map(|job| job.lease());
        Self {
            id: digest(&[random_id().as_bytes()])[..SESSION_ID_LENGTH].to_owned(),
            prefix: format!("{{{}}}:", config.namespace),
            config: redis.clone(),
            role,
            longest_lease: milliseconds(leases.fold(*config.locks.lease, Duration::max)).into(),
            migrated_at: AtomicU64::new(0),
            started: Instant::now(),
            health: watch::Sender::new(Health::Connecting),
            durability: watch::Sender::default(),
            checks: ReplicationChecks::default(),
            receipts: SessionReceipts::default(),
            checkpointed_jobs: CheckpointedJobs::default(),
            reconnects: AtomicU64::new(0),
            listeners: Mutex::default(),
            listener_serial: AtomicU64::new(0),
            calls: RwLock::new(()),
        }
    }

    pub fn meta_key(&self) -> String {
        format!("{}meta", self.prefix)
    }

    /// Prepares a call of `script` whose first key is the meta hash, and whose second key never exists.
    /// While the namespace's slot moves, a Cluster refuses a call that has a missing key, so no script
    /// runs on half of the namespace.
    pub fn script<'a>(&self, script: &'a Script) -> ScriptInvocation<'a> {
        script.key(&[self.meta_key(), format!("{}never", self.prefix)])
    }

    pub async fn until(&self, condition: impl FnMut(&Health) -> bool) -> Health {
        let mut health = self.health.subscribe();
        // The sender lives in `self`, so the wait ends only with the condition.
        health.wait_for(condition).await.map_or(Health::Connecting, |health| health.clone())
    }

    /// The serial of the current connection, or the reason why there is no connection.
    pub fn connected_serial(&self) -> Result<Option<u64>, StoreError> {
        let health = self.health.borrow();
        health.connection().map(|_| health.serial())
    }

    /// Resolves once the connection with this serial is given up.
    pub async fn until_replaced(&self, serial: Option<u64>) -> StoreError {
        self.until(|health| health.serial() != serial).await;
        StoreError::Unavailable("the connection was lost".to_owned())
    }

    /// Connects, and reconnects after every failure, for ever.
    pub async fn run(self: Arc<Self>) {
        let (mut backoff, mut finder) = (Backoff::reconnecting(), PrimaryFinder::default());
        for serial in 0.. {
            let began = Instant::now();
            let (error, had_connected) = match self.connect(&mut finder, serial).await {
                Ok((node, subscription)) => {
                    let Err(error) = self.supervise(&node, subscription).await;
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
        finder: &mut PrimaryFinder,
        serial: u64,
    ) -> Result<(Node, Subscription), StoreError> {
        let (node, mut connection) = finder.find(&self.config, &self.meta_key()).await?;
        permissions::check(&mut connection, &self.prefix).await?;
        let subscription = node.subscribe(&format!("{}notices:{}", self.prefix, self.id)).await?;
        // Checks are skipped while the primary has no replicas, but this may be another primary, which has some.
        *self.checks.needless_until.lock() = None;
        self.join(&mut connection).await?;
        self.queue_receipt_repairs(&mut connection).await?;
        let table_status =
            self.send(&mut connection, self.idle_call(), UNUSED_STATE_BOUND).await?.table_status;
        self.health.send_replace(Health::Connected {
            connection,
            serial,
            table_status,
            shortfall: None,
        });
        info!(host = node.address.0, port = node.address.1, "connected to Redis");
        if let Some(trouble) = table_status.trouble() {
            warn_of(&trouble);
        }
        Ok((node, subscription))
    }

    /// Runs the background work of one connection, until any of it fails.
    async fn supervise(
        &self,
        node: &Node,
        subscription: Subscription,
    ) -> Result<Infallible, StoreError> {
        // A call that fails sets the health to `Down`. That has no serial, and `connection` returns its error.
        let given_up = async {
            loop {
                self.until(|health| health.serial().is_none()).await.connection()?;
            }
        };
        tokio::select! {
            failed = given_up => failed,
            failed = self.keep_sending_idle_calls() => failed,
            failed = self.keep_checking_replicas(node) => failed,
            failed = self.route_notices(subscription.messages) => failed,
            failed = keep_alive(subscription.connection) => failed,
            failed = self.follow_sentinels(node) => failed,
        }
    }

    fn idle_call(&self) -> Vec<u8> {
        ScriptCall::new(&self.prefix).finish(&[])
    }

    async fn keep_sending_idle_calls(&self) -> Result<Infallible, StoreError> {
        loop {
            // Each call takes a migration one step further.
            let is_migrating = matches!(
                *self.health.borrow(),
                Health::Connected { table_status: LockTableStatus::Migrating, .. }
            );
            if !is_migrating {
                sleep(POLL_PERIOD).await;
            }
            if is_migrating || self.calls.try_write().is_ok() {
                let awaits_replicas = false;
                self.call(self.idle_call(), UNUSED_STATE_BOUND, awaits_replicas).await?;
            }
        }
    }

    /// Sends one call to the main script. After an error the call may or may not have run, and the
    /// connection is replaced. `state_bound` is the most bytes of state that one job may be granted.
    pub async fn call(
        &self,
        call: Vec<u8>,
        state_bound: usize,
        awaits_replicas: bool,
    ) -> Result<CallResult, StoreError> {
        let calling = self.calls.read().await;
        let (mut connection, serial) = {
            let health = self.health.borrow();
            (health.connection()?.clone(), health.serial())
        };
        let sent = tokio::select! {
            biased;
            sent = self.send(&mut connection, call, state_bound) => sent,
            error = self.until_replaced(serial) => return Err(error),
        };
        drop(calling);
        self.health.send_if_modified(|health| match (&sent, health) {
            (_, health) if health.serial() != serial => false,
            (Ok(reply), Health::Connected { table_status, .. }) => {
                let is_changed =
                    std::mem::replace(table_status, reply.table_status) != reply.table_status;
                if is_changed && let Some(trouble) = reply.table_status.trouble() {
                    warn_of(&trouble);
                }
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
        Ok(CallResult { reply, unreplicated })
    }

    async fn send(
        &self,
        connection: &mut MultiplexedConnection,
        call: Vec<u8>,
        state_bound: usize,
    ) -> Result<ScriptReply, StoreError> {
        // Each MiB of the call adds as much time again.
        connection.set_response_timeout(RESPONSE_TIMEOUT * (1 + (call.len() >> 20)) as u32);
        // The script refuses the call if Redis is in another epoch than `seen`, or is behind it.
        let seen = self.durability.borrow().seen;
        let mut script = self.script(&MAIN);
        script.arg((FORMAT, &self.id, state_bound)).arg(call).arg((seen.epoch, seen.token));
        let packed: Vec<u8> = script.invoke_async(connection).await?;
        let reply: ScriptReply = if packed.len() <= MAX_INLINE_REPLY {
            decode(&packed)?
        } else {
            let decoding = tokio::task::spawn_blocking(move || decode(&packed));
            decoding.await.map_err(|cause| StoreError::Unavailable(cause.to_string()))??
        };
        self.note_answer(&reply.summary, self.is_confirmed_at_once());
        Ok(reply)
    }

    /// Subscribers to the durability, such as the witness, do not wake for a mere new position.
    pub fn note_answer(&self, summary: &NamespaceSummary, is_confirmed: bool) {
        self.checkpointed_jobs.add(&summary.checkpointed_jobs);
        self.durability.send_if_modified(|durability| {
            let before = (durability.is_lost(), durability.has_state());
            durability.note_answer(summary);
            if is_confirmed {
                durability.note_confirmation(summary);
            }
            before != (durability.is_lost(), durability.has_state())
        });
    }

    /// Records whether too few of Redis's replicas confirm its writes, and warns when the reason
    /// changes.
    pub fn note_shortfall(&self, current: Option<StoreError>) {
        self.health.send_if_modified(|health| match health {
            Health::Connected { shortfall, .. } if *shortfall != current => {
                if let Some(trouble) = &current {
                    warn_of(trouble);
                }
                *shortfall = current;
                true
            }
            _ => false,
        });
    }

    async fn route_notices(&self, mut messages: ChannelMessages) -> Result<Infallible, StoreError> {
        loop {
            let notices: Vec<ScriptAnswer> = decode(&messages.next().await?)?;
            notices.into_iter().for_each(|notice| self.route_notice(notice));
        }
    }

    /// Registers a receiver of notices, and returns it with its listener name.
    pub fn add_listener(&self) -> (String, mpsc::UnboundedReceiver<ScriptAnswer>) {
        let serial = self.listener_serial.fetch_add(1, Ordering::Relaxed);
        let name = format!("{}.{serial:x}", self.id);
        let (sender, notices) = mpsc::unbounded_channel();
        self.listeners.lock().insert(name.clone(), sender);
        (name, notices)
    }

    pub fn remove_listener(&self, name: &str) {
        self.listeners.lock().remove(name);
    }

    pub fn route_notice(&self, notice: ScriptAnswer) {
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
            sleep(POLL_PERIOD).await;
            if let Ok((host, port)) = sentinels.primary().await
                && (&host, port) != (&node.address.0, node.address.1)
            {
                let change = format!("Sentinel has made {host}:{port} the primary");
                return Err(StoreError::Unavailable(change));
            }
        }
    }
}

fn warn_of(trouble: &StoreError) {
    warn!("{trouble}; jobs that need it wait");
}

/// Pings the subscriber's connection, so that its failure is noticed.
async fn keep_alive(mut subscriber: MultiplexedConnection) -> Result<Infallible, StoreError> {
    loop {
        sleep(RESPONSE_TIMEOUT).await;
        redis::cmd("PING").exec_async(&mut subscriber).await?;
    }
}
