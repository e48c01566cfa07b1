//! One round of a relay: it takes the outbox's oldest rows, publishes them in order, and deletes those that are sent.
//!
//! A round that fails after a publish leaves its rows to be sent again. Each sending of a row has the same lineage, and
//! the round holds a receipt of that lineage in Redis, which keeps the job's commit known however late the second
//! message comes. The receipt is released only once it is certain that no second message exists.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::targets::TargetFailure;
use super::{Relay, RelayError};
use crate::backoff::{Backoff, EarlierTries, retry};
use crate::broker::{BrokerError, RelayedMessage};
use crate::config::Config;
use crate::database::{DatabaseError, Outbox, OutboxFilter, OutboxRow, Round, RowFailure};
use crate::job::{Destination, random_id};
use crate::store::{RelayReceipt, StoreError};
use crate::worker::receipts::destination_has_receipts;

/// The outbox stands still for this long if a replica dies during its round.
const LEASE: Duration = Duration::from_secs(4);
const RENEWAL_PERIOD: Duration = Duration::from_secs(1);
const REDIS_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a row waits whose fault is its own, as when it is larger than the broker allows.
const ROW_PAUSE: Duration = Duration::from_secs(30);

/// A row of the round that can be read.
struct RoundEntry<'a> {
    row: &'a OutboxRow,
    message: RelayedMessage<'a>,
    /// The queue or the exchange that the message is published to.
    target: Destination,
    receipt: Option<RelayReceipt>,
    state: EntryState,
}

#[derive(Clone, PartialEq)]
enum EntryState {
    /// The message has not been published.
    Waiting,
    Sent,
    /// The broker has not taken the message. With `is_fault_of_row`, later messages for its target may pass it.
    Refused {
        error: String,
        is_fault_of_row: bool,
    },
    /// The broker may have taken the message.
    Unconfirmed {
        error: String,
    },
}

impl<'a> RoundEntry<'a> {
    fn new(row: &'a OutboxRow, config: &'a Config) -> Option<Self> {
        let message = row.message.as_ref().ok()?;
        let has_receipts = destination_has_receipts(config, &message.destination);
        let relayed =
            RelayedMessage { config, message, lineage: has_receipts.then_some(&row.lineage) };
        let queue = relayed.queue().map(|queue| Destination::Queue(queue.to_owned()));
        let target = queue.unwrap_or_else(|| message.destination.clone());
        let state = match relayed.check_task() {
            Ok(()) => EntryState::Waiting,
            Err(error) => EntryState::Refused { error, is_fault_of_row: true },
        };
        Some(Self { row, message: relayed, target, receipt: None, state })
    }

    fn failure(&self) -> Option<RowFailure<'_>> {
        match &self.state {
            EntryState::Waiting | EntryState::Sent => None,
            EntryState::Refused { error, is_fault_of_row } => {
                Some(failure_of(self.row, error, *is_fault_of_row))
            }
            EntryState::Unconfirmed { error } => {
                Some(RowFailure { may_have_been_sent: true, ..failure_of(self.row, error, false) })
            }
        }
    }
}

fn failure_of<'a>(row: &'a OutboxRow, error: &'a str, is_fault_of_row: bool) -> RowFailure<'a> {
    let retry_ms = is_fault_of_row.then_some(ROW_PAUSE.as_millis() as u64);
    RowFailure {
        destination: &row.destination,
        number: row.number,
        error,
        may_have_been_sent: false,
        retry_ms,
    }
}

async fn keep_renewing(outbox: &Outbox<'_>, round: &Round<'_>) -> Infallible {
    loop {
        sleep(RENEWAL_PERIOD).await;
        // A round that has lost its lease finds that out as it ends.
        let _ = outbox.renew_round(round).await;
    }
}

