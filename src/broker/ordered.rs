//! The queues behind an ordered queue `Q`. Its sequencer consumes `Q`, `Q.waiting` and `Q.parked`, and
//! passes each job to `Q.ordered` in its turn. All replicas consume that.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::connect::{Connection, Connector};
use super::consumer::Consumer;
use super::delivery::Delivery;
use super::error::BrokerError;
use super::outgoing::Outgoing;
use super::publisher::Publisher;
use super::queue::Queue;
use super::topology::{QueueCounts, count};
use crate::job::{OwnHeaders, Place, SequencerSource};

/// How many messages go back to a queue that is no longer ordered in one step.
const RETURNED_TOGETHER: usize = 256;
const QUIET: Duration = Duration::from_millis(200);

fn copies<'a>(jobs: impl Iterator<Item = (&'a Delivery, Option<Place>)>) -> Vec<Outgoing<'a>> {
    let copy = |(delivery, place): (&'a Delivery, _)| {
        Outgoing::copy(
            &delivery.received,
            &OwnHeaders { place, ..delivery.message().own_headers.clone() },
        )
    };
    jobs.map(copy).collect()
}

pub(super) async fn pass_on(
    publisher: &Publisher,
    queue: &Arc<Queue>,
    to: Option<SequencerSource>,
    jobs: &[(Arc<Delivery>, Option<Place>)],
) -> Result<(), BrokerError> {
    let target = to.map_or_else(|| queue.consumed().clone(), |source| queue.for_source(source));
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
    for from in [
        ordered,
        queue.for_source(SequencerSource::Waiting),
        queue.for_source(SequencerSource::Parked),
    ] {
        let QueueCounts { ready, consumers } = count(&connection, &from.name).await?;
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
        while deliveries.len() < RETURNED_TOGETHER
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
