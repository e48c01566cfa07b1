//! Receipts, which keep our own duplicates from being applied.
//!
//! RabbitMQ delivers a message again if its ack is lost, however late, and a copy that we publish may
//! then exist beside it. So Redis has receipts of each delivery: that it has arrived, that its job has
//! committed, and that a copy of it is about to be published. They are removed once the delivery's ack
//! is known to be safe. Those that stay tell a redelivery which lineage it belongs to, and tell every
//! message of that lineage whether its job is done. `lua/table/receipts.lua` has the rules.
//!
//! Receipts are added and removed by the worker's calls to the lock table, in the order of the requests.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::{Mutex as AsyncMutex, Notify, oneshot};
use tokio::time::Instant;

use super::error::StoreError;
use super::handle::Store;
use super::liveness::Liveness;
use super::record::{NAME_LENGTH, Outputs};
use super::session::Session;
use crate::job::{Lineage, digest};

/// For this long, one undecided match stands for those of all equal messages.
const UNDECIDED_FOR: Duration = Duration::from_millis(100);
/// A repair of receipts takes any earlier delivery for one that may have been acked.
const MAX_UNACKED: usize = 4096;

pub(super) enum Update {
    Add(String),
    /// Removes the receipts `held` and `done` of this stem, and looks at no other.
    Remove(String),
    Release {
        stem: String,
        keeps: bool,
        is_redelivery: bool,
        has_sent: bool,
    },
    /// It is answered once Redis has all updates before it.
    Flush(oneshot::Sender<()>),
}

/// A session's side of its receipts.
#[derive(Default)]
pub(super) struct Updates {
    pub unsent: Mutex<VecDeque<Update>>,
    /// By holder, the receipts that each open delivery has added. A delivery stops being open when it
    /// ends, or is found to be taken. It is locked before `unsent`.
    pub open: Mutex<HashMap<String, Vec<String>>>,
    /// The holders of the latest deliveries with no id that have ended with no safe ack, oldest first.
    pub unacked: Mutex<VecDeque<String>>,
    /// The epoch of Redis whose receipts agree with `open`.
    pub repaired_epoch: AtomicU64,
    /// Wakes the sender when `unsent` stops being empty, or somebody waits for it.
    pub changed: Notify,
    pub liveness: Mutex<Liveness>,
    last_holder: AtomicU64,
    /// By the first character of a content: the content that was last found undecided, and when.
    matching: [AsyncMutex<Option<(String, Instant)>>; 32],
}

impl Updates {
    fn push(&self, update: Update) {
        let (is_awaited, mut unsent) = (matches!(update, Update::Flush(_)), self.unsent.lock());
        if unsent.is_empty() || is_awaited {
            self.changed.notify_one();
        }
        unsent.push_back(update);
    }
}

/// What all receipts of one delivery begin with.
#[derive(Clone, Debug)]
pub(crate) struct ReceiptName {
    /// A digest of the queue and the lineage's content, a space, and the lineage's id.
    pub(super) lineage: String,
    /// When the message first arrived, in milliseconds on Redis's clock. It is never later than that.
    time: u64,
    pub(super) holder: String,
    /// The message is its producer's, or stands in for that.
    is_first: bool,
    /// Another message of the lineage may exist, and may have committed.
    pub(super) may_be_repeat: bool,
}

impl ReceiptName {
    pub(super) fn stem(&self) -> String {
        let origin = if self.is_first { "first" } else { "copy" };
        format!("{} {} {} {origin}", self.lineage, self.time, self.holder)
    }

    pub fn lineage(&self) -> &str {
        &self.lineage
    }

    pub fn lineage_id(&self) -> &str {
        self.lineage.split_once(' ').map_or("", |(_, id)| id)
    }

    /// The stem of this delivery's receipt for a follow-up that it sends to `queue`.
    pub fn stem_for_follow_up(&self, queue: &str, lineage: &Lineage) -> String {
        Self { lineage: lineage_in(queue, lineage), is_first: false, ..self.clone() }.stem()
    }
}

/// Equal messages on two queues are two jobs.
fn lineage_in(queue: &str, lineage: &Lineage) -> String {
    let content = digest(&[queue.as_bytes(), lineage.content.as_bytes()]);
    [&content[..NAME_LENGTH], " ", &lineage.id].concat()
}

/// What Redis needs to know of a redelivered message to match it with its earlier delivery.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct MatchRules {
    /// Equal messages are one job.
    pub has_id: bool,
    /// The job's record and the lock on its id keep it apart from a delivery that is still live.
    pub is_remembered: bool,
    /// No other session holds deliveries of the queue.
    pub is_only_consumer: bool,
    /// The job waits while Redis has lost data, which may include its earlier receipts.
    pub needs_state: bool,
}