impl Relay {
    /// Returns how many rows the round has taken, which is none while another replica's round is under way.
    pub(super) async fn run_round(&mut self, filter: &OutboxFilter) -> Result<usize, RelayError> {
        let (shared, session, relay) =
            (self.shared.clone(), self.session.clone(), self.identity.clone());
        // A replica that cannot publish must not keep the others from the lease.
        shared.broker.check_publishing().await?;
        let (outbox, config) = (session.database.outbox(), shared.config());
        let round = Round { name: random_id(), relay: &relay, lease: LEASE };
        let rows = outbox.begin_round(&round, filter).await?;
        if rows.is_empty() {
            return Ok(0);
        }
        let mut entries: Vec<_> =
            rows.iter().filter_map(|row| RoundEntry::new(row, &config)).collect();
        let published = tokio::select! {
            published = self.publish(&mut entries) => published,
            never = keep_renewing(&outbox, &round) => match never {},
        };

        let sent = entries.iter().filter(|entry| entry.state == EntryState::Sent);
        let sent: Vec<_> = sent.map(|entry| entry.row).collect();
        session.metrics.outbox_sent.inc_by(sent.len() as u64);
        let unreadable =
            rows.iter().filter_map(|row| Some(failure_of(row, row.message.as_ref().err()?, true)));
        let failures: Vec<_> =
            entries.iter().filter_map(RoundEntry::failure).chain(unreadable).collect();
        // Until the rows are deleted, the next round would send them again.
        let is_wanted = || !shared.draining.is_cancelled();
        let ending = retry(
            Backoff::reconnecting(),
            &shared.draining,
            is_wanted,
            |earlier: EarlierTries<DatabaseError>| {
                if let Some(error) = earlier.last_error.filter(|_| earlier.is_worth_a_warning) {
                    warn!("sent messages stay in an outbox, as {}", error.describe(&session.name));
                }
                outbox.end_round(&round, &sent, &failures)
            },
        );
        let has_kept_lease = ending.await?;

        for RoundEntry { row, receipt, state, .. } in entries {
            let is_unconfirmed = matches!(state, EntryState::Unconfirmed { .. });
            if let Some(receipt) =
                receipt.filter(|_| has_kept_lease && !row.may_have_been_sent && !is_unconfirmed)
            {
                receipt.release();
            }
        }
        published?;
        Ok(rows.len())
    }

