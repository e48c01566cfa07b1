//! Moving jobs back from the sequencer's queues, once their queue is no longer ordered.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use crate::broker::connection::connect::Connector;
use crate::broker::consume::consumer::Consumer;
use crate::broker::error::BrokerError;
use crate::broker::publish::outgoing::OutgoingMessage;
use crate::broker::publish::publisher::Publisher;
use crate::broker::queues::topology::{QueueCounts, count};
use crate::broker::queues::work_queue::WorkQueue;
use crate::job::SequencerSource;

/// How many messages go back to a queue that is no longer ordered in one step.
const RETURN_BATCH: usize = 256;
/// A queue that sends nothing for this long is taken to be empty.
const IDLE_TIME: Duration = Duration::from_millis(200);

/// Moves the jobs in the sequencer's queues back to `queue`, without their places. Returns how many
/// it has moved, and whether more may come.
pub(crate) async fn return_jobs(
    connector: &Connector,
    publisher: &Publisher,
    queue: &Arc<WorkQueue>,
) -> Result<(usize, bool), BrokerError> {
    let connection = publisher.connection().await?;
    let forwarded = Arc::new(queue.forwarded_queue());
    // The delay queues lead to the forwarded queue, and are counted first, so that a job that moves on meanwhile is
    // still seen. Other replicas may have declared longer ones than this replica knows of.
    let find_unknown_delay_queues = true;
    let mut may_have_more =
        forwarded.delays.count(&connection, find_unknown_delay_queues).await? > 0;
    let mut moved = 0;
    // The replicas consume the overflow queues of `queue` itself, so only those of the forwarded queue are left over.
    let overflow = (0..forwarded.overflow.find(&connection).await?)
        .map(|number| Arc::new(forwarded.overflow_queue(number)));
    let others = [
        forwarded.clone(),
        queue.for_source(SequencerSource::Waiting),
        queue.for_source(SequencerSource::Parked),
    ];
    for from in overflow.chain(others).collect::<Vec<_>>() {
        let QueueCounts { ready, consumers } = count(&connection, &from.name).await?;
        may_have_more |= ready + consumers > 0;
        // A consumer may hold older jobs, which these must not overtake.
        if ready > 0 && consumers == 0 {
            let mut consumer = Consumer::open(connector, &from).await?;
            let returned = return_all(&mut consumer, publisher, queue).await;
            consumer.close().await;
            moved += returned?;
        }
    }
    Ok((moved, may_have_more))
}

/// Moves the consumer's messages to `queue`, until none is left or one is refused.
async fn return_all(
    consumer: &mut Consumer,
    publisher: &Publisher,
    queue: &WorkQueue,
) -> Result<usize, BrokerError> {
    consumer.set_window(RETURN_BATCH).await?;
    let mut moved = 0;
    loop {
        let mut deliveries = Vec::new();
        while deliveries.len() < RETURN_BATCH
            && let Ok(delivery) = timeout(IDLE_TIME, consumer.next()).await
        {
            deliveries.push(delivery?);
        }
        if deliveries.is_empty() {
            return Ok(moved);
        }
        let copies: Vec<_> = deliveries
            .iter()
            .map(|delivery| OutgoingMessage::copy_with_place(&delivery.incoming, None))
            .collect();
        let refused = match queue.send(publisher, &copies, Duration::ZERO).await {
            Err(BrokerError::Refused { indexes }) => indexes,
            sent => sent.map(|()| Vec::new())?,
        };
        for (index, delivery) in deliveries.into_iter().enumerate() {
            if !refused.contains(&index) {
                delivery.ack();
                moved += 1;
            }
        }
        if !refused.is_empty() {
            return Ok(moved);
        }
    }
}
