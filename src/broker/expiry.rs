//! Keeping a policy's `expires` from deleting the queues that have no consumer.
//!
//! Only a `basic.get` renews such a queue; a publish or a declare does not. It counts as a delivery
//! of the oldest message, which in the end sends that on early. So we do it only once we know of
//! an `expires`: from the policies, or because a delay queue has vanished.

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
const SHORTEST_PERIOD: Duration = Duration::from_millis(300);

pub(super) async fn prevent(connector: &Connector, queue: &Queue) -> Infallible {
    let mut observed = queue.delays.lifetime.subscribe();
    let (mut policies, mut read_at) = (None, None::<Instant>);
    let mut renewer = Renewer { connector, queue, connection: None };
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
        if lifetime.is_none()
            || renewer.renew(delays.is_some(), dead.and(policies.as_ref())).await.is_err()
        {
            renewer.close().await;
        }
        let period = lifetime.map_or(POLICIES_PERIOD, |lifetime| lifetime / 3);
        let _ = timeout(period.clamp(SHORTEST_PERIOD, POLICIES_PERIOD), observed.changed()).await;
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
    async fn renew(&mut self, delays: bool, dead: Option<&Policies>) -> Result<(), BrokerError> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => {
                none.insert(self.connector.connect("renewing queues", Transport::Relayed).await?)
            }
        };
        for name in self.queue.delays.known_queues().filter(|_| delays) {
            renew(connection, &name).await?;
        }
        if dead.is_some() {
            self.queue.ensure_dead_queue(connection).await?;
            // Under a delivery limit, renewing would itself drop the letters.
            let limit = delivery_limit::of_dead_letters(connection, self.queue, dead, 0).await?;
            if limit >= NO_DELIVERY_LIMIT.into() {
                renew(connection, &self.queue.dead_name).await?;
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

async fn renew(connection: &Connection, name: &str) -> Result<(), BrokerError> {
    let channel = connection.channel().await?;
    let tag = match in_time(channel.basic_get(short(name), BasicGetOptions::default())).await {
        Ok(Some(message)) => message.delivery_tag,
        Err(error) if !error.is_not_found() => return Err(error),
        Ok(None) | Err(_) => return Ok(()),
    };
    drop(connection.relay.as_ref().and_then(|relay| relay.take_unparsed(channel.id(), tag)));
    in_time(channel.basic_nack(tag, BasicNackOptions { multiple: false, requeue: true })).await
}
