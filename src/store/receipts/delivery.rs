//! [`Receipt`], through which the worker adds and releases the receipts of one delivery.
//!
//! A receipt's text is its delivery's *stem* followed by a kind, such as `held` for a delivery that has
//! arrived. The stem has the lineage and the *holder*, which names the delivery. A *first* message is one
//! as its producer sent it, and carries no lineage. So its redelivery is *unmatched* until Redis has found
//! the earlier delivery among those of equal messages. After a failover, a *repair* adds the receipts of
//! the `open` deliveries again, and ends the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::name::{ReceiptName, lineage_in};
use super::updates::ReceiptUpdate;
use crate::job::Lineage;
use crate::store::error::StoreError;
use crate::store::handle::Store;
use crate::store::session::Session;

/// At most this many holders are kept in `unacked`, the deliveries that have ended with no safe ack. A
/// repair takes any older delivery for one that may have been acked.
const MAX_UNACKED: usize = 4096;

/// What Redis needs to know of a redelivered message to match it with its earlier delivery.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct MatchRules {
    /// The job has an id, so equal messages are one job.
    pub has_id: bool,
    /// The job has a record and an id lock, which let only one of two deliveries commit. So the match need not wait
    /// for the end of an earlier delivery that is still live.
    pub is_remembered: bool,
    /// No other session holds deliveries of the queue.
    pub is_only_consumer: bool,
    /// The job waits while Redis has lost data, which may include its earlier receipts.
    pub needs_state: bool,
}

/// An action other than a commit, such as publishing a copy, that a delivery may take once Redis has
/// the receipt for it.
#[must_use = "an effect must wait for `Store::confirm_effects`"]
pub(crate) struct PendingEffect {
    holder: String,
    /// The job waits while Redis has lost data. The effect must wait too, as its receipt would be gone
    /// once the lost data is put back.
    pub needs_state: bool,
}

/// The receipts of one delivery. Dropping it notes that the delivery has ended with no safe ack.
pub(crate) struct Receipt {
    session: Arc<Session>,
    pub(super) name: ReceiptName,
    pub(super) rules: MatchRules,
    arrived: Instant,
    is_redelivery: bool,
    /// This is false while the delivery is unmatched and Redis is known to have no receipt of it.
    pub(super) may_have_receipts: bool,
    /// When Redis first answered that it cannot match this delivery yet, in milliseconds on its clock, or 0.
    pub(super) undecided_since: u64,
    /// The id of the lineage that a redelivery is to continue, if its place in an ordered queue tells that.
    pub known_lineage_id: Option<String>,
    is_released: bool,
    /// This is shared with the twins that `make_twin` has made, and says whether one of them has been released.
    twins: Option<Arc<AtomicBool>>,
}

impl Store {
    /// Begins the receipts of a delivery from `queue` that has just arrived. If its lineage is
    /// unmatched, the delivery has no receipt until it is matched.
    pub fn receipt(
        &self,
        queue: &str,
        lineage: &Lineage,
        channel: u64,
        is_redelivered: bool,
        rules: MatchRules,
    ) -> Receipt {
        let session = self.0.session.clone();
        let serial = session.receipts.next_holder.fetch_add(1, Ordering::Relaxed);
        let name = ReceiptName {
            lineage: lineage_in(queue, lineage),
            // The last token seen is a time on Redis's clock in microseconds. A receipt has milliseconds.
            time: session.durability.borrow().seen.token / 1000,
            holder: format!("{}.{channel:x}.{serial:x}", session.id),
            // A copy that was made of an unmatched message is unmatched too, and must be matched as that one would be.
            is_first: !lineage.is_copy || lineage.is_unmatched,
            // Another message of the lineage may exist, and may have committed.
            may_be_repeat: lineage.is_copy || lineage.is_unmatched,
        };
        let is_redelivery = is_redelivered || lineage.is_unmatched;
        let receipt = Receipt {
            session,
            name,
            rules,
            arrived: Instant::now(),
            is_redelivery,
            may_have_receipts: !lineage.is_unmatched,
            undecided_since: 0,
            known_lineage_id: None,
            is_released: false,
            twins: None,
        };
        receipt.note_open(Vec::new());
        if !lineage.is_unmatched {
            receipt.add("held");
        }
        receipt
    }

