//! A job's side of its receipts, which `store/receipt.rs` explains: which jobs have them, matching a
//! redelivery with its earlier delivery, and what they say of follow-ups.

use std::slice;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::reach::reach_for_jobs;
use super::received::Received;
use super::shared::Shared;
use crate::backoff::Backoff;
use crate::broker::Delivery;
use crate::config::{Config, JobConfig};
use crate::job::{Lineage, digest};
use crate::store::{
    CopyRecord, Effect, Match, MatchRules, Outputs, Receipt, Release, Store, StoreError,
};

/// A record that lasts this long outlasts a delivery whose replica has not noticed that it is gone.
const LONG_REMEMBER: Duration = Duration::from_secs(600);
/// A delay queue that is not sure to have passed a message on does so again some minutes later.
const DELAYED_TWICE_WITHIN: Duration = Duration::from_secs(3600);
/// A second letter of a job can be replayed at any time. Receipts last as long.
const REPLAYED_TWICE_WITHIN: Duration = Duration::from_secs(366 * 24 * 3600);
/// A redelivery cannot be run, acked and forgotten in less time than this.
const LATE_RECEIPT: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(500);

/// Whether running a job's message twice could apply it twice, or break what `remember` promises.
pub(super) fn has_receipts(settings: &JobConfig, has_id: bool) -> bool {
    !settings.write.is_empty() || has_id && !settings.remember().is_zero()
}

/// The receipts of a delivery that has just arrived.
pub(super) fn open(
    store: &Store,
    settings: &JobConfig,
    delivery: &Delivery,
    has_id: bool,
) -> Receipt {
    // A copy has an id even if its first message had none, unless that comes from the job's template.
    let has_id = has_id && (settings.id.is_some() || !delivery.lineage().is_copy);
    // The sequencer counts such a message anew, and it then supersedes any copy of an equal one.
    let is_uncounted =
        settings.debounce.is_some() && delivery.message().own_headers.debounced.is_none();
    let rules = MatchRules {
        has_id: has_id || is_uncounted,
        is_remembered: has_id && settings.remember() >= LONG_REMEMBER,
        is_only_consumer: is_uncounted,
        needs_state: settings.needs_state(),
    };
    let (channel, is_redelivered) = (delivery.channel_serial(), delivery.is_redelivered());
    store.receipt(&settings.queue, delivery.lineage(), channel, is_redelivered, rules)
}

/// As `open`, for a delivery whose body is not read. If only the body says which job it is, the
/// receipts follow the strictest rules.
pub(super) fn open_unread(shared: &Shared, received: &Received) -> Option<Receipt> {
    let (store, delivery) = (shared.store.as_ref()?, &received.delivery);
    if let Some(settings) = received.name(shared).map(|name| &received.config.jobs[name]) {
        let has_id = settings.id.is_some() || delivery.message().properties.message_id.is_some();
        return has_receipts(settings, has_id).then(|| open(store, settings, delivery, has_id));
    }
    let queue = &shared.queues[received.queue];
    let needs_state = received.config.needs_state(queue);
    let rules =
        MatchRules { has_id: false, is_remembered: false, is_only_consumer: false, needs_state };
    let (channel, is_redelivered) = (delivery.channel_serial(), delivery.is_redelivered());
    Some(store.receipt(queue, delivery.lineage(), channel, is_redelivered, rules))
}

/// Asks Redis once, and gives the delivery the lineage that it finds.
pub(super) async fn match_once(
    shared: &Shared,
    store: &Store,
    receipt: &mut Receipt,
    delivery: &mut Delivery,
) -> Result<Match, StoreError> {
    store.flush_receipts().await?;
    // Only the witness can tell a new replica that Redis has lost its receipts.
    if !shared.witness.has_checked(&store.durability().borrow()) {
        return Ok(Match::Undecided);
    }
    let found = store.match_redelivery(receipt).await?;
    if !matches!(found, Match::Undecided) {
        delivery.set_lineage(Lineage {
            id: receipt.name().lineage_id().to_owned(),
            is_unmatched: false,
            is_maybe_done: matches!(found, Match::MaybeDone(_)),
            ..delivery.lineage().clone()
        });
    }
    Ok(found)
}

