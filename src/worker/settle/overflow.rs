//! Setting jobs aside: replacing their deliveries with copies in an overflow queue, in one publish and in their order.
//! Each job takes the same steps as any other that is deferred.

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::copies::{headers_of_deferred_copy, prepare_copy};
use super::{ack, prepare_ack, settle};
use crate::broker::BrokerError;
use crate::telemetry::OutcomeLabel;
use crate::worker::job::Job;
use crate::worker::job_publisher::{IfTooLarge, JobPublisher, TooLarge};
use crate::worker::outcome::Outcome;
use crate::worker::receipts::effects;
use crate::worker::redis_calls::GaveUp;

/// How the publish of several copies has ended.
struct Published {
    /// Says for each job whether the broker has confirmed its copy.
    is_confirmed: Vec<bool>,
    result: Result<TooLarge, GaveUp>,
    may_have_sent_twice: bool,
}

/// `jobs` are of one queue, and each has the outcome `Deferred`. One whose copy cannot be made goes back to the broker.
#[expect(clippy::vec_box, reason = "a job is boxed for all its life")]
pub(in crate::worker) async fn set_aside_together(jobs: Vec<Box<Job>>, overflow_queue: usize) {
    let prepared = join_all(jobs.iter().map(|job| prepare_copy(job))).await;
    let mut ready = Vec::new();
    for (job, prepared) in jobs.into_iter().zip(prepared) {
        match prepared {
            Ok(()) => ready.push(job),
            Err(GaveUp) => drop(job.finish(OutcomeLabel::Requeued)),
        }
    }
    let jobs: Vec<&Job> = ready.iter().map(AsRef::as_ref).collect();
    let Some(published) = effects::while_settling(&jobs, publish(&jobs, overflow_queue)).await
    else {
        return;
    };
    for (mut job, is_confirmed) in ready.into_iter().zip(published.is_confirmed) {
        let outcome = job.outcome.take().unwrap_or(Outcome::Requeued);
        if is_confirmed && prepare_ack(&mut job, &outcome, OutcomeLabel::Deferred).await.is_ok() {
            ack(job, &outcome, OutcomeLabel::Deferred, published.may_have_sent_twice);
        } else if !is_confirmed && matches!(published.result, Ok(Some(_))) {
            // A message that is too large to copy ends as it would on its way to any other queue.
            Box::pin(settle(job, outcome)).await;
        } else {
            drop(job.finish(OutcomeLabel::Requeued));
        }
    }
}

/// Publishes the copies, and tries each for as long as its delivery can be acked. Returns `None` if there are no jobs.
async fn publish(jobs: &[&Job], overflow_queue: usize) -> Option<Published> {
    let (first, others) = jobs.split_first()?;
    let publisher = JobPublisher::for_several(first, others);
    let headers: Vec<_> = jobs.iter().map(|job| headers_of_deferred_copy(job)).collect();
    let is_confirmed = Mutex::new(vec![false; jobs.len()]);
    let unsent = || -> Vec<usize> {
        let is_confirmed = is_confirmed.lock();
        (0..jobs.len())
            .filter(|&at| !is_confirmed[at] && jobs[at].delivery.can_be_acked())
            .collect()
    };
    let try_once = async || {
        let tried = unsent();
        let copies: Vec<_> = tried.iter().map(|&at| (&jobs[at].delivery, &headers[at])).collect();
        let sent = first.shared.broker.set_aside(first.queue_name(), overflow_queue, &copies).await;
        let refused = match &sent {
            Ok(()) => &[][..],
            Err(BrokerError::Refused { indexes } | BrokerError::TooLarge { indexes, .. }) => {
                indexes
            }
            Err(_) => return sent,
        };
        let mut is_confirmed = is_confirmed.lock();
        for (index, &at) in tried.iter().enumerate() {
            is_confirmed[at] = !refused.contains(&index);
        }
        sent
    };
    let result = publisher.retry(|| !unsent().is_empty(), IfTooLarge::Return, |_| try_once()).await;
    let may_have_sent_twice = publisher.may_have_sent_twice();
    Some(Published { is_confirmed: is_confirmed.into_inner(), result, may_have_sent_twice })
}
