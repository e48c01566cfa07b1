//! What the lock table may answer. The model hears every answer and notice, decides nothing
//! itself, and objects to the first that breaks a promise.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use super::Verdict;
use super::calls::{Action, Ask, Call, Limit, Mode};
use super::table::Reply;
use crate::store::wire::{Answer, Kind};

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
pub struct Request {
    pub ask: Rc<Ask>,
    pub token: Option<u64>,
    claims: Vec<(String, Mode)>,
    expires: u64,
    ticket: u64,
    line: Option<String>,
    moves: u32,
    /// When it has been told to ask again.
    timer: u64,
    /// It joined its line as the batch ended, perhaps after a grant of the same moment.
    just_moved: bool,
    /// Time alone has cleared its way, which nobody announces; its next poll finds out.
    overdue: bool,
}

impl Request {
    fn stands_in(&self, name: &str) -> bool {
        self.line.as_ref().is_some_and(|line| line == name || self.moves >= MAX_MOVES)
    }

    fn conflicts(&self, (name, mode): &(String, Mode)) -> bool {
        let both_read = |ours| ours == Mode::Read && *mode == Mode::Read;
        self.claims.iter().any(|(ours, our_mode)| ours == name && !both_read(*our_mode))
    }
}

#[derive(Default)]
pub struct Model {
    /// The live ones, by owner.
    pub requests: BTreeMap<String, Request>,
    /// What has happened at least once, so that the test can tell that it is not idle.
    pub seen: HashSet<String>,
    now: u64,
    tickets: u64,
    last_token: u64,
    state: HashMap<&'static str, String>,
    records: HashSet<String>,
    /// By token.
    commits: HashMap<u64, Kind>,
    /// By limit.
    starts: HashMap<&'static str, Vec<u64>>,
    unannounced: Vec<(String, String)>,
}

impl Model {
    pub fn set_clock(&mut self, now: u64) {
        self.now = now;
        self.requests.retain(|_, request| request.expires > now);
        let overdue: Vec<bool> = self.requests.values().map(|r| self.is_neglected(r)).collect();
        for (request, overdue) in self.requests.values_mut().zip(overdue) {
            request.overdue |= overdue;
        }
    }