    /// Waits until Redis and its replicas have all receipts that were added before. After an error the
    /// receipts are still queued, and this may be called again.
    pub async fn flush_receipts(&self) -> Result<(), StoreError> {
        let session = &self.0.session;
        // The serial names the current connection. The flush fails if another replaces it.
        let serial = session.connected_serial()?;
        let (flushed, answer) = oneshot::channel();
        session.receipts.push(ReceiptUpdate::Flush(flushed));
        tokio::select! {
            Ok(()) = answer => session.await_replicas(serial).await,
            error = session.until_replaced(serial) => Err(error),
        }
    }

    /// Flushes the receipts of deliveries that have just noted an effect. Returns false if a redelivery
    /// has taken the place of one of them, which must then be handed back with no effect.
    pub async fn confirm_effects(&self, effects: &[PendingEffect]) -> Result<bool, StoreError> {
        self.flush_receipts().await?;
        let open = self.0.session.receipts.open.lock();
        Ok(effects.iter().all(|effect| open.contains_key(&effect.holder)))
    }
}

impl Receipt {
    pub fn name(&self) -> &ReceiptName {
        &self.name
    }

    pub fn is_remembered(&self) -> bool {
        self.rules.is_remembered
    }

    /// Makes a twin for a local delivery, which adds and releases the same receipts. The delivery has ended only when
    /// the last of the twins is dropped.
    pub fn make_twin(&mut self) -> Self {
        let (session, name) = (self.session.clone(), self.name.clone());
        let twins = Some(self.twins.get_or_insert_default().clone());
        // The twin may commit, and a later one must then find that out.
        self.name.may_be_repeat = true;
        Self { session, name, twins, known_lineage_id: None, ..*self }
    }

    pub fn has_twin(&self) -> bool {
        self.twins.as_ref().is_some_and(|twins| Arc::strong_count(twins) > 1)
    }

    fn add(&self, kind: &str) {
        let receipt = format!("{} {kind}", self.name.stem());
        let mut open = self.session.receipts.open.lock();
        if let Some(added) = open.get_mut(&self.name.holder) {
            added.push(receipt.clone());
        }
        self.session.receipts.push(ReceiptUpdate::Add(receipt));
    }

    pub(super) fn note_open(&self, receipts: Vec<String>) {
        self.session.receipts.open.lock().insert(self.name.holder.clone(), receipts);
    }

    fn effect(&self) -> PendingEffect {
        PendingEffect { holder: self.name.holder.clone(), needs_state: self.rules.needs_state }
    }

    /// Adds the receipt that must be stored before a copy is published.
    pub fn note_copy(&self) -> PendingEffect {
        self.add("copied");
        self.effect()
    }

    /// Adds the receipt that must be stored before the delivery is acked as a duplicate that no record has shown. Only
    /// a redelivered first message needs one, as it may have been matched with an equal message. `done` marks the drop
    /// as an effect. Without it `receipts.match` in receipts.lua could take this delivery for one that was never acked,
    /// and let an equal message stand in for it and be dropped too.
    pub fn note_duplicate(&self) -> Option<PendingEffect> {
        (self.name.is_first && self.name.may_be_repeat).then(|| {
            self.add("done");
            self.effect()
        })
    }

    /// Whether an equal message may have taken this delivery's place, and been dropped as its duplicate.
    /// Only handing this one back would then make up for that. It can happen once this replica's reports
    /// have been silent for so long that others may have taken it for dead.
    pub fn may_be_taken(&self) -> bool {
        self.is_known_by_content()
            && self.may_have_receipts
            && self.session.receipts.liveness.lock().has_been_silent(self.arrived, Instant::now())
    }

    /// Asks whether a delivery that `may_be_taken` has in fact been, by adding its `held` receipt again. Redis refuses
    /// that for a taken delivery, which is then handed back. Any other is acked.
    pub fn note_still_held(&self) -> PendingEffect {
        self.add("held");
        self.effect()
    }

