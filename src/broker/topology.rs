//! Declaring and looking up queues, exchanges and bindings. A failed request closes its channel, so
//! each gets a new one.

use lapin::ExchangeKind;
use lapin::options::{
    ExchangeBindOptions, ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions,
};
use lapin::types::FieldTable;
use serde_json::{Map, Value, json};

use super::connect::Connection;
use super::error::{BrokerError, in_time};
use super::values::{self, short};

/// The arguments of a queue or an exchange, by their full names.
pub(crate) type Arguments = Map<String, Value>;

pub(super) const CONSUMER_TIMEOUT: &str = "x-consumer-timeout";
/// Longer than any job's timeout: the daemon times its own jobs, and heartbeats find a dead one.
pub(super) const ACK_TIMEOUT_MS: u32 = 31 * 24 * 3600 * 1000;
/// As good as none; -1 would mean "drop at once" to RabbitMQ 3.10.
pub(crate) const NO_DELIVERY_LIMIT: u32 = 1_000_000_000;

pub(super) fn arguments<const N: usize>(entries: [(&str, Value); N]) -> Arguments {
    entries.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

pub(super) fn to_table(arguments: &Arguments) -> FieldTable {
    values::table(arguments.iter().map(|(name, value)| (name.as_str(), values::from_json(value))))
}

/// A quorum queue that keeps what it dead-letters until the target has confirmed it.
pub(super) fn at_least_once() -> Arguments {
    arguments([
        ("x-queue-type", json!("quorum")),
        ("x-dead-letter-strategy", json!("at-least-once")),
        ("x-overflow", json!("reject-publish")),
    ])
}

/// A quorum queue whose messages can be read any number of times.
pub(super) fn unlimited_deliveries() -> Arguments {
    arguments([("x-queue-type", json!("quorum")), ("x-delivery-limit", json!(NO_DELIVERY_LIMIT))])
}

pub(super) async fn declare_with(
    connection: &Connection,
    name: &str,
    options: QueueDeclareOptions,
    arguments: &Arguments,
) -> Result<lapin::Queue, BrokerError> {
    let channel = connection.channel().await?;
    in_time(channel.queue_declare(short(name), options, to_table(arguments))).await
}

/// Declares a durable queue.
pub(super) async fn declare(
    connection: &Connection,
    name: &str,
    arguments: &Arguments,
) -> Result<(), BrokerError> {
    declare_with(connection, name, QueueDeclareOptions::durable(), arguments).await.map(drop)
}

/// As `declare`, but a queue that exists is left with the arguments that it has.
pub(super) async fn declare_if_missing(
    connection: &Connection,
    name: &str,
    arguments: &Arguments,
) -> Result<(), BrokerError> {
    if look_up(connection, name).await?.is_some() {
        return Ok(());
    }
    declare(connection, name, arguments).await
}

/// Who has an exclusive queue that we have asked for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ExclusiveQueueOwner {
    Us,
    /// Another connection has it.
    Another,
    /// The broker allows us no such queue, by our permissions or its limit on queues.
    Nobody,
}

/// Declares a queue that only this connection can use, and that goes with it.
pub(super) async fn declare_exclusive(
    connection: &Connection,
    name: &str,
) -> Result<ExclusiveQueueOwner, BrokerError> {
    let options = QueueDeclareOptions { exclusive: true, ..Default::default() };
    let classic = arguments([("x-queue-type", json!("classic"))]);
    match declare_with(connection, name, options, &classic).await {
        Ok(_) => Ok(ExclusiveQueueOwner::Us),
        // One whose node has just gone down is not found, and cannot be declared either.
        Err(error) if error.is_locked() || error.is_not_found() => Ok(ExclusiveQueueOwner::Another),
        Err(error) if error.is_access_refused() || error.is_queue_limit() => {
            Ok(ExclusiveQueueOwner::Nobody)
        }
        Err(error) => Err(error),
    }
}

fn unless_missing<T>(found: Result<T, BrokerError>) -> Result<Option<T>, BrokerError> {
    match found {
        Err(error) if error.is_not_found() => Ok(None),
        found => found.map(Some),
    }
}

/// The queue's counts, if it exists.
pub(super) async fn look_up(
    connection: &Connection,
    name: &str,
) -> Result<Option<lapin::Queue>, BrokerError> {
    let passive = QueueDeclareOptions::default().passive();
    unless_missing(declare_with(connection, name, passive, &Arguments::new()).await)
}

/// What the broker says of a queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct QueueCounts {
    pub ready: u32,
    /// A quorum queue goes on counting those on a node that is down.
    pub consumers: u32,
}

/// A queue that is missing or has no leader counts nothing.
pub(super) async fn count(connection: &Connection, name: &str) -> Result<QueueCounts, BrokerError> {
    let counts = |queue: lapin::Queue| QueueCounts {
        ready: queue.message_count(),
        consumers: queue.consumer_count(),
    };
    Ok(look_up(connection, name).await?.map(counts).unwrap_or_default())
}

pub(super) async fn declare_exchange(
    connection: &Connection,
    name: &str,
    kind: ExchangeKind,
    options: ExchangeDeclareOptions,
    arguments: &Arguments,
) -> Result<(), BrokerError> {
    let channel = connection.channel().await?;
    in_time(channel.exchange_declare(short(name), kind, options, to_table(arguments))).await
}

pub(super) async fn has_exchange(connection: &Connection, name: &str) -> Result<bool, BrokerError> {
    let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
    let found =
        declare_exchange(connection, name, ExchangeKind::Topic, passive, &Arguments::new()).await;
    unless_missing(found).map(|found| found.is_some())
}

/// Where a binding leads.
#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    Queue(&'a str),
    Exchange(&'a str),
}

pub(super) async fn bind(
    connection: &Connection,
    exchange: &str,
    key: &str,
    target: Target<'_>,
) -> Result<(), BrokerError> {
    let channel = connection.channel().await?;
    let (exchange, key, none) = (short(exchange), short(key), FieldTable::default());
    match target {
        Target::Queue(name) => {
            let options = QueueBindOptions::default();
            in_time(channel.queue_bind(short(name), exchange, key, options, none)).await
        }
        Target::Exchange(name) => {
            let options = ExchangeBindOptions::default();
            in_time(channel.exchange_bind(short(name), exchange, key, options, none)).await
        }
    }
}
