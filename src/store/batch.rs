//! Writing one call to the lock table: the lists that `lua/table/call.lua` reads.
//!
//! Every Lua string and table costs Redis time. So key names are built here, and what uncontended
//! jobs need goes into flat lists that one Redis command can take whole.

use std::sync::Arc;

use serde::Serialize;

use super::claim::{Claim, Commit, ID_LOCK};
use super::wire::milliseconds;
use crate::job::Place;

/// Redis serves nobody else during a call, so a call is kept to a few milliseconds.
const MOST_JOBS: usize = 256;
const MOST_BYTES: usize = 1 << 20;
/// A request with more locks takes the general path. A flat list then stays within Lua's 8,000 arguments.
const MOST_PLAIN_LOCKS: usize = 8;
/// How long a commit's receipt lasts, as in `commit.lua`.
const RECEIPT_MS: u64 = 60_000;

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
    record: Option<&'a str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    former: &'a [String],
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
    fn new(claim: &'a Claim) -> Self {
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
            record: claim.duplicate_record(),
            former: &claim.records.former,
            keeps: Vec::new(),
        }
    }
}

#[derive(Serialize)]
#[serde(tag = "op", rename_all = "lowercase")]
enum Operation<'a> {
    Renew { owner: &'a str, waiting: bool },
    Extend { owner: &'a str, followers: Vec<Request<'a>> },
    Release { owner: &'a str },
}

/// What a commit that is not plain has to say besides its writes.
#[derive(Serialize)]
struct Terms<'a> {
    labels: Vec<&'a str>,
    versions: &'a [String],
    except: Option<Except<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    places: Vec<&'a (String, Place)>,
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
    pub claim: &'a Claim,
    pub token: u64,
    pub versions: &'a [String],
    /// It holds more than its claim says.
    pub is_group: bool,
}

/// Whether `uncontended.lua` can serve the claim.
fn is_plain(claim: &Claim) -> bool {
    let locks = claim.keys.len() + usize::from(claim.duplicate_record().is_some());
    let only_writes = claim.keys.read().is_empty() && claim.limit.is_none() && !claim.optimistic;
    only_writes && locks > 0 && locks + claim.records.former.len() <= MOST_PLAIN_LOCKS
}

