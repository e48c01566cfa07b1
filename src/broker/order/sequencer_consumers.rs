//! The connection of an ordered queue's sequencer, with a consumer of each of its sources.
//!
//! The connection is filtered, as `lapin` reads all that the broker sends, and the frame filter can stop reading.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture, join_all, select_all};
use tokio::time::sleep;

use super::sequencer_lock::SequencerLock;
use crate::broker::connection::connect::{Connection, Connector, Transport};
use crate::broker::consume::consumer::Consumer;
use crate::broker::consume::delivery::Delivery;
use crate::broker::consume::overflow_opener::OverflowOpener;
use crate::broker::error::BrokerError;
use crate::broker::publish::publisher::Publisher;
use crate::broker::queues::topology::{QueueCounts, count};
use crate::broker::queues::work_queue::WorkQueue;
use crate::job::SequencerSource;

/// The pause before a queue that has not answered is counted again, as while it elects a leader.
const RECOUNT_AFTER: Duration = Duration::from_millis(100);

/// How many bytes of bodies may arrive before the sequencer asks for them.
const MAX_READ_AHEAD: usize = 1 << 20;

/// The consumers of an ordered queue that are not this sequencer's.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct OtherConsumers {
    /// Live consumers may hold messages, so no sequencer can begin while there are any.
    pub live: u32,
    /// Dead consumers belong to sequencers whose connections are gone, but the broker still counts them.
    pub dead: u32,
}

/// Closes a connection's socket when it is dropped. `lapin` can keep a dropped connection open, with its subscription
/// to the sequencer's lock, and no replica could then become the sequencer.
struct DisconnectOnDrop(Arc<Connection>);

impl Drop for DisconnectOnDrop {
    fn drop(&mut self) {
        if let Some(frame_filter) = &self.0.frame_filter {
            frame_filter.disconnect();
        }
    }
}

/// The consumers share a connection, so the broker drops them together.
pub(crate) struct SequencerConsumers {
    connection: Arc<Connection>,
    /// The consumers of `SequencerSource::FIXED`.
    fixed: [Consumer; 3],
    overflow: Vec<Consumer>,
    lock: SequencerLock,
    /// How many dead consumers `count_others` last found.
    dead_consumers: u32,
    disconnect: DisconnectOnDrop,
}

impl SequencerConsumers {
    /// Connects, and joins the line for the sequencer's lock. No message is taken until `subscribe`.
    pub(in crate::broker) async fn open(
        connector: &Connector,
        publisher: &Arc<Publisher>,
        queue: &Arc<WorkQueue>,
    ) -> Result<Self, BrokerError> {
        let connection = Arc::new(connector.connect(&queue.name, Transport::Filtered).await?);
        // This future is dropped midway if the replica loses the sequencer's lease.
        let disconnect = DisconnectOnDrop(connection.clone());
        let consumer = async |source| {
            Consumer::on_connection(connection.clone(), &queue.for_source(source)).await
        };
        let fixed = [
            consumer(SequencerSource::Queue).await?,
            consumer(SequencerSource::Waiting).await?,
            consumer(SequencerSource::Parked).await?,
        ];
        let lock = SequencerLock::wait_in_line(&connection, publisher, &queue.name).await?;
        Ok(Self { connection, fixed, overflow: Vec::new(), lock, dead_consumers: 0, disconnect })
    }

    /// Once no other consumer is live, we have the sequencer's lock, so no other sequencer can begin while we
    /// are connected.
    pub async fn count_others(&mut self) -> Result<OtherConsumers, BrokerError> {
        let is_only_sequencer = self.lock.try_acquire().await?;
        let [queue, waiting, _] = &self.fixed;
        let all = queue.count().await?.consumers;
        // Another sequencer may be live, so at least one consumer is reported, which keeps this one from beginning.
        if !is_only_sequencer {
            return Ok(OtherConsumers { live: all.max(1), dead: 0 });
        }
        // Only a sequencer consumes the waiting jobs, and it subscribes to them first.
        let sequencers = waiting.count().await?.consumers;
        self.dead_consumers = sequencers;
        Ok(OtherConsumers { live: all.saturating_sub(sequencers), dead: sequencers })
    }

