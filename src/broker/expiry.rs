//! Keeps a RabbitMQ policy's `expires` from deleting the queues that have no consumer: the delay queues and the
//! dead letters.
//!
//! Only a `basic.get` renews such a queue; a publish or a declare does not. A get counts as a
//! delivery of the oldest message, and enough of them end that message's delay early. So we renew
//! often only once we know of an `expires`: from the policies, or because a delay queue has
//! vanished.
//!
//! Where the policies cannot be read, we make *blind renewals*: now and then we renew all delay
//! queues but the one with the longest delay. That one is a *spare* with no jobs, as `queues/delays.rs` declares one
//! more than any delay has needed. It is the first to vanish, and warns us.

use std::convert::Infallible;
use std::time::Duration;

use lapin::options::BasicNackOptions;
use tokio::time::{Instant, timeout};

use super::connection::connect::{Connection, Connector, Transport};
use super::error::{BrokerError, unless_missing, with_timeout};
use super::inspect::delivery_limit::dead_letter_delivery_limit;
use super::inspect::policies::Policies;
use super::queues::delays::delay_queue_names;
use super::queues::topology::{NO_DELIVERY_LIMIT, get_message};
use super::queues::work_queue::WorkQueue;
use crate::job::MAX_DELAY;

/// How often the policies are read again.
const POLICIES_PERIOD: Duration = Duration::from_secs(60);
const MIN_PERIOD: Duration = Duration::from_millis(300);
/// The first and the longest pause between blind renewals. The pause doubles each time. So when the spare
/// vanishes, the other queues have used up at most about half of their `expires`, and no more than the longest pause.
const FIRST_BLIND_PAUSE: Duration = Duration::from_secs(4);
const MAX_BLIND_PAUSE: Duration = Duration::from_secs(300);

/// The schedule on which the delay queues are renewed against an `expires` that we cannot see.
struct BlindRenewals {
    /// How many delay queues there are. A new spare is younger than the others, so the pauses start over.
    queues: usize,
    pause: Duration,
    due: Instant,
}

impl BlindRenewals {
    fn new(queues: usize) -> Self {
        Self { queues, pause: FIRST_BLIND_PAUSE, due: Instant::now() + FIRST_BLIND_PAUSE }
    }

    /// Returns whether a renewal is due now, and if so schedules the next.
    fn take_if_due(&mut self, queues: usize) -> bool {
        if queues != self.queues {
            *self = Self::new(queues);
        }
        let is_due = Instant::now() >= self.due;
        if is_due {
            self.pause = (self.pause * 2).min(MAX_BLIND_PAUSE);
            self.due = Instant::now() + self.pause;
        }
        is_due
    }
}

/// Renews the queue's delay queues and dead letters as often as they need it, for ever.
pub(super) async fn prevent(connector: &Connector, queue: &WorkQueue) -> Infallible {
    let mut observed_lifetime = queue.delays.lifetime.subscribe();
    let mut policies = None;
    let mut read_at: Option<Instant> = None;
    // This connection never publishes and is filtered, so neither an alarm nor an unreadable message can stop it.
    let mut connection = None;
    let mut blind_renewals = BlindRenewals::new(0); // No delay queues have been counted yet.
    loop {
        if read_at.is_none_or(|at| at.elapsed() >= POLICIES_PERIOD) {
            policies = Policies::read(&connector.config).await.unwrap_or(policies);
            read_at = Some(Instant::now());
        }
        let expiry_of =
            |name: &String| policies.as_ref()?.lowest(name, "expires").map(Duration::from_millis);
        let names = delay_queue_names(&queue.name, MAX_DELAY);
        let delay_lifetime =
            names.iter().filter_map(expiry_of).chain(*observed_lifetime.borrow_and_update()).min();
        let dead_lifetime = expiry_of(&queue.dead_queue_name);

        let lifetime = delay_lifetime.into_iter().chain(dead_lifetime).min();
        let is_unknown = lifetime.is_none() && policies.is_none();
        let mut to_renew: Vec<_> = queue.delays.known_queues().collect();
        if is_unknown && blind_renewals.take_if_due(to_renew.len()) {
            // The last queue is the spare.
            to_renew.pop();
        } else if delay_lifetime.is_none() {
            to_renew.clear();
        }
        let dead_policies = dead_lifetime.and(policies.as_ref());
        let has_work = !to_renew.is_empty() || dead_lifetime.is_some();
        if has_work && connection.is_none() {
            connection = connector.connect("renewing queues", Transport::Filtered).await.ok();
        }
        let has_renewed = match &connection {
            Some(open) if has_work => {
                renew_all(open, queue, &to_renew, dead_policies).await.is_ok()
            }
            _ => false,
        };
        if let Some(connection) = connection.take_if(|_| !has_renewed || is_unknown) {
            connection.close().await;
        }
        let period = match lifetime {
            Some(lifetime) => lifetime / 3,
            None if is_unknown => FIRST_BLIND_PAUSE / 4,
            None => POLICIES_PERIOD,
        };
        let period = period.clamp(MIN_PERIOD, POLICIES_PERIOD);
        let _ = timeout(period, observed_lifetime.changed()).await;
    }
}

/// Renews the queues in `delays`. The dead letters are renewed too if `dead_policies` is given,
/// which is when the policies make them expire.
async fn renew_all(
    connection: &Connection,
    queue: &WorkQueue,
    delays: &[String],
    dead_policies: Option<&Policies>,
) -> Result<(), BrokerError> {
    // RabbitMQ 3 would requeue the message behind younger ones, where it expires late. So there
    // the message leaves the delay queue early, and its consumer delays it again.
    let requeue = !connection.broker_version().is_some_and(|version| version.starts_with("3."));
    for name in delays {
        renew(connection, name, requeue).await?;
    }
    if dead_policies.is_some() {
        queue.ensure_dead_queue(connection).await?;
        // Under a delivery limit, renewing would itself drop the letters.
        // The number of letters matters only where the policies are unknown.
        let letters = 0;
        let limit = dead_letter_delivery_limit(connection, queue, dead_policies, letters).await?;
        if limit >= NO_DELIVERY_LIMIT.into() {
            let requeue = true;
            renew(connection, &queue.dead_queue_name, requeue).await?;
        }
    }
    Ok(())
}

async fn renew(connection: &Connection, name: &str, requeue: bool) -> Result<(), BrokerError> {
    let channel = connection.channel().await?;
    let Some(message) = unless_missing(get_message(&channel, name).await)?.flatten() else {
        return Ok(());
    };
    let tag = message.delivery_tag;
    // The frame filter keeps what it has withheld of the message until that is taken.
    drop(connection.take_unparsed(&channel, tag));
    with_timeout(channel.basic_nack(tag, BasicNackOptions { multiple: false, requeue })).await
}
