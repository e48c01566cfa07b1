//! Everything that talks to RabbitMQ. No other module uses `lapin`, the AMQP client library.
//!
//! [`Broker`] is the entry point. Each queue is consumed on a connection of its own, so that
//! trouble with one queue stays there. All publishing shares another connection, because RabbitMQ's
//! memory or disk alarm blocks any connection that publishes, acks included.
//!
//! Each module imports only those above it:
//!
//! - `error`: what can go wrong, and the timeout of a request.
//! - `message`: reading a message's properties and headers.
//! - `connection`: opening connections.
//! - `publish`: building messages, and publishing them with confirms.
//! - `queues`: declaring a work queue, its delay and overflow queues, and its dead letters.
//! - `inspect`: finding out the broker's policies, permissions and limits.
//! - `consume`: taking deliveries, and settling them.
//! - `letters`: reading dead letters and delayed jobs for an operator.
//! - `order`: the queues and consumers behind an ordered queue.
//! - `outbox`: publishing the messages of a database's outbox, in their order.
//! - `expiry`: keeping a policy from deleting idle queues.
//! - `witness`: the exchanges that show whether Redis has lost data.

mod connection;
mod consume;
mod error;
mod expiry;
mod inspect;
mod letters;
mod message;
mod order;
mod outbox;
mod publish;
mod queues;
#[cfg(test)]
mod tests;
mod witness;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::select_all;

use crate::config::{Config, QueueConfig};
use crate::job::{FailureCause, OwnHeaders, Place, Properties, Publication, SequencerSource};
use connection::connect::{Connector, Transport};
pub(crate) use consume::ack_watch::AckWatcher;
use consume::answer_queue::AnswerQueue;
pub(crate) use consume::consumer::Consumer;
pub(crate) use consume::delivery::{Delivery, DeliveryPurpose};
pub(crate) use consume::overflow_opener::OverflowOpener;
pub(crate) use error::BrokerError;
pub(crate) use inspect::inspector::{Inspector, Permission};
pub(crate) use inspect::policies::{Policies, Policy};
pub(crate) use inspect::probe::{
    PROBED_DELIVERIES, PROBED_LENGTH, delay_queue_probe_name, side_queue_probe_name,
};
pub(crate) use letters::letter::{Letter, LetterKind};
pub(crate) use letters::session::{LetterSession, is_full_batch};
pub(crate) use message::checks::{check_headers, check_publication};
pub(crate) use message::headers::MAX_HEADER_BYTES;
pub(crate) use message::incoming::as_received;
pub(crate) use order::sequencer_consumers::{OtherConsumers, SequencerConsumers};
pub(crate) use order::sequencer_lock::sequencer_lock_name;
pub(crate) use outbox::RelayedMessage;
use publish::outgoing::OutgoingMessage;
pub(crate) use publish::outgoing::{AnswerKind, NewJob, truncate_middle};
use publish::publisher::Publisher;
pub(crate) use queues::declaration::Declaration;
pub(crate) use queues::delays::{delay_queue_names, fallback_exchange_names};
pub(crate) use queues::overflow::overflow_queue_name;
pub(crate) use queues::topology::{NO_DELIVERY_LIMIT, QueueCounts};
use queues::work_queue::WorkQueue;
pub(crate) use queues::work_queue::{QueueDepth, dead_queue_name};
pub(crate) use witness::WitnessExchanges;

/// The handle to RabbitMQ, which connects when it is first used. A method that publishes a job or a copy returns `Ok`
/// only once the broker has both routed and confirmed it. Publications and answers need no queue to take them.
pub(crate) struct Broker {
    connector: Arc<Connector>,
    publisher: Arc<Publisher>,
    queues: HashMap<String, Arc<WorkQueue>>,
}

impl Broker {
    pub fn new(config: &Config) -> Self {
        let connector = Arc::new(Connector::new(config.amqp.clone()));
        let mut queues = HashMap::new();
        for (name, queue_config) in &config.queues {
            queues.insert(name.clone(), Arc::new(WorkQueue::new(name, queue_config)));
        }
        Self { publisher: Publisher::new(&connector).into(), connector, queues }
    }

    fn queue(&self, name: &str) -> Result<&Arc<WorkQueue>, BrokerError> {
        self.queues.get(name).ok_or_else(|| BrokerError::UnknownQueue(name.to_owned()))
    }

