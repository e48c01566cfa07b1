//! What the lock table says of a request.

use std::time::Duration;

use serde_json::value::RawValue;
use tokio::time::Instant;

use super::claim::LockRequest;
use super::error::StoreError;
use super::record::Outputs;
use super::wire::Answer;

#[derive(Debug)]
pub(crate) enum LockEvent {
    Granted(Grant),
    /// In the line of this lock. `allowed_in` is set if a rate is all that holds it back.
    Waiting {
        lock: String,
        allowed_in: Option<Duration>,
    },
    /// The job is done already. This and the next three end the request.
    Duplicate(Outputs),
    /// Its keys have this many bytes of state, which is past the bound.
    Oversized(usize),
    /// Asking again is not likely to help.
    Refused(StoreError),
    /// It has lapsed, or Redis is not available; it may be made again.
    Dropped(Option<StoreError>),
    /// The answer to `extend`, up to the first follower that cannot join.
    Extended(Vec<Follower>),
    /// The lease is lost or about to be, and its holder must be gone by this time.
    Expiring(Instant),
    Committed(Committed),
}

#[derive(Debug)]
pub(crate) struct Grant {
    pub token: u64,
    /// A value for each of the claim's keys.
    pub state: Vec<Box<RawValue>>,
}

#[derive(Debug)]
pub(crate) enum Follower {
    /// Its state lacks the keys of the group's first job, which the caller has already.
    Granted(Grant),
    Duplicate(Outputs),
}

/// All but `Yes` wrote nothing.
#[derive(Debug)]
pub(crate) enum Committed {
    Yes,
    LeaseLost,
    Conflict,
    Cancelled,
    /// A redelivery has taken the place of one of its jobs.
    Taken,
    Refused(StoreError),
}

impl Grant {
    pub(super) fn read<'a>(
        answer: Answer,
        keys: impl Iterator<Item = &'a String>,
    ) -> Result<Self, StoreError> {
        let state = keys.zip(answer.state).map(|(key, value)| {
            let problem =
                || format!("the state of {key:?} is not JSON; replace it with `state set`");
            value.0.ok_or_else(|| StoreError::Malformed(problem()))
        });
        Ok(Self { token: answer.token, state: state.collect::<Result<_, _>>()? })
    }
}

impl Follower {
    pub(super) fn read(
        answer: Answer,
        claim: &LockRequest,
        first: &LockRequest,
    ) -> Result<Self, StoreError> {
        if answer.record.is_empty() {
            Grant::read(answer, claim.keys.iter().filter(|key| !first.keys.contains(key)))
                .map(Self::Granted)
        } else {
            Outputs::from_record(&answer.record).map(Self::Duplicate)
        }
    }
}
