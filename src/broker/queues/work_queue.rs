//! A work queue, with its dead letters and its delay queues: declaring them, and publishing to them.
//!
//! `Q.ordered`, `Q.waiting` and `Q.parked`, behind an ordered queue `Q`, are described as work queues too, and so is an
//! overflow queue.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use serde::Serialize;
use serde_json::json;
use tokio::time::Instant;

use super::declaration::Declaration;
use super::delays::DelayQueues;
use super::overflow::{DeclaredOverflowQueues, overflow_queue_name};
use super::topology::{
    ACK_TIMEOUT_MS, Arguments, BindingTarget, CONSUMER_TIMEOUT, NO_DELIVERY_LIMIT, arguments,
    at_least_once_arguments, bind, count, declare, declare_if_missing, look_up,
    unlimited_delivery_arguments,
};
use crate::broker::connection::connect::Connection;
use crate::broker::error::BrokerError;
use crate::broker::publish::outgoing::OutgoingMessage;
use crate::broker::publish::publisher::Publisher;
use crate::config::{QueueConfig, QueueKind};
use crate::job::{OwnHeaders, SequencerSource};

/// Replicas replace a message with a fresh copy long before this many deliveries. So only a message
/// that no replica gets as far as reading reaches the limit.
const WORK_DELIVERY_LIMIT: u32 = 50;

pub(crate) fn dead_queue_name(queue: &str) -> String {
    format!("{queue}.dead")
}

/// How many messages a work queue has, and where. Messages that consumers hold are not counted.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct QueueDepth {
    pub ready: u64,
    /// How many of the `ready` messages are in overflow queues.
    pub set_aside: u64,
    pub delayed: u64,
    pub dead: u64,
    /// This is not the number of replicas, as each has a subscription for every widening of its window.
    pub consumers: u64,
    /// Whether a reader holds some dead letters, which `dead` leaves out.
    pub dead_being_read: bool,
}

pub(crate) struct WorkQueue {
    pub name: String,
    pub dead_queue_name: String,
    pub delays: DelayQueues,
    pub overflow: DeclaredOverflowQueues,
    /// If the queue is itself an overflow queue, this is its number.
    pub overflow_number: Option<usize>,
    /// Whether the queue has delivered a message that `lapin` cannot parse.
    pub needs_frame_filter: AtomicBool,
    /// If the queue has a sequencer, this is `Q.ordered`, from which the replicas take its jobs.
    pub forwarded: Option<Arc<WorkQueue>>,
    /// Whether the queue is one that the sequencer fills. In any other, a message's place means nothing.
    pub has_places: bool,
    config: QueueConfig,
}

impl WorkQueue {
    pub fn new(name: &str, config: &QueueConfig) -> Self {
        let queue = Self {
            name: name.to_owned(),
            dead_queue_name: dead_queue_name(name),
            delays: DelayQueues::new(name),
            overflow: DeclaredOverflowQueues::new(name),
            overflow_number: None,
            needs_frame_filter: AtomicBool::new(false),
            forwarded: None,
            has_places: false,
            config: config.clone(),
        };
        Self { forwarded: config.is_sequenced().then(|| queue.forwarded_queue().into()), ..queue }
    }

    /// Describes one of the sequencer's queues, which shares this queue's dead letters.
    fn sequencer_queue(&self, suffix: &str, config: &QueueConfig) -> Self {
        let queue = Self::new(&format!("{}.{suffix}", self.name), config);
        Self { dead_queue_name: self.dead_queue_name.clone(), has_places: true, ..queue }
    }

    /// Describes `Q.ordered`, whether or not the config gives this queue a sequencer.
    pub fn forwarded_queue(&self) -> Self {
        let config = QueueConfig { kind: self.config.kind, ..QueueConfig::default() };
        self.sequencer_queue("ordered", &config)
    }

    /// Describes one of this queue's overflow queues. If a policy's limit makes the broker drop a job from it, that job
    /// returns to this queue.
    pub fn overflow_queue(&self, number: usize) -> Self {
        let arguments = [
            ("x-delivery-limit".to_owned(), json!(NO_DELIVERY_LIMIT)),
            ("x-dead-letter-routing-key".to_owned(), json!(self.name)),
        ];
        let config = QueueConfig { arguments: arguments.into(), ..QueueConfig::default() };
        Self {
            dead_queue_name: self.dead_queue_name.clone(),
            overflow_number: Some(number),
            // The overflow queues of a queue with a sequencer are filled by that.
            has_places: self.has_places || self.forwarded.is_some(),
            ..Self::new(&overflow_queue_name(&self.name, number), &config)
        }
    }

    pub fn for_source(self: &Arc<Self>, source: SequencerSource) -> Arc<Self> {
        let suffix = match source {
            SequencerSource::Queue => return self.clone(),
            SequencerSource::Overflow(number) => return self.overflow_queue(number).into(),
            SequencerSource::Waiting => "waiting",
            SequencerSource::Parked => "parked",
        };
        // These two have no delivery limit, as each new sequencer is delivered the messages at their
        // front again, for however long the jobs wait.
        let arguments = [("x-delivery-limit".to_owned(), json!(NO_DELIVERY_LIMIT))].into();
        self.sequencer_queue(suffix, &QueueConfig { arguments, ..QueueConfig::default() }).into()
    }

    /// The queue from which replicas take this queue's jobs.
    pub fn consumed(self: &Arc<Self>) -> &Arc<Self> {
        self.forwarded.as_ref().unwrap_or(self)
    }

