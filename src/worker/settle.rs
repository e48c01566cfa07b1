//! Carrying out a delivery's fate. It is acked only after all that must outlive it is confirmed:
//! a crash in between repeats a job, and never drops one.

mod composed;
mod copies;
mod outputs;

use std::time::{Duration, SystemTime};

use tokio::time::sleep;
use tracing::{Instrument, Level, debug, enabled, info};

use super::compose::last_words;
use super::database::{confirm, end_unless_done};
use super::fate::Fate;
use super::job_log::JobLog;
use super::place::end_place;
use super::receipts::{self, confirm_effect, follow_up_stems};
use super::received::Received;
use super::redelivery::match_before_settling;
use super::shared::Shared;
use super::unsettled::Publishing;
use super::vet::{check_follow_ups, check_publications, check_then};
use crate::backoff::Backoff;
use crate::broker::{AnswerKind, Delivery};
use crate::config::{AfterDead, Config, RetryConfig};
use crate::job::{DeathCause, DeathReason, OwnHeaders, random_id};
use crate::store::{Outputs, Receipt, Release, StoreError};
use crate::telemetry::{OutcomeLabel, Span};

/// So that a handler which defers by nothing does not spin.
const MIN_WAIT: Duration = Duration::from_millis(100);

pub(super) fn record_outcome(
    shared: &Shared,
    job_type: Option<usize>,
    span: Span,
    log: Option<Box<JobLog>>,
    outcome: OutcomeLabel,
) {
    log.iter().for_each(|log| log.write(outcome));
    job_type
        .map_or(&shared.metrics.unrouted, |index| &shared.types[index].metrics.outcomes)
        .count(outcome);
    span.finish(outcome);
}

/// Acks a job that is done and has nothing to send. Any other is given back, for `settle`.
pub(super) fn settle_at_once(
    shared: &Shared,
    received: Received,
    fate: Fate,
) -> Option<(Received, Fate)> {
    match &fate {
        _ if received.database(shared).is_some() => Some((received, fate)),
        _ if received.receipt.as_ref().is_some_and(Receipt::may_be_taken) => Some((received, fate)),
        _ if received.debounced.is_some() || received.holds_place() => Some((received, fate)),
        Fate::Done(outputs)
            if !received.has_to_send(shared, outputs) && !enabled!(Level::DEBUG) =>
        {
            let follow_ups = Vec::new();
            let release =
                if outputs.result.is_none() { Release::Done } else { Release::Sent { follow_ups } };
            receipts::ack(received.delivery, received.receipt, release);
            record_outcome(
                shared,
                received.job_type,
                received.span,
                received.log,
                OutcomeLabel::Done,
            );
            None
        }
        _ => Some((received, fate)),
    }
}