pub(crate) enum Match {
    /// The receipt has the lineage of the earlier delivery now, or keeps its own if there was none.
    Found,
    /// Either this message or an equal one has had an effect. The outputs are those of that commit.
    MaybeDone(Outputs),
    /// A live replica holds an equal message, which may be this one; or Redis may lack receipts.
    Undecided,
}

/// Something other than a commit that a delivery is about to do, once Redis has its receipt.
#[must_use = "an effect must wait for `Store::confirm_effects`"]
pub(crate) struct Effect {
    holder: String,
    /// As [`MatchRules::needs_state`]. The receipt would be gone once lost data is put back.
    pub needs_state: bool,
}

/// The receipts of one delivery. Dropping it notes that the delivery has ended with no safe ack.
pub(crate) struct Receipt {
    session: Arc<Session>,
    name: ReceiptName,
    rules: MatchRules,
    arrived: Instant,
    is_redelivery: bool,
    may_have_receipts: bool,
    /// When it was first found undecided.
    undecided_since: u64,
    is_released: bool,
}

impl Store {
    /// The receipts of a delivery from `queue` that has just arrived. If its lineage is unmatched, it has
    /// none until it is matched.
    pub fn receipt(
        &self,
        queue: &str,
        lineage: &Lineage,
        channel: u64,
        is_redelivered: bool,
        rules: MatchRules,
    ) -> Receipt {
        let session = self.0.session.clone();
        let serial = session.receipts.last_holder.fetch_add(1, Ordering::Relaxed);
        let name = ReceiptName {
            lineage: lineage_in(queue, lineage),
            time: session.durability.borrow().seen.token / 1000,
            holder: format!("{}.{channel:x}.{serial:x}", session.id),
            is_first: !lineage.is_copy || lineage.is_unmatched,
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
            is_released: false,
        };
        receipt.note_open(Vec::new());
        if !lineage.is_unmatched {
            receipt.add("held");
        }
        receipt
    }

    /// Waits until Redis and its replicas have all receipts that were added before. After an error
    /// they are still to be sent, and this may be called again.
    pub async fn flush_receipts(&self) -> Result<(), StoreError> {
        let session = &self.0.session;
        let (serial, (flushed, answer)) = (session.connected_serial()?, oneshot::channel());
        session.receipts.push(Update::Flush(flushed));
        tokio::select! {
            Ok(()) = answer => session.await_replicas(serial).await,
            error = session.until_replaced(serial) => Err(error),
        }
    }

    /// As [`Store::flush_receipts`], for deliveries that have just noted an effect. If this gives false,
    /// a redelivery has taken the place of one of them. That one must be handed back with no effect.
    pub async fn confirm_effects(&self, effects: &[Effect]) -> Result<bool, StoreError> {
        self.flush_receipts().await?;
        let open = self.0.session.receipts.open.lock();
        Ok(effects.iter().all(|effect| open.contains_key(&effect.holder)))
    }

    /// Looks for the earlier delivery of a message that has been redelivered. It is safe to repeat. This
    /// replica may have had that delivery, so [`Store::flush_receipts`] must come first.
    pub async fn match_redelivery(&self, receipt: &mut Receipt) -> Result<Match, StoreError> {
        #[derive(Serialize)]
        #[serde(tag = "verb", rename = "match_redelivery")]
        struct Request<'a> {
            content: &'a str,
            id: &'a str,
            holder: &'a str,
            since: u64,
            #[serde(flatten)]
            rules: MatchRules,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Matched {
            lineage: Option<String>,
            time: u64,
            is_maybe_done: bool,
            record: ByteBuf,
        }

        let (content, id) = receipt.name.lineage.split_once(' ').unwrap_or_default();
        // A match reads the receipts of all equal messages, so those are matched one at a time.
        let matching = &self.0.session.receipts.matching;
        let turn = &matching[usize::from(content.bytes().next().unwrap_or(0)) % matching.len()];
        let mut undecided = turn.lock().await;
        if undecided
            .as_ref()
            .is_some_and(|(last, at)| last == content && at.elapsed() < UNDECIDED_FOR)
        {
            return Ok(Match::Undecided);
        }
        let had_receipts = std::mem::replace(&mut receipt.may_have_receipts, true);
        let (holder, since, rules) = (&receipt.name.holder, receipt.undecided_since, receipt.rules);
        let matched: Matched =
            self.change_data(Request { content, id, holder, since, rules }).await?;
        let Some(lineage) = matched.lineage else {
            *undecided = Some((content.to_owned(), Instant::now()));
            (receipt.undecided_since, receipt.may_have_receipts) = (matched.time, had_receipts);
            return Ok(Match::Undecided);
        };
        (receipt.name.lineage, receipt.name.time) = (lineage, matched.time);
        let kind = if matched.is_maybe_done { "doubted" } else { "held" };
        receipt.note_open(vec![format!("{} {kind}", receipt.name.stem())]);
        if !matched.is_maybe_done {
            return Ok(Match::Found);
        }
        Ok(Match::MaybeDone(Outputs::from_record(&matched.record).unwrap_or_default()))
    }
}

