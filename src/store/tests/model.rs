//! A model of what the lock table may answer. It sees every answer and notice, decides nothing itself,
//! and objects to the first one that breaks a promise.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use super::Verdict;
use super::operations::{Action, Limit, Mode, TestOperation, TestRequest};
use super::table::Observed;
use crate::store::script::reply::{AnswerKind, ScriptAnswer};

const MAX_MOVES: u32 = 3;

macro_rules! require {
    ($condition:expr, $($objection:tt)+) => {
        if !$condition {
            return Err(format!($($objection)+));
        }
    };
}
pub(super) use require;

#[derive(Clone)]
pub struct ModelRequest {
    pub spec: Rc<TestRequest>,
    pub token: Option<u64>,
    locks: Vec<(String, Mode)>,
    expires: u64,
    ticket: u64,
    line: Option<String>,
    moves: u32,
    /// The time at which the request has been told to ask again.
    timer: u64,
    /// The request joined its line as the call ended, perhaps after a grant of the same moment.
    just_moved: bool,
    /// Time alone has cleared the request's way, which nobody announces. Its next poll finds out.
    overdue: bool,
}

impl ModelRequest {
    fn stands_in(&self, name: &str) -> bool {
        self.line.as_ref().is_some_and(|line| line == name || self.moves >= MAX_MOVES)
    }

    fn conflicts(&self, (name, mode): &(String, Mode)) -> bool {
        let both_read = |ours| ours == Mode::Read && *mode == Mode::Read;
        self.locks.iter().any(|(ours, our_mode)| ours == name && !both_read(*our_mode))
    }
}

#[derive(Default)]
pub struct Model {
    /// The live requests, by owner.
    pub requests: BTreeMap<String, ModelRequest>,
    /// What has happened at least once, so that the test can tell that it is not idle.
    pub seen: HashSet<String>,
    now: u64,
    tickets: u64,
    last_token: u64,
    state: HashMap<&'static str, String>,
    records: HashSet<String>,
    /// The answer to each commit, by token.
    commits: HashMap<u64, AnswerKind>,
    /// The times of the starts under each limit.
    starts: HashMap<&'static str, Vec<u64>>,
    unannounced: Vec<(String, String)>,
}

impl Model {
    pub fn set_clock(&mut self, now: u64) {
        let were_blocked = self.owners_with(|request| self.is_blocked_in_own_line(request));
        self.now = now;
        self.requests.retain(|_, request| request.expires > now);
        // A request that stands in all of its lines has its timer set for the one line that it was told of.
        // If time alone clears that line, the timer wakes the request, whatever happens in the others.
        let mut overdue = self.owners_with(|request| !self.is_blocked_in_own_line(request));
        overdue.retain(|owner| were_blocked.contains(owner));
        overdue.extend(self.owners_with(|request| self.is_neglected(request)));
        for (owner, request) in &mut self.requests {
            request.overdue |= overdue.contains(owner);
        }
    }

    fn owners_with(&self, condition: impl Fn(&ModelRequest) -> bool) -> HashSet<String> {
        let requests = self.requests.iter().filter(|(_, request)| condition(request));
        requests.map(|(owner, _)| owner.clone()).collect()
    }

    pub fn judge(&mut self, reply: &Observed) -> Verdict {
        for (call, answer) in &reply.answers {
            self.seen.insert(format!("{:?}", answer.is));
            self.judge_answer(call, answer).map_err(|why| format!("{why}: {call:?} {answer:?}"))?;
        }
        // Tokens tell the order of grants across sessions; other notices have none, and go first.
        let mut notices: Vec<_> = reply.notices.iter().collect();
        notices.sort_by_key(|notice| notice.token);
        for notice in notices {
            let waits = self.requests.get(&notice.owner).is_some_and(|other| other.token.is_none());
            require!(waits, "a notice for a request that does not wait: {notice:?}");
            self.seen.insert(format!("{:?} by notice", notice.is));
            self.judge_waiter(&notice.owner, notice, true)
                .map_err(|why| format!("{why}: {notice:?}"))?;
        }
        self.requests.values_mut().for_each(|request| request.just_moved = false);

        let changes = std::mem::take(&mut self.unannounced);
        require!(changes == reply.announced, "announced {:?} for {changes:?}", reply.announced);
        for (owner, request) in &self.requests {
            require!(request.overdue || !self.is_neglected(request), "{owner} was not woken");
        }
        Ok(())
    }

