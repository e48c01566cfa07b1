//! A session's open deliveries, and the queue of receipt changes that Redis has yet to get.
//!
//! A receipt's *holder* names one delivery, and its *stem* is the text that all receipts of that delivery begin with.
//! A delivery is *taken* once a redelivery has replaced it. The *lock client* is the task that calls the lock table.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, Notify, oneshot};
use tokio::time::Instant;

use super::liveness::Liveness;

/// A change to the receipts in Redis.
pub(in crate::store) enum ReceiptUpdate {
    Add(String),
    /// Removes the receipts `held` (the delivery has arrived) and `done` (its job has committed) of this stem,
    /// and looks at no other.
    Remove(String),
    /// Ends the receipts of a delivery whose ack is safe, by the rules of `release` in `receipts.lua`.
    Release {
        stem: String,
        /// A further message of the lineage may come at any time, so the job's commit must stay known.
        keeps_commit: bool,
        /// The delivery is a redelivery, so its release may also end the receipts of the deliveries that it
        /// repeats.
        is_redelivery: bool,
        /// The delivery has sent follow-ups. Its receipts for them go now, so a follow-up that was sent again would
        /// pass for new. Redis therefore marks the commit's outputs as sent, and no duplicate sends them.
        has_sent_follow_ups: bool,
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
    /// A failover can undo a release, and so bring back the receipts of a delivery whose ack was safe. The repair marks
    /// deliveries that are over as `acked`, so that an equal redelivery with no id is maybe done and not a duplicate.
    /// It leaves these out, as they were never released.
    pub unacked: Mutex<VecDeque<String>>,
    /// The epoch of Redis whose receipts agree with `open`.
    pub repaired_epoch: AtomicU64,
    /// This wakes the lock client when `unsent` stops being empty, or when somebody waits for a flush.
    pub changed: Notify,
    /// This tells whether other replicas may have taken this session's deliveries.
    pub liveness: Mutex<Liveness>,
    /// The serial of the next holder.
    pub next_holder: AtomicU64,
    /// These locks make equal redeliveries take turns at being *matched* with their earlier deliveries. The first
    /// character of a message's content digest picks the lock. Redis leaves a match undecided while the earlier
    /// delivery's replica may be alive. The lock holds the digest and the time of the last such answer, so that
    /// equal messages do not all ask again at once.
    pub matching: [AsyncMutex<Option<(String, Instant)>>; 32],
}

impl SessionReceipts {
    pub fn push(&self, update: ReceiptUpdate) {
        let is_flush = matches!(update, ReceiptUpdate::Flush(_));
        let mut unsent = self.unsent.lock();
        if unsent.is_empty() || is_flush {
            self.changed.notify_one();
        }
        unsent.push_back(update);
    }
}
