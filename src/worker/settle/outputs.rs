//! Sending what a job that is done has produced: its follow-ups, its publications and its answer.
//!
//! `GaveUp` means that the delivery goes back to the broker with no ack. A `TooLarge` is the broker's error if it
//! has refused a message for its size, and otherwise `None`.

use std::collections::BTreeMap;

use super::Settlement;
use super::copies::{dead_letter, dead_letter_and_answer};
use crate::broker::NewJob;
use crate::job::{DeathReason, FailureCause, Origin, Publication};
use crate::store::Outputs;
use crate::telemetry::OutcomeLabel;
use crate::worker::fan_in;
use crate::worker::job::Job;
use crate::worker::job_publisher::{JobPublisher, TooLarge};
use crate::worker::receipts::lineage_of_follow_up;
use crate::worker::redis_calls::GaveUp;
use crate::worker::reply_checks::{check_messages, check_own_duplicates};

/// A job with a follow-up that is too large is kept as a dead letter, whose replay sends that follow-up. So is a job with a
/// `contradiction`.
pub(super) async fn send_outputs(
    publisher: &JobPublisher<'_>,
    outputs: &Outputs,
    label: OutcomeLabel,
    contradiction: Option<&str>,
) -> Result<Settlement, GaveUp> {
    let too_large = send_messages(publisher, outputs).await?;
    publisher.answer_result(outputs.result()).await;
    let too_large = too_large.map(|error| {
        let fix = "raise that, and replay the job";
        let error = format!("the job is done, but a follow-up is not sent: {error}; {fix}");
        FailureCause::new(DeathReason::TooLarge, error)
    });
    let contradiction = contradiction.map(|error| FailureCause::new(DeathReason::Rejected, error));
    match too_large.or(contradiction).or_else(|| find_own_duplicate(publisher.job, outputs)) {
        Some(cause) => {
            Box::pin(dead_letter(publisher, &cause, publisher.job.spent_attempts + 1)).await
        }
        None => Ok(Settlement::Ack(label)),
    }
}

/// Finds a follow-up that has its parent's own name and id, and so will be dropped as a duplicate. A job with
/// no database fails its attempt for that, before it commits. A job with a database has committed before its outputs
/// are seen, so it becomes a dead letter instead.
fn find_own_duplicate(job: &Job, outputs: &Outputs) -> Option<FailureCause> {
    // Only a job with a database is checked.
    job.database()?;
    let (name, id) = (job.name()?, job.id.as_deref()?);
    let error = check_own_duplicates(outputs.enqueue.iter(), name, &[id], &job.config).err()?;
    Some(FailureCause::new(DeathReason::Rejected, format!("the job is done, but {error}")))
}

/// One of two equal messages has committed with `outputs`, which may not have been sent. This sends
/// them, and leaves it to the operator whether the other message is to run.
pub(super) async fn end_as_maybe_done(
    publisher: &JobPublisher<'_>,
    outputs: &Outputs,
) -> Result<Settlement, GaveUp> {
    let job = publisher.job;
    // The outputs may have been committed under another config, and are left out if this one does not allow them.
    if check_messages(outputs.into(), job.settings(), &job.config).is_ok() {
        send_messages(publisher, outputs).await?;
    }
    let error = "this message has no id, and a failure came just as it or an equal one was being \
                 applied; replay it only if it has not been, and give the job an `id`";
    let cause = FailureCause::new(DeathReason::MaybeDone, error);
    dead_letter_and_answer(publisher, &cause, job.spent_attempts).await
}

async fn send_messages(
    publisher: &JobPublisher<'_>,
    outputs: &Outputs,
) -> Result<TooLarge, GaveUp> {
    let too_large = send_follow_ups(publisher, outputs).await?;
    Ok(send_publications(publisher, &outputs.publish).await?.or(too_large))
}

async fn send_follow_ups(
    publisher: &JobPublisher<'_>,
    outputs: &Outputs,
) -> Result<TooLarge, GaveUp> {
    let (config, count) = (&publisher.job.config, outputs.enqueue.len());
    // A fan-in may have begun at an earlier delivery, so `begin` returns only the children that have not ended.
    let indexes = match &outputs.then {
        Some(then) => Box::pin(fan_in::begin(publisher, then, count)).await?,
        None => (0..count).collect(),
    };
    let mut unsent = Vec::new();
    for index in indexes {
        let fan_in = outputs.then.as_ref().map(|then| then.name.clone());
        let origin = fan_in.map(|fan_in| Origin::Child { fan_in, index });
        unsent.push((
            &outputs.enqueue[index],
            origin,
            lineage_of_follow_up(config, outputs, index),
        ));
    }

    let traceparent = publisher.job.traceparent(&publisher.job.span);
    let mut by_delay_and_queue = BTreeMap::<_, Vec<NewJob>>::new();
    for (follow_up, origin, lineage) in &unsent {
        // `check_messages` has found the follow-up's job, and `give_ids` has given it an id.
        let (_, settings) = config.job_by_any_name(&follow_up.job).ok_or(GaveUp)?;
        let id = follow_up.id.as_ref().ok_or(GaveUp)?;
        by_delay_and_queue.entry((follow_up.delay(), &settings.queue)).or_default().push(NewJob {
            traceparent: traceparent.as_deref(),
            origin: origin.as_ref(),
            lineage: lineage.as_ref(),
            headers: follow_up.headers.as_ref(),
            ..NewJob::new(config, &follow_up.job, id, follow_up.payload.get())
        });
    }
    let mut too_large = None;
    for ((delay, queue), jobs) in by_delay_and_queue {
        too_large = publisher.enqueue(queue, jobs, delay).await?.or(too_large);
    }
    Ok(too_large)
}

/// A missing exchange holds the job until somebody declares it.
async fn send_publications(
    publisher: &JobPublisher<'_>,
    publications: &[Publication],
) -> Result<TooLarge, GaveUp> {
    let job = publisher.job;
    let traceparent = job.traceparent(&job.span);
    let mut too_large = None;
    for same_exchange in publications.chunk_by(|one, next| one.exchange == next.exchange) {
        let (exchange, traceparent) = (&same_exchange[0].exchange, traceparent.as_deref());
        let sending =
            publisher.send_all(same_exchange.iter().collect(), |messages, _| async move {
                job.shared.broker.publish(exchange, &messages, traceparent).await
            });
        too_large = sending.await?.or(too_large);
    }
    Ok(too_large)
}
