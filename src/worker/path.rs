//! A job's path: receive, decode, wait for keys, take a slot, run, commit, settle.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::{Instrument, error_span, warn};

use super::decode::{self, Decoded, check_body};
use super::guard::Suspicion;
use super::intake::Held;
use super::settle::Settler;
use super::{Lane, Worker};
use crate::broker::{Delivery, MAX_HEADERS};
use crate::config::{Config, JobConfig, Locking, RetryConfig};
use crate::job::{Death, Fields, Message, Reason, digest};
use crate::store::{Claim, Outputs, job_label, record_name};
use crate::telemetry::{Outcome, Span};

/// A quorum queue drops a message after 20 deliveries by default; a copy starts the count afresh.
const WORN_AFTER: u32 = 10;
/// After this many conflicts an optimistic job takes a lease, so that it is sure to finish.
const MAX_CONFLICTS: u32 = 3;
/// How long the result of an awaited job is kept, if its config remembers nothing.
const AWAITED_REMEMBER: Duration = Duration::from_secs(3600);

/// What is to become of a delivery.
pub(super) enum Fate {
    Done(Outputs),
    Duplicate(Outputs),
    Cancelled,
    /// An attempt is spent: the job is retried, or dead if that was its last.
    Failed {
        death: Death,
        after: Option<Duration>,
    },
    /// An attempt is spent, and no other could do better.
    Rejected(Death),
    /// It goes to the dead letters without running.
    Dead(Death),
    /// It goes on waiting as a copy, in a delay queue or at the back of its own.
    Deferred(Duration),
    /// It goes back to the broker as it is.
    Requeued,
}

impl Fate {
    pub fn failed(error: impl ToString, after: Option<Duration>) -> Self {
        Self::Failed { death: Death::new(Reason::Exhausted, error), after }
    }
}

/// Why a run counts for nothing, and the job goes round again with no attempt spent.
pub(super) enum Rerun {
    LeaseLost,
    Conflict,
    HandlerUnavailable,
}

/// A decoded delivery.
pub(super) struct Job<'a> {
    pub worker: &'a Worker,
    pub held: &'a Held,
    pub config: &'a Config,
    pub settings: &'a JobConfig,
    pub lane: &'a Lane,
    pub span: &'a Span,
    pub message: Arc<Message>,
    pub id: Arc<str>,
    pub claim: Claim,
    /// The names that it is recorded under once done, and for how long.
    pub records: Vec<String>,
    pub remember: Duration,
    pub received: Instant,
    pub suspicion: Option<Suspicion>,
}

pub(super) fn is_worn(delivery: &Delivery) -> bool {
    delivery.earlier_deliveries() >= WORN_AFTER
}

/// Takes one delivery from the broker to its settlement.
pub(super) async fn follow(held: Held, delivery: Delivery) {
    let (worker, queue) = (&*held.intake.worker, held.intake.queue.as_str());
    let config = worker.config();
    let (lane, decoded) = identify(worker, &config, queue, &delivery);
    let name = lane.map(|lane| &*lane.name);
    let outcomes = lane.map_or(&worker.metrics.unrouted, |lane| &lane.metrics.outcomes);
    let Some(mut delivery) = worker.roster.offer(name.unwrap_or_default(), delivery) else {
        return outcomes.count(Outcome::Duplicate);
    };

    let message = delivery.message().clone();
    let id = decoded.as_ref().map(|decoded| decoded.id.clone()).ok();
    let span = worker.tracer.process(queue, &message, delivery.tag());
    span.set("leasehold.job", name.unwrap_or_default());
    let shown_id = id.as_deref().or(message.properties.message_id.as_deref());
    let logs = error_span!(
        "job",
        job = name.unwrap_or_default(),
        id = shown_id,
        trace_id = span.trace_id()
    );

    let outcome = async {
        let settings = name.map(|name| &config.jobs[name]);
        let mut attempts = message.trail.attempts;
        let fate = match (lane.zip(settings), decoded) {
            (Some((lane, settings)), Ok(decoded)) => {
                let mut job =
                    Job::new(&held, &config, settings, lane, &span, &mut delivery, decoded);
                let fate = job.pursue(&mut delivery).await;
                attempts = job.attempts_spent();
                fate
            }
            (_, Err(fate)) => fate,
            (None, Ok(_)) => Fate::Requeued,
        };
        let retry = settings.map_or_else(RetryConfig::default, |settings| settings.retry);
        let has_own_id = settings.is_some_and(|settings| settings.id.is_some());
        Settler {
            worker,
            config: &config,
            queue,
            name,
            id: id.as_deref(),
            has_own_id,
            attempts,
            retry,
            span: &span,
        }
        .settle(delivery, fate)
        .await
    }
    .instrument(logs)
    .await;
    outcomes.count(outcome);
    span.finish(outcome);
}