    /// Opens a consumer of the queue's jobs, and declares the queue if it is missing.
    pub async fn consumer(&self, queue: &str) -> Result<Consumer, BrokerError> {
        let queue = self.queue(queue)?;
        let consumer = Consumer::open(&self.connector, queue.consumed()).await?;
        // With a sequencer, the queue that producers publish to is not the consumed one, and must be declared apart.
        if queue.forwarded.is_some() {
            queue.ensure(&consumer.connection).await?;
        }
        Ok(consumer)
    }

    pub async fn sequencer_consumers(
        &self,
        queue: &str,
    ) -> Result<SequencerConsumers, BrokerError> {
        SequencerConsumers::open(&self.connector, &self.publisher, self.queue(queue)?).await
    }

    pub async fn witness_exchanges(&self) -> Result<WitnessExchanges, BrokerError> {
        self.connector.connect("witness", Transport::Direct).await.map(WitnessExchanges)
    }

    /// Publishes copies of an ordered queue's jobs, each with the given place. They go to the
    /// queue `to`, which is one that the sequencer reads, or with `None` to the queue from which replicas run them.
    pub async fn forward_ordered_jobs(
        &self,
        queue: &str,
        to: Option<SequencerSource>,
        jobs: &[(Arc<Delivery>, Option<Place>)],
    ) -> Result<(), BrokerError> {
        let queue = self.queue(queue)?;
        let target = to.map_or_else(|| queue.consumed().clone(), |source| queue.for_source(source));
        let copies: Vec<_> = jobs
            .iter()
            .map(|(delivery, place)| OutgoingMessage::copy_with_place(&delivery.incoming, *place))
            .collect();
        target.send(&self.publisher, &copies, Duration::ZERO).await
    }

    /// Whether any replica takes the queue's jobs from a sequencer.
    pub async fn has_forwarded_queue_consumers(&self, queue: &str) -> Result<bool, BrokerError> {
        let connection = self.publisher.connection().await?;
        let forwarded = self.queue(queue)?.forwarded_queue();
        Ok(queues::topology::count(&connection, &forwarded.name).await?.consumers > 0)
    }

    /// Moves the jobs that have a place back to a queue that is no longer ordered. Returns how many it
    /// has moved, and whether more may come: from a delay, or from a replica that still holds them.
    pub async fn return_ordered_jobs(&self, queue: &str) -> Result<(usize, bool), BrokerError> {
        order::return_jobs::return_jobs(&self.connector, &self.publisher, self.queue(queue)?).await
    }