impl Receipt {
    pub fn name(&self) -> &ReceiptName {
        &self.name
    }

    /// As [`MatchRules::is_remembered`].
    pub fn is_remembered(&self) -> bool {
        self.rules.is_remembered
    }

    fn add(&self, kind: &str) {
        let receipt = format!("{} {kind}", self.name.stem());
        let mut open = self.session.receipts.open.lock();
        open.get_mut(&self.name.holder).into_iter().for_each(|added| added.push(receipt.clone()));
        self.session.receipts.push(Update::Add(receipt));
    }

    fn note_open(&self, receipts: Vec<String>) {
        self.session.receipts.open.lock().insert(self.name.holder.clone(), receipts);
    }

    fn effect(&self) -> Effect {
        Effect { holder: self.name.holder.clone(), needs_state: self.rules.needs_state }
    }

    /// To be called before a copy is published.
    pub fn note_copy(&self) -> Effect {
        self.add("copied");
        self.effect()
    }

    /// To be called before the delivery is acked as a duplicate that no record has shown. Only a
    /// redelivered first message needs a receipt of that, as it may have been matched with an equal one.
    pub fn note_duplicate(&self) -> Option<Effect> {
        (self.name.is_first && self.name.may_be_repeat).then(|| {
            self.add("done");
            self.effect()
        })
    }

    /// Whether an equal message may have taken this delivery's place, and been dropped as its duplicate.
    /// Only handing this one back would then make up for that.
    pub fn may_be_taken(&self) -> bool {
        self.is_known_by_content()
            && self.may_have_receipts
            && self.session.receipts.liveness.lock().has_been_silent(self.arrived, Instant::now())
    }

    /// To be called before a delivery that `may_be_taken` is acked.
    pub fn note_still_held(&self) -> Effect {
        self.add("held");
        self.effect()
    }

    /// To be called before follow-ups are sent again, with the stems of their receipts.
    pub fn keep_follow_ups(&self, stems: Vec<String>) -> Effect {
        for stem in stems {
            self.session.receipts.push(Update::Add(format!("{stem} kept")));
        }
        self.effect()
    }

    /// Notes that the delivery will have no safe ack, so that its redelivery need not wait for it.
    pub fn note_ended(&self) {
        // A delivery that is not matched has no receipt, unless the answer to its match was lost.
        if self.may_have_receipts {
            self.add("ended");
            // The redelivery may reach another replica within a moment.
            self.session.receipts.push(Update::Flush(oneshot::channel().0));
        }
    }

    /// For a delivery from a queue of which no other session holds deliveries.
    pub fn assume_only_consumer(&mut self) {
        self.rules.is_only_consumer = true;
    }

    /// Only its content tells such a message from another job's.
    fn is_known_by_content(&self) -> bool {
        self.name.is_first && !self.rules.has_id
    }

    /// A function to call once the broker has received the delivery's ack, if that is worth a receipt.
    /// A redelivery that finds that receipt is more likely an equal message than this one.
    pub fn on_ack_received(&self) -> Option<impl FnOnce() + use<>> {
        self.is_known_by_content().then(|| {
            let (session, receipt) = (self.session.clone(), format!("{} acked", self.name.stem()));
            move || session.receipts.push(Update::Add(receipt))
        })
    }

    /// To be called once the delivery's ack is safe.
    pub fn release(mut self, release: Release) {
        self.is_released = true;
        let (updates, stem) = (&self.session.receipts, self.name.stem());
        // A repair that came between these two steps would add the receipts again, or end them.
        let mut open = updates.open.lock();
        open.remove(&self.name.holder);
        match release {
            Release::Done if !self.name.may_be_repeat && !self.is_known_by_content() => {
                updates.push(Update::Remove(stem))
            }
            _ => {
                let keeps = matches!(release, Release::Keep);
                let has_sent =
                    matches!(&release, Release::Sent { follow_ups } if !follow_ups.is_empty());
                updates.push(Update::Release {
                    stem,
                    keeps,
                    is_redelivery: self.is_redelivery,
                    has_sent,
                });
            }
        }
        if let Release::Sent { follow_ups } = release {
            for stem in follow_ups {
                updates.push(Update::Release {
                    stem,
                    keeps: false,
                    is_redelivery: false,
                    has_sent: false,
                });
            }
        }
    }
}

/// What a delivery has left behind.
pub(crate) enum Release {
    /// Its job has committed, and has no outputs.
    Done,
    /// Whatever it has sent was sent once. These are the stems of its receipts for follow-ups.
    Sent { follow_ups: Vec<String> },
    /// A further message of its lineage may come at any time, so the job's commit stays known.
    Keep,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        if !self.is_released {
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
