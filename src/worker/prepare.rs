//! From a delivery to a job that can be admitted, or else to its fate.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tracing::warn;

use super::claim::claim;
use super::debounce;
use super::decoding::{Identified, decode_guarded, decode_now};
use super::fate::Fate;
use super::job_log::JobLog;
use super::receipts::{self, copy_record, has_receipts};
use super::received::{Prepared, Received, Runnable};
use super::redelivery::{consult_guard, match_redelivery};
use super::shared::Shared;
use crate::broker::Delivery;
use crate::config::Config;
use crate::decode::{self, Timing};
use crate::job::{DeathCause, DeathReason, Origin};
use crate::store::Outputs;

/// How long a redelivery that cannot be matched yet holds up the deliveries behind it. A replica that
/// has died counts as dead within this time.
const MATCH_WAIT: Duration = Duration::from_secs(3);

/// Whether a delivery needs `prepare_slowly`. Only a redelivered one can have been running in a crash.
pub(super) fn is_slow(delivery: &Delivery) -> bool {
    delivery.is_redelivered() || decode::is_slow(delivery.message())
}

pub(super) fn prepare(shared: &Shared, queue: usize, delivery: Delivery) -> Prepared {
    let identified = decode_now(shared, queue, &delivery);
    assemble(shared, queue, delivery, identified)
}

/// For a delivery that is replaced with a copy, with its body unread.
pub(super) fn prepare_to_copy(shared: &Shared, queue: usize, delivery: Delivery) -> Prepared {
    let config = shared.config();
    let name = decode::route_without_body(&config, &shared.queues[queue], delivery.message());
    let job_type = name.and_then(|name| shared.type_named(name));
    let mut received = receive(shared, config.clone(), queue, delivery, job_type, None);
    received.receipt = receipts::open_unread(shared, &received);
    let fate = fate_of_message(&received.delivery).unwrap_or_else(|| to_the_back(&received));
    (received, Err(fate))
}

fn to_the_back(received: &Received) -> Fate {
    let waiting_since = received.delivery.message().own_headers.waiting_since;
    Fate::Deferred { delay: Duration::ZERO, waiting_since }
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
        drop(receipts::open(store, &config.jobs[job], delivery, !decoded.anonymous));
    }
}

/// As `prepare`; but it decodes a large body on another thread, and consults the guard.
pub(super) async fn prepare_slowly(
    shared: Arc<Shared>,
    queue: usize,
    mut delivery: Delivery,
) -> Prepared {
    let identified = decode_guarded(&shared, queue, &mut delivery).await;
    prepare_identified(shared, queue, delivery, identified).await
}

/// The rest of `prepare_slowly`, for a delivery that has been decoded.
pub(super) async fn prepare_identified(
    shared: Arc<Shared>,
    queue: usize,
    delivery: Delivery,
    identified: Identified,
) -> Prepared {
    let prepared = assemble(&shared, queue, delivery, identified);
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

fn receive(
    shared: &Shared,
    config: Arc<Config>,
    queue: usize,
    delivery: Delivery,
    job_type: Option<usize>,
    id: Option<Arc<str>>,
) -> Received {
    let message = delivery.message().clone();
    let mut received = Received {
        span: shared.tracer.process(&shared.queues[queue], &message, delivery.tag()),
        delivery,
        config,
        queue,
        job_type,
        id,
        former_keys: Vec::new(),
        attempts: message.own_headers.attempts,
        timing: Timing::default(),
        claim: None,
        receipt: None,
        position: None,
        has_freed_place: false,
        debounced: None,
        log: None,
    };
    if received.config.log.jobs {
        received.log = Some(JobLog::new(received.name(shared), received.id.clone(), &message));
    }
    received.span.set("leasehold.job", received.name(shared).unwrap_or_default());
    received
}

fn assemble(
    shared: &Shared,
    queue: usize,
    delivery: Delivery,
    Identified { config, job_type, decoded }: Identified,
) -> Prepared {
    let message = delivery.message().clone();
    let id =
        decoded.as_ref().map_or_else(|death| death.id.clone(), |decoded| Some(decoded.id.clone()));
    let mut received = receive(shared, config, queue, delivery, job_type, id);
    match (received.name(shared), &decoded) {
        (Some(name), Ok(decoded)) => {
            let (settings, delivery) = (&received.config.jobs[name], &received.delivery);
            let store =
                shared.store.as_ref().filter(|_| has_receipts(settings, !decoded.anonymous));
            received.receipt =
                store.map(|store| receipts::open(store, settings, delivery, !decoded.anonymous));
            received.timing = decoded.timing;
            received.log.iter_mut().for_each(|log| log.keys = decoded.keys.clone());
        }
        // A replica with more memory may have run it, and a replay must not apply it again.
        (_, Err(death)) if death.reason == DeathReason::Crashed => {
            received.receipt = receipts::open_unread(shared, &received)
        }
        _ => {}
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
    if let Some(wait) = received.timing.wait(SystemTime::now()) {
        return (received, Err(Fate::NotDue(wait)));
    }
    // One that its debounce has yet to count is about to be copied anyway, and must not pass for new.
    let debounce_key = decoded.debounce.take();
    let is_uncounted = debounce_key.is_some() && message.own_headers.debounced.is_none();
    if received.delivery.must_be_copied() && !is_uncounted {
        let fate = to_the_back(&received);
        return (received, Err(fate));
    }
    received.former_keys = decoded.former.iter().map(|it| it.idempotency_key.clone()).collect();
    let settings = &received.config.jobs[&*shared_type.name];
    let has_redis = shared.store.is_some();
    received.debounced = debounce_key
        .map(|key| debounce::identify([&settings.queue, &shared_type.name, &id], &key, &message));
    let mut claim = claim(&shared_type.name, settings, &message, decoded, has_redis);
    if let Some((receipt, store)) = received.receipt.as_ref().zip(shared.store.as_ref()) {
        claim.receipt = Some(receipt.name().clone());
        let of_copy = || copy_record(store, settings, &id, &received.delivery);
        claim.records.of_copy = claim.records.of_copy.or_else(of_copy);
    }
    claim.debounce_key = received.debounced.as_ref().map(|job| job.key.clone());
    let claim = Arc::new(claim);
    received.claim = Some(claim.clone());
    let needs_look_up = received.debounced.is_some()
        || matches!(message.own_headers.origin.as_deref(), Some(Origin::Then { .. }));
    let job = Runnable { job_type, id, claim, suspicion: None, needs_look_up, children: None };
    (received, Ok(job))
}

/// What becomes of a message that must not run now, whatever job it is.
fn fate_of_message(delivery: &Delivery) -> Option<Fate> {
    if let Some(parts) = delivery.unreadable_parts() {
        let error = format!("these are not UTF-8, or nest too deeply: {parts}");
        return Some(Fate::Dead(DeathCause::new(DeathReason::Unreadable, error)));
    }
    delivery.early_by().map(Fate::Early)
}
