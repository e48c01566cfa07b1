//! Replicas that behave at random: they ask, renew, commit, give up and die, miss answers and
//! notices, and have their calls repeated, at once or long after.

use std::collections::HashSet;
use std::rc::Rc;

use fastrand::Rng;

use super::Verdict;
use super::model::{Model, require};
use super::operations::{Action, TestOperation, TestRequest};
use super::table::Table;
use crate::store::script::reply::{AnswerKind, ScriptAnswer};

const SESSIONS: [&str; 3] = ["x", "y", "z"];
const CALLS: usize = 250;
/// This many milliseconds are longer than every lease of a job.
const LONG_WAIT_MS: u64 = 10_000;

/// A simulated job, and what it has been told.
struct TestJob {
    owner: String,
    spec: Rc<TestRequest>,
    grant: Option<Rc<ScriptAnswer>>,
    is_group: bool,
    /// The job's last follower, with that follower's token.
    follower: Option<(Rc<TestRequest>, u64)>,
}

pub struct Fleet {
    table: Table,
    model: Model,
    rng: Rng,
    /// The most jobs that a session has at once.
    max_jobs: usize,
    jobs: Vec<TestJob>,
    history: Vec<TestOperation>,
}

impl Fleet {
    /// Plays one seed to its end. Returns the sorts of event that it saw.
    pub fn play(source: &str, seed: u64) -> Verdict<HashSet<String>> {
        let (table, mut rng) = (Table::open(source), Rng::with_seed(seed));
        let max_jobs = rng.usize(2..8);
        let (jobs, history) = Default::default();
        let mut fleet = Self { table, model: Model::default(), rng, max_jobs, jobs, history };
        fleet.pass(0);
        for call_number in 0..CALLS {
            fleet.step().map_err(|why| format!("seed {seed}, call {call_number}: {why}"))?;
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
        let mut calls: Vec<TestOperation> = Vec::new();
        for _ in 0..self.rng.usize(..6) {
            let call = self
                .choose(session)
                .filter(|call| calls.iter().all(|other| other.owner != call.owner));
            self.history.extend(call.clone());
            calls.extend(call);
        }
        self.send(session, &calls)
    }

    fn choose(&mut self, session: &str) -> Option<TestOperation> {
        if self.rng.u8(..6) == 0 {
            let depth = if self.rng.bool() { 3 } else { 60 };
            // A new request and an extension are never sent twice.
            let is_repeated =
                |call: &&TestOperation| !matches!(call.action, Action::Acquire | Action::Extend(_));
            let mut sent = self
                .history
                .iter()
                .rev()
                .filter(|call| call.owner.starts_with(session))
                .filter(is_repeated);
            return sent.nth(self.rng.usize(..depth)).cloned();
        }
        let mut ours = (0..self.jobs.len()).filter(|&n| self.jobs[n].owner.starts_with(session));
        match ours.nth(self.rng.usize(..self.max_jobs)) {
            Some(index) => self.go_on(index),
            None => {
                let owner = format!("{session}.{}", self.history.len());
                let spec = Rc::new(TestRequest::random(&mut self.rng, self.history.len() / 3));
                self.jobs.push(TestJob {
                    owner: owner.clone(),
                    spec: spec.clone(),
                    grant: None,
                    is_group: false,
                    follower: None,
                });
                Some(TestOperation { owner, spec, action: Action::Acquire })
            }
        }
    }

    fn go_on(&mut self, index: usize) -> Option<TestOperation> {
        let action = match (self.rng.u8(..60), self.jobs[index].grant.clone()) {
            (0, _) => {
                self.jobs.remove(index);
                return None;
            }
            (1..3, _) => Action::Release,
            (3..15, Some(_)) if !self.jobs[index].spec.optimistic => {
                self.jobs[index].is_group = true;
                Action::Extend(TestRequest::follower(&mut self.rng).into())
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
        let TestJob { owner, spec, .. } = &self.jobs[index];
        let call = TestOperation { owner: owner.clone(), spec: spec.clone(), action };
        if matches!(call.action, Action::Commit { .. } | Action::Release) {
            self.jobs.remove(index);
        }
        Some(call)
    }

    fn send(&mut self, session: &str, calls: &[TestOperation]) -> Verdict {
        let reply = self.table.run(session, calls)?;
        self.model.judge(&reply)?;
        for (TestOperation { owner, action, .. }, answer) in &reply.answers {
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
        for (owner, answer) in answers.chain(notices.into_iter().map(|n| (n.owner.clone(), n))) {
            let is_received = self.rng.u8(..8) != 0;
            match (self.jobs.iter().position(|job| job.owner == owner && is_received), answer.is) {
                (Some(job), AnswerKind::Granted) => {
                    self.jobs[job].grant.get_or_insert(answer.into());
                }
                (Some(job), AnswerKind::Lost | AnswerKind::Duplicate) => {
                    drop(self.jobs.remove(job))
                }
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
                let calls = Vec::from_iter(ours.map(|(owner, request)| TestOperation {
                    owner: owner.clone(),
                    spec: request.spec.clone(),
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
        let (session, spec) = (
            SESSIONS[0],
            Rc::new(TestRequest { lease: 2 * LONG_WAIT_MS + 5, ..TestRequest::default() }),
        );
        self.send(
            session,
            &[TestOperation { owner: format!("{session}.last"), spec, action: Action::Acquire }],
        )?;
        self.pass(LONG_WAIT_MS);
        self.sweep()?;
        require!(self.table.stored_requests(session) == 1, "expired requests are left over");
        Ok(())
    }

    /// Sends a few idle calls, far enough apart for each to do the upkeep.
    fn sweep(&mut self) -> Verdict {
        (0..5).try_for_each(|_call| {
            self.pass(100);
            self.send(SESSIONS[0], &[])
        })
    }

    fn check_leftovers(&mut self) -> Verdict {
        self.pass(LONG_WAIT_MS);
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
