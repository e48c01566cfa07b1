//! The text by which a receipt names its lineage and its delivery.

use crate::job::{Lineage, digest};
use crate::store::records::record::NAME_LENGTH;

/// The parts of a *stem*, which is the text that all receipts of one delivery begin with.
#[derive(Clone, Debug)]
pub(crate) struct ReceiptName {
    /// A digest of the queue and the lineage's content, a space, and the lineage's id.
    pub(in crate::store) lineage: String,
    /// A lower bound on when the message first arrived, in milliseconds on Redis's clock. Matching a redelivery
    /// compares these times, and old receipts expire by them.
    pub(super) time: u64,
    /// The name of this one delivery, made of its session, its channel and a serial number.
    pub(in crate::store) holder: String,
    /// The message is as its producer sent it. A copy of such a message also counts as first if it was made of a
    /// redelivery that was not yet matched with its earlier delivery, as it must be matched in that one's stead.
    pub(super) is_first: bool,
    /// Another message of the lineage may exist, and may have committed.
    pub(in crate::store) may_be_repeat: bool,
}

impl ReceiptName {
    pub(in crate::store) fn stem(&self) -> String {
        let first_or_copy = if self.is_first { "first" } else { "copy" };
        format!("{} {} {} {first_or_copy}", self.lineage, self.time, self.holder)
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

/// A lineage as receipts name it. The name depends on the queue, as equal messages on two queues are
/// two jobs.
pub(super) fn lineage_in(queue: &str, lineage: &Lineage) -> String {
    let content = digest(&[queue.as_bytes(), lineage.content_digest.as_bytes()]);
    [&content[..NAME_LENGTH], " ", &lineage.id].concat()
}
