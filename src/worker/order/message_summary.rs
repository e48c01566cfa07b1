//! What the sequencer makes of a message: a job with keys, a job with none, or nothing that can run now.

use std::sync::Arc;
use std::time::SystemTime;

use crate::broker::Delivery;
use crate::config::Locking;
use crate::decode::MAX_QUICK_BODY;
use crate::job::{Keys, digest};
use crate::store::{Receipt, RedeliveryMatch, StoreError, job_label};
use crate::worker::prepare::decoding::DecodedMessage;
use crate::worker::prepare::{check_redelivery, prepare, to_back_of_queue};
use crate::worker::receipts::{self, matching::find_match};
use crate::worker::settle::settle;
use crate::worker::shared::{JobType, Shared};

#[derive(Default)]
pub(super) struct MessageSummary {
    /// The job's name and id. An id that was made up for a message with none is left out, as it differs for
    /// each delivery.
    pub label: String,
    /// A digest that is the same for each delivery of the message.
    pub fingerprint: String,
    pub keys: Arc<Keys>,
    pub job_type: Option<Arc<JobType>>,
    /// The job may get a local delivery. That is delivered again if this replica stops before its ack, so the job must
    /// be remembered. A redelivered message gets none, as it may be what crashed the last sequencer. Neither does a job
    /// that first waits for its batch, or for Redis's word on its debounce key.
    pub may_run_locally: bool,
    /// The job may be delivered ahead of its turn. An optimistic job may not, as it does not wait in the replica's lines.
    pub may_join_series: bool,
    /// The size of the inflated body. Counting stops just above `MAX_QUICK_BODY`, past which a body is slow
    /// to decode.
    pub inflated_bytes: usize,
    pub expires: Option<SystemTime>,
    /// The job's name and its debounce key, if the job has yet to be numbered.
    pub key_to_number: Option<(String, String)>,
}

/// Returns `None` for a message that is no job, or is not due yet.
pub(super) fn read(delivery: &Delivery, decoded: &DecodedMessage) -> Option<MessageSummary> {
    // A delivery is early if a delay queue has let it go too soon.
    if delivery.unreadable_parts().is_some() || delivery.early_by().is_some() {
        return None;
    }
    let (message, config, job_type) =
        (delivery.message(), &decoded.config, decoded.job_type.clone());
    let (name, decoded) = (&*decoded.job_type.as_ref()?.name, decoded.decoded.as_ref().ok()?);
    if decoded.timing.time_until_start(SystemTime::now()).is_some() {
        return None;
    }
    let id = if decoded.has_generated_id { "" } else { &decoded.id };
    let label = job_label(name, id);
    let keys = decoded.keys.iter().map(String::as_bytes);
    let parts: Vec<_> = [label.as_bytes(), &message.body].into_iter().chain(keys).collect();
    let debounce_key =
        decoded.debounce_key.clone().filter(|_| message.own_headers.debounce_number.is_none());
    let (settings, inflated_bytes) =
        (&config.jobs[name], message.inflated_size(MAX_QUICK_BODY + 1));
    let is_remembered = !decoded.has_generated_id && !settings.remember().is_zero();
    let may_run_locally = is_remembered
        && !delivery.is_redelivered()
        && inflated_bytes <= MAX_QUICK_BODY
        && settings.batch.is_none()
        && settings.debounce.is_none();
    Some(MessageSummary {
        fingerprint: digest(&parts),
        label,
        job_type,
        may_run_locally,
        may_join_series: may_run_locally && settings.locking != Locking::Optimistic,
        inflated_bytes,
        expires: decoded.timing.expires,
        keys: decoded.keys.clone(),
        key_to_number: debounce_key.map(|key| (name.to_owned(), key)),
    })
}

/// Opens the receipt of a message that the sequencer holds, if its job needs one. `lineage_id` is that which
/// Redis has stored with the message's place, if an earlier sequencer held the message.
pub(super) fn open_receipt(
    shared: &Shared,
    decoded: &DecodedMessage,
    delivery: &Delivery,
    lineage_id: Option<String>,
) -> Option<Receipt> {
    let settings = &decoded.config.jobs[&*decoded.job_type.as_ref()?.name];
    let has_id = !decoded.decoded.as_ref().ok()?.has_generated_id;
    let mut receipt = receipts::open(shared.store.as_ref()?, settings, delivery, has_id)?;
    // The sequencer is the queue's only consumer, so no other replica can hold an earlier delivery.
    receipt.assume_only_consumer();
    receipt.known_lineage_id = lineage_id;
    Some(receipt)
}

/// Matches a redelivery, so that its copy has the lineage of any copy that an earlier sequencer has made.
pub(super) async fn match_redelivery(
    shared: &Shared,
    receipt: &mut Receipt,
    delivery: &mut Delivery,
) -> Result<(), StoreError> {
    // `find_match` asks again for as long as the closure returns true, which here is while Redis answers, even if only
    // that it cannot decide yet. That may last until the operator acts, if Redis lacks data. So `Undecided` means that
    // a call has failed, the delivery is gone or the replica drains. We give up no sooner because that ends the term,
    // and each new term has all held messages delivered again, which would soon take them past their delivery limit.
    if delivery.lineage().is_unmatched
        && let RedeliveryMatch::Undecided =
            find_match(shared, receipt, delivery, |is_answering| is_answering).await
    {
        return Err(StoreError::Unavailable("it may lack a redelivery's receipts".to_owned()));
    }
    Ok(())
}

/// Settles a message that is to take no place now, as any queue's would be.
pub(super) async fn settle_without_place(
    shared: Arc<Shared>,
    queue: usize,
    delivery: Delivery,
    decoded: DecodedMessage,
) {
    let mut job = check_redelivery(prepare(&shared, queue, delivery, decoded)).await;
    // A job with no outcome can run, as when it has become due since it was read, and must come again to get its place.
    let outcome = job.outcome.take().unwrap_or_else(|| to_back_of_queue(&job));
    settle(job, outcome).await;
}
