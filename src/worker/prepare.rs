//! From a delivery to a job that can be admitted: its type, its claim on the lock table, and what
//! the crash-loop guard knows of it.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::value::RawValue;
use tokio::time::sleep;
use tracing::{error_span, warn};

use super::debounce;
use super::fate::Fate;
use super::guard::{Suspicion, Verdict};
use super::job_log::JobLog;
use super::link::Link;
use super::receipts::{self, copy_record, has_receipts, match_rules};
use super::shared::Shared;
use crate::admission::{Mode, Needs};
use crate::broker::Delivery;
use crate::config::{CommitMode, Config, JobConfig, Locking};
use crate::decode::{self, Decoded, Timing};
use crate::job::{Death, Identity, Message, Origin, Reason, digest, name_messages};
use crate::store::{
    Claim, CopyRecord, Debounced, Match, MatchRules, Outputs, Position, Receipt, Records,
    job_label, record_name, record_name_with_result,
};
use crate::telemetry::Span;

/// How long the result of an awaited job is kept, if its config remembers nothing.
const AWAITED_REMEMBER: Duration = Duration::from_secs(3600);
/// A crash can have the job of a fan-in or a schedule published twice. A record that lasts this long
/// keeps it from running twice, whatever its config says.
const THEN_REMEMBER: Duration = Duration::from_secs(3600);
const SCHEDULED_REMEMBER: Duration = Duration::from_secs(24 * 3600);
/// How long a suspect waits to learn whether another replica's run of it has crashed too.
const VERDICT_WAIT: Duration = Duration::from_millis(500);
/// How long a redelivery that cannot be matched yet holds up the deliveries behind it. A replica that
/// has died counts as dead within this time.
const MATCH_WAIT: Duration = Duration::from_secs(3);

/// A delivery, with all that settling it takes.
pub(super) struct Received {
    pub delivery: Delivery,
    /// The config at the time of its arrival.
    pub config: Arc<Config>,
    pub queue: usize,
    /// Its type and id, where they are known.
    pub job_type: Option<usize>,
    pub id: Option<Arc<str>>,
    /// Its idempotency key under each of the claim's former records.
    pub former_keys: Vec<String>,
    /// Attempts spent before this delivery's run.
    pub attempts: u32,
    pub timing: Timing,
    /// Set once it is known to be a job that can run.
    pub claim: Option<Arc<Claim>>,
    /// Set if its job has receipts, with how a redelivery of it is matched.
    pub receipt: Option<(Receipt, MatchRules)>,
    /// Redis's replicas must have all writes up to this position before it is settled.
    pub position: Option<Position>,
    /// Its commit in Redis has freed its place in an ordered queue.
    pub has_freed_place: bool,
    /// Set with the claim, for a job that has a `debounce`.
    pub debounced: Option<Arc<Debounced>>,
    pub span: Span,
    /// With `log.jobs`.
    pub log: Option<Box<JobLog>>,
}

/// A delivery that is to run.
pub(super) struct Runnable {
    pub job_type: usize,
    pub id: Arc<str>,
    pub claim: Arc<Claim>,
    pub suspicion: Option<Arc<Suspicion>>,
    /// It has a `debounce` or is a `then` job, and Redis has not been asked about that yet.
    pub needs_look_up: bool,
    pub children: Option<Arc<RawValue>>,
}

/// A delivery, and the job that it is or else its fate.
pub(super) type Prepared = (Received, Result<Runnable, Fate>);

/// A message's type, and its id and keys.
type Identified = (Option<usize>, Result<Decoded, Death>);

pub(super) fn is_worn(delivery: &Delivery) -> bool {
    delivery.is_near_delivery_limit()
}

/// Whether a delivery needs `prepare_slowly`. Only a redelivered one can have been running in a crash.
pub(super) fn is_slow(delivery: &Delivery) -> bool {
    delivery.is_redelivered() || decode::is_slow(delivery.message())
}

pub(super) fn prepare(shared: &Shared, queue: usize, delivery: Delivery) -> Prepared {
    let config = shared.config();
    let identified = identify(shared, &config, queue, delivery.message(), delivery.header_bytes());
    assemble(shared, config, queue, delivery, identified)
}

