//! The sequencer's publishes, which forward jobs to the replicas or move them to an overflow queue, the
//! waiting queue or the parked queue. A destination `to` of `None` is the
//! queue that the replicas consume.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{FinishedTask, MAX_MESSAGES_PER_CALL, RETRY_PAUSE, Sequencer, outbox_of};
use crate::broker::{BrokerError, Delivery};
use crate::job::{Place, SequencerSource};
use crate::store::{PendingEffect, Receipt};
use crate::worker::order::context::SequencerContext;
use crate::worker::order::held_messages::{MessageId, NO_PLACE, TICK};
use crate::worker::unsettled::HELD_UP_AFTER;

/// How many publishes of forwarded jobs may be under way at once. The other outboxes have one at a time, so
/// that waiting jobs keep their order.
const MAX_PUBLISHES: usize = 4;

/// Why copies were not published.
struct PublishFailure {
    cause: String,
    /// The broker may have the copies all the same.
    may_have_published: bool,
}

/// How a publish from one outbox has ended. There is a `failure` if any of its copies has `failed`.
pub(super) struct EndedPublish {
    to: Option<SequencerSource>,
    confirmed: Vec<MessageId>,
    failed: Vec<MessageId>,
    failure: Option<PublishFailure>,
}

/// The messages whose copies go to one queue.
#[derive(Default)]
pub(super) struct Outbox {
    /// The messages that are in no publish yet.
    pub ids: VecDeque<MessageId>,
    /// How many publishes are under way.
    publishes: usize,
    /// How many messages those publishes have.
    publishing: usize,
    /// Since when no publish has succeeded, while there is something to publish.
    waiting_since: Option<Instant>,
    failure: Option<PublishFailure>,
}

impl Outbox {
    fn begin_publish(&mut self) -> Vec<MessageId> {
        let count = self.ids.len().min(MAX_MESSAGES_PER_CALL);
        self.publishes += 1;
        self.publishing += count;
        self.waiting_since.get_or_insert_with(Instant::now);
        self.ids.drain(..count).collect()
    }

    /// Notes the end of a publish. Its `failed` messages are the first to be tried again.
    fn note_end(
        &mut self,
        confirmed: usize,
        failed: Vec<MessageId>,
        failure: Option<PublishFailure>,
    ) {
        self.publishes -= 1;
        self.publishing -= confirmed + failed.len();
        failed.into_iter().rev().for_each(|id| self.ids.push_front(id));
        if failure.is_none() {
            self.waiting_since = (self.publishes > 0).then(Instant::now);
        }
        self.failure = failure;
    }

    fn is_blocked(&self) -> bool {
        self.waiting_since.is_some_and(|since| since.elapsed() >= HELD_UP_AFTER)
    }
}

async fn publish(
    context: &SequencerContext,
    to: Option<SequencerSource>,
    ids: Vec<MessageId>,
    copies: Vec<(Arc<Delivery>, Option<Place>)>,
    effects: Vec<PendingEffect>,
) -> FinishedTask {
    if let Some(store) = &context.shared.store {
        // An effect is the publishing of one copy, which must wait until Redis has the receipt `copied` of the original
        // delivery, if that keeps receipts. `Ok(false)` says that a redelivery has replaced one of the deliveries.
        // `waits_for_data` says that Redis may have lost data, whose restoring would erase the receipts.
        match store.confirm_effects(&effects).await {
            Ok(true) if !context.waits_for_data() => {}
            Ok(false) => return FinishedTask::ReceiptTakenOver,
            Ok(true) | Err(_) => {
                sleep(RETRY_PAUSE).await;
                let cause = "Redis cannot store their receipts".to_owned();
                let failure = Some(PublishFailure { cause, may_have_published: false });
                return FinishedTask::Published(EndedPublish {
                    to,
                    confirmed: Vec::new(),
                    failed: ids,
                    failure,
                });
            }
        }
    }
    let Err(error) = context.shared.broker.forward_ordered_jobs(context.name(), to, &copies).await
    else {
        return FinishedTask::Published(EndedPublish {
            to,
            confirmed: ids,
            failed: Vec::new(),
            failure: None,
        });
    };
    warn!(queue = context.name(), "the sequencer cannot publish, so jobs wait: {error}");
    // The failed copies are tried again once this task ends, so it pauses for a second.
    sleep(4 * TICK).await;
    let has_failed = |at: usize| match &error {
        BrokerError::Refused { indexes } | BrokerError::TooLarge { indexes, .. } => {
            indexes.contains(&at)
        }
        _ => true,
    };
    let part = |failed: bool| {
        let chosen = ids.iter().enumerate().filter(|&(at, _)| has_failed(at) == failed);
        chosen.map(|(_, &id)| id).collect()
    };
    let failure = Some(PublishFailure {
        cause: error.to_string(),
        may_have_published: error.may_have_published(),
    });
    let (confirmed, failed) = (part(false), part(true));
    FinishedTask::Published(EndedPublish { to, confirmed, failed, failure })
}

