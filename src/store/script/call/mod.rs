//! Builds one call to the main script, the lock table, as the lists that `call.lua` reads.
//!
//! Every Lua string and table costs Redis time. So key names are built here, and what uncontended jobs need goes into
//! flat lists that one Redis command can take whole. The *fast path*, `uncontended.lua`, serves from those lists the
//! requests that only write a few keys.
//!
//! `acquire.rs` adds new requests and followers, and `commit.rs` adds commits.

mod acquire;
pub(in crate::store) mod commit;

use serde::Serialize;

use crate::store::checkpoints::{CheckpointDiscard, CheckpointWrite};
use crate::store::locks::request::LockRequest;
use crate::store::receipts::updates::ReceiptUpdate;

/// Redis serves nobody else during a call, so a call is kept to a few milliseconds.
const MAX_JOBS: usize = 256;
const MAX_LOCKS: usize = 1000;
const MAX_BYTES: usize = 1 << 20;
/// A request with more locks than this does not fit the fast path. A flat list then stays within Lua's limit of 8,000
/// arguments.
const MAX_FAST_PATH_LOCKS: usize = 8;
const MAX_ARRAY_HEADER_BYTES: usize = 5;

/// A MessagePack array that is being built. Its methods ignore errors, as writing to memory cannot
/// fail.
#[derive(Default)]
struct PackedList {
    count: u32,
    bytes: Vec<u8>,
}

impl PackedList {
    fn push(&mut self, value: &impl Serialize) {
        self.count += 1;
        self.write(value);
    }

    /// Adds one string, which is the concatenation of `parts`.
    fn text(&mut self, parts: &[&str]) {
        self.count += 1;
        self.write_text(parts);
    }

    /// Adds an array, whose entries the caller then gives to `write` and `write_text`.
    fn begin_array(&mut self, entries: usize) {
        self.count += 1;
        let _ = rmp::encode::write_array_len(&mut self.bytes, entries as u32);
    }

    fn write(&mut self, value: &impl Serialize) {
        let _ = rmp_serde::encode::write_named(&mut self.bytes, value);
    }

    /// Redis's MessagePack knows strings of any bytes, and no binary type.
    fn write_text(&mut self, parts: &[impl AsRef<[u8]>]) {
        let length: usize = parts.iter().map(|part| part.as_ref().len()).sum();
        let _ = rmp::encode::write_str_len(&mut self.bytes, length as u32);
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part.as_ref()));
    }

    fn text_or_false(&mut self, parts: Option<&[&str]>) {
        match parts {
            Some(parts) => self.text(parts),
            None => self.push(&false),
        }
    }
}

#[derive(Serialize)]
#[serde(tag = "op", rename_all = "lowercase")]
enum Operation<'a> {
    Renew {
        owner: &'a str,
        waiting: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        partial: Option<(u64, usize)>,
        #[serde(skip_serializing_if = "Option::is_none")]
        checkpoint: Option<&'a CheckpointWrite>,
    },
    Release {
        owner: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        checkpoint: Option<&'a CheckpointWrite>,
        #[serde(skip_serializing_if = "Option::is_none")]
        discard: Option<&'a CheckpointDiscard>,
    },
}

/// Whether `uncontended.lua` can serve the request.
fn fits_fast_path(request: &LockRequest) -> bool {
    // A request also locks the record and the lineage that it looks up.
    let ids = [request.duplicate_record(), request.repeated_lineage()].iter().flatten().count();
    let locks = request.keys.len() + ids;
    let only_writes =
        request.keys.read().is_empty() && request.limit.is_none() && !request.optimistic;
    // Only the general path looks up a copy record.
    only_writes
        && request.records.copy_record.is_none()
        && (1..=MAX_FAST_PATH_LOCKS).contains(&locks)
}