/// Asks until the delivery is matched, is gone, or the replica drains. It also gives up when
/// `is_worth_waiting`, which is told for how long it has asked and whether Redis answers, says no.
pub(super) async fn match_redelivery(
    shared: &Shared,
    (receipt, delivery): (&mut Receipt, &mut Delivery),
    is_worth_waiting: impl Fn(Duration, bool) -> bool,
) -> Match {
    let (mut backoff, began) = (Backoff::new(FIRST_PAUSE, MAX_PAUSE), Instant::now());
    while let Some(store) = shared.store.as_ref().filter(|_| delivery.is_current()) {
        let is_answering = match match_once(shared, store, receipt, delivery).await {
            Ok(Match::Undecided) => true,
            Ok(found) => return found,
            Err(_) => false,
        };
        if !is_worth_waiting(began.elapsed(), is_answering)
            || shared.draining.run_until_cancelled(sleep(backoff.next())).await.is_none()
        {
            break;
        }
    }
    Match::Undecided
}

/// The record that keeps a copy from being applied twice where the broker or an operator, and not a
/// lost ack, makes the second message.
pub(super) fn copy_record(
    store: &Store,
    settings: &JobConfig,
    id: &str,
    delivery: &Delivery,
) -> Option<CopyRecord> {
    let lineage = delivery.lineage();
    let name = |last: &str| digest(&[&*settings.queue, &lineage.content, last].map(str::as_bytes));
    // The migration stops a sequencer of format 1 between its copy of a message and its ack of the
    // original. That sequencer kept no receipts, so only their place shows that the two are one job.
    if let Some(place) =
        delivery.message().own_headers.place.filter(|&it| store.is_format_1_place(it))
    {
        return Some(CopyRecord {
            name: digest(&[settings.queue.as_bytes(), &place.to_be_bytes()]),
            life: REPLAYED_TWICE_WITHIN,
            since: 0,
            format_1_name: None,
        });
    }
    if lineage.is_replayed {
        // An equal letter that died after this one was replayed is another job.
        let since = lineage.died_at.saturating_mul(1000).min(1 << 53);
        return Some(CopyRecord {
            name: name(id),
            life: REPLAYED_TWICE_WITHIN,
            since,
            format_1_name: None,
        });
    }
    (lineage.is_copy && settings.remember() < DELAYED_TWICE_WITHIN && delivery.was_delayed()).then(
        || CopyRecord {
            name: name(&lineage.id),
            life: DELAYED_TWICE_WITHIN,
            since: 0,
            format_1_name: None,
        },
    )
}

/// The lineage of the follow-up at `index`, if its job has receipts.
pub(super) fn lineage_of_follow_up(
    config: &Config,
    outputs: &Outputs,
    index: usize,
) -> Option<Lineage> {
    let (_, settings) = config.job_called(&outputs.enqueue.get(index)?.job)?;
    let parent = outputs.lineage.as_ref().filter(|_| has_receipts(settings, true))?;
    Some(Lineage::of_follow_up(parent, index as u64))
}

/// The stems of the receipts by which a follow-up that is sent twice is applied once.
pub(super) fn follow_up_stems(
    config: &Config,
    receipt: &Receipt,
    outputs: &Outputs,
) -> Vec<String> {
    let stem = |index: usize| {
        let (_, settings) = config.job_called(&outputs.enqueue[index].job)?;
        let lineage = lineage_of_follow_up(config, outputs, index)?;
        Some(receipt.name().stem_for_follow_up(&settings.queue, &lineage))
    };
    (0..outputs.enqueue.len()).filter_map(stem).collect()
}

