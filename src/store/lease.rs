//! Holding locks: renewal, commit and release.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::value::RawValue;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::request::Entry;
use super::wire::{Answer, Kind, Operation, milliseconds};
use super::{Outputs, StoreError};

/// With no renewal, a holder is told to stop after this share of its lease,
const STOP_AT: f64 = 0.7;
/// and must be gone after this one. The rest allows for clocks that run apart.
const GONE_BY: f64 = 0.9;

/// Granted locks. Dropping it releases them.
pub(crate) struct Lease {
    entry: Entry,
    token: u64,
    versions: Vec<String>,
}

/// All that a commit writes.
pub(crate) struct Commit<'a> {
    pub state: &'a BTreeMap<String, Box<RawValue>>,
    pub state_expiry: Option<Duration>,
    /// The names to record the job under, the one that finds duplicates first.
    pub records: &'a [String],
    pub outputs: &'a Outputs,
    pub remember: Duration,
}

/// All but `Yes` wrote nothing.
#[derive(Debug, PartialEq)]
pub(crate) enum Committed {
    Yes,
    LeaseLost,
    Conflict,
    Cancelled,
}

impl Lease {
    pub(super) fn new(entry: Entry, token: u64, versions: Vec<String>) -> Self {
        Self { entry, token, versions }
    }

    pub fn token(&self) -> u64 {
        self.token
    }

    fn after(&self, share: f64) -> Instant {
        self.entry.confirmed + self.entry.lease.mul_f64(share)
    }

    /// Renews for as long as it is polled. Resolves when the lease is lost or about to be, with the
    /// time by which the holder must be gone. Cancel safe.
    pub async fn keep(&mut self) -> Instant {
        // Read from the clock, as after a freeze the timers learn of it only later.
        while Instant::now() < self.after(STOP_AT) {
            sleep_until(self.entry.next_renewal()).await;
            let renew = Operation::Renew { owner: &self.entry.owner, waiting: false };
            match timeout_at(self.after(STOP_AT), self.insist(&renew)).await {
                Ok((sent, Answer { is: Kind::Held, .. })) => self.entry.confirmed = sent,
                Ok(_) => return Instant::now(),
                Err(_) => break,
            }
        }
        self.after(GONE_BY)
    }

    /// Repeats an operation until Redis answers it. Returns when the answered call was sent, too.
    async fn insist(&self, operation: &Operation<'_>) -> (Instant, Answer) {
        loop {
            let sent = Instant::now();
            match self.entry.store.call(operation).await {
                Ok(answer) => return (sent, answer),
                Err(_) => self.entry.store.connected().await,
            }
        }
    }

    /// Commits and releases. After an error the commit may have happened: call it again.
    pub async fn try_commit(&mut self, commit: &Commit<'_>) -> Result<Committed, StoreError> {
        let outputs =
            if commit.records.is_empty() { String::new() } else { commit.outputs.to_json() };
        let operation = Operation::Commit {
            owner: &self.entry.owner,
            token: self.token,
            keys: commit.state.keys().map(String::as_str).collect(),
            values: commit.state.values().map(|value| value.get()).collect(),
            expiry: commit.state_expiry.map(milliseconds),
            versions: &self.versions,
            records: commit.records,
            outputs: &outputs,
            remember: milliseconds(commit.remember),
        };
        let committed = match self.entry.store.call(&operation).await?.is {
            Kind::Committed => Committed::Yes,
            Kind::Conflict => Committed::Conflict,
            Kind::Cancelled => Committed::Cancelled,
            _ => return Ok(Committed::LeaseLost),
        };
        self.entry.open = false;
        Ok(committed)
    }

    /// Commits and releases, however long Redis takes to say what came of it.
    pub async fn commit(&mut self, commit: &Commit<'_>) -> Committed {
        loop {
            match self.try_commit(commit).await {
                Ok(committed) => return committed,
                Err(_) => self.entry.store.connected().await,
            }
        }
    }

    /// Releases, and waits to hear so. If Redis cannot be told, the lease lapses.
    pub async fn release(mut self) {
        self.entry.open = false;
        let _ = self.entry.store.call(&Operation::Release { owner: &self.entry.owner }).await;
    }

    /// Leaves the lease to lapse, for a holder that may still be at work.
    pub fn abandon(mut self) {
        self.entry.open = false;
    }
}
