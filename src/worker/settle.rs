//! Carrying out a delivery's fate. It is acked only after all that must outlive it is confirmed:
//! a crash in between repeats a job, and never drops one.

use std::time::{Duration, SystemTime};

use tokio::time::{sleep, timeout};
use tracing::{debug, error, info, warn};

use super::Worker;
use super::commit::check_follow_ups;
use super::path::Fate;
use crate::backoff::{Backoff, doubled};
use crate::broker::{self, BrokerError, Delivery, NewJob};
use crate::config::{Config, RetryConfig};
use crate::job::{Death, FollowUp, MAX_DELAY, Reason, Trail, digest, random_id};
use crate::store::Outputs;
use crate::telemetry::{Outcome, Span};

/// A caller that has waited longer than this for its answer is not worth holding a job for.
const ANSWER_PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Settler<'a> {
    pub worker: &'a Worker,
    pub config: &'a Config,
    pub queue: &'a str,
    /// The job's name and id, where they are known.
    pub name: Option<&'a str>,
    pub id: Option<&'a str>,
    /// The id comes from the job's `id` template.
    pub has_own_id: bool,
    /// Attempts spent before this delivery's run.
    pub attempts: u32,
    pub retry: RetryConfig,
    pub span: &'a Span,
}

/// The delivery cannot be acked any more. The broker has it back, so nothing is lost.
struct Gone;

