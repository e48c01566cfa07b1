//! What is asked of the lock table, and what is committed to it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::value::RawValue;

use super::history::HistoryWrite;
use super::receipt::ReceiptName;
use super::record::stored_name;
use crate::config::Rate;
use crate::job::{Keys, Place};

/// Before a key, an id's record and a limit's key, in the name of its lock.
pub(super) const KEY_LOCK: &str = "lock:";
pub(super) const ID_LOCK: &str = "id:";
pub(super) const LIMIT_LOCK: &str = "limit:";

/// What a request asks for.
#[derive(Clone, Debug, Default)]
pub(crate) struct LockRequest {
    /// Who asks, as the list of locks shows it, and the name under which a job is cancelled.
    pub label: String,
    pub lease: Duration,
    pub keys: Arc<Keys>,
    /// The keys are only read, not locked, and the commit checks that they have not changed.
    pub optimistic: bool,
    /// The grant comes with the keys' state.
    pub with_state: bool,
    /// Its job keeps its state in a database, so it runs even while Redis has lost data.
    pub ignores_loss: bool,
    pub limit: Option<Limit>,
    pub records: Records,
    /// That of the job's delivery, to which the commit adds.
    pub receipt: Option<ReceiptName>,
    /// The digest of its debounce key. It is locked as an id is, so that two jobs of that key never
    /// run together.
    pub debounce_key: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Limit {
    pub key: String,
    pub running: Option<u32>,
    pub rate: Option<Rate>,
}

/// How a job is remembered once it is done.
#[derive(Clone, Debug, Default)]
pub(crate) struct Records {
    pub names: Vec<String>,
    pub remember: Duration,
    /// The job is a duplicate if the first of `names` exists. That name is locked too, so two copies
    /// never run together.
    pub find_duplicates: bool,
    /// Further records that make it a duplicate. They are written only if they are among `names`.
    pub former: Vec<String>,
    pub of_copy: Option<CopyRecord>,
}

/// A further record, for a copy that may exist twice although every ack was safe.
#[derive(Clone, Debug)]
pub(crate) struct CopyRecord {
    pub name: String,
    pub life: Duration,
    /// The job is a duplicate only of one that started after this time, in Unix microseconds.
    pub since: u64,
    /// The record that format 1 wrote in its place. It counts only if it is older than the migration.
    pub format_1_name: Option<String>,
}

impl LockRequest {
    pub fn needs_redis(&self) -> bool {
        !self.keys.is_empty()
            || self.limit.is_some()
            || !self.records.names.is_empty()
            || self.receipt.is_some()
            || self.debounce_key.is_some()
    }

    /// About how many locks it takes, which is what its operations cost Redis.
    pub(super) fn lock_count(&self) -> usize {
        self.keys.len() + 1
    }

    pub fn duplicate_record(&self) -> Option<&str> {
        self.records.names.first().filter(|_| self.records.find_duplicates).map(String::as_str)
    }

    fn locks_of<'a>(&self, keys: &'a [String]) -> impl Iterator<Item = String> + use<'a> {
        keys[..if self.optimistic { 0 } else { keys.len() }]
            .iter()
            .map(|key| [KEY_LOCK, key].concat())
    }

    /// The names of the locks of its write keys.
    pub fn write_locks(&self) -> impl Iterator<Item = String> {
        self.locks_of(self.keys.write())
    }

    pub fn read_locks(&self) -> impl Iterator<Item = String> {
        self.locks_of(self.keys.read())
    }

    pub fn limit_lock(&self) -> Option<String> {
        self.limit.as_ref().map(|limit| [LIMIT_LOCK, &limit.key].concat())
    }

    /// The lineage to look up before a grant, if another of its messages may have committed.
    pub(super) fn repeated_lineage(&self) -> Option<&str> {
        self.receipt.as_ref().filter(|it| it.may_be_repeat).map(|it| it.lineage.as_str())
    }

    /// The locks that it holds alone: those of its write keys, and then those that keep it apart from
    /// another job of its debounce key and from a duplicate.
    pub(super) fn exclusive_locks(&self) -> impl Iterator<Item = String> {
        let ids = [
            self.debounce_key.clone(),
            self.duplicate_record().map(stored_name),
            self.repeated_lineage().map(str::to_owned),
            self.records.of_copy.as_ref().map(|record| stored_name(&record.name)),
        ];
        self.write_locks().chain(ids.into_iter().flatten().map(|id| [ID_LOCK, &id].concat()))
    }
}

/// All that one commit writes.
#[derive(Debug, Default)]
pub(crate) struct Commit {
    pub state: BTreeMap<String, Change>,
    pub jobs: Vec<DoneJob>,
    /// Oldest first.
    pub history: Vec<HistoryWrite>,
    /// A job of the group that still runs, with its token. It keeps its locks.
    pub except: Option<(Arc<LockRequest>, u64)>,
}

#[derive(Debug)]
pub(crate) struct DoneJob {
    pub claim: Arc<LockRequest>,
    /// In the form of a record.
    pub outputs: String,
    /// The stems of its receipts for the follow-ups that it is about to send.
    pub follow_ups: Vec<String>,
    pub place: Option<PlaceChange>,
}

/// What a commit does to the place that its job has in an ordered queue.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct PlaceChange {
    pub queue: String,
    pub place: Place,
    /// The job has nothing to send. Any other keeps its place until the broker has all that it sends.
    pub frees: bool,
    /// The places of the other jobs of its batch, if it sends messages for all of them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<Place>,
}

#[derive(Debug)]
pub(crate) struct Change {
    /// JSON null deletes the key.
    pub value: Box<RawValue>,
    pub expiry: Option<Duration>,
}
