//! The task that keeps a store connected, sends its batches, and passes on its notices.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::task::yield_now;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};
use tracing::{info, warn};

use super::connect::{Finder, Messages, Node, PATIENCE, Sentinels, Subscription};
use super::wire::{self, Answer, BatchReply, Kind, SCRIPT};
use super::{FORMAT, Health, StoreError};
use crate::backoff::Backoff;
use crate::config::RedisConfig;

/// Redis serves nobody else during a batch, so a batch is kept to a few milliseconds.
const BATCH_OPERATIONS: usize = 128;
const BATCH_BYTES: usize = 1 << 20;
/// How often an idle connection, and Sentinel, are checked.
const PULSE: Duration = Duration::from_millis(500);
const REPLICA_WAIT_MS: u64 = 500;

pub(super) type Reply = oneshot::Sender<Result<Answer, StoreError>>;

pub(super) struct Call {
    pub operation: Vec<u8>,
    pub reply: Option<Reply>,
}

/// Where the latest notice for one waiting request is left.
#[derive(Default)]
pub(super) struct Mailbox {
    notice: Mutex<Option<Answer>>,
    arrived: Notify,
}

impl Mailbox {
    /// Notices come by two connections, so in no sure order. A "waiting" therefore replaces neither
    /// the news that ended the wait, nor an earlier time to ask again.
    pub fn put(&self, mut notice: Answer) {
        let mut held = self.notice.lock();
        if let Some(held) = held.as_ref().filter(|_| notice.is == Kind::Waiting) {
            if held.is != Kind::Waiting {
                return;
            }
            notice.retry_ms = notice.retry_ms.min(held.retry_ms);
        }
        *held = Some(notice);
        self.arrived.notify_one();
    }

    pub async fn take(&self) -> Answer {
        loop {
            if let Some(notice) = self.notice.lock().take() {
                return notice;
            }
            self.arrived.notified().await;
        }
    }
}

pub(super) struct Session {
    pub id: String,
    pub prefix: String,
    pub config: RedisConfig,
    pub started: Instant,
    pub health: watch::Sender<Health>,
    /// By owner.
    pub mailboxes: Mutex<HashMap<Arc<str>, Arc<Mailbox>>>,
    pub reconnects: AtomicU64,
}

impl Session {
    pub fn meta_key(&self) -> String {
        format!("{}meta", self.prefix)
    }

    pub async fn run(self: Arc<Self>, mut calls: mpsc::UnboundedReceiver<Call>) {
        let (mut backoff, mut finder) = (Backoff::reconnecting(), Finder::default());
        loop {
            let began = Instant::now();
            let Err(error) = self.serve(&mut finder, &mut calls).await;
            let was = self.health.send_replace(Health::Down(error.clone()));
            if matches!(was, Health::Connected { .. }) {
                self.reconnects.fetch_add(1, Ordering::Relaxed);
                backoff.reset_after(began.elapsed());
            }
            if backoff.is_worth_a_warning() {
                warn!("{error}; jobs that need it wait");
            }
            // Dropping a call tells its caller that the connection was lost.
            while calls.try_recv().is_ok() {}
            sleep(backoff.next()).await;
        }
    }

    /// Connects, and works until anything fails.
    async fn serve(
        &self,
        finder: &mut Finder,
        calls: &mut mpsc::UnboundedReceiver<Call>,
    ) -> Result<Infallible, StoreError> {
        let (node, mut connection) = finder.find(&self.config, &self.meta_key()).await?;
        let Subscription { connection: subscriber, messages } =
            node.subscribe(&format!("{}notices:{}", self.prefix, self.id)).await?;
        warn_about_eviction(&mut connection).await;
        self.send_batch(&mut connection, Vec::new()).await?;
        info!(host = node.address.0, port = node.address.1, "connected to Redis");
        tokio::select! {
            failed = self.send_batches(connection, calls) => failed,
            failed = self.pass_on_notices(messages) => failed,
            failed = keep_alive(subscriber) => failed,
            failed = self.follow_sentinels(&node) => failed,
        }
    }

