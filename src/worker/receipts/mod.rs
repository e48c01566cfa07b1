//! Receipts keep a redelivery or a second copy of a message from being applied twice.
//!
//! Redis has a receipt of each delivery from its arrival until its ack is safe. A receipt also says
//! which effects the delivery has had: a commit, a copy, or follow-ups. This folder is the job's side
//! of that, and `crate::store` keeps the receipts. This file opens and releases them; `matching` finds
//! the earlier delivery that a redelivery repeats; and `effects` says what a delivery may still do.
//!
//! A *first* message is one as its producer sent it, and not a copy.

pub(super) mod effects;
pub(super) mod matching;

use std::time::Duration;

use super::job::Job;
use crate::broker::Delivery;
use crate::config::{Config, JobConfig};
use crate::job::{Destination, Lineage, digest};
use crate::store::{CopyRecord, MatchRules, Outputs, Receipt, ReceiptRelease, Store};

/// A replica may still run a delivery that the broker has taken back and redelivered. A `remember` of at least this
/// is trusted to outlast that, so the job's record makes a duplicate of whichever of the two comes second.
const LONG_REMEMBER: Duration = Duration::from_secs(600);
/// A delay queue that is not sure to have passed a message on does so again some minutes later.
const DELAYED_TWICE_WITHIN: Duration = Duration::from_secs(3600);
/// A second dead letter of a job can be replayed at any time. A receipt that is never released lasts this long too.
const REPLAYED_TWICE_WITHIN: Duration = Duration::from_secs(366 * 24 * 3600);

/// Whether running a job's message twice could apply it twice, or break what `remember` promises.
fn has_receipts(settings: &JobConfig, has_id: bool) -> bool {
    !settings.write.is_empty() || has_id && !settings.remember().is_zero()
}

/// Whether a message from an outbox may become a job that has receipts. Such a message always has an id.
pub(super) fn destination_has_receipts(config: &Config, destination: &Destination) -> bool {
    let has_id = true;
    let needs_them = |(_, settings)| has_receipts(settings, has_id);
    match destination {
        Destination::Job(name) => config.job_by_any_name(name).is_some_and(needs_them),
        Destination::Queue(name) => config.jobs_of(name).any(needs_them),
        Destination::Exchange(_) => false,
    }
}

/// Opens the receipt of a delivery that has just arrived, if its job needs one.
pub(super) fn open(
    store: &Store,
    settings: &JobConfig,
    delivery: &Delivery,
    has_id: bool,
) -> Option<Receipt> {
    if !has_receipts(settings, has_id) {
        return None;
    }
    // A copy is given a message id if its first message had none, and such an id identifies nothing.
    let has_id = has_id && (settings.id.is_some() || !delivery.lineage().is_copy);
    // Only the sequencer receives a debounced message that has no number yet, and it gives that the next number.
    // A higher number supersedes a lower one, so equal messages may count as one job even without an id.
    let is_unnumbered =
        settings.debounce.is_some() && delivery.message().own_headers.debounce_number.is_none();
    // These say how Redis matches a redelivery. With `has_id`, equal messages are one job. With `is_remembered` or
    // `is_only_consumer`, the match does not wait for a live replica that holds an equal message. With
    // `needs_state`, it waits while Redis has lost data.
    let rules = MatchRules {
        has_id: has_id || is_unnumbered,
        is_remembered: has_id && settings.remember() >= LONG_REMEMBER,
        is_only_consumer: is_unnumbered,
        needs_state: settings.needs_state(),
    };
    Some(open_with(store, &settings.queue, delivery, rules))
}

fn open_with(store: &Store, queue: &str, delivery: &Delivery, rules: MatchRules) -> Receipt {
    let (channel, is_redelivered) = (delivery.channel_serial(), delivery.is_redelivered());
    store.receipt(queue, delivery.lineage(), channel, is_redelivered, rules)
}

pub(super) fn open_for(job: &Job, has_id: bool) -> Option<Receipt> {
    open(job.store()?, job.settings()?, &job.delivery, has_id)
}

