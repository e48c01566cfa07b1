//! Adds commits to a call. All writes of all commits go into one flat list, which `state.lua` carries out.

use std::time::Duration;

use serde::Serialize;

use super::{ScriptCall, fits_fast_path};
use crate::store::locks::commit::{Commit, DoneJob, PlaceChange};
use crate::store::locks::request::LockRequest;
use crate::store::records::record::shorten_record_name;
use crate::store::script::reply::milliseconds;

/// A commit's proof, which answers a repeat of the commit, lasts this long. `commit.lua` has the same
/// figure.
const PROOF_LIFE: Duration = Duration::from_secs(60);
/// A write takes this many items of the list, as in `state.lua`.
const WRITE_LENGTH: u32 = 5;

/// The kinds of write that `state.lua` knows.
#[derive(Clone, Copy)]
enum WriteKind {
    State = 1,
    Record,
    Receipt,
    Outputs,
    History,
    Proof,
    Checkpoint,
}

/// What a commit tells the script besides its writes, if it is a group's or a task's, changes places in ordered queues, or
/// does not fit the fast path. That is `uncontended.lua`, which serves only requests that write a few keys.
#[derive(Serialize)]
struct CommitDetails<'a> {
    labels: Vec<&'a str>,
    is_group: bool,
    versions: &'a [String],
    except: Option<StillRunning<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    places: Vec<&'a PlaceChange>,
}

/// The job of a group that still runs, and so keeps its locks, when the jobs before it commit.
#[derive(Serialize)]
struct StillRunning<'a> {
    token: u64,
    label: &'a str,
    writes: Vec<String>,
    reads: Vec<String>,
    limit: bool,
}

pub(in crate::store) struct GrantedRequest<'a> {
    pub owner: &'a str,
    pub request: &'a LockRequest,
    pub token: u64,
    /// For an optimistic job, the versions that its keys had at the grant.
    pub versions: &'a [String],
    /// Followers have extended the grant, so it holds more locks than `request` names.
    pub is_group: bool,
}

impl ScriptCall<'_> {
    pub fn commit(&mut self, granted: &GrantedRequest, commit: &Commit) {
        let prefix = self.prefix;
        let writes = self.add_writes(granted, commit);
        self.labels.text(&[&granted.request.label]);
        let places: Vec<_> = commit.jobs.iter().filter_map(|job| job.place.as_ref()).collect();
        if fits_fast_path(granted.request) && !granted.is_group {
            let released_before = self.released.len();
            self.released.extend(granted.request.exclusive_locks());
            let locks = &self.released[released_before..];
            locks.iter().for_each(|lock| self.held_locks.text(&[prefix, lock]));
            if places.is_empty() && granted.request.task_labels.is_none() {
                self.commits.push(&(granted.owner, granted.token, locks.len(), writes));
            } else {
                let labels = granted.request.cancel_labels().collect();
                let details =
                    CommitDetails { labels, is_group: false, versions: &[], except: None, places };
                self.commits.push(&(granted.owner, granted.token, locks.len(), writes, details));
            }
        } else {
            let except = commit.job_still_running.as_ref().map(|(request, token)| StillRunning {
                token: *token,
                label: &request.label,
                writes: request.exclusive_locks().collect(),
                reads: request.read_locks().collect(),
                limit: request.limit.is_some(),
            });
            let labels = commit.jobs.iter().flat_map(|job| job.request.cancel_labels()).collect();
            let (is_group, versions) = (granted.is_group, granted.versions);
            let details = CommitDetails { labels, is_group, versions, except, places };
            // A commit that lists no locks goes to `commit.lua`, which finds them in the stored request.
            let locks = 0;
            self.commits.push(&(granted.owner, granted.token, locks, writes, details));
        }
        self.jobs += commit.jobs.len().max(1);
    }

    /// Adds the commit's writes, and returns their number.
    fn add_writes(&mut self, granted: &GrantedRequest, commit: &Commit) -> u32 {
        let before = self.writes.count;
        // The first write is the commit's proof: a receipt, or else a key for that purpose alone. Each follower has a
        // token of its own, so if the job that still runs has the grant's token, no job before it is left to commit.
        // This commit then only gives back the keys that its followers added. It must leave no proof, as that would
        // pass for the proof of the running job's own commit, which is still to come with the same token.
        let is_token_still_in_use =
            commit.job_still_running.as_ref().is_some_and(|(_, token)| *token == granted.token);
        commit.jobs.iter().for_each(|job| self.add_receipts(job));
        if self.writes.count == before && !is_token_still_in_use {
            let proof = [&granted.token.to_string(), " committed"];
            self.write(WriteKind::Proof, ["proof:", granted.owner], Some(&proof), Some(PROOF_LIFE));
            self.writes.push(&false);
        }
        for DoneJob { request, outputs, .. } in &commit.jobs {
            let records = request.records.names.iter().map(|name| (name, request.records.remember));
            let copy_record =
                request.records.copy_record.iter().map(|copy| (&copy.name, copy.life));
            for (name, life) in records.chain(copy_record) {
                self.write(WriteKind::Record, ["records:", ""], Some(&[outputs]), Some(life));
                self.writes.text(&[&shorten_record_name(name)]);
            }
        }
        for (key, change) in &commit.state {
            let value = [change.value.get()];
            let value = (value != ["null"]).then_some(&value[..]);
            self.write(WriteKind::State, ["state:", key], value, change.expiry);
            // The change is announced on this channel.
            self.writes.text(&[self.prefix, "changed:", key]);
        }
        for change in &commit.history {
            let key = ["history:", &change.key];
            self.write(WriteKind::History, key, Some(&[&change.json]), change.life);
            self.writes.push(&change.keep);
        }
        for name in commit.jobs.iter().filter_map(|job| job.checkpoint.as_ref()) {
            for key in &name.keys {
                self.write(WriteKind::Checkpoint, [key, ""], None, None);
                self.writes.text(&[&name.field]);
            }
        }
        (self.writes.count - before) / WRITE_LENGTH
    }

    /// Adds the receipts that say that the job is done, and that each follow-up may have been published.
    fn add_receipts(&mut self, DoneJob { request, outputs, follow_ups, .. }: &DoneJob) {
        let Some(receipt) = &request.receipt else { return };
        self.write(WriteKind::Receipt, ["receipts", ""], Some(&[&receipt.stem(), " done"]), None);
        self.writes.text(&[&receipt.holder]);
        if !outputs.is_empty() {
            self.write(WriteKind::Outputs, ["outputs", ""], Some(&[outputs]), None);
            self.writes.text(&[&receipt.lineage]);
        }
        for stem in follow_ups {
            self.write(WriteKind::Receipt, ["receipts", ""], Some(&[stem, " copied"]), None);
            self.writes.push(&false);
        }
    }

    /// Adds the first four of a write's five items. The caller must add the fifth, which is the write's
    /// detail, or `false` if it has none. The parts of `key`, and those of `value`, are joined.
    fn write(
        &mut self,
        kind: WriteKind,
        key: [&str; 2],
        value: Option<&[&str]>,
        life: Option<Duration>,
    ) {
        self.writes.push(&(kind as u8));
        self.writes.text(&[self.prefix, key[0], key[1]]);
        self.writes.text_or_false(value);
        match life {
            Some(life) => self.writes.push(&milliseconds(life)),
            None => self.writes.push(&false),
        }
    }
}
