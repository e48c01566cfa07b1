//! Asking for locks, and waiting for them.

use std::sync::Arc;
use std::time::Duration;

use serde_json::value::RawValue;
use tokio::time::{Instant, sleep_until};

use super::session::Mailbox;
use super::wire::{Answer, Kind, Operation, WireLimit, milliseconds};
use super::{Lease, Outputs, Store, StoreError};
use crate::config::Rate;
use crate::job::Keys;

/// Before a key, in the name of its lock.
const KEY_LOCK: &str = "lock:";

/// What a request asks for.
#[derive(Clone)]
pub(crate) struct Claim {
    /// Who asks, as the list of locks shows it.
    pub label: String,
    pub lease: Duration,
    pub keys: Arc<Keys>,
    /// The keys are only read, not locked, and the commit checks that they have not changed.
    pub optimistic: bool,
    /// The grant comes with the keys' state.
    pub with_state: bool,
    pub limit: Option<Limit>,
    /// If this record exists the job is a duplicate. It is locked too, so two copies never run together.
    pub record: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Limit {
    pub key: String,
    pub running: Option<u32>,
    pub rate: Option<Rate>,
}

impl Claim {
    /// Whether `lock`, as `Status::Waiting` names it, is that of one of its write keys.
    pub fn writes_key_of(&self, lock: &str) -> bool {
        lock.strip_prefix(KEY_LOCK).is_some_and(|key| self.keys.writes(key))
    }

    fn acquire<'a>(&'a self, owner: &'a str) -> Operation<'a> {
        let locks = |keys: &[String]| -> Vec<String> {
            keys.iter().filter(|_| !self.optimistic).map(|key| [KEY_LOCK, key].concat()).collect()
        };
        let mut writes = locks(self.keys.write());
        writes.extend(self.record.iter().map(|record| ["id:", record].concat()));
        Operation::Acquire {
            owner,
            lease: milliseconds(self.lease),
            label: &self.label,
            writes,
            reads: locks(self.keys.read()),
            state: self.keys.iter().filter(|_| self.with_state).map(String::as_str).collect(),
            limit: self.limit.as_ref().map(|limit| WireLimit {
                name: format!("limit:{}", limit.key),
                running: limit.running,
                interval: limit
                    .rate
                    .and_then(|rate| rate.interval().as_nanos().div_ceil(1000).try_into().ok()),
                burst: limit.rate.map(Rate::burst),
            }),
            optimistic: (self.optimistic && !self.keys.is_empty())
                .then_some(self.keys.write().len()),
            record: self.record.as_deref(),
        }
    }
}

/// A request's entry in the lock table, whether it waits or holds. Dropping it releases it.
pub(super) struct Entry {
    pub store: Store,
    pub owner: Arc<str>,
    pub lease: Duration,
    /// When the last call that extended it was sent: Redis counts the lease from no earlier.
    pub confirmed: Instant,
    /// False once there is nothing to release.
    pub open: bool,
}

impl Entry {
    /// The next quarter of a lease on a grid that the whole session shares, so that renewals fall
    /// into one batch.
    pub fn next_renewal(&self) -> Instant {
        let (quarter, age) = (self.lease / 4, self.confirmed - self.store.0.session.started);
        self.confirmed + quarter
            - Duration::from_nanos((age.as_nanos() % quarter.as_nanos().max(1)) as u64)
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.store.0.session.mailboxes.lock().remove(&self.owner);
        if self.open {
            self.store.send(&Operation::Release { owner: &self.owner }, None);
        }
    }
}

pub(crate) enum Status {
    /// With each key's state, unless that is not JSON: then with the key's name.
    Granted(Lease, Result<Vec<Box<RawValue>>, String>),
    Duplicate(Outputs),
    /// In the line of this lock.
    Waiting(String),
}

/// A claim on its way to a grant. Dropping it leaves the line.
pub(crate) struct Request<'a> {
    store: &'a Store,
    claim: &'a Claim,
    asked: Option<Asked>,
}

struct Asked {
    entry: Entry,
    mailbox: Arc<Mailbox>,
    /// Set once Redis has answered: when to ask again if no notice comes.
    poll_at: Option<Instant>,
}

impl Store {
    pub fn request<'a>(&'a self, claim: &'a Claim) -> Request<'a> {
        Request { store: self, claim, asked: None }
    }
}

impl Request<'_> {
    /// Asks, or waits for news of what was asked. After an error, call it again once the store is up.
    /// It must be polled for the request to keep its place. Cancel safe.
    pub async fn next(&mut self) -> Result<Status, StoreError> {
        loop {
            let asked = self.asked.get_or_insert_with(|| Asked::new(self.store, self.claim.lease));
            let answer = asked.listen(self.claim).await?;
            let age = asked.entry.confirmed.elapsed();
            match answer.is {
                Kind::Waiting => {
                    let clears = Instant::now() + Duration::from_millis(answer.retry_ms);
                    // A notice may be old, so it can only bring the next poll forward.
                    asked.poll_at = asked.poll_at.map(|time| time.min(clears));
                    return Ok(Status::Waiting(answer.line));
                }
                Kind::Duplicate => {
                    asked.entry.open = false;
                    self.asked = None;
                    return Ok(Status::Duplicate(Outputs::from_record(&answer.record)?));
                }
                Kind::Granted if age < self.claim.lease / 2 => {
                    if let Some(Asked { entry, .. }) = self.asked.take() {
                        return Ok(self.granted(entry, answer));
                    }
                }
                // Too little of the lease is left to start on, or the news was too large: ask now.
                Kind::Granted | Kind::Ready => asked.poll_at = Some(Instant::now()),
                // Expiry is final; begin again under a new owner, to which no old notice can speak.
                _ => self.asked = None,
            }
        }
    }

    fn granted(&self, entry: Entry, answer: Answer) -> Status {
        let values = self.claim.keys.iter().zip(answer.state);
        let state = values
            .map(|(key, value)| serde_json::from_slice(&value).map_err(|_| key.clone()))
            .collect();
        Status::Granted(Lease::new(entry, answer.token, answer.versions), state)
    }
}

impl Asked {
    fn new(store: &Store, lease: Duration) -> Self {
        let (owner, mailbox) = (store.new_owner(), Arc::<Mailbox>::default());
        store.0.session.mailboxes.lock().insert(owner.clone(), mailbox.clone());
        let entry =
            Entry { store: store.clone(), owner, lease, confirmed: Instant::now(), open: true };
        Self { entry, mailbox, poll_at: None }
    }

    async fn listen(&mut self, claim: &Claim) -> Result<Answer, StoreError> {
        let lost = || Ok(Answer { is: Kind::Lost, ..Answer::default() });
        if self.may_have_lapsed_unseen() {
            return lost();
        }
        let entry = &self.entry;
        let operation = match self.poll_at {
            None => claim.acquire(&entry.owner),
            Some(poll_at) => tokio::select! {
                biased;
                notice = self.mailbox.take() => return Ok(notice),
                () = sleep_until(poll_at) => Operation::Renew { owner: &entry.owner, waiting: true },
            },
        };
        let sent = Instant::now();
        let answer = entry.store.call(&operation).await?;
        if self.may_have_lapsed_unseen() {
            return lost();
        }
        self.entry.confirmed = sent;
        self.poll_at = Some(self.entry.next_renewal());
        Ok(answer)
    }

    /// A repeated acquire that comes after its request expired enters a second one under the same
    /// owner, and the first one's grant may still be in the mailbox.
    fn may_have_lapsed_unseen(&self) -> bool {
        self.poll_at.is_none() && self.entry.confirmed.elapsed() >= self.entry.lease
    }
}