/// At most one operation for each owner.
#[derive(Default)]
pub(super) struct Batch<'a> {
    prefix: &'a str,
    jobs: usize,
    commits: List,
    held_locks: List,
    labels: List,
    writes: List,
    operations: List,
    asks: List,
    probes: List,
    asked_locks: List,
    keys: List,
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
        self.jobs >= MOST_JOBS || bytes.iter().sum::<usize>() >= MOST_BYTES
    }

    /// `keeps` are indexes of the claim's write locks.
    pub fn ask(&mut self, owner: &str, claim: &Claim, keeps: &[usize]) {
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
            for record in
                request.record.into_iter().chain(request.former.iter().map(String::as_str))
            {
                self.probes.text(&[prefix, "done:", record]);
            }
            request.state.iter().for_each(|key| self.keys.text(&[prefix, "state:", key]));
        }
        let mut packed = rmp_serde::to_vec_named(&request).unwrap_or_default();
        // The first byte of so small a map holds its length. The script appends two more entries.
        packed.first_mut().into_iter().for_each(|length| *length += 2);
        self.asks.count += 1;
        let _ = rmp::encode::write_array_len(&mut self.asks.bytes, 6);
        let _ = rmp::encode::write_str(&mut self.asks.bytes, owner);
        // Redis's MessagePack knows strings of any bytes, and no binary type.
        let _ = rmp::encode::write_str_len(&mut self.asks.bytes, packed.len() as u32);
        self.asks.bytes.extend(packed);
        let after = [self.probes.count, self.asked_locks.count, self.keys.count];
        let counts = after.iter().zip(before).map(|(after, before)| u64::from(after - before));
        for number in [lease].into_iter().chain(counts) {
            let _ = rmp::encode::write_uint(&mut self.asks.bytes, number);
        }
        self.kept.append(&mut request.keeps);
        self.jobs += 1;
    }

    pub fn commit(&mut self, holder: &Holder, commit: &Commit) {
        let (prefix, writes_before) = (self.prefix, self.writes.count);
        let stamp = format!("{} ", holder.token);
        // The first write is the commit's proof. One that only gives keys back, and keeps its token,
        // must leave none: that would pass for the proof of the commit that is still to come.
        let is_followed = commit.except.as_ref().is_some_and(|(_, token)| *token == holder.token);
        let record_is_proof = commit.jobs.first().is_some_and(|(claim, _)| {
            !claim.records.names.is_empty() && milliseconds(claim.records.remember) >= RECEIPT_MS
        });
        if !record_is_proof && !is_followed {
            self.write(&["receipt:", holder.owner], Some(&[&stamp, "committed"]), Some(RECEIPT_MS));
            self.writes.push(&false);
        }
        for (claim, outputs) in &commit.jobs {
            for name in &claim.records.names {
                self.write(
                    &["done:", name],
                    Some(&[&stamp, outputs]),
                    Some(milliseconds(claim.records.remember)),
                );
                self.writes.push(&false);
            }
        }
        for (key, change) in &commit.state {
            let value = [change.value.get()];
            self.write(
                &["state:", key],
                (value != ["null"]).then_some(&value),
                change.expiry.map(milliseconds),
            );
            self.writes.text(&[prefix, "changed:", key]);
        }
        for change in &commit.history {
            self.write(
                &["history:", &change.key],
                Some(&[&change.json]),
                change.life.map(milliseconds),
            );
            self.writes.push(&change.keep);
        }
        let writes = (self.writes.count - writes_before) / 4;

        self.labels.text(&[&holder.claim.label]);
        let places: Vec<_> =
            commit.jobs.iter().filter_map(|(claim, _)| claim.place.as_ref()).collect();
        if is_plain(holder.claim) && !holder.is_group {
            let released_before = self.released.len();
            self.released.extend(holder.claim.exclusive_locks());
            let locks = &self.released[released_before..];
            locks.iter().for_each(|lock| self.held_locks.text(&[prefix, lock]));
            if places.is_empty() {
                self.commits.push(&(holder.owner, holder.token, locks.len(), writes));
            } else {
                let labels = vec![holder.claim.label.as_str()];
                let terms = Terms { labels, versions: &[], except: None, places };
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
            let labels = commit.jobs.iter().map(|(claim, _)| claim.label.as_str()).collect();
            let terms = Terms { labels, versions: holder.versions, except, places };
            self.commits.push(&(holder.owner, holder.token, 0, writes, terms));
        }
        self.jobs += commit.jobs.len().max(1);
    }

    /// The first three entries of a write; the channel is the caller's to add.
    fn write(&mut self, &[kind, name]: &[&str; 2], value: Option<&[&str]>, life_ms: Option<u64>) {
        self.writes.text(&[self.prefix, kind, name]);
        self.writes.text_or_false(value);
        let life = life_ms.map(|life| life.to_string());
        self.writes
            .text_or_false(life.as_deref().map(|life| [life]).as_ref().map(|life| &life[..]));
    }

    pub fn renew(&mut self, owner: &str, waiting: bool) {
        self.operations.push(&Operation::Renew { owner, waiting });
        self.jobs += 1;
    }

    /// The state of the keys that were granted `first` is not read again.
    pub fn extend(&mut self, owner: &str, first: &Claim, followers: &[Arc<Claim>]) {
        let mut followers: Vec<_> = followers.iter().map(|claim| Request::new(claim)).collect();
        followers
            .iter_mut()
            .for_each(|follower| follower.state.retain(|key| !first.keys.contains(key)));
        self.jobs += followers.len();
        self.operations.push(&Operation::Extend { owner, followers });
    }

    /// One on an ordered queue; see `sequencing.lua`.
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
        ];
        let mut bytes = Vec::with_capacity(lists.iter().map(|list| list.bytes.len() + 5).sum());
        for list in lists {
            let _ = rmp::encode::write_array_len(&mut bytes, list.count);
            bytes.extend(list.bytes);
        }
        bytes
    }
}
