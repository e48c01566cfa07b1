//! Probes: finding out what the broker would do, by trying it where no job is harmed.

use std::time::Duration;

use futures_util::StreamExt;
use lapin::options::{BasicPublishOptions, BasicRejectOptions, ExchangeDeclareOptions};
use lapin::{BasicProperties, Channel, ExchangeKind};
use serde_json::{Map, Value, json};
use tokio::time::{sleep, timeout};

use crate::broker::connection::connect::Connection;
use crate::broker::error::{BrokerError, with_timeout};
use crate::broker::message::values::short_string;
use crate::broker::queues::delays::delay_prefix;
use crate::broker::queues::topology::{
    Arguments, BindingTarget, arguments, bind, consume_without_acks, declare, declare_exchange,
    declare_temporary, delete_queue, get_message, look_up, unlimited_delivery_arguments,
};

/// A probe finds a delivery limit only if it is below this.
pub(crate) const PROBED_DELIVERIES: u32 = 25;
/// A probe finds a queue's maximum length only if it is below this.
pub(crate) const PROBED_LENGTH: u32 = 1000;
/// A probe queue that we could not delete goes by itself this long after its use.
const LEFTOVER_LIFETIME: Duration = Duration::from_secs(60);

/// Publishes `size` bytes in a transaction that is rolled back. The message reaches no queue, but
/// an alarm, a missing permission or `max_message_size` stops it like any other.
pub(crate) async fn try_publishing(
    connection: &Connection,
    size: usize,
) -> Result<(), BrokerError> {
    let trying = async {
        let channel = connection.channel().await?;
        let rolled_back = with_timeout(async {
            channel.tx_select().await?;
            // No queue has the empty name.
            publish_zeros(&channel, "", size).await?;
            channel.tx_rollback().await
        });
        match rolled_back.await {
            // The broker closed the channel before the rollback was sent, and `lapin` then drops its
            // reason. A confirm always has the reason. It is not used first, because a message that
            // the broker does accept would count in its metric of unroutable messages.
            Err(BrokerError::Amqp(error))
                if matches!(error.kind(), lapin::ErrorKind::InvalidChannelState(..)) =>
            {
                let channel = connection.confirming_channel().await?;
                with_timeout(async { publish_zeros(&channel, "", size).await?.await.map(drop) })
                    .await
            }
            other => other,
        }
    };
    let blocked = async {
        while !connection.status().blocked() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        tried = trying => tried.map_err(|error| match error.size_limit() {
            // The refused message is the only one that was sent.
            Some(limit) => BrokerError::TooLarge { indexes: vec![0], limit },
            None => error,
        }),
        () = blocked => Err(BrokerError::Blocked),
    }
}

async fn publish_zeros(
    channel: &Channel,
    queue: &str,
    size: usize,
) -> lapin::Result<lapin::PublisherConfirm> {
    let (options, properties) = (BasicPublishOptions::default(), BasicProperties::default());
    channel
        .basic_publish(short_string(""), short_string(queue), options, &vec![0; size], properties)
        .await
}

/// Returns a name that no delay queue has, but that a policy's pattern for delay queues matches.
pub(crate) fn delay_queue_probe_name(queue: &str) -> String {
    // A delay queue's name ends in a number, which never has a leading zero.
    format!("{}0{}", delay_prefix(queue), fastrand::u32(..))
}

/// Returns an unused name that both begins and ends as `<queue>.<suffix>` does.
pub(crate) fn side_queue_probe_name(queue: &str, suffix: &str) -> String {
    format!("{queue}.{suffix}.{}.{suffix}", fastrand::u32(..))
}

/// A quorum queue of our own, named so that the policies which we cannot read apply to it.
pub(super) struct ProbeQueue<'a> {
    connection: &'a Connection,
    name: &'a str,
    channel: Channel,
}

/// Measures the delivery limit that policies give a quorum queue of this name, if it is a low one.
pub(crate) async fn delivery_limit(
    connection: &Connection,
    name: &str,
) -> Result<Option<u32>, BrokerError> {
    let probe = ProbeQueue::declare(connection, name, Duration::ZERO).await?;
    let limit = probe.delivery_limit().await;
    delete_queue(connection, name).await.and(limit)
}

impl<'a> ProbeQueue<'a> {
    pub async fn declare(
        connection: &'a Connection,
        name: &'a str,
        used_for: Duration,
    ) -> Result<Self, BrokerError> {
        let mut settings = unlimited_delivery_arguments();
        settings.extend(arguments([
            ("x-expires", json!((used_for + LEFTOVER_LIFETIME).as_millis() as u64)),
            ("x-dead-letter-exchange", json!(name)),
        ]));
        declare(connection, name, &settings).await?;
        Ok(Self { connection, name, channel: connection.confirming_channel().await? })
    }

    pub async fn effects(&self, wait: Duration) -> Result<Map<String, Value>, BrokerError> {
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
        // The queue drops a message that is returned once more than its limit. The last pass removes one that is left.
        for returns in 0..=PROBED_DELIVERIES {
            // A reject counts on every version; a nack does not from 4.3.
            if !self.get_and_reject(returns < PROBED_DELIVERIES).await? {
                return Ok(Some(returns.saturating_sub(1)));
            }
        }
        Ok(None)
    }

    /// Returns the routing key with which the queue dead-letters a message, unless none arrives.
    async fn dead_letter_routing_key(&self) -> Result<Option<String>, BrokerError> {
        let connection = self.connection;
        // The queue dead-letters to an exchange of its own name, and the outlet receives what arrives there.
        let outlet = format!("{}0", self.name);
        let temporary =
            ExchangeDeclareOptions { auto_delete: true, durable: true, ..Default::default() };
        declare_temporary(connection, &outlet).await?;
        declare_exchange(connection, self.name, ExchangeKind::Fanout, temporary, &Arguments::new())
            .await?;
        bind(connection, self.name, "", BindingTarget::Queue(&outlet)).await?;
        let channel = connection.channel().await?;
        let mut arrivals = consume_without_acks(&channel, &outlet).await?;

        self.publish(1).await?;
        let requeue = false;
        self.get_and_reject(requeue).await?;
        let arrival = timeout(Duration::from_secs(3), arrivals.next()).await.ok().flatten();
        delete_queue(connection, &outlet).await?;
        Ok(arrival.transpose()?.map(|delivery| delivery.routing_key.to_string()))
    }

    /// Publishes `count` empty messages, and waits for their confirms.
    async fn publish(&self, count: u32) -> Result<(), BrokerError> {
        with_timeout(async {
            let mut confirms = Vec::new();
            for _ in 0..count {
                let body_size = 0;
                confirms.push(publish_zeros(&self.channel, self.name, body_size).await?);
            }
            futures_util::future::try_join_all(confirms).await.map(drop)
        })
        .await
    }

    /// Takes one message and rejects it. Returns false if the queue is empty.
    async fn get_and_reject(&self, requeue: bool) -> Result<bool, BrokerError> {
        let Some(message) = get_message(&self.channel, self.name).await? else { return Ok(false) };
        let options = BasicRejectOptions { requeue };
        with_timeout(self.channel.basic_reject(message.delivery_tag, options)).await?;
        Ok(true)
    }

    /// Counts the ready messages. Returns `None` if the queue is gone.
    async fn length(&self) -> Result<Option<u32>, BrokerError> {
        Ok(look_up(self.connection, self.name).await?.map(|counts| counts.ready))
    }
}
