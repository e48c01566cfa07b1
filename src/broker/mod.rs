//! RabbitMQ: consuming, publishing, delays and dead letters. No other module knows `lapin`.
//!
//! Each queue is consumed on a connection of its own, so that trouble with one stays there. All
//! publishing shares another, because a resource alarm blocks a publishing connection, acks included.

mod acks;
mod answers;
mod connect;
mod consumer;
mod dead;
mod envelope;
mod ladder;
mod publisher;
mod topology;
mod values;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use tokio::time::{Instant, sleep};

use crate::config::{Config, QueueConfig, UnreadableFile};
use crate::job::{Death, Properties, Trail};
pub(crate) use answers::Outcome;
use connect::Connector;
pub(crate) use consumer::{Consumer, Delivery, Origin};
pub(crate) use dead::{DeadLetter, DeadLetters};
use envelope::Letter;
pub(crate) use envelope::{MAX_HEADERS, NewJob};
use ladder::Ladder;
use publisher::Publisher;
pub(crate) use topology::Depth;

/// How long the broker may take over any one thing before we take it for silent.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(crate) enum BrokerError {
    #[error("cannot connect to RabbitMQ at {url}: {cause}")]
    Connect { url: String, cause: String },
    #[error("RabbitMQ: {0}")]
    Amqp(lapin::Error),
    #[error(
        "RabbitMQ sent a message that cannot be read, such as one whose id or header name is not UTF-8; \
         only a quorum queue's delivery limit, or another client, can remove it"
    )]
    Unreadable,
    #[error("RabbitMQ did not answer in time")]
    Silent,
    #[error("RabbitMQ ended the consumer: the queue was deleted, or the connection was closed")]
    ConsumerEnded,
    #[error("RabbitMQ has no queue for the message")]
    Unrouted,
    #[error("RabbitMQ refused the message; its queue may be full")]
    Refused {
        /// It took none of the messages that were sent together.
        wholly: bool,
    },
    #[error("no job in the config has the queue {0:?}")]
    UnknownQueue(String),
    #[error("{0}")]
    File(#[from] UnreadableFile),
}

impl From<lapin::Error> for BrokerError {
    fn from(error: lapin::Error) -> Self {
        match error.kind() {
            lapin::ErrorKind::ParsingError(_) => Self::Unreadable,
            _ => Self::Amqp(error),
        }
    }
}

impl BrokerError {
    fn is(&self, code: AMQPSoftError) -> bool {
        let Self::Amqp(error) = self else { return false };
        matches!(error.kind(), lapin::ErrorKind::ProtocolError(error) if *error.kind() == AMQPErrorKind::Soft(code))
    }

    /// The client library cannot parse a message, and ends its connection over it.
    pub fn is_unreadable_message(&self) -> bool {
        matches!(self, Self::Unreadable)
    }

    fn is_not_found(&self) -> bool {
        self.is(AMQPSoftError::NOTFOUND)
    }
}

async fn in_time<T, E: Into<BrokerError>>(
    call: impl Future<Output = Result<T, E>>,
) -> Result<T, BrokerError> {
    tokio::time::timeout(PATIENCE, call).await.map_err(|_| BrokerError::Silent)?.map_err(Into::into)
}

/// A work queue, with the delay queues that lead to it.
struct Queue {
    name: String,
    config: QueueConfig,
    ladder: Ladder,
}

/// Connects when first used. A method that publishes returns `Ok` only for messages that the
/// broker has both routed and confirmed.
pub(crate) struct Broker {
    connector: Arc<Connector>,
    publisher: Publisher,
    queues: HashMap<String, Queue>,
}

impl Broker {
    pub fn new(config: &Config) -> Self {
        let connector = Arc::new(Connector::new(config.amqp.clone()));
        let queues = config.queues.iter().map(|(name, config)| {
            (
                name.clone(),
                Queue { name: name.clone(), config: config.clone(), ladder: Ladder::default() },
            )
        });
        Self { publisher: Publisher::new(connector.clone()), connector, queues: queues.collect() }
    }

    fn queue(&self, name: &str) -> Result<&Queue, BrokerError> {
        self.queues.get(name).ok_or_else(|| BrokerError::UnknownQueue(name.to_owned()))
    }

    /// Publishes new jobs, in order.
    pub async fn enqueue(
        &self,
        queue: &str,
        jobs: &[NewJob<'_>],
        delay: Duration,
    ) -> Result<(), BrokerError> {
        let due = SystemTime::now() + delay;
        let letters: Vec<_> = jobs.iter().map(|job| Letter::new_job(job, queue, due)).collect();
        self.send(self.queue(queue)?, &letters, delay).await
    }

    /// Publishes a copy of a delivery to the back of its queue, with a new trail.
    pub async fn republish(
        &self,
        queue: &str,
        delivery: &Delivery,
        trail: &Trail,
        delay: Duration,
    ) -> Result<(), BrokerError> {
        self.send(self.queue(queue)?, &[Letter::copy(&delivery.received, trail)], delay).await
    }

    /// Publishes a copy of a delivery to the dead letters. `job` is its name and id, where known.
    pub async fn bury(
        &self,
        queue: &str,
        delivery: &Delivery,
        job: (Option<&str>, Option<&str>),
        attempts: u32,
        death: &Death,
    ) -> Result<(), BrokerError> {
        let letters = Letter::dead(&delivery.received, job, attempts, death);
        let dead = topology::dead_name(queue);
        match self.publisher.publish("", &dead, &letters).await {
            Err(BrokerError::Unrouted) => {
                topology::ensure_dead_queue(&*self.publisher.connection().await?, queue).await?;
                self.publisher.publish("", &dead, &letters).await
            }
            sent => sent,
        }
    }

    /// Answers the caller that a message names in `reply_to`, if it has one and is still there.
    pub async fn answer(
        &self,
        request: &Properties,
        outcome: Outcome,
        body: &str,
    ) -> Result<(), BrokerError> {
        let Some(reply_to) = request.reply_to.as_deref().filter(|queue| !queue.is_empty()) else {
            return Ok(());
        };
        match self.publisher.publish("", reply_to, &[Letter::answer(request, outcome, body)]).await
        {
            Err(BrokerError::Unrouted | BrokerError::Refused { .. }) => Ok(()),
            sent => sent,
        }
    }

    async fn send(
        &self,
        queue: &Queue,
        letters: &[Letter<'_>],
        delay: Duration,
    ) -> Result<(), BrokerError> {
        let due = Instant::now() + delay;
        match self.route_and_publish(queue, letters, due).await {
            Err(error) if matches!(error, BrokerError::Unrouted) || error.is_not_found() => {
                queue.ladder.forget();
                queue.ensure(&*self.publisher.connection().await?).await?;
                self.route_and_publish(queue, letters, due).await
            }
            sent => sent,
        }
    }

    async fn route_and_publish(
        &self,
        queue: &Queue,
        letters: &[Letter<'_>],
        due: Instant,
    ) -> Result<(), BrokerError> {
        // RabbitMQ 3.10 refuses messages for a quorum queue that somebody else is still declaring.
        let mut pauses = [50, 100, 200, 400, 800].map(Duration::from_millis).into_iter();
        loop {
            let (exchange, routing_key) = queue.route(&self.publisher, due).await?;
            match (self.publisher.publish(&exchange, &routing_key, letters).await, pauses.next()) {
                (Err(BrokerError::Refused { wholly: true }), Some(pause)) => sleep(pause).await,
                (sent, _) => return sent,
            }
        }
    }

    pub async fn close(&self) {
        self.publisher.close().await;
    }
}