/// `set_aside` is called if the broker holds that up. Returns whether the delivery is acked.
pub(super) async fn settle(
    shared: &Shared,
    mut received: Received,
    mut fate: Fate,
    set_aside: &(dyn Fn() + Sync),
) -> bool {
    if received.is_unmatched() && !matches!(fate, Fate::Requeued) {
        set_aside();
        fate = Box::pin(match_before_settling(shared, &mut received, fate)).await;
    }
    // Redis may have made a match whose answer was lost. That is left for the message's next delivery.
    if received.is_unmatched() {
        received.receipt = None;
    }
    if let Fate::Cancelled = fate {
        fate = cancel_unless_done(shared, &received).await;
    }
    if let Fate::Duplicate(outputs) = fate {
        let confirming = receipts::confirm_duplicate(shared, &received, outputs, set_aside);
        fate = Box::pin(confirming).await.map_or(Fate::Requeued, Fate::Duplicate);
    }
    if let Fate::MaybeDone(outputs) = fate {
        let finding = receipts::unsent_outputs(shared, &received, outputs, set_aside);
        fate = Box::pin(finding).await.map_or(Fate::Requeued, Fate::MaybeDone);
    }
    let database = received.database(shared);
    if let Some(link) = database {
        fate = Box::pin(end_unless_done(shared, link, &received, fate)).await;
    }
    let mut follow_ups = Vec::new();
    if let Fate::Done(outputs) | Fate::Duplicate(outputs) | Fate::MaybeDone(outputs) = &mut fate {
        received.name_follow_ups(shared, outputs);
    }
    if let (Fate::Done(outputs), Some(receipt)) = (&fate, &received.receipt) {
        follow_ups = follow_up_stems(&received.config, receipt, outputs);
    }
    let (name, logs) = (received.name(shared), received.log_span(shared));
    let is_answered = received.is_to_be_answered(shared);
    let Received {
        mut delivery,
        config,
        queue,
        job_type,
        id,
        attempts,
        timing,
        claim,
        receipt,
        has_freed_place,
        debounced,
        span,
        log,
        ..
    } = received;
    let settings = name.map(|name| &config.jobs[name]);
    let has_own_id = settings.is_some_and(|settings| settings.id.is_some());
    if id.is_none() && !has_own_id {
        delivery.give_id(random_id().into());
    }
    let settler = Settler {
        shared,
        config: &config,
        queue: &shared.queues[queue],
        publishing: Publishing::new(
            &shared.unsettled[queue],
            &shared.broker,
            &shared.draining,
            set_aside,
        ),
        set_aside,
        name,
        id: id.as_deref(),
        attempts,
        retry: settings.map_or_else(RetryConfig::default, |settings| settings.retry),
        expires: timing.expires,
        is_answered,
        receipt: receipt.as_ref(),
        has_freed_place,
        span: &span,
    };
    let is_done = matches!(fate, Fate::Done(_));
    let has_committed = matches!(fate, Fate::Done(_) | Fate::Duplicate(_));
    let fan_in = composed::fan_in_of(&fate);
    let concluding = settler.conclude(&delivery, fate).instrument(logs);
    let mut concluded = receipts::while_settling(&delivery, receipt.as_ref(), concluding).await;
    if let (Ok(OutcomeLabel::Done | OutcomeLabel::Duplicate), Some(link), Some(claim)) =
        (&concluded, database, &claim)
        && !Box::pin(confirm(shared, link, &config, &claim.records, &mut delivery)).await
    {
        concluded = Err(Unacked::Gone);
    }
    if let Some(receipt) = receipt.as_ref().filter(|it| concluded.is_ok() && it.may_be_taken())
        && !Box::pin(confirm_effect(shared, &delivery, set_aside, receipt.note_still_held())).await
    {
        concluded = Err(Unacked::Gone);
    }
    // A job that has committed and still goes on as a copy must be found done when that comes.
    let has_gone_on =
        has_committed && !matches!(concluded, Ok(OutcomeLabel::Done | OutcomeLabel::Duplicate));
    let may_come_again = has_gone_on || settler.publishing.may_have_sent_twice();
    drop(settler);
    let is_acked = concluded.is_ok();
    let outcome = match concluded {
        Ok(outcome) => {
            let remember = claim.map(|claim| claim.records.remember).unwrap_or_default();
            composed::note_end_after_ack(
                shared,
                &mut delivery,
                outcome,
                debounced,
                remember,
                fan_in,
            );
            let release = if may_come_again { Release::Keep } else { Release::Sent { follow_ups } };
            receipts::ack(delivery, receipt, release);
            outcome
        }
        Err(Unacked::TooLargeToCopy) => {
            delivery.reject();
            OutcomeLabel::Dead
        }
        Err(Unacked::Gone) if is_done => OutcomeLabel::Done,
        Err(Unacked::Gone) => OutcomeLabel::Requeued,
    };
    record_outcome(shared, job_type, span, log, outcome);
    is_acked
}

/// The trail of a copy that will arrive as a new job does, with no place in any line.
fn due_after(delay: Duration, old: &OwnHeaders) -> OwnHeaders {
    OwnHeaders {
        deferrals: 0,
        waiting_since: None,
        due: Some(SystemTime::now() + delay),
        ..old.clone()
    }
}

/// A cancel can come after the commit and before the ack. The job is done then, and its follow-ups
/// may still have to be sent.
async fn cancel_unless_done(shared: &Shared, received: &Received) -> Fate {
    let Some((store, claim)) = shared.store.as_ref().zip(received.claim.as_ref()) else {
        return Fate::Cancelled;
    };
    let mut backoff = Backoff::reconnecting();
    while received.delivery.is_current() {
        match store.outputs_if_done(claim).await {
            Ok(Some(outputs)) => return Fate::Duplicate(outputs),
            Err(StoreError::Unavailable(_)) if shared.draining.is_cancelled() => break,
            Err(StoreError::Unavailable(_)) => sleep(backoff.next()).await,
            Ok(None) | Err(_) => return Fate::Cancelled,
        }
    }
    Fate::Requeued
}

struct Settler<'a> {
    shared: &'a Shared,
    config: &'a Config,
    queue: &'a str,
    publishing: Publishing<'a>,
    set_aside: &'a (dyn Fn() + Sync),
    /// The job's name and id, where they are known.
    name: Option<&'a str>,
    id: Option<&'a str>,
    /// Attempts spent before this delivery's run.
    attempts: u32,
    retry: RetryConfig,
    expires: Option<SystemTime>,
    is_answered: bool,
    receipt: Option<&'a Receipt>,
    has_freed_place: bool,
    span: &'a Span,
}

