//! [`LockRequest`], which says what a job needs from the lock table before it can run.

use std::sync::Arc;
use std::time::Duration;

use crate::config::Rate;
use crate::job::Keys;
use crate::store::fleet::cancels::TaskLabels;
use crate::store::receipts::name::ReceiptName;
use crate::store::records::record::shorten_record_name;

/// A lock's name is one of these prefixes, followed by a key, an id or a limit's key.
pub(in crate::store) const KEY_LOCK: &str = "lock:";
pub(in crate::store) const ID_LOCK: &str = "id:";
pub(in crate::store) const LIMIT_LOCK: &str = "limit:";

/// The keys, the limit and the records of one job.
#[derive(Clone, Debug, Default)]
pub(crate) struct LockRequest {
    pub label: String,
    /// These are set if the job runs a task of Celery or Dramatiq.
    pub task_labels: Option<Box<TaskLabels>>,
    pub lease: Duration,
    pub keys: Arc<Keys>,
    /// The keys are only read, not locked, and the commit checks that they have not changed.
    pub optimistic: bool,
    /// The grant comes with the keys' state.
    pub with_state: bool,
    /// The job keeps its state in a database, so it runs even while Redis has lost data.
    pub ignores_loss: bool,
    pub limit: Option<Limit>,
    pub records: Records,
    /// The name of the receipts of the job's delivery. The commit adds a receipt under it.
    pub receipt: Option<ReceiptName>,
    /// The digest of the job's debounce key. It is locked as an id is, so that two jobs with that key
    /// never run together.
    pub debounce_key: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Limit {
    pub key: String,
    /// How many jobs with this limit's key may run at once.
    pub running: Option<u32>,
    pub rate: Option<Rate>,
}

/// How a job is remembered once it is done.
#[derive(Clone, Debug, Default)]
pub(crate) struct Records {
    /// The records that the commit writes.
    pub names: Vec<String>,
    pub remember: Duration,
    /// The job is a duplicate if the first of `names` exists. That name is locked too, so two copies
    /// never run together.
    pub find_duplicates: bool,
    /// The records under the job type's former names, which also make the job a duplicate. They are written only if
    /// they are also among `names`.
    pub former: Vec<String>,
    pub copy_record: Option<CopyRecord>,
}

/// A further record, for a message that can come a second time after its receipt is gone. A delay queue can pass a
/// copy on twice, two dead letters of one job can both be replayed, and a crash can have a `then` job published twice.
#[derive(Clone, Debug)]
pub(crate) struct CopyRecord {
    pub name: String,
    /// How long the record lasts.
    pub life: Duration,
    /// The job is a duplicate only of one that started at this time or later, in Unix microseconds. It is 0 except for
    /// a replayed dead letter, where it is the time of its death, so that the replay of an earlier, equal letter does
    /// not make it a duplicate.
    pub since: u64,
    /// The record that format 1 wrote instead of this one. It counts only if it is older than the migration.
    pub format_1_name: Option<String>,
}

impl LockRequest {
    /// The labels under which a cancel stops the job and refuses its commit.
    pub fn cancel_labels(&self) -> impl Iterator<Item = &str> {
        let of_task = self.task_labels.iter().flat_map(|labels| &labels.cancelled);
        std::iter::once(&self.label).chain(of_task).map(String::as_str)
    }

    pub fn needs_redis(&self) -> bool {
        !self.keys.is_empty()
            || self.limit.is_some()
            || !self.records.names.is_empty()
            || self.receipt.is_some()
            || self.debounce_key.is_some()
    }

    /// Estimates the request's number of locks, which is what its operations cost Redis.
    pub(in crate::store) fn lock_count(&self) -> usize {
        // The one more stands for the locks that are not of keys, such as that of the id.
        self.keys.len() + 1
    }

    /// The name of the record that makes the job a duplicate, if duplicates are looked for.
    pub fn duplicate_record(&self) -> Option<&str> {
        self.records.names.first().filter(|_| self.records.find_duplicates).map(String::as_str)
    }

    /// The names of the locks of `keys`. An optimistic request has none.
    fn locks_of<'a>(&self, keys: &'a [String]) -> impl Iterator<Item = String> + use<'a> {
        keys[..if self.optimistic { 0 } else { keys.len() }]
            .iter()
            .map(|key| [KEY_LOCK, key].concat())
    }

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
    pub(in crate::store) fn repeated_lineage(&self) -> Option<&str> {
        self.receipt.as_ref().filter(|name| name.may_be_repeat).map(ReceiptName::lineage)
    }

    /// The locks that the request holds alone: those of its write keys, and then those that keep its
    /// job apart from another job with its debounce key and from a duplicate.
    pub(in crate::store) fn exclusive_locks(&self) -> impl Iterator<Item = String> {
        let ids = [
            self.debounce_key.clone(),
            self.duplicate_record().map(shorten_record_name),
            self.repeated_lineage().map(str::to_owned),
            self.records.copy_record.as_ref().map(|record| shorten_record_name(&record.name)),
        ];
        self.write_locks().chain(ids.into_iter().flatten().map(|id| [ID_LOCK, &id].concat()))
    }
}