    async fn send_batches(
        &self,
        mut connection: MultiplexedConnection,
        calls: &mut mpsc::UnboundedReceiver<Call>,
    ) -> Result<Infallible, StoreError> {
        let mut pulse = interval(PULSE);
        pulse.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let mut next = tokio::select! {
                biased;
                call = calls.recv() => call,
                _ = pulse.tick() => None,
            };
            if calls.is_empty() {
                // Lets the jobs that are about to call join this batch.
                yield_now().await;
            }
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while let Some(call) = next {
                bytes += call.operation.len();
                batch.push(call);
                let has_room = batch.len() < BATCH_OPERATIONS && bytes < BATCH_BYTES;
                next = if has_room { calls.try_recv().ok() } else { None };
            }
            connection.set_response_timeout(PATIENCE * (1 + bytes / BATCH_BYTES) as u32);
            self.send_batch(&mut connection, batch).await?;
        }
    }

    async fn send_batch(
        &self,
        connection: &mut MultiplexedConnection,
        batch: Vec<Call>,
    ) -> Result<(), StoreError> {
        let mut script = SCRIPT.key(self.meta_key());
        script.arg(FORMAT).arg(&self.id);
        for call in &batch {
            script.arg(call.operation.as_slice());
        }
        let reply: Vec<u8> = script.invoke_async(connection).await?;
        let BatchReply { answers, notices, full } = wire::decode(&reply)?;

        let unreplicated = self.wait_for_replicas(connection).await?;
        let full =
            full.then(|| StoreError::Unavailable("it is out of memory (maxmemory)".to_owned()));
        self.report(connection, full.clone().or(unreplicated.clone()));

        // Notices first: a successor then has its keys before its predecessor's slot is offered to others.
        notices.into_iter().for_each(|notice| self.deliver(notice));
        for (call, answer) in batch.into_iter().zip(answers) {
            let refusal = match answer.is {
                // A renewal too: a promoted replica would end the lease by the last one that it saw.
                Kind::Granted | Kind::Held | Kind::Committed | Kind::Duplicate => {
                    unreplicated.clone()
                }
                Kind::Full => full.clone(),
                _ => None,
            };
            if let Some(reply) = call.reply {
                let _ = reply.send(refusal.map_or(Ok(answer), Err));
            }
        }
        Ok(())
    }

    /// Every batch writes, so this covers all that its answers rest on. Returns the shortfall, if any.
    async fn wait_for_replicas(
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

    fn report(&self, connection: &MultiplexedConnection, trouble: Option<StoreError>) {
        self.health.send_if_modified(|health| {
            if matches!(health, Health::Connected { trouble: old, .. } if old.is_some() == trouble.is_some()) {
                return false;
            }
            if let Some(trouble) = &trouble {
                warn!("{trouble}; jobs that need it wait");
            }
            *health = Health::Connected { connection: connection.clone(), trouble };
            true
        });
    }

    async fn pass_on_notices(&self, mut messages: Messages) -> Result<Infallible, StoreError> {
        loop {
            let notices: Vec<Answer> = wire::decode(&messages.next().await?)?;
            notices.into_iter().for_each(|notice| self.deliver(notice));
        }
    }

    fn deliver(&self, notice: Answer) {
        if let Some(mailbox) = self.mailboxes.lock().get(notice.owner.as_str()) {
            // News that must reach the replicas first is asked for again, in a batch that waits for them.
            let trusted = self.config.wait_for_replicas == 0 || notice.is == Kind::Waiting;
            mailbox.put(if trusted { notice } else { Answer::default() });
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

/// Reads INFO, as hosted services often forbid CONFIG.
async fn warn_about_eviction(connection: &mut MultiplexedConnection) {
    let Ok(memory) =
        redis::cmd("INFO").arg("memory").query_async::<redis::InfoDict>(connection).await
    else {
        return;
    };
    if let Some(policy) =
        memory.get::<String>("maxmemory_policy").filter(|policy| policy != "noeviction")
    {
        warn!(
            "Redis's maxmemory-policy is {policy}, which can evict locks and records of done jobs; \
             run: redis-cli CONFIG SET maxmemory-policy noeviction"
        );
    }
}
