//! The last steps of a job's path: send, free its place, and ack.
//!
//! A delivery is acked only after all that must outlive it is confirmed. So a crash in between repeats
//! a job, and never drops one. `outputs` sends what a job that is done has produced, `copies` publishes
//! the copy that replaces any other job, and `place` ends the job's place in an ordered queue. `overflow`
//! takes these steps for many jobs at once, as their backlog is set aside.
//!
//! `GaveUp` means that the delivery is not acked, and goes back to the broker.

mod copies;
mod copy_plan;
mod outputs;
mod overflow;
mod place;

use tokio::sync::oneshot;
use tracing::{Instrument, Level, debug, enabled, info};

use super::job::Job;
use super::job_publisher::JobPublisher;
use super::monitors::endings;
use super::outcome::{Outcome, Success};
use super::output_ids::give_ids;
use super::receipts::{self, effects, follow_up_receipts, matching};
use super::redis_calls::GaveUp;
use super::reply_checks::check_messages;
use super::{batch, checkpoints, database, fan_in};
use crate::broker::AnswerKind;
use crate::job::random_id;
use crate::store::{Receipt, ReceiptRelease, StoreError};
use crate::telemetry::OutcomeLabel;
pub(super) use overflow::set_aside_together;

/// What is done with a delivery once all has been sent.
#[derive(Clone, Copy)]
enum Settlement {
    Ack(OutcomeLabel),
    /// The broker takes no copy of the message, as it is too large. It moves a rejected one to the
    /// dead letters itself.
    Reject,
}

impl Settlement {
    fn label(self) -> OutcomeLabel {
        match self {
            Self::Ack(label) => label,
            Self::Reject => OutcomeLabel::Dead,
        }
    }
}

/// Carries out a job's outcome. Returns the label with which its delivery was acked. With none, that goes back to its
/// queue, or is rejected to the dead letters if its copy is too large.
pub(super) async fn settle(mut job: Box<Job>, outcome: Outcome) -> Option<OutcomeLabel> {
    // One job sends a batch's outputs. If Redis does not keep them, a crash before that must run all of the jobs again,
    // so the others are acked only after that job.
    let ack_order = job.ack_order.take().filter(|_| matches!(outcome, Outcome::Done(_)));
    let confirming = async {
        batch::wait_for_first_ack(&job, ack_order.as_ref()).await?;
        confirm_outcome(&mut job, outcome).await
    };
    let outcome = confirming.await.unwrap_or(Outcome::Requeued);
    let has_committed = outcome.outputs().is_some();
    let outcome = fail_unless_sendable(&job, outcome);
    // A message with no id, and no `id` template to give it one, gets an id that its copies will carry.
    if job.id.is_none() && job.settings().is_none_or(|settings| settings.id.is_none()) {
        job.delivery.assign_id(random_id().into());
    }

    let publisher = JobPublisher::new(&job);
    let steps = async {
        Box::pin(endings::tell_monitor(&job, &outcome)).await?;
        let settlement = send(&publisher, &outcome).await?;
        // A job has an origin if a schedule or a fan-in has sent it.
        if job.message().own_headers.origin.is_some() {
            Box::pin(fan_in::report_end(&publisher, &outcome, settlement.label())).await?;
        }
        checkpoints::discard(&job, &outcome).await?;
        place::end_place(&job, &outcome, settlement.label()).await?;
        Ok(settlement)
    };
    // If the broker takes the delivery back meanwhile, its receipt tells the redelivery not to wait for this one.
    let settlement = effects::while_settling(&[&job], steps.instrument(job.log_span())).await;
    let may_have_sent_twice = publisher.may_have_sent_twice();
    drop(publisher);

    let settlement = match settlement {
        Ok(Settlement::Ack(label)) => prepare_ack(&mut job, &outcome, label).await.and(settlement),
        _ => settlement,
    };
    match settlement {
        Ok(Settlement::Ack(label)) => {
            // A job that has committed and still goes on as a copy must be found done when that comes.
            let goes_on = !matches!(label, OutcomeLabel::Done | OutcomeLabel::Duplicate);
            ack(job, &outcome, label, may_have_sent_twice || has_committed && goes_on);
            batch::note_first_ack(ack_order);
            return Some(label);
        }
        // `finish` gives up the job's delivery and its receipt. A delivery that is dropped goes back to the broker.
        Ok(Settlement::Reject) => job.finish(OutcomeLabel::Dead).0.reject(),
        Err(GaveUp) if matches!(outcome, Outcome::Done(_)) => drop(job.finish(OutcomeLabel::Done)),
        Err(GaveUp) => drop(job.finish(OutcomeLabel::Requeued)),
    }
    None
}

