//! A session's open deliveries, and the queue of receipt changes that Redis has yet to get.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, Notify, oneshot};
use tokio::time::Instant;

use super::liveness::Liveness;

/// A change to the receipts in Redis.
pub(in crate::store) enum ReceiptUpdate {
    Add(String),
    /// Removes the receipts `held` and `done` of this stem, and looks at no other.
    Remove(String),
    /// Ends the receipts of a delivery whose ack is safe, by the rules of `release` in `receipts.lua`.
    Release {
        stem: String,
        keeps: bool,
        is_redelivery: bool,
        has_sent: bool,
    },
    /// The sender is answered once Redis has all earlier updates.
    Flush(oneshot::Sender<()>),
}

/// What a session knows of its own receipts, and the updates that it has yet to send.
#[derive(Default)]
pub(in crate::store) struct SessionReceipts {
    pub unsent: Mutex<VecDeque<ReceiptUpdate>>,
    /// The receipts that each open delivery has added, by holder. A delivery stops being open when it
    /// ends, or is found to be taken. Lock this before `unsent`.
    pub open: Mutex<HashMap<String, Vec<String>>>,
    /// The holders of the latest deliveries with no id that have ended with no safe ack, oldest first.
    pub unacked: Mutex<VecDeque<String>>,
    /// The epoch of Redis whose receipts agree with `open`.
    pub repaired_epoch: AtomicU64,
    /// This wakes the lock client when `unsent` stops being empty, or when somebody waits for a flush.
    pub changed: Notify,
    pub liveness: Mutex<Liveness>,
    /// The serial of the next holder.
    pub next_holder: AtomicU64,
    /// Each lock serves the content digests with certain first characters. It holds the content whose
    /// match was last undecided, and the time of that match.
    pub matching: [AsyncMutex<Option<(String, Instant)>>; 32],
}

impl SessionReceipts {
    pub fn push(&self, update: ReceiptUpdate) {
        let is_awaited = matches!(update, ReceiptUpdate::Flush(_));
        let mut unsent = self.unsent.lock();
        if unsent.is_empty() || is_awaited {
            self.changed.notify_one();
        }
        unsent.push_back(update);
    }
}
