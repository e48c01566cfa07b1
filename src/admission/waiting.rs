//! What becomes of jobs that wait, so that they hold up nobody else.
//!
//! One rule keeps a queue moving, whatever its jobs wait for. While a slot is idle that a job
//! further back in the queue could use, a full window grows. When it can grow no more, the jobs with
//! a long wait ahead are deferred to the broker, unless they are among the oldest quarter of its waiting jobs.
//!
//! A job's *rank* is its number, from 1, among the jobs that wait here for the same obstacle.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::interface::{Action, Age, JobId};
use super::lines::{EntryState, LineEntry, LineId};
use super::pace::{DeferredJob, Pace, guess_delay};
use super::state::{Admission, Stage, TrackedJob};
use super::tuning::{
    DEFERRAL_COST, HOLD_UP_FOR, MAX_DEFERRAL, MAX_WAITING, MAX_YIELDS, MIN_DEFERRAL,
};
use super::window::Demand;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Obstacle {
    Line(LineId),
    /// The job waits for its type's slots or handler, or for Redis.
    Type(usize),
    /// The job waits for another job with the same id.
    SameId,
}

/// Which of a queue's waiting jobs are deferred at this tick.
struct DeferralPolicy {
    /// How many more of the oldest jobs are spared from deferral, so that every job runs in the end.
    spared: usize,
    /// The other jobs are deferred if their expected wait is at least this. It is `None` unless the window
    /// has been full and unable to grow while a slot was idle.
    long_wait: Option<Duration>,
    has_idle_slot: bool,
}

impl Admission {
    pub(super) fn demand(&self, queue: usize) -> Demand {
        let has_idle_slot = self.slots.types().iter().any(|job_type| {
            job_type.settings.queue == queue
                && job_type.eligible.is_empty()
                && self.slots.has_free_slot(job_type)
                && !(job_type.settings.needs_redis && self.redis_is_down)
        });
        Demand { slots: self.slots.of_queue(queue), has_idle_slot }
    }

    /// The wanted ones among the jobs that have not started, oldest first.
    pub(super) fn waiting_jobs(&self, is_wanted: impl Fn(&TrackedJob) -> bool) -> Vec<JobId> {
        let waiting = self.jobs.values().filter(|job| job.stage.is_waiting() && is_wanted(job));
        let mut ages: Vec<Age> = waiting.map(|job| job.age).collect();
        ages.sort_unstable();
        ages.into_iter().map(|age| age.job).collect()
    }

    /// Runs at each tick. It lets jobs yield, narrows windows, and defers the jobs that should wait in the broker.
    pub(super) fn review_waiting_jobs(&mut self) {
        let waiting = self.waiting_jobs(|_| true);
        for &job in &waiting {
            self.yield_if_holding_up(job);
            self.advance_lines();
        }
        let mut policy: Vec<_> =
            (0..self.windows.len()).map(|queue| self.review_window(queue, &waiting)).collect();
        let mut ranks = FxHashMap::default();
        for id in waiting {
            let job = &self.jobs[&id];
            let Some(obstacle) = obstacle_of(job) else { continue };
            let rank = ranks.entry(obstacle).or_insert(1);
            if self.now - job.delivered_at >= job.needs.max_hold {
                self.defer(id, Duration::ZERO);
            } else if self.must_defer(job, obstacle, *rank, &mut policy[job.queue]) {
                let delay = self.schedule_return(id, obstacle, *rank);
                self.defer(id, delay);
            } else {
                *rank += 1;
            }
        }
    }

    /// Lets others pass a job that has held them up for long enough, while it waits for something else. The job
    /// *yields*: it gives up the keys that it has no slot for, or stops counting in the lines that it holds up.
    fn yield_if_holding_up(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let job_type = &self.slots.types()[job.needs.job_type];
        let is_long = |since| self.now - since >= HOLD_UP_FOR;
        // The bound keeps a job from starving. A job whose handler is down could not run anyway.
        let may_yield = job_type.is_down || job.times_yielded < MAX_YIELDS;
        if !may_yield || !is_long(job.delivered_at) {
            return;
        }
        let waits_in = match job.stage {
            // The job has keys and no slot. One that must run alone keeps them while it waits for the others to
            // end.
            Stage::Granted
                if job.group.is_some() && !job.needs.runs_alone && is_long(job.stage_since) =>
            {
                self.jobs.entry(id).and_modify(|job| job.times_yielded += 1);
                return self.leave_group(id);
            }
            Stage::Blocked(line) => Some(line),
            Stage::InRedis(line) => line,
            // The job's type or handler is at its own bound or down, or the job waits for a batch.
            Stage::Eligible if self.slots.is_full(job_type) || job.runs_in_batch() => None,
            _ => return,
        };
        let holds_up = |entry: &&LineEntry| {
            let line = &self.lines[entry.line];
            let is_in_front = match entry.state {
                EntryState::Queued => line.admits(job.age, entry.mode),
                EntryState::Using => true,
                EntryState::Inactive => false,
            };
            // If the line's lock has had no user for `HOLD_UP_FOR`, the job yields without waiting that long in its
            // stage. Otherwise each job that came to the front could keep the lock idle for as long again.
            let is_overdue = is_long(job.stage_since) || line.idle_since().is_some_and(is_long);
            Some(entry.line) != waits_in && !line.blocked.is_empty() && is_in_front && is_overdue
        };
        let lines: Vec<_> = job.entries.iter().filter(holds_up).map(|entry| entry.line).collect();
        if !lines.is_empty() {
            self.set_entry_states_where(id, EntryState::Inactive, |entry| {
                lines.contains(&entry.line)
            });
        }
    }