/// Notes a delivery that is handed back unprepared. Its redelivery could otherwise be taken for an
/// equal message that an earlier crash has left a receipt of.
pub(super) fn note_hand_back(shared: &Shared, queue: usize, delivery: &Delivery) {
    let Some(store) = shared.store.as_ref().filter(|_| !is_slow(delivery)) else { return };
    let (config, name) = (shared.config(), &shared.queues[queue]);
    if let (Some(job), Ok(decoded)) =
        decode::identify(&config, name, delivery.message(), delivery.header_bytes())
        && has_receipts(&config.jobs[job], !decoded.anonymous)
    {
        drop(receipts::open(store, name, delivery));
    }
}

/// As `prepare`; but it decodes a large body on another thread, and consults the guard.
pub(super) async fn prepare_slowly(
    shared: Arc<Shared>,
    queue: usize,
    delivery: Delivery,
) -> Prepared {
    let prepared = if decode::is_slow(delivery.message()) {
        let (config, message, header_bytes) =
            (shared.config(), delivery.message().clone(), delivery.header_bytes());
        let identifying = tokio::task::spawn_blocking({
            let (shared, config) = (shared.clone(), config.clone());
            move || identify(&shared, &config, queue, &message, header_bytes)
        });
        let failed = |cause| (None, Err(Death::new(Reason::Template, cause)));
        assemble(&shared, config, queue, delivery, identifying.await.unwrap_or_else(failed))
    } else {
        prepare(&shared, queue, delivery)
    };
    // Order is kept through an outage of Redis, unless jobs that can run without it would wait too.
    let config = shared.config();
    let all_need_redis = config.jobs_of(&shared.queues[queue]).all(|(_, job)| job.needs_redis());
    let keeps_its_turn =
        |waited, is_answering: bool| waited < MATCH_WAIT || !is_answering && all_need_redis;
    match match_redelivery(&shared, prepared, keeps_its_turn).await {
        (received, Ok(job)) if received.delivery.is_redelivered() => {
            consult_guard(&shared, received, job).await
        }
        other => other,
    }
}

/// Goes on matching a job that `is_unmatched`, for as long as it takes.
pub(super) async fn await_match(shared: &Shared, received: Received, job: Runnable) -> Prepared {
    match match_redelivery(shared, (received, Ok(job)), |_, _| true).await {
        (received, Ok(_)) if received.is_unmatched() => (received, Err(Fate::Requeued)),
        matched => matched,
    }
}

async fn match_redelivery(
    shared: &Shared,
    (mut received, job): Prepared,
    is_worth_waiting: impl Fn(Duration, bool) -> bool,
) -> Prepared {
    let is_unmatched = received.is_unmatched();
    let Some((receipt, rules)) = received.receipt.as_mut().filter(|_| is_unmatched) else {
        return (received, job);
    };
    let matching = (&mut *receipt, &mut received.delivery);
    let job = match receipts::match_redelivery(shared, matching, *rules, is_worth_waiting).await {
        Match::Undecided => job,
        Match::MaybeDone(outputs) => Err(Fate::MaybeDone(outputs)),
        Match::Found => job.map(|mut job| {
            Arc::make_mut(&mut job.claim).receipt = Some(receipt.name().clone());
            received.claim = Some(job.claim.clone());
            job
        }),
    };
    (received, job)
}

/// Asks the guard again, for a job that `awaits_verdict`.
pub(super) async fn await_verdict(shared: &Shared, received: Received, job: Runnable) -> Prepared {
    match shared.draining.run_until_cancelled(sleep(VERDICT_WAIT)).await {
        Some(()) => consult_guard(shared, received, job).await,
        None => (received, Err(Fate::Requeued)),
    }
}

