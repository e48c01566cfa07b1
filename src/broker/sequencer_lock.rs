//! How a sequencer knows that no earlier one is still connected to the broker.
//!
//! While a node is down, a quorum queue goes on counting its consumers, and its exclusive queues stay
//! taken. So neither can tell. But a queue with a single active consumer moves on to the next one, just
//! when the other queues take back what that node's consumers held. Every sequencer consumes such a queue,
//! and is the only one once it has been sent a message.

use std::time::Duration;

use futures_util::StreamExt;
use lapin::options::BasicConsumeOptions;
use lapin::types::FieldTable;
use serde_json::json;
use tokio::time::timeout;

use super::connect::Connection;
use super::error::{BrokerError, in_time};
use super::outgoing::Outgoing;
use super::publisher::Publisher;
use super::queue::dead_name;
use super::topology::{arguments, declare_if_missing};
use super::values::short;

/// How long one try waits for its message.
const DELIVERY_WAIT: Duration = Duration::from_millis(100);

/// The name is one of those for which a daemon has always needed permissions.
pub(crate) fn sequencer_lock_name(queue: &str) -> String {
    format!("{}.sequencer", dead_name(queue))
}

/// It is held, or waited for, until its connection closes.
pub(super) struct SequencerLock {
    name: String,
    consumer: lapin::Consumer,
    is_held: bool,
}

impl SequencerLock {
    pub async fn wait_in_line(connection: &Connection, queue: &str) -> Result<Self, BrokerError> {
        let name = sequencer_lock_name(queue);
        let single = [("x-queue-type", json!("quorum")), ("x-single-active-consumer", json!(true))];
        declare_if_missing(connection, &name, &arguments(single)).await?;
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let channel = connection.channel().await?;
        let consuming =
            channel.basic_consume(short(&name), short(""), options, FieldTable::default());
        Ok(Self { consumer: in_time(consuming).await?, name, is_held: false })
    }

    /// The message goes through the `publisher`, as an alarm blocks any connection that has published.
    pub async fn try_acquire(&mut self, publisher: &Publisher) -> Result<bool, BrokerError> {
        if !self.is_held {
            publisher.publish("", &self.name, &[Outgoing::empty()]).await?;
            if let Ok(delivery) = timeout(DELIVERY_WAIT, self.consumer.next()).await {
                self.is_held = delivery.ok_or(BrokerError::ConsumerEnded)?.map(|_| true)?;
            }
        }
        Ok(self.is_held)
    }
}
