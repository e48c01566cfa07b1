//! How a message leaves the sequencer: it is copied to another queue or run in this replica, Redis is told of that
//! *move*, and only then is it acked.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;

use super::{FinishedTask, SequencedMessage, Sequencer, outbox_of};
use crate::broker::AckWatcher;
use crate::job::SequencerSource;
use crate::store::{MessageMove, Receipt, ReceiptRelease};
use crate::worker::event::{JobEvent, LocalDelivery};
use crate::worker::order::held_messages::{Action, MessageId, NO_PLACE};
use crate::worker::receipts;
use crate::worker::series::{QUICK_JOB, SeriesHandle, SeriesId};

impl Sequencer<'_> {
    /// Finds a series for a job that has its turn, if it is to get a *local delivery*: it then runs in this replica,
    /// which spares it the trip through the broker. That is so for a job of a type that this replica alone keeps up
    /// with, and on a few keys for the job after a quick one.
    fn series_for(
        &mut self,
        id: MessageId,
        previous_job_took: Option<Duration>,
    ) -> Option<SeriesHandle> {
        let SequencedMessage { summary, has_come_back, .. } = self.messages.get(&id)?;
        let is_fast = !has_come_back && summary.job_type.as_ref()?.is_fast.load(Ordering::Relaxed);
        if !summary.may_run_locally || !is_fast && previous_job_took? >= QUICK_JOB {
            return None;
        }
        self.series.add_in_turn(id.place, summary.inflated_bytes, is_fast)
    }

    pub(super) fn carry_out(&mut self, id: MessageId, action: Action) {
        if let Action::Forward { previous_job_took } = action
            && let Some(series) = self.series_for(id, previous_job_took)
        {
            return self.deliver_locally(id, series);
        }
        if !self.messages.contains_key(&id) {
            return;
        }
        self.series.forget(id.place);
        match action {
            Action::Forward { .. } => self.outboxes[outbox_of(None)].ids.push_back(id),
            Action::Move(to) => self.outboxes[outbox_of(Some(to))].ids.push_back(id),
            Action::Drop => self.ack(id),
        }
    }

    /// Delivers the waiting jobs that can join a series.
    pub(super) fn extend_series(&mut self) {
        let now = self.now();
        for (id, series) in self.series.extend(|id| self.held.take_for_series(id, now)) {
            self.deliver_locally(id, series);
        }
        self.pending_updates.status_requests.extend(self.series.take_to_ask_again());
    }

    fn deliver_locally(&mut self, id: MessageId, series: SeriesHandle) {
        let Some(message) = self.messages.get_mut(&id) else { return };
        let ((delivery, settling), series_id) =
            (message.delivery.local_delivery(id.place), series.id);
        self.context.events.send(JobEvent::DeliveredLocally(Box::new(LocalDelivery {
            queue: self.context.queue,
            delivery,
            bytes: message.summary.inflated_bytes,
            decoded: message.decoded.take(),
            receipt: message.receipt.as_mut().map(Receipt::make_twin),
            series,
        })));
        let finished =
            move |watchers| FinishedTask::LocalDeliveryEnded { id, series: series_id, watchers };
        self.tasks.push(settling.map(finished).boxed());
    }

    /// A local delivery that has ended with no ack has no `watchers`. Its job is forwarded once it has its turn.
    pub(super) fn on_local_delivery_ended(
        &mut self,
        id: MessageId,
        series: SeriesId,
        watchers: Option<Vec<AckWatcher>>,
    ) {
        let Some(message) = self.messages.get_mut(&id) else { return };
        self.series.note_ended(series, message.summary.inflated_bytes);
        if watchers.is_some() {
            message.local_watchers = watchers;
            self.note_move(id, None);
        } else {
            message.has_come_back = true;
            self.held.wait_again(id);
            self.pending_updates.status_requests.push_back(id);
        }
    }

    /// Has the next call to Redis tell of a message's move `to` a queue, or with `None` to the replicas. A message
    /// with no place is acked at once.
    pub(super) fn note_move(&mut self, id: MessageId, to: Option<SequencerSource>) {
        match self.messages.get(&id) {
            Some(message) if id.place != NO_PLACE => {
                let moved = MessageMove { place: id.place, from: message.source, to };
                self.pending_updates.moves.push((id, moved));
            }
            _ => self.ack(id),
        }
    }

    pub(super) fn ack(&mut self, id: MessageId) {
        self.held.release(id);
        if let Some(message) = self.messages.remove(&id)
            && let Some(mut delivery) = Arc::into_inner(message.delivery)
        {
            if let Some(watchers) = message.local_watchers {
                // One of these has the twin of the receipt, and releases it.
                delivery.add_watchers(watchers);
                return delivery.ack();
            }
            // A publish that failed and was repeated may have left two copies. Redis remembers a lineage's commit while
            // that has any receipt, so ours then stays until it expires, and makes a duplicate of the second copy.
            let release = if message.may_be_sent_twice {
                ReceiptRelease::Keep
            } else {
                ReceiptRelease::Sent { follow_ups: Vec::new() }
            };
            receipts::ack(delivery, message.receipt, release);
        }
    }
}
