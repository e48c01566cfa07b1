//! A message's headers: the names of leasehold's own, whose the others are, and reading their values.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString};
use serde_json::Value;

use super::values::{self, entry_size};

/// The names of our headers. Their names and values are part of the stored format, and `docs/format.md` says what
/// each one holds.
pub(crate) mod header {
    pub const JOB: &str = "leasehold-job";
    pub const ATTEMPTS: &str = "leasehold-attempts";
    pub const UNROUTED: &str = "leasehold-unrouted";
    pub const DEFERRALS: &str = "leasehold-deferrals";
    pub const WAITING_SINCE: &str = "leasehold-waiting-since";
    pub const SET_ASIDE: &str = "leasehold-set-aside";
    pub const DEFER_REPLIES: &str = "leasehold-defer-replies";
    pub const AWAITED: &str = "leasehold-awaited";
    pub const DUE: &str = "leasehold-due";
    pub const EXPIRES: &str = "leasehold-expires";
    pub const PLACE: &str = "leasehold-place";
    pub const ORIGIN: &str = "leasehold-origin";
    pub const DEBOUNCED: &str = "leasehold-debounced";
    pub const LAST_ERROR: &str = "leasehold-last-error";
    pub const RUN_NOW: &str = "leasehold-run-now";
    pub const LINEAGE: &str = "leasehold-lineage";
    pub const TRACEPARENT: &str = "leasehold-traceparent";
    pub const ROUTING_KEY: &str = "leasehold-routing-key";
    pub const USER_ID: &str = "leasehold-user-id";
    /// `lapin` reads a NUL in a text property, but cannot write one. So a copy has such properties in this table too,
    /// or its job's id and keys could differ from those of the first message.
    pub const WITH_NUL: &str = "leasehold-with-nul";
    pub const REASON: &str = "leasehold-reason";
    pub const ERROR: &str = "leasehold-error";
    pub const DIED_AT: &str = "leasehold-died-at";
    /// A random text that goes into a dead letter's id, so that equal letters have different ids.
    pub const LETTER: &str = "leasehold-letter";
    pub const DEAD_JOB: &str = "leasehold-dead-job";
    pub const DEAD_ID: &str = "leasehold-dead-id";
    pub const OUTCOME: &str = "leasehold-outcome";
}

/// The most bytes of a producer's headers. All properties must fit one frame of 128 KiB, and this
/// leaves room for our headers and the broker's.
pub(crate) const MAX_HEADER_BYTES: usize = 112 * 1024;

/// Whether the broker adds or acts on the header. On a copy, such a header would route the message
/// twice, or have it dropped as a cycle.
pub(crate) fn is_broker_header(name: &str) -> bool {
    matches!(name, "CC" | "BCC" | "x-death" | "x-delivery-count" | "x-acquired-count")
        || name.starts_with("x-first-death-")
        || name.starts_with("x-last-death-")
}

pub(super) fn is_producer_header(name: &str) -> bool {
    !name.starts_with("leasehold-") && !is_broker_header(name)
}

#[derive(Clone, Copy)]
pub(crate) struct Headers<'a>(pub &'a BasicProperties);

impl<'a> Headers<'a> {
    pub fn get(self, name: &str) -> Option<Value> {
        self.0.headers().as_ref()?.inner().get(name).map(values::to_json)
    }

    pub fn text(self, name: &str) -> Option<String> {
        self.get(name)?.as_str().map(str::to_owned)
    }

    pub fn number(self, name: &str) -> Option<u64> {
        self.get(name)?.as_u64()
    }

    pub fn time(self, name: &str) -> Option<SystemTime> {
        // A time past this limit, which is in the year 6429, might not be writable in RFC 3339.
        let milliseconds = self.number(name).filter(|&number| number < 1 << 47)?;
        Some(UNIX_EPOCH + Duration::from_millis(milliseconds))
    }

    /// The job's number among the jobs of its `debounce` key.
    ///
    /// Format 1, the older stored format, wrote `true` and no number. Such jobs are numbered by when they
    /// were first due. The header of one that has been retried no longer tells that, so it counts as the
    /// oldest.
    pub fn debounce_number(self) -> Option<u64> {
        let has_run = || self.count(header::ATTEMPTS) + self.count(header::DEFER_REPLIES) > 0;
        let due = || self.number(header::DUE).filter(|&due| due < 1 << 47 && !has_run());
        // Redis's scripts count exactly up to 2^53.
        let number = self.get(header::DEBOUNCED)?.as_u64().filter(|&number| number < 1 << 53);
        number.or_else(due).or(Some(crate::job::OLDEST_DEBOUNCED))
    }

    /// Reads a counter, which is zero if the header is missing. It is capped, so that adding cannot
    /// overflow.
    pub fn count(self, name: &str) -> u32 {
        self.number(name).map_or(0, |count| count.min(1 << 30) as u32)
    }

    /// The broker's notes on each time that it dead-lettered the message, the latest first.
    pub fn deaths(self) -> Value {
        self.get("x-death").unwrap_or_default()
    }

    /// How often a quorum queue has delivered the message before.
    pub fn delivery_count(self) -> u32 {
        self.count("x-delivery-count")
    }

    pub fn all(self) -> impl Iterator<Item = (&'a ShortString, &'a AMQPValue)> {
        self.0.headers().iter().flatten()
    }

    pub fn producer_headers(self) -> impl Iterator<Item = (&'a ShortString, &'a AMQPValue)> {
        self.all().filter(|(name, _)| is_producer_header(name.as_str()))
    }

    /// The bytes of all headers that a copy carries over.
    pub fn size(self) -> usize {
        self.producer_headers().map(entry_size).sum()
    }
}
