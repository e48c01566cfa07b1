//! The sequencer's publishes, which copy messages to the replicas' queue or to where they wait.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::time::sleep;
use tracing::warn;

use super::{Finished, MOST_TOGETHER, RETRY_PAUSE, Term, outbox_of};
use crate::broker::{BrokerError, Delivery};
use crate::job::{Place, Source};
use crate::store::{Effect, Receipt};
use crate::worker::order::hand::{TICK, Ticket};
use crate::worker::order::post::Post;

/// How many publishes of jobs that have their turn are under way at once. Those that wait keep their order.
const MOST_PUBLISHES: usize = 4;

async fn publish(
    post: &Post,
    to: Option<Source>,
    tickets: Vec<Ticket>,
    copies: Vec<(Arc<Delivery>, Option<Place>)>,
    effects: Vec<Effect>,
) -> Finished {
    if let Some(store) = &post.shared.store {
        match store.confirm_effects(&effects).await {
            Ok(true) if !post.waits_for_data() => {}
            Ok(false) => return Finished::Taken,
            Ok(true) | Err(_) => {
                sleep(RETRY_PAUSE).await;
                let (confirmed, failed) = (Vec::new(), tickets);
                return Finished::Published { to, confirmed, failed, leaves_doubt: false };
            }
        }
    }
    let Err(error) = post.shared.broker.pass_on(post.name(), to, &copies).await else {
        return Finished::Published {
            to,
            confirmed: tickets,
            failed: Vec::new(),
            leaves_doubt: false,
        };
    };
    warn!(queue = post.name(), "the sequencer cannot publish, so jobs wait: {error}");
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
    Finished::Published {
        to,
        confirmed: part(false),
        failed: part(true),
        leaves_doubt: error.leaves_doubt(),
    }
}

impl Term<'_> {
    pub(super) fn start_publishes(&mut self) {
        for to in [None, Some(Source::Waiting), Some(Source::Parked)] {
            let outbox = &mut self.outboxes[outbox_of(to)];
            // Jobs that have no place keep the queue's order only if they are published in it.
            let most = if to.is_none() && self.is_ordered { MOST_PUBLISHES } else { 1 };
            while !outbox.tickets.is_empty() && outbox.publishes < most {
                outbox.publishes += 1;
                let tickets: Vec<_> =
                    outbox.tickets.drain(..outbox.tickets.len().min(MOST_TOGETHER)).collect();
                let copy = |ticket: &Ticket| {
                    (self.jobs[ticket].delivery.clone(), Some(ticket.0).filter(|&place| place > 0))
                };
                let copies = tickets.iter().map(copy).collect();
                let receipts =
                    tickets.iter().filter_map(|ticket| self.jobs[ticket].receipt.as_ref());
                let effects = receipts.map(Receipt::note_copy).collect();
                self.pending.push(publish(self.post, to, tickets, copies, effects).boxed());
            }
        }
    }
}