    /// The queue to which a copy goes. A copy that keeps its place does not pass the sequencer again.
    pub fn for_copy(&self, own_headers: &OwnHeaders) -> &Self {
        self.forwarded.as_deref().filter(|_| own_headers.place.is_some()).unwrap_or(self)
    }

    /// The arguments with which we declare the queue, if it is missing.
    pub fn arguments(&self) -> Arguments {
        let mut all = arguments([
            ("x-queue-type", json!("classic")),
            ("x-dead-letter-exchange", json!("")),
            ("x-dead-letter-routing-key", json!(self.dead_queue_name)),
            (CONSUMER_TIMEOUT, json!(ACK_TIMEOUT_MS)),
        ]);
        if self.config.kind == QueueKind::Quorum {
            all.extend(at_least_once_arguments());
            all.insert("x-delivery-limit".to_owned(), json!(WORK_DELIVERY_LIMIT));
        }
        all.extend(self.config.arguments.clone());
        all
    }

    /// Declares the queue if it is missing, and binds it. A queue that exists keeps its arguments.
    pub async fn ensure(&self, connection: &Connection) -> Result<(), BrokerError> {
        if look_up(connection, &self.name).await?.is_none() {
            if !self.config.declare {
                return Err(BrokerError::Undeclared(self.name.clone()));
            }
            self.ensure_dead_queue(connection).await?;
            let mut arguments = self.arguments();
            match declare(connection, &self.name, &arguments).await {
                // Not every version of RabbitMQ takes that argument for every type of queue.
                Err(error) if error.refuses_consumer_timeout() => {
                    arguments.remove(CONSUMER_TIMEOUT);
                    declare(connection, &self.name, &arguments).await?;
                }
                declared => declared?,
            }
        }
        for binding in &self.config.bindings {
            let target = BindingTarget::Queue(&self.name);
            bind(connection, &binding.exchange, &binding.routing_key, target).await?;
        }
        Ok(())
    }

    pub async fn ensure_dead_queue(&self, connection: &Connection) -> Result<(), BrokerError> {
        declare_if_missing(connection, &self.dead_queue_name, &unlimited_delivery_arguments()).await
    }

    /// Finds out how the queue, which must exist, was declared.
    pub async fn declaration(&self, connection: &Connection) -> Result<Declaration, BrokerError> {
        Declaration::read(connection, &self.name, self.arguments()).await
    }

    /// Finds out how the dead-letter queue, which must exist, was declared.
    pub async fn dead_declaration(
        &self,
        connection: &Connection,
    ) -> Result<Declaration, BrokerError> {
        Declaration::read(connection, &self.dead_queue_name, unlimited_delivery_arguments()).await
    }

    /// A delay or overflow queue is unknown if only other processes have declared it. The jobs that wait for their turn
    /// in an ordered queue are left out.
    pub async fn depth(
        &self,
        connection: &Connection,
        find_unknown_delay_queues: bool,
    ) -> Result<QueueDepth, BrokerError> {
        let work = count(connection, &self.name).await?;
        let dead = count(connection, &self.dead_queue_name).await?;
        let consumed = self.forwarded.as_deref().unwrap_or(self);
        let set_aside = consumed.overflow.count(connection, find_unknown_delay_queues).await?;
        let mut depth = QueueDepth {
            ready: u64::from(work.ready) + set_aside,
            set_aside,
            consumers: work.consumers.into(),
            dead: dead.ready.into(),
            dead_being_read: dead.consumers > 0,
            delayed: self.delays.count(connection, find_unknown_delay_queues).await?,
        };
        if let Some(forwarded) = &self.forwarded {
            let counts = count(connection, &forwarded.name).await?;
            depth.ready += u64::from(counts.ready);
            depth.consumers = counts.consumers.into();
            depth.delayed += forwarded.delays.count(connection, find_unknown_delay_queues).await?;
        }
        Ok(depth)
    }

    /// Publishes to the queue, after declaring whatever turns out to be missing on the way.
    pub async fn send(
        &self,
        publisher: &Publisher,
        messages: &[OutgoingMessage<'_>],
        delay: Duration,
    ) -> Result<(), BrokerError> {
        let due = Instant::now() + delay;
        match self.route_and_publish(publisher, messages, due).await {
            Err(error) if error.is_missing_target() => {
                // The delay queues are then declared again as they are needed.
                self.delays.forget();
                Box::pin(self.ensure(&*publisher.connection().await?)).await?;
                self.route_and_publish(publisher, messages, due).await
            }
            sent => sent,
        }
    }

    async fn route_and_publish(
        &self,
        publisher: &Publisher,
        messages: &[OutgoingMessage<'_>],
        due: Instant,
    ) -> Result<(), BrokerError> {
        let publish = || async {
            let (exchange, routing_key) = self.delays.route(publisher, due).await?;
            publisher.publish(&exchange, &routing_key, messages).await
        };
        // RabbitMQ 3.10 refuses messages for a quorum queue that somebody else is still declaring.
        let pauses =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_max_times(5);
        let took_none = |error: &BrokerError| match error {
            BrokerError::Refused { indexes } => indexes.len() == messages.len(),
            _ => false,
        };
        publish.retry(pauses).when(took_none).await
    }

    /// Publishes to the dead-letter queue, and declares it if it is missing.
    pub async fn send_dead(
        &self,
        publisher: &Publisher,
        messages: &[OutgoingMessage<'_>],
    ) -> Result<(), BrokerError> {
        match publisher.publish("", &self.dead_queue_name, messages).await {
            Err(BrokerError::Unrouted { .. }) => {
                self.ensure_dead_queue(&*publisher.connection().await?).await?;
                publisher.publish("", &self.dead_queue_name, messages).await
            }
            sent => sent,
        }
    }
}
