//! Waits for Redis's replicas. In this file a replica is always a replica of Redis, and never a daemon.
//!
//! WAIT holds up every command behind it, so it has a connection of its own. A *check* makes one write
//! there and waits for the replicas to have it, which covers all that any connection wrote before. Jobs
//! go on meanwhile, and only their acks, their outputs and their leases wait for a check.

use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use tokio::time::{Instant, sleep, sleep_until};

use super::checks::ReplicationCheck;
use super::position::NamespaceSummary;
use crate::config::WaitForReplicas;
use crate::store::error::{FORMAT, StoreError};
use crate::store::script::REPLICATION;
use crate::store::script::reply::decode;
use crate::store::session::connect::{Node, Sentinels};
use crate::store::session::{POLL_PERIOD, Session};

const WAIT_MS: u64 = 500;
/// Once a check has found no replica at all, none can be online for this long, so no check is needed.
const ALONE_FOR: Duration = Duration::from_millis(50);
/// A check costs Redis as much as a job does, so checks that hold up no work begin this far apart.
const CHECK_SPACING: Duration = Duration::from_millis(10);

/// What `replication.lua` returns.
#[derive(serde::Deserialize)]
struct ReplicaCounts {
    summary: NamespaceSummary,
    /// How many replicas are connected, online or not.
    listed: u32,
    online: u32,
    /// How many must confirm a write under `auto`. It includes those that have lately gone missing.
    expected: u32,
    /// Fewer than `expected` have been online for longer than a failover takes to be announced.
    is_missing_for_long: bool,
}

impl Session {
    /// Whether a write that has been answered needs no check.
    pub fn is_confirmed_at_once(&self) -> bool {
        self.config.wait_for_replicas == WaitForReplicas::Count(0)
            || self.checks.needless_until.lock().is_some_and(|until| Instant::now() < until)
    }

    /// Waits until the replicas have all that was answered before this call, on the connection `serial`. This fails
    /// once that connection is given up.
    pub async fn await_replicas(&self, serial: Option<u64>) -> Result<(), StoreError> {
        if self.is_confirmed_at_once() && self.health.borrow().serial() == serial {
            return Ok(());
        }
        let (begun, mut latest) = (*self.checks.begun.lock(), self.checks.latest.subscribe());
        self.checks.wanted_now.notify_one();
        let check = async {
            latest.wait_for(|check| check.number > begun).await.map(|check| check.clone())
        };
        tokio::select! {
            biased;
            error = self.until_replaced(serial) => Err(error),
            Ok(check) = check => check.shortfall.map_or(Ok(()), Err),
        }
    }

    /// Runs a check whenever one is wanted, and at least once in each `POLL_PERIOD`.
    pub async fn keep_checking_replicas(&self, node: &Node) -> Result<Infallible, StoreError> {
        let mut connection = node.another_connection().await?;
        // A missing replica may have been promoted. So the script goes on expecting it until this flag is set,
        // which says that it has been missing for long and that `node` is still the primary.
        let mut may_expect_fewer = false;
        // Whether this session waits for replicas at all. If not, the script sets `expected` to 0, so no WAIT is sent.
        let mut waits = self.config.wait_for_replicas != WaitForReplicas::Count(0);
        loop {
            let (began, number) = (Instant::now(), self.begin_check());
            let replicas = self.write_for_check(&mut connection, may_expect_fewer, waits).await?;
            let wanted = match self.config.wait_for_replicas {
                WaitForReplicas::Auto => replicas.expected,
                WaitForReplicas::Count(count) => count.into(),
            };
            let confirmed = match wait(&mut connection, wanted).await {
                // This Redis has no WAIT, so `auto` goes on without waiting for replicas.
                Err(error) if is_unknown_command(&error) && self.is_auto() => {
                    waits = false;
                    continue;
                }
                Err(error) if error.code() == Some("NOPERM") => {
                    let fix = "its user may not use WAIT; run: redis-cli ACL SETUSER <user> +wait";
                    return Err(StoreError::Unavailable(fix.to_owned()));
                }
                confirmed => confirmed?,
            };

            let shortfall =
                (confirmed < wanted).then(|| self.shortfall(&replicas, confirmed, wanted));
            if shortfall.is_none() {
                self.durability.send_modify(|known| known.note_confirmation(&replicas.summary));
            }
            let is_alone = wanted == 0 && (replicas.listed == 0 || !waits);
            *self.checks.needless_until.lock() = is_alone.then(|| began + ALONE_FOR);
            self.note_shortfall(shortfall.clone());
            let (copies, has_replicas) = (1 + confirmed, wanted > 0);
            let check = ReplicationCheck { number, copies, has_replicas, shortfall };
            self.checks.latest.send_replace(check);

            may_expect_fewer = replicas.is_missing_for_long && self.is_still_primary(node).await;
            if confirmed >= wanted {
                self.until_check_is_due(began).await;
            }
        }
    }

