//! The replica's slots, and how the job types share them fairly.
//!
//! A job asks for its keys only once a slot is reserved for it, so that a full replica takes no keys that
//! it cannot use. If Redis tells the job to wait, the slot is free again.

use std::collections::BTreeSet;
use std::time::Duration;

use super::interface::{Age, JobId, Settings, Time, TypeSettings};
use super::tenants::{EligibleJobs, TenantId};
use super::tuning::{FIRST_LOOK_AHEAD, LOOK_AHEAD, MAX_AHEAD, MAX_BATCHED, MAX_WAITING};

/// The jobs of one type by their stage, and how fast they run.
#[derive(Default)]
pub(super) struct TypeState {
    pub settings: TypeSettings,
    /// The type's handler or its database is not available, or its jobs must wait because Redis has lost data or has
    /// yet to be checked against the witness.
    pub is_down: bool,
    /// Jobs that their lines admit, and that wait for a slot to be reserved.
    pub eligible: EligibleJobs,
    /// For a type with batches, the jobs that are eligible or wait in a line, and so may join a batch.
    pub unbatched: BTreeSet<Age>,
    /// Jobs that wait for Redis's first answer.
    pub asking: usize,
    /// Jobs that have all that they need, and take the next slot. Each stands with its `TrackedJob::turn`.
    pub granted: BTreeSet<(u64, Age)>,
    pub running: usize,
    /// How many of the type's jobs have not started.
    pub waiting: usize,
    /// How many jobs may get their keys before a slot is free for them.
    ahead: usize,
    /// How many jobs have started under a grant since the last tick.
    pub starts: usize,
    /// The mean duration of the type's recent runs.
    pub run_time: Option<Duration>,
    /// When one of the type's jobs last started.
    pub started_at: Time,
}

impl TypeState {
    /// Whether the type's eligible jobs wait for others to fill their batch.
    fn is_gathering(&self, now: Time) -> bool {
        self.settings.batch.zip(self.eligible.oldest()).is_some_and(|(batch, oldest)| {
            self.unbatched.len() < batch.size && now < oldest.since + batch.wait
        })
    }

    /// How many of the type's jobs to hold for each of its slots, to reach the jobs behind them.
    fn look_ahead(&self) -> usize {
        // A window grows only by doubling. It would stay at as little as half of any number but a power of two.
        let calls = self.run_time.map_or(FIRST_LOOK_AHEAD, |time| {
            let calls = LOOK_AHEAD.div_duration_f64(time) as usize;
            calls.min(MAX_WAITING).next_power_of_two()
        });
        calls.saturating_mul(self.settings.batch.map_or(1, |batch| batch.size))
    }

    fn with_keys(&self) -> usize {
        self.asking + self.granted.len() + self.running
    }

    /// How many slots the type uses or has reserved. The jobs that take keys `ahead` reserve none.
    fn load(&self) -> usize {
        self.with_keys().saturating_sub(self.ahead).max(self.running)
    }
}

/// A bound that several types share: the pool, or a handler.
#[derive(Clone, Copy, Default)]
struct Capacity {
    size: usize,
    running: usize,
    load: usize,
}

#[derive(Default)]
pub(super) struct Slots {
    types: Vec<TypeState>,
    handlers: Vec<Capacity>,
    pool: Capacity,
    /// For each queue, how many of its jobs can run at once.
    of_queues: Vec<usize>,
    /// The types that were served last; the search for the next begins after them.
    last_started: usize,
    last_eligible: usize,
    /// A job that must run alone, as it was running in repeated crashes. While this is set, no other job starts.
    pub job_to_run_alone: Option<JobId>,
}

impl Slots {
    /// Applies new sizes. Running jobs beyond a smaller size go on, and are not replaced when they end.
    pub fn tune(&mut self, settings: &Settings) {
        self.pool.size = settings.pool;
        self.handlers.resize_with(settings.handlers.len(), Capacity::default);
        self.types.resize_with(settings.types.len(), TypeState::default);
        for (handler, &size) in self.handlers.iter_mut().zip(&settings.handlers) {
            handler.size = size;
        }
        for (job_type, &settings) in self.types.iter_mut().zip(&settings.types) {
            job_type.settings = settings;
        }
        let queues = settings.types.iter().map(|job_type| job_type.queue + 1).max().unwrap_or(0);
        self.of_queues = (0..queues).map(|queue| self.count_for(queue)).collect();
    }

    pub fn types(&self) -> &[TypeState] {
        &self.types
    }

    /// Changes a type's state. Every change to its counts goes through here, so that the totals stay right.
    pub fn change<T>(&mut self, index: usize, change: impl FnOnce(&mut TypeState) -> T) -> T {
        let job_type = &mut self.types[index];
        let (running, load) = (job_type.running, job_type.load());
        let changed = change(job_type);
        for capacity in [&mut self.pool, &mut self.handlers[job_type.settings.handler]] {
            capacity.running = capacity.running + job_type.running - running;
            capacity.load = capacity.load + job_type.load() - load;
        }
        changed
    }

    /// Lets each type take as many keys ahead as it has just shown that it uses within a tick.
    pub fn measure(&mut self) {
        for index in 0..self.types.len() {
            self.change(index, |job_type| {
                let starts = std::mem::take(&mut job_type.starts);
                // Even slow jobs can start in all of the type's slots within one tick. Only more starts than slots
                // show that a job has both started and ended in that time.
                let is_fast = starts > job_type.settings.slots;
                job_type.ahead = if is_fast { starts.min(MAX_AHEAD) } else { 0 };
            });
        }
    }

