//! Sends the session's receipt updates along with the calls of the worker's lock client.

use std::time::Duration;

use tokio::time::Instant;

use super::LockClient;
use crate::store::receipts::updates::ReceiptUpdate;
use crate::store::script::call::ScriptCall;
use crate::store::script::reply::ScriptReply;

const MAX_RECEIPT_UPDATES: usize = 1024;
/// Receipt updates that nobody waits for go with the next call, or after this long in a call of their
/// own.
const RECEIPT_LINGER: Duration = Duration::from_millis(2);

impl LockClient {
    pub(super) fn has_receipts(&self) -> bool {
        self.sends_receipts && !self.session().receipts.unsent.lock().is_empty()
    }

    /// Sets when the unsent updates get a call of their own. A `Flush` is urgent, as its sender waits until
    /// Redis has all earlier updates.
    pub(super) fn plan_receipts(&mut self) {
        let unsent = self.store.0.session.receipts.unsent.lock();
        let is_urgent = unsent.len() >= MAX_RECEIPT_UPDATES
            || unsent.iter().any(|update| matches!(update, ReceiptUpdate::Flush(_)));
        let due = Instant::now() + if is_urgent { Duration::ZERO } else { RECEIPT_LINGER };
        self.receipts_due =
            (!unsent.is_empty()).then(|| self.receipts_due.map_or(due, |old| old.min(due)));
    }

    pub(super) fn add_receipts(&mut self, call: &mut ScriptCall) {
        if self.sends_receipts {
            let mut unsent = self.store.0.session.receipts.unsent.lock();
            let count = unsent.len().min(MAX_RECEIPT_UPDATES);
            self.sent_receipts = unsent.drain(..count).collect();
            self.receipts_due = (!unsent.is_empty()).then(Instant::now);
            self.sent_receipts.iter().for_each(|update| call.update_receipts(update));
        }
    }

    /// Finishes the updates of a call. If the call got no reply, they are sent again before any newer
    /// ones.
    pub(super) fn end_receipts(&mut self, reply: Option<&ScriptReply>) {
        // A delivery that is taken has no receipts to track.
        for holder in reply.iter().flat_map(|reply| &reply.taken_holders) {
            self.session().receipts.open.lock().remove(holder);
        }
        for update in std::mem::take(&mut self.sent_receipts).into_iter().rev() {
            if reply.is_none() {
                self.session().receipts.unsent.lock().push_front(update);
                self.receipts_due = Some(Instant::now());
            } else if let ReceiptUpdate::Flush(flushed) = update {
                let _ = flushed.send(());
            }
        }
    }
}