/// Whether a delivery may have the effect that it has noted. If not, it must be handed back.
pub(super) async fn confirm_effect(
    shared: &Shared,
    delivery: &Delivery,
    set_aside: &(dyn Fn() + Sync),
    effect: Effect,
) -> bool {
    let Some(store) = &shared.store else { return true };
    let (began, confirm) = (Instant::now(), || store.confirm_effects(slice::from_ref(&effect)));
    let is_noted = reach_for_jobs(shared, delivery, effect.needs_state, set_aside, confirm).await;
    // While Redis did not know of the delivery, its message may have come again and been forgotten.
    is_noted == Some(true) && (began.elapsed() < LATE_RECEIPT || delivery.confirm_current().await)
}

/// What a duplicate is to send before its ack. `None` if it must be handed back.
pub(super) async fn confirm_duplicate(
    shared: &Shared,
    received: &Received,
    outputs: Outputs,
    set_aside: &(dyn Fn() + Sync),
) -> Option<Outputs> {
    // With a record, equal messages are one job, so it does not matter which of them this is.
    let has_record = received.database(shared).is_some()
        || received.claim.as_ref().is_none_or(|claim| claim.duplicate_record().is_some());
    let receipt = received.receipt.as_ref().filter(|_| !has_record);
    if let Some(effect) = receipt.and_then(Receipt::note_duplicate)
        && !confirm_effect(shared, &received.delivery, set_aside, effect).await
    {
        return None;
    }
    unsent_outputs(shared, received, outputs, set_aside).await
}

/// The outputs of an earlier commit, without the messages if those are known to have been sent. `None`
/// if the delivery must be handed back.
pub(super) async fn unsent_outputs(
    shared: &Shared,
    received: &Received,
    outputs: Outputs,
    set_aside: &(dyn Fn() + Sync),
) -> Option<Outputs> {
    let (Some(store), Some(lineage)) = (&shared.store, outputs.lineage.as_deref()) else {
        return Some(outputs);
    };
    let (receipt, delivery) = (received.receipt.as_ref(), &received.delivery);
    // A job can commit in its database and not in Redis, and then has no receipt of that.
    let may_lack_receipt = received.database(shared).is_some() && received.has_lineage(lineage);
    let needs_state =
        received.name(shared).is_some_and(|it| received.config.jobs[it].needs_state());
    let may_be_unsent = || async {
        let found = store.read_receipt(lineage).await?;
        Ok(found.map_or_else(|| may_lack_receipt || store.loss().is_some(), |found| !found.is_sent))
    };
    // A job that does not wait during a loss sends its messages again instead.
    let read = || reach_for_jobs(shared, delivery, needs_state, set_aside, may_be_unsent);
    let mut is_to_be_sent = read().await?;
    // The delivery that committed may be about to give up the receipts of these follow-ups. If it has
    // not done so once ours are in Redis, the follow-ups stay known.
    if let Some(receipt) = receipt.filter(|_| is_to_be_sent && !outputs.enqueue.is_empty()) {
        let effect = receipt.keep_follow_ups(follow_up_stems(&received.config, receipt, &outputs));
        if !confirm_effect(shared, delivery, set_aside, effect).await {
            return None;
        }
        is_to_be_sent = read().await?;
    }
    Some(if is_to_be_sent { outputs } else { outputs.without_messages() })
}

/// Awaits `settling`. If the broker takes the delivery back meanwhile, its redelivery is told not to wait,
/// as a replica that is cut off from the broker keeps trying to publish.
pub(super) async fn while_settling<T>(
    delivery: &Delivery,
    receipt: Option<&Receipt>,
    settling: impl Future<Output = T>,
) -> T {
    let Some(receipt) = receipt else { return settling.await };
    let watching = async {
        while delivery.is_current() {
            sleep(MAX_PAUSE).await;
        }
        receipt.note_ended();
        std::future::pending().await
    };
    tokio::select! {
        biased;
        settled = settling => settled,
        never = watching => never,
    }
}

/// Acks a delivery, and releases its receipts once that ack is safe.
pub(super) fn ack(mut delivery: Delivery, receipt: Option<Receipt>, release: Release) {
    if let Some(receipt) = receipt {
        receipt.on_ack_received().into_iter().for_each(|call| delivery.on_ack_received(call));
        delivery.watch_ack(move |is_safe| {
            if is_safe {
                receipt.release(release);
            }
        });
    }
    delivery.ack();
}
