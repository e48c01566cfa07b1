//! The queues behind an ordered queue `Q`. Its sequencer consumes `Q`, `Q.waiting` and `Q.parked`, and
//! passes each job to `Q.ordered` in its turn. All replicas consume that.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::timeout;

use super::connect::{Connection, Connector};
use super::consumer::Consumer;
use super::delivery::Delivery;
use super::error::BrokerError;
use super::outgoing::Outgoing;
use super::publisher::Publisher;
use super::queue::Queue;
use super::topology::look_up;
use crate::job::{Place, Source, Trail};

/// How many messages go back to a queue that is no longer ordered in one step.
const RETURNED_TOGETHER: u16 = 256;
const QUIET: Duration = Duration::from_millis(200);

/// What the broker says of a queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub ready: u32,
    pub consumers: u32,
}

async fn count(connection: &Connection, name: &str) -> Result<Counts, BrokerError> {
    let counts = |queue: lapin::Queue| Counts {
        ready: queue.message_count(),
        consumers: queue.consumer_count(),
    };
    Ok(look_up(connection, name).await?.map(counts).unwrap_or_default())
}

fn queue_of(queue: &Arc<Queue>, source: Source) -> Arc<Queue> {
    match source {
        Source::Queue => queue.clone(),
        Source::Waiting => queue.for_waiting_jobs("waiting").into(),
        Source::Parked => queue.for_waiting_jobs("parked").into(),
    }
}

/// A sequencer's consumers, by source. They share a connection, so the broker drops them together.
pub(crate) struct Sources {
    consumers: [Consumer; 3],
    names: [String; 3],
    window: u16,
    is_announced: bool,
}

impl Sources {
    /// Takes nothing yet.
    pub(super) async fn open(
        connector: &Connector,
        queue: &Arc<Queue>,
        window: u16,
    ) -> Result<Self, BrokerError> {
        let queues = Source::ALL.map(|source| queue_of(queue, source));
        let mut first = Consumer::open(connector, queue).await?;
        let (waiting, parked) = (first.beside(&queues[1]).await?, first.beside(&queues[2]).await?);
        let names = queues.map(|queue| queue.name.clone());
        Ok(Self { consumers: [first, waiting, parked], names, window, is_announced: false })
    }

    /// How many others consume the queue, or are about to. 0 means that we are alone, and stay so.
    ///
    /// Each sequencer subscribes to the waiting jobs first and counts afterwards. So of two that both
    /// believe that they have the lease, one is sure to see the other.
    pub async fn count_others(&mut self) -> Result<u32, BrokerError> {
        loop {
            let (queue, waiting) =
                (self.count(Source::Queue).await?, self.count(Source::Waiting).await?);
            // A queue that is between leaders counts nobody, not even us.
            let rivals = waiting.consumers.abs_diff(self.is_announced.into());
            if self.is_announced || queue.consumers + rivals > 0 {
                return Ok(queue.consumers.max(rivals));
            }
            self.announce().await?;
        }
    }

    async fn announce(&mut self) -> Result<(), BrokerError> {
        if !std::mem::replace(&mut self.is_announced, true) {
            self.consumers[Source::Waiting as usize].set_window(self.window).await?;
        }
        Ok(())
    }

    /// The windows never change: a queue that takes messages back keeps their order only then.
    pub async fn subscribe(&mut self) -> Result<(), BrokerError> {
        self.announce().await?;
        self.consumers[Source::Parked as usize].set_window(self.window).await?;
        self.consumers[Source::Queue as usize].set_window(self.window).await
    }

