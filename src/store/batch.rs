//! Writing one call to the lock table: the lists that `lua/table/call.lua` reads.
//!
//! Every Lua string and table costs Redis time. So key names are built here, and what uncontended
//! jobs need goes into flat lists that one Redis command can take whole.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::claim::{Commit, DoneJob, ID_LOCK, LockRequest, PlaceChange};
use super::receipt::Update;
use super::record::stored_name;
use super::wire::milliseconds;

/// Redis serves nobody else during a call, so a call is kept to a few milliseconds.
const MAX_JOBS: usize = 256;
const MAX_LOCKS: usize = 1000;
const MAX_BYTES: usize = 1 << 20;
/// A request with more locks takes the general path. A flat list then stays within Lua's 8,000 arguments.
const MAX_PLAIN_LOCKS: usize = 8;
/// How long a commit's proof lasts, as in `commit.lua`.
const PROOF_LIFE: Duration = Duration::from_secs(60);

/// The kinds of write that `lua/table/state.lua` knows.
#[derive(Clone, Copy)]
enum WriteKind {
    State = 1,
    Record,
    Receipt,
    Outputs,
    History,
    Proof,
}

/// A MessagePack array in the making. Writing to memory cannot fail.
#[derive(Default)]
struct List {
    count: u32,
    bytes: Vec<u8>,
}

impl List {
    fn push(&mut self, value: &impl Serialize) {
        self.count += 1;
        let _ = rmp_serde::encode::write_named(&mut self.bytes, value);
    }

    /// Adds the parts as one string.
    fn text(&mut self, parts: &[&str]) {
        self.count += 1;
        let length: usize = parts.iter().map(|part| part.len()).sum();
        let _ = rmp::encode::write_str_len(&mut self.bytes, length as u32);
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part.as_bytes()));
    }

    fn text_or_false(&mut self, parts: Option<&[&str]>) {
        match parts {
            Some(parts) => self.text(parts),
            None => self.push(&false),
        }
    }
}

/// A request as `requests.lua` stores it. A follower needs no owner, lease or label.
#[derive(Serialize)]
struct Request<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lease: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<&'a str>,
    writes: Vec<String>,
    reads: Vec<String>,
    state: Vec<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<Limit>,
    /// For an optimistic request, how many of the `state` keys it writes.
    #[serde(skip_serializing_if = "Option::is_none")]
    optimistic: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lineage: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    record: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    former: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    copy_record: Option<(String, u64, Option<String>)>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    ignores_loss: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    keeps: Vec<String>,
}

#[derive(Serialize)]
struct Limit {
    name: String,
    running: Option<u32>,
    /// Microseconds between starts.
    interval: Option<u64>,
    burst: Option<u32>,
}

impl<'a> Request<'a> {
    fn new(claim: &'a LockRequest) -> Self {
        let limit = claim.limit.as_ref().zip(claim.limit_lock()).map(|(limit, name)| Limit {
            name,
            running: limit.running,
            interval: limit
                .rate
                .and_then(|rate| rate.interval().as_nanos().div_ceil(1000).try_into().ok()),
            burst: limit.rate.map(|rate| rate.burst()),
        });
        Self {
            owner: None,
            lease: None,
            label: None,
            writes: claim.exclusive_locks().collect(),
            reads: claim.read_locks().collect(),
            state: claim.keys.iter().filter(|_| claim.with_state).map(String::as_str).collect(),
            limit,
            optimistic: (claim.optimistic && !claim.keys.is_empty())
                .then_some(claim.keys.write().len()),
            lineage: claim.repeated_lineage(),
            record: claim.duplicate_record().map(stored_name),
            former: claim.records.former.iter().map(|name| stored_name(name)).collect(),
            copy_record: claim.records.of_copy.as_ref().map(|it| {
                (stored_name(&it.name), it.since, it.format_1_name.as_deref().map(stored_name))
            }),
            ignores_loss: claim.ignores_loss,
            keeps: Vec::new(),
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
    },
    Extend {
        owner: &'a str,
        followers: Vec<Request<'a>>,
    },
    Release {
        owner: &'a str,
    },
}

/// What a commit that is not plain has to say besides its writes.
#[derive(Serialize)]
struct Terms<'a> {
    labels: Vec<&'a str>,
    is_group: bool,
    versions: &'a [String],
    except: Option<Except<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    places: Vec<&'a PlaceChange>,
}

#[derive(Serialize)]
struct Except<'a> {
    token: u64,
    label: &'a str,
    writes: Vec<String>,
    reads: Vec<String>,
    limit: bool,
}

/// A request that has been granted.
pub(super) struct Holder<'a> {
    pub owner: &'a str,
    pub claim: &'a LockRequest,
    pub token: u64,
    pub versions: &'a [String],
    /// It holds more than its claim says.
    pub is_group: bool,
}