/// Whether `ack_at_once` can settle a job. Most jobs need no more, and so need no task.
pub(super) fn needs_only_an_ack(job: &Job, outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::Done(success) if !job.has_to_send(&success.outputs))
        && job.database().is_none()
        && job.debounced.is_none()
        && job.ack_order.is_none()
        && !job.holds_place()
        && !job.receipt.as_ref().is_some_and(Receipt::may_be_taken)
        // Only `send` logs that a job is done.
        && !enabled!(Level::DEBUG)
}

pub(super) fn ack_at_once(job: Box<Job>, outcome: &Outcome) {
    // `Sent` is the general release, which also deletes the lineage's stored outputs once no receipt needs them, and a
    // result is among those. `Done` allows a shortcut that deletes only the delivery's own receipts.
    let has_result = outcome.outputs().is_some_and(|outputs| outputs.result.is_some());
    let release = if has_result {
        ReceiptRelease::Sent { follow_ups: Vec::new() }
    } else {
        ReceiptRelease::Done
    };
    let (delivery, receipt) = job.finish(OutcomeLabel::Done);
    receipts::ack(delivery, receipt, release);
}

/// Asks Redis and the job's database whether the outcome stands, and gives its outputs their ids.
/// The rarer steps are boxed, so that they add nothing to the size of every job's task.
async fn confirm_outcome(job: &mut Job, mut outcome: Outcome) -> Result<Outcome, GaveUp> {
    // A redelivery is unmatched until Redis has said which earlier delivery, and so which lineage, it continues.
    if matching::is_unmatched(job) {
        outcome = Box::pin(matching::match_before_settling(job, outcome)).await;
    }
    if let Outcome::Cancelled = outcome {
        outcome = Box::pin(effects::cancel_unless_done(job)).await?;
    }
    if let Outcome::Duplicate(_) = outcome {
        // Redis notes the duplicate, so that an equal message is not taken for this one later.
        Box::pin(effects::confirm_duplicate(job)).await?;
    }
    // `MaybeDone` means that either this message or an equal one has committed, with nothing to tell which.
    if let Outcome::Duplicate(outputs) | Outcome::MaybeDone(outputs) = &mut outcome {
        *outputs = Box::pin(effects::unsent_outputs(job, std::mem::take(outputs))).await?;
    }
    if let Some(session) = job.database() {
        outcome = Box::pin(database::settle::end_unless_done(job, session, outcome)).await?;
    }
    if let Outcome::Done(Success { outputs, .. })
    | Outcome::Duplicate(outputs)
    | Outcome::MaybeDone(outputs) = &mut outcome
    {
        give_ids(job, outputs);
    }
    Ok(outcome)
}

/// A duplicate may have been committed under another config, whose outputs this replica cannot send.
/// It then fails an attempt, as another replica may have that config.
fn fail_unless_sendable(job: &Job, outcome: Outcome) -> Outcome {
    let Outcome::Duplicate(outputs) = &outcome else { return outcome };
    match check_messages(outputs.into(), job.settings(), &job.config) {
        Ok(()) => outcome,
        Err(error) => job.attempts().fail(error),
    }
}

