//! A debounced job's path, on which the last job of a key runs last.
//!
//! 1. Only a queue's sole consumer sees its order, so the queue has a sequencer. That has Redis give
//!    each job a number, and puts a copy with the number into a delay queue.
//! 2. When the copy reaches a replica, it ends unless it was the last job of its burst.
//! 3. It locks its debounce key, and runs unless a job with a higher number has started meanwhile.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use super::fate::Fate;
use super::prepare::prepare_slowly;
use super::reach::{reach, reach_for_jobs};
use super::received::{Received, Runnable};
use super::settle::settle;
use super::shared::Shared;
use crate::broker::Delivery;
use crate::job::{Message, OLDEST_DEBOUNCED, digest};
use crate::store::{Arrival, DebouncedJob, LockRequest, Outputs, Store, StoreError};

/// Redis gives numbers from its clock in microseconds, so it has given none that is lower than this.
const LOWEST_COUNTED: u64 = 1 << 47;
/// The number of the jobs whose order is unknown, as `debounce.lua` explains.
const UNORDERED: u64 = LOWEST_COUNTED - 1;
/// The pause before Redis is asked again for a start.
const PAUSE: Duration = Duration::from_millis(100);

/// What Redis is told of a job with the debounce key `key`. `names` are its queue, its name and its id.
pub(super) fn identify(names: [&str; 3], key: &str, message: &Message) -> Arc<DebouncedJob> {
    let [queue, job, id] = names.map(str::as_bytes);
    let number = message.own_headers.debounced;
    Arc::new(DebouncedJob {
        key: digest(&[queue, job, key.as_bytes()]),
        number,
        format_1_name: number
            .filter(|&number| number < LOWEST_COUNTED)
            .map(|_| digest(&[queue, job, id, &message.body])),
        is_overtaken: false.into(),
    })
}

/// How far a message has come in the sequencer. Each token is cancelled once its step is over.
#[derive(Clone, Default)]
struct Progress {
    counted: CancellationToken,
    settled: CancellationToken,
}

/// Counts the debounced jobs of one sequencer's term.
///
/// The messages of a key are counted in their order, and acked in it. So those that a crash leaves
/// unacked are the latest, and the next sequencer can count them again without changing the order.
pub(super) struct DebounceCounter {
    term: u64,
    is_first_term: bool,
    serial: u64,
    /// By job name and debounce key, the latest message.
    latest: HashMap<(String, String), Progress>,
    /// A message is unacked, and comes again only once the term has ended.
    failed: CancellationToken,
    /// It is cancelled when the counter is dropped, which is after the term's channel has closed.
    ended: DropGuard,
}

/// One message's turn to be counted.
struct CountTurn {
    term: u64,
    is_first_term: bool,
    serial: u64,
    previous: Option<Progress>,
    counted: DropGuard,
    failed: CancellationToken,
    ended: CancellationToken,
}

impl DebounceCounter {
    pub fn new(term: u64, is_first_term: bool) -> Self {
        let (failed, ended) = (CancellationToken::new(), CancellationToken::new().drop_guard());
        Self { term, is_first_term, serial: 0, latest: HashMap::new(), failed, ended }
    }

    /// Resolves once the term must end. Cancel safe.
    pub async fn failure(&self) {
        self.failed.cancelled().await;
    }

    /// Counts and settles a message of the producers' queue. It must be called in the queue's order.
    pub fn spawn_count(
        &mut self,
        shared: Arc<Shared>,
        queue: usize,
        key: (String, String),
        mut delivery: Delivery,
    ) {
        delivery.keep_in_order();
        self.serial += 1;
        if self.serial.is_multiple_of(1024) {
            self.latest.retain(|_, progress| !progress.settled.is_cancelled());
        }
        let progress = Progress::default();
        let turn = CountTurn {
            term: self.term,
            is_first_term: self.is_first_term,
            serial: self.serial,
            previous: self.latest.insert(key, progress.clone()),
            counted: progress.counted.drop_guard(),
            failed: self.failed.clone(),
            ended: self.ended.token().clone(),
        };
        let settled = progress.settled.drop_guard();
        tokio::spawn(async move {
            count_and_settle(shared, queue, delivery, turn).await;
            drop(settled);
        });
    }
}

