//! Finding out what the broker would do, by trying it where no job is harmed.

use std::time::Duration;

use futures_util::StreamExt;
use lapin::options::{
    BasicConsumeOptions, BasicGetOptions, BasicPublishOptions, BasicRejectOptions,
    ConfirmSelectOptions, ExchangeDeclareOptions, QueueDeclareOptions, QueueDeleteOptions,
};
use lapin::types::FieldTable;
use lapin::{BasicProperties, Channel, ExchangeKind};
use serde_json::{Map, Value, json};
use tokio::time::{sleep, timeout};

use super::connect::Connection;
use super::delays::delay_prefix;
use super::error::{BrokerError, in_time};
use super::topology::{
    Arguments, Target, arguments, bind, declare, declare_exchange, declare_with, look_up,
    unlimited_deliveries,
};
use super::values::short;

/// A probe finds a delivery limit below the first, and a maximum length below the second.
pub(crate) const PROBED_DELIVERIES: u32 = 25;
pub(crate) const PROBED_LENGTH: u32 = 1000;
/// A probe queue that we could not delete goes by itself this long after its use.
const LEFT_OVER_FOR: Duration = Duration::from_secs(60);

/// Publishes `size` bytes in a transaction that is rolled back. That meets an alarm, a missing
/// permission and `max_message_size`, and reaches no queue.
pub(super) async fn try_publishing(
    connection: &Connection,
    size: usize,
) -> Result<(), BrokerError> {
    let trying = async {
        let channel = connection.channel().await?;
        in_time(async {
            channel.tx_select().await?;
            let (options, properties) =
                (BasicPublishOptions::default(), BasicProperties::default());
            channel
                .basic_publish(short(""), short(""), options, &vec![0; size], properties)
                .await?;
            channel.tx_rollback().await
        })
        .await
    };
    let blocked = async {
        while !connection.status().blocked() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        tried = trying => tried.map_err(|error| match error.size_limit() {
            Some(limit) => BrokerError::TooLarge { positions: vec![0], limit },
            None => error,
        }),
        () = blocked => Err(BrokerError::Blocked),
    }
}

/// A name that no delay queue has, but that the patterns for those match.
pub(crate) fn like_a_delay_queue(queue: &str) -> String {
    format!("{}0{}", delay_prefix(queue), fastrand::u32(..))
}

/// It both begins and ends as the name `queue.suffix` does.
pub(crate) fn like_a_side_queue(queue: &str, suffix: &str) -> String {
    format!("{queue}.{suffix}.{}.{suffix}", fastrand::u32(..))
}

/// A queue that goes with its connection.
pub(super) async fn declare_temporary(
    connection: &Connection,
    name: &str,
) -> Result<(), BrokerError> {
    let classic = arguments([("x-queue-type", json!("classic"))]);
    declare_with(connection, name, QueueDeclareOptions::exclusive(), &classic).await.map(drop)
}

pub(super) async fn delete(connection: &Connection, name: &str) -> Result<(), BrokerError> {
    let channel = connection.channel().await?;
    in_time(channel.queue_delete(short(name), QueueDeleteOptions::default())).await.map(drop)
}

/// A quorum queue of our own, whose name draws the policies that we cannot read.
struct ProbeQueue<'a> {
    connection: &'a Connection,
    name: &'a str,
    channel: Channel,
}

/// The delivery limit that policies give a quorum queue of this name, if it is a low one.
pub(super) async fn delivery_limit(
    connection: &Connection,
    name: &str,
) -> Result<Option<u32>, BrokerError> {
    let probe = ProbeQueue::declare(connection, name, Duration::ZERO).await?;
    let limit = probe.delivery_limit().await;
    delete(connection, name).await.and(limit)
}

/// What policies do to a quorum queue of this name within `wait`, by their keys. A value that
/// cannot be measured is `null`.
pub(super) async fn effects(
    connection: &Connection,
    name: &str,
    wait: Duration,
) -> Result<Map<String, Value>, BrokerError> {
    let probe = ProbeQueue::declare(connection, name, wait).await?;
    let effects = probe.effects(wait).await;
    delete(connection, name).await.and(effects)
}

