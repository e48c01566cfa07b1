//! Waiting for Redis's replicas. In this file a replica is always one of those, and not a daemon.
//!
//! WAIT holds up every command behind it, so it has a connection of its own. Each round there makes one
//! write and waits for it, which covers all that any connection wrote before. Jobs go on meanwhile, and
//! only their acks, their outputs and their leases wait for a round.

use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::connect::{Node, Sentinels};
use super::durability::Summary;
use super::error::{FORMAT, StoreError};
use super::scripts::REPLICATION;
use super::session::{PULSE, Session};
use super::wire;
use crate::config::WaitForReplicas;

const WAIT_MS: u64 = 500;
/// Once a round has found no replica at all, none can be online for this long, so no round is needed.
const ALONE_FOR: Duration = Duration::from_millis(50);
/// A round costs Redis as much as a job does, so rounds that hold up no work begin this far apart.
const ROUND_SPACING: Duration = Duration::from_millis(10);

/// What `lua/replication.lua` returns.
#[derive(serde::Deserialize)]
struct Replicas {
    summary: Summary,
    listed: u32,
    online: u32,
    expected: u32,
    is_missing_for_long: bool,
}

/// How the latest round has ended.
#[derive(Clone, Default)]
pub(super) struct Round {
    number: u64,
    /// How many servers have its write, the primary included.
    pub copies: u32,
    /// It waited for at least one replica.
    pub has_replicas: bool,
    pub shortfall: Option<StoreError>,
}

#[derive(Default)]
pub(super) struct Rounds {
    pub latest: watch::Sender<Round>,
    begun: Mutex<u64>,
    alone_until: Mutex<Option<Instant>>,
    wanted_now: Notify,
    wanted_soon: Notify,
}

impl Rounds {
    /// A new connection may lead to another primary, which has replicas.
    pub fn forget_connection(&self) {
        *self.alone_until.lock() = None;
    }
}

impl Session {
    /// Whether a write that has been answered needs no round.
    pub fn is_confirmed_at_once(&self) -> bool {
        self.config.wait_for_replicas == WaitForReplicas::Count(0)
            || self.rounds.alone_until.lock().is_some_and(|until| Instant::now() < until)
    }

    pub fn want_round(&self, is_urgent: bool) {
        if is_urgent { &self.rounds.wanted_now } else { &self.rounds.wanted_soon }.notify_one();
    }

    /// Waits until the replicas have all that was answered before this call, on the connection `serial`.
    pub async fn await_replicas(&self, serial: Option<u64>) -> Result<(), StoreError> {
        if self.is_confirmed_at_once() && self.health.borrow().serial() == serial {
            return Ok(());
        }
        let (begun, mut latest) = (*self.rounds.begun.lock(), self.rounds.latest.subscribe());
        self.want_round(true);
        let round = async { latest.wait_for(|it| it.number > begun).await.map(|it| it.clone()) };
        tokio::select! {
            biased;
            error = self.until_replaced(serial) => Err(error),
            Ok(round) = round => round.shortfall.map_or(Ok(()), Err),
        }
    }

    /// Runs a round whenever one is wanted, and at each pulse.
    pub async fn keep_replicating(&self, node: &Node) -> Result<Infallible, StoreError> {
        let mut connection = node.another_connection().await?;
        let (mut may_expect_fewer, mut waits) =
            (false, self.config.wait_for_replicas != WaitForReplicas::Count(0));
        loop {
            let (began, number) = (Instant::now(), self.begin_round());
            let replicas = self.write_for_round(&mut connection, may_expect_fewer, waits).await?;
            let wanted = match self.config.wait_for_replicas {
                WaitForReplicas::Auto => replicas.expected,
                WaitForReplicas::Count(count) => count.into(),
            };
            let reached = match wait(&mut connection, wanted).await {
                Err(error) if is_unknown_command(&error) && self.is_auto() => {
                    waits = false;
                    continue;
                }
                Err(error) if error.code() == Some("NOPERM") => {
                    let fix = "its user may not use WAIT; run: redis-cli ACL SETUSER <user> +wait";
                    return Err(StoreError::Unavailable(fix.to_owned()));
                }
                reached => reached?,
            };

            let shortfall = (reached < wanted).then(|| self.shortfall(&replicas, reached, wanted));
            if shortfall.is_none() {
                self.durability.send_modify(|it| it.note_confirmation(&replicas.summary));
            }
            let is_alone = wanted == 0 && (replicas.listed == 0 || !waits);
            *self.rounds.alone_until.lock() = is_alone.then(|| began + ALONE_FOR);
            let is_short = shortfall.is_some();
            self.end_round(Round {
                number,
                copies: 1 + reached,
                has_replicas: wanted > 0,
                shortfall,
            });

            may_expect_fewer = replicas.is_missing_for_long && self.is_still_primary(node).await;
            if !is_short {
                self.until_round_is_due(began).await;
            }
        }
    }

    async fn until_round_is_due(&self, last_began: Instant) {
        let wanted_soon = async {
            self.rounds.wanted_soon.notified().await;
            sleep_until(last_began + ROUND_SPACING).await;
        };
        tokio::select! {
            () = self.rounds.wanted_now.notified() => {}
            () = wanted_soon => {}
            () = sleep(PULSE) => {}
        }
    }

    fn is_auto(&self) -> bool {
        self.config.wait_for_replicas == WaitForReplicas::Auto
    }

    fn begin_round(&self) -> u64 {
        let mut begun = self.rounds.begun.lock();
        *begun += 1;
        *begun
    }

    fn end_round(&self, round: Round) {
        self.note_shortfall(round.shortfall.clone());
        self.rounds.latest.send_replace(round);
    }

    async fn write_for_round(
        &self,
        connection: &mut MultiplexedConnection,
        may_expect_fewer: bool,
        waits: bool,
    ) -> Result<Replicas, StoreError> {
        let (mut script, epoch) = (self.script(&REPLICATION), self.durability.borrow().epoch());
        let longest_lease = self.longest_lease.load(Ordering::Relaxed);
        script.arg((FORMAT, &self.id, longest_lease, epoch, may_expect_fewer, waits));
        let replicas: Replicas = wire::decode(&script.invoke_async::<Vec<u8>>(connection).await?)?;
        self.note_answer(&replicas.summary, false);
        Ok(replicas)
    }

    fn shortfall(&self, replicas: &Replicas, reached: u32, wanted: u32) -> StoreError {
        StoreError::Unavailable(if !self.is_auto() {
            format!(
                "only {reached} of redis.wait_for_replicas = {wanted} replicas confirm its writes"
            )
        } else if replicas.online < wanted {
            "one of its replicas has left, and may have become the primary".to_owned()
        } else {
            format!("only {reached} of its {wanted} replicas confirm its writes")
        })
    }

    /// A primary that is cut off from its replicas may be cut off from the sentinels that replace it, too.
    /// In a Cluster such a primary stops by itself.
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
