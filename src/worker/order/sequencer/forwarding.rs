//! How a message leaves the sequencer: it is copied to another queue or run in this replica, Redis is told of that
//! *move*, and only then is it acked.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::{FinishedTask, SequencedMessage, Sequencer, outbox_of};
use crate::broker::AckWatcher;
use crate::decode::MAX_QUICK_BODY;
use crate::job::SequencerSource;
use crate::store::{MessageMove, ReceiptRelease};
use crate::worker::event::JobEvent;
use crate::worker::order::held_messages::{Action, MessageId, NO_PLACE};
use crate::worker::receipts;

/// The job after one that was this quick gets a *local delivery*: it runs in this replica, as forwarding it
/// through the broker would take longer than the job.
const QUICK_JOB: Duration = Duration::from_millis(25);
/// The most local deliveries at once. They are so few that the other replicas still get their share.
const MAX_LOCAL_DELIVERIES: usize = 16;

impl SequencedMessage {
    /// A local delivery runs again if this replica stops before the ack, so its job must be remembered.
    /// A redelivered message gets none, as it may be what crashed the last sequencer.
    fn may_run_locally(&self) -> bool {
        self.summary.is_remembered
            && !self.delivery.is_redelivered()
            && self.summary.inflated_bytes <= MAX_QUICK_BODY
    }
}

impl Sequencer<'_> {
    pub(super) fn carry_out(&mut self, id: MessageId, action: Action) {
        let Some(message) = self.messages.get_mut(&id) else { return };
        match action {
            Action::Forward { previous_job_took: Some(took) }
                if took < QUICK_JOB
                    && message.may_run_locally()
                    && self.local_deliveries < MAX_LOCAL_DELIVERIES =>
            {
                let (delivery, settling) = message.delivery.local_delivery(id.place);
                self.context.events.send(JobEvent::Delivered {
                    queue: self.context.queue,
                    delivery,
                    bytes: message.summary.inflated_bytes,
                    decoded: message.decoded.take(),
                });
                self.local_deliveries += 1;
                let finished = move |watchers| FinishedTask::LocalDeliveryEnded { id, watchers };
                self.tasks.push(settling.map(finished).boxed());
            }
            Action::Forward { .. } => self.outboxes[outbox_of(None)].ids.push_back(id),
            Action::Move(to) => self.outboxes[outbox_of(Some(to))].ids.push_back(id),
            Action::Drop => self.ack(id),
        }
    }

    /// A local delivery that has ended with no ack has no `watchers`, and its job is forwarded after all.
    pub(super) fn on_local_delivery_ended(
        &mut self,
        id: MessageId,
        watchers: Option<Vec<AckWatcher>>,
    ) {
        self.local_deliveries -= 1;
        if let Some(watchers) = watchers {
            self.messages.entry(id).and_modify(|message| message.watchers = watchers);
            self.note_move(id, None);
        } else {
            self.outboxes[outbox_of(None)].ids.push_back(id);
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
            delivery.add_watchers(message.watchers);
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