async fn consult_guard(shared: &Shared, mut received: Received, job: Runnable) -> Prepared {
    let (message, name) = (received.delivery.message(), &*shared.types[job.job_type].name);
    let id = message.properties.message_id.as_deref().unwrap_or_default();
    let queue = &shared.queues[received.queue];
    let fingerprint = digest(&[queue.as_bytes(), name.as_bytes(), id.as_bytes(), &message.body]);
    let attempts_left =
        received.config.jobs[name].retry.attempts.saturating_sub(message.trail.attempts);
    let suspicion = shared.guard.assess(fingerprint, attempts_left).await;
    received.attempts = message.trail.attempts + suspicion.crashes_caused();
    let job = match suspicion.verdict() {
        Verdict::Convicted(death) => Err(Fate::Dead(death)),
        _ => Ok(Runnable { suspicion: Some(suspicion.into()), ..job }),
    };
    (received, job)
}

fn identify(
    shared: &Shared,
    config: &Config,
    queue: usize,
    message: &Message,
    header_bytes: usize,
) -> Identified {
    let (name, decoded) = decode::identify(config, &shared.queues[queue], message, header_bytes);
    (name.and_then(|name| shared.type_named(name)), decoded)
}

fn assemble(
    shared: &Shared,
    config: Arc<Config>,
    queue: usize,
    delivery: Delivery,
    (job_type, decoded): Identified,
) -> Prepared {
    let message = delivery.message().clone();
    let span = shared.tracer.process(&shared.queues[queue], &message, delivery.tag());
    let id =
        decoded.as_ref().map_or_else(|death| death.id.clone(), |decoded| Some(decoded.id.clone()));
    let attempts = message.trail.attempts;
    let timing = decoded.as_ref().map(|decoded| decoded.timing).unwrap_or_default();
    let mut received = Received {
        delivery,
        config,
        queue,
        job_type,
        id,
        former_keys: Vec::new(),
        attempts,
        timing,
        claim: None,
        receipt: None,
        position: None,
        has_freed_place: false,
        debounced: None,
        span,
        log: None,
    };
    if received.config.log.jobs {
        let log = JobLog::new(received.name(shared), received.id.clone(), &message);
        received.log.insert(log).keys =
            decoded.as_ref().map(|it| it.keys.clone()).unwrap_or_default();
    }
    received.span.set("leasehold.job", received.name(shared).unwrap_or_default());
    if let (Some(name), Ok(decoded)) = (received.name(shared), &decoded) {
        let (settings, delivery) = (&received.config.jobs[name], &received.delivery);
        let store = shared.store.as_ref().filter(|_| has_receipts(settings, !decoded.anonymous));
        received.receipt = store.map(|store| {
            let receipt = receipts::open(store, &settings.queue, delivery);
            (receipt, match_rules(settings, delivery, !decoded.anonymous))
        });
    }
    if let Some(fate) = fate_of_message(&received.delivery) {
        return (received, Err(fate));
    }
    let (job_type, mut decoded) = match (job_type, decoded) {
        (Some(job_type), Ok(decoded)) => (job_type, decoded),
        (_, decoded) => {
            return (received, Err(decoded.map_or_else(Fate::undecoded, |_| Fate::Requeued)));
        }
    };

    let (id, shared_type) = (decoded.id.clone(), &shared.types[job_type]);
    if decoded.anonymous {
        received.delivery.give_id(id.clone());
        shared_type.metrics.without_id.inc();
        shared_type.warned_of_no_id.call_once(|| {
            let _logs = received.log_span(shared).entered();
            warn!("a message has no id, so it would run twice if its producer sent it twice; set this job's `id` to a key in its payload");
        });
    }
    if received.receipt.is_some() && received.delivery.lineage().is_maybe_done {
        return (received, Err(Fate::MaybeDone(Outputs::default())));
    }
    if let Some(wait) = timing.wait(SystemTime::now()) {
        return (received, Err(Fate::NotDue(wait)));
    }
    // One that its debounce has yet to count is about to be copied anyway, and must not pass for new.
    let debounce_key = decoded.debounce.take();
    if is_worn(&received.delivery) && (debounce_key.is_none() || message.trail.debounced.is_some())
    {
        return (
            received,
            Err(Fate::Deferred {
                delay: Duration::ZERO,
                waiting_since: message.trail.waiting_since,
            }),
        );
    }
    received.former_keys = decoded.former.iter().map(|it| it.idempotency_key.clone()).collect();
    let settings = &received.config.jobs[&*shared_type.name];
    let has_redis = shared.store.is_some();
    received.debounced = debounce_key
        .map(|key| debounce::identify([&settings.queue, &shared_type.name, &id], &key, &message));
    let mut claim = claim(&shared_type.name, settings, &message, decoded, has_redis);
    if let Some((receipt, _)) = &received.receipt {
        claim.receipt = Some(receipt.name().clone());
        let of_copy = || copy_record(settings, &id, &received.delivery);
        claim.records.of_copy = claim.records.of_copy.or_else(of_copy);
    }
    claim.debounce_key = received.debounced.as_ref().map(|job| job.key.clone());
    let claim = Arc::new(claim);
    received.claim = Some(claim.clone());
    let needs_look_up = received.debounced.is_some()
        || matches!(message.trail.origin.as_deref(), Some(Origin::Then { .. }));
    let job = Runnable { job_type, id, claim, suspicion: None, needs_look_up, children: None };
    (received, Ok(job))
}