    /// Shrinks a window that is too wide, and returns which of its waiting jobs to defer.
    fn review_window(&mut self, queue: usize, waiting: &[JobId]) -> DeferralPolicy {
        let Demand { slots, has_idle_slot } = self.demand(queue);
        let jobs = waiting.iter().map(|id| &self.jobs[id]).filter(|job| job.queue == queue);
        let count = jobs.clone().count();
        let is_next = |stage| matches!(stage, Stage::Eligible | Stage::Asking | Stage::Granted);
        // These are the waiting jobs that the window was widened for.
        let blocked = jobs.clone().filter(|job| has_idle_slot || !is_next(job.stage)).count();
        self.windows[queue].size_to_reach_other_types = self.slots.size_to_reach_other_types(queue);
        if let Some(window) = self.windows[queue].measure(slots, blocked, self.now) {
            self.actions.push(Action::Resize { queue, window });
            // Deliveries that were taken while jobs were fast would now wait long here, while other
            // replicas idle. A job that others wait behind stays, so that its key keeps its order.
            let surplus =
                jobs.filter(|job| job.stage == Stage::Eligible).skip(window).filter(|job| {
                    job.entries.iter().all(|entry| self.lines[entry.line].blocked.is_empty())
                });
            for job in surplus.map(|job| job.age.job).collect::<Vec<_>>() {
                self.take_out(job, Action::HandBack { job });
            }
        }
        let window = &mut self.windows[queue];
        // A wait is long if deferring all that the window holds would take less time.
        let to_defer_all =
            (DEFERRAL_COST * window.held().min(MAX_WAITING) as u32).max(MIN_DEFERRAL);
        let long_wait = window.take_crowded().then_some(to_defer_all);
        // The oldest quarter is spared. A window is set to 0 when a body does not fit in the queue's bytes, and may not
        // widen until held jobs leave. So at size 0 the quarter is rounded down, and even the last job can be deferred.
        let spared = if window.is_zero() { count / 4 } else { count.div_ceil(4) };
        DeferralPolicy { spared, long_wait, has_idle_slot }
    }

    fn must_defer(
        &self,
        job: &TrackedJob,
        obstacle: Obstacle,
        rank: u32,
        policy: &mut DeferralPolicy,
    ) -> bool {
        // A job that waits only for its type is in nobody's way unless a slot is idle.
        let is_in_the_way = !matches!(obstacle, Obstacle::Type(_)) || policy.has_idle_slot;
        let is_spared = policy.spared > 0;
        policy.spared -= usize::from(is_spared);
        let expected = || match (job.allowed_at, self.pace_of(obstacle)) {
            (Some(time), _) => time.saturating_sub(self.now),
            (None, Some(pace)) => pace.expected_wait(rank, self.now),
            (None, None) => self.now - job.stage_since,
        };
        is_in_the_way && self.now - job.delivered_at >= job.needs.max_wait
            || !is_spared && policy.long_wait.is_some_and(|long| expected() >= long)
    }

    fn pace_of(&self, obstacle: Obstacle) -> Option<&Pace> {
        match obstacle {
            Obstacle::Line(line) => Some(&self.lines[line].pace),
            Obstacle::Type(index) => Some(&self.slots.types()[index].pace),
            Obstacle::SameId => None,
        }
    }

    /// Chooses the delay of a job that is being deferred.
    fn schedule_return(&mut self, id: JobId, obstacle: Obstacle, rank: u32) -> Duration {
        let (job, now) = (&self.jobs[&id], self.now);
        let (age, was_deferred) = (now - job.age.since, job.needs.waiting_since.is_some());
        let run_time = self.slots.types()[job.needs.job_type].run_time;
        let schedule = |pace: &mut Pace| {
            pace.schedule_return(&DeferredJob { rank, age, was_deferred, run_time }, now)
        };
        match (job.allowed_at, obstacle) {
            (Some(time), _) => time.saturating_sub(now).clamp(MIN_DEFERRAL, MAX_DEFERRAL),
            (None, Obstacle::Line(line)) => schedule(&mut self.lines[line].pace),
            (None, Obstacle::Type(index)) => {
                self.slots.change(index, |type_state| schedule(&mut type_state.pace))
            }
            (None, Obstacle::SameId) => guess_delay(age),
        }
    }

    fn defer(&mut self, job: JobId, delay: Duration) {
        self.leave_group(job);
        let waiting_since = self.jobs[&job].age.since;
        self.dismiss(job, Action::Defer { job, delay, waiting_since });
    }
}

/// Returns what a job waits for, or `None` if it is about to run.
fn obstacle_of(job: &TrackedJob) -> Option<Obstacle> {
    match job.stage {
        Stage::Blocked(line) | Stage::InRedis(Some(line)) => Some(Obstacle::Line(line)),
        Stage::InRedis(None) => Some(Obstacle::SameId),
        Stage::Eligible | Stage::AwaitingRedis => Some(Obstacle::Type(job.needs.job_type)),
        _ => None,
    }
}