/// Whether `uncontended.lua` can serve the claim.
fn is_plain(claim: &LockRequest) -> bool {
    let ids = [claim.duplicate_record(), claim.repeated_lineage()].iter().flatten().count();
    let locks = claim.keys.len() + ids;
    let only_writes = claim.keys.read().is_empty() && claim.limit.is_none() && !claim.optimistic;
    only_writes && claim.records.of_copy.is_none() && (1..=MAX_PLAIN_LOCKS).contains(&locks)
}

/// At most one operation for each owner.
#[derive(Default)]
pub(super) struct Batch<'a> {
    prefix: &'a str,
    jobs: usize,
    locks: usize,
    commits: List,
    held_locks: List,
    labels: List,
    writes: List,
    operations: List,
    asks: List,
    probes: List,
    asked_locks: List,
    keys: List,
    added_receipts: List,
    removed_receipts: List,
    released_receipts: List,
    /// The locks that plain commits release, and those that asks keep.
    released: Vec<String>,
    kept: Vec<String>,
}

impl<'a> Batch<'a> {
    pub fn new(prefix: &'a str) -> Self {
        Self { prefix, ..Self::default() }
    }

    pub fn is_full(&self) -> bool {
        let bytes = [&self.writes, &self.asks, &self.operations].map(|list| list.bytes.len());
        self.jobs >= MAX_JOBS || self.locks >= MAX_LOCKS || bytes.iter().sum::<usize>() >= MAX_BYTES
    }

    /// Notes how many locks an operation touches, as its bytes do not show that.
    pub fn count_locks(&mut self, locks: usize) {
        self.locks += locks;
    }

    /// `keeps` are indexes of the claim's write locks.
    pub fn ask(&mut self, owner: &str, claim: &LockRequest, keeps: &[usize]) {
        let (prefix, lease) = (self.prefix, milliseconds(claim.lease));
        let mut request = Request::new(claim);
        (request.owner, request.lease, request.label) =
            (Some(owner), Some(lease), Some(claim.label.as_str()));
        request.keeps =
            keeps.iter().filter_map(|&index| request.writes.get(index).cloned()).collect();

        let before = [self.probes.count, self.asked_locks.count, self.keys.count];
        if is_plain(claim) {
            for lock in &request.writes {
                self.asked_locks.text(&[prefix, lock]);
                // Nobody holds an id for reading.
                if !lock.starts_with(ID_LOCK) {
                    self.probes.text(&[prefix, "readers:", lock]);
                }
                if !request.keeps.contains(lock) {
                    self.probes.text(&[prefix, "line:", lock]);
                }
            }
            request.state.iter().for_each(|key| self.keys.text(&[prefix, "state:", key]));
        }
        let mut packed = rmp_serde::to_vec_named(&request).unwrap_or_default();
        // The first byte of a map of up to 15 entries holds its length. A request has at most 13, and
        // the script appends two.
        packed.first_mut().into_iter().for_each(|length| *length += 2);
        self.asks.count += 1;
        let records = request.record.iter().chain(&request.former);
        let _ =
            rmp::encode::write_array_len(&mut self.asks.bytes, 7 + records.clone().count() as u32);
        let _ = rmp::encode::write_str(&mut self.asks.bytes, owner);
        // Redis's MessagePack knows strings of any bytes, and no binary type.
        let _ = rmp::encode::write_str_len(&mut self.asks.bytes, packed.len() as u32);
        self.asks.bytes.extend(packed);
        let after = [self.probes.count, self.asked_locks.count, self.keys.count];
        let counts = after.iter().zip(before).map(|(after, before)| u64::from(after - before));
        for number in [lease].into_iter().chain(counts) {
            let _ = rmp::encode::write_uint(&mut self.asks.bytes, number);
        }
        let mut names = List::default();
        names.text_or_false(request.lineage.as_ref().map(std::slice::from_ref));
        records.for_each(|record| names.text(&[record]));
        self.asks.bytes.extend(names.bytes);
        self.kept.append(&mut request.keeps);
        self.jobs += 1;
    }

    pub fn commit(&mut self, holder: &Holder, commit: &Commit) {
        let (prefix, writes) = (self.prefix, self.add_writes(holder, commit));
        self.labels.text(&[&holder.claim.label]);
        let places: Vec<_> = commit.jobs.iter().filter_map(|job| job.place.as_ref()).collect();
        if is_plain(holder.claim) && !holder.is_group {
            let released_before = self.released.len();
            self.released.extend(holder.claim.exclusive_locks());
            let locks = &self.released[released_before..];
            locks.iter().for_each(|lock| self.held_locks.text(&[prefix, lock]));
            if places.is_empty() {
                self.commits.push(&(holder.owner, holder.token, locks.len(), writes));
            } else {
                let labels = vec![holder.claim.label.as_str()];
                let terms = Terms { labels, is_group: false, versions: &[], except: None, places };
                self.commits.push(&(holder.owner, holder.token, locks.len(), writes, terms));
            }
        } else {
            let except = commit.except.as_ref().map(|(claim, token)| Except {
                token: *token,
                label: &claim.label,
                writes: claim.exclusive_locks().collect(),
                reads: claim.read_locks().collect(),
                limit: claim.limit.is_some(),
            });
            let labels = commit.jobs.iter().map(|job| job.claim.label.as_str()).collect();
            let terms = Terms {
                labels,
                is_group: holder.is_group,
                versions: holder.versions,
                except,
                places,
            };
            self.commits.push(&(holder.owner, holder.token, 0, writes, terms));
        }
        self.jobs += commit.jobs.len().max(1);
    }

