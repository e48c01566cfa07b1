//! Reading, replaying and removing dead letters.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use lapin::options::{BasicAckOptions, BasicGetOptions, QueuePurgeOptions};
use lapin::{Channel, Connection};

use super::envelope::{Letter, Received, header};
use super::topology::{dead_name, look_up};
use super::values::short;
use super::{Broker, BrokerError, connect, in_time};
use crate::job::{Message, Reason, Trail};

pub(crate) struct DeadLetter {
    pub job: Option<String>,
    pub id: Option<String>,
    /// One of ours, or the broker's own, such as `delivery_limit`.
    pub reason: String,
    pub error: String,
    pub attempts: u32,
    /// RFC 3339.
    pub died_at: Option<String>,
    received: Received,
    tag: u64,
}

impl DeadLetter {
    fn new(delivery: lapin::message::Delivery) -> Self {
        let brokers =
            super::envelope::Headers(&delivery.properties).get("x-death").unwrap_or_default();
        let routing_key =
            brokers[0]["routing-keys"][0].as_str().map_or(delivery.routing_key, short);
        let received = Received::new(delivery.data, delivery.properties, &routing_key);
        let (headers, message) = (received.headers(), &received.message);
        let brokers_time = brokers[0]["time"]
            .as_u64()
            .and_then(|seconds| u32::try_from(seconds).ok())
            .map(|seconds| {
                humantime::format_rfc3339(
                    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()),
                )
                .to_string()
            });
        Self {
            job: headers.text(header::DEAD_JOB).or_else(|| message.trail.job.clone()),
            id: headers.text(header::DEAD_ID).or_else(|| message.properties.message_id.clone()),
            reason: headers
                .text(header::REASON)
                .unwrap_or_else(|| brokers[0]["reason"].as_str().unwrap_or("unknown").to_owned()),
            error: headers
                .text(header::ERROR)
                .unwrap_or_else(|| "RabbitMQ itself dead-lettered this message".to_owned()),
            attempts: headers.count(header::ATTEMPTS),
            died_at: headers.text(header::DIED_AT).or(brokers_time),
            tag: delivery.delivery_tag,
            received,
        }
    }

    pub fn message(&self) -> &Arc<Message> {
        &self.received.message
    }

    /// False for the second half of a dead letter whose headers were too large.
    pub fn is_job(&self) -> bool {
        self.reason != Reason::Headers.as_str()
    }
}

/// One pass over a queue's dead letters, oldest first. Those that it has read are hidden from other
/// readers until it is closed or dropped; then all that were not removed are there again.
pub(crate) struct DeadLetters<'a> {
    broker: &'a Broker,
    queue: &'a str,
    connection: Connection,
    channel: Channel,
    unread: u32,
}

impl Broker {
    pub async fn dead_letters<'a>(
        &'a self,
        queue: &'a str,
    ) -> Result<DeadLetters<'a>, BrokerError> {
        self.queue(queue)?;
        let connection = self.connector.connect("dead letters").await?;
        // Only those that are there now: a replayed job that dies again is not met a second time.
        let unread =
            look_up(&connection, &dead_name(queue)).await?.map_or(0, |dead| dead.message_count());
        let channel = in_time(connection.create_channel()).await?;
        Ok(DeadLetters { broker: self, queue, connection, channel, unread })
    }
}

impl DeadLetters<'_> {
    pub fn unread(&self) -> u32 {
        self.unread
    }

    pub async fn next(&mut self) -> Result<Option<DeadLetter>, BrokerError> {
        let Some(unread) = self.unread.checked_sub(1) else { return Ok(None) };
        self.unread = unread;
        let found = in_time(
            self.channel.basic_get(short(&dead_name(self.queue)), BasicGetOptions::default()),
        )
        .await?;
        Ok(found.map(|message| DeadLetter::new(message.delivery)))
    }

    /// Sends the job back to its queue as attempt 1, and only then removes its dead letter.
    pub async fn replay(&self, letter: DeadLetter) -> Result<(), BrokerError> {
        let trail = Trail {
            attempts: 0,
            deferrals: 0,
            due: Some(SystemTime::now()),
            ..letter.message().trail.clone()
        };
        self.broker
            .send(
                self.broker.queue(self.queue)?,
                &[Letter::copy(&letter.received, &trail)],
                Duration::ZERO,
            )
            .await?;
        self.remove(letter).await
    }

    pub async fn remove(&self, letter: DeadLetter) -> Result<(), BrokerError> {
        in_time(self.channel.basic_ack(letter.tag, BasicAckOptions::default())).await
    }

    /// Removes all that are not yet read, and returns their number.
    pub async fn purge(&mut self) -> Result<u32, BrokerError> {
        if std::mem::take(&mut self.unread) == 0 {
            return Ok(0);
        }
        in_time(
            self.channel.queue_purge(short(&dead_name(self.queue)), QueuePurgeOptions::default()),
        )
        .await
    }

    pub async fn close(self) -> Result<(), BrokerError> {
        in_time(self.channel.close(200, "closing".into())).await?;
        connect::close(&self.connection).await;
        Ok(())
    }
}