    pub fn count(&self, source: Source) -> BoxFuture<'static, Result<Counts, BrokerError>> {
        let (connection, name) =
            (self.consumers[0].connection.clone(), self.names[source as usize].clone());
        async move { count(&connection, &name).await }.boxed()
    }

    pub fn check(&self) -> Result<(), BrokerError> {
        self.consumers.iter().try_for_each(Consumer::check)
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Result<(Source, Delivery), BrokerError> {
        let [queue, waiting, parked] = &mut self.consumers;
        tokio::select! {
            delivery = queue.next() => Ok((Source::Queue, delivery?)),
            delivery = waiting.next() => Ok((Source::Waiting, delivery?)),
            delivery = parked.next() => Ok((Source::Parked, delivery?)),
        }
    }

    /// The broker takes back what is not acked, in its order. Deliveries are to be dropped only after
    /// this: handing them back one by one would let later ones pass.
    pub async fn close(self) {
        let [queue, waiting, parked] = self.consumers;
        let (connection, ..) =
            tokio::join!(queue.close_channel(), waiting.close_channel(), parked.close_channel());
        connection.close().await;
    }
}

fn copies<'a>(jobs: impl Iterator<Item = (&'a Delivery, Option<Place>)>) -> Vec<Outgoing<'a>> {
    let copy = |(delivery, place): (&'a Delivery, _)| {
        Outgoing::copy(&delivery.received, &Trail { place, ..delivery.message().trail.clone() })
    };
    jobs.map(copy).collect()
}

pub(super) async fn pass_on(
    publisher: &Publisher,
    queue: &Arc<Queue>,
    to: Option<Source>,
    jobs: &[(Arc<Delivery>, Option<Place>)],
) -> Result<(), BrokerError> {
    let target = to.map_or_else(|| queue.consumed().clone(), |source| queue_of(queue, source));
    let copies = copies(jobs.iter().map(|(delivery, place)| (&**delivery, *place)));
    target.send(publisher, &copies, Duration::ZERO).await
}

pub(super) async fn is_in_use(connection: &Connection, queue: &Queue) -> Result<bool, BrokerError> {
    Ok(count(connection, &queue.for_turns().name).await?.consumers > 0)
}

pub(super) async fn return_jobs(
    connector: &Connector,
    publisher: &Publisher,
    queue: &Arc<Queue>,
) -> Result<(usize, bool), BrokerError> {
    let (connection, ordered) = (publisher.connection().await?, Arc::new(queue.for_turns()));
    // In the order in which a job passes them, so that one that moves on meanwhile is still seen.
    let mut may_have_more = ordered.delays.count(&connection, true).await? > 0;
    let mut moved = 0;
    for from in [ordered, queue_of(queue, Source::Waiting), queue_of(queue, Source::Parked)] {
        let Counts { ready, consumers } = count(&connection, &from.name).await?;
        may_have_more |= ready + consumers > 0;
        if ready > 0 && consumers == 0 {
            let mut consumer = Consumer::open(connector, &from).await?;
            let returned = return_all(&mut consumer, publisher, queue).await;
            consumer.close().await;
            moved += returned?;
        }
    }
    Ok((moved, may_have_more))
}

async fn return_all(
    consumer: &mut Consumer,
    publisher: &Publisher,
    queue: &Queue,
) -> Result<usize, BrokerError> {
    consumer.set_window(RETURNED_TOGETHER).await?;
    let mut moved = 0;
    loop {
        let mut deliveries = Vec::new();
        while deliveries.len() < RETURNED_TOGETHER.into()
            && let Ok(delivery) = timeout(QUIET, consumer.next()).await
        {
            deliveries.push(delivery?);
        }
        if deliveries.is_empty() {
            return Ok(moved);
        }
        let copies = copies(deliveries.iter().map(|delivery| (delivery, None)));
        let refused = match queue.send(publisher, &copies, Duration::ZERO).await {
            Err(BrokerError::Refused { positions }) => positions,
            sent => sent.map(|()| Vec::new())?,
        };
        let taken = deliveries.into_iter().enumerate().filter(|(at, _)| !refused.contains(at));
        moved += taken.map(|(_, delivery)| delivery.ack()).count();
        if !refused.is_empty() {
            return Ok(moved);
        }
    }
}
