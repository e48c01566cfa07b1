//! Turns the script's answers and notices into the events of each lock request.

use rustc_hash::FxHashMap;
use tokio::time::Instant;
use tracing::warn;

use super::tracked::{Phase, TrackedRequest};
use super::{LockClient, Operation, RequestId};
use crate::store::error::StoreError;
use crate::store::locks::commit::Commit;
use crate::store::locks::event::{CommitAnswer, Follower, LockEvent};
use crate::store::script::reply::{AnswerKind, ScriptAnswer};
use crate::store::session::CallResult;

impl LockClient {
    pub(super) fn end_call(&mut self, result: Result<CallResult, StoreError>) {
        let (sent, later) = (std::mem::take(&mut self.sent), std::mem::take(&mut self.unsent));
        self.call = None;
        self.end_receipts(result.as_ref().ok().map(|result| &result.reply));
        match result {
            Ok(result) => self.on_reply(sent, result),
            Err(error) => {
                for (id, operation) in sent {
                    self.on_failure(id, operation, &error);
                }
            }
        }
        // Operations that are repeated go before those that were queued during the call.
        self.unsent.extend(later);
        for notice in std::mem::take(&mut self.early_notices) {
            let is_in_reply = false;
            self.on_notice(notice, is_in_reply);
        }
    }

    fn on_reply(&mut self, sent: Vec<(RequestId, Operation)>, result: CallResult) {
        let CallResult { reply, unreplicated } = result;
        let why_closed = reply.table_status.trouble().or_else(|| unreplicated.clone());
        self.position = reply.summary.position;
        let by_id = |answer: ScriptAnswer| Some((self.id_of(&answer.owner)?, answer));
        let mut answers: FxHashMap<_, _> = reply.answers.into_iter().filter_map(by_id).collect();
        // Uncontended commits and grants have no entry in `answers`. The reply lists each by its number, from 1,
        // among the call's commits or acquires, and has the state of all those grants in one list.
        let mut committed = reply.committed.into_iter().peekable();
        let mut granted = reply.granted.into_iter().zip(reply.tokens).peekable();
        let mut state = reply.state.into_iter();
        let (mut commits, mut acquires) = (0, 0);
        for (id, operation) in sent {
            let uncontended = match &operation {
                Operation::Commit(_) => {
                    commits += 1;
                    committed.next_if_eq(&commits).map(|_| ScriptAnswer::committed())
                }
                Operation::Acquire { keys, .. } => {
                    acquires += 1;
                    granted.next_if(|(number, _)| *number == acquires).map(|(_, token)| {
                        ScriptAnswer::granted(token, state.by_ref().take(*keys).collect())
                    })
                }
                _ => None,
            };
            // A missing answer counts as `Ready`, which means that a renewal is to fetch the answer.
            let answer = uncontended.or_else(|| answers.remove(&id)).unwrap_or_default();
            let refusal = match answer.is {
                // A renewal (`Held`) must be confirmed too: a promoted replica of Redis would count the lease from the
                // last renewal that it saw.
                AnswerKind::Granted
                | AnswerKind::Partial
                | AnswerKind::Duplicate
                | AnswerKind::Held
                | AnswerKind::Extended
                | AnswerKind::Committed => &unreplicated,
                AnswerKind::Closed => &why_closed,
                _ => &None,
            };
            match refusal {
                Some(error) => self.on_failure(id, operation, error),
                None => self.on_answer(id, operation, answer),
            }
        }
        self.unfinished_lines = reply.unfinished;
        for notice in reply.notices {
            self.on_notice(notice, unreplicated.is_none());
        }
    }

    /// Handles an operation that got no answer, or an answer that does not count.
    pub(super) fn on_failure(&mut self, id: RequestId, operation: Operation, error: &StoreError) {
        match operation {
            Operation::Acquire { .. } if self.requests.contains_key(&id) => {
                self.release(id);
                self.events.push((id, LockEvent::Dropped(Some(error.clone()))));
            }
            Operation::Acquire { .. } => {}
            Operation::Renew => self.renewals.push_back(id),
            // An empty list says that no follower has joined.
            Operation::Extend(_) => self.events.push((id, LockEvent::Extended(Vec::new()))),
            Operation::Commit(_) | Operation::Release { .. } => {
                self.unsent.push_back((id, operation))
            }
        }
        if let Some(tracked) = self.requests.get_mut(&id) {
            tracked.is_in_call = false;
        }
    }