impl Sequencer<'_> {
    pub(super) fn on_publish_ended(&mut self, publish: EndedPublish) {
        let EndedPublish { to, confirmed, failed, failure } = publish;
        if failure.as_ref().is_some_and(|failure| failure.may_have_published) {
            for &id in &failed {
                self.messages.entry(id).and_modify(|message| message.may_be_sent_twice = true);
            }
        }
        self.outboxes[outbox_of(to)].note_end(confirmed.len(), failed, failure);
        if let Some(source) = to {
            self.held.note_source_may_have_messages(source);
            self.context.metrics.moves.inc_by(confirmed.len() as u64);
        }
        for id in confirmed {
            self.note_move(id, to);
        }
    }

    /// Shows in the metrics, in readiness and in Redis whether copies are held up. Redis learns it from
    /// `step`, which is what the sequencer's next call will tell it.
    pub(super) fn report_blocked_copies(&mut self) {
        let blocked = self.outboxes.iter().filter(|outbox| outbox.is_blocked());
        let jobs = blocked.clone().map(|outbox| outbox.publishing + outbox.ids.len()).sum();
        let cause = match blocked.filter_map(|outbox| outbox.failure.as_ref()).next() {
            _ if self.context.shared.broker.is_blocked() => BrokerError::Blocked.to_string(),
            Some(failure) => failure.cause.clone(),
            None => BrokerError::TimedOut.to_string(),
        };
        if jobs == 0 {
            self.context.status().clear_failure();
        } else {
            self.context.status().note_failure(cause);
        }
        self.step.is_blocked = self.outboxes[outbox_of(None)].is_blocked();
        self.set_blocked(jobs);
    }

    pub(super) fn set_blocked(&mut self, jobs: usize) {
        let gauge = &self.context.shared.metrics.queues[self.context.name()].unsettled;
        gauge.add(jobs as i64 - std::mem::replace(&mut self.blocked_jobs, jobs) as i64);
    }

    pub(super) fn start_publishes(&mut self) {
        for to in [None].into_iter().chain(self.held.sources().map(Some)) {
            let outbox = &mut self.outboxes[outbox_of(to)];
            // A queue that has a sequencer only for `debounce` is not `is_ordered`. Its jobs have no
            // place, so they keep the queue's order only if they are published in it.
            let most = if to.is_none() && self.is_ordered { MAX_PUBLISHES } else { 1 };
            while !outbox.ids.is_empty() && outbox.publishes < most {
                let ids = outbox.begin_publish();
                let copy = |id: &MessageId| {
                    let place = (id.place != NO_PLACE).then_some(id.place);
                    (self.messages[id].delivery.clone(), place)
                };
                let copies = ids.iter().map(copy).collect();
                let receipts = ids.iter().filter_map(|id| self.messages[id].receipt.as_ref());
                let effects = receipts.map(Receipt::note_copy).collect();
                self.tasks.push(publish(self.context, to, ids, copies, effects).boxed());
            }
        }
    }
}
