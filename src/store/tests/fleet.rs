//! Replicas that behave at random: they ask, renew, commit, give up and die, miss answers and
//! notices, and have their calls repeated, at once or long after.

use std::collections::HashSet;
use std::rc::Rc;

use fastrand::Rng;

use super::Verdict;
use super::calls::{Action, Ask, Call};
use super::model::{Model, require};
use super::table::Table;
use crate::store::wire::{Answer, Kind};

const SESSIONS: [&str; 3] = ["x", "y", "z"];
const BATCHES: usize = 250;
/// Longer than every lease of a job.
const AGES: u64 = 10_000;

/// A job, and what it has heard.
struct Job {
    owner: String,
    ask: Rc<Ask>,
    grant: Option<Rc<Answer>>,
    is_group: bool,
    /// Its last follower, with the token.
    follower: Option<(Rc<Ask>, u64)>,
}

pub struct Fleet {
    table: Table,
    model: Model,
    rng: Rng,
    /// How many jobs a session has at most.
    crowd: usize,
    jobs: Vec<Job>,
    history: Vec<Call>,
}

impl Fleet {
    /// Plays one seed to its end. Returns the sorts of event that it saw.
    pub fn play(source: &str, seed: u64) -> Verdict<HashSet<String>> {
        let (table, mut rng) = (Table::open(source), Rng::with_seed(seed));
        let crowd = rng.usize(2..8);
        let (jobs, history) = Default::default();
        let mut fleet = Self { table, model: Model::default(), rng, crowd, jobs, history };
        fleet.pass(0);
        for batch in 0..BATCHES {
            fleet.step().map_err(|why| format!("seed {seed}, batch {batch}: {why}"))?;
        }
        let ended = if seed.is_multiple_of(2) { fleet.finish_all() } else { fleet.abandon_all() };
        ended
            .and_then(|()| fleet.check_leftovers())
            .map_err(|why| format!("seed {seed}: {why}"))?;
        Ok(fleet.model.seen)
    }

    fn pass(&mut self, milliseconds: u64) {
        self.table.pass(milliseconds);
        self.model.set_clock(self.table.now);
    }

    fn step(&mut self) -> Verdict {
        match self.rng.u8(..100) {
            0 => self.pass(700),
            1..30 => {
                let tens = self.rng.u64(1..8);
                self.pass(10 * tens);
            }
            _ => {}
        }
        let session = SESSIONS[self.rng.usize(..SESSIONS.len())];
        let mut calls: Vec<Call> = Vec::new();
        for _ in 0..self.rng.usize(..6) {
            let call = self
                .choose(session)
                .filter(|call| calls.iter().all(|other| other.owner != call.owner));
            self.history.extend(call.clone());
            calls.extend(call);
        }
        self.send(session, &calls)
    }

    fn choose(&mut self, session: &str) -> Option<Call> {
        if self.rng.u8(..6) == 0 {
            let reach = if self.rng.bool() { 3 } else { 60 };
            // An ask and an extension are never sent twice.
            let is_repeated =
                |call: &&Call| !matches!(call.action, Action::Acquire | Action::Extend(_));
            let mut sent = self
                .history
                .iter()
                .rev()
                .filter(|call| call.owner.starts_with(session))
                .filter(is_repeated);
            return sent.nth(self.rng.usize(..reach)).cloned();
        }
        let mut ours = (0..self.jobs.len()).filter(|&n| self.jobs[n].owner.starts_with(session));
        match ours.nth(self.rng.usize(..self.crowd)) {
            Some(index) => self.go_on(index),
            None => {
                let owner = format!("{session}.{}", self.history.len());
                let ask = Rc::new(Ask::random(&mut self.rng, self.history.len() / 3));
                self.jobs.push(Job {
                    owner: owner.clone(),
                    ask: ask.clone(),
                    grant: None,
                    is_group: false,
                    follower: None,
                });
                Some(Call { owner, ask, action: Action::Acquire })
            }
        }
    }