    fn judge_answer(
        &mut self,
        TestOperation { owner, spec, action }: &TestOperation,
        answer: &ScriptAnswer,
    ) -> Verdict {
        let expected = match action {
            Action::Acquire => {
                self.enter(owner, spec);
                return self.judge_renewal(owner, true, answer);
            }
            Action::Renew { waiting } => return self.judge_renewal(owner, *waiting, answer),
            Action::Extend(follower) => return self.judge_follower(owner, follower, answer),
            Action::Commit { grant, value, except, .. } => {
                let going_on = except
                    .as_ref()
                    .zip(self.requests.get(owner).filter(|other| other.token == Some(grant.token)));
                let going_on = going_on.map(|((follower, token), request)| {
                    let wanted = follower.locks();
                    let locks = request.locks.iter().filter(|(name, _)| {
                        wanted.iter().any(|(wanted_name, _)| wanted_name == name)
                    });
                    ModelRequest {
                        token: Some(*token),
                        locks: locks.cloned().collect(),
                        ..request.clone()
                    }
                });
                let committed = self.commit(owner, grant, value);
                self.requests.extend(going_on.map(|request| (owner.clone(), request)));
                committed
            }
            Action::Release => {
                self.requests.remove(owner);
                AnswerKind::Released
            }
        };
        require!(answer.is == expected, "expected {expected:?}");
        Ok(())
    }

    fn judge_follower(
        &mut self,
        owner: &str,
        follower: &TestRequest,
        answer: &ScriptAnswer,
    ) -> Verdict {
        let Some(joined) = answer.followers.first() else { return Ok(()) };
        let Some(mut request) = self.requests.remove(owner) else {
            return Err("an ended request grew".into());
        };
        request.ticket = u64::MAX;
        for lock in follower.locks() {
            if !request.locks.contains(&(lock.0.clone(), Mode::Write)) {
                require!(!self.is_taken(None, &lock), "overlap of a follower on {lock:?}");
                require!(
                    !self.is_promised(&request, &lock),
                    "a follower passed a waiter on {lock:?}"
                );
                request.locks.push(lock);
            }
        }
        require!(joined.token > self.last_token, "the token did not rise");
        require!(self.has_state(&follower.keys, joined), "stale state");
        self.last_token = joined.token;
        self.seen.insert("a follower".to_owned());
        self.requests.insert(owner.to_owned(), request);
        Ok(())
    }

    fn enter(&mut self, owner: &str, spec: &Rc<TestRequest>) {
        self.tickets += 1;
        self.requests.entry(owner.to_owned()).or_insert_with(|| ModelRequest {
            spec: spec.clone(),
            token: None,
            locks: spec.locks(),
            expires: 0,
            ticket: self.tickets,
            line: None,
            moves: 0,
            timer: 0,
            just_moved: false,
            overdue: false,
        });
    }

    fn judge_renewal(&mut self, owner: &str, waiting: bool, answer: &ScriptAnswer) -> Verdict {
        let Some(request) = self.requests.get_mut(owner) else {
            require!(answer.is == AnswerKind::Lost, "an ended request came back");
            return Ok(());
        };
        (request.expires, request.timer) = (self.now + request.spec.lease, u64::MAX);
        match request.token {
            None => return self.judge_waiter(owner, answer, false),
            Some(_) if !waiting => {
                require!(answer.is == AnswerKind::Held, "a live lease was not renewed")
            }
            Some(_) if request.spec.optimistic => {
                require!(answer.token > self.last_token, "newer state came with an older token");
                (request.token, self.last_token) = (Some(answer.token), answer.token);
                require!(self.is_current(owner, answer), "stale state");
            }
            Some(token) => {
                require!(answer.token == token, "a grant was not repeated");
                require!(self.is_current(owner, answer), "stale state");
            }
        }
        Ok(())
    }

    /// Judges what a request that holds nothing is told.
    fn judge_waiter(&mut self, owner: &str, answer: &ScriptAnswer, is_notice: bool) -> Verdict {
        let request = self.requests.get_mut(owner).unwrap();
        let is_done = request.spec.record.as_ref().is_some_and(|name| self.records.contains(name));
        require!(is_done == (answer.is == AnswerKind::Duplicate), "a duplicate was misjudged");
        match answer.is {
            AnswerKind::Duplicate => drop(self.requests.remove(owner)),
            AnswerKind::Granted => return self.judge_grant(owner, answer),
            AnswerKind::Waiting => {
                if request.line.replace(answer.line.clone()).is_some_and(|line| line != answer.line)
                {
                    request.just_moved |= is_notice && request.moves < MAX_MOVES;
                    request.moves += 1;
                }
                if request.moves >= MAX_MOVES {
                    self.seen.insert("a waiter in all of its lines".to_owned());
                }
                request.timer = request.timer.min(self.now + answer.retry_ms);
                request.overdue = false;
            }
            other => return Err(format!("{other:?} is no answer to a waiter")),
        }
        Ok(())
    }

