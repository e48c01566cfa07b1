//! RabbitMQ: consuming, publishing, delays and dead letters. No other module knows `lapin`.
//!
//! Each queue is consumed on a connection of its own, so that trouble with one stays there. All
//! publishing shares another, because a resource alarm blocks a publishing connection, acks included.

mod ack_watch;
mod acks;
mod answers;
mod connect;
mod consumer;
mod consumer_channel;
mod declaration;
mod delays;
mod delivery;
mod delivery_limit;
mod envelope;
mod error;
mod expiry;
mod hand_back_order;
mod inspector;
mod letter;
mod ordered;
mod outgoing;
mod policies;
mod probe;
mod publisher;
mod queue;
mod reader;
mod reading;
mod relay;
mod retired;
mod sequencer_lock;
mod sources;
mod subscriptions;
#[cfg(test)]
mod tests;
mod topology;
mod unreadable;
mod values;
mod witness;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::select_all;

use crate::config::{Config, QueueConfig};
use crate::job::{DeathCause, OwnHeaders, Place, Properties, Publication, SequencerSource};
pub(crate) use ack_watch::AckWatcher;
use answers::AnswerQueue;
use connect::{Connector, Transport};
pub(crate) use consumer::Consumer;
pub(crate) use declaration::Declaration;
pub(crate) use delays::{delay_queue_names, way_back_names};
pub(crate) use delivery::{Delivery, DeliveryPurpose};
pub(crate) use envelope::{MAX_HEADERS, as_received, check_headers, check_publication};
pub(crate) use error::BrokerError;
pub(crate) use inspector::{Inspector, Permission};
pub(crate) use letter::{Among, Letter};
use outgoing::Outgoing;
pub(crate) use outgoing::{AnswerKind, NewJob, shorten};
pub(crate) use policies::{Policies, Policy};
pub(crate) use probe::{PROBED_DELIVERIES, PROBED_LENGTH, like_a_delay_queue, like_a_side_queue};
use publisher::Publisher;
use queue::Queue;
pub(crate) use queue::{Depth, dead_name};
pub(crate) use reading::{Reading, is_full_batch};
pub(crate) use sequencer_lock::sequencer_lock_name;
pub(crate) use sources::{OtherConsumers, SequencerConsumers};
pub(crate) use topology::{NO_DELIVERY_LIMIT, QueueCounts};
pub(crate) use witness::WitnessExchanges;

/// Connects when first used. A method that publishes returns `Ok` only for messages that the
/// broker has both routed and confirmed.
pub(crate) struct Broker {
    connector: Arc<Connector>,
    publisher: Publisher,
    queues: HashMap<String, Arc<Queue>>,
}

impl Broker {
    pub fn new(config: &Config) -> Self {
        let connector = Arc::new(Connector::new(config.amqp.clone()));
        let queues = config.queues.iter();
        let queues =
            queues.map(|(name, config)| (name.clone(), Arc::new(Queue::new(name, config))));
        Self { publisher: Publisher::new(&connector), connector, queues: queues.collect() }
    }

    fn queue(&self, name: &str) -> Result<&Arc<Queue>, BrokerError> {
        self.queues.get(name).ok_or_else(|| BrokerError::UnknownQueue(name.to_owned()))
    }

    /// Connects, and declares the queue if it is missing.
    pub async fn consumer(&self, queue: &str) -> Result<Consumer, BrokerError> {
        let queue = self.queue(queue)?;
        let consumer = Consumer::open(&self.connector, queue.consumed()).await?;
        if queue.turns.is_some() {
            queue.ensure(&consumer.connection).await?;
        }
        Ok(consumer)
    }

    /// Connects for an ordered queue's sequencer.
    pub async fn sources(&self, queue: &str) -> Result<SequencerConsumers, BrokerError> {
        SequencerConsumers::open(&self.connector, self.queue(queue)?).await
    }

    /// Once none of the others is live, no other sequencer can begin while `sources` is connected.
    pub async fn count_other_consumers(
        &self,
        sources: &mut SequencerConsumers,
    ) -> Result<OtherConsumers, BrokerError> {
        sources.count_others(&self.publisher).await
    }

    pub async fn witness_exchanges(&self) -> Result<WitnessExchanges, BrokerError> {
        self.connector.connect("witness", Transport::Direct).await.map(WitnessExchanges)
    }

    /// Publishes copies with these places: to the queue `to`, or else for the replicas to run.
    pub async fn pass_on(
        &self,
        queue: &str,
        to: Option<SequencerSource>,
        jobs: &[(Arc<Delivery>, Option<Place>)],
    ) -> Result<(), BrokerError> {
        ordered::pass_on(&self.publisher, self.queue(queue)?, to, jobs).await
    }

    /// Whether any replica takes the queue's jobs from a sequencer.
    pub async fn is_run_in_order(&self, queue: &str) -> Result<bool, BrokerError> {
        ordered::is_in_use(&*self.publisher.connection().await?, self.queue(queue)?).await
    }

