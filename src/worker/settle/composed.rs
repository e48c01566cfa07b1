//! The part of settling that tells other jobs of this one: its `on_dead` hook, its fan-in and its debounce.

use std::sync::Arc;
use std::time::Duration;

use serde_json::value::RawValue;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::{Settler, Unacked, due_after};
use crate::broker::{Delivery, NewJob};
use crate::decode;
use crate::job::{DeathCause, DeathReason, FanIn, Origin, OwnHeaders, random_id};
use crate::store::{DebouncedJob, EndedChild, StoreError, ThenJob};
use crate::telemetry::OutcomeLabel;
use crate::worker::compose::{hook_payload, new_fan_in};
use crate::worker::fate::Fate;
use crate::worker::reach::reach_unless_lost;
use crate::worker::shared::Shared;

/// The name of the fan-in that a job with this fate begins.
pub(super) fn fan_in_of(fate: &Fate) -> Option<String> {
    let (Fate::Done(outputs) | Fate::Duplicate(outputs)) = fate else { return None };
    outputs.then.as_ref().map(|fan_in| fan_in.name.clone())
}

/// Lets a job's debounce key and its fan-in expire, once the broker cannot deliver the job again.
/// If Redis is not told, it only keeps them for longer.
pub(super) fn note_end_after_ack(
    shared: &Shared,
    delivery: &mut Delivery,
    outcome: OutcomeLabel,
    debounced: Option<Arc<DebouncedJob>>,
    remember: Duration,
    fan_in: Option<String>,
) {
    use OutcomeLabel::{Cancelled, Done, Duplicate, Superseded};
    // A job with any other outcome has a copy or a dead letter, and may come again.
    let has_ended = matches!(outcome, Done | Duplicate | Cancelled | Superseded);
    if !has_ended || debounced.is_none() && fan_in.is_none() {
        return;
    }
    let Some(store) = shared.store.clone() else { return };
    let note_end = async move {
        if let Some(job) = debounced {
            store.finish_debounced(&job, remember).await?;
        }
        if let Some(name) = fan_in {
            store.note_parent_acked(&name).await?;
        }
        Ok::<_, StoreError>(())
    };
    let (safe, is_safe) = oneshot::channel();
    delivery.watch_ack(move |is_safe| {
        let _ = safe.send(is_safe);
    });
    tokio::spawn(async move {
        if is_safe.await == Ok(true)
            && let Err(error) = note_end.await
        {
            debug!("Redis was not told that a job has ended: {error}");
        }
    });
}

