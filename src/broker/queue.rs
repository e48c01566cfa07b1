//! A work queue, with its dead letters and its delay queues: declaring them, and publishing to them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use serde::Serialize;
use serde_json::json;
use tokio::time::Instant;

use super::connect::Connection;
use super::declaration::Declaration;
use super::delays::Delays;
use super::error::BrokerError;
use super::outgoing::Outgoing;
use super::publisher::Publisher;
use super::topology::{
    ACK_TIMEOUT_MS, Arguments, CONSUMER_TIMEOUT, NO_DELIVERY_LIMIT, Target, arguments,
    at_least_once, bind, count, declare, declare_if_missing, look_up, unlimited_deliveries,
};
use crate::config::{QueueConfig, QueueKind};
use crate::job::{OwnHeaders, SequencerSource};

/// Daemons replace a message with a fresh copy long before this, so only one that no daemon gets
/// as far as reading comes to it.
const WORK_DELIVERY_LIMIT: u32 = 50;

pub(crate) fn dead_name(queue: &str) -> String {
    format!("{queue}.dead")
}

/// How many messages a work queue has, and where. Those that consumers hold are not counted.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Depth {
    pub ready: u64,
    pub delayed: u64,
    pub dead: u64,
    /// Not the number of replicas: each has a subscription for every step of its window.
    pub consumers: u64,
    /// A reader has dead letters in hand, which `dead` leaves out.
    pub dead_being_read: bool,
}

pub(super) struct Queue {
    pub name: String,
    pub dead_name: String,
    pub delays: Delays,
    /// It has delivered a message that the client library cannot parse.
    pub needs_relay: AtomicBool,
    /// If it has a sequencer: the queue of its jobs that have their turn, which the replicas consume.
    pub turns: Option<Arc<Queue>>,
    /// Only the sequencer publishes to it. In any other queue a message's place means nothing.
    pub has_places: bool,
    config: QueueConfig,
}

impl Queue {
    pub fn new(name: &str, config: &QueueConfig) -> Self {
        let queue = Self {
            name: name.to_owned(),
            dead_name: dead_name(name),
            delays: Delays::new(name),
            needs_relay: AtomicBool::new(false),
            turns: None,
            has_places: false,
            config: config.clone(),
        };
        Self { turns: config.is_sequenced().then(|| queue.for_turns().into()), ..queue }
    }

    /// A queue of the sequencer's, which shares this one's dead letters.
    fn beside(&self, suffix: &str, config: &QueueConfig) -> Self {
        let queue = Self::new(&format!("{}.{suffix}", self.name), config);
        Self { dead_name: self.dead_name.clone(), has_places: true, ..queue }
    }

    pub fn for_turns(&self) -> Self {
        self.beside("ordered", &QueueConfig { kind: self.config.kind, ..QueueConfig::default() })
    }

    /// Each new sequencer is delivered its first messages again, for however long they wait.
    fn for_waiting_jobs(&self, suffix: &str) -> Self {
        let arguments = [("x-delivery-limit".to_owned(), json!(NO_DELIVERY_LIMIT))].into();
        self.beside(suffix, &QueueConfig { arguments, ..QueueConfig::default() })
    }

    /// The queue that a sequencer's source stands for.
    pub fn for_source(self: &Arc<Self>, source: SequencerSource) -> Arc<Self> {
        match source {
            SequencerSource::Queue => self.clone(),
            SequencerSource::Waiting => self.for_waiting_jobs("waiting").into(),
            SequencerSource::Parked => self.for_waiting_jobs("parked").into(),
        }
    }

    /// The queue from which replicas take its jobs.
    pub fn consumed(self: &Arc<Self>) -> &Arc<Self> {
        self.turns.as_ref().unwrap_or(self)
    }

    /// Where a copy goes: one that keeps its place does not pass the sequencer again.
    pub fn for_copy(&self, own_headers: &OwnHeaders) -> &Self {
        self.turns.as_deref().filter(|_| own_headers.place.is_some()).unwrap_or(self)
    }

