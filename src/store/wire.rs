//! The lock table's replies. `lua/table` has each operation's contract.

use std::fmt;

use serde::de::{self, DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer};
use serde_bytes::ByteBuf;
use serde_json::value::RawValue;

use super::durability::Summary;
use super::error::StoreError;

pub(super) fn milliseconds(duration: std::time::Duration) -> u64 {
    u64::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Granted,
    Duplicate,
    Waiting,
    /// There is news, too large to carry; ask for it.
    #[default]
    Ready,
    /// It is granted, and has a part of its state; ask for the rest.
    Partial,
    Oversized,
    /// Redis grants nothing now; the reply's `granting` says why.
    Closed,
    Held,
    Lost,
    Extended,
    Committed,
    Conflict,
    Cancelled,
    Taken,
    Released,
    Refused,
}

/// An operation's answer, or a notice. Which fields are set depends on `is`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Answer {
    pub is: Kind,
    pub owner: String,
    pub token: u64,
    pub state: Vec<Stored>,
    /// How many keys come before those of `state`.
    pub skipped: usize,
    pub versions: Vec<String>,
    pub record: ByteBuf,
    pub line: String,
    pub retry_ms: u64,
    pub paced: bool,
    pub size: usize,
    pub error: String,
    /// Each has a `record`, or a `token` and `state`.
    pub followers: Vec<Answer>,
}

/// What `call.lua` returns.
#[derive(Debug, Deserialize)]
pub(super) struct Reply {
    /// The uncontended commits and asks, each by its number among its kind, from 1.
    pub committed: Vec<usize>,
    pub granted: Vec<usize>,
    /// For those that were granted: a token each, and the state of all in one list.
    pub tokens: Vec<u64>,
    pub state: Vec<Stored>,
    /// The answers to all other operations.
    pub answers: Vec<Answer>,
    pub notices: Vec<Answer>,
    /// Lines for the next call to advance.
    pub unfinished: Vec<String>,
    /// The deliveries that got no receipt, as a redelivery has taken their place.
    pub taken_holders: Vec<String>,
    pub granting: Granting,
    pub summary: Summary,
}

/// Whether the lock table grants new requests, or why not.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Granting {
    Open,
    Full,
    Paused,
    Migrating,
}

impl Granting {
    pub fn trouble(self) -> Option<StoreError> {
        match self {
            Self::Open => None,
            Self::Full => Some(StoreError::Unavailable(
                "it is out of memory, or so near its maxmemory that it may evict our keys"
                    .to_owned(),
            )),
            Self::Paused => Some(StoreError::Paused(
                "it may have forgotten locks, so it grants none until their leases have ended",
            )),
            Self::Migrating => Some(StoreError::Paused("the namespace's keys are being migrated")),
        }
    }
}

/// A key's state, unless that is not JSON.
#[derive(Clone, Debug)]
pub(super) struct Stored(pub Option<Box<RawValue>>);

impl<'de> Deserialize<'de> for Stored {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(None))
    }
}

impl Visitor<'_> for Stored {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a key's value, or false")
    }

    fn visit_bool<E: de::Error>(self, _: bool) -> Result<Self, E> {
        Ok(Self(Some(RawValue::NULL.to_owned())))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        Ok(Self(serde_json::from_str(text).ok()))
    }

    fn visit_bytes<E: de::Error>(self, _: &[u8]) -> Result<Self, E> {
        Ok(Self(None))
    }
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, StoreError> {
    rmp_serde::from_slice(bytes).map_err(|error| StoreError::Malformed(error.to_string()))
}