    pub fn judge(&mut self, reply: &Reply) -> Verdict {
        for (call, answer) in &reply.answers {
            self.seen.insert(format!("{:?}", answer.is));
            self.judge_answer(call, answer).map_err(|why| format!("{why}: {call:?} {answer:?}"))?;
        }
        // Tokens tell the order of grants across sessions; other notices have none, and go first.
        let mut notices: Vec<_> = reply.notices.iter().collect();
        notices.sort_by_key(|notice| notice.token);
        for notice in notices {
            let waits = self.requests.get(&notice.owner).is_some_and(|r| r.token.is_none());
            require!(waits, "a notice for a request that does not wait: {notice:?}");
            self.seen.insert(format!("{:?} by notice", notice.is));
            self.judge_news(&notice.owner, notice, true)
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

    fn judge_answer(&mut self, Call { owner, ask, action }: &Call, answer: &Answer) -> Verdict {
        let expected = match action {
            Action::Acquire => {
                self.enter(owner, ask);
                return self.judge_renewal(owner, true, answer);
            }
            Action::Renew { waiting } => return self.judge_renewal(owner, *waiting, answer),
            Action::Extend(follower) => return self.judge_follower(owner, follower, answer),
            Action::Commit { grant, value, except, .. } => {
                let going_on = except
                    .as_ref()
                    .zip(self.requests.get(owner).filter(|r| r.token == Some(grant.token)));
                let going_on = going_on.map(|((follower, token), request)| {
                    let wanted = follower.claims();
                    let claims = request
                        .claims
                        .iter()
                        .filter(|(name, _)| wanted.iter().any(|(its, _)| its == name));
                    Request {
                        token: Some(*token),
                        claims: claims.cloned().collect(),
                        ..request.clone()
                    }
                });
                let committed = self.commit(owner, grant, value);
                self.requests.extend(going_on.map(|request| (owner.clone(), request)));
                committed
            }
            Action::Release => {
                self.requests.remove(owner);
                Kind::Released
            }
        };
        require!(answer.is == expected, "expected {expected:?}");
        Ok(())
    }

    fn judge_follower(&mut self, owner: &str, follower: &Ask, answer: &Answer) -> Verdict {
        let Some(joined) = answer.followers.first() else { return Ok(()) };
        let Some(mut request) = self.requests.remove(owner) else {
            return Err("an ended request grew".into());
        };
        request.ticket = u64::MAX;
        for claim in follower.claims() {
            if !request.claims.contains(&(claim.0.clone(), Mode::Write)) {
                require!(!self.is_taken(None, &claim), "overlap of a follower on {claim:?}");
                require!(
                    !self.is_promised(&request, &claim),
                    "a follower passed a waiter on {claim:?}"
                );
                request.claims.push(claim);
            }
        }
        require!(joined.token > self.last_token, "the token did not rise");
        require!(self.has_state(&follower.keys, joined), "stale state");
        self.last_token = joined.token;
        self.seen.insert("a follower".to_owned());
        self.requests.insert(owner.to_owned(), request);
        Ok(())
    }

    fn enter(&mut self, owner: &str, ask: &Rc<Ask>) {
        self.tickets += 1;
        self.requests.entry(owner.to_owned()).or_insert_with(|| Request {
            ask: ask.clone(),
            token: None,
            claims: ask.claims(),
            expires: 0,
            ticket: self.tickets,
            line: None,
            moves: 0,
            timer: 0,
            just_moved: false,
            overdue: false,
        });
    }

    fn judge_renewal(&mut self, owner: &str, waiting: bool, answer: &Answer) -> Verdict {
        let Some(request) = self.requests.get_mut(owner) else {
            require!(answer.is == Kind::Lost, "an ended request came back");
            return Ok(());
        };
        (request.expires, request.timer) = (self.now + request.ask.lease, u64::MAX);
        match request.token {
            None => return self.judge_news(owner, answer, false),
            Some(_) if !waiting => {
                require!(answer.is == Kind::Held, "a live lease was not renewed")
            }
            Some(_) if request.ask.optimistic => {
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

    /// What a request that holds nothing is told.
    fn judge_news(&mut self, owner: &str, news: &Answer, is_notice: bool) -> Verdict {
        let request = self.requests.get_mut(owner).unwrap();
        let is_done = request.ask.record.as_ref().is_some_and(|name| self.records.contains(name));
        require!(is_done == (news.is == Kind::Duplicate), "a duplicate was misjudged");
        match news.is {
            Kind::Duplicate => drop(self.requests.remove(owner)),
            Kind::Granted => return self.judge_grant(owner, news),
            Kind::Waiting => {
                if request.line.replace(news.line.clone()).is_some_and(|line| line != news.line) {
                    request.just_moved |= is_notice && request.moves < MAX_MOVES;
                    request.moves += 1;
                }
                if request.moves >= MAX_MOVES {
                    self.seen.insert("a waiter in all of its lines".to_owned());
                }
                request.timer = request.timer.min(self.now + news.retry_ms);
                request.overdue = false;
            }
            other => return Err(format!("{other:?} is no answer to a waiter")),
        }
        Ok(())
    }

    fn judge_grant(&mut self, owner: &str, grant: &Answer) -> Verdict {
        let request = &self.requests[owner];
        for claim in &request.claims {
            require!(!self.is_taken(request.ask.limit, claim), "overlap on {claim:?}");
            let is_kept = request.ask.keeps
                && request.line.is_none()
                && claim.1 == Mode::Write
                && claim.0.starts_with("lock:");
            require!(
                is_kept || !self.is_promised(request, claim),
                "an older waiter was passed on {claim:?}"
            );
        }
        require!(grant.token > self.last_token, "the token did not rise");
        require!(self.is_current(owner, grant), "stale state");
        if let Some(limit) = request.ask.limit {
            require!(self.opens(limit) <= self.now, "the rate was exceeded");
            self.starts.entry(limit.name).or_default().push(self.now);
        }
        self.last_token = grant.token;
        let request = self.requests.get_mut(owner).unwrap();
        (request.token, request.line) = (Some(grant.token), None);
        Ok(())
    }

    fn commit(&mut self, owner: &str, grant: &Answer, value: &str) -> Kind {
        if self.requests.get(owner).is_none_or(|request| request.token != Some(grant.token)) {
            return self.commits.get(&grant.token).copied().unwrap_or(Kind::Lost);
        }
        let is_current = self.is_current(owner, grant);
        let ask = self.requests.remove(owner).unwrap().ask;
        let is_held = ask.key_locks().any(|claim| self.is_taken(None, &claim));
        if ask.optimistic && (is_held || !is_current) {
            return *self.commits.entry(grant.token).or_insert(Kind::Conflict);
        }
        assert!(is_current && !is_held, "the model let a key change under a lease");
        for key in &ask.keys[..ask.writes] {
            self.state.insert(key, value.to_owned());
            self.unannounced.push(((*key).to_owned(), value.to_owned()));
        }
        self.records.extend(ask.record.clone());
        *self.commits.entry(grant.token).or_insert(Kind::Committed)
    }

    fn is_current(&self, owner: &str, grant: &Answer) -> bool {
        self.has_state(&self.requests[owner].ask.keys, grant)
    }

    fn has_state(&self, keys: &[&str], grant: &Answer) -> bool {
        let value = |key| self.state.get(key).map_or("null", String::as_str);
        keys.iter().map(value).eq(grant.state.iter().map(|stored| stored.0.as_ref().unwrap().get()))
    }

    /// Holders leave no room for the claim.
    fn is_taken(&self, limit: Option<Limit>, claim: &(String, Mode)) -> bool {
        let room = if claim.1 == Mode::Limit { limit.and_then(|l| l.running) } else { Some(1) };
        let holders = self.requests.values().filter(|r| r.token.is_some() && r.conflicts(claim));
        room.is_some_and(|room| holders.count() >= room as usize)
    }

    /// An older waiter that conflicts stands in the claim's line.
    fn is_promised(&self, request: &Request, claim: &(String, Mode)) -> bool {
        let mut older = self.requests.values().filter(|r| r.ticket < request.ticket);
        older.any(|r| !r.just_moved && r.stands_in(&claim.0) && r.conflicts(claim))
    }

    /// The first time at which no stretch would hold more than a burst and a start per interval.
    fn opens(&self, limit: Limit) -> u64 {
        let Some((interval, burst)) = limit.pace else { return 0 };
        let starts = self.starts.get(limit.name).into_iter().flatten().rev();
        starts.skip(burst as usize - 1).zip(1..).map(|(at, n)| at + n * interval).max().unwrap_or(0)
    }

    /// It waits, though nothing blocks it where it stands, and no timer is set for its rate.
    fn is_neglected(&self, request: &Request) -> bool {
        let is_paced =
            |limit| self.opens(limit) > self.now && request.timer <= self.opens(limit) + 1;
        let blocks = |claim: &(String, Mode)| {
            self.is_taken(request.ask.limit, claim)
                || self.is_promised(request, claim)
                || claim.1 == Mode::Limit && request.ask.limit.is_some_and(is_paced)
        };
        let mut lines = request.claims.iter().filter(|(name, _)| request.stands_in(name));
        request.token.is_none() && !lines.any(blocks)
    }
}