    async fn until_check_is_due(&self, last_began: Instant) {
        let wanted_soon = async {
            self.checks.wanted_soon.notified().await;
            sleep_until(last_began + CHECK_SPACING).await;
        };
        tokio::select! {
            () = self.checks.wanted_now.notified() => {}
            () = wanted_soon => {}
            () = sleep(POLL_PERIOD) => {}
        }
    }

    fn is_auto(&self) -> bool {
        self.config.wait_for_replicas == WaitForReplicas::Auto
    }

    fn begin_check(&self) -> u64 {
        let mut begun = self.checks.begun.lock();
        *begun += 1;
        *begun
    }

    async fn write_for_check(
        &self,
        connection: &mut MultiplexedConnection,
        may_expect_fewer: bool,
        waits: bool,
    ) -> Result<ReplicaCounts, StoreError> {
        let epoch = self.durability.borrow().epoch();
        let mut script = self.script(&REPLICATION);
        let longest_lease = self.longest_lease.load(Ordering::Relaxed);
        script.arg((FORMAT, &self.id, longest_lease, epoch, may_expect_fewer, waits));
        let replicas: ReplicaCounts = decode(&script.invoke_async::<Vec<u8>>(connection).await?)?;
        // The write is confirmed only by the WAIT that follows.
        let is_confirmed = false;
        self.note_answer(&replicas.summary, is_confirmed);
        Ok(replicas)
    }

    fn shortfall(&self, replicas: &ReplicaCounts, confirmed: u32, wanted: u32) -> StoreError {
        StoreError::Unavailable(if !self.is_auto() {
            format!(
                "only {confirmed} of redis.wait_for_replicas = {wanted} replicas confirm its writes"
            )
        } else if replicas.online < wanted {
            "one of its replicas has left, and may have become the primary".to_owned()
        } else {
            format!("only {confirmed} of its {wanted} replicas confirm its writes")
        })
    }

    /// Whether Sentinel, if there is one, is sure that `node` is still the primary. A primary that is
    /// cut off from its replicas may also be cut off from the sentinels that replace it. In a Cluster
    /// such a primary stops by itself.
    async fn is_still_primary(&self, node: &Node) -> bool {
        let Some(config) = &self.config.sentinel else { return true };
        let mut sentinels = Sentinels::new(config, &self.config.tls);
        sentinels.primary().await.is_ok_and(|address| address == node.address)
            && sentinels.has_quorum().await
    }
}

/// Returns how many replicas have confirmed this connection's last write.
async fn wait(connection: &mut MultiplexedConnection, wanted: u32) -> redis::RedisResult<u32> {
    if wanted == 0 {
        return Ok(0);
    }
    redis::cmd("WAIT").arg(wanted).arg(WAIT_MS).query_async(connection).await
}

fn is_unknown_command(error: &redis::RedisError) -> bool {
    error.detail().is_some_and(|detail| detail.starts_with("unknown command"))
}