async fn count_and_settle(shared: Arc<Shared>, queue: usize, delivery: Delivery, turn: CountTurn) {
    let (received, job) = prepare_slowly(shared.clone(), queue, delivery).await;
    if let Some(previous) = &turn.previous {
        previous.counted.cancelled().await;
    }
    let fate = match job {
        // An earlier message of its key may have been handed back uncounted.
        _ if turn.failed.is_cancelled() => Fate::Requeued,
        Ok(job) => count(&shared, &received, &job, &turn).await.unwrap_or(Fate::Requeued),
        Err(fate) => fate,
    };
    // No later message of its key may be counted before one that has not been, or be acked before it.
    let end_term = || {
        turn.failed.cancel();
        turn.ended.cancelled()
    };
    if matches!(fate, Fate::Requeued) {
        end_term().await;
    }
    drop(turn.counted);
    if !settle(&shared, received, fate, &|| {}).await {
        end_term().await;
    }
    if let Some(previous) = &turn.previous {
        previous.settled.cancelled().await;
    }
}

/// `None` if the term is ending.
async fn count(
    shared: &Shared,
    received: &Received,
    job: &Runnable,
    turn: &CountTurn,
) -> Option<Fate> {
    let (delivery, message, claim) = (&received.delivery, received.delivery.message(), &job.claim);
    let settings = received.config.jobs[&*shared.types[job.job_type].name].debounce.as_ref()?;
    let (store, debounced) = shared.store.as_ref().zip(received.debounced.as_ref())?;
    let ack_after = turn.previous.as_ref().map(|previous| previous.settled.clone());

    // This copy is from before the job had a `debounce`, so every counted job came after it.
    let own_headers = &message.own_headers;
    if own_headers.attempts
        + own_headers.unrouted
        + own_headers.deferrals
        + own_headers.defer_replies
        > 0
    {
        return Some(Fate::Debounced { number: OLDEST_DEBOUNCED, wait: Duration::ZERO, ack_after });
    }
    // A duplicate will not run, so it must not take the place of a job that would.
    if let Some(outputs) = reach(shared, delivery, &|| (), || find_record(store, claim)).await? {
        return Some(received.duplicate(outputs));
    }
    // Replicas of format 1 have handed such messages back, each by itself and so in any order.
    if turn.is_first_term && delivery.is_redelivered() {
        return Some(Fate::Debounced { number: UNORDERED, wait: Duration::ZERO, ack_after });
    }
    let message_id = message.properties.message_id.as_deref();
    // With no message id, an equal message is a later job, and only a redelivery is the same one.
    let sender_id = message_id.unwrap_or(&delivery.lineage().id);
    let name = |record: &str| digest(&[record.as_bytes(), sender_id.as_bytes(), &message.body]);
    let request = Arrival {
        settings,
        term: turn.term,
        serial: turn.serial,
        is_redelivered: delivery.is_redelivered(),
        has_message_id: message_id.is_some(),
        remembered: claim.duplicate_record().map(|record| (name(record), claim.records.remember)),
    };
    let counting = || store.count_debounced(debounced, &request);
    let needs_state = shared.config().needs_state(&shared.queues[received.queue]);
    let (number, wait) = reach_for_jobs(shared, delivery, needs_state, &|| (), counting).await??;
    Some(Fate::Debounced { number, wait, ack_after })
}

/// The outputs of the job, if it is remembered as done.
async fn find_record(store: &Store, claim: &LockRequest) -> Result<Option<Outputs>, StoreError> {
    let former = claim.records.former.iter().enumerate().map(|(at, name)| (Some(at), &**name));
    for (former, name) in claim.duplicate_record().map(|own| (None, own)).into_iter().chain(former)
    {
        if let Some(outputs) = store.read_record(name).await? {
            return Ok(Some(Outputs { former, ..outputs }));
        }
    }
    Ok(None)
}

/// Ends a job whose wait is over, if a later one came during that wait.
pub(super) async fn check_last_of_burst(
    shared: &Shared,
    received: &Received,
    set_aside: &(dyn Fn() + Sync),
) -> Result<(), Fate> {
    let Some((store, job)) = shared.store.as_ref().zip(received.debounced.as_ref()) else {
        return Ok(());
    };
    match reach(shared, &received.delivery, set_aside, || store.is_last_of_burst(job)).await {
        Some(true) => Ok(()),
        Some(false) => Err(Fate::Superseded),
        None => Err(Fate::Requeued),
    }
}

/// Whether the handler may be called for these jobs, which hold their locks. If not, they are to
/// start again, and those that are overtaken then end as superseded.
pub(super) async fn may_start(shared: &Shared, jobs: &[Arc<DebouncedJob>]) -> bool {
    let Some(store) = shared.store.as_ref().filter(|_| !jobs.is_empty()) else { return true };
    if let Err(error) = store.start_debounced(jobs).await {
        // An outage is in the log already.
        if store.is_up() {
            warn!("the job is held: {error}");
        }
        sleep(PAUSE).await;
        return false;
    }
    !jobs.iter().any(|job| job.is_overtaken())
}
