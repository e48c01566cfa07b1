//! Repairs a session's receipts once Redis has begun a new epoch.
//!
//! A failover, or data that is put back, can undo any recent update of a receipt. Redis would then lack
//! deliveries that are still open, or take some for open that have ended, and a redelivery would run
//! again or wait for ever. Only the session knows which of its deliveries are open.
//!
//! A receipt is the text `<content> <id> <time> <holder> <first|copy> <kind>`, and its *stem* is all but
//! the kind. `<content>` is a digest of the queue and the message's content, and `<id>` is the lineage's id, not the
//! job's. `<time>` is when the message first arrived, or earlier, in milliseconds on Redis's clock.
//!
//! The *holder* names one delivery, and begins with its session's id and a dot. `first` marks a
//! message as its producer sent it. The kind `held` says that the delivery has arrived, `done` that its job has
//! committed, `ended` that it is over with no safe ack, and `acked` that the broker has received its ack, which may
//! not be safe yet. When a delivery is released after its safe ack, or a redelivery takes its place, those receipts are
//! removed. It may then leave `settled` to say that its job has committed, and `kept` so that Redis does not forget
//! that commit while another copy of the message may still come, as after a publish that was repeated. Neither makes a
//! delivery count as open, so neither needs a repair.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;

use redis::aio::MultiplexedConnection;

use super::updates::ReceiptUpdate;
use crate::store::error::StoreError;
use crate::store::session::Session;

const SCAN_STEP: usize = 1000;

impl Session {
    /// If the epoch has changed, queues the repairs ahead of the unsent updates, for the lock client's next calls. This
    /// must run before a new connection is shared, so that a flush on it waits for the repairs. A call that follows no
    /// flush may still see the unrepaired receipts.
    pub(in crate::store) async fn queue_receipt_repairs(
        &self,
        connection: &mut MultiplexedConnection,
    ) -> Result<(), StoreError> {
        let (updates, epoch) = (&self.receipts, self.durability.borrow().epoch());
        let earlier = updates.repaired_epoch.load(Ordering::Relaxed);
        // An epoch of 0 means that this is the session's first connection.
        if earlier != 0 && earlier != epoch {
            let stored = self.read_own_receipts(connection).await?;
            let open = updates.open.lock();
            let unacked = updates.unacked.lock().iter().cloned().collect();
            let mut unsent = updates.unsent.lock();
            for receipt in repairs(&stored, &open, &unacked, unsent.make_contiguous()) {
                unsent.push_front(ReceiptUpdate::Add(receipt));
            }
            updates.changed.notify_one();
        }
        updates.repaired_epoch.store(epoch, Ordering::Relaxed);
        Ok(())
    }

    async fn read_own_receipts(
        &self,
        connection: &mut MultiplexedConnection,
    ) -> Result<Vec<String>, StoreError> {
        let (key, pattern) = (format!("{}receipts", self.prefix), format!("* {}.*", self.id));
        let (mut cursor, mut receipts) = (0_u64, Vec::new());
        loop {
            let mut scan = redis::cmd("ZSCAN");
            scan.arg((&key, cursor, "MATCH", &pattern, "COUNT", SCAN_STEP));
            let page: Vec<(String, f64)>;
            (cursor, page) = scan.query_async(connection).await?;
            receipts.extend(page.into_iter().map(|(receipt, _)| receipt));
            if cursor == 0 {
                return Ok(receipts);
            }
        }
    }
}

/// Returns the receipts to add. `stored` has the session's receipts in Redis, `open` the receipts of
/// each open delivery by holder, `unacked` the holders that are known to have had no safe ack, and
/// `unsent` the updates that are still to be sent.
fn repairs(
    stored: &[String],
    open: &HashMap<String, Vec<String>>,
    unacked: &HashSet<String>,
    unsent: &[ReceiptUpdate],
) -> Vec<String> {
    let mut ended: HashSet<&str> =
        stored.iter().filter_map(|receipt| receipt.strip_suffix(" ended")).collect();
    ended.extend(unsent.iter().filter_map(|update| match update {
        ReceiptUpdate::Add(receipt) => receipt.strip_suffix(" ended"),
        ReceiptUpdate::Remove(stem) | ReceiptUpdate::Release { stem, .. } => Some(stem.as_str()),
        ReceiptUpdate::Flush(_) => None,
    }));
    let mut repairs: Vec<String> = open.values().flatten().cloned().collect();
    for (stem, kind) in stored.iter().filter_map(|receipt| receipt.rsplit_once(' ')) {
        // Only a first message is matched with its earlier deliveries, so a copy's need not be ended.
        let holder = stem.strip_suffix(" first").and_then(|rest| rest.rsplit(' ').next());
        if let Some(holder) = holder.filter(|&holder| !open.contains_key(holder))
            && !["settled", "kept"].contains(&kind)
            && ended.insert(stem)
        {
            repairs.push(format!("{stem} ended"));
            // The update that was lost may have been a release, which follows a safe ack. As that is not certain, the
            // receipts stay, and `acked` makes a redelivery with no id `maybe_done` instead of a duplicate.
            repairs.extend((!unacked.contains(holder)).then(|| format!("{stem} acked")));
        }
    }
    repairs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_deliveries_get_their_receipts_back_and_all_others_end() {
        let stored = [
            "c open 1 s.1.1 first done",
            "c over 1 s.1.2 first done",
            "c over 1 s.1.2 first held",
            "c ended 1 s.1.3 first held",
            "c ended 1 s.1.3 first ended",
            "c released 1 s.1.4 first done",
            "c settled 1 s.1.5 first settled",
            "c unacked 1 s.1.6 first done",
            "f 0 1 s.1.2 copy held",
        ];
        let open = [("s.1.1".to_owned(), vec!["c open 1 s.1.1 first held".to_owned()])].into();
        let unsent = [ReceiptUpdate::Remove("c released 1 s.1.4 first".to_owned())];
        assert_eq!(
            repairs(&stored.map(str::to_owned), &open, &["s.1.6".to_owned()].into(), &unsent),
            [
                "c open 1 s.1.1 first held",
                "c over 1 s.1.2 first ended",
                "c over 1 s.1.2 first acked",
                "c unacked 1 s.1.6 first ended"
            ]
        );
    }
}
