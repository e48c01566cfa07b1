//! Declaring and measuring queues. A failed declare closes its channel, so each gets a new one.

use std::time::Duration;

use lapin::Connection;
use lapin::options::{QueueBindOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use serde::Serialize;
use tracing::warn;

use super::values::{self, integer, long, short};
use super::{Broker, BrokerError, Queue, in_time};
use crate::config::QueueKind;

/// Longer than any job's timeout: the daemon times its own jobs, and heartbeats find a dead one.
pub(super) const ACK_TIMEOUT_MS: u32 = 31 * 24 * 3600 * 1000;
/// Daemons replace a message with a fresh copy long before this, so only one that no daemon can
/// read comes to it.
const WORK_DELIVERY_LIMIT: u32 = 50;
/// As good as none; -1 would mean "drop at once" to RabbitMQ 3.10.
const DEAD_DELIVERY_LIMIT: u32 = 1_000_000_000;

pub(super) fn dead_name(queue: &str) -> String {
    format!("{queue}.dead")
}

/// A quorum queue that keeps what it dead-letters until the target has confirmed it.
pub(super) fn at_least_once() -> [(&'static str, AMQPValue); 3] {
    [
        ("x-queue-type", long("quorum")),
        ("x-dead-letter-strategy", long("at-least-once")),
        ("x-overflow", long("reject-publish")),
    ]
}

pub(super) async fn declare(
    connection: &Connection,
    name: &str,
    arguments: FieldTable,
) -> Result<(), BrokerError> {
    let channel = in_time(connection.create_channel()).await?;
    in_time(channel.queue_declare(short(name), QueueDeclareOptions::durable(), arguments))
        .await
        .map(drop)
}

/// The queue's counts, if it exists.
pub(super) async fn look_up(
    connection: &Connection,
    name: &str,
) -> Result<Option<lapin::Queue>, BrokerError> {
    let channel = in_time(connection.create_channel()).await?;
    match in_time(channel.queue_declare(
        short(name),
        QueueDeclareOptions::default().passive(),
        FieldTable::default(),
    ))
    .await
    {
        Err(error) if error.is_not_found() => Ok(None),
        found => found.map(Some),
    }
}

pub(super) async fn ensure_dead_queue(
    connection: &Connection,
    queue: &str,
) -> Result<(), BrokerError> {
    let name = dead_name(queue);
    if look_up(connection, &name).await?.is_some() {
        return Ok(());
    }
    let arguments =
        [("x-queue-type", long("quorum")), ("x-delivery-limit", integer(DEAD_DELIVERY_LIMIT))];
    declare(connection, &name, values::table(arguments)).await
}

impl Queue {
    fn arguments(&self) -> FieldTable {
        let mut arguments = vec![
            ("x-dead-letter-exchange", long("")),
            ("x-dead-letter-routing-key", long(&dead_name(&self.name))),
            ("x-consumer-timeout", integer(ACK_TIMEOUT_MS)),
        ];
        match self.config.kind {
            QueueKind::Classic => arguments.push(("x-queue-type", long("classic"))),
            QueueKind::Quorum => {
                arguments.extend(at_least_once());
                arguments.push(("x-delivery-limit", integer(WORK_DELIVERY_LIMIT)));
            }
        }
        arguments.extend(
            self.config
                .arguments
                .iter()
                .map(|(name, value)| (name.as_str(), values::from_json(value))),
        );
        values::table(arguments)
    }

    /// Declares the queue if it is missing, and binds it. One that exists is left as it is.
    pub(super) async fn ensure(&self, connection: &Connection) -> Result<(), BrokerError> {
        if look_up(connection, &self.name).await?.is_none() {
            ensure_dead_queue(connection, &self.name).await?;
            declare(connection, &self.name, self.arguments()).await?;
        }
        for binding in &self.config.bindings {
            let channel = in_time(connection.create_channel()).await?;
            let (exchange, key) = (short(&binding.exchange), short(&binding.routing_key));
            in_time(channel.queue_bind(
                short(&self.name),
                exchange,
                key,
                QueueBindOptions::default(),
                FieldTable::default(),
            ))
            .await?;
        }
        Ok(())
    }
}

/// How many messages a work queue has, and where. Those that consumers hold are not counted.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Depth {
    pub ready: u64,
    pub delayed: u64,
    pub dead: u64,
    pub consumers: u64,
}

impl Broker {
    /// Counts a queue's messages, and mends a gap in its delay queues. Without `thorough` it does
    /// not look for delay queues that others have added, since the broker logs each miss as an error.
    pub async fn depth(&self, name: &str, thorough: bool) -> Result<Depth, BrokerError> {
        let (queue, connection) = (self.queue(name)?, self.publisher.connection().await?);
        let messages = |found: &Option<lapin::Queue>| {
            found.as_ref().map_or(0, |queue| queue.message_count().into())
        };
        let work = look_up(&connection, name).await?;
        Ok(Depth {
            ready: messages(&work),
            consumers: work.map_or(0, |queue| queue.consumer_count().into()),
            dead: messages(&look_up(&connection, &dead_name(name)).await?),
            delayed: queue.count_delayed(&connection, thorough).await?,
        })
    }

    /// Declares what a consumed queue needs beside it: its dead letters, and the way back from
    /// its delay queues, which is lost when the queue is deleted.
    pub async fn mend(&self, name: &str) -> Result<(), BrokerError> {
        let (queue, connection) = (self.queue(name)?, self.publisher.connection().await?);
        ensure_dead_queue(&connection, name).await?;
        queue.rebuild_ladder(&connection).await
    }

    /// Logs what only the broker's administrator can set. `too_long` is the timeout of a job that
    /// may outlast the broker's ack timeout.
    pub async fn advise(&self, name: &str, too_long: Option<Duration>) -> Result<(), BrokerError> {
        let (queue, connection) = (self.queue(name)?, self.publisher.connection().await?);
        // AMQP cannot read a queue's arguments, but a declare succeeds only with the same ones.
        let is_ours = declare(&connection, name, queue.arguments()).await.is_ok();
        let classic = values::table([("x-queue-type", long("classic"))]);
        if !is_ours && declare(&connection, name, classic).await.is_err() {
            let policy = serde_json::json!({
                "dead-letter-exchange": "", "dead-letter-routing-key": dead_name(name),
                "dead-letter-strategy": "at-least-once", "overflow": "reject-publish",
            });
            let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
            warn!(
                queue = name,
                "this queue is used as it is. If it is a quorum queue with no dead-letter exchange, RabbitMQ drops a \
                 message at its delivery limit; to keep those, run: rabbitmqctl set_policy --apply-to queues {} {} {}",
                quoted(&format!("leasehold-{name}")),
                quoted(&format!(r"^\Q{name}\E$")),
                quoted(&policy.to_string()),
            );
        }
        if let Some(timeout) = too_long {
            let (needed, versions) =
                ((2 * timeout).as_millis(), if is_ours { "3.12" } else { "4.3" });
            warn!(
                queue = name,
                "a job's timeout is too close to amqp.ack_timeout. Before RabbitMQ {versions} we cannot raise that for \
                 this queue; there, put `consumer_timeout = {needed}` in rabbitmq.conf (until the next restart: \
                 rabbitmqctl eval 'application:set_env(rabbit, consumer_timeout, {needed}).') and set amqp.ack_timeout to match"
            );
        }
        Ok(())
    }
}