    /// Begins to consume the fixed sources, and the overflow queues that exist. Returns the window of each source by
    /// its index, which holds for as long as the connection lasts.
    pub async fn subscribe(
        &mut self,
        window_of: impl Fn(SequencerSource) -> usize,
    ) -> Result<Vec<usize>, BrokerError> {
        let count = self.fixed.len() + OverflowOpener::beside(&self.fixed[0]).find().await?;
        let windows: Vec<_> = SequencerSource::first(count).map(window_of).collect();
        for source in [SequencerSource::Waiting, SequencerSource::Parked, SequencerSource::Queue] {
            self.fixed[source.index()].set_window(windows[source.index()]).await?;
        }
        for &window in &windows[self.fixed.len()..] {
            let consumer = self.open_next_overflow_queue(window).await?;
            self.add_overflow_queue(consumer);
        }
        if let Some(frame_filter) = &self.connection.frame_filter {
            frame_filter.limit_read_ahead(MAX_READ_AHEAD);
        }
        Ok(windows)
    }

    /// Declares and consumes one more overflow queue. The consumer must be given to `add_overflow_queue`.
    pub fn open_next_overflow_queue(
        &self,
        window: usize,
    ) -> BoxFuture<'static, Result<Consumer, BrokerError>> {
        let (opener, number) = (OverflowOpener::beside(&self.fixed[0]), self.overflow.len());
        async move {
            let mut consumer = opener.open(number).await?;
            consumer.set_window(window).await?;
            Ok(consumer)
        }
        .boxed()
    }

    pub fn add_overflow_queue(&mut self, consumer: Consumer) {
        self.overflow.push(consumer);
    }

    fn consumer_of(&self, source: SequencerSource) -> &Consumer {
        source
            .overflow_number()
            .map_or_else(|| &self.fixed[source.index()], |it| &self.overflow[it])
    }

    /// Counts a source's messages and consumers, without the consumers that were dead when we began.
    pub fn count(
        &self,
        source: SequencerSource,
    ) -> BoxFuture<'static, Result<QueueCounts, BrokerError>> {
        let connection = self.connection.clone();
        let dead = self.dead_consumers;
        let queue = self.consumer_of(source).queue.name.clone();
        async move {
            // The answer comes behind the bodies that have yet to be read, however long those take.
            // Heartbeats find a broker that is really silent.
            let QueueCounts { ready, consumers } = loop {
                match count(&connection, &queue).await {
                    Err(BrokerError::TimedOut) => {}
                    Ok(counts) if counts.may_be_unanswered() => sleep(RECOUNT_AFTER).await,
                    counted => break counted?,
                }
            };
            Ok(QueueCounts {
                ready,
                // The broker may have dropped the dead ones since, so our own consumer is never subtracted.
                consumers: consumers.saturating_sub(dead).max(consumers.min(1)),
            })
        }
        .boxed()
    }

    /// The bytes in the bodies of a source's unsettled deliveries.
    pub fn held_bytes(&self, source: SequencerSource) -> usize {
        self.consumer_of(source).held_bytes()
    }

    pub fn check_open(&self) -> Result<(), BrokerError> {
        self.fixed.iter().chain(&self.overflow).try_for_each(Consumer::check_open)
    }

    /// Waits for the next delivery from any source. This is cancel safe.
    pub async fn next(&mut self) -> Result<(SequencerSource, Delivery), BrokerError> {
        let [queue, waiting, parked] = &mut self.fixed;
        let overflow = self.overflow.iter_mut().map(|consumer| Box::pin(consumer.next()));
        let overflow = OptionFuture::from((overflow.len() > 0).then(|| select_all(overflow)));
        tokio::select! {
            Some((delivery, number, _)) = overflow => Ok((SequencerSource::Overflow(number), delivery?)),
            delivery = queue.next() => Ok((SequencerSource::Queue, delivery?)),
            delivery = waiting.next() => Ok((SequencerSource::Waiting, delivery?)),
            delivery = parked.next() => Ok((SequencerSource::Parked, delivery?)),
        }
    }

    /// Closes the connection, and the broker takes back what is not acked, in its order. Drop the
    /// deliveries only after this: handing them back one by one would let later ones pass.
    pub async fn close(self) {
        join_all(self.fixed.into_iter().chain(self.overflow).map(Consumer::close_channels)).await;
        self.connection.close().await;
        // The broker may still be sending a window of large bodies, which nobody reads any more.
        drop(self.disconnect);
    }
}