/// Why a delivery is not acked. Either way the broker has it, so nothing is lost.
enum Unacked {
    /// It is to go back, or the broker has taken it back.
    Gone,
    /// The broker takes no copy of it, but can move it to the dead letters itself.
    TooLargeToCopy,
}

impl Settler<'_> {
    /// Does all that must come before the ack.
    async fn conclude(&self, delivery: &Delivery, fate: Fate) -> Result<OutcomeLabel, Unacked> {
        let has_expired =
            matches!(&fate, Fate::Dead(death) if death.reason == DeathReason::Expired);
        let origin =
            delivery.message().own_headers.origin.as_deref().map(|it| (it, last_words(&fate)));
        let carried_out = self.carry_out(delivery, fate).await;
        if let Some((origin, last_words)) = origin {
            Box::pin(self.tell_fan_in(delivery, origin, &carried_out, last_words)).await?;
        }
        // A copy keeps its job's place.
        let halts = match carried_out {
            Ok(OutcomeLabel::Dead) | Err(Unacked::TooLargeToCopy) => {
                !has_expired && self.config.queues[self.queue].after_dead == AfterDead::Halt
            }
            Ok(OutcomeLabel::Duplicate | OutcomeLabel::Cancelled | OutcomeLabel::Superseded) => {
                false
            }
            Ok(OutcomeLabel::Done) if !self.has_freed_place => false,
            _ => return carried_out,
        };
        let has_ended = end_place(self.shared, self.queue, delivery, halts, self.set_aside).await;
        if has_ended { carried_out } else { Err(Unacked::Gone) }
    }

    async fn carry_out(&self, delivery: &Delivery, fate: Fate) -> Result<OutcomeLabel, Unacked> {
        match fate {
            Fate::Done(outputs) => {
                debug!("done");
                self.send_outputs(delivery, &outputs, OutcomeLabel::Done).await
            }
            Fate::Duplicate(outputs) => match self.check_outputs(&outputs) {
                Ok(()) => self.send_outputs(delivery, &outputs, OutcomeLabel::Duplicate).await,
                // It was done under another config, which another replica may have.
                Err(error) => {
                    self.fail(delivery, &DeathCause::new(DeathReason::Exhausted, error), None).await
                }
            },
            Fate::MaybeDone(outputs) => Box::pin(self.end_as_maybe_done(delivery, &outputs)).await,
            Fate::Cancelled => {
                info!("cancelled");
                self.answer_error(delivery, AnswerKind::Cancelled, "the job was cancelled").await;
                Ok(OutcomeLabel::Cancelled)
            }
            Fate::Failed { death, after } => self.fail(delivery, &death, after).await,
            Fate::Rejected(death) => self.dead_letter(delivery, &death, self.attempts + 1).await,
            Fate::Dead(death) => self.dead_letter(delivery, &death, self.attempts).await,
            Fate::Deferred { delay, waiting_since } => {
                debug!(?delay, "deferred");
                let old = &delivery.message().own_headers;
                let own_headers = OwnHeaders {
                    deferrals: old.deferrals + u32::from(!delay.is_zero()),
                    waiting_since,
                    ..old.clone()
                };
                self.republish(delivery, own_headers, delay).await.map(|()| OutcomeLabel::Deferred)
            }
            Fate::NotDue(delay) => self.put_off(delivery, delay, 0).await,
            Fate::Debounced { number, wait, ack_after } => {
                self.wait_for_quiet(delivery, number, wait, ack_after).await
            }
            Fate::Superseded => {
                debug!("superseded");
                let error = "the job was superseded by a later one";
                self.answer_error(delivery, AnswerKind::Cancelled, error).await;
                Ok(OutcomeLabel::Superseded)
            }
            Fate::AskedToWait(after) => {
                let delay = self.delay(after, delivery.message().own_headers.defer_replies);
                self.put_off(delivery, delay.max(MIN_WAIT), 1).await
            }
            Fate::Early(rest) => {
                debug!(?rest, "came out of its delay early");
                let own_headers = delivery.message().own_headers.clone();
                self.republish(delivery, own_headers, rest).await.map(|()| OutcomeLabel::Deferred)
            }
            Fate::Requeued => Err(Unacked::Gone),
        }
    }

    fn check_outputs(&self, outputs: &Outputs) -> Result<(), String> {
        let allowed = self.name.map_or(&[][..], |name| &self.config.jobs[name].publish_to);
        check_follow_ups(&outputs.enqueue, self.config)?;
        check_then(outputs.then.as_deref(), outputs.enqueue.len(), self.config)?;
        check_publications(&outputs.publish, allowed)
    }
}
