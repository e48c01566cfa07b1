//! Clearing up after a queue that was ordered, so that none of its jobs is stranded.
//!
//! An ordered queue has further queues in RabbitMQ, from which no job is taken once the order is switched off.
//! Their jobs go back to the *producers' queue*, which is the work queue itself.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::sequencer::SequencerError;
use crate::store::{PlaceRemoval, Places};
use crate::worker::shared::Shared;

const PERIOD: Duration = Duration::from_secs(1);
/// A job that passes from one queue to the next shows in neither, so this many checks in a row must find
/// them empty.
const EMPTY_CHECKS: u32 = 3;

/// A cleanup task for each queue that this replica does not sequence, and that may once have been ordered.
#[derive(Default)]
pub(in crate::worker) struct OrderCleanup(HashMap<String, AbortOnDropHandle<()>>);

impl OrderCleanup {
    /// Starts the tasks that are not running. This must be called whenever the controls' version changes. A queue's
    /// first sequencer changes it, so that replicas which do not order the queue learn that it has places.
    pub fn start_tasks(&mut self, shared: &Arc<Shared>) {
        self.0.retain(|_, task| !task.is_finished());
        for (name, _) in shared.config().work_queues().filter(|(_, queue)| !queue.is_sequenced()) {
            let start =
                || AbortOnDropHandle::new(tokio::spawn(clean_up(shared.clone(), name.clone())));
            self.0.entry(name.clone()).or_insert_with(start);
        }
    }
}

/// Cleans up after a queue, and ends once Redis has no trace of its order. While any replica still
/// sequences the queue, this only waits.
async fn clean_up(shared: Arc<Shared>, queue: String) {
    let Some(places) = shared.store.as_ref().map(|store| store.places(&queue)) else { return };
    let mut empty_checks = 0;
    while !matches!(places.exist().await, Ok(false)) {
        match Box::pin(return_jobs(&shared, &queue, &places, empty_checks >= EMPTY_CHECKS)).await {
            Ok(is_empty) => empty_checks = if is_empty { empty_checks + 1 } else { 0 },
            // The session logs Redis's outages itself.
            Err(SequencerError::Store(_)) => {}
            Err(error) => {
                warn!(queue, "cannot take back the jobs from when it was ordered: {error}");
                sleep(10 * PERIOD).await;
            }
        }
        sleep(PERIOD).await;
    }
}

/// Removes the queue's places, and puts the jobs of the sequencer's queues back into the producers' queue. Returns
/// true if none can be left. With `is_known_empty`, Redis also drops its last trace of the order.
async fn return_jobs(
    shared: &Shared,
    queue: &str,
    places: &Places,
    is_known_empty: bool,
) -> Result<bool, SequencerError> {
    // Between two sequencers the sequencer's lease is free for a moment, while their replicas go on consuming.
    if places.summary().await?.sequencer.is_some()
        || shared.broker.has_forwarded_queue_consumers(queue).await?
    {
        return Ok(false);
    }
    // Each call removes some of the places, and answers `Clearing` while more are left.
    loop {
        match places.retire(is_known_empty).await? {
            PlaceRemoval::Ordered => return Ok(false),
            PlaceRemoval::Clearing => {}
            PlaceRemoval::Clear => break,
        }
    }
    let (moved, may_have_more) = shared.broker.return_ordered_jobs(queue).await?;
    if moved > 0 {
        info!(
            queue,
            jobs = moved,
            "the queue is not ordered any more, so waiting jobs are back in it"
        );
    }
    Ok(!may_have_more)
}
