//! Tests the places of an ordered queue against a model: a place has its turn exactly when no earlier
//! one conflicts with it, the sequencer is told of every turn, and nothing is left over.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::Verdict;
use super::model::require;
use super::table::Table;
use crate::job::{Keys, Place, SequencerSource};
use crate::store::locks::commit::{Commit, DoneJob, PlaceChange};
use crate::store::locks::request::LockRequest;
use crate::store::order::sequencing::{
    LeaseReply, MessageMove, PlaceStatus, Step, StepMessage, StepReply,
};
use crate::store::script::call::ScriptCall;
use crate::store::script::call::commit::GrantedRequest;
use crate::store::script::reply::{AnswerKind, ScriptReply, decode};

/// The three fixed sources, and two overflow queues.
const SOURCES: usize = 5;

const QUEUE: &str = "shop";
const KEYS: [&str; 5] = ["a", "b", "c", "d", "e"];
const ACTIONS: usize = 200;
const LEASE_MS: u64 = 60_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// The sequencer has yet to send the job's message on.
    In(SequencerSource),
    Running,
    Halted,
    /// The job has committed, and has something to send.
    Sending,
    /// The job has ended, and its place stays until its batch has sent its messages.
    Ended,
}

struct TestJob {
    keys: Arc<Keys>,
    stage: Stage,
    /// The sequencer has been told that the job has its turn.
    is_told: bool,
    /// The place of the job that sends the messages of this job's batch.
    sender: Option<Place>,
}

fn conflict(one: &Keys, other: &Keys) -> bool {
    let writes_into = |one: &Keys, other: &Keys| one.write().iter().any(|key| other.contains(key));
    writes_into(one, other) || writes_into(other, one)
}

/// A sequencer, replicas and an operator that act at random on one queue.
pub struct OrderedQueue {
    table: Table,
    rng: Rng,
    jobs: BTreeMap<Place, TestJob>,
    step: Step,
    commits: usize,
    /// Redis has said that another step would give more places their turn.
    wants_step: bool,
    seen: HashSet<String>,
}

impl OrderedQueue {
    /// Plays one seed to its end. Returns the sorts of event that it saw.
    pub fn play(source: &str, seed: u64) -> Verdict<HashSet<String>> {
        // Every other run lets a call do very little, as a call for jobs with many keys can.
        let budget = format!("local MAX_COST = {} --", if seed % 2 == 1 { 15 } else { 6000 });
        let mut queue = Self {
            table: Table::open(&source.replace("local MAX_COST =", &budget)),
            rng: Rng::with_seed(seed),
            jobs: BTreeMap::new(),
            step: Step::default(),
            commits: 0,
            wants_step: false,
            seen: HashSet::new(),
        };
        queue.run().map_err(|why| format!("seed {seed}: {why}"))?;
        Ok(queue.seen)
    }

    fn run(&mut self) -> Verdict {
        let lead: LeaseReply = self.call(json!({
            "verb": "lead", "lease": LEASE_MS, "listener": "s.0", "others": 0, "known_epoch": 0,
        }))?;
        (self.step.term, self.step.last) = (lead.term, lead.last);
        for action in 0..20 * ACTIONS {
            if action >= ACTIONS && self.jobs.is_empty() {
                let keys = self.table.keys().into_iter().map(|(key, _)| key);
                let left: Vec<_> = keys.filter(|key| key.starts_with("order:")).collect();
                require!(left == ["order:4:shop:meta"], "{left:?} is left over");
                return Ok(());
            }
            match self.rng.u8(..12) {
                0..2 if action < ACTIONS => self.enter()?,
                0..5 => self.move_message()?,
                5..8 => self.commit()?,
                8..10 => self.free()?,
                10 => self.halt_or_resume()?,
                _ => self.skip()?,
            }
            self.check()?;
        }
        Err("the queue stands still".to_owned())
    }

    fn has_turn(&self, place: Place) -> bool {
        !self.jobs.range(..place).any(|(_, job)| conflict(&job.keys, &self.jobs[&place].keys))
    }

    /// The last earlier writer of each key that the job writes, or none at all if a reader is part of any wait.
    fn predecessors(&self, place: Place) -> Vec<Place> {
        let (keys, earlier) = (&self.jobs[&place].keys, || self.jobs.range(..place));
        let reads_what =
            |one: &Keys, other: &Keys| one.read().iter().any(|key| other.write().contains(key));
        if earlier().any(|(_, job)| reads_what(&job.keys, keys) || reads_what(keys, &job.keys)) {
            return Vec::new();
        }
        let last_writer =
            |key| Some(*earlier().rfind(|(_, job)| job.keys.write().contains(key))?.0);
        keys.write().iter().filter_map(last_writer).collect()
    }

    fn choose(&mut self, is_wanted: impl Fn(&TestJob) -> bool) -> Option<Place> {
        let wanted = self.jobs.iter().filter(|(_, job)| is_wanted(job));
        self.rng.choice(Vec::from_iter(wanted.map(|(place, _)| *place)))
    }