    fn on_answer(&mut self, id: RequestId, operation: Operation, answer: ScriptAnswer) {
        if matches!(answer.is, AnswerKind::Held | AnswerKind::Released) && !answer.error.is_empty()
        {
            warn!(error = answer.error, "Redis has refused to save a checkpoint");
        }
        let (now, session_start) = (Instant::now(), self.session().started);
        let Some(tracked) = self.requests.get_mut(&id) else { return };
        tracked.is_in_call = false;
        let event = match (operation, tracked.phase) {
            (Operation::Commit(commit), _) => return self.on_commit_answer(id, &commit, answer),
            (Operation::Extend(requests), _) => {
                let followers = answer.followers.into_iter().zip(&requests);
                let read = followers.map_while(|(answer, request)| {
                    Follower::read(answer, request, &tracked.request).ok()
                });
                Some(LockEvent::Extended(read.collect()))
            }
            (_, Phase::Expiring) => None,
            (_, Phase::Holding) if answer.is == AnswerKind::Held => {
                tracked.note_renewal(self.sent_at, session_start);
                None
            }
            (_, Phase::Holding) => {
                tracked.phase = Phase::Expiring;
                Some(LockEvent::Expiring(now))
            }
            (_, Phase::Requested | Phase::Waiting) => {
                tracked.confirm_and_plan_renewal(self.sent_at, session_start);
                tracked.on_answer(answer, now)
            }
        };
        self.emit(id, event);
    }

    fn on_commit_answer(&mut self, id: RequestId, commit: &Commit, answer: ScriptAnswer) {
        let committed = match answer.is {
            AnswerKind::Committed => CommitAnswer::Committed,
            AnswerKind::Conflict => CommitAnswer::Conflict,
            AnswerKind::Cancelled => CommitAnswer::Cancelled,
            AnswerKind::Taken => CommitAnswer::Taken,
            AnswerKind::Refused => CommitAnswer::Refused(StoreError::Refused(answer.error)),
            _ => CommitAnswer::LeaseLost,
        };
        match (&commit.job_still_running, &committed, self.requests.get_mut(&id)) {
            (Some(_), CommitAnswer::LeaseLost, Some(tracked)) => {
                (tracked.phase, tracked.renew_at) = (Phase::Expiring, None);
                self.events.push((id, LockEvent::Expiring(Instant::now())));
            }
            // Whether or not the writes were made, Redis has left the request to the group's job that still runs.
            (Some((_request, its_token)), _, Some(tracked)) => tracked.token = *its_token,
            (_, CommitAnswer::LeaseLost | CommitAnswer::Refused(_), _) => self.release(id),
            // With any other answer, Redis has ended the request.
            _ => self.forget_without_release(id),
        }
        self.events.push((id, LockEvent::Committed(committed)));
    }

    /// Handles a notice. `is_in_reply` says that it came in the reply to a call that lacks no confirmation from
    /// Redis's replicas, so it can be trusted like an answer.
    pub(super) fn on_notice(&mut self, mut notice: ScriptAnswer, is_in_reply: bool) {
        let Some(id) = self.id_of(&notice.owner) else {
            // The request belongs to another lock client of this session.
            return self.session().route_notice(notice);
        };
        let must_ask_again = match notice.is {
            AnswerKind::Waiting => false,
            // A client that `waits_for_grants` trusts a grant only once Redis's replicas have it, which a notice does
            // not show. An epoch is named by its first token, so a lower token is a late notice of an earlier epoch.
            AnswerKind::Granted => self.waits_for_grants() || notice.token < self.position.epoch,
            _ => true,
        };
        if must_ask_again && !is_in_reply {
            // `Ready` has the request renewed at once, which fetches its answer.
            notice.is = AnswerKind::Ready;
        }
        if notice.is == AnswerKind::Granted {
            self.session().checkpointed_jobs.add(&notice.checkpointed_jobs);
            self.position.token = self.position.token.max(notice.token);
        }
        match self.requests.get_mut(&id) {
            Some(tracked) if tracked.is_in_call => self.early_notices.push(notice),
            Some(tracked) if tracked.phase == Phase::Waiting => {
                let event = tracked.on_answer(notice, Instant::now());
                self.emit(id, event);
            }
            _ => {}
        }
    }

    /// Queues an event for the caller, ends the request if the event is its last, and brings the timer
    /// forward if need be.
    fn emit(&mut self, id: RequestId, event: Option<LockEvent>) {
        match event {
            Some(LockEvent::Duplicate(_) | LockEvent::Oversized(_)) => {
                self.forget_without_release(id)
            }
            Some(LockEvent::Refused(_) | LockEvent::Dropped(_)) => self.release(id),
            _ => {}
        }
        let due = self.requests.get(&id).and_then(TrackedRequest::due_at);
        if let Some(due) = due.filter(|due| *due < self.timer.deadline()) {
            self.timer.as_mut().reset(due);
        }
        self.events.extend(event.map(|event| (id, event)));
    }
}
