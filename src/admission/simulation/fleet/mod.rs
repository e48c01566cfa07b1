//! A simulated fleet: each replica's admission, between a model of the broker and one of Redis, on a
//! simulated clock.

mod broker_calls;
mod redis_calls;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use fastrand::Rng;

use super::broker::{Broker, Origin};
use super::redis::{Answer, Owner, Redis};
use super::scenario::{Setup, Work};
use crate::admission::{
    Action, Admission, CommitResult, JobId, Mode, RunResult, Settings, TICK, Time, TypeSettings,
};
use crate::job::BacklogId;
use broker_calls::BrokerEvent;

/// What has happened to a job.
#[derive(Clone, Default)]
pub struct History {
    /// When the job last started, and how many runs had started in the fleet before that.
    pub started: Option<(Time, usize)>,
    pub settled: Option<Time>,
    pub deferrals: u32,
    waiting_since: Option<Time>,
    set_aside: Option<(BacklogId, Time)>,
    commits: u32,
}

enum Event {
    Tick,
    Broker(BrokerEvent),
    Call(usize, Vec<Action>),
    Answer(Owner, Answer),
    Extended(Owner, usize),
    Committed(Owner, CommitResult),
    Ended(usize, Vec<JobId>),
}

struct Replica {
    admission: Admission,
    /// Each delivery's job, and the window that it came in.
    held: HashMap<JobId, (usize, Origin)>,
    /// How many overflow queues the replica has begun to open, and when the last of them is open.
    overflow_queues: usize,
    opens_until: Time,
}

pub struct Fleet {
    setup: Setup,
    rng: Rng,
    pub now: Time,
    events: BTreeMap<(Time, u64), Event>,
    serial: u64,
    replicas: Vec<Replica>,
    pub redis: Redis,
    broker: Broker,
    work: Vec<Work>,
    pub history: Vec<History>,
    /// Each call: its replica and its jobs.
    running: Vec<(usize, Vec<usize>)>,
    pub runs: usize,
    pub calls: usize,
    pub commits: usize,
    unsettled: usize,
    /// The most bytes that have been on their way to one replica or held by it.
    pub most_bytes: usize,
    bytes: Vec<usize>,
    /// The time of the calls that have started, by the tenant of each call's first job.
    pub handler_time: BTreeMap<usize, Duration>,
    /// When the broker will have stored all the copies that it has been sent.
    stores_copies_until: Time,
    alarm_until: Time,
    /// Each replica and overflow queue that has had a copy since the alarm began.
    held_up_queues: HashSet<(usize, usize)>,
}

impl Fleet {
    pub fn new(setup: Setup) -> Self {
        let types = setup.slots.iter().enumerate().map(|(handler, &slots)| TypeSettings {
            queue: 0,
            handler: if setup.shared_handler.is_some() { 0 } else { handler },
            slots: slots.min(setup.pool),
            needs_redis: true,
            batch: setup.batch.filter(|_| handler == 0),
        });
        let handlers = vec![setup.shared_handler.unwrap_or(setup.pool); setup.slots.len()];
        let settings = Settings { pool: setup.pool, handlers, types: types.collect() };
        let replica = |_| {
            let mut admission = Admission::new(&settings, 1);
            admission.open_queue(0, setup.queue);
            Replica { admission, held: HashMap::new(), overflow_queues: 0, opens_until: Time::ZERO }
        };
        Self {
            rng: Rng::with_seed(setup.seed),
            now: Time::ZERO,
            events: [((Time::ZERO, 0), Event::Tick)].into(),
            serial: 0,
            replicas: (0..setup.replicas).map(replica).collect(),
            redis: Redis::default(),
            broker: Broker::new(setup.replicas),
            work: Vec::new(),
            history: Vec::new(),
            running: Vec::new(),
            runs: 0,
            calls: 0,
            commits: 0,
            unsettled: 0,
            most_bytes: 0,
            bytes: vec![0; setup.replicas],
            handler_time: BTreeMap::new(),
            stores_copies_until: Time::ZERO,
            alarm_until: Time::ZERO,
            held_up_queues: HashSet::new(),
            setup,
        }
    }

    /// Returns the jobs' indexes in `history`.
    pub fn publish(&mut self, work: impl IntoIterator<Item = Work>) -> std::ops::Range<usize> {
        let first = self.work.len();
        self.work.extend(work);
        self.history.resize(self.work.len(), History::default());
        for index in first..self.work.len() {
            let (work, jobs) = (&self.work, self.broker.jobs(None));
            let ahead = jobs.partition_point(|&other| work[other].priority >= work[index].priority);
            jobs.insert(if work[index].priority > 0 { ahead } else { jobs.len() }, index);
        }
        self.unsettled += self.work.len() - first;
        first..self.work.len()
    }

    pub fn set_handler_up(&mut self, job_type: usize, is_up: bool) {
        self.replicas
            .iter_mut()
            .for_each(|replica| replica.admission.set_handler_up(job_type, is_up));
    }

    /// Has a replica take no jobs, and hand back those that have not started.
    pub fn stop(&mut self, replica: usize) {
        self.admission(replica).close_queue(0);
        self.decide(replica);
    }

