//! The lock table's script, and its replies. `lua/table` has each operation's contract.

use std::fmt;
use std::sync::LazyLock;

use serde::de::{self, DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer};
use serde_bytes::ByteBuf;
use serde_json::value::RawValue;

use super::error::StoreError;

/// Makes each file a function, so that it has its own scope and costs nothing until it is imported.
macro_rules! lua_files {
    ($($name:literal),*) => {
        concat!(
            "local files, loaded = {}, {}\n",
            "local function import(name) loaded[name] = loaded[name] or files[name]() return loaded[name] end\n",
            $("files.", $name, " = function()\n", include_str!(concat!("lua/table/", $name, ".lua")), "end\n",)*
            include_str!("lua/table/call.lua"),
        )
    };
}

pub(super) const SOURCE: &str = lua_files!(
    "context",
    "state",
    "uncontended",
    "requests",
    "locks",
    "lines",
    "commit",
    "extend",
    "operations",
    "places",
    "sequencing",
    "halts"
);

pub(super) static SCRIPT: LazyLock<redis::Script> = LazyLock::new(|| redis::Script::new(SOURCE));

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
    Oversized,
    Full,
    Held,
    Lost,
    Extended,
    Committed,
    Conflict,
    Cancelled,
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
    pub full: bool,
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
