//! How a sequencer knows that no earlier one is still connected to the broker.
//!
//! While a node is down, a quorum queue goes on counting that node's consumers, and the node's
//! exclusive queues stay taken. So neither shows that a sequencer is gone. But a queue with a
//! single active consumer moves on to the next consumer just when the other queues take back what
//! that node's consumers held. Every sequencer consumes such a queue, and holds the lock once that
//! queue has delivered a message to it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use serde_json::json;
use tokio::time::timeout;

use crate::broker::connection::connect::Connection;
use crate::broker::error::BrokerError;
use crate::broker::publish::outgoing::OutgoingMessage;
use crate::broker::publish::publisher::Publisher;
use crate::broker::queues::topology::{arguments, consume_without_acks, declare_if_missing};
use crate::broker::queues::work_queue::dead_queue_name;

/// How long one try waits for its message.
const DELIVERY_WAIT: Duration = Duration::from_millis(100);

/// The name begins like that of the dead letters, for which the user has permissions already.
pub(crate) fn sequencer_lock_name(queue: &str) -> String {
    format!("{}.sequencer", dead_queue_name(queue))
}

/// The lock is held, or waited for, until its connection closes.
pub(super) struct SequencerLock {
    name: String,
    consumer: lapin::Consumer,
    /// The lock's own connection never publishes, as an alarm would then block it.
    publisher: Arc<Publisher>,
    is_held: bool,
}

impl SequencerLock {
    pub async fn wait_in_line(
        connection: &Connection,
        publisher: &Arc<Publisher>,
        queue: &str,
    ) -> Result<Self, BrokerError> {
        let name = sequencer_lock_name(queue);
        let single = [("x-queue-type", json!("quorum")), ("x-single-active-consumer", json!(true))];
        declare_if_missing(connection, &name, &arguments(single)).await?;
        let consumer = consume_without_acks(&connection.channel().await?, &name).await?;
        Ok(Self { consumer, name, publisher: publisher.clone(), is_held: false })
    }

    /// Sends the lock's queue a message, and returns whether it came to us.
    pub async fn try_acquire(&mut self) -> Result<bool, BrokerError> {
        if !self.is_held {
            let default_exchange = "";
            let empty = [OutgoingMessage::default()];
            self.publisher.publish(default_exchange, &self.name, &empty).await?;
            if let Ok(delivery) = timeout(DELIVERY_WAIT, self.consumer.next()).await {
                delivery.ok_or(BrokerError::ConsumerEnded)??;
                self.is_held = true;
            }
        }
        Ok(self.is_held)
    }
}