    /// Returns how many writes the commit has.
    fn add_writes(&mut self, holder: &Holder, commit: &Commit) -> u32 {
        let before = self.writes.count;
        // The first write is the commit's proof. One that only gives keys back, and keeps its token,
        // must leave none: that would pass for the proof of the commit that is still to come.
        let is_followed = commit.except.as_ref().is_some_and(|(_, token)| *token == holder.token);
        commit.jobs.iter().for_each(|job| self.add_receipts(job));
        if self.writes.count == before && !is_followed {
            let proof = [&holder.token.to_string(), " committed"];
            self.write(WriteKind::Proof, ["proof:", holder.owner], Some(&proof), Some(PROOF_LIFE));
            self.writes.push(&false);
        }
        for DoneJob { claim, outputs, .. } in &commit.jobs {
            let records = claim.records.names.iter().map(|name| (name, claim.records.remember));
            for (name, life) in
                records.chain(claim.records.of_copy.iter().map(|it| (&it.name, it.life)))
            {
                self.write(WriteKind::Record, ["records:", ""], Some(&[outputs]), Some(life));
                self.writes.text(&[&stored_name(name)]);
            }
        }
        for (key, change) in &commit.state {
            let value = [change.value.get()];
            let value = (value != ["null"]).then_some(&value[..]);
            self.write(WriteKind::State, ["state:", key], value, change.expiry);
            self.writes.text(&[self.prefix, "changed:", key]);
        }
        for change in &commit.history {
            self.write(
                WriteKind::History,
                ["history:", &change.key],
                Some(&[&change.json]),
                change.life,
            );
            self.writes.push(&change.keep);
        }
        (self.writes.count - before) / 5
    }

    fn add_receipts(&mut self, DoneJob { claim, outputs, follow_ups, .. }: &DoneJob) {
        let Some(receipt) = &claim.receipt else { return };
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

    /// Adds the first four entries of a write; its detail is the caller's to add.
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

    /// `partial` is the token of a grant, and how many of its keys' state has come.
    pub fn renew(&mut self, owner: &str, waiting: bool, partial: Option<(u64, usize)>) {
        self.operations.push(&Operation::Renew { owner, waiting, partial });
        self.jobs += 1;
    }

    /// The state of the keys that were granted `first` is not read again.
    pub fn extend(&mut self, owner: &str, first: &LockRequest, followers: &[Arc<LockRequest>]) {
        let mut followers: Vec<_> = followers.iter().map(|claim| Request::new(claim)).collect();
        followers
            .iter_mut()
            .for_each(|follower| follower.state.retain(|key| !first.keys.contains(key)));
        self.jobs += followers.len();
        self.operations.push(&Operation::Extend { owner, followers });
    }

    pub fn update_receipts(&mut self, update: &Update) {
        match update {
            Update::Add(member) => {
                self.added_receipts.text(&["0"]);
                self.added_receipts.text(&[member]);
            }
            Update::Remove(stem) => {
                self.removed_receipts.text(&[stem, " held"]);
                self.removed_receipts.text(&[stem, " done"]);
            }
            Update::Release { stem, keeps, is_redelivery, has_sent } => {
                self.released_receipts.push(&(stem, keeps, is_redelivery, has_sent));
            }
            Update::Flush(_) => {}
        }
    }

    /// One that belongs to no request.
    pub fn operation(&mut self, operation: &impl Serialize) {
        self.operations.push(operation);
    }

    pub fn release(&mut self, owner: &str) {
        self.operations.push(&Operation::Release { owner });
        self.jobs += 1;
    }

    /// `unfinished` are the keys of the lines that the last call did not finish advancing.
    pub fn finish(self, unfinished: &[String]) -> Vec<u8> {
        let mut changed = List::default();
        unfinished.iter().for_each(|line| changed.text(&[line]));
        for lock in self.released.iter().filter(|lock| !self.kept.contains(lock)) {
            changed.text(&[self.prefix, "line:", lock]);
        }
        let lists = [
            self.commits,
            self.held_locks,
            self.labels,
            self.writes,
            self.operations,
            self.asks,
            self.probes,
            self.asked_locks,
            self.keys,
            changed,
            self.added_receipts,
            self.removed_receipts,
            self.released_receipts,
        ];
        let mut bytes = Vec::with_capacity(lists.iter().map(|list| list.bytes.len() + 5).sum());
        for list in lists {
            let _ = rmp::encode::write_array_len(&mut bytes, list.count);
            bytes.extend(list.bytes);
        }
        bytes
    }
}
