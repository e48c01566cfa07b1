//! Updates of receipts, which travel with the calls of the worker's requests.

use std::time::Duration;

use tokio::time::Instant;

use super::LockClient;
use crate::store::batch::Batch;
use crate::store::receipt::Update;
use crate::store::wire::Reply;

const MAX_RECEIPT_UPDATES: usize = 1024;
/// Updates of receipts that nobody waits for go with the next call, or after this long in one of their own.
const RECEIPT_LINGER: Duration = Duration::from_millis(2);

impl LockClient {
    pub(super) fn has_receipts(&self) -> bool {
        self.sends_receipts && !self.session().receipts.unsent.lock().is_empty()
    }

    pub(super) fn plan_receipts(&mut self) {
        let unsent = self.store.0.session.receipts.unsent.lock();
        let is_urgent = unsent.len() >= MAX_RECEIPT_UPDATES
            || unsent.iter().any(|update| matches!(update, Update::Flush(_)));
        let due = Instant::now() + if is_urgent { Duration::ZERO } else { RECEIPT_LINGER };
        self.receipts_due =
            (!unsent.is_empty()).then(|| self.receipts_due.map_or(due, |old| old.min(due)));
    }

    pub(super) fn add_receipts(&mut self, batch: &mut Batch) {
        if self.sends_receipts {
            let mut unsent = self.store.0.session.receipts.unsent.lock();
            let count = unsent.len().min(MAX_RECEIPT_UPDATES);
            self.sent_receipts = unsent.drain(..count).collect();
            self.receipts_due = (!unsent.is_empty()).then(Instant::now);
            self.sent_receipts.iter().for_each(|update| batch.update_receipts(update));
        }
    }

    /// Updates that got no reply are sent again, before any that have come since.
    pub(super) fn end_receipts(&mut self, reply: Option<&Reply>) {
        let has_run = reply.is_some();
        for holder in reply.iter().flat_map(|reply| &reply.taken_holders) {
            self.session().receipts.open.lock().remove(holder);
        }
        for update in std::mem::take(&mut self.sent_receipts).into_iter().rev() {
            match update {
                Update::Flush(flushed) if has_run => drop(flushed.send(())),
                _ if has_run => {}
                update => {
                    self.store.0.session.receipts.unsent.lock().push_front(update);
                    self.receipts_due = Some(Instant::now());
                }
            }
        }
    }
}
