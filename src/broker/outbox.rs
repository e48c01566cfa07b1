//! Publishing the messages of a database's outbox. They all go out on one channel, so each queue gets those that reach it
//! in their order, through whichever exchange they come.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use tokio::time::Instant;

use super::error::BrokerError;
use super::message::incoming::read_message;
use super::message::values::short_string;
use super::publish::outgoing::{Address, NewJob, OutgoingMessage};
use super::publish::publisher::Publisher;
use super::queues::work_queue::WorkQueue;
use crate::config::Config;
use crate::job::{Destination, Lineage, Message, OutboxMessage};

/// A message of an outbox, with what a replica's config adds to it.
#[derive(Clone, Copy)]
pub(crate) struct RelayedMessage<'a> {
    pub config: &'a Config,
    pub message: &'a OutboxMessage,
    /// A message for a job that has receipts is given its lineage, as it may be sent more than once.
    pub lineage: Option<&'a Lineage>,
}

impl<'a> RelayedMessage<'a> {
    /// The queue that the message is for, unless an exchange decides that or the config lacks its job.
    pub fn queue(&self) -> Option<&'a str> {
        match &self.message.destination {
            Destination::Job(name) => Some(&self.config.job_by_any_name(name)?.1.queue),
            Destination::Queue(name) => Some(name),
            Destination::Exchange(_) => None,
        }
    }

    /// Returns `None` for a publication.
    fn as_new_job(&self) -> Option<NewJob<'a>> {
        let Self { config, message, lineage } = *self;
        let Destination::Job(name) = &message.destination else { return None };
        let payload = str::from_utf8(&message.body).unwrap_or_default();
        let headers = message.headers.as_ref();
        Some(NewJob { headers, lineage, ..NewJob::new(config, name, &message.id, payload) })
    }

    /// Refuses a payload that cannot be the arguments of the task that its job runs.
    pub fn check_task(&self) -> Result<(), String> {
        self.as_new_job().map_or(Ok(()), |job| job.task_message().map(drop))
    }

    /// Builds the message, with no address yet.
    fn build(&self, now: SystemTime) -> OutgoingMessage<'a> {
        let (queue, due) = (self.queue().unwrap_or_default(), now + self.message.delay);
        match self.as_new_job() {
            Some(job) => OutgoingMessage::new_job(&job, queue, due),
            None => OutgoingMessage::outbox_publication(self.message, self.lineage),
        }
    }

    /// Returns the message as a replica will see it, if it is for a queue.
    pub fn as_received(&self) -> Option<Message> {
        let OutgoingMessage { body, properties, .. } = self.build(SystemTime::now());
        Some(read_message(body.into_owned(), &properties, &short_string(self.queue()?)))
    }
}

type WorkQueues = HashMap<String, Arc<WorkQueue>>;

/// Publishes in order. A work queue that turns out to be missing is declared for a message that is published alone.
pub(super) async fn publish(
    publisher: &Publisher,
    queues: &WorkQueues,
    messages: &[RelayedMessage<'_>],
) -> Result<(), BrokerError> {
    let sent = address_and_publish(publisher, queues, messages).await;
    if let ([only], true) = (messages, sent.as_ref().is_err_and(BrokerError::is_missing_target))
        && let Some(queue) = only.queue().and_then(|name| queues.get(name))
    {
        // The delay queues are then declared again as they are needed.
        queue.delays.forget();
        Box::pin(queue.ensure(&*publisher.connection().await?)).await?;
        return address_and_publish(publisher, queues, messages).await;
    }
    sent
}

async fn address_and_publish(
    publisher: &Publisher,
    queues: &WorkQueues,
    messages: &[RelayedMessage<'_>],
) -> Result<(), BrokerError> {
    let (now, instant) = (SystemTime::now(), Instant::now());
    let mut outgoing = Vec::with_capacity(messages.len());
    for relayed in messages {
        let OutboxMessage { destination, routing_key, delay, is_mandatory, .. } = relayed.message;
        let queue = relayed.queue().unwrap_or_default();
        let address = match (destination, queues.get(queue).filter(|_| !delay.is_zero())) {
            (Destination::Exchange(name), _) => Address::new(name, routing_key, *is_mandatory),
            (_, None) => Address::new("", queue, true),
            (_, Some(queue)) => {
                let (exchange, key) = queue.delays.route(publisher, instant + *delay).await?;
                Address { exchange: exchange.into(), routing_key: key.into(), needs_queue: true }
            }
        };
        outgoing.push(OutgoingMessage { address: Some(address), ..relayed.build(now) });
    }
    publisher.publish("", "", &outgoing).await
}
