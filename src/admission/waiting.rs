//! What becomes of jobs that wait, so that they hold up nobody else.
//!
//! One rule keeps a queue moving, whatever its jobs wait for. While a slot is idle that a job
//! further back in the queue could use, a full window grows. When it can grow no more, the jobs with
//! a long wait ahead are deferred to the broker, all but the oldest.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::lines::{LineId, Place, Standing};
use super::pace::{Leaving, Pace, guess_delay};
use super::state::{Admission, Job, Stage};
use super::terms::{Action, Age, JobId};
use super::tuning::{
    DEFERRAL_COST, HOLD_UP_FOR, MAX_DEFERRAL, MAX_SETBACKS, MAX_WAITING, MIN_DEFERRAL,
};
use super::window::Demand;

/// What a job waits for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Obstacle {
    Line(LineId),
    /// Its type's slots or handler, or Redis.
    Type(usize),
    /// A copy of itself that runs.
    Twin,
}

/// Which of a queue's waiting jobs are deferred at this tick.
struct Crowding {
    /// How many of the oldest are still to be spared. So every job gets through in the end.
    spared: usize,
    /// The expected wait from which the others go; `None` if there is room for all.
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

    /// The jobs that have not started, oldest first.
    pub(super) fn waiting_jobs(&self) -> Vec<JobId> {
        let waiting = self.jobs.values().filter(|job| job.stage.is_waiting());
        let mut ages: Vec<Age> = waiting.map(|job| job.age).collect();
        ages.sort_unstable();
        ages.into_iter().map(|age| age.job).collect()
    }

    pub(super) fn review_waiting_jobs(&mut self) {
        let waiting = self.waiting_jobs();
        for &job in &waiting {
            self.make_way(job);
            self.advance_lines();
        }
        let mut crowding: Vec<_> =
            (0..self.windows.len()).map(|queue| self.review_window(queue, &waiting)).collect();
        let mut positions = FxHashMap::default();
        for id in waiting {
            let job = &self.jobs[&id];
            let Some(obstacle) = obstacle_of(job) else { continue };
            let position = positions.entry(obstacle).or_insert(1);
            if self.now - job.delivered_at >= job.needs.max_hold {
                self.defer(id, Duration::ZERO);
            } else if self.must_go(job, obstacle, *position, &mut crowding[job.queue]) {
                let delay = self.book_return(id, obstacle, *position);
                self.defer(id, delay);
            } else {
                *position += 1;
            }
        }
    }

    /// Lets others pass a job that has held them up for long enough, while it waits for something else.
    fn make_way(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let job_type = &self.slots.types()[job.needs.job_type];
        let is_long = |since| self.now - since >= HOLD_UP_FOR;
        let may_yield = job_type.is_down || job.setbacks < MAX_SETBACKS;
        if !may_yield || !is_long(job.delivered_at) {
            return;
        }
        let waits_in = match job.stage {
            Stage::Granted
                if job.group.is_some() && !job.needs.alone && is_long(job.stage_since) =>
            {
                self.jobs.entry(id).and_modify(|job| job.setbacks += 1);
                return self.leave_group(id);
            }
            Stage::Blocked(line) => Some(line),
            Stage::InRedis(line) => line,
            Stage::Eligible if self.slots.is_full(job_type) || job.needs.batch > 0 => None,
            _ => return,
        };
        let holds_up = |place: &&Place| {
            let line = &self.lines[place.line];
            let is_in_front = match place.standing {
                Standing::Queued => line.admits(job.age, place.mode),
                Standing::Using => true,
                Standing::Aside => false,
            };
            // In a line that has long been idle, it does not take that long again for each job.
            let is_overdue = is_long(job.stage_since) || line.idle_since().is_some_and(is_long);
            Some(place.line) != waits_in && !line.blocked.is_empty() && is_in_front && is_overdue
        };
        let lines: Vec<_> = job.places.iter().filter(holds_up).map(|place| place.line).collect();
        if !lines.is_empty() {
            self.stand_in(id, Standing::Aside, |place| lines.contains(&place.line));
        }
    }