impl Settler<'_> {
    /// Puts a copy of a job that has been counted for its `debounce` into a delay queue.
    pub(super) async fn wait_for_quiet(
        &self,
        delivery: &Delivery,
        number: u64,
        wait: Duration,
        ack_after: Option<CancellationToken>,
    ) -> Result<OutcomeLabel, Unacked> {
        let own_headers = OwnHeaders {
            debounced: Some(number),
            ..due_after(wait, &delivery.message().own_headers)
        };
        self.republish(delivery, own_headers, wait).await?;
        if let Some(previous) = ack_after {
            previous.cancelled().await;
        }
        Ok(OutcomeLabel::Deferred)
    }

    /// Enqueues the job's `on_dead`; without the payload, if that would make it too large.
    pub(super) async fn call_hook(
        &self,
        delivery: &Delivery,
        death: &DeathCause,
    ) -> Result<(), Unacked> {
        let (jobs, bound) = (&self.config.jobs, self.config.bounds.body.0);
        let hook = self.name.and_then(|name| Some((name, jobs[name].on_dead.as_ref()?)));
        let Some((name, hook)) = hook else { return Ok(()) };
        let (id, traceparent) = (random_id(), self.traceparent(delivery));
        // Reading the body may be what has killed the daemon.
        let may_read = death.reason != DeathReason::Crashed || !decode::is_slow(delivery.message());
        let payload = may_read.then(|| delivery.message().read_payload(bound).ok()).flatten();
        for payload in [payload.as_deref(), None] {
            let body = hook_payload(name, self.id, death, payload);
            if body.len() > bound && payload.is_some() {
                continue;
            }
            let job =
                NewJob { traceparent: traceparent.as_deref(), ..NewJob::new(hook, &id, &body) };
            if self.enqueue(delivery, &jobs[hook].queue, vec![job], Duration::ZERO).await?.is_none()
            {
                break;
            }
        }
        Ok(())
    }

    async fn reach<T, F>(&self, delivery: &Delivery, call: impl Fn() -> F) -> Result<T, Unacked>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        reach_unless_lost(self.shared, delivery, self.set_aside, call).await.ok_or(Unacked::Gone)
    }

    /// Starts a reply's fan-in, or finds it started. Returns the origin of each child that is to be sent.
    pub(super) async fn begin_fan_in(
        &self,
        delivery: &Delivery,
        fan_in: &FanIn,
        children: usize,
    ) -> Result<Vec<(usize, Option<Origin>)>, Unacked> {
        // `check_then` has found Redis and the job, and `name_follow_ups` has given the id.
        let parent = self.name.zip(self.id);
        let new = parent.and_then(|parent| new_fan_in(self.config, parent, fan_in, children));
        let (store, new) = self.shared.store.as_ref().zip(new).ok_or(Unacked::Gone)?;
        let name = &fan_in.name;
        let (open, due) = self.reach(delivery, || store.begin_fan_in(name, &new)).await?;
        self.send_then(delivery, name, due).await?;
        let child = |index| (index, Some(Origin::Child { fan_in: name.clone(), index }));
        Ok(open.into_iter().filter(|&index| index < children).map(child).collect())
    }

    /// Counts a child that has ended, or closes the fan-in of a `then` job that has.
    pub(super) async fn tell_fan_in(
        &self,
        delivery: &Delivery,
        origin: &Origin,
        carried_out: &Result<OutcomeLabel, Unacked>,
        (result, error): (Option<Box<RawValue>>, Option<String>),
    ) -> Result<(), Unacked> {
        let outcome = match carried_out {
            Ok(OutcomeLabel::Done | OutcomeLabel::Duplicate) => OutcomeLabel::Done,
            Ok(
                outcome @ (OutcomeLabel::Dead | OutcomeLabel::Cancelled | OutcomeLabel::Superseded),
            ) => *outcome,
            Err(Unacked::TooLargeToCopy) => OutcomeLabel::Dead,
            _ => return Ok(()),
        };
        match (origin, &self.shared.store) {
            (Origin::Child { fan_in, index }, Some(store)) => {
                let id = self.id.or(delivery.message().properties.message_id.as_deref());
                let child = EndedChild {
                    job: self.name,
                    id: id.unwrap_or_default(),
                    outcome: outcome.as_str(),
                    result: result.as_deref(),
                    error: error.as_deref(),
                };
                let ending = || store.end_child(fan_in, *index, child, self.config.bounds.body.0);
                let (is_known, due) = self.reach(delivery, ending).await?;
                if !is_known {
                    warn!("Redis does not know this job's fan-in, so no `then` job will follow");
                }
                self.send_then(delivery, fan_in, due).await
            }
            // A dead one needs its children for a replay.
            (Origin::Then { fan_in }, Some(store)) if outcome != OutcomeLabel::Dead => {
                self.reach(delivery, || store.finish_fan_in(fan_in)).await
            }
            _ => Ok(()),
        }
    }

    async fn send_then(
        &self,
        delivery: &Delivery,
        fan_in: &str,
        due: Option<ThenJob>,
    ) -> Result<(), Unacked> {
        let Some((then, store)) = due.zip(self.shared.store.as_ref()) else { return Ok(()) };
        let (origin, traceparent) =
            (Origin::Then { fan_in: fan_in.to_owned() }, self.traceparent(delivery));
        let job = NewJob {
            origin: Some(&origin),
            traceparent: traceparent.as_deref(),
            ..NewJob::new(&then.job, &then.id, then.payload.get())
        };
        let (broker, delay) = (&self.shared.broker, Duration::from_millis(then.delay_ms));
        // Only Redis has the job, so it is tried until the broker takes it, even if it is too large.
        let mut tries = self.publishing.tries();
        let queue = self.config.present_queue(&then.queue, &then.job);
        loop {
            let delay = if queue == self.queue { tries.delay_to_own_queue(delay) } else { delay };
            match tries.run(Box::pin(broker.enqueue(queue, &[job], delay))).await {
                Ok(()) => return self.reach(delivery, || store.note_then_sent(fan_in)).await,
                Err(_) if !delivery.is_current() || self.shared.draining.is_cancelled() => {
                    return Err(Unacked::Gone);
                }
                Err(error) => tries.pause(&error).await,
            }
        }
    }
}
