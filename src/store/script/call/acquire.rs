//! Adds new lock requests, and the followers that extend a grant, to a call.

use std::sync::Arc;

use serde::Serialize;

use super::{ScriptCall, fits_fast_path};
use crate::store::locks::request::{ID_LOCK, LockRequest};
use crate::store::records::record::shorten_record_name;
use crate::store::script::reply::milliseconds;

/// A lock request as `requests.lua` stores it. A follower needs no owner, lease or label.
#[derive(Default, Serialize)]
struct PackedRequest<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lease: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<&'a str>,
    writes: Vec<String>,
    reads: Vec<String>,
    /// The keys whose state comes with the grant.
    state: Vec<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<PackedLimit>,
    /// For an optimistic request, this counts the `state` keys that it writes.
    #[serde(skip_serializing_if = "Option::is_none")]
    optimistic: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lineage: Option<&'a str>,
    /// The record that makes the job a duplicate. `former` has further ones, of the job's former names.
    #[serde(skip_serializing_if = "Option::is_none")]
    record: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    former: Vec<String>,
    /// The name, `since` and `format_1_name` of the request's `CopyRecord`.
    #[serde(skip_serializing_if = "Option::is_none")]
    copy_record: Option<(String, u64, Option<String>)>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    ignores_loss: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    keeps: Vec<String>,
}

#[derive(Serialize)]
struct PackedLimit {
    name: String,
    running: Option<u32>,
    /// The time between starts, in microseconds.
    interval: Option<u64>,
    burst: Option<u32>,
}

impl<'a> PackedRequest<'a> {
    fn new(request: &'a LockRequest) -> Self {
        let limit =
            request.limit.as_ref().zip(request.limit_lock()).map(|(limit, name)| PackedLimit {
                name,
                running: limit.running,
                interval: limit
                    .rate
                    .and_then(|rate| rate.interval().as_nanos().div_ceil(1000).try_into().ok()),
                burst: limit.rate.map(|rate| rate.burst()),
            });
        Self {
            writes: request.exclusive_locks().collect(),
            reads: request.read_locks().collect(),
            state: request.keys.iter().filter(|_| request.with_state).map(String::as_str).collect(),
            limit,
            optimistic: (request.optimistic && !request.keys.is_empty())
                .then_some(request.keys.write().len()),
            lineage: request.repeated_lineage(),
            record: request.duplicate_record().map(shorten_record_name),
            former: request.records.former.iter().map(|name| shorten_record_name(name)).collect(),
            copy_record: request.records.copy_record.as_ref().map(|copy| {
                let format_1_name = copy.format_1_name.as_deref().map(shorten_record_name);
                (shorten_record_name(&copy.name), copy.since, format_1_name)
            }),
            ignores_loss: request.ignores_loss,
            ..Self::default()
        }
    }
}

#[derive(Serialize)]
#[serde(tag = "op", rename = "extend")]
struct ExtendOperation<'a> {
    owner: &'a str,
    followers: Vec<PackedRequest<'a>>,
}

impl ScriptCall<'_> {
    /// Adds a new lock request. `keeps` has the indexes of the write locks for which it may pass
    /// waiters.
    pub fn acquire(&mut self, owner: &str, request: &LockRequest, keeps: &[usize]) {
        let (prefix, lease) = (self.prefix, milliseconds(request.lease));
        let mut packed = PackedRequest::new(request);
        packed.owner = Some(owner);
        packed.lease = Some(lease);
        packed.label = Some(&request.label);
        packed.keeps =
            keeps.iter().filter_map(|&index| packed.writes.get(index).cloned()).collect();

        let before = [self.probes.count, self.wanted_locks.count, self.keys.count];
        // The fast path, `uncontended.lua`, grants a request if its locks are free and none of its *probes* exists: the
        // Redis keys of those locks' readers and lines.
        if fits_fast_path(request) {
            for lock in &packed.writes {
                self.wanted_locks.text(&[prefix, lock]);
                // The lock on an id has no readers.
                if !lock.starts_with(ID_LOCK) {
                    self.probes.text(&[prefix, "readers:", lock]);
                }
                if !packed.keeps.contains(lock) {
                    self.probes.text(&[prefix, "line:", lock]);
                }
            }
            packed.state.iter().for_each(|key| self.keys.text(&[prefix, "state:", key]));
        }
        let mut bytes = rmp_serde::to_vec_named(&packed).unwrap_or_default();
        // The first byte of a map of up to 15 entries holds its length. A request has at most 13 of its 14
        // fields, as only a job with a database has `ignores_loss`, and such a job is never `optimistic`. The script
        // appends two: `token` and `expires`.
        if let Some(length) = bytes.first_mut() {
            *length += 2;
        }

        // `uncontended.acquire` names the 7 fixed entries of the request's array. The names of its records follow.
        let records = packed.record.iter().chain(&packed.former);
        let after = [self.probes.count, self.wanted_locks.count, self.keys.count];
        let list = &mut self.acquires;
        list.begin_array(7 + records.clone().count());
        list.write_text(&[owner]);
        list.write_text(&[bytes]);
        list.write(&lease);
        after.iter().zip(before).for_each(|(after, before)| list.write(&(after - before)));
        match packed.lineage {
            Some(lineage) => list.write_text(&[lineage]),
            None => list.write(&false),
        }
        records.for_each(|record| list.write_text(&[record]));
        self.kept.append(&mut packed.keeps);
        self.jobs += 1;
    }

    /// Adds followers to a grant. The state of the keys of the group's `first` job is not read again.
    pub fn extend(&mut self, owner: &str, first: &LockRequest, followers: &[Arc<LockRequest>]) {
        let mut followers: Vec<_> =
            followers.iter().map(|request| PackedRequest::new(request)).collect();
        for follower in &mut followers {
            follower.state.retain(|key| !first.keys.contains(key));
        }
        self.jobs += followers.len();
        self.operations.push(&ExtendOperation { owner, followers });
    }
}
