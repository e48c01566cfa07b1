//! What a lock client tracks for each request: whether it waits or holds, and how long its lease is
//! sure to last.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::store::checkpoints::{CheckpointDiscard, CheckpointWrite};
use crate::store::error::StoreError;
use crate::store::locks::event::{Grant, LockEvent};
use crate::store::locks::request::LockRequest;
use crate::store::records::record::Outputs;
use crate::store::script::reply::{AnswerKind, ScriptAnswer, StoredState};

/// If no renewal succeeds, a holder is told to stop after this share of its lease.
const STOP_AT: f64 = 0.7;
/// The holder must be gone after this share of its lease. The rest allows for clocks that run apart.
const GONE_BY: f64 = 0.9;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// Redis has not answered yet.
    Requested,
    Waiting,
    Holding,
    /// The holder has been told to stop.
    Expiring,
}

pub(super) struct TrackedRequest {
    pub owner: String,
    pub request: Arc<LockRequest>,
    pub phase: Phase,
    /// The time at which the last call that extended the lease was sent. Redis counts the lease from no
    /// earlier.
    pub confirmed_at: Instant,
    /// The time of the next renewal. It is `None` before the first answer, and while a renewal is on
    /// its way.
    pub renew_at: Option<Instant>,
    /// The request has an operation in the call that is under way.
    pub is_in_call: bool,
    /// The token of the grant, or 0 before any part of one has come.
    pub token: u64,
    /// The hashes that an optimistic request's commit checks.
    pub versions: Vec<String>,
    /// The state that has come so far under `token`, if the grant's state takes several answers.
    pub partial_state: Vec<StoredState>,
    /// The request has been extended with followers.
    pub is_group: bool,
    /// An estimate of the request's number of locks, with those of its followers.
    pub locks: usize,
    /// The checkpoint that the next renewal, or the release, is to save.
    pub unsaved_checkpoint: Option<Box<CheckpointWrite>>,
    /// `unsaved_checkpoint` has not changed since the last renewal was sent.
    pub is_checkpoint_sent: bool,
    /// The checkpoint that the release is to discard.
    pub discard: Option<CheckpointDiscard>,
}

impl TrackedRequest {
    pub fn new(owner: String, request: Arc<LockRequest>, confirmed_at: Instant) -> Self {
        Self {
            owner,
            locks: request.lock_count(),
            request,
            phase: Phase::Requested,
            confirmed_at,
            renew_at: None,
            is_in_call: false,
            token: 0,
            versions: Vec::new(),
            partial_state: Vec::new(),
            is_group: false,
            unsaved_checkpoint: None,
            is_checkpoint_sent: false,
            discard: None,
        }
    }

    /// Notes an answer that extended the lease. Renewals fall on quarters of a lease since `session_start`,
    /// so that those of all requests share a call.
    pub fn confirm_and_plan_renewal(&mut self, sent: Instant, session_start: Instant) {
        let quarter = self.request.lease / 4;
        let past = (sent - session_start).as_nanos() % quarter.as_nanos().max(1);
        self.confirmed_at = sent;
        self.renew_at = Some(sent + quarter - Duration::from_nanos(past as u64));
    }

    /// Notes that a held lease has been renewed. A checkpoint that came too late for that renewal gets another at once.
    pub fn note_renewal(&mut self, sent: Instant, session_start: Instant) {
        self.confirm_and_plan_renewal(sent, session_start);
        if self.is_checkpoint_sent {
            self.unsaved_checkpoint = None;
        } else if self.unsaved_checkpoint.is_some() {
            self.renew_by(sent);
        }
    }

    pub fn stop_at(&self) -> Option<Instant> {
        (self.phase == Phase::Holding)
            .then(|| self.confirmed_at + self.request.lease.mul_f64(STOP_AT))
    }

    pub fn gone_by(&self) -> Instant {
        self.confirmed_at + self.request.lease.mul_f64(GONE_BY)
    }

    /// The time at which the request must next be renewed, or its holder stopped.
    pub fn due_at(&self) -> Option<Instant> {
        self.renew_at.into_iter().chain(self.stop_at()).min()
    }

    pub fn renew_by(&mut self, time: Instant) {
        self.renew_at = self.renew_at.map(|planned| planned.min(time));
    }

    /// Applies an answer or a notice to a request that holds nothing yet, and returns any event for the
    /// caller.
    pub fn on_answer(&mut self, mut answer: ScriptAnswer, now: Instant) -> Option<LockEvent> {
        self.phase = Phase::Waiting;
        if matches!(answer.is, AnswerKind::Partial | AnswerKind::Granted) && answer.skipped > 0 {
            self.partial_state.truncate(answer.skipped);
            self.partial_state.append(&mut answer.state);
            answer.state = std::mem::take(&mut self.partial_state);
        }
        match answer.is {
            AnswerKind::Partial => {
                (self.token, self.partial_state) = (answer.token, answer.state);
                self.renew_by(now);
                None
            }
            AnswerKind::Waiting => {
                // A notice may be old, so it can only bring the next poll forward.
                let wait = Duration::from_millis(answer.retry_ms);
                self.renew_by(now + wait.min(self.request.lease));
                Some(LockEvent::Waiting { lock: answer.line })
            }
            AnswerKind::Granted if now < self.confirmed_at + self.request.lease / 2 => {
                (self.phase, self.token) = (Phase::Holding, answer.token);
                (self.versions, self.partial_state) =
                    (std::mem::take(&mut answer.versions), Vec::new());
                let grant = Grant::read(answer, self.request.keys.iter());
                Some(grant.map_or_else(LockEvent::Refused, LockEvent::Granted))
            }
            // Too little of the lease is left to start on, or the answer was too large to carry. A
            // renewal fetches the grant.
            AnswerKind::Granted | AnswerKind::Ready => {
                self.renew_by(now);
                None
            }
            AnswerKind::Duplicate => Some(
                Outputs::from_record(&answer.record)
                    .map_or_else(LockEvent::Refused, LockEvent::Duplicate),
            ),
            AnswerKind::Oversized => Some(LockEvent::Oversized(answer.size)),
            AnswerKind::Refused => Some(LockEvent::Refused(StoreError::Refused(answer.error))),
            // After any other answer the request neither waits nor holds.
            _ => Some(LockEvent::Dropped(None)),
        }
    }
}
