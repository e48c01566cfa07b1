//! The reasons for which a job goes to the dead letters.

use std::sync::Arc;

use serde_json::value::RawValue;

/// The value of a dead letter's `leasehold-reason` header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeathReason {
    /// The job's handler said that no retry can help.
    Rejected,
    /// An attempt has failed, and in a dead letter that was the job's last.
    Exhausted,
    /// The job has passed a timeout that its handler had set, and called final.
    TimedOut,
    /// No job took the message, however often it was offered to a replica.
    Unrouted,
    /// The message lacks a value that its type, a key or its id is made of.
    Template,
    /// The job exceeds one of the config's bounds.
    TooLarge,
    /// A property or a header of the message cannot be read.
    Unreadable,
    /// The job had not started by its `expires`.
    Expired,
    /// The job keeps killing the daemon.
    Crashed,
    /// The message has no id, and either it or an equal message has committed.
    MaybeDone,
    /// The handler answered `done`, but did not commit with its claim in the job's database.
    Uncommitted,
    /// This letter is not a job. It holds the headers of a job whose dead letter had no room for them.
    Headers,
}

impl DeathReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Exhausted => "exhausted",
            Self::TimedOut => "timed_out",
            Self::Unrouted => "unrouted",
            Self::Template => "template",
            Self::TooLarge => "too_large",
            Self::Unreadable => "unreadable",
            Self::Expired => "expired",
            Self::Crashed => "crashed",
            Self::MaybeDone => "maybe_done",
            Self::Uncommitted => "uncommitted",
            Self::Headers => "headers",
        }
    }
}

/// Why a job has failed. The `reason` is what its dead letter says, if the job is not retried instead.
#[derive(Clone, Debug)]
pub(crate) struct FailureCause {
    pub reason: DeathReason,
    pub error: String,
    /// The job's id, if the message could not be decoded but its id could.
    pub id: Option<Arc<str>>,
    /// What the handler has given for a producer that waits, in place of the error.
    pub answer: Option<Box<RawValue>>,
}

impl FailureCause {
    pub fn new(reason: DeathReason, error: impl ToString) -> Self {
        Self { reason, error: error.to_string(), id: None, answer: None }
    }
}