    fn judge_grant(&mut self, owner: &str, grant: &ScriptAnswer) -> Verdict {
        let request = &self.requests[owner];
        for lock in &request.locks {
            require!(!self.is_taken(request.spec.limit, lock), "overlap on {lock:?}");
            let is_kept = request.spec.keeps
                && request.line.is_none()
                && lock.1 == Mode::Write
                && lock.0.starts_with("lock:");
            require!(
                is_kept || !self.is_promised(request, lock),
                "an older waiter was passed on {lock:?}"
            );
        }
        require!(grant.token > self.last_token, "the token did not rise");
        require!(self.is_current(owner, grant), "stale state");
        if let Some(limit) = request.spec.limit {
            require!(self.opens(limit) <= self.now, "the rate was exceeded");
            self.starts.entry(limit.name).or_default().push(self.now);
        }
        self.last_token = grant.token;
        let request = self.requests.get_mut(owner).unwrap();
        (request.token, request.line) = (Some(grant.token), None);
        Ok(())
    }

    fn commit(&mut self, owner: &str, grant: &ScriptAnswer, value: &str) -> AnswerKind {
        if self.requests.get(owner).is_none_or(|request| request.token != Some(grant.token)) {
            return self.commits.get(&grant.token).copied().unwrap_or(AnswerKind::Lost);
        }
        let is_current = self.is_current(owner, grant);
        let spec = self.requests.remove(owner).unwrap().spec;
        let is_held = spec.key_locks().any(|lock| self.is_taken(None, &lock));
        if spec.optimistic && (is_held || !is_current) {
            return *self.commits.entry(grant.token).or_insert(AnswerKind::Conflict);
        }
        assert!(is_current && !is_held, "the model let a key change under a lease");
        for key in &spec.keys[..spec.writes] {
            self.state.insert(key, value.to_owned());
            self.unannounced.push(((*key).to_owned(), value.to_owned()));
        }
        self.records.extend(spec.record.clone());
        *self.commits.entry(grant.token).or_insert(AnswerKind::Committed)
    }

    fn is_current(&self, owner: &str, grant: &ScriptAnswer) -> bool {
        self.has_state(&self.requests[owner].spec.keys, grant)
    }

    fn has_state(&self, keys: &[&str], grant: &ScriptAnswer) -> bool {
        let value = |key| self.state.get(key).map_or("null", String::as_str);
        keys.iter().map(value).eq(grant.state.iter().map(|stored| stored.0.as_ref().unwrap().get()))
    }

    /// Whether the holders leave no room for this lock.
    fn is_taken(&self, limit: Option<Limit>, lock: &(String, Mode)) -> bool {
        let room = if lock.1 == Mode::Limit { limit.and_then(|l| l.running) } else { Some(1) };
        let holders =
            self.requests.values().filter(|other| other.token.is_some() && other.conflicts(lock));
        room.is_some_and(|room| holders.count() >= room as usize)
    }

    /// Whether an older waiter that conflicts stands in this lock's line.
    fn is_promised(&self, request: &ModelRequest, lock: &(String, Mode)) -> bool {
        let mut older = self.requests.values().filter(|other| other.ticket < request.ticket);
        older.any(|other| !other.just_moved && other.stands_in(&lock.0) && other.conflicts(lock))
    }

    /// The first time at which no stretch would hold more than a burst and a start per interval.
    fn opens(&self, limit: Limit) -> u64 {
        let Some((interval, burst)) = limit.pace else { return 0 };
        let starts = self.starts.get(limit.name).into_iter().flatten().rev();
        starts.skip(burst as usize - 1).zip(1..).map(|(at, n)| at + n * interval).max().unwrap_or(0)
    }

    /// Whether the request waits although nothing blocks it where it stands, and no timer is set for
    /// its rate.
    fn is_neglected(&self, request: &ModelRequest) -> bool {
        let mut lines = request.locks.iter().filter(|(name, _)| request.stands_in(name));
        request.token.is_none() && !lines.any(|lock| self.blocks(request, lock))
    }

    fn is_blocked_in_own_line(&self, request: &ModelRequest) -> bool {
        let own_line = request.locks.iter().find(|(name, _)| request.line.as_ref() == Some(name));
        own_line.is_some_and(|lock| self.blocks(request, lock))
    }

    fn blocks(&self, request: &ModelRequest, lock: &(String, Mode)) -> bool {
        let is_paced =
            |limit| self.opens(limit) > self.now && request.timer <= self.opens(limit) + 1;
        self.is_taken(request.spec.limit, lock)
            || self.is_promised(request, lock)
            || lock.1 == Mode::Limit && request.spec.limit.is_some_and(is_paced)
    }
}
