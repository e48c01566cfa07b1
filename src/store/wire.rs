//! The lock table's script, and what is sent to it and back. `lua/` has each operation's contract.

use std::sync::LazyLock;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::StoreError;

pub(super) const SOURCE: &str = concat!(
    include_str!("lua/requests.lua"),
    include_str!("lua/locks.lua"),
    include_str!("lua/lines.lua"),
    include_str!("lua/renew.lua"),
    include_str!("lua/acquire.lua"),
    include_str!("lua/release.lua"),
    include_str!("lua/commit.lua"),
    include_str!("lua/batch.lua"),
);

pub(super) static SCRIPT: LazyLock<redis::Script> = LazyLock::new(|| redis::Script::new(SOURCE));

/// Times are in milliseconds, but for a limit's interval.
#[derive(Serialize)]
#[serde(tag = "op", rename_all = "lowercase")]
pub(super) enum Operation<'a> {
    Acquire {
        owner: &'a str,
        lease: u64,
        label: &'a str,
        writes: Vec<String>,
        reads: Vec<String>,
        state: Vec<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        limit: Option<WireLimit>,
        /// For an optimistic request, how many of the `state` keys it writes.
        #[serde(skip_serializing_if = "Option::is_none")]
        optimistic: Option<usize>,
        #[serde(skip_serializing_if = "Option::is_none")]
        record: Option<&'a str>,
    },
    Renew {
        owner: &'a str,
        waiting: bool,
    },
    Commit {
        owner: &'a str,
        token: u64,
        keys: Vec<&'a str>,
        values: Vec<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        expiry: Option<u64>,
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        versions: &'a [String],
        records: &'a [String],
        outputs: &'a str,
        remember: u64,
    },
    Release {
        owner: &'a str,
    },
}

#[derive(Serialize)]
pub(super) struct WireLimit {
    pub name: String,
    pub running: Option<u32>,
    /// Microseconds between starts.
    pub interval: Option<u64>,
    pub burst: Option<u32>,
}

impl Operation<'_> {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(256);
        // Writing strings and numbers to memory cannot fail.
        let _ = rmp_serde::encode::write_named(&mut bytes, self);
        bytes
    }
}

pub(super) fn milliseconds(duration: std::time::Duration) -> u64 {
    u64::try_from(duration.as_nanos().div_ceil(1_000_000)).unwrap_or(u64::MAX)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Granted,
    Duplicate,
    Waiting,
    /// Only in a notice: there is news, too large to carry; ask for it.
    #[default]
    Ready,
    Full,
    Held,
    Lost,
    Committed,
    Conflict,
    Cancelled,
    Released,
}

/// An operation's answer, or with `owner` a notice. Which fields are set depends on `is`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Answer {
    pub is: Kind,
    pub owner: String,
    pub token: u64,
    pub state: Vec<ByteBuf>,
    pub versions: Vec<String>,
    pub record: ByteBuf,
    pub line: String,
    pub retry_ms: u64,
}

#[derive(Deserialize)]
pub(super) struct BatchReply {
    pub answers: Vec<Answer>,
    pub notices: Vec<Answer>,
    pub full: bool,
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, StoreError> {
    rmp_serde::from_slice(bytes).map_err(|error| StoreError::Malformed(error.to_string()))
}
