//! The sequencer's part in `debounce`: having its debounced messages numbered and settled.
//!
//! A message's *number* tells which job of a burst is the last. The message is settled by deferring a copy that
//! has the number.
//!
//! Each message has a task of its own, but the messages of one debounce key are numbered in their order
//! and acked in it. So those that a crash leaves unacked are the latest, and the next sequencer can
//! number them again without changing the order.

use std::collections::HashMap;
use std::sync::Arc;

use tokio_util::sync::{CancellationToken, DropGuard};

use crate::broker::Delivery;
use crate::worker::debounce::numbering::{MessageSerial, give_number};
use crate::worker::outcome::Outcome;
use crate::worker::prepare::decoding::DecodedMessage;
use crate::worker::prepare::{check_redelivery, prepare};
use crate::worker::settle::settle;
use crate::worker::shared::Shared;

/// Settled messages are forgotten each time that this many have come.
const PRUNE_EVERY: u64 = 1024;

/// How far a message has come. Each token is cancelled once its step is over.
#[derive(Clone, Default)]
struct Progress {
    numbered: CancellationToken,
    settled: CancellationToken,
}

pub(super) struct DebouncedMessages {
    /// The term, and the count of its debounced messages so far. The count is not a message's number, which Redis
    /// gives. By the term and the count, Redis recognises a request for a number that is repeated or out of date.
    last_serial: MessageSerial,
    /// The progress of the latest message of each job name and debounce key.
    latest: HashMap<(String, String), Progress>,
    /// This is cancelled if a message is not acked, which ends the term. Only that has the message delivered again,
    /// unless it was rejected to the dead letters because its copy is too large.
    failed: CancellationToken,
    /// This is cancelled when the term has ended, and its channel has closed.
    term_ended: DropGuard,
}

impl DebouncedMessages {
    /// In the first term since a migration from format 1, redeliveries come in any order, so `give_number` lets them
    /// supersede no job.
    pub fn new(term: u64, is_first_term_since_migration: bool) -> Self {
        Self {
            last_serial: MessageSerial { term, is_first_term_since_migration, number: 0 },
            latest: HashMap::new(),
            failed: CancellationToken::new(),
            term_ended: CancellationToken::new().drop_guard(),
        }
    }

    /// Resolves once the sequencer's term must end. Cancel safe.
    pub async fn failure(&self) {
        self.failed.cancelled().await;
    }

    /// Numbers and settles a message of the producers' queue. It must be called in the queue's order.
    /// `key` is the job's name and its debounce key.
    pub fn spawn(
        &mut self,
        shared: &Arc<Shared>,
        queue: usize,
        key: (String, String),
        mut delivery: Delivery,
        decoded: DecodedMessage,
    ) {
        // A message that is neither acked nor rejected to the dead letters goes back only when the channel closes.
        // A nack would lose its order.
        delivery.leave_with_channel();
        self.last_serial.number += 1;
        let serial = self.last_serial;
        if serial.number.is_multiple_of(PRUNE_EVERY) {
            self.latest.retain(|_, progress| !progress.settled.is_cancelled());
        }
        let progress = Progress::default();
        let previous = self.latest.insert(key, progress.clone());
        let (numbered, settled) = (progress.numbered.drop_guard(), progress.settled.drop_guard());
        let (failed, term_ended) = (self.failed.clone(), self.term_ended.token().clone());
        let job = prepare(shared, queue, delivery, decoded);

        tokio::spawn(async move {
            // This gives a redelivered job an outcome if it must not go on, as when it has been crashing replicas.
            let mut job = check_redelivery(job).await;
            if let Some(previous) = &previous {
                previous.numbered.cancelled().await;
            }
            // The deferral that `give_number` returns is acked only once the key's previous message is settled.
            let ack_after = previous.as_ref().map(|previous| previous.settled.clone());
            let outcome = match job.outcome.take() {
                // An earlier message of the key may have been handed back with no number.
                _ if failed.is_cancelled() => Outcome::Requeued,
                Some(outcome) => outcome,
                None => give_number(&job, serial, ack_after).await.unwrap_or(Outcome::Requeued),
            };
            // No later message of the key may be numbered or acked before one that has not been.
            let end_term = || {
                failed.cancel();
                term_ended.cancelled()
            };
            if matches!(outcome, Outcome::Requeued) {
                end_term().await;
            }
            drop(numbered);
            // `settle` returns no label if the delivery was not acked.
            if settle(job, outcome).await.is_none() {
                end_term().await;
            }
            if let Some(previous) = &previous {
                previous.settled.cancelled().await;
            }
            drop(settled);
        });
    }
}