    /// Publishes new jobs, in order.
    pub async fn enqueue(
        &self,
        queue: &str,
        jobs: &[NewJob<'_>],
        delay: Duration,
    ) -> Result<(), BrokerError> {
        let due = SystemTime::now() + delay;
        let messages: Vec<_> =
            jobs.iter().map(|job| OutgoingMessage::new_job(job, queue, due)).collect();
        // A fan-in's last child may end in a replica whose config lacks the queue of its `then` job.
        let unconfigured =
            || WorkQueue::new(queue, &QueueConfig { declare: false, ..Default::default() });
        let queue = self.queues.get(queue).cloned().unwrap_or_else(|| unconfigured().into());
        queue.send(&self.publisher, &messages, delay).await
    }

    /// Publishes to one of the user's exchanges, in order. A message that no queue takes is no error.
    pub async fn publish(
        &self,
        exchange: &str,
        messages: &[&Publication],
        traceparent: Option<&str>,
    ) -> Result<(), BrokerError> {
        let messages: Vec<_> = messages
            .iter()
            .map(|message| OutgoingMessage::publication(message, traceparent))
            .collect();
        match self.publisher.publish("", "", &messages).await {
            Err(error) if error.is_not_found() => Err(BrokerError::NoExchange(exchange.to_owned())),
            sent => sent,
        }
    }

    /// Connects for publishing, unless there is a connection. It fails if an alarm blocks that connection.
    pub async fn check_publishing(&self) -> Result<(), BrokerError> {
        let is_blocked = self.publisher.connection().await?.status().blocked();
        if is_blocked { Err(BrokerError::Blocked) } else { Ok(()) }
    }

    /// Publishes messages of an outbox, in order, whatever their destinations.
    pub async fn relay(&self, messages: &[RelayedMessage<'_>]) -> Result<(), BrokerError> {
        outbox::publish(&self.publisher, &self.queues, messages).await
    }

    /// Publishes a copy of a delivery to the back of its queue, with `own_headers` in place of its own.
    pub async fn republish(
        &self,
        queue: &str,
        delivery: &Delivery,
        own_headers: &OwnHeaders,
        delay: Duration,
    ) -> Result<(), BrokerError> {
        let copy = [OutgoingMessage::copy(&delivery.incoming, own_headers)];
        self.queue(queue)?.for_copy(own_headers).send(&self.publisher, &copy, delay).await
    }

    /// Publishes copies of deliveries to one of their queue's overflow queues, in order, each with the given headers.
    pub async fn set_aside(
        &self,
        queue: &str,
        number: usize,
        jobs: &[(&Delivery, &OwnHeaders)],
    ) -> Result<(), BrokerError> {
        let copies: Vec<_> = jobs
            .iter()
            .map(|(delivery, headers)| OutgoingMessage::copy(&delivery.incoming, headers))
            .collect();
        let overflow_queue = self.queue(queue)?.consumed().overflow_queue(number);
        overflow_queue.send(&self.publisher, &copies, Duration::ZERO).await
    }

    /// Publishes a copy of a delivery to the dead letters. `job` is the job's name and id, where known.
    pub async fn dead_letter(
        &self,
        queue: &str,
        delivery: &Delivery,
        job: (Option<&str>, Option<&str>),
        attempts: u32,
        death: &FailureCause,
    ) -> Result<(), BrokerError> {
        let messages = OutgoingMessage::dead(&delivery.incoming, job, attempts, death);
        self.queue(queue)?.send_dead(&self.publisher, &messages).await
    }

    /// Sends an answer to the request's `reply_to` queue, if it names one and that queue still exists. An answer
    /// that the queue refuses is dropped.
    pub async fn answer(
        &self,
        request: &Properties,
        kind: AnswerKind,
        body: &str,
    ) -> Result<(), BrokerError> {
        let Some(reply_to) = request.reply_to.as_deref().filter(|queue| !queue.is_empty()) else {
            return Ok(());
        };
        let answer = [OutgoingMessage::answer(request, kind, body)];
        match self.publisher.publish("", reply_to, &answer).await {
            Err(BrokerError::Unrouted { .. } | BrokerError::Refused { .. }) => Ok(()),
            sent => sent,
        }
    }

    /// Whether an alarm holds up all that we publish.
    pub fn is_blocked(&self) -> bool {
        self.publisher.is_blocked()
    }

    pub async fn answer_queue(&self) -> Result<AnswerQueue, BrokerError> {
        AnswerQueue::declare(&*self.publisher.connection().await?).await
    }

    /// Begins to read a queue's letters. While another process reads the same letters, this waits
    /// and calls `waiting` again and again.
    pub async fn read_letters(
        &self,
        queue: &str,
        kind: LetterKind,
        waiting: &(dyn Fn() + Sync),
    ) -> Result<LetterSession<'_>, BrokerError> {
        LetterSession::open(&self.connector, &self.publisher, self.queue(queue)?, kind, waiting)
            .await
    }

    /// Counts a queue's messages, and declares again any delay queue that has vanished. It looks for delay queues that
    /// other processes have added only if it is asked to, since the broker logs each miss as an error.
    pub async fn depth(
        &self,
        queue: &str,
        find_unknown_delay_queues: bool,
    ) -> Result<QueueDepth, BrokerError> {
        self.queue(queue)?
            .depth(&*self.publisher.connection().await?, find_unknown_delay_queues)
            .await
    }

    /// Declares the dead-letter queue and the delay queues of a consumed queue. That also restores
    /// the bindings from the delay queues, which are lost when the queue is deleted.
    pub async fn declare_side_queues(&self, queue: &str) -> Result<(), BrokerError> {
        let queue = self.queue(queue)?;
        let connection = self.publisher.connection().await?;
        queue.ensure_dead_queue(&connection).await?;
        if let Some(forwarded) = &queue.forwarded {
            forwarded.delays.redeclare(&connection).await?;
        }
        queue.delays.redeclare(&connection).await
    }

    /// Keeps a policy's `expires` from deleting a queue's delay queues and dead letters.
    pub async fn prevent_expiry(&self, queue: &str) -> Result<Infallible, BrokerError> {
        let queue = self.queue(queue)?;
        let all = [Some(queue), queue.forwarded.as_ref()].into_iter().flatten();
        Ok(select_all(all.map(|queue| Box::pin(expiry::prevent(&self.connector, queue)))).await.0)
    }

    pub async fn close(&self) {
        self.publisher.close().await;
    }
}