    pub fn has_free_slot(&self, job_type: &TypeState) -> bool {
        self.pool.load < self.pool.size && !self.is_full(job_type)
    }

    /// Whether the type is held back by a bound of its own or of its handler, and not by the pool's.
    pub fn is_full(&self, job_type: &TypeState) -> bool {
        let handler = &self.handlers[job_type.settings.handler];
        let is_reached = |load, size| load >= size && size < self.pool.size;
        job_type.is_down
            || is_reached(job_type.load(), job_type.settings.slots)
            || is_reached(handler.load, handler.size)
    }

    /// How many calls of a type can run at once, while no other type has a job.
    pub fn of_type(&self, index: usize) -> usize {
        let settings = self.types[index].settings;
        settings.slots.min(self.handlers[settings.handler].size).min(self.pool.size)
    }

    /// How many jobs of a queue can run at once.
    pub fn of_queue(&self, queue: usize) -> usize {
        self.of_queues.get(queue).copied().unwrap_or(0)
    }

    /// Works out `of_queue`: one job for each slot that the queue's types can use, and the further jobs of
    /// their batches.
    fn count_for(&self, queue: usize) -> usize {
        let (mut wanted, mut batched) = (vec![0; self.handlers.len()], 0);
        for job_type in self.types.iter().filter(|job_type| job_type.settings.queue == queue) {
            wanted[job_type.settings.handler] += job_type.settings.slots;
            batched += job_type
                .settings
                .batch
                .map_or(0, |batch| (batch.size - 1) * job_type.settings.slots);
        }
        let usable =
            self.handlers.iter().zip(wanted).map(|(handler, slots)| slots.min(handler.size));
        usable.sum::<usize>().min(self.pool.size) + batched.min(MAX_BATCHED)
    }

    /// How many deliveries to hold of a queue in which one type's backlog fills a handler, so that
    /// the other types of that handler can be found behind it and given their turns.
    pub fn size_to_reach_other_types(&self, queue: usize) -> usize {
        let types = || self.types.iter().filter(|job_type| job_type.settings.queue == queue);
        let depths = types().filter(|busy| !busy.eligible.is_empty()).filter_map(|busy| {
            let handler = &self.handlers[busy.settings.handler];
            let shares = |other: &&TypeState| other.settings.handler == busy.settings.handler;
            (handler.load >= handler.size && types().filter(shares).count() > 1)
                .then_some(busy.look_ahead().saturating_mul(handler.size))
        });
        depths.min().unwrap_or(0).min(MAX_WAITING)
    }

    /// How many deliveries to hold of a queue with `fair_by`, so that other tenants can be found behind a backlog.
    pub fn size_to_reach_other_tenants(&self, queue: usize) -> usize {
        let types = self.types.iter().enumerate();
        let busy = types.filter(|(_, job_type)| {
            job_type.settings.queue == queue && !job_type.eligible.is_empty()
        });
        let depths =
            busy.map(|(index, busy)| busy.look_ahead().saturating_mul(self.of_type(index)));
        depths.min().unwrap_or(0).min(MAX_WAITING)
    }

    /// Notes what a tenant of a queue has been charged, which orders its eligible jobs among those of other tenants.
    pub fn set_charged(&mut self, queue: usize, tenant: TenantId, charged: Duration) {
        for job_type in self.types.iter_mut().filter(|job_type| job_type.settings.queue == queue) {
            job_type.eligible.set_charged(tenant, charged);
        }
    }

    pub fn are_all_free(&self) -> bool {
        self.pool.running == 0
    }

    /// The first granted job of the next type that has a slot.
    pub fn next_to_start(&mut self) -> Option<JobId> {
        let (index, (_, age)) =
            self.types_after(self.last_started).find_map(|(index, job_type)| {
                let handler = &self.handlers[job_type.settings.handler];
                let has_slot = job_type.running < job_type.settings.slots
                    && handler.running < handler.size
                    && self.pool.running < self.pool.size;
                Some((index, *job_type.granted.first().filter(|_| has_slot)?))
            })?;
        self.last_started = index;
        Some(age.job)
    }

    /// The next eligible job of the next type that may take keys. Another type of the same queue goes first if its job is
    /// more urgent, or is of a tenant that has had less handler time.
    pub fn next_to_ask(&mut self, now: Time) -> Option<JobId> {
        let mut candidates =
            self.types_after(self.last_eligible).filter_map(|(index, job_type)| {
                let (precedence, age) = job_type.eligible.next()?;
                let is_ahead = job_type.with_keys() < job_type.running + job_type.ahead;
                let may_ask = is_ahead && !job_type.is_down || self.has_free_slot(job_type);
                (may_ask && !job_type.is_gathering(now)).then_some((index, precedence, age.job))
            });
        let first = candidates.next()?;
        let queue = self.types[first.0].settings.queue;
        let others = candidates.filter(|other| self.types[other.0].settings.queue == queue);
        let (_, _, job) =
            others.fold(first, |best, other| if other.1 < best.1 { other } else { best });
        // The turn was that of the first type, so the types of other queues lose none.
        self.last_eligible = first.0;
        Some(job)
    }

    /// Goes round the types with their indexes, beginning after `last`.
    fn types_after(&self, last: usize) -> impl Iterator<Item = (usize, &TypeState)> {
        let indexes = (last + 1..self.types.len()).chain(0..=last);
        indexes.filter_map(|index| Some((index, self.types.get(index)?)))
    }
}
