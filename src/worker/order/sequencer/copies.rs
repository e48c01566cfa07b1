//! The sequencer's publishes, which copy messages to the replicas' queue or to where they wait.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{FinishedTask, MAX_TOGETHER, RETRY_PAUSE, Sequencer, outbox_of};
use crate::broker::{BrokerError, Delivery};
use crate::job::{Place, SequencerSource};
use crate::store::{PendingEffect, Receipt};
use crate::worker::order::context::SequencerContext;
use crate::worker::order::held_messages::{TICK, Ticket};
use crate::worker::unsettled::HELD_UP_AFTER;

/// How many publishes of jobs that have their turn are under way at once. Those that wait keep their order.
const MAX_PUBLISHES: usize = 4;

/// Why copies were not published.
pub(super) struct PublishFailure {
    cause: String,
    /// The broker may have them all the same.
    pub leaves_doubt: bool,
}

/// The messages whose copies go to one queue.
#[derive(Default)]
pub(super) struct Outbox {
    /// Those that are in no publish yet.
    pub tickets: VecDeque<Ticket>,
    /// How many publishes are under way, and how many messages they have.
    publishes: usize,
    publishing: usize,
    /// Since when no publish has succeeded, while there is something to publish.
    waiting_since: Option<Instant>,
    failure: Option<PublishFailure>,
}

impl Outbox {
    fn begin_publish(&mut self) -> Vec<Ticket> {
        let count = self.tickets.len().min(MAX_TOGETHER);
        (self.publishes, self.publishing) = (self.publishes + 1, self.publishing + count);
        self.waiting_since.get_or_insert_with(Instant::now);
        self.tickets.drain(..count).collect()
    }

    /// The `failed` ones are tried again first.
    pub fn note_end(
        &mut self,
        confirmed: usize,
        failed: Vec<Ticket>,
        failure: Option<PublishFailure>,
    ) {
        self.publishes -= 1;
        self.publishing -= confirmed + failed.len();
        failed.into_iter().rev().for_each(|ticket| self.tickets.push_front(ticket));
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
    tickets: Vec<Ticket>,
    copies: Vec<(Arc<Delivery>, Option<Place>)>,
    effects: Vec<PendingEffect>,
) -> FinishedTask {
    if let Some(store) = &context.shared.store {
        match store.confirm_effects(&effects).await {
            Ok(true) if !context.waits_for_data() => {}
            Ok(false) => return FinishedTask::Taken,
            Ok(true) | Err(_) => {
                sleep(RETRY_PAUSE).await;
                let cause = "Redis cannot store their receipts".to_owned();
                let failure = Some(PublishFailure { cause, leaves_doubt: false });
                return FinishedTask::Published {
                    to,
                    confirmed: Vec::new(),
                    failed: tickets,
                    failure,
                };
            }
        }
    }
    let Err(error) = context.shared.broker.forward_ordered_jobs(context.name(), to, &copies).await
    else {
        return FinishedTask::Published {
            to,
            confirmed: tickets,
            failed: Vec::new(),
            failure: None,
        };
    };
    warn!(queue = context.name(), "the sequencer cannot publish, so jobs wait: {error}");
    sleep(4 * TICK).await;
    let has_failed = |at: usize| match &error {
        BrokerError::Refused { positions } | BrokerError::TooLarge { positions, .. } => {
            positions.contains(&at)
        }
        _ => true,
    };
    let part = |failed: bool| {
        let chosen = tickets.iter().enumerate().filter(|&(at, _)| has_failed(at) == failed);
        chosen.map(|(_, &ticket)| ticket).collect()
    };
    FinishedTask::Published {
        to,
        confirmed: part(false),
        failed: part(true),
        failure: Some(PublishFailure {
            cause: error.to_string(),
            leaves_doubt: error.may_have_published(),
        }),
    }
}

impl Sequencer<'_> {
    /// Shows in the metrics, in readiness and, by the next step, in Redis whether copies are held up.
    pub(super) fn report_blocked_copies(&mut self) {
        let blocked = self.outboxes.iter().filter(|outbox| outbox.is_blocked());
        let jobs = blocked.clone().map(|outbox| outbox.publishing + outbox.tickets.len()).sum();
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
        gauge.add(jobs as i64 - std::mem::replace(&mut self.blocked, jobs) as i64);
    }

    pub(super) fn start_publishes(&mut self) {
        for to in [None, Some(SequencerSource::Waiting), Some(SequencerSource::Parked)] {
            let outbox = &mut self.outboxes[outbox_of(to)];
            // Jobs that have no place keep the queue's order only if they are published in it.
            let most = if to.is_none() && self.is_ordered { MAX_PUBLISHES } else { 1 };
            while !outbox.tickets.is_empty() && outbox.publishes < most {
                let tickets = outbox.begin_publish();
                let copy = |ticket: &Ticket| {
                    (self.jobs[ticket].delivery.clone(), Some(ticket.0).filter(|&place| place > 0))
                };
                let copies = tickets.iter().map(copy).collect();
                let receipts =
                    tickets.iter().filter_map(|ticket| self.jobs[ticket].receipt.as_ref());
                let effects = receipts.map(Receipt::note_copy).collect();
                self.pending.push(publish(self.context, to, tickets, copies, effects).boxed());
            }
        }
    }
}
