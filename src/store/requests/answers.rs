//! Turning Redis's answers and notices into news of each request.

use rustc_hash::FxHashMap;
use tokio::time::Instant;

use super::{LockClient, Operation, RequestId};
use crate::store::claim::Commit;
use crate::store::entry::{Entry, Phase};
use crate::store::error::StoreError;
use crate::store::news::{Committed, Follower, LockEvent};
use crate::store::session::Called;
use crate::store::wire::{Answer, Kind};

impl LockClient {
    pub(super) fn end_call(&mut self, called: Result<Called, StoreError>) {
        let (sent, later) = (std::mem::take(&mut self.sent), std::mem::take(&mut self.unsent));
        self.call = None;
        self.end_receipts(called.as_ref().ok().map(|called| &called.reply));
        match called {
            Ok(called) => self.hear_reply(sent, called),
            Err(error) => {
                sent.into_iter().for_each(|(id, operation)| self.fail(id, operation, &error))
            }
        }
        // What is repeated goes before what has come since.
        self.unsent.extend(later);
        std::mem::take(&mut self.early_notices)
            .into_iter()
            .for_each(|notice| self.hear_notice(notice, false));
    }

    fn hear_reply(&mut self, sent: Vec<(RequestId, Operation)>, called: Called) {
        let trouble = called.trouble();
        let Called { reply, unreplicated } = called;
        self.position = reply.summary.position;
        let by_id = |answer: Answer| Some((self.id_of(&answer.owner)?, answer));
        let mut answers: FxHashMap<_, _> = reply.answers.into_iter().filter_map(by_id).collect();
        let mut committed = reply.committed.into_iter().peekable();
        let mut granted = reply.granted.into_iter().zip(reply.tokens).peekable();
        let mut state = reply.state.into_iter();
        let (mut commits, mut asks) = (0, 0);
        for (id, operation) in sent {
            let uncontended = match &operation {
                Operation::Commit(_) => {
                    commits += 1;
                    committed
                        .next_if_eq(&commits)
                        .map(|_| Answer { is: Kind::Committed, ..Answer::default() })
                }
                Operation::Ask { keys, .. } => {
                    asks += 1;
                    granted.next_if(|(number, _)| *number == asks).map(|(_, token)| {
                        let state = state.by_ref().take(*keys).collect();
                        Answer { is: Kind::Granted, token, state, ..Answer::default() }
                    })
                }
                _ => None,
            };
            let answer = uncontended.or_else(|| answers.remove(&id)).unwrap_or_default();
            let refusal = match answer.is {
                // A renewal too: a promoted replica would end the lease by the last one that it saw.
                Kind::Granted
                | Kind::Partial
                | Kind::Duplicate
                | Kind::Held
                | Kind::Extended
                | Kind::Committed => &unreplicated,
                Kind::Closed => &trouble,
                _ => &None,
            };
            match refusal {
                Some(error) => self.fail(id, operation, error),
                None => self.hear_answer(id, operation, answer),
            }
        }
        self.unfinished_lines = reply.unfinished;
        reply
            .notices
            .into_iter()
            .for_each(|notice| self.hear_notice(notice, unreplicated.is_none()));
    }

    /// An operation has no answer that counts.
    pub(super) fn fail(&mut self, id: RequestId, operation: Operation, error: &StoreError) {
        match operation {
            Operation::Ask { .. } if self.entries.contains_key(&id) => {
                self.release(id);
                self.news.push((id, LockEvent::Dropped(Some(error.clone()))));
            }
            Operation::Ask { .. } => {}
            Operation::Renew => self.renewals.push_back(id),
            Operation::Extend(_) => self.news.push((id, LockEvent::Extended(Vec::new()))),
            Operation::Commit(_) | Operation::Release { .. } => {
                self.unsent.push_back((id, operation))
            }
        }
        self.entries.entry(id).and_modify(|entry| entry.is_in_call = false);
    }