    /// Moves the jobs that have a place back to a queue that is no longer ordered. Returns how many it
    /// has moved, and whether more may come: from a delay, or from a replica that still holds them.
    pub async fn return_ordered_jobs(&self, queue: &str) -> Result<(usize, bool), BrokerError> {
        ordered::return_jobs(&self.connector, &self.publisher, self.queue(queue)?).await
    }

    /// Publishes new jobs, in order.
    pub async fn enqueue(
        &self,
        queue: &str,
        jobs: &[NewJob<'_>],
        delay: Duration,
    ) -> Result<(), BrokerError> {
        let due = SystemTime::now() + delay;
        let messages: Vec<_> = jobs.iter().map(|job| Outgoing::new_job(job, queue, due)).collect();
        // A fan-in's last child may end in a replica whose config lacks the queue of its `then` job.
        let foreign = || Queue::new(queue, &QueueConfig { declare: false, ..Default::default() });
        let queue = self.queues.get(queue).cloned().unwrap_or_else(|| foreign().into());
        queue.send(&self.publisher, &messages, delay).await
    }

    /// Publishes to one of the user's exchanges, in order. It may have no queue for them.
    pub async fn publish(
        &self,
        exchange: &str,
        messages: &[&Publication],
        traceparent: Option<&str>,
    ) -> Result<(), BrokerError> {
        let messages: Vec<_> =
            messages.iter().map(|message| Outgoing::publication(message, traceparent)).collect();
        match self.publisher.publish(exchange, "", &messages).await {
            Err(error) if error.is_not_found() => Err(BrokerError::NoExchange(exchange.to_owned())),
            sent => sent,
        }
    }

    /// Publishes a copy of a delivery to the back of its queue, with a new trail.
    pub async fn republish(
        &self,
        queue: &str,
        delivery: &Delivery,
        own_headers: &OwnHeaders,
        delay: Duration,
    ) -> Result<(), BrokerError> {
        let copy = [Outgoing::copy(&delivery.received, own_headers)];
        self.queue(queue)?.for_copy(own_headers).send(&self.publisher, &copy, delay).await
    }

    /// Publishes a copy of a delivery to the dead letters. `job` is its name and id, where known.
    pub async fn dead_letter(
        &self,
        queue: &str,
        delivery: &Delivery,
        job: (Option<&str>, Option<&str>),
        attempts: u32,
        death: &DeathCause,
    ) -> Result<(), BrokerError> {
        let messages = Outgoing::dead(&delivery.received, job, attempts, death);
        self.queue(queue)?.send_dead(&self.publisher, &messages).await
    }

    /// Answers the caller that a message names in `reply_to`, if it has one and is still there.
    pub async fn answer(
        &self,
        request: &Properties,
        kind: AnswerKind,
        body: &str,
    ) -> Result<(), BrokerError> {
        let Some(reply_to) = request.reply_to.as_deref().filter(|queue| !queue.is_empty()) else {
            return Ok(());
        };
        match self.publisher.publish("", reply_to, &[Outgoing::answer(request, kind, body)]).await {
            Err(BrokerError::Unrouted | BrokerError::Refused { .. }) => Ok(()),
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

    /// Waits for any other reader of the same letters, and calls `waiting` meanwhile.
    pub async fn read(
        &self,
        queue: &str,
        among: Among,
        waiting: &(dyn Fn() + Sync),
    ) -> Result<Reading<'_>, BrokerError> {
        Reading::open(&self.connector, &self.publisher, self.queue(queue)?, among, waiting).await
    }

    /// Counts a queue's messages, and closes a gap in its delay queues. Without `thorough` it does
    /// not look for delay queues that others have added, since the broker logs each miss as an error.
    pub async fn depth(&self, queue: &str, thorough: bool) -> Result<Depth, BrokerError> {
        self.queue(queue)?.depth(&*self.publisher.connection().await?, thorough).await
    }

    /// Declares what a consumed queue needs beside it: its dead letters, and the way back from
    /// its delay queues, which is lost when the queue is deleted.
    pub async fn declare_side_queues(&self, queue: &str) -> Result<(), BrokerError> {
        let (queue, connection) = (self.queue(queue)?, self.publisher.connection().await?);
        queue.ensure_dead_queue(&connection).await?;
        if let Some(turns) = &queue.turns {
            turns.delays.redeclare(&connection).await?;
        }
        queue.delays.redeclare(&connection).await
    }

    /// Keeps a policy's `expires` from deleting a queue's delay queues and dead letters.
    pub async fn prevent_expiry(&self, queue: &str) -> Result<Infallible, BrokerError> {
        let queue = self.queue(queue)?;
        let all = [Some(queue), queue.turns.as_ref()].into_iter().flatten();
        Ok(select_all(all.map(|queue| Box::pin(expiry::prevent(&self.connector, queue)))).await.0)
    }

    pub async fn close(&self) {
        self.publisher.close().await;
    }
}
