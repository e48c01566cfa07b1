//! One request as its owner knows it: whether it waits or holds, and how long its lease is sure to last.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::claim::LockRequest;
use super::error::StoreError;
use super::news::{Grant, LockEvent};
use super::record::Outputs;
use super::wire::{Answer, Kind, Stored};

/// With no renewal, a holder is told to stop after this share of its lease,
const STOP_AT: f64 = 0.7;
/// and must be gone after this one. The rest allows for clocks that run apart.
const GONE_BY: f64 = 0.9;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// Redis has not answered yet.
    Asking,
    Waiting,
    Holding,
    /// Its holder has been told to stop.
    Expiring,
}

pub(super) struct Entry {
    pub owner: String,
    pub claim: Arc<LockRequest>,
    pub phase: Phase,
    /// When the last call that extended it was sent: Redis counts the lease from no earlier.
    pub confirmed: Instant,
    /// `None` before the first answer, and while a renewal is on its way.
    pub renew_at: Option<Instant>,
    /// It has an operation in the call that is under way.
    pub is_in_call: bool,
    pub token: u64,
    pub versions: Vec<String>,
    /// The state that has come so far with `token`, if it takes several answers.
    pub partial_state: Vec<Stored>,
    pub is_group: bool,
    /// About how many locks it has, with those of its followers.
    pub locks: usize,
}

impl Entry {
    pub fn new(owner: String, claim: Arc<LockRequest>, now: Instant) -> Self {
        Self {
            owner,
            locks: claim.lock_count(),
            claim,
            phase: Phase::Asking,
            confirmed: now,
            renew_at: None,
            is_in_call: false,
            token: 0,
            versions: Vec::new(),
            partial_state: Vec::new(),
            is_group: false,
        }
    }

    /// Notes an answer that extended the lease. Renewals fall on quarters of a lease since `origin`,
    /// so that those of all requests share a call.
    pub fn confirm(&mut self, sent: Instant, origin: Instant) {
        let quarter = self.claim.lease / 4;
        let past = (sent - origin).as_nanos() % quarter.as_nanos().max(1);
        self.confirmed = sent;
        self.renew_at = Some(sent + quarter - Duration::from_nanos(past as u64));
    }

    pub fn stop_at(&self) -> Option<Instant> {
        (self.phase == Phase::Holding).then(|| self.confirmed + self.claim.lease.mul_f64(STOP_AT))
    }

    pub fn gone_by(&self) -> Instant {
        self.confirmed + self.claim.lease.mul_f64(GONE_BY)
    }

    /// When it next needs attention.
    pub fn due_at(&self) -> Option<Instant> {
        self.renew_at.into_iter().chain(self.stop_at()).min()
    }

    fn renew_by(&mut self, time: Instant) {
        self.renew_at = self.renew_at.map(|planned| planned.min(time));
    }

    /// Takes in an answer or a notice for a request that holds nothing yet.
    pub fn hear(&mut self, mut answer: Answer, now: Instant) -> Option<LockEvent> {
        self.phase = Phase::Waiting;
        if matches!(answer.is, Kind::Partial | Kind::Granted) && answer.skipped > 0 {
            self.partial_state.truncate(answer.skipped);
            self.partial_state.append(&mut answer.state);
            answer.state = std::mem::take(&mut self.partial_state);
        }
        match answer.is {
            Kind::Partial => {
                (self.token, self.partial_state) = (answer.token, answer.state);
                self.renew_by(now);
                None
            }
            Kind::Waiting => {
                // A notice may be old, so it can only bring the next poll forward.
                let wait = Duration::from_millis(answer.retry_ms);
                self.renew_by(now + wait.min(self.claim.lease));
                Some(LockEvent::Waiting {
                    lock: answer.line,
                    allowed_in: answer.paced.then_some(wait),
                })
            }
            Kind::Granted if now < self.confirmed + self.claim.lease / 2 => {
                (self.phase, self.token) = (Phase::Holding, answer.token);
                (self.versions, self.partial_state) =
                    (std::mem::take(&mut answer.versions), Vec::new());
                Some(
                    Grant::read(answer, self.claim.keys.iter())
                        .map_or_else(LockEvent::Refused, LockEvent::Granted),
                )
            }
            // Too little of the lease is left to start on, or the news was too large: ask now.
            Kind::Granted | Kind::Ready => {
                self.renew_by(now);
                None
            }
            Kind::Duplicate => Some(
                Outputs::from_record(&answer.record)
                    .map_or_else(LockEvent::Refused, LockEvent::Duplicate),
            ),
            Kind::Oversized => Some(LockEvent::Oversized(answer.size)),
            Kind::Refused => Some(LockEvent::Refused(StoreError::Refused(answer.error))),
            _ => Some(LockEvent::Dropped(None)),
        }
    }
}