    /// Lets a stopped replica take jobs. It finds the overflow queues that exist, as it does when it connects.
    pub fn start_late(&mut self, replica: usize) {
        let settings = self.setup.queue;
        self.admission(replica).open_queue(0, settings);
        self.open_overflow_queues(replica, self.broker.overflow_queues());
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.step();
        }
    }

    /// Runs until these jobs are settled, which must be within `limit`. Returns how long that took.
    #[track_caller]
    pub fn finish(&mut self, mut jobs: std::ops::Range<usize>, limit: Duration) -> Duration {
        let began = self.now;
        while !jobs.is_empty() {
            assert!(
                self.now - began <= limit,
                "seed {}: job {} is not done after {limit:?}",
                self.setup.seed,
                jobs.start
            );
            if self.history[jobs.start].settled.is_some() { jobs.start += 1 } else { self.step() }
        }
        self.now - began
    }

    /// Checks that each job has been committed once, and that nothing is left behind.
    pub fn check_end(&mut self) {
        self.run_for(2 * TICK);
        for (work, history) in self.work.iter().zip(&self.history) {
            assert_eq!(history.commits, u32::from(!work.fails), "seed {}", self.setup.seed);
        }
        assert!(self.unsettled == 0 && self.redis.is_idle(self.replicas.len()));
        for Replica { admission, .. } in &self.replicas {
            assert!(
                admission.is_empty() && admission.groups.is_empty() && admission.held_bytes() == 0
            );
            assert!(admission.counts().all(|counts| counts == (0, 0)));
            assert!(admission.queues[0].tenants.is_empty());
        }
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.serial += 1;
        self.events.insert((self.now + delay, self.serial), event);
    }

    fn goes_wrong(&mut self) -> bool {
        self.setup.faults > 0 && self.rng.u32(..self.setup.faults) == 0
    }

    pub fn admission(&mut self, replica: usize) -> &mut Admission {
        let admission = &mut self.replicas[replica].admission;
        admission.set_time(self.now);
        admission
    }

    fn work_of(&self, replica: usize, job: JobId) -> usize {
        self.replicas[replica].held[&job].0
    }

    fn step(&mut self) {
        let ((now, _), event) = self.events.pop_first().unwrap();
        self.now = now;
        if let Some(replica) = self.handle(event) {
            self.decide(replica);
        }
        self.deliver_what_has_room();
    }

    /// Returns the replica that has been told something.
    fn handle(&mut self, event: Event) -> Option<usize> {
        match event {
            Event::Tick => {
                self.after(TICK, Event::Tick);
                self.advance_redis();
                for replica in 0..self.replicas.len() {
                    let (ready, has_others) =
                        (self.broker.jobs(None).len() as u32, self.replicas.len() > 1);
                    self.admission(replica).work_queue_counted(0, ready, has_others);
                    self.admission(replica).tick();
                    self.decide(replica);
                }
            }
            Event::Broker(event) => return self.on_broker_event(event),
            Event::Call(replica, actions) => self.call_redis(replica, actions),
            Event::Answer((replica, group), answer) => {
                match answer {
                    Answer::Granted => self.admission(replica).granted(group),
                    Answer::Waiting(lock) => self.admission(replica).told_to_wait(group, &lock),
                }
                return Some(replica);
            }
            Event::Extended((replica, group), count) => {
                self.admission(replica).extended(group, &vec![false; count]);
                return Some(replica);
            }
            Event::Committed((replica, group), result) => {
                self.admission(replica).committed(group, result);
                return Some(replica);
            }
            Event::Ended(replica, jobs) => {
                let all: Vec<_> = jobs.iter().map(|&job| self.work_of(replica, job)).collect();
                self.running.retain(|(at, running)| (*at, running) != (replica, &all));
                let batch_fails =
                    all.len() > 1 && all.iter().any(|&work| self.work[work].fails_batch);
                let is_repeated = self.goes_wrong();
                let result = |&work: &usize| match self.work[work].fails {
                    _ if is_repeated => RunResult::Repeat,
                    _ if batch_fails => RunResult::Split,
                    true => RunResult::Failed,
                    false => RunResult::Succeeded,
                };
                let results: Vec<_> = jobs.into_iter().zip(all.iter().map(result)).collect();
                self.admission(replica).finished(&results, false);
                return Some(replica);
            }
        }
        None
    }

    fn decide(&mut self, replica: usize) {
        let mut call = Vec::new();
        for action in self.admission(replica).decide() {
            match self.call_broker(replica, action) {
                Some(Action::Start { jobs, .. }) => {
                    assert!(jobs.len() <= self.setup.batch.map_or(1, |batch| batch.size));
                    self.start(replica, &jobs, Event::Ended(replica, jobs.to_vec()));
                }
                Some(to_redis) => call.push(self.with_work_indexes(replica, to_redis)),
                None => {}
            }
        }
        if !call.is_empty() {
            self.after(self.setup.round_trip / 2, Event::Call(replica, call));
        }
    }

    /// Starts a call, and checks that it breaks neither exclusion nor the pool's bounds.
    fn start(&mut self, replica: usize, jobs: &[JobId], ended: Event) {
        let all: Vec<_> = jobs.iter().map(|&job| self.work_of(replica, job)).collect();
        for (name, mode) in all.iter().flat_map(|&index| &self.work[index].locks) {
            let others = self.running.iter().flat_map(|(_, others)| others);
            let overlaps =
                (others.flat_map(|&other| &self.work[other].locks)).any(|(other_name, holds)| {
                    other_name == name && [*mode, *holds].contains(&Mode::Exclusive)
                });
            assert!(!overlaps, "seed {}: an overlap on {name}", self.setup.seed);
        }
        let Work { job_type, tenant, takes, .. } = self.work[all[0]];
        let here = self.running.iter().filter(|(at, _)| *at == replica);
        let of_type = here.clone().filter(|(_, other)| self.work[other[0]].job_type == job_type);
        assert!(here.count() < self.setup.pool && of_type.count() < self.setup.slots[job_type]);

        for &index in &all {
            self.history[index].started = Some((self.now, self.runs));
            self.runs += 1;
        }
        self.calls += 1;
        *self.handler_time.entry(tenant).or_default() += takes;
        self.running.push((replica, all));
        self.after(takes.max(Duration::from_micros(50)), ended);
    }
}
