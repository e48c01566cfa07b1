//! Why a job went to the dead letters.

use std::sync::Arc;

/// The value of a dead letter's `leasehold-reason` header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeathReason {
    /// Its handler said that no retry can help.
    Rejected,
    /// Its last attempt failed.
    Exhausted,
    /// No job took it, on any of its passes.
    Unrouted,
    /// It lacks a value that its type, a key or its id is made of.
    Template,
    /// It is past one of the config's bounds.
    TooLarge,
    /// A property or a header of its message cannot be read.
    Unreadable,
    /// It had not started by its `expires`.
    Expired,
    /// It keeps killing the daemon.
    Crashed,
    /// It has no id, and either it or an equal message has committed.
    MaybeDone,
    /// Its handler answered `done`, but did not commit with its claim in the job's database.
    Uncommitted,
    /// Not a job, but the headers of one whose dead letter had no room for them.
    Headers,
}

impl DeathReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Exhausted => "exhausted",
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

#[derive(Clone, Debug)]
pub(crate) struct DeathCause {
    pub reason: DeathReason,
    pub error: String,
    /// The id of a message that could not be decoded, where that much of it could.
    pub id: Option<Arc<str>>,
}

impl DeathCause {
    pub fn new(reason: DeathReason, error: impl ToString) -> Self {
        Self { reason, error: error.to_string(), id: None }
    }
}