    /// Publishes the entries in order, and notes in each how that has gone. An error is one of the connection.
    async fn publish(&mut self, entries: &mut [RoundEntry<'_>]) -> Result<(), BrokerError> {
        // Once a target has failed, its later messages must not pass the one that it has not taken.
        let mut stopped = HashSet::new();
        if let Err(error) = self.hold_receipts(entries).await {
            for entry in entries.iter_mut().filter(|entry| entry.message.lineage.is_some()) {
                if stopped.insert(entry.target.clone()) {
                    self.refuse(entry, error.to_string(), TargetFailure::Unknown);
                }
            }
        }
        let waiting: Vec<_> =
            entries.iter_mut().filter(|it| it.state == EntryState::Waiting).collect();
        let mut rest = waiting.into_iter().peekable();
        while !self.shared.draining.is_cancelled()
            && let Some(first) = rest.find(|entry| !stopped.contains(&entry.target))
        {
            let now = Instant::now();
            let is_trusted = |entry: &RoundEntry| self.targets.is_trusted(&entry.target, now);
            let mut together = vec![first];
            while is_trusted(together[0])
                && let Some(next) =
                    rest.next_if(|it| is_trusted(it) || stopped.contains(&it.target))
            {
                together.extend((!stopped.contains(&next.target)).then_some(next));
            }
            self.publish_together(&mut together).await?;
            let failed = together.iter().filter(|entry| {
                !matches!(
                    entry.state,
                    EntryState::Sent | EntryState::Refused { is_fault_of_row: true, .. }
                )
            });
            stopped.extend(failed.map(|entry| entry.target.clone()));
        }
        Ok(())
    }

    /// Has Redis store a receipt for each message that has a lineage.
    async fn hold_receipts(&self, entries: &mut [RoundEntry<'_>]) -> Result<(), StoreError> {
        let needs_receipts = entries.iter().any(|entry| entry.message.lineage.is_some());
        let Some(store) = self.shared.store.as_ref().filter(|_| needs_receipts) else {
            return Ok(());
        };
        store.trouble().map_or(Ok(()), Err)?;
        for RoundEntry { row, message, receipt, .. } in entries {
            let of_job = message.queue().zip(message.lineage);
            *receipt = of_job.map(|(queue, it)| store.relay_receipt(queue, it, row.created_at));
        }
        let timed_out =
            |_| Err(StoreError::Unavailable("it has not stored the receipts in time".into()));
        timeout(REDIS_TIMEOUT, store.flush_receipts()).await.unwrap_or_else(timed_out)
    }

    async fn publish_together(
        &mut self,
        entries: &mut [&mut RoundEntry<'_>],
    ) -> Result<(), BrokerError> {
        let messages: Vec<_> = entries.iter().map(|entry| entry.message).collect();
        let result = self.shared.broker.relay(&messages).await;
        let is_alone = entries.len() == 1;
        let mut noted_targets = HashSet::new();
        for (index, entry) in entries.iter_mut().enumerate() {
            match &result {
                Err(error @ BrokerError::TooLarge { indexes, .. })
                    if indexes.binary_search(&index).is_ok() =>
                {
                    warn!(id = entry.message.message.id, "a message stays in the outbox: {error}");
                    entry.state =
                        EntryState::Refused { error: error.to_string(), is_fault_of_row: true };
                }
                Err(
                    error @ (BrokerError::Refused { indexes } | BrokerError::Unrouted { indexes }),
                ) if indexes.binary_search(&index).is_ok() => {
                    let is_full = matches!(error, BrokerError::Refused { .. });
                    if noted_targets.insert(entry.target.clone()) {
                        let failure =
                            if is_full { TargetFailure::Full } else { TargetFailure::Missing };
                        self.refuse(entry, error.to_string(), failure);
                    }
                    // A return counts for each message with its address, though a queue may have taken some of those.
                    if !is_full && !is_alone {
                        entry.state = EntryState::Unconfirmed { error: error.to_string() };
                    }
                }
                Ok(())
                | Err(
                    BrokerError::TooLarge { .. }
                    | BrokerError::Refused { .. }
                    | BrokerError::Unrouted { .. },
                ) => {
                    if !noted_targets.contains(&entry.target) {
                        self.targets.note_success(&entry.target, Instant::now());
                    }
                    entry.state = EntryState::Sent;
                }
                Err(error) if is_alone && error.is_about_destination() => {
                    self.refuse(entry, error.to_string(), TargetFailure::Missing);
                }
                Err(error) => {
                    // The next round publishes each of these messages alone, and so finds the one that is at fault.
                    if error.is_about_destination() && noted_targets.insert(entry.target.clone()) {
                        self.targets.note_failure(
                            &entry.target,
                            TargetFailure::Unknown,
                            Instant::now(),
                        );
                    }
                    entry.state = EntryState::Unconfirmed { error: error.to_string() };
                }
            }
        }
        match result {
            Err(BrokerError::TooLarge { .. } | BrokerError::Refused { .. }) => Ok(()),
            Err(error) if error.is_about_destination() => Ok(()),
            result => result,
        }
    }

    /// Notes that the entry's target takes no messages for now. The entry is the first that waits for that target.
    fn refuse(&mut self, entry: &mut RoundEntry<'_>, error: String, failure: TargetFailure) {
        if entry.row.error.as_ref() != Some(&error) {
            let (target, database) = (entry.target.describe(), &self.session.name);
            warn!("messages for {target} wait in the outbox of the database {database:?}: {error}");
        }
        self.targets.note_failure(&entry.target, failure, Instant::now());
        entry.state = EntryState::Refused { error, is_fault_of_row: false };
    }
}