/// Publishes all that an outcome calls for.
async fn send(publisher: &JobPublisher<'_>, outcome: &Outcome) -> Result<Settlement, GaveUp> {
    match outcome {
        Outcome::Done(Success { outputs, contradiction, .. }) => {
            debug!("done");
            let contradiction = contradiction.as_deref();
            outputs::send_outputs(publisher, outputs, OutcomeLabel::Done, contradiction).await
        }
        Outcome::Duplicate(outputs) => {
            outputs::send_outputs(publisher, outputs, OutcomeLabel::Duplicate, None).await
        }
        Outcome::MaybeDone(outputs) => {
            Box::pin(outputs::end_as_maybe_done(publisher, outputs)).await
        }
        Outcome::Cancelled => {
            info!("cancelled");
            publisher.answer_error(AnswerKind::Cancelled, "the job was cancelled", None).await;
            Ok(Settlement::Ack(OutcomeLabel::Cancelled))
        }
        Outcome::Superseded => {
            debug!("superseded");
            let error = "the job was superseded by a later one";
            publisher.answer_error(AnswerKind::Cancelled, error, None).await;
            Ok(Settlement::Ack(OutcomeLabel::Superseded))
        }
        Outcome::Retried { cause, after } => copies::retry(publisher, cause, *after).await,
        Outcome::Deferred(deferral) => copies::defer(publisher, deferral).await,
        Outcome::Dead { cause, attempts } => {
            Box::pin(copies::dead_letter_and_answer(publisher, cause, *attempts)).await
        }
        // The dispatcher keeps a job that is to rerun, so none should come here.
        Outcome::Requeued | Outcome::RerunInReplica(_) => Err(GaveUp),
    }
}

/// Tells the job's database and Redis of an ack that is about to be sent, where they must know first.
async fn prepare_ack(job: &mut Job, outcome: &Outcome, label: OutcomeLabel) -> Result<(), GaveUp> {
    if job.database().is_some() && matches!(label, OutcomeLabel::Done | OutcomeLabel::Duplicate) {
        Box::pin(database::settle::confirm(job, outcome)).await?;
    }
    // A delivery `may_be_taken` if this replica has been silent, so that an equal message may have replaced it and
    // been dropped as its duplicate. It is then acked only if Redis confirms that it is still held.
    if let Some(receipt) = job.receipt.as_ref().filter(|receipt| receipt.may_be_taken()) {
        Box::pin(effects::confirm_effect(job, receipt.note_still_held())).await?;
    }
    Ok(())
}

/// Acks a job. If a message of its lineage `may_come_again`, Redis keeps its receipt for that one.
fn ack(mut job: Box<Job>, outcome: &Outcome, label: OutcomeLabel, may_come_again: bool) {
    use OutcomeLabel::{Cancelled, Done, Duplicate, Superseded};
    // A job with any other label has left a copy or a dead letter.
    if matches!(label, Done | Duplicate | Cancelled | Superseded) {
        note_end_after_ack(&mut job, outcome);
    }
    let release = match outcome {
        _ if may_come_again => ReceiptRelease::Keep,
        Outcome::Done(success) => {
            ReceiptRelease::Sent { follow_ups: follow_up_receipts(&job, &success.outputs) }
        }
        _ => ReceiptRelease::Sent { follow_ups: Vec::new() },
    };
    let (delivery, receipt) = job.finish(label);
    receipts::ack(delivery, receipt, release);
}

/// Lets a job's debounce key and the fan-in that it began expire, once the broker cannot deliver the
/// job again. If Redis is not told, it only keeps them for longer.
fn note_end_after_ack(job: &mut Job, outcome: &Outcome) {
    let fan_in = outcome.outputs().and_then(|outputs| Some(outputs.then.as_ref()?.name.clone()));
    let (debounced, remember) = (job.debounced.clone(), job.request.records.remember);
    let Some(store) = job.store().filter(|_| debounced.is_some() || fan_in.is_some()).cloned()
    else {
        return;
    };
    let note_end = async move {
        if let Some(debounced) = debounced {
            store.finish_debounced(&debounced, remember).await?;
        }
        if let Some(name) = fan_in {
            store.note_parent_acked(&name).await?;
        }
        Ok::<_, StoreError>(())
    };
    let (tell, is_safe) = oneshot::channel();
    job.delivery.watch_ack(move |is_safe| {
        let _ = tell.send(is_safe);
    });
    tokio::spawn(async move {
        if is_safe.await == Ok(true)
            && let Err(error) = note_end.await
        {
            debug!("Redis was not told that a job has ended: {error}");
        }
    });
}