impl Settler<'_> {
    pub async fn settle(self, mut delivery: Delivery, fate: Fate) -> Outcome {
        let settled = match fate {
            Fate::Requeued => Err(Gone),
            Fate::Done(outputs) => {
                if self.send_outputs(&delivery, &outputs).await.is_ok() {
                    delivery.ack();
                }
                debug!("done");
                return Outcome::Done;
            }
            // Rare, and large: kept out of the future that every job carries.
            other => Box::pin(self.settle_otherwise(&mut delivery, other)).await,
        };
        settled.inspect(|_| delivery.ack()).unwrap_or(Outcome::Requeued)
    }

    async fn settle_otherwise(&self, delivery: &mut Delivery, fate: Fate) -> Result<Outcome, Gone> {
        if self.id.is_none() && !self.has_own_id {
            delivery.give_id(random_id().into());
        }
        match fate {
            Fate::Duplicate(outputs) => match check_follow_ups(&outputs.enqueue, self.config) {
                Ok(()) => self.send_outputs(delivery, &outputs).await.map(|()| Outcome::Duplicate),
                // It was done under another config, which another replica may have.
                Err(error) => {
                    self.fail(delivery, &Death::new(Reason::Exhausted, error), None).await
                }
            },
            Fate::Cancelled => {
                info!("cancelled");
                self.answer_error(delivery, broker::Outcome::Cancelled, "the job was cancelled")
                    .await;
                Ok(Outcome::Cancelled)
            }
            Fate::Failed { death, after } => self.fail(delivery, &death, after).await,
            Fate::Rejected(death) => self.bury(delivery, &death, self.attempts + 1).await,
            Fate::Dead(death) => self.bury(delivery, &death, self.attempts).await,
            Fate::Deferred(delay) => {
                debug!(?delay, "deferred");
                let old = &delivery.message().trail;
                let trail =
                    Trail { deferrals: old.deferrals + u32::from(!delay.is_zero()), ..old.clone() };
                self.republish(delivery, trail, delay).await.map(|()| Outcome::Deferred)
            }
            Fate::Done(_) | Fate::Requeued => Err(Gone),
        }
    }

    async fn fail(
        &self,
        delivery: &Delivery,
        death: &Death,
        after: Option<Duration>,
    ) -> Result<Outcome, Gone> {
        let attempt = self.attempts + 1;
        if attempt >= self.retry.attempts {
            return self.bury(delivery, death, attempt).await;
        }
        let RetryConfig { delay, max_delay, .. } = self.retry;
        let delay = after
            .unwrap_or_else(|| doubled(*delay, *max_delay.max(delay), self.attempts))
            .min(MAX_DELAY);
        warn!(
            attempt,
            retry_in_ms = delay.as_millis() as u64,
            error = death.error,
            "the attempt failed"
        );
        let trail = Trail {
            attempts: attempt,
            deferrals: 0,
            due: Some(SystemTime::now() + delay),
            ..delivery.message().trail.clone()
        };
        self.republish(delivery, trail, delay).await.map(|()| Outcome::Retried)
    }

    async fn republish(
        &self,
        delivery: &Delivery,
        trail: Trail,
        delay: Duration,
    ) -> Result<(), Gone> {
        let trail = Trail { traceparent: self.span.traceparent().or(trail.traceparent), ..trail };
        self.insist(
            || delivery.is_current(),
            || self.worker.broker.republish(self.queue, delivery, &trail, delay),
        )
        .await
    }

    async fn bury(
        &self,
        delivery: &Delivery,
        death: &Death,
        attempts: u32,
    ) -> Result<Outcome, Gone> {
        let burying =
            || self.worker.broker.bury(self.queue, delivery, (self.name, self.id), attempts, death);
        self.insist(|| delivery.is_current(), burying).await?;
        error!(
            attempts,
            reason = death.reason.as_str(),
            error = death.error,
            "the job went to the dead letters"
        );
        self.answer_error(delivery, broker::Outcome::Dead, &death.error).await;
        Ok(Outcome::Dead)
    }

    async fn send_outputs(&self, delivery: &Delivery, outputs: &Outputs) -> Result<(), Gone> {
        if !outputs.enqueue.is_empty() {
            Box::pin(self.send_follow_ups(delivery, &outputs.enqueue)).await?;
        }
        if delivery.message().properties.reply_to.is_some() {
            Box::pin(self.answer(delivery, broker::Outcome::Done, outputs.result().get())).await;
        }
        Ok(())
    }

    /// They are sent even if the delivery is gone: with its queue deleted, no duplicate would send them.
    async fn send_follow_ups(
        &self,
        delivery: &Delivery,
        follow_ups: &[FollowUp],
    ) -> Result<(), Gone> {
        let message = delivery.message();
        let [queue, name, id] =
            [Some(self.queue), self.name, self.id].map(|part| part.unwrap_or_default().as_bytes());
        let parent = digest(&[queue, name, id, if self.has_own_id { &[] } else { &message.body }]);
        let ids: Vec<String> = (0..)
            .zip(follow_ups)
            .map(|(index, next): (u32, _)| {
                next.id.clone().unwrap_or_else(|| format!("{parent}-{index}"))
            })
            .collect();
        let traceparent = self.span.traceparent();
        let traceparent = traceparent.as_deref().or_else(|| message.text_header("traceparent"));

        let mut batches = std::collections::BTreeMap::<_, Vec<NewJob>>::new();
        for (next, id) in follow_ups.iter().zip(&ids) {
            let job = NewJob {
                job: &next.job,
                id,
                payload: next.payload.get(),
                reply_to: None,
                traceparent,
            };
            batches
                .entry((next.delay(), &self.config.jobs[&next.job].queue))
                .or_default()
                .push(job);
        }
        for ((delay, queue), jobs) in batches {
            self.insist(
                || self.may_linger(delivery),
                || self.worker.broker.enqueue(queue, &jobs, delay),
            )
            .await?;
        }
        Ok(())
    }

    async fn answer_error(&self, delivery: &Delivery, outcome: broker::Outcome, error: &str) {
        self.answer(delivery, outcome, &serde_json::json!({ "error": error }).to_string()).await;
    }

    async fn answer(&self, delivery: &Delivery, outcome: broker::Outcome, body: &str) {
        let answering = || self.worker.broker.answer(&delivery.message().properties, outcome, body);
        if timeout(ANSWER_PATIENCE, self.insist(|| self.may_linger(delivery), answering))
            .await
            .is_err()
        {
            warn!("gave up answering on reply_to");
        }
    }

    /// A drain does not wait for a broker that has taken the delivery back.
    fn may_linger(&self, delivery: &Delivery) -> bool {
        delivery.is_current() || !self.worker.draining.is_cancelled()
    }

    /// Publishes until it works, for as long as that is `wanted`.
    async fn insist<F>(
        &self,
        wanted: impl Fn() -> bool,
        publish: impl Fn() -> F,
    ) -> Result<(), Gone>
    where
        F: Future<Output = Result<(), BrokerError>>,
    {
        let mut backoff = Backoff::reconnecting();
        while wanted() {
            let Err(error) = publish().await else { return Ok(()) };
            if backoff.is_worth_a_warning() {
                warn!("cannot publish, so the job is held: {error}");
            }
            sleep(backoff.next()).await;
        }
        Err(Gone)
    }
}