/// As `open_for`, for a job whose body is not read. If only the body says which job it is, the receipt
/// follows the strictest rules.
pub(super) fn open_for_unread_body(job: &Job) -> Option<Receipt> {
    if let Some(settings) = job.settings() {
        let has_id = settings.id.is_some() || job.message().properties.message_id.is_some();
        return open_for(job, has_id);
    }
    let needs_state = job.config.needs_state(job.queue_name());
    let rules =
        MatchRules { has_id: false, is_remembered: false, is_only_consumer: false, needs_state };
    Some(open_with(job.store()?, job.queue_name(), &job.delivery, rules))
}

/// A further record for a job whose message can come twice although no ack was lost. Its receipt
/// would be gone by the time that the second message comes.
pub(super) fn copy_record(job: &Job, settings: &JobConfig, id: &str) -> Option<CopyRecord> {
    let store = job.store().filter(|_| job.receipt.is_some())?;
    let (queue, lineage) = (settings.queue.as_bytes(), job.delivery.lineage());
    // The job is a duplicate only of one that started at `since` or later, so 0 stands for any time.
    let record = |name, life, since| Some(CopyRecord { name, life, since, format_1_name: None });
    let name_with =
        |last: &str| digest(&[queue, lineage.content_digest.as_bytes(), last.as_bytes()]);

    // Format 1 is the earlier layout of Redis's keys. The migration from it can stop an old sequencer between its
    // copy of a message and its ack of the original. That sequencer kept no receipts, so only their place shows
    // that the two are one job.
    if let Some(place) = job.message().own_headers.place
        && store.is_format_1_place(place)
    {
        return record(digest(&[queue, &place.to_be_bytes()]), REPLAYED_TWICE_WITHIN, 0);
    }
    if lineage.is_replayed {
        // The message was replayed from the dead letters. An equal letter that died after this one was replayed is
        // another job. `since` is in microseconds, and Lua's numbers are exact up to 2^53.
        let since = lineage.died_at.saturating_mul(1000).min(1 << 53);
        return record(name_with(id), REPLAYED_TWICE_WITHIN, since);
    }
    // The copy of a job that has waited no longer shows whether that had come out of a delay queue.
    let may_have_been_delayed =
        || job.message().own_headers.deferrals > 0 || job.delivery.was_delayed();
    if lineage.is_copy && settings.remember() < DELAYED_TWICE_WITHIN && may_have_been_delayed() {
        return record(name_with(&lineage.id), DELAYED_TWICE_WITHIN, 0);
    }
    None
}

/// The lineage of the follow-up at `index`, if that follow-up's job has receipts.
pub(super) fn lineage_of_follow_up(
    config: &Config,
    outputs: &Outputs,
    index: usize,
) -> Option<Lineage> {
    let (_, settings) = config.job_by_any_name(&outputs.enqueue.get(index)?.job)?;
    let has_id = true;
    let parent = outputs.lineage.as_ref().filter(|_| has_receipts(settings, has_id))?;
    Some(Lineage::of_follow_up(parent, index as u64))
}

/// Names the receipts that a job holds for its follow-ups, by which one that is sent twice is applied once.
pub(super) fn follow_up_receipts(job: &Job, outputs: &Outputs) -> Vec<String> {
    let name_at = |index: usize| {
        let (_, settings) = job.config.job_by_any_name(&outputs.enqueue[index].job)?;
        let lineage = lineage_of_follow_up(&job.config, outputs, index)?;
        Some(job.receipt.as_ref()?.name().stem_for_follow_up(&settings.queue, &lineage))
    };
    (0..outputs.enqueue.len()).filter_map(name_at).collect()
}

/// Acks a delivery, and releases its receipt once that ack is safe.
pub(super) fn ack(mut delivery: Delivery, receipt: Option<Receipt>, release: ReceiptRelease) {
    if let Some(receipt) = receipt {
        // If only its content identifies the message, Redis is also told as soon as the broker has the ack. A later
        // redelivery with that content is then probably of another, equal message. So Redis prefers to match it with a
        // delivery that was not acked, and if it does match this one's effect, it is *maybe done*.
        if let Some(callback) = receipt.on_ack_received() {
            delivery.on_ack_received(callback);
        }
        delivery.watch_ack(move |is_safe| {
            if is_safe {
                receipt.release(release);
            }
        });
    }
    delivery.ack();
}
