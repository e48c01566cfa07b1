//! The part of settling that sends what a job has produced: follow-ups, publications and its answer.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::timeout;
use tracing::warn;

use super::{Settler, Unacked};
use crate::broker::{AnswerKind, BrokerError, Delivery, NewJob};
use crate::job::{DeathCause, DeathReason, Publication};
use crate::store::Outputs;
use crate::telemetry::OutcomeLabel;
use crate::worker::receipts::lineage_of_follow_up;
use crate::worker::unsettled::Tries;
use crate::worker::vet::check_own_duplicates;

/// A caller that has waited longer than this for its answer is not worth holding a job for.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

impl Settler<'_> {
    /// A job with a follow-up that is too large is kept as a dead letter, whose replay sends it.
    pub(super) async fn send_outputs(
        &self,
        delivery: &Delivery,
        outputs: &Outputs,
        sent: OutcomeLabel,
    ) -> Result<OutcomeLabel, Unacked> {
        let too_large = self.send_messages(delivery, outputs).await?;
        if self.is_answered {
            self.answer(delivery, AnswerKind::Done, outputs.result().get()).await;
        }
        let too_large = too_large.map(|error| {
            let fix = "raise that, and replay the job";
            DeathCause::new(
                DeathReason::TooLarge,
                format!("the job is done, but a follow-up is not sent: {error}; {fix}"),
            )
        });
        let Some(death) = too_large.or_else(|| self.own_duplicate(outputs)) else {
            return Ok(sent);
        };
        self.publish_dead_letter(delivery, &death, self.attempts + 1)
            .await
            .map(|()| OutcomeLabel::Dead)
    }

    /// A job with a database has committed by the time that its outputs are seen, so a follow-up that
    /// is its own duplicate cannot fail the attempt.
    fn own_duplicate(&self, outputs: &Outputs) -> Option<DeathCause> {
        let (job, id) =
            self.name.zip(self.id).filter(|(job, _)| self.config.jobs[*job].database.is_some())?;
        let error = check_own_duplicates(outputs.enqueue.iter(), job, &[id], self.config).err()?;
        Some(DeathCause::new(DeathReason::Rejected, format!("the job is done, but {error}")))
    }

    /// Whichever of the equal messages has committed, its outputs may not have been sent.
    pub(super) async fn end_as_maybe_done(
        &self,
        delivery: &Delivery,
        outputs: &Outputs,
    ) -> Result<OutcomeLabel, Unacked> {
        if self.check_outputs(outputs).is_ok() {
            self.send_messages(delivery, outputs).await?;
        }
        let error = "this message has no id, and a failure came just as it or an equal one was being \
                     applied; replay it only if it has not been, and give the job an `id`";
        self.dead_letter(delivery, &DeathCause::new(DeathReason::MaybeDone, error), self.attempts)
            .await
    }

    /// Returns the broker's refusal, if any of them is too large.
    async fn send_messages(
        &self,
        delivery: &Delivery,
        outputs: &Outputs,
    ) -> Result<Option<BrokerError>, Unacked> {
        let too_large = self.send_follow_ups(delivery, outputs).await?;
        Ok(self.send_publications(delivery, &outputs.publish).await?.or(too_large))
    }

    /// They are sent even if the delivery is gone: with its queue deleted, no duplicate would send them.
    /// Returns the broker's refusal, if any of them is too large.
    async fn send_follow_ups(
        &self,
        delivery: &Delivery,
        outputs: &Outputs,
    ) -> Result<Option<BrokerError>, Unacked> {
        let traceparent = self.traceparent(delivery);
        let traceparent = traceparent.as_deref();
        let mut batches = BTreeMap::<_, Vec<NewJob>>::new();
        let count = outputs.enqueue.len();
        let unsent = match &outputs.then {
            Some(fan_in) => Box::pin(self.begin_fan_in(delivery, fan_in, count)).await?,
            None => (0..count).map(|index| (index, None)).collect(),
        };
        let lineage = |(index, _): &(usize, _)| lineage_of_follow_up(self.config, outputs, *index);
        let lineages: Vec<_> = unsent.iter().map(lineage).collect();
        for ((index, origin), lineage) in unsent.iter().zip(&lineages) {
            let next = &outputs.enqueue[*index];
            // `check_follow_ups` has found the job, and `name_follow_ups` has given the id.
            let (Some((_, settings)), Some(id)) = (self.config.job_called(&next.job), &next.id)
            else {
                return Err(Unacked::Gone);
            };
            let job = NewJob {
                traceparent,
                origin: origin.as_ref(),
                lineage: lineage.as_ref(),
                ..NewJob::new(&next.job, id, next.payload.get())
            };
            batches.entry((next.delay(), &settings.queue)).or_default().push(job);
        }
        let mut too_large = None;
        for ((delay, queue), jobs) in batches {
            too_large = self.enqueue(delivery, queue, jobs, delay).await?.or(too_large);
        }
        Ok(too_large)
    }

    pub(super) async fn enqueue(
        &self,
        delivery: &Delivery,
        queue: &str,
        jobs: Vec<NewJob<'_>>,
        delay: Duration,
    ) -> Result<Option<BrokerError>, Unacked> {
        self.send_all(delivery, jobs, |jobs, tries| {
            let delay = if queue == self.queue { tries.delay_to_own_queue(delay) } else { delay };
            async move { self.shared.broker.enqueue(queue, &jobs, delay).await }
        })
        .await
    }

    /// As `send_follow_ups`. A missing exchange holds the job until somebody declares it.
    async fn send_publications(
        &self,
        delivery: &Delivery,
        messages: &[Publication],
    ) -> Result<Option<BrokerError>, Unacked> {
        let (broker, mut too_large) = (&self.shared.broker, None);
        let traceparent = self.traceparent(delivery);
        for same in messages.chunk_by(|one, next| one.exchange == next.exchange) {
            let (exchange, traceparent) = (&same[0].exchange, traceparent.as_deref());
            let sending =
                self.send_all(delivery, same.iter().collect(), |messages, _| async move {
                    broker.publish(exchange, &messages, traceparent).await
                });
            too_large = sending.await?.or(too_large);
        }
        Ok(too_large)
    }

    pub(super) fn traceparent(&self, delivery: &Delivery) -> Option<String> {
        let of_message = || delivery.message().text_header("traceparent").map(str::to_owned);
        self.span.traceparent().or_else(of_message)
    }

    /// Tries until the broker has taken each message, or has found one too large.
    async fn send_all<T: Copy, F>(
        &self,
        delivery: &Delivery,
        mut messages: Vec<T>,
        send: impl Fn(Vec<T>, &Tries) -> F,
    ) -> Result<Option<BrokerError>, Unacked>
    where
        F: Future<Output = Result<(), BrokerError>>,
    {
        let mut tries = self.publishing.tries();
        while self.is_worth_publishing_for(delivery) {
            let Err(error) = tries.run(Box::pin(send(messages.clone(), &tries))).await else {
                return Ok(None);
            };
            match &error {
                BrokerError::TooLarge { .. } => return Ok(Some(error)),
                // More of them than the queue holds would never get in together.
                BrokerError::Refused { positions } => {
                    messages = positions.iter().map(|&at| messages[at]).collect()
                }
                _ => {}
            }
            tries.pause(&error).await;
        }
        Err(Unacked::Gone)
    }

    pub(super) async fn answer_error(&self, delivery: &Delivery, outcome: AnswerKind, error: &str) {
        if self.is_answered {
            self.answer(delivery, outcome, &serde_json::json!({ "error": error }).to_string())
                .await;
        }
    }

    async fn answer(&self, delivery: &Delivery, outcome: AnswerKind, body: &str) {
        let (request, mut tries) = (&delivery.message().properties, self.publishing.tries());
        let answering = async {
            while self.is_worth_publishing_for(delivery) {
                match tries.run(Box::pin(self.shared.broker.answer(request, outcome, body))).await {
                    Ok(()) => break,
                    Err(error @ BrokerError::TooLarge { .. }) => return Err(error),
                    Err(error) => tries.pause(&error).await,
                }
            }
            Ok(())
        };
        if let Err(error) =
            timeout(ANSWER_TIMEOUT, answering).await.unwrap_or(Err(BrokerError::Silent))
        {
            warn!("gave up answering on reply_to: {error}");
        }
    }

    /// A drain does not wait for a broker that has taken the delivery back.
    fn is_worth_publishing_for(&self, delivery: &Delivery) -> bool {
        delivery.is_current() || !self.shared.draining.is_cancelled()
    }
}