    /// Shrinks a window that is too wide, and says whether it is crowded.
    fn review_window(&mut self, queue: usize, waiting: &[JobId]) -> Crowding {
        let Demand { slots, has_idle_slot } = self.demand(queue);
        let jobs = waiting.iter().map(|id| &self.jobs[id]).filter(|job| job.queue == queue);
        let count = jobs.clone().count();
        let blocked =
            jobs.clone().filter(|job| has_idle_slot || job.stage != Stage::Eligible).count();
        self.windows[queue].look_ahead = self.slots.look_ahead(queue);
        if let Some(window) = self.windows[queue].measure(slots, blocked, self.now) {
            self.actions.push(Action::Resize { queue, window });
            // What was taken for fast jobs would now wait long here, while other replicas idle.
            // A job that others wait behind stays, so that its key keeps its order.
            let surplus =
                jobs.filter(|job| job.stage == Stage::Eligible).skip(window).filter(|job| {
                    job.places.iter().all(|place| self.lines[place.line].blocked.is_empty())
                });
            for job in surplus.map(|job| job.age.job).collect::<Vec<_>>() {
                self.dismiss(job, Action::HandBack { job });
            }
        }
        let window = &mut self.windows[queue];
        let to_defer_all =
            (DEFERRAL_COST * window.held().min(MAX_WAITING) as u32).max(MIN_DEFERRAL);
        let long_wait = window.take_crowded().then_some(to_defer_all);
        let spared = if window.is_shut() { count / 4 } else { count.div_ceil(4) };
        Crowding { spared, long_wait, has_idle_slot }
    }

    fn must_go(
        &self,
        job: &Job,
        obstacle: Obstacle,
        position: u32,
        crowding: &mut Crowding,
    ) -> bool {
        let is_in_the_way = !matches!(obstacle, Obstacle::Type(_)) || crowding.has_idle_slot;
        let is_spared = crowding.spared > 0;
        crowding.spared -= usize::from(is_spared);
        let expected = || match (job.allowed_at, self.pace_of(obstacle)) {
            (Some(time), _) => time.saturating_sub(self.now),
            (None, Some(pace)) => pace.expected_wait(position, self.now),
            (None, None) => self.time_in_stage(job),
        };
        is_in_the_way && self.now - job.delivered_at >= job.needs.max_wait
            || !is_spared && crowding.long_wait.is_some_and(|long| expected() >= long)
    }

    fn pace_of(&self, obstacle: Obstacle) -> Option<&Pace> {
        match obstacle {
            Obstacle::Line(line) => Some(&self.lines[line].pace),
            Obstacle::Type(index) => Some(&self.slots.types()[index].pace),
            Obstacle::Twin => None,
        }
    }

    fn book_return(&mut self, id: JobId, obstacle: Obstacle, position: u32) -> Duration {
        let (job, now) = (&self.jobs[&id], self.now);
        let (age, was_deferred) = (now - job.age.since, job.needs.waiting_since.is_some());
        let run_time = self.slots.types()[job.needs.job_type].run_time;
        let book = |pace: &mut Pace| {
            pace.book_return(&Leaving { position, age, was_deferred, run_time }, now)
        };
        match (job.allowed_at, obstacle) {
            (Some(time), _) => time.saturating_sub(now).clamp(MIN_DEFERRAL, MAX_DEFERRAL),
            (None, Obstacle::Line(line)) => book(&mut self.lines[line].pace),
            (None, Obstacle::Type(index)) => self.slots.change(index, |each| book(&mut each.pace)),
            (None, Obstacle::Twin) => guess_delay(age),
        }
    }

    fn defer(&mut self, job: JobId, delay: Duration) {
        self.leave_group(job);
        let since = self.jobs[&job].age.since;
        self.dismiss(job, Action::Defer { job, delay, since });
    }
}

/// `None` for a job that is about to run.
fn obstacle_of(job: &Job) -> Option<Obstacle> {
    match job.stage {
        Stage::Blocked(line) | Stage::InRedis(Some(line)) => Some(Obstacle::Line(line)),
        Stage::InRedis(None) => Some(Obstacle::Twin),
        Stage::Eligible | Stage::AwaitingRedis => Some(Obstacle::Type(job.needs.job_type)),
        _ => None,
    }
}
