//! The events that a [`LockClient`](super::LockClient) reports about each of its lock requests.

use serde_json::value::RawValue;
use tokio::time::Instant;

use super::request::LockRequest;
use crate::store::error::StoreError;
use crate::store::records::record::Outputs;
use crate::store::script::reply::ScriptAnswer;

#[derive(Debug)]
pub(crate) enum LockEvent {
    Granted(Grant),
    /// The request waits in the line of this lock.
    Waiting {
        lock: String,
    },
    /// The job is done already. This event ends the request.
    Duplicate(Outputs),
    /// The request's keys together have this many bytes of state, which is more than the config's `bounds` allow
    /// one job. This event ends the request.
    Oversized(usize),
    /// The request has ended with an error that a new request would probably meet too.
    Refused(StoreError),
    /// The request has ended because it expired or Redis is not available. It may be made again.
    Dropped(Option<StoreError>),
    /// The answer to `extend`, which lists the followers up to the first one that cannot join.
    Extended(Vec<Follower>),
    /// The lease is lost or about to be, and its holder must be gone by this time.
    Expiring(Instant),
    Committed(CommitAnswer),
}

#[derive(Debug)]
pub(crate) struct Grant {
    pub token: u64,
    /// The state of each of the request's keys.
    pub state: Vec<Box<RawValue>>,
}

#[derive(Debug)]
pub(crate) enum Follower {
    /// The follower may run. Its state lacks the keys of the group's first job, which the caller has
    /// already.
    Granted(Grant),
    Duplicate(Outputs),
}

/// The outcome of a commit. With any outcome but `Committed`, nothing was written.
#[derive(Debug)]
pub(crate) enum CommitAnswer {
    Committed,
    LeaseLost,
    /// A key of an optimistic job has changed, or another job holds it.
    Conflict,
    /// The operator has cancelled one of the commit's jobs.
    Cancelled,
    /// A redelivery has replaced the delivery of one of the commit's jobs, which may then have no effect.
    Taken,
    Refused(StoreError),
}

impl Grant {
    pub(in crate::store) fn read<'a>(
        answer: ScriptAnswer,
        keys: impl Iterator<Item = &'a String>,
    ) -> Result<Self, StoreError> {
        let state = keys
            .zip(answer.state)
            .map(|(key, value)| value.0.ok_or_else(|| StoreError::state_is_not_json(key)));
        Ok(Self { token: answer.token, state: state.collect::<Result<_, _>>()? })
    }
}

impl Follower {
    pub(in crate::store) fn read(
        answer: ScriptAnswer,
        request: &LockRequest,
        first: &LockRequest,
    ) -> Result<Self, StoreError> {
        // The answer has a record only if the job is done already.
        if answer.record.is_empty() {
            Grant::read(answer, request.keys.iter().filter(|key| !first.keys.contains(key)))
                .map(Self::Granted)
        } else {
            Outputs::from_record(&answer.record).map(Self::Duplicate)
        }
    }
}
