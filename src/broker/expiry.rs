//! Keeping a policy's `expires` from deleting the queues that have no consumer.
//!
//! Only a `basic.get` renews such a queue; a publish or a declare does not. It counts as a delivery
//! of the oldest message, which in the end sends that on early. So we do it often only once we know of
//! an `expires`: from the policies, or because a delay queue has vanished.
//!
//! Where the policies cannot be read, we renew the delay queues now and then, except for the highest.
//! That one is a spare with no jobs, and so it is the first to vanish.

use std::convert::Infallible;
use std::time::Duration;

use lapin::options::{BasicGetOptions, BasicNackOptions};
use tokio::time::{Instant, timeout};

use super::connect::{Connection, Connector, Transport};
use super::delays::delay_queue_names;
use super::delivery_limit;
use super::error::{BrokerError, in_time};
use super::policies::Policies;
use super::queue::Queue;
use super::topology::NO_DELIVERY_LIMIT;
use super::values::short;
use crate::job::MAX_DELAY;

const POLICIES_PERIOD: Duration = Duration::from_secs(60);
const MIN_PERIOD: Duration = Duration::from_millis(300);
/// The first and the longest pause between renewals while no `expires` is known. The pause doubles, so
/// the queues with jobs outlive the spare by about half of any `expires`, or by all but the longest pause.
const FIRST_PRECAUTION: Duration = Duration::from_secs(4);
const MAX_PRECAUTION: Duration = Duration::from_secs(300);

/// When the delay queues are next renewed against an `expires` that we cannot see.
struct Precaution {
    /// How many delay queues there are. A new spare is younger than the others, so the pauses start over.
    queues: usize,
    pause: Duration,
    due: Instant,
}

impl Precaution {
    fn new(queues: usize) -> Self {
        Self { queues, pause: FIRST_PRECAUTION, due: Instant::now() + FIRST_PRECAUTION }
    }

    /// Whether to renew them now. If so, the next time is set.
    fn take_turn(&mut self, queues: usize) -> bool {
        if queues != self.queues {
            *self = Self::new(queues);
        }
        let is_due = Instant::now() >= self.due;
        if is_due {
            self.pause = (self.pause * 2).min(MAX_PRECAUTION);
            self.due = Instant::now() + self.pause;
        }
        is_due
    }
}

pub(super) async fn prevent(connector: &Connector, queue: &Queue) -> Infallible {
    let mut observed = queue.delays.lifetime.subscribe();
    let (mut policies, mut read_at) = (None, None::<Instant>);
    let mut renewer = Renewer { connector, queue, connection: None };
    let mut precaution = Precaution::new(0);
    loop {
        if read_at.is_none_or(|at| at.elapsed() >= POLICIES_PERIOD) {
            policies = Policies::read(&connector.config).await.unwrap_or(policies);
            read_at = Some(Instant::now());
        }
        let expiry_of =
            |name: &String| policies.as_ref()?.lowest(name, "expires").map(Duration::from_millis);
        let names = delay_queue_names(&queue.name, MAX_DELAY);
        let delays = names.iter().filter_map(expiry_of).chain(*observed.borrow_and_update()).min();
        let dead = expiry_of(&queue.dead_name);

        let lifetime = delays.into_iter().chain(dead).min();
        let is_unknown = lifetime.is_none() && policies.is_none();
        let mut names: Vec<_> = queue.delays.known_queues().collect();
        if is_unknown && precaution.take_turn(names.len()) {
            names.pop();
        } else if delays.is_none() {
            names.clear();
        }
        let has_work = !names.is_empty() || dead.is_some();
        let has_renewed =
            has_work && renewer.renew(&names, dead.and(policies.as_ref())).await.is_ok();
        if !has_renewed || is_unknown {
            renewer.close().await;
        }
        let period = match lifetime {
            Some(lifetime) => lifetime / 3,
            None if is_unknown => FIRST_PRECAUTION / 4,
            None => POLICIES_PERIOD,
        };
        let _ = timeout(period.clamp(MIN_PERIOD, POLICIES_PERIOD), observed.changed()).await;
    }
}

/// It has a connection of its own, which neither an alarm nor an unreadable message can stop.
struct Renewer<'a> {
    connector: &'a Connector,
    queue: &'a Queue,
    connection: Option<Connection>,
}

impl Renewer<'_> {
    /// `dead` has the policies, if they make the dead letters expire.
    async fn renew(
        &mut self,
        delays: &[String],
        dead: Option<&Policies>,
    ) -> Result<(), BrokerError> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => {
                none.insert(self.connector.connect("renewing queues", Transport::Relayed).await?)
            }
        };
        // RabbitMQ 3 would put the message behind younger ones, where it expires late. So there it is
        // sent on early, and its consumer delays it again.
        let version = connection.relay.as_ref().and_then(|relay| relay.version.get());
        let requeue = !version.is_some_and(|version| version.starts_with("3."));
        for name in delays {
            renew(connection, name, requeue).await?;
        }
        if dead.is_some() {
            self.queue.ensure_dead_queue(connection).await?;
            // Under a delivery limit, renewing would itself drop the letters.
            let limit = delivery_limit::of_dead_letters(connection, self.queue, dead, 0).await?;
            if limit >= NO_DELIVERY_LIMIT.into() {
                renew(connection, &self.queue.dead_name, true).await?;
            }
        }
        Ok(())
    }

    async fn close(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.close().await;
        }
    }
}

async fn renew(connection: &Connection, name: &str, requeue: bool) -> Result<(), BrokerError> {
    let channel = connection.channel().await?;
    let tag = match in_time(channel.basic_get(short(name), BasicGetOptions::default())).await {
        Ok(Some(message)) => message.delivery_tag,
        Err(error) if !error.is_not_found() => return Err(error),
        Ok(None) | Err(_) => return Ok(()),
    };
    drop(connection.relay.as_ref().and_then(|relay| relay.take_unparsed(channel.id(), tag)));
    in_time(channel.basic_nack(tag, BasicNackOptions { multiple: false, requeue })).await
}