    /// Keeps the commits of follow-ups known, before those are sent a second time. Each of `stems` has a follow-up's
    /// lineage and this delivery as its holder. Redis knows a lineage's commit while that has any receipt.
    pub fn keep_follow_ups(&self, stems: Vec<String>) -> PendingEffect {
        for stem in stems {
            self.session.receipts.push(ReceiptUpdate::Add(format!("{stem} kept")));
        }
        self.effect()
    }

    /// Notes that the delivery will have no safe ack, so that its redelivery need not wait for it.
    pub fn note_ended(&self) {
        // A delivery that is not matched has no receipt, unless the answer to its match was lost.
        if self.may_have_receipts {
            self.add("ended");
            // The redelivery may reach another replica within a moment. A flush has the receipt sent at
            // once, and nobody waits for its answer.
            self.session.receipts.push(ReceiptUpdate::Flush(oneshot::channel().0));
        }
    }

    /// Notes that no other session holds deliveries from this delivery's queue.
    pub fn assume_only_consumer(&mut self) {
        self.rules.is_only_consumer = true;
    }

    /// Whether only its content tells the message from another job's message.
    fn is_known_by_content(&self) -> bool {
        self.name.is_first && !self.rules.has_id
    }

    /// Returns a function to call once the broker has received the delivery's ack, if the ack needs a
    /// receipt. A redelivery that finds that receipt is more likely an equal message than this one.
    pub fn on_ack_received(&self) -> Option<impl FnOnce() + use<>> {
        self.is_known_by_content().then(|| {
            let (session, receipt) = (self.session.clone(), format!("{} acked", self.name.stem()));
            move || session.receipts.push(ReceiptUpdate::Add(receipt))
        })
    }

    /// Removes the delivery's receipts. Call this only once its ack is safe.
    pub fn release(mut self, release: ReceiptRelease) {
        self.is_released = true;
        self.twins.iter().for_each(|is_released| is_released.store(true, Ordering::Relaxed));
        let (updates, stem) = (&self.session.receipts, self.name.stem());
        // A repair that came between these two steps would add the receipts again, or end them.
        let mut open = updates.open.lock();
        open.remove(&self.name.holder);
        // `Remove` only deletes this delivery's own receipts. `Release` also ends those of the earlier
        // deliveries that a redelivery repeats, and with `has_sent_follow_ups` marks the outputs as sent.
        match release {
            ReceiptRelease::Done if !self.name.may_be_repeat && !self.is_known_by_content() => {
                updates.push(ReceiptUpdate::Remove(stem))
            }
            _ => {
                let keeps_commit = matches!(release, ReceiptRelease::Keep);
                let has_sent_follow_ups = matches!(&release, ReceiptRelease::Sent { follow_ups } if !follow_ups.is_empty());
                updates.push(ReceiptUpdate::Release {
                    stem,
                    keeps_commit,
                    is_redelivery: self.is_redelivery,
                    has_sent_follow_ups,
                });
            }
        }
        if let ReceiptRelease::Sent { follow_ups } = release {
            for stem in follow_ups {
                updates.push(ReceiptUpdate::Release {
                    stem,
                    keeps_commit: false,
                    is_redelivery: false,
                    has_sent_follow_ups: false,
                });
            }
        }
    }
}

/// What a delivery did before its ack, which decides how its receipts are released.
pub(crate) enum ReceiptRelease {
    /// The delivery's job has committed, and has no outputs.
    Done,
    /// The delivery has published its outputs or its copy, and none of them twice. `follow_ups` has the stems
    /// of the receipts that it holds for its follow-ups.
    Sent { follow_ups: Vec<String> },
    /// A further message of the lineage may come at any time, so the job's commit stays known.
    Keep,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        // The delivery goes on if another twin is left, and has ended well if one was released.
        let has_not_ended_badly = |twins| Arc::into_inner(twins).is_none_or(AtomicBool::into_inner);
        if !self.is_released && !self.twins.take().is_some_and(has_not_ended_badly) {
            self.note_ended();
            if self.is_known_by_content() {
                let mut unacked = self.session.receipts.unacked.lock();
                if unacked.len() == MAX_UNACKED {
                    unacked.pop_front();
                }
                unacked.push_back(self.name.holder.clone());
            }
            self.session.receipts.open.lock().remove(&self.name.holder);
        }
    }
}