/// What becomes of a message that must not run now, whatever job it is.
fn fate_of_message(delivery: &Delivery) -> Option<Fate> {
    if let Some(parts) = delivery.unreadable_parts() {
        let error = format!("these are not UTF-8, or nest too deeply: {parts}");
        return Some(Fate::Dead(Death::new(Reason::Unreadable, error)));
    }
    delivery.early_by().map(Fate::Early)
}

fn claim(
    name: &str,
    settings: &JobConfig,
    message: &Message,
    decoded: Decoded,
    has_redis: bool,
) -> Claim {
    let origin = message.trail.origin.as_deref().filter(|_| has_redis);
    let is_scheduled = origin == Some(&Origin::Schedule);
    let remember =
        settings.remember().max(if is_scheduled { SCHEDULED_REMEMBER } else { Duration::ZERO });
    let of_copy = match origin {
        Some(Origin::Then { fan_in }) => {
            Some(CopyRecord { name: digest(&[fan_in.as_bytes()]), life: THEN_REMEMBER, since: 0 })
        }
        _ => None,
    };
    let keeps_result = message.trail.awaited && has_redis || of_copy.is_some();
    let Decoded { id, anonymous, keys, limit, former, .. } = decoded;
    let remembered = !remember.is_zero() && !anonymous;
    let mut names = Vec::new();
    if remembered && settings.id.is_none() {
        names.push(record_name_with_result(&settings.queue, name, &id, &message.body));
    } else if remembered || keeps_result {
        names.push(record_name(&settings.queue, name, &id, None));
    }
    // These are written too, for the replicas that still have the earlier config.
    let former = former.into_iter().filter(|_| remembered);
    let (written, former): (Vec<_>, _) = former.map(|it| (it.record, it.sought_record)).unzip();
    names.extend(written);
    let remember = if remembered { remember } else { AWAITED_REMEMBER };
    Claim {
        label: job_label(name, &id),
        lease: settings.lease(),
        keys,
        // One that was deferred may have fallen back to a lease already, and must not start over.
        optimistic: settings.locking == Locking::Optimistic && message.trail.deferrals == 0,
        with_state: true,
        ignores_loss: settings.database.is_some(),
        receipt: None,
        place: message.trail.place.map(|place| (settings.queue.clone(), place)),
        limit,
        debounce_key: None,
        records: Records { names, remember, find_duplicates: remembered, former, of_copy },
    }
}

