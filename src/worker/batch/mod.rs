//! Batches: one call of a handler for several jobs. A single job is a batch of one, so every call
//! passes through here. Admission decides which jobs share a call.
//!
//! `reply` splits the one reply into a reply for each job. One of the jobs sends all of the batch's
//! messages. If neither a record nor a receipt keeps those, a crash before they are sent must have all the jobs run
//! again. So `ack_order` has that job acked first whenever it has no record.

pub(super) mod ack_order;
pub(super) mod reply;

use tokio::time::timeout;

use super::job::Job;
use super::redis_calls::GaveUp;
use super::unsettled::HELD_UP_AFTER;
use ack_order::AckOrder;

/// Waits until the job that sends for this job's batch has been acked. It fails if that job was handed back.
pub(super) async fn wait_for_first_ack(job: &Job, order: Option<&AckOrder>) -> Result<(), GaveUp> {
    let Some(AckOrder::Later(first_is_acked)) = order else { return Ok(()) };
    let mut first_is_acked = first_is_acked.clone();
    if timeout(HELD_UP_AFTER, first_is_acked.changed()).await.is_err() {
        // The wait is a long one, so the job stops counting towards its queue's window.
        job.note_held_up();
    }
    first_is_acked.wait_for(|is_acked| *is_acked).await.map(drop).or(Err(GaveUp))
}

/// Lets the other jobs of a batch be acked, if they have waited for the job that has just been acked.
pub(super) fn note_first_ack(order: Option<AckOrder>) {
    if let Some(AckOrder::First(is_acked)) = order {
        is_acked.send_replace(true);
    }
}
