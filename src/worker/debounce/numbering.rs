//! Having Redis give a debounced job its number among the jobs of its debounce key.
//!
//! A later job gets a higher number, and Redis gives none below `LOWEST_NUMBER_FROM_REDIS`. *Format 1* is
//! the earlier layout of leasehold's data, in which no sequencer numbered the jobs.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::LOWEST_NUMBER_FROM_REDIS;
use crate::job::{OLDEST_DEBOUNCED, digest};
use crate::store::{DebouncedArrival, LockRequest, Outputs, Store, StoreError};
use crate::worker::job::Job;
use crate::worker::outcome::{Deferral, Outcome};
use crate::worker::receipts::effects::duplicate_outcome;
use crate::worker::redis_calls::{GaveUp, retry_redis, retry_redis_waiting_out_data_loss};

/// The number given to jobs whose order is unknown. Any of them may be the last, so such a job supersedes
/// none, and only a job that Redis has numbered supersedes it.
const UNORDERED: u64 = LOWEST_NUMBER_FROM_REDIS - 1;

/// Where a message stands among those that a sequencer has read. Redis refuses an earlier sequencer's.
#[derive(Clone, Copy)]
pub(in crate::worker) struct MessageSerial {
    /// A term is the time for which one replica is the queue's sequencer without a break.
    pub term: u64,
    pub is_first_term_since_migration: bool,
    /// The serial rises from message to message within a term.
    pub number: u64,
}

/// Returns the job's outcome, which is a deferral with its number unless the job is a duplicate.
/// The deferral's ack waits for `ack_after`, which fires once the key's previous message is settled.
/// An error means that the sequencer's term must end.
pub(in crate::worker) async fn give_number(
    job: &Job,
    serial: MessageSerial,
    ack_after: Option<CancellationToken>,
) -> Result<Outcome, GaveUp> {
    let settings = job.settings().and_then(|settings| settings.debounce.as_ref()).ok_or(GaveUp)?;
    let (store, debounced) = job.store().zip(job.debounced.as_ref()).ok_or(GaveUp)?;
    let (delivery, message, request) = (&job.delivery, job.message(), &job.request);
    let deferred =
        |number, wait| Outcome::Deferred(Deferral::Debounced { number, wait, ack_after });

    // Each count is of a way to be delayed: a failure, a config with no job for the message, a deferral or
    // a `defer` reply. A copy with such a count and no number is from before the job had a `debounce`,
    // so every numbered job came after it.
    let headers = &message.own_headers;
    if headers.attempts + headers.unrouted_count + headers.deferrals + headers.defer_replies > 0 {
        return Ok(deferred(OLDEST_DEBOUNCED, Duration::ZERO));
    }
    // A duplicate will not run, so it must not supersede a job that would.
    if let Some(outputs) = retry_redis(job, || find_record(store, request)).await? {
        return Ok(duplicate_outcome(job, outputs));
    }
    // Replicas of format 1 have handed such messages back, each by itself and so in any order.
    if serial.is_first_term_since_migration && delivery.is_redelivered() {
        return Ok(deferred(UNORDERED, Duration::ZERO));
    }
    let message_id = message.properties.message_id.as_deref();
    // With no message id, an equal message is a later job. The lineage's id then stands in, as it differs even
    // between equal messages.
    let sender_id = message_id.unwrap_or(&delivery.lineage().id);
    // Under this name Redis keeps a remembered job's number, so that the same job gets it again.
    let name = |record: &str| digest(&[record.as_bytes(), sender_id.as_bytes(), &message.body]);
    let arrival = DebouncedArrival {
        settings,
        term: serial.term,
        serial: serial.number,
        is_redelivered: delivery.is_redelivered(),
        has_message_id: message_id.is_some(),
        remembered: request.duplicate_record().map(|own| (name(own), request.records.remember)),
    };
    // If the queue's jobs may have state, numbering waits while Redis has lost data.
    let needs_state = job.config.needs_state(job.queue_name());
    let numbering = retry_redis_waiting_out_data_loss(job, needs_state, || {
        store.count_debounced(debounced, &arrival)
    });
    // Redis gives no number if a later sequencer has begun.
    let (number, wait) = numbering.await?.ok_or(GaveUp)?;
    Ok(deferred(number, wait))
}

/// The job's outputs, if it is remembered as done under its job type's name, or under an earlier name from the config's
/// `formerly`. In the latter case their `former` is that record's index in `request.records.former`.
async fn find_record(store: &Store, request: &LockRequest) -> Result<Option<Outputs>, StoreError> {
    let own = request.duplicate_record().map(|name| (None, name));
    let former = request.records.former.iter().enumerate();
    for (former, name) in own.into_iter().chain(former.map(|(index, name)| (Some(index), &**name)))
    {
        if let Some(outputs) = store.read_record(name).await? {
            return Ok(Some(Outputs { former, ..outputs }));
        }
    }
    Ok(None)
}
