//! The lock table's replies. `operations.lua`, `extend.lua` and `commit.lua` say which answers each
//! operation can get.
//!
//! An *uncontended* request or commit meets no other request, so the script serves it by a shortcut and
//! answers it in compact lists.

use std::fmt;

use serde::de::{self, DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer};
use serde_bytes::ByteBuf;
use serde_json::value::RawValue;

use crate::store::durability::position::NamespaceSummary;
use crate::store::error::StoreError;

/// Converts a duration to the milliseconds that scripts take, rounding up.
pub(in crate::store) fn milliseconds(duration: std::time::Duration) -> u64 {
    u64::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::store) enum AnswerKind {
    Granted,
    Duplicate,
    Waiting,
    /// The answer was too large to carry, and a renewal will fetch it.
    #[default]
    Ready,
    /// The request is granted, and this answer has a part of its state. A renewal will fetch more.
    Partial,
    /// The keys' state has `size` bytes, which is more than the caller allows. The request has ended.
    Oversized,
    /// Redis grants nothing now; the reply's `table_status` says why.
    Closed,
    /// A renewal has found that the request still holds its locks.
    Held,
    /// Redis no longer has the request, or has lost data that may include the state of the request's keys.
    Lost,
    Extended,
    Committed,
    /// A key of an optimistic job has changed, so nothing was committed.
    Conflict,
    Cancelled,
    /// A redelivery has taken over from the job's delivery, so nothing was committed.
    Taken,
    Released,
    /// The operation has failed, and `error` says why.
    Refused,
}

/// The answer to an operation, or a notice. Which fields are set depends on `is`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(in crate::store) struct ScriptAnswer {
    pub is: AnswerKind,
    pub owner: String,
    pub token: u64,
    pub state: Vec<StoredState>,
    /// The number of keys whose state came in earlier pages.
    pub skipped: usize,
    /// For an optimistic request, this has a hash of each key's state, which the commit checks.
    pub versions: Vec<String>,
    /// The record of a duplicate.
    pub record: ByteBuf,
    /// The result of an operation on stored data or on places, in MessagePack.
    pub result: ByteBuf,
    /// The lock in whose line the request waits.
    pub line: String,
    /// When a waiting request should ask again. A notice that a place of an ordered queue has its turn reuses two
    /// fields: `token` is the place, and this is how long the place before it had its turn.
    pub retry_ms: u64,
    pub size: usize,
    pub error: String,
    /// For a grant, the list that a `NamespaceSummary` has under this name.
    pub checkpointed_jobs: String,
    /// The answer for each follower, which has either a `record`, or a `token` and `state`.
    pub followers: Vec<ScriptAnswer>,
}

/// The answers that the lists of uncontended commits and grants stand for.
impl ScriptAnswer {
    pub fn committed() -> Self {
        Self { is: AnswerKind::Committed, ..Self::default() }
    }

    pub fn granted(token: u64, state: Vec<StoredState>) -> Self {
        Self { is: AnswerKind::Granted, token, state, ..Self::default() }
    }
}

/// What `call.lua` returns.
#[derive(Debug, Deserialize)]
pub(in crate::store) struct ScriptReply {
    /// The uncontended commits, each by its number among the call's commits, from 1.
    pub committed: Vec<usize>,
    /// The uncontended grants, each by its number among the call's new requests, from 1.
    pub granted: Vec<usize>,
    /// The token of each uncontended grant.
    pub tokens: Vec<u64>,
    /// The state of all uncontended grants, in one list.
    pub state: Vec<StoredState>,
    /// The answers to all other operations.
    pub answers: Vec<ScriptAnswer>,
    pub notices: Vec<ScriptAnswer>,
    /// The lines whose waiters this call had no time to serve. The next call must advance them.
    pub unfinished: Vec<String>,
    /// The deliveries that got no receipt, as a redelivery has taken over from them.
    pub taken_holders: Vec<String>,
    pub table_status: LockTableStatus,
    pub summary: NamespaceSummary,
}

/// Whether the lock table grants new requests, or why not.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::store) enum LockTableStatus {
    Open,
    Full,
    Paused,
    Migrating,
}

impl LockTableStatus {
    pub fn trouble(self) -> Option<StoreError> {
        match self {
            Self::Open => None,
            Self::Full => Some(StoreError::Unavailable(
                "it is out of memory, or so near its maxmemory that it may evict our keys"
                    .to_owned(),
            )),
            Self::Paused => Some(StoreError::GrantsSuspended(
                "it may have forgotten locks, so it grants none until their leases have ended",
            )),
            Self::Migrating => {
                Some(StoreError::GrantsSuspended("the namespace's keys are being migrated"))
            }
        }
    }
}

/// A key's state, or `None` if the stored value is not JSON.
#[derive(Clone, Debug)]
pub(in crate::store) struct StoredState(pub Option<Box<RawValue>>);

impl<'de> Deserialize<'de> for StoredState {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(None))
    }
}

impl Visitor<'_> for StoredState {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a key's value, or false")
    }

    /// Lua gives `false` for a key that has no state.
    fn visit_bool<E: de::Error>(self, _: bool) -> Result<Self, E> {
        Ok(Self(Some(RawValue::NULL.to_owned())))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        Ok(Self(serde_json::from_str(text).ok()))
    }

    /// A value comes as bytes only if it is not UTF-8.
    fn visit_bytes<E: de::Error>(self, _: &[u8]) -> Result<Self, E> {
        Ok(Self(None))
    }
}

pub(in crate::store) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, StoreError> {
    rmp_serde::from_slice(bytes).map_err(|error| StoreError::Malformed(error.to_string()))
}