/// The job that takes a delivery, if any; and what it is, or else its fate.
fn identify<'a>(
    worker: &'a Worker,
    config: &Config,
    queue: &str,
    delivery: &Delivery,
) -> (Option<&'a Lane>, Result<Decoded, Fate>) {
    let message = delivery.message();
    let unread = Message::default();
    // A body past its bound is not parsed, not even to route it.
    let fits = check_body(message, &config.bounds);
    let fields = Fields::new(if fits.is_ok() { message } else { &unread });
    let name = decode::route(config, queue, message, &fields);
    let lane = name.as_ref().ok().map(|name| &worker.lanes[*name]);

    let decoded = match (fits, name) {
        (Err(death), _) => Err(Fate::Dead(death)),
        _ if delivery.header_bytes() > MAX_HEADERS => {
            let error = format!(
                "the headers have {} bytes, and the most is {MAX_HEADERS}",
                delivery.header_bytes()
            );
            Err(Fate::Dead(Death::new(Reason::TooLarge, error)))
        }
        (_, Ok(name)) => decode::decode(config, name, message, &fields).map_err(Fate::Dead),
        // A newer replica may know it.
        (_, Err(why)) => {
            Err(Fate::Failed { death: Death::new(Reason::Unrouted, why), after: None })
        }
    };
    (lane, decoded)
}

impl<'a> Job<'a> {
    fn new(
        held: &'a Held,
        config: &'a Config,
        settings: &'a JobConfig,
        lane: &'a Lane,
        span: &'a Span,
        delivery: &mut Delivery,
        Decoded { id, anonymous, keys, limit }: Decoded,
    ) -> Self {
        let (worker, message) = (&*held.intake.worker, delivery.message().clone());
        if anonymous {
            delivery.give_id(id.clone());
            lane.count_anonymous();
        }
        let name_with = |body| record_name(&settings.queue, &lane.name, &id, body);
        let remembered = !settings.remember().is_zero() && !anonymous;
        let awaited = message.trail.awaited && worker.store.is_some();
        // By default the body is part of what makes a duplicate; a result is found by id alone.
        let mut records = Vec::new();
        records
            .extend((remembered && settings.id.is_none()).then(|| name_with(Some(&message.body))));
        records.extend((remembered || awaited).then(|| name_with(None)));
        let claim = Claim {
            label: job_label(&lane.name, &id),
            lease: settings.lease(),
            keys,
            // One that was deferred may have fallen back to a lease already, and must not start over.
            optimistic: settings.locking == Locking::Optimistic && message.trail.deferrals == 0,
            with_state: true,
            limit,
            record: records.first().filter(|_| remembered).cloned(),
        };
        let remember = if remembered { settings.remember() } else { AWAITED_REMEMBER };
        Self {
            worker,
            held,
            config,
            settings,
            lane,
            span,
            message,
            id,
            claim,
            records,
            remember,
            received: Instant::now(),
            suspicion: None,
        }
    }

    /// Waits, runs and commits, as often as it takes to learn the job's fate.
    async fn pursue(&mut self, delivery: &mut Delivery) -> Fate {
        if is_worn(delivery) {
            return Fate::Deferred(Duration::ZERO);
        }
        if delivery.is_redelivered()
            && let Err(fate) = Box::pin(self.consult_guard()).await
        {
            return fate;
        }
        let mut conflicts = 0;
        loop {
            let (slot, mut grant) = match self.wait().await {
                Ok(ready) => ready,
                Err(fate) => return fate,
            };
            let on_duty = self.worker.roster.enlist(self, delivery);
            let ending = self.run(slot, &mut grant).await;
            let concluded = self.conclude(ending, grant).await;
            on_duty.discharge(delivery);

            match concluded {
                Ok(fate) => return fate,
                Err(Rerun::HandlerUnavailable) => {}
                Err(Rerun::LeaseLost) => {
                    warn!("the lease was lost; nothing was committed, and the job will run again");
                    self.lane.metrics.leases_lost.inc();
                }
                Err(Rerun::Conflict) => {
                    self.lane.metrics.conflicts.inc();
                    conflicts += 1;
                    self.claim.optimistic = conflicts < MAX_CONFLICTS;
                }
            }
        }
    }

    /// Only a redelivered message can have been running in a crash.
    async fn consult_guard(&mut self) -> Result<(), Fate> {
        let (message, queue) = (&self.message, self.settings.queue.as_bytes());
        let id = message.properties.message_id.as_deref().unwrap_or_default();
        let fingerprint = digest(&[queue, self.lane.name.as_bytes(), id.as_bytes(), &message.body]);
        let attempts_left = self.settings.retry.attempts.saturating_sub(message.trail.attempts);
        let assessing = self.worker.guard.assess(fingerprint, attempts_left);
        let suspicion =
            self.held.recalled.run_until_cancelled(assessing).await.ok_or(Fate::Requeued)?;
        let verdict = suspicion.verdict();
        self.suspicion = Some(suspicion);
        verdict.map_err(Fate::Dead)
    }

    pub fn attempts_spent(&self) -> u32 {
        self.message.trail.attempts + self.suspicion.as_ref().map_or(0, Suspicion::crashes_caused)
    }

    pub fn needs_store(&self) -> bool {
        !self.claim.keys.is_empty() || self.claim.limit.is_some() || !self.records.is_empty()
    }

    /// Resolves if the operator cancels this job.
    pub async fn cancelled(&self) {
        let mut orders = self.worker.orders.subscribe();
        let _ = orders
            .wait_for(|orders| {
                orders.as_ref().is_some_and(|orders| orders.cancelled.contains(&self.claim.label))
            })
            .await;
    }
}

impl Lane {
    fn count_anonymous(&self) {
        self.metrics.without_id.inc();
        self.warned_of_no_id.call_once(|| {
            warn!("a message has no id, so a redelivery would run it again; set this job's `id` to a key in its payload");
        });
    }
}
