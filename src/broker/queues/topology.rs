//! Single requests about queues, exchanges and bindings. A failed request closes its channel, so
//! each declare, look-up, bind and delete opens a new one.

use lapin::message::Delivery;
use lapin::options::{
    BasicConsumeOptions, BasicGetOptions, ExchangeBindOptions, ExchangeDeclareOptions,
    QueueBindOptions, QueueDeclareOptions, QueueDeleteOptions,
};
use lapin::types::FieldTable;
use lapin::{Channel, ExchangeKind};
use serde_json::{Map, Value, json};

use crate::broker::connection::connect::Connection;
use crate::broker::error::{BrokerError, unless_missing, with_timeout};
use crate::broker::message::values::{short_string, table_from_json};

/// The arguments of a queue or an exchange, by their full names.
pub(crate) type Arguments = Map<String, Value>;

pub(crate) const CONSUMER_TIMEOUT: &str = "x-consumer-timeout";
/// The broker's timeout on acks is set longer than any job's timeout: a replica times its own jobs,
/// and heartbeats find a dead replica.
pub(crate) const ACK_TIMEOUT_MS: u32 = 31 * 24 * 3600 * 1000;
/// A delivery limit that is never reached. RabbitMQ 3.10 would take -1 to mean "drop at once".
pub(crate) const NO_DELIVERY_LIMIT: u32 = 1_000_000_000;

pub(crate) fn arguments<const N: usize>(entries: [(&str, Value); N]) -> Arguments {
    entries.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

/// The arguments of a quorum queue that keeps what it dead-letters until the target has confirmed it.
pub(super) fn at_least_once_arguments() -> Arguments {
    arguments([
        ("x-queue-type", json!("quorum")),
        ("x-dead-letter-strategy", json!("at-least-once")),
        ("x-overflow", json!("reject-publish")),
    ])
}

/// The arguments of a quorum queue whose messages can be read any number of times.
pub(crate) fn unlimited_delivery_arguments() -> Arguments {
    arguments([("x-queue-type", json!("quorum")), ("x-delivery-limit", json!(NO_DELIVERY_LIMIT))])
}

pub(super) async fn declare_with(
    connection: &Connection,
    name: &str,
    options: QueueDeclareOptions,
    arguments: &Arguments,
) -> Result<lapin::Queue, BrokerError> {
    let channel = connection.channel().await?;
    with_timeout(channel.queue_declare(short_string(name), options, table_from_json(arguments)))
        .await
}

/// Declares a durable queue.
pub(crate) async fn declare(
    connection: &Connection,
    name: &str,
    arguments: &Arguments,
) -> Result<(), BrokerError> {
    declare_with(connection, name, QueueDeclareOptions::durable(), arguments).await.map(drop)
}

/// Declares a durable queue, unless a queue of that name exists, whatever its arguments.
pub(crate) async fn declare_if_missing(
    connection: &Connection,
    name: &str,
    arguments: &Arguments,
) -> Result<(), BrokerError> {
    if look_up(connection, name).await?.is_some() {
        return Ok(());
    }
    declare(connection, name, arguments).await
}

/// Declares an exclusive queue: only this connection can use it, and it goes with the connection.
pub(crate) async fn declare_temporary(
    connection: &Connection,
    name: &str,
) -> Result<(), BrokerError> {
    let classic = arguments([("x-queue-type", json!("classic"))]);
    declare_with(connection, name, QueueDeclareOptions::exclusive(), &classic).await.map(drop)
}

pub(crate) async fn delete_queue(connection: &Connection, name: &str) -> Result<(), BrokerError> {
    let channel = connection.channel().await?;
    with_timeout(channel.queue_delete(short_string(name), QueueDeleteOptions::default()))
        .await
        .map(drop)
}

/// Subscribes to a queue whose messages count as acked as soon as they are sent.
pub(crate) async fn consume_without_acks(
    channel: &Channel,
    queue: &str,
) -> Result<lapin::Consumer, BrokerError> {
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    // The empty consumer tag lets the broker choose one.
    let (queue, tag) = (short_string(queue), short_string(""));
    with_timeout(channel.basic_consume(queue, tag, options, FieldTable::default())).await
}

/// Takes the queue's first message, if it has one, without subscribing.
pub(crate) async fn get_message(
    channel: &Channel,
    queue: &str,
) -> Result<Option<Delivery>, BrokerError> {
    let getting = channel.basic_get(short_string(queue), BasicGetOptions::default());
    Ok(with_timeout(getting).await?.map(|message| message.delivery))
}

/// Returns the queue's counts, if it exists.
pub(crate) async fn look_up(
    connection: &Connection,
    name: &str,
) -> Result<Option<QueueCounts>, BrokerError> {
    let passive = QueueDeclareOptions::default().passive();
    let found = unless_missing(declare_with(connection, name, passive, &Arguments::new()).await)?;
    Ok(found.map(|queue| QueueCounts {
        ready: queue.message_count(),
        consumers: queue.consumer_count(),
    }))
}

/// A queue's messages and consumers, as the broker counts them.
#[derive(Clone, Copy, Default)]
pub(crate) struct QueueCounts {
    pub ready: u32,
    /// A quorum queue goes on counting the consumers on a node that is down.
    pub consumers: u32,
}

impl QueueCounts {
    /// Whether these are the zeros that RabbitMQ reports when a quorum queue's leader has not answered within 250 ms. To
    /// a consumer of the queue they can be nothing else, as a real count includes that consumer.
    pub fn may_be_unanswered(self) -> bool {
        self.ready == 0 && self.consumers == 0
    }
}

/// Returns the queue's counts, which are zero if it is missing or has no leader.
pub(crate) async fn count(connection: &Connection, name: &str) -> Result<QueueCounts, BrokerError> {
    Ok(look_up(connection, name).await?.unwrap_or_default())
}

pub(crate) async fn declare_exchange(
    connection: &Connection,
    name: &str,
    kind: ExchangeKind,
    options: ExchangeDeclareOptions,
    arguments: &Arguments,
) -> Result<(), BrokerError> {
    let channel = connection.channel().await?;
    let arguments = table_from_json(arguments);
    with_timeout(channel.exchange_declare(short_string(name), kind, options, arguments)).await
}

pub(crate) async fn has_exchange(connection: &Connection, name: &str) -> Result<bool, BrokerError> {
    // A passive declare ignores the kind of exchange.
    let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
    let found =
        declare_exchange(connection, name, ExchangeKind::Topic, passive, &Arguments::new()).await;
    unless_missing(found).map(|found| found.is_some())
}

#[derive(Clone, Copy)]
pub(crate) enum BindingTarget<'a> {
    Queue(&'a str),
    Exchange(&'a str),
}

pub(crate) async fn bind(
    connection: &Connection,
    exchange: &str,
    key: &str,
    target: BindingTarget<'_>,
) -> Result<(), BrokerError> {
    let channel = connection.channel().await?;
    let (exchange, key, none) = (short_string(exchange), short_string(key), FieldTable::default());
    match target {
        BindingTarget::Queue(name) => {
            let options = QueueBindOptions::default();
            with_timeout(channel.queue_bind(short_string(name), exchange, key, options, none)).await
        }
        BindingTarget::Exchange(name) => {
            let options = ExchangeBindOptions::default();
            with_timeout(channel.exchange_bind(short_string(name), exchange, key, options, none))
                .await
        }
    }
}
