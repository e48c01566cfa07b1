//! A sequencer's connection: its consumers of `Q`, `Q.waiting` and `Q.parked`.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::connect::{Connection, Connector, Transport};
use super::consumer::Consumer;
use super::delivery::Delivery;
use super::error::BrokerError;
use super::publisher::Publisher;
use super::queue::Queue;
use super::sequencer_lock::SequencerLock;
use super::topology::{QueueCounts, count};
use crate::job::SequencerSource;

/// How many bytes of bodies may arrive before the sequencer asks for them.
const READ_AHEAD: usize = 1 << 20;

/// The consumers that an ordered queue has apart from us.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct OtherConsumers {
    /// These may hold messages, so no sequencer can begin.
    pub live: u32,
    /// These were sequencers whose connections are gone.
    pub dead: u32,
}

/// The consumers share a connection, so the broker drops them together.
pub(crate) struct SequencerConsumers {
    connection: Arc<Connection>,
    /// By source.
    consumers: [Consumer; 3],
    lock: SequencerLock,
    /// The dead consumers that were last counted.
    dead_consumers: u32,
}

impl SequencerConsumers {
    /// Takes nothing yet.
    pub(super) async fn open(
        connector: &Connector,
        queue: &Arc<Queue>,
    ) -> Result<Self, BrokerError> {
        let connection = Arc::new(connector.connect(&queue.name, Transport::Relayed).await?);
        let consumer =
            async |source| Consumer::on(connection.clone(), &queue.for_source(source)).await;
        let consumers = [
            consumer(SequencerSource::Queue).await?,
            consumer(SequencerSource::Waiting).await?,
            consumer(SequencerSource::Parked).await?,
        ];
        let lock = SequencerLock::wait_in_line(&connection, &queue.name).await?;
        Ok(Self { connection, consumers, lock, dead_consumers: 0 })
    }

    pub(super) async fn count_others(
        &mut self,
        publisher: &Publisher,
    ) -> Result<OtherConsumers, BrokerError> {
        let is_only_sequencer = self.lock.try_acquire(publisher).await?;
        let [queue, waiting, _] = &self.consumers;
        let all = queue.count().await?.consumers;
        if !is_only_sequencer {
            return Ok(OtherConsumers { live: all.max(1), dead: 0 });
        }
        // Only a sequencer consumes the waiting jobs, and it subscribes to them first.
        let sequencers = waiting.count().await?.consumers;
        self.dead_consumers = sequencers;
        Ok(OtherConsumers { live: all.saturating_sub(sequencers), dead: sequencers })
    }

    /// `windows` are by source. They stay for as long as the connection does.
    pub async fn subscribe(&mut self, windows: [usize; 3]) -> Result<(), BrokerError> {
        for source in [SequencerSource::Waiting, SequencerSource::Parked, SequencerSource::Queue] {
            self.consumers[source as usize].set_window(windows[source as usize]).await?;
        }
        self.connection.relay.iter().for_each(|relay| relay.limit_read_ahead(READ_AHEAD));
        Ok(())
    }

    /// A source's counts, without the consumers that were dead when we began.
    pub fn count(
        &self,
        source: SequencerSource,
    ) -> BoxFuture<'static, Result<QueueCounts, BrokerError>> {
        let (connection, dead) = (self.connection.clone(), self.dead_consumers);
        let queue = self.consumers[source as usize].queue_name().to_owned();
        async move {
            // The answer comes behind the bodies that have yet to be read, however long those take.
            // Heartbeats find a broker that is really silent.
            let QueueCounts { ready, consumers } = loop {
                match count(&connection, &queue).await {
                    Err(BrokerError::Silent) => {}
                    counted => break counted?,
                }
            };
            Ok(QueueCounts {
                ready,
                consumers: consumers.saturating_sub(dead).max(consumers.min(1)),
            })
        }
        .boxed()
    }

    /// The bytes in the bodies of a source's unsettled deliveries.
    pub fn held_bytes(&self, source: SequencerSource) -> usize {
        self.consumers[source as usize].held_bytes()
    }

    pub fn check(&self) -> Result<(), BrokerError> {
        self.consumers.iter().try_for_each(Consumer::check)
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Result<(SequencerSource, Delivery), BrokerError> {
        let [queue, waiting, parked] = &mut self.consumers;
        tokio::select! {
            delivery = queue.next() => Ok((SequencerSource::Queue, delivery?)),
            delivery = waiting.next() => Ok((SequencerSource::Waiting, delivery?)),
            delivery = parked.next() => Ok((SequencerSource::Parked, delivery?)),
        }
    }

    /// The broker takes back what is not acked, in its order. Deliveries are to be dropped only after
    /// this: handing them back one by one would let later ones pass.
    pub async fn close(self) {
        let [queue, waiting, parked] = self.consumers;
        tokio::join!(queue.close_channels(), waiting.close_channels(), parked.close_channels());
        self.connection.close().await;
        // The broker may still be sending a window of large bodies, which nobody reads any more.
        self.connection.relay.iter().for_each(|relay| relay.disconnect());
    }
}