    fn hear_answer(&mut self, id: RequestId, operation: Operation, answer: Answer) {
        let (now, origin) = (Instant::now(), self.session().started);
        let Some(entry) = self.entries.get_mut(&id) else { return };
        entry.is_in_call = false;
        let news = match (operation, entry.phase) {
            (Operation::Commit(commit), _) => return self.hear_commit(id, &commit, answer),
            (Operation::Extend(claims), _) => {
                let followers = answer.followers.into_iter().zip(&claims);
                let read = followers
                    .map_while(|(answer, claim)| Follower::read(answer, claim, &entry.claim).ok());
                Some(LockEvent::Extended(read.collect()))
            }
            (_, Phase::Expiring) => None,
            (_, Phase::Holding) if answer.is == Kind::Held => {
                entry.confirm(self.sent_at, origin);
                None
            }
            (_, Phase::Holding) => {
                entry.phase = Phase::Expiring;
                Some(LockEvent::Expiring(now))
            }
            (_, Phase::Asking | Phase::Waiting) => {
                entry.confirm(self.sent_at, origin);
                entry.hear(answer, now)
            }
        };
        self.tell(id, news);
    }

    fn hear_commit(&mut self, id: RequestId, commit: &Commit, answer: Answer) {
        let committed = match answer.is {
            Kind::Committed => Committed::Yes,
            Kind::Conflict => Committed::Conflict,
            Kind::Cancelled => Committed::Cancelled,
            Kind::Taken => Committed::Taken,
            Kind::Refused => Committed::Refused(StoreError::Refused(answer.error)),
            _ => Committed::LeaseLost,
        };
        match (&commit.except, &committed, self.entries.get_mut(&id)) {
            (Some(_), Committed::LeaseLost, Some(entry)) => {
                (entry.phase, entry.renew_at) = (Phase::Expiring, None);
                self.news.push((id, LockEvent::Expiring(Instant::now())));
            }
            (Some((_, token)), _, Some(entry)) => entry.token = *token,
            (_, Committed::LeaseLost | Committed::Refused(_), _) => self.release(id),
            _ => self.abandon(id),
        }
        self.news.push((id, LockEvent::Committed(committed)));
    }

    /// `is_in_reply` says that the notice came with the answers to a call, and counts as they do.
    pub(super) fn hear_notice(&mut self, mut notice: Answer, is_in_reply: bool) {
        let Some(id) = self.id_of(&notice.owner) else { return self.session().pass_on(notice) };
        let must_ask_again = match notice.is {
            Kind::Waiting => false,
            // A grant's token is its position. A late notice of an earlier epoch has a lower one.
            Kind::Granted => self.waits_for_grants() || notice.token < self.position.epoch,
            _ => true,
        };
        if must_ask_again && !is_in_reply {
            notice.is = Kind::Ready;
        }
        if notice.is == Kind::Granted {
            self.position.token = self.position.token.max(notice.token);
        }
        match self.entries.get_mut(&id) {
            Some(entry) if entry.is_in_call => self.early_notices.push(notice),
            Some(entry) if entry.phase == Phase::Waiting => {
                let news = entry.hear(notice, Instant::now());
                self.tell(id, news);
            }
            _ => {}
        }
    }

    /// Passes news on, and sets the timer for what has changed in the entry.
    fn tell(&mut self, id: RequestId, news: Option<LockEvent>) {
        match news {
            Some(LockEvent::Duplicate(_) | LockEvent::Oversized(_)) => self.abandon(id),
            Some(LockEvent::Refused(_) | LockEvent::Dropped(_)) => self.release(id),
            _ => {}
        }
        let due = self.entries.get(&id).and_then(Entry::due_at);
        if let Some(due) = due.filter(|due| *due < self.timer.deadline()) {
            self.timer.as_mut().reset(due);
        }
        self.news.extend(news.map(|news| (id, news)));
    }
}
