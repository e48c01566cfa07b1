//! The part of settling that replaces a delivery with a copy: a retry, a deferral or a dead letter.

use std::time::{Duration, SystemTime};

use tracing::{debug, error, warn};

use super::{Settler, Unacked, due_after};
use crate::backoff::doubled;
use crate::broker::{AnswerKind, BrokerError, Delivery};
use crate::config::RetryConfig;
use crate::job::{DeathCause, DeathReason, MAX_DELAY, OwnHeaders, RetryAfter};
use crate::store::Receipt;
use crate::telemetry::OutcomeLabel;
use crate::worker::receipts::confirm_effect;
use crate::worker::unsettled::Tries;

impl Settler<'_> {
    /// The wait that the handler asked for, or else the back-off after so many earlier waits. It ends
    /// when the job expires, as in an ordered queue others wait with it.
    pub(super) fn delay(&self, after: Option<RetryAfter>, earlier: u32) -> Duration {
        let RetryConfig { delay, max_delay, .. } = self.retry;
        let backoff = doubled(*delay, *max_delay.max(delay), earlier);
        let left =
            |expires: SystemTime| expires.duration_since(SystemTime::now()).unwrap_or_default();
        let longest = self.expires.map_or(MAX_DELAY, left).min(MAX_DELAY);
        after.map_or(backoff, |after| after.given(backoff)).min(longest)
    }

    /// Makes the job due later, at no attempt. `replies` is how many `defer` replies that counts as.
    pub(super) async fn put_off(
        &self,
        delivery: &Delivery,
        delay: Duration,
        replies: u32,
    ) -> Result<OutcomeLabel, Unacked> {
        debug!(?delay, "deferred");
        let old = &delivery.message().own_headers;
        let own_headers =
            OwnHeaders { defer_replies: old.defer_replies + replies, ..due_after(delay, old) };
        self.republish(delivery, own_headers, delay).await.map(|()| OutcomeLabel::Deferred)
    }

    pub(super) async fn fail(
        &self,
        delivery: &Delivery,
        death: &DeathCause,
        after: Option<RetryAfter>,
    ) -> Result<OutcomeLabel, Unacked> {
        // Passes through replicas that lack the job are counted apart, and cost it no attempt.
        let is_unrouted = death.reason == DeathReason::Unrouted;
        let earlier =
            if is_unrouted { delivery.message().own_headers.unrouted } else { self.attempts };
        let attempt = earlier + 1;
        if attempt >= self.retry.attempts {
            return self.dead_letter(delivery, death, attempt).await;
        }
        let delay = self.delay(after, earlier);
        warn!(
            attempt,
            retry_in_ms = delay.as_millis() as u64,
            error = death.error,
            "the attempt failed"
        );
        let (attempts, unrouted) =
            if is_unrouted { (self.attempts, attempt) } else { (attempt, 0) };
        let last_error = Some(death.error.clone());
        let own_headers = OwnHeaders {
            attempts,
            unrouted,
            last_error,
            ..due_after(delay, &delivery.message().own_headers)
        };
        self.republish(delivery, own_headers, delay).await.map(|()| OutcomeLabel::Retried)
    }

    pub(super) async fn republish(
        &self,
        delivery: &Delivery,
        own_headers: OwnHeaders,
        delay: Duration,
    ) -> Result<(), Unacked> {
        let own_headers = OwnHeaders {
            traceparent: self.span.traceparent().or(own_headers.traceparent),
            expires: self.expires.or(own_headers.expires),
            ..own_headers
        };
        let broker = &self.shared.broker;
        self.publish_copy(delivery, |tries| {
            broker.republish(self.queue, delivery, &own_headers, tries.delay_to_own_queue(delay))
        })
        .await
    }

    pub(super) async fn dead_letter(
        &self,
        delivery: &Delivery,
        death: &DeathCause,
        attempts: u32,
    ) -> Result<OutcomeLabel, Unacked> {
        self.publish_dead_letter(delivery, death, attempts).await?;
        self.answer_error(delivery, AnswerKind::Dead, &death.error).await;
        Ok(OutcomeLabel::Dead)
    }

    pub(super) async fn publish_dead_letter(
        &self,
        delivery: &Delivery,
        death: &DeathCause,
        attempts: u32,
    ) -> Result<(), Unacked> {
        let (broker, job) = (&self.shared.broker, (self.name, self.id));
        let copied = self.publish_copy(delivery, |_| {
            broker.dead_letter(self.queue, delivery, job, attempts, death)
        });
        let copied = copied.await;
        if !matches!(copied, Err(Unacked::Gone)) {
            Box::pin(self.call_hook(delivery, death)).await?;
        }
        copied?;
        error!(
            attempts,
            reason = death.reason.as_str(),
            error = death.error,
            "the job went to the dead letters"
        );
        Ok(())
    }

    /// Tries for as long as the delivery is ours.
    async fn publish_copy<F>(
        &self,
        delivery: &Delivery,
        publish: impl Fn(&Tries) -> F,
    ) -> Result<(), Unacked>
    where
        F: Future<Output = Result<(), BrokerError>>,
    {
        if let Some(effect) = self.receipt.filter(|_| delivery.is_current()).map(Receipt::note_copy)
            && !Box::pin(confirm_effect(self.shared, delivery, self.set_aside, effect)).await
        {
            return Err(Unacked::Gone);
        }
        let mut tries = self.publishing.tries();
        while delivery.is_current() {
            match tries.run(Box::pin(publish(&tries))).await {
                Ok(()) => return Ok(()),
                Err(error @ BrokerError::TooLarge { .. }) if delivery.can_reject() => {
                    error!("the job goes to the dead letters, as it cannot be copied: {error}");
                    self.answer_error(delivery, AnswerKind::Dead, &error.to_string()).await;
                    return Err(Unacked::TooLargeToCopy);
                }
                Err(BrokerError::TooLarge { .. }) if self.shared.draining.is_cancelled() => break,
                Err(error) => tries.pause(&error).await,
            }
        }
        Err(Unacked::Gone)
    }
}