    fn set_stage(&mut self, place: Place, stage: Stage) {
        self.jobs.entry(place).and_modify(|job| job.stage = stage);
    }

    fn send(&mut self, fill: impl FnOnce(&mut ScriptCall)) -> Verdict<ScriptReply> {
        let (mut reply, _) = self.table.run_call("s", fill)?;
        for notice in std::mem::take(&mut reply.notices) {
            if notice.token == 0 {
                self.wants_step = true;
                self.seen.insert("postponed work".to_owned());
            }
            self.jobs.entry(notice.token).and_modify(|job| job.is_told = true);
        }
        Ok(reply)
    }

    fn call<T: DeserializeOwned>(&mut self, mut operation: Value) -> Verdict<T> {
        for (field, value) in [("op", "sequence"), ("owner", ""), ("queue", QUEUE)] {
            operation[field] = value.into();
        }
        let reply = self.send(|script_call| script_call.operation(&operation))?;
        Ok(decode(&reply.answers[0].result).unwrap())
    }

    fn take_step(&mut self, step: Step) -> Verdict<StepReply> {
        self.step.serial += 1;
        let Step { term, serial, last, .. } = self.step;
        let mut operation = json!(Step { term, serial, last, ..step });
        (operation["verb"], operation["lease"]) = (json!("step"), json!(LEASE_MS));
        let stepped: StepReply = self.call(operation)?;
        self.wants_step = stepped.has_more;
        Ok(stepped)
    }

    fn enter(&mut self) -> Verdict {
        let mut entries = Vec::new();
        for _ in 0..self.rng.usize(1..4) {
            let mut names = KEYS.map(str::to_owned).to_vec();
            self.rng.shuffle(&mut names);
            names.truncate([1, 1, 1, 2, 2, 4][self.rng.usize(..6)]);
            let reads = names.split_off(self.rng.usize(..=names.len()));
            let (keys, source) = (Arc::new(Keys::new(names, reads)), SequencerSource::Queue);
            self.step.last += 1;
            let (place, label, fingerprint) = (self.step.last, "job id".into(), String::new());
            let stage = Stage::In(source);
            self.jobs
                .insert(place, TestJob { keys: keys.clone(), stage, is_told: false, sender: None });
            let (lineage_id, outdated_places) = Default::default();
            entries.push(StepMessage {
                place,
                source,
                is_new: true,
                label,
                fingerprint,
                lineage_id,
                outdated_places,
                keys,
            });
        }
        // A step whose answer is lost is sent again.
        for _ in 0..self.rng.usize(1..3) {
            let stepped = self.take_step(Step { messages: entries.clone(), ..Step::default() })?;
            let answers = stepped.statuses.into_iter().zip(stepped.predecessors);
            for (StepMessage { place, .. }, (status, predecessors)) in entries.iter().zip(answers) {
                require!(
                    predecessors == self.predecessors(*place),
                    "{place} has the wrong predecessors"
                );
                let is_told = status == PlaceStatus::Turn;
                require!(is_told == self.has_turn(*place), "{place} has the wrong turn");
                self.jobs.entry(*place).and_modify(|job| job.is_told = is_told);
                if status == PlaceStatus::Halted {
                    self.seen.insert("a place behind a halt".to_owned());
                }
            }
        }
        Ok(())
    }

    fn move_message(&mut self) -> Verdict {
        let only_told = self.rng.u8(..4) > 0;
        let is_wanted =
            |job: &TestJob| matches!(job.stage, Stage::In(_)) && job.is_told >= only_told;
        let Some(place) = self.choose(is_wanted) else { return Ok(()) };
        let Stage::In(from) = self.jobs[&place].stage else { return Ok(()) };
        let to =
            SequencerSource::first(SOURCES).nth(self.rng.usize(1..SOURCES)).filter(|_| !only_told);
        self.set_stage(place, to.map_or(Stage::Running, Stage::In));
        self.take_step(Step { moves: vec![MessageMove { place, from, to }], ..Step::default() })
            .map(drop)
    }

    /// Commits one running job, or a batch of them whose first sends messages for all.
    fn commit(&mut self) -> Verdict {
        let running = self.jobs.iter().filter(|(_, job)| job.stage == Stage::Running);
        let mut places = Vec::from_iter(running.map(|(place, _)| *place));
        self.rng.shuffle(&mut places);
        places.truncate(self.rng.usize(1..4));
        let mut changes = Vec::new();
        for (at, &place) in places.iter().enumerate() {
            let members = if at == 0 { places[1..].to_vec() } else { Vec::new() };
            let frees = members.is_empty() && self.rng.bool();
            for member in &members {
                self.jobs.entry(*member).and_modify(|job| job.sender = Some(place));
                self.seen.insert("a batch".to_owned());
            }
            self.set_stage(place, Stage::Sending);
            frees.then(|| self.note_freed(place));
            changes.push(PlaceChange { queue: QUEUE.to_owned(), place, frees, members });
        }
        self.commit_changes(changes)
    }