    fn go_on(&mut self, index: usize) -> Option<Call> {
        let action = match (self.rng.u8(..60), self.jobs[index].grant.clone()) {
            (0, _) => {
                self.jobs.remove(index);
                return None;
            }
            (1..3, _) => Action::Release,
            (3..15, Some(_)) if !self.jobs[index].ask.optimistic => {
                self.jobs[index].is_group = true;
                Action::Extend(Ask::follower(&mut self.rng).into())
            }
            (15..50, Some(grant)) => {
                let value = if self.rng.u8(..8) == 0 {
                    "null".to_owned()
                } else {
                    self.rng.u32(..).to_string()
                };
                Action::Commit {
                    grant,
                    value,
                    is_group: self.jobs[index].is_group,
                    except: self.jobs[index].follower.clone().filter(|_| self.rng.bool()),
                    remember: 600_000,
                }
            }
            (_, grant) => Action::Renew { waiting: grant.is_none() },
        };
        let Job { owner, ask, .. } = &self.jobs[index];
        let call = Call { owner: owner.clone(), ask: ask.clone(), action };
        if matches!(call.action, Action::Commit { .. } | Action::Release) {
            self.jobs.remove(index);
        }
        Some(call)
    }

    fn send(&mut self, session: &str, calls: &[Call]) -> Verdict {
        let reply = self.table.run(session, calls)?;
        self.model.judge(&reply)?;
        for (Call { owner, action, .. }, answer) in &reply.answers {
            let job = self.jobs.iter_mut().find(|job| job.owner == *owner);
            if let (Some(job), Action::Extend(follower), [joined]) =
                (job, action, &answer.followers[..])
            {
                job.follower = Some((follower.clone(), joined.token));
            }
        }
        let answers = reply.answers.into_iter().map(|(call, answer)| (call.owner, answer));
        let mut notices = reply.notices;
        notices.sort_by_key(|notice| notice.owner.clone());
        for (owner, news) in answers.chain(notices.into_iter().map(|n| (n.owner.clone(), n))) {
            let is_heard = self.rng.u8(..8) != 0;
            match (self.jobs.iter().position(|job| job.owner == owner && is_heard), news.is) {
                (Some(job), Kind::Granted) => drop(self.jobs[job].grant.get_or_insert(news.into())),
                (Some(job), Kind::Lost | Kind::Duplicate) => drop(self.jobs.remove(job)),
                _ => {}
            }
        }
        Ok(())
    }

    /// With holders that let go and waiters that keep asking, everybody gets through.
    fn finish_all(&mut self) -> Verdict {
        for _round in 0..10 * self.model.requests.len() {
            for session in SESSIONS {
                let ours =
                    self.model.requests.iter().filter(|(owner, _)| owner.starts_with(session));
                let calls = Vec::from_iter(ours.map(|(owner, request)| Call {
                    owner: owner.clone(),
                    ask: request.ask.clone(),
                    action:
                        request.token.map_or(Action::Renew { waiting: true }, |_| Action::Release),
                }));
                self.send(session, &calls)?;
            }
            if self.model.requests.is_empty() {
                break;
            }
            self.pass(50);
        }
        require!(self.model.requests.is_empty(), "deadlock: {:?}", self.model.requests.keys());
        Ok(())
    }

    /// A session that lives on does not keep the requests that it has abandoned.
    fn abandon_all(&mut self) -> Verdict {
        let (session, ask) = (SESSIONS[0], Rc::new(Ask { lease: 2 * AGES + 5, ..Ask::default() }));
        self.send(
            session,
            &[Call { owner: format!("{session}.last"), ask, action: Action::Acquire }],
        )?;
        self.pass(AGES);
        self.sweep()?;
        require!(self.table.stored_requests(session) == 1, "expired requests are left over");
        Ok(())
    }

    /// Sends a few pulses, far enough apart for each to do the upkeep.
    fn sweep(&mut self) -> Verdict {
        (0..5).try_for_each(|_pulse| {
            self.pass(100);
            self.send(SESSIONS[0], &[])
        })
    }

    fn check_leftovers(&mut self) -> Verdict {
        self.pass(AGES);
        self.sweep()?;
        for (key, expires) in self.table.keys() {
            let may_stay = match key.split(':').next() {
                Some("state" | "meta" | "records") => !expires,
                Some("proof") => expires,
                _ => false,
            };
            require!(may_stay, "{key} is left over");
        }
        Ok(())
    }
}