impl<'a> ProbeQueue<'a> {
    async fn declare(
        connection: &'a Connection,
        name: &'a str,
        used_for: Duration,
    ) -> Result<Self, BrokerError> {
        let mut settings = unlimited_deliveries();
        settings.extend(arguments([
            ("x-expires", json!((used_for + LEFT_OVER_FOR).as_millis() as u64)),
            ("x-dead-letter-exchange", json!(name)),
        ]));
        declare(connection, name, &settings).await?;
        let channel = connection.channel().await?;
        in_time(channel.confirm_select(ConfirmSelectOptions::default())).await?;
        Ok(Self { connection, name, channel })
    }

    async fn effects(&self, wait: Duration) -> Result<Map<String, Value>, BrokerError> {
        let mut effects = Map::new();
        let mut found = |key: &str, value| effects.insert(key.to_owned(), value);
        if let Some(limit) = self.delivery_limit().await? {
            found("delivery-limit", json!(limit));
        }
        if let Some(key) = self.dead_letter_routing_key().await?.filter(|key| key != self.name) {
            found("dead-letter-routing-key", json!(key));
        }
        self.publish(PROBED_LENGTH).await?;
        let kept = self.length().await?.unwrap_or(0);
        sleep(wait).await;
        match self.length().await? {
            None => found("expires", Value::Null),
            Some(left) if left < kept || left == 0 => found("message-ttl", Value::Null),
            Some(left) if left < PROBED_LENGTH => found("max-length", Value::Null),
            Some(_) => None,
        };
        Ok(effects)
    }

    async fn delivery_limit(&self) -> Result<Option<u32>, BrokerError> {
        self.publish(1).await?;
        for returns in 0..=PROBED_DELIVERIES {
            // A reject counts on every version; a nack does not from 4.3.
            if !self.get_and_reject(returns < PROBED_DELIVERIES).await? {
                return Ok(Some(returns.saturating_sub(1)));
            }
        }
        Ok(None)
    }

    /// The key with which a message leaves it, unless none arrives.
    async fn dead_letter_routing_key(&self) -> Result<Option<String>, BrokerError> {
        let (connection, outlet) = (self.connection, format!("{}0", self.name));
        let temporary =
            ExchangeDeclareOptions { auto_delete: true, durable: true, ..Default::default() };
        declare_temporary(connection, &outlet).await?;
        declare_exchange(connection, self.name, ExchangeKind::Fanout, temporary, &Arguments::new())
            .await?;
        bind(connection, self.name, "", Target::Queue(&outlet)).await?;
        let channel = connection.channel().await?;
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let consuming =
            channel.basic_consume(short(&outlet), short(""), options, FieldTable::default());
        let mut arrivals = in_time(consuming).await?;

        self.publish(1).await?;
        self.get_and_reject(false).await?;
        let arrival = timeout(Duration::from_secs(3), arrivals.next()).await.ok().flatten();
        delete(connection, &outlet).await?;
        Ok(arrival.transpose()?.map(|delivery| delivery.routing_key.to_string()))
    }

    async fn publish(&self, count: u32) -> Result<(), BrokerError> {
        in_time(async {
            let mut confirms = Vec::new();
            for _ in 0..count {
                let (options, properties) =
                    (BasicPublishOptions::default(), BasicProperties::default());
                let sent = self.channel.basic_publish(
                    short(""),
                    short(self.name),
                    options,
                    b"",
                    properties,
                );
                confirms.push(sent.await?);
            }
            futures_util::future::try_join_all(confirms).await.map(drop)
        })
        .await
    }

    /// False if it is empty.
    async fn get_and_reject(&self, requeue: bool) -> Result<bool, BrokerError> {
        let got =
            in_time(self.channel.basic_get(short(self.name), BasicGetOptions::default())).await?;
        let Some(message) = got else { return Ok(false) };
        in_time(self.channel.basic_reject(message.delivery_tag, BasicRejectOptions { requeue }))
            .await?;
        Ok(true)
    }

    async fn length(&self) -> Result<Option<u32>, BrokerError> {
        Ok(look_up(self.connection, self.name).await?.map(|queue| queue.message_count()))
    }
}