impl Received {
    pub fn name<'a>(&self, shared: &'a Shared) -> Option<&'a str> {
        self.job_type.map(|index| &*shared.types[index].name)
    }

    pub fn database<'a>(&self, shared: &'a Shared) -> Option<&'a Link> {
        shared.types[self.job_type?].database.as_deref()
    }

    /// Whether it is a redelivery whose earlier delivery Redis has yet to find.
    pub fn is_unmatched(&self) -> bool {
        self.receipt.is_some() && self.delivery.lineage().is_unmatched
    }

    /// Whether an earlier delivery or run of this very message may have committed, and then failed to
    /// send its outputs.
    pub fn may_have_run_before(&self) -> bool {
        self.delivery.lineage().was_redelivered || self.delivery.lineage().is_replayed
    }

    pub fn is_to_be_answered(&self, shared: &Shared) -> bool {
        let message = self.delivery.message();
        message.properties.reply_to.is_some()
            && (message.trail.awaited || self.config.queues[&shared.queues[self.queue]].answer)
    }

    /// Gives each follow-up and each published message the id that it had when the job was first done.
    pub fn name_follow_ups(&self, shared: &Shared, outputs: &mut Outputs) {
        let (Some(job), Some(id)) = (self.name(shared), &self.id) else { return };
        if let Some((receipt, _)) = self.receipt.as_ref().filter(|_| outputs.has_messages()) {
            outputs.lineage.get_or_insert_with(|| receipt.name().lineage().to_owned());
        }
        let published = outputs.publish.iter().map(|message| &message.id);
        let jobs = outputs.enqueue.iter().map(|next| &next.id);
        if jobs.chain(published).all(Option::is_some) && outputs.then.is_none() {
            return;
        }
        let former = outputs.former.and_then(|index| self.former_keys.get(index).cloned());
        let parent = former.unwrap_or_else(|| {
            let settings = &self.config.jobs[job];
            let body = settings.id.is_none().then_some(self.delivery.message().body.as_slice());
            Identity { queue: &settings.queue, job, id, body }.idempotency_key()
        });
        name_messages(&parent, &mut outputs.enqueue, &mut outputs.publish);
        if let Some(then) = &mut outputs.then {
            // A database gives its `then` a new name each time that it is read.
            if let Some(lineage) =
                outputs.lineage.as_ref().filter(|_| self.database(shared).is_some())
            {
                then.name = digest(&[lineage.as_bytes()]);
            }
            // A parent that runs twice has two fan-ins, and each has a `then` job of its own.
            let fan_in = digest(&[then.name.as_bytes()]);
            then.job.id.get_or_insert_with(|| format!("{parent}-then-{}", &fan_in[..8]));
        }
    }

    /// The span that names the job in log lines.
    pub fn log_span(&self, shared: &Shared) -> tracing::Span {
        let id = self.id.as_deref().or(self.delivery.message().properties.message_id.as_deref());
        error_span!(
            "job",
            job = self.name(shared).unwrap_or_default(),
            id,
            trace_id = self.span.trace_id()
        )
    }
}

impl Runnable {
    pub fn awaits_verdict(&self) -> bool {
        self.suspicion
            .as_ref()
            .is_some_and(|suspicion| matches!(suspicion.verdict(), Verdict::Undecided))
    }

    pub fn needs(&self, settings: &JobConfig, config: &Config, message: &Message) -> Needs {
        let claim = &self.claim;
        let exclusive = claim.write_locks().map(|lock| (lock, Mode::Exclusive));
        let shared = claim.read_locks().chain(claim.limit_lock()).map(|lock| (lock, Mode::Shared));
        let alone = self.suspicion.as_ref().is_some_and(|suspicion| suspicion.must_run_alone());
        let ack_timeout = *config.amqp.ack_timeout;
        Needs {
            job_type: self.job_type,
            locks: exclusive.chain(shared).collect(),
            asks_redis: claim.needs_redis(),
            grouped: settings.commit == CommitMode::Grouped && !alone,
            batch: settings.batch.map_or(0, |batch| if alone { 1 } else { batch.size }),
            has_limit: claim.limit.is_some(),
            alone,
            waiting_since: message
                .trail
                .waiting_since
                .and_then(|since| since.duration_since(UNIX_EPOCH).ok()),
            max_wait: settings.max_wait(),
            // It can still run to its timeout within the broker's.
            max_hold: (ack_timeout.saturating_sub(*settings.timeout) / 2).max(ack_timeout / 10),
        }
    }
}