    fn commit_changes(&mut self, changes: Vec<PlaceChange>) -> Verdict {
        self.commits += 1;
        let (owner, is_group) = (format!("s.{}", self.commits), changes.len() > 1);
        let keys = Keys::new(vec!["any".to_owned()], Vec::new()).into();
        let lease = Duration::from_millis(LEASE_MS);
        let lock_request = Arc::new(LockRequest { keys, lease, ..LockRequest::default() });
        let token =
            self.send(|script_call| script_call.acquire(&owner, &lock_request, &[]))?.tokens[0];
        let done = |place| DoneJob {
            checkpoint: None,
            request: lock_request.clone(),
            outputs: String::new(),
            follow_ups: Vec::new(),
            place: Some(place),
        };
        let commit = Commit { jobs: changes.into_iter().map(done).collect(), ..Commit::default() };
        let holder = GrantedRequest {
            owner: &owner,
            request: &lock_request,
            token,
            versions: &[],
            is_group,
        };
        for _ in 0..self.rng.usize(1..3) {
            let reply = self.send(|script_call| script_call.commit(&holder, &commit))?;
            let has_committed =
                reply.answers.iter().all(|answer| answer.is == AnswerKind::Committed);
            require!(has_committed, "a commit failed: {:?}", reply.answers);
        }
        Ok(())
    }

    fn note_freed(&mut self, place: Place) {
        if self.jobs[&place].sender.is_some_and(|sender| self.jobs.contains_key(&sender)) {
            self.set_stage(place, Stage::Ended);
        } else {
            self.note_given_up(place);
        }
    }

    fn note_given_up(&mut self, place: Place) {
        self.jobs.remove(&place);
        self.jobs.retain(|_, job| job.stage != Stage::Ended || job.sender != Some(place));
    }

    fn free(&mut self) -> Verdict {
        let Some(place) = self.choose(|job| job.stage == Stage::Sending) else { return Ok(()) };
        self.note_freed(place);
        for _ in 0..self.rng.usize(1..3) {
            self.call::<bool>(json!({ "verb": "free", "place": place }))?;
        }
        Ok(())
    }

    fn halt_or_resume(&mut self) -> Verdict {
        let chosen = self.choose(|job| matches!(job.stage, Stage::Running | Stage::Halted));
        let Some(place) = chosen else { return Ok(()) };
        let (verb, stage) = match self.jobs[&place].stage {
            Stage::Running => ("halt", Stage::Halted),
            _ => ("resume", Stage::Running),
        };
        self.set_stage(place, stage);
        require!(self.call(json!({ "verb": verb, "place": place }))?, "{place} is gone");
        Ok(())
    }

    /// A place that waits for another key leaves only this one.
    fn skip(&mut self) -> Verdict {
        let key = KEYS[self.rng.usize(..KEYS.len())];
        let first = self.jobs.iter().find(|(_, job)| job.keys.contains(key));
        let Some((&place, job)) = first else { return Ok(()) };
        if self.has_turn(place) {
            self.note_given_up(place);
        } else {
            let without =
                |keys: &[String]| keys.iter().filter(|other| *other != key).cloned().collect();
            let keys = Arc::new(Keys::new(without(job.keys.write()), without(job.keys.read())));
            self.jobs.entry(place).and_modify(|job| job.keys = keys);
        }
        self.call::<IgnoredAny>(json!({ "verb": "skip", "key": key })).map(drop)
    }

    /// Takes only the steps that Redis asks for, and then compares.
    fn check(&mut self) -> Verdict {
        for _ in 0..1000 {
            if self.wants_step {
                self.take_step(Step::default())?;
            }
        }
        for (&place, job) in &self.jobs {
            require!(!job.is_told || self.has_turn(place), "{place} has its turn too early");
            require!(job.is_told || !self.has_turn(place), "{place} was not told of its turn");
        }
        let survey =
            self.take_step(Step { wants_survey: true, ..Step::default() })?.survey.unwrap();
        for source in SequencerSource::first(SOURCES) {
            let due = survey.due_in(source);
            let held =
                self.jobs.iter().filter(|(_, job)| job.is_told && job.stage == Stage::In(source));
            let expected = BTreeSet::from_iter(held.map(|(place, _)| *place));
            require!(expected == BTreeSet::from_iter(due), "the wrong places are due");
        }
        let count = |is_counted: fn(&TestJob) -> bool| {
            self.jobs.values().filter(|job| is_counted(job)).count() as u64
        };
        let (waiting, halted) =
            (count(|job| !job.is_told), count(|job| job.stage == Stage::Halted));
        let expected = [waiting, halted, count(|job| job.is_told) - halted];
        let found = [survey.summary.waiting, survey.summary.halted, survey.summary.running];
        require!(found == expected, "the summary has {found:?} for {expected:?}");
        Ok(())
    }
}
