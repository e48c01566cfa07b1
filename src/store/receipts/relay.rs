//! [`RelayReceipt`], which a replica holds for a message that it publishes from an outbox.
//!
//! Redis knows that a lineage has committed for as long as that lineage has any receipt. So while the relay's receipt
//! stays, a second sending of the message is found to be a duplicate.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use super::name::{ReceiptName, lineage_in};
use super::updates::ReceiptUpdate;
use crate::job::Lineage;
use crate::store::handle::Store;
use crate::store::session::Session;

/// A receipt that is dropped stays in Redis for a year.
pub(crate) struct RelayReceipt {
    session: Arc<Session>,
    stem: String,
}

impl Store {
    /// Adds the receipt for a message that is about to be published to `queue`, which `flush_receipts` then awaits. If this
    /// session adds it again with the same `created_at`, there is still only one.
    pub fn relay_receipt(
        &self,
        queue: &str,
        lineage: &Lineage,
        created_at: SystemTime,
    ) -> RelayReceipt {
        let session = self.0.session.clone();
        let name = ReceiptName {
            lineage: lineage_in(queue, lineage),
            time: created_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64,
            holder: format!("{}.outbox", session.id),
            is_first: false,
            may_be_repeat: true,
        };
        let stem = name.stem();
        session.receipts.push(ReceiptUpdate::Add(format!("{stem} copied")));
        RelayReceipt { session, stem }
    }
}

impl RelayReceipt {
    /// Removes the receipt. Call this only if the message has been published at most once so far.
    pub fn release(self) {
        self.session.receipts.push(ReceiptUpdate::Release {
            stem: self.stem,
            keeps_commit: false,
            is_redelivery: false,
            has_sent_follow_ups: false,
        });
    }
}
