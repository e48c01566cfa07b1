//! Reads the lock table back as a list for the operator.
//!
//! Every request is in its session's hash (see `requests.lua`) and the sessions are listed, so this
//! needs no scan. The jobs that wait inside a replica come from its report, which is up to a second
//! old.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::store::error::StoreError;
use crate::store::fleet::cancels::split_label;
use crate::store::fleet::report::{LocalLine, Report, WaitingJob};
use crate::store::handle::Store;
use crate::store::script::reply::decode;

/// In Redis a waiter stands only in the line of one lock that blocks it. After this many changes of line it stands
/// in the lines of all of its locks, so that it cannot starve. The number must match that in `lines.lua`.
const MAX_MOVES: u32 = 3;

#[derive(Debug, Serialize)]
pub(crate) struct ListedLock {
    pub kind: LockKind,
    /// The key, the limit's key, or the job and its id.
    pub key: String,
    /// The holders, with the one that has held the lock longest first.
    pub holders: Vec<ListedRequest>,
    /// The waiters in Redis's line, in order, and then the first waiters of each replica's own line.
    pub waiters: Vec<ListedRequest>,
    /// The number of all waiters, listed or not.
    pub awaited_by: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LockKind {
    Key,
    Limit,
    /// The lock on an id, which keeps two copies of one job apart.
    Id,
}

#[derive(Debug, Serialize)]
pub(crate) struct ListedRequest {
    pub job: String,
    pub id: String,
    /// The mode is `write`, `read` or `limit`.
    pub mode: &'static str,
    /// The time for which the request has held the lock, or waited.
    pub age_ms: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fence: Option<u64>,
    /// The id of the replica, or of the client, that asked.
    pub session: String,
}

/// A request as `requests.lua` stores it. Its times are in Unix milliseconds.
#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredRequest {
    /// The request's unique name, as `<session>.<rest>`.
    owner: String,
    label: String,
    writes: Vec<String>,
    reads: Vec<String>,
    limit: Option<StoredLimit>,
    since: u64,
    expires: u64,
    ticket: u64,
    moves: u32,
    line: Option<String>,
    /// This is set once the request is granted.
    token: Option<u64>,
}

#[derive(Deserialize)]
struct StoredLimit {
    name: String,
    /// How many jobs may run at once. This is `None` for a limit that is only a rate.
    running: Option<u32>,
}

impl StoredRequest {
    /// The locks that the request holds, or in whose lines it stands, each with its mode.
    fn locks(&self) -> impl Iterator<Item = (&String, &'static str)> {
        let is_granted = self.token.is_some();
        // A limit that is only a rate is spent, not held.
        let limit = self.limit.iter().filter(move |limit| !is_granted || limit.running.is_some());
        let locks = (self.writes.iter().map(|name| (name, "write")))
            .chain(self.reads.iter().map(|name| (name, "read")))
            .chain(limit.map(|limit| (&limit.name, "limit")));
        locks.filter(move |(name, _)| {
            is_granted || self.moves >= MAX_MOVES || self.line.as_ref() == Some(name)
        })
    }

    fn listed(&self, mode: &'static str, now_ms: u64) -> ListedRequest {
        let (job, id) = split_label(&self.label);
        // A token is the time of its grant, in microseconds.
        let since = self.token.map_or(self.since, |token| token / 1000);
        ListedRequest {
            job: job.to_owned(),
            id: id.to_owned(),
            mode,
            age_ms: now_ms.saturating_sub(since),
            fence: self.token,
            session: self.owner.split('.').next().unwrap_or_default().to_owned(),
        }
    }
}

impl ListedLock {
    /// Makes a lock with no holders or waiters. A lock on an id is shown under `label`, the label of a
    /// request for it.
    fn empty(name: &str, label: &str) -> Self {
        let (kind, key) = match name.split_once(':').unwrap_or(("", name)) {
            ("id", _) => (LockKind::Id, label),
            ("limit", key) => (LockKind::Limit, key),
            (_, key) => (LockKind::Key, key),
        };
        Self { kind, key: key.to_owned(), holders: Vec::new(), waiters: Vec::new(), awaited_by: 0 }
    }

    fn add_local_line(&mut self, line: &LocalLine, session: &str) {
        // A report names only a line's `first` jobs. The rest are counted here, and those that are listed are
        // counted in `group_by_lock`.
        self.awaited_by += line.count - line.first.len().min(line.count);
        for WaitingJob { job, id, writes, age_ms } in line.first.iter().cloned() {
            // The job may have gone on to Redis since the report.
            let is_same_job = |listed: &ListedRequest| {
                listed.session == session && listed.job == job && listed.id == id
            };
            if self.holders.iter().chain(&self.waiters[..]).any(is_same_job) {
                continue;
            }
            let shared = if self.kind == LockKind::Limit { "limit" } else { "read" };
            let mode = if writes { "write" } else { shared };
            let session = session.to_owned();
            self.waiters.push(ListedRequest { job, id, mode, age_ms, fence: None, session });
        }
    }
}

impl Store {
    /// Lists the locks at one moment: those with the most waiters first, and then those held longest.
    pub async fn list_locks(&self) -> Result<Vec<ListedLock>, StoreError> {
        self.locks_with(&self.reports().await?).await
    }

    /// Lists the locks as `list_locks` does, and takes the replicas' own lines from `reports`.
    pub async fn locks_with(&self, reports: &[Report]) -> Result<Vec<ListedLock>, StoreError> {
        let sessions = self.members("sessions").await?;
        if sessions.is_empty() {
            return Ok(Vec::new());
        }
        // The read is atomic, or a lock that passes from one job to the next would show two writers.
        let mut read = redis::pipe();
        read.atomic();
        for session in sessions {
            read.hvals(self.key(format_args!("session:{session}")));
        }
        let packed: Vec<Vec<Vec<u8>>> = self.query(&read).await?;
        let requests = packed.iter().flatten().map(|request| decode(request));
        let requests = requests.collect::<Result<_, _>>()?;
        Ok(group_by_lock(requests, reports, self.now_ms().await?))
    }
}

fn group_by_lock(
    mut requests: Vec<StoredRequest>,
    reports: &[Report],
    now_ms: u64,
) -> Vec<ListedLock> {
    requests.retain(|request| request.expires > now_ms);
    requests.sort_unstable_by_key(|request| request.token.unwrap_or(request.ticket));
    let mut by_name = BTreeMap::new();
    for request in &requests {
        for (name, mode) in request.locks() {
            let lock =
                by_name.entry(name).or_insert_with(|| ListedLock::empty(name, &request.label));
            let side = if request.token.is_some() { &mut lock.holders } else { &mut lock.waiters };
            side.push(request.listed(mode, now_ms));
        }
    }
    for report in reports {
        for line in &report.lines {
            let lock =
                by_name.entry(&line.lock).or_insert_with(|| ListedLock::empty(&line.lock, ""));
            lock.add_local_line(line, &report.id);
        }
    }
    by_name.values_mut().for_each(|lock| lock.awaited_by += lock.waiters.len());
    // Nearly every job holds its own id, which is worth listing only when a second copy waits for it.
    let is_worth_listing =
        |lock: &ListedLock| lock.kind != LockKind::Id || !lock.waiters.is_empty();
    let mut locks: Vec<_> = by_name.into_values().filter(is_worth_listing).collect();
    locks.sort_by_key(|lock| {
        Reverse((lock.awaited_by, lock.holders.first().map(|holder| holder.age_ms)))
    });
    locks
}
