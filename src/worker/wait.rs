//! Waiting for all that a job needs: a working handler, a turn, its keys, and a slot.

use std::time::Duration;

use prometheus::IntGauge;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, sleep_until};

use super::gate::{Permit, Priority};
use super::lines::Place;
use super::path::{Fate, Job};
use super::pool::Slot;
use crate::store::{Lease, Status, Store, StoreError};

/// A job that finds no slot in this time gives its keys up,
const SLOT_PATIENCE: Duration = Duration::from_millis(250);
/// but only so often, lest it starve.
const MAX_GIVE_UPS: u32 = 2;

/// What a job holds from its grant to its commit.
pub(super) struct Grant {
    pub turn: Option<Permit>,
    /// `None` for a job that needs no Redis.
    pub lease: Option<Lease>,
    pub state: Vec<Box<RawValue>>,
    pub since: Instant,
}

impl Grant {
    /// As `Lease::keep`; with no lease, never.
    pub async fn keep(&mut self) -> Instant {
        match &mut self.lease {
            Some(lease) => lease.keep().await,
            None => std::future::pending().await,
        }
    }
}

/// Adds one to a gauge for as long as it lives.
pub(super) struct Counted<'a>(&'a IntGauge);

impl<'a> Counted<'a> {
    pub fn new(gauge: &'a IntGauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl<'a> Job<'a> {
    /// Ends with the job ready to run, or with another fate for it.
    pub async fn wait(&self) -> Result<(Slot<'a>, Grant), Fate> {
        let _waiting = Counted::new(&self.lane.metrics.waiting);
        let ready = tokio::select! {
            biased;
            () = self.held.recalled.cancelled() => Err(Fate::Requeued),
            () = self.cancelled() => Err(Fate::Cancelled),
            ready = self.get_ready() => ready,
            () = sleep_until(self.received + self.longest_hold()) => Err(Fate::Deferred(Duration::ZERO)),
        };
        if ready.is_ok() && self.worker.draining.is_cancelled() {
            // The recall follows in a moment, once the consumer is cancelled.
            drop(ready);
            self.held.recalled.cancelled().await;
            return Err(Fate::Requeued);
        }
        ready
    }

    /// How long a delivery may wait and still run to its timeout within the broker's ack timeout.
    fn longest_hold(&self) -> Duration {
        let ack_timeout = *self.config.amqp.ack_timeout;
        (ack_timeout.saturating_sub(*self.settings.timeout) / 2).max(ack_timeout / 10)
    }

    async fn get_ready(&self) -> Result<(Slot<'a>, Grant), Fate> {
        let (pool, lane) = (&self.worker.pool, self.lane.index);
        let store = self.worker.store.as_ref().filter(|_| self.needs_store());
        let alone = self.suspicion.as_ref().is_some_and(|suspicion| suspicion.must_run_alone());
        let mut give_ups = 0;
        loop {
            if !self.lane.handler.is_up() || store.is_some_and(|store| !store.is_up()) {
                Box::pin(self.outlast_outages(store)).await?;
            }
            let priority = if give_ups > 0 { Priority::Urgent } else { Priority::Normal };
            let turn = pool.turns.enter(lane, priority).await.ok_or(Fate::Requeued)?;
            let (mut grant, priority) = match store {
                // Boxed, so that a job with no keys does not carry its size.
                Some(store) => Box::pin(self.acquire(store, turn)).await?,
                None => (
                    Grant {
                        turn: Some(turn),
                        lease: None,
                        state: Vec::new(),
                        since: Instant::now(),
                    },
                    priority,
                ),
            };
            let may_give_up = store.is_some() && !alone && give_ups < MAX_GIVE_UPS;
            tokio::select! {
                biased;
                // First, so that a process that was frozen finds out before it starts the job.
                _ = grant.keep() => {}
                Some(slot) = pool.slot(lane, priority, alone) => return Ok((slot, grant)),
                () = sleep(SLOT_PATIENCE), if may_give_up => give_ups += 1,
            }
        }
    }

    /// Waits for the handler and for Redis. If other jobs of the queue could go on meanwhile, it
    /// waits in a line, so that it can be deferred to make room for them.
    async fn outlast_outages(&self, store: Option<&Store>) -> Result<(), Fate> {
        let handler = &self.lane.handler;
        let mut others =
            self.config.jobs_of(&self.settings.queue).filter(|(name, _)| **name != *self.lane.name);
        let redis_is_up = self.worker.store.as_ref().is_none_or(Store::is_up);
        let is_in_the_way = others.any(|(name, job)| {
            self.worker.lanes[name].handler.is_up() && (redis_is_up || !job.needs_redis())
        });
        let mut place = is_in_the_way
            .then(|| self.held.intake.lines.join(format!("outage:{}", self.lane.name), None));
        let over = async {
            if let Some(store) = store {
                store.up().await;
            }
            handler.ready().await;
        };
        self.in_line(&mut place, None, over).await
    }

    /// Gets the job's keys. A job that had to wait for them is urgent: others may be waiting for it.
    async fn acquire(&self, store: &Store, turn: Permit) -> Result<(Grant, Priority), Fate> {
        let _span = self.span.child("lock wait");
        let asked = Instant::now();
        let (mut request, mut turn, mut place) =
            (store.request(&self.claim), Some(turn), None::<Place>);
        let give_up_at = asked + self.settings.max_wait();
        let (lease, state) = loop {
            match self.in_line(&mut place, Some(give_up_at), request.next()).await? {
                Ok(Status::Granted(lease, state)) => break (lease, state),
                Ok(Status::Duplicate(outputs)) => return Err(Fate::Duplicate(outputs)),
                Ok(Status::Waiting(line)) => {
                    turn = None;
                    if place.as_ref().is_none_or(|place| place.name() != line) {
                        place = Some(self.held.intake.lines.join(line, place.take()));
                    }
                }
                Err(error @ StoreError::Malformed(_)) => return Err(Fate::failed(error, None)),
                Err(_) => {
                    (turn, place) = (None, None);
                    store.up().await;
                }
            }
        };
        if let Some(place) = place {
            let is_writer = self.claim.writes_key_of(place.name());
            place.served(is_writer);
        }
        self.lane.metrics.lock_wait.observe(asked.elapsed().as_secs_f64());
        let state = state.map_err(|key| {
            Fate::failed(
                format!("the state of {key:?} is not JSON; replace it with `state set`"),
                None,
            )
        })?;
        let priority = if turn.is_some() { Priority::Normal } else { Priority::Urgent };
        let turn = turn.or_else(|| Some(self.worker.pool.turns.force(self.lane.index)));
        Ok((Grant { turn, lease: Some(lease), state, since: Instant::now() }, priority))
    }

    /// Waits for `news`; but a job that has a place is deferred when it is crowded out, or at `give_up_at`.
    async fn in_line<T>(
        &self,
        place: &mut Option<Place<'_>>,
        give_up_at: Option<Instant>,
        news: impl Future<Output = T>,
    ) -> Result<T, Fate> {
        let Some(waiting) = place else { return Ok(news.await) };
        let tired = async {
            match give_up_at {
                Some(time) => sleep_until(time).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            news = news => return Ok(news),
            () = waiting.crowded_out() => {}
            () = tired => {}
        }
        Err(Fate::Deferred(
            place.take().map(|place| place.defer(self.message.trail.deferrals)).unwrap_or_default(),
        ))
    }
}