    /// What we declare it with, if it is missing.
    pub fn arguments(&self) -> Arguments {
        let mut all = arguments([
            ("x-queue-type", json!("classic")),
            ("x-dead-letter-exchange", json!("")),
            ("x-dead-letter-routing-key", json!(self.dead_name)),
            (CONSUMER_TIMEOUT, json!(ACK_TIMEOUT_MS)),
        ]);
        if self.config.kind == QueueKind::Quorum {
            all.extend(at_least_once());
            all.insert("x-delivery-limit".to_owned(), json!(WORK_DELIVERY_LIMIT));
        }
        all.extend(self.config.arguments.clone());
        all
    }

    /// Declares the queue if it is missing, and binds it. One that exists is left as it is.
    pub async fn ensure(&self, connection: &Connection) -> Result<(), BrokerError> {
        if look_up(connection, &self.name).await?.is_none() {
            if !self.config.declare {
                return Err(BrokerError::Undeclared(self.name.clone()));
            }
            self.ensure_dead_queue(connection).await?;
            let mut arguments = self.arguments();
            match declare(connection, &self.name, &arguments).await {
                Err(error) if error.refuses_consumer_timeout() => {
                    arguments.remove(CONSUMER_TIMEOUT);
                    declare(connection, &self.name, &arguments).await?;
                }
                declared => declared?,
            }
        }
        for binding in &self.config.bindings {
            let target = Target::Queue(&self.name);
            bind(connection, &binding.exchange, &binding.routing_key, target).await?;
        }
        Ok(())
    }

    pub async fn ensure_dead_queue(&self, connection: &Connection) -> Result<(), BrokerError> {
        declare_if_missing(connection, &self.dead_name, &unlimited_deliveries()).await
    }

    /// How the queue, which must exist, was declared.
    pub async fn declaration(&self, connection: &Connection) -> Result<Declaration, BrokerError> {
        Declaration::read(connection, &self.name, self.arguments()).await
    }

    /// The same for its dead letters.
    pub async fn dead_declaration(
        &self,
        connection: &Connection,
    ) -> Result<Declaration, BrokerError> {
        Declaration::read(connection, &self.dead_name, unlimited_deliveries()).await
    }

    pub async fn depth(
        &self,
        connection: &Connection,
        thorough: bool,
    ) -> Result<Depth, BrokerError> {
        let work = count(connection, &self.name).await?;
        let dead = count(connection, &self.dead_name).await?;
        let mut depth = Depth {
            ready: work.ready.into(),
            consumers: work.consumers.into(),
            dead: dead.ready.into(),
            dead_being_read: dead.consumers > 0,
            delayed: self.delays.count(connection, thorough).await?,
        };
        if let Some(turns) = &self.turns {
            let of_turns = count(connection, &turns.name).await?;
            depth.ready += u64::from(of_turns.ready);
            depth.consumers = of_turns.consumers.into();
            depth.delayed += turns.delays.count(connection, thorough).await?;
        }
        Ok(depth)
    }

    /// Publishes to the queue, after declaring whatever turns out to be missing on the way.
    pub async fn send(
        &self,
        publisher: &Publisher,
        messages: &[Outgoing<'_>],
        delay: Duration,
    ) -> Result<(), BrokerError> {
        let due = Instant::now() + delay;
        match self.route_and_publish(publisher, messages, due).await {
            Err(error) if matches!(error, BrokerError::Unrouted) || error.is_not_found() => {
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
        messages: &[Outgoing<'_>],
        due: Instant,
    ) -> Result<(), BrokerError> {
        let publish = || async {
            let (exchange, routing_key) = self.delays.route(publisher, due).await?;
            publisher.publish(&exchange, &routing_key, messages).await
        };
        // RabbitMQ 3.10 refuses messages for a quorum queue that somebody else is still declaring.
        let pauses =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_max_times(5);
        let took_none = |error: &BrokerError| matches!(error, BrokerError::Refused { positions } if positions.len() == messages.len());
        publish.retry(pauses).when(took_none).await
    }

    /// Publishes to the dead letters, whose queue it declares if that is missing.
    pub async fn send_dead(
        &self,
        publisher: &Publisher,
        messages: &[Outgoing<'_>],
    ) -> Result<(), BrokerError> {
        match publisher.publish("", &self.dead_name, messages).await {
            Err(BrokerError::Unrouted) => {
                self.ensure_dead_queue(&*publisher.connection().await?).await?;
                publisher.publish("", &self.dead_name, messages).await
            }
            sent => sent,
        }
    }
}