/// One call to the main script. It may have at most one operation for each owner.
#[derive(Default)]
pub(in crate::store) struct ScriptCall<'a> {
    prefix: &'a str,
    jobs: usize,
    locks: usize,
    // `uncontended.lua` describes the lists of commits and of new requests, and `state.lua` the writes.
    commits: PackedList,
    held_locks: PackedList,
    labels: PackedList,
    writes: PackedList,
    operations: PackedList,
    acquires: PackedList,
    probes: PackedList,
    wanted_locks: PackedList,
    keys: PackedList,
    added_receipts: PackedList,
    removed_receipts: PackedList,
    released_receipts: PackedList,
    /// The locks that the commits for the fast path release.
    released: Vec<String>,
    /// The locks that new requests keep for this replica, ahead of any waiters. The line of a released lock must
    /// advance, unless the lock is kept.
    kept: Vec<String>,
}

impl<'a> ScriptCall<'a> {
    pub fn new(prefix: &'a str) -> Self {
        Self { prefix, ..Self::default() }
    }

    pub fn is_full(&self) -> bool {
        let bytes = [&self.writes, &self.acquires, &self.operations].map(|list| list.bytes.len());
        self.jobs >= MAX_JOBS || self.locks >= MAX_LOCKS || bytes.iter().sum::<usize>() >= MAX_BYTES
    }

    /// Notes how many locks an operation touches, as its bytes do not show that.
    pub fn count_locks(&mut self, locks: usize) {
        self.locks += locks;
    }

    /// Adds a renewal. `waiting` says that the caller has seen no grant yet. If a grant's state comes in pages,
    /// `partial` has the grant's token and the number of keys whose state has come.
    pub fn renew(
        &mut self,
        owner: &str,
        waiting: bool,
        partial: Option<(u64, usize)>,
        checkpoint: Option<&CheckpointWrite>,
    ) {
        self.operations.push(&Operation::Renew { owner, waiting, partial, checkpoint });
        self.jobs += 1;
    }

    pub fn update_receipts(&mut self, update: &ReceiptUpdate) {
        match update {
            ReceiptUpdate::Add(member) => {
                // The list is the arguments of a ZADD, so each member follows its score.
                self.added_receipts.text(&["0"]);
                self.added_receipts.text(&[member]);
            }
            ReceiptUpdate::Remove(stem) => {
                self.removed_receipts.text(&[stem, " held"]);
                self.removed_receipts.text(&[stem, " done"]);
            }
            ReceiptUpdate::Release { stem, keeps_commit, is_redelivery, has_sent_follow_ups } => {
                self.released_receipts.push(&(
                    stem,
                    keeps_commit,
                    is_redelivery,
                    has_sent_follow_ups,
                ));
            }
            // A flush only waits for the updates before it.
            ReceiptUpdate::Flush(_) => {}
        }
    }

    /// Adds an operation that belongs to no lock request.
    pub fn operation(&mut self, operation: &impl Serialize) {
        self.operations.push(operation);
    }

    pub fn release(
        &mut self,
        owner: &str,
        checkpoint: Option<&CheckpointWrite>,
        discard: Option<&CheckpointDiscard>,
    ) {
        self.operations.push(&Operation::Release { owner, checkpoint, discard });
        self.jobs += 1;
    }

    /// Packs the call. `unfinished` has the Redis keys of the lines that the last call did not finish
    /// advancing.
    pub fn finish(self, unfinished: &[String]) -> Vec<u8> {
        let mut changed = PackedList::default();
        for line in unfinished {
            changed.text(&[line]);
        }
        for lock in self.released.iter().filter(|lock| !self.kept.contains(lock)) {
            changed.text(&[self.prefix, "line:", lock]);
        }
        let lists = [
            self.commits,
            self.held_locks,
            self.labels,
            self.writes,
            self.operations,
            self.acquires,
            self.probes,
            self.wanted_locks,
            self.keys,
            changed,
            self.added_receipts,
            self.removed_receipts,
            self.released_receipts,
        ];
        let capacity = lists.iter().map(|list| list.bytes.len() + MAX_ARRAY_HEADER_BYTES).sum();
        let mut bytes = Vec::with_capacity(capacity);
        for list in lists {
            let _ = rmp::encode::write_array_len(&mut bytes, list.count);
            bytes.extend(list.bytes);
        }
        bytes
    }
}
