//! What the sequencer makes of a message: a job with keys, a job with none, or nothing that can run now.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::sleep;

use crate::broker::Delivery;
use crate::decode::QUICK_BODY;
use crate::job::{Keys, digest};
use crate::store::{Match, Receipt, StoreError, job_label};
use crate::worker::decoding::Identified;
use crate::worker::fate::Fate;
use crate::worker::prepare::prepare_identified;
use crate::worker::receipts::{self, has_receipts, match_once};
use crate::worker::settle::settle;
use crate::worker::shared::Shared;

/// The wait before Redis is asked again about a redelivery.
const MATCH_PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Arrival {
    pub label: String,
    /// The same for each delivery of the message.
    pub fingerprint: String,
    pub keys: Arc<Keys>,
    /// A second copy of it would be known for a duplicate.
    pub is_remembered: bool,
    /// The size of its body once inflated, as far as it is below `QUICK_BODY`.
    pub inflated_bytes: usize,
    pub expires: Option<SystemTime>,
    /// Set if its job has receipts: that job's name, and whether the message has an id.
    pub with_receipts: Option<(String, bool)>,
    /// The job's name and its debounce key, if it has yet to be counted for that.
    pub uncounted: Option<(String, String)>,
}

/// `None` for a message that is no job, or is not due yet.
pub(super) fn read(
    shared: &Shared,
    delivery: &Delivery,
    identified: &Identified,
) -> Option<Arrival> {
    if delivery.unreadable_parts().is_some() || delivery.early_by().is_some() {
        return None;
    }
    let (message, config) = (delivery.message(), &identified.config);
    let (name, decoded) =
        (&*shared.types[identified.job_type?].name, identified.decoded.as_ref().ok()?);
    if decoded.timing.wait(SystemTime::now()).is_some() {
        return None;
    }
    let id = if decoded.anonymous { "" } else { &decoded.id };
    let label = job_label(name, id);
    let keys = decoded.keys.iter().map(String::as_bytes);
    let parts: Vec<_> = [label.as_bytes(), &message.body].into_iter().chain(keys).collect();
    let debounce_key = decoded.debounce.clone().filter(|_| message.own_headers.debounced.is_none());
    Some(Arrival {
        fingerprint: digest(&parts),
        label,
        is_remembered: !decoded.anonymous && !config.jobs[name].remember().is_zero(),
        inflated_bytes: message.inflated_size(QUICK_BODY + 1),
        expires: decoded.timing.expires,
        with_receipts: has_receipts(&config.jobs[name], !decoded.anonymous)
            .then(|| (name.to_owned(), !decoded.anonymous)),
        keys: decoded.keys.clone(),
        uncounted: debounce_key.map(|key| (name.to_owned(), key)),
    })
}

/// The receipts of a message that the sequencer holds, if its job has any. A redelivery is matched first,
/// so that its copy has the lineage of any copy that an earlier sequencer has made.
pub(super) async fn receipt(
    shared: &Shared,
    arrival: &Arrival,
    delivery: &mut Delivery,
) -> Result<Option<Receipt>, StoreError> {
    let (Some(store), Some((job, has_id))) = (&shared.store, &arrival.with_receipts) else {
        return Ok(None);
    };
    let config = shared.config();
    let mut receipt = receipts::open(store, &config.jobs[job], delivery, *has_id);
    receipt.assume_only_consumer();
    // To end the term instead would use up the deliveries of all its messages while Redis lacks data.
    while delivery.lineage().is_unmatched
        && let Match::Undecided = match_once(shared, store, &mut receipt, delivery).await?
    {
        if shared.draining.is_cancelled() || !delivery.is_current() {
            return Err(StoreError::Unavailable("it may lack a redelivery's receipts".to_owned()));
        }
        sleep(MATCH_PAUSE).await;
    }
    Ok(Some(receipt))
}

/// Settles a message that `read` has turned down as any queue's would be. It takes no place.
pub(super) async fn turn_away(
    shared: Arc<Shared>,
    queue: usize,
    delivery: Delivery,
    identified: Identified,
) {
    let (received, job) = prepare_identified(shared.clone(), queue, delivery, identified).await;
    // It has just become due.
    let to_the_back = Fate::Deferred { delay: Duration::ZERO, waiting_since: None };
    settle(&shared, received, job.err().unwrap_or(to_the_back), &|| {}).await;
}
