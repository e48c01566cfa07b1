//! What becomes of jobs that wait, so that they hold up nobody else. At each tick they yield in their lines, go back
//! to the broker if they have been held for too long, or are set aside as `backlogs` describes.

use rustc_hash::FxHashMap;

use super::backlogs::Obstacle;
use super::interface::{Action, Age, JobId, Source};
use super::lines::{EntryState, LineEntry};
use super::state::{Admission, Stage, TrackedJob};
use super::tuning::{HOLD_UP_FOR, MAX_YIELDS, pause_between_copies};
use super::window::Demand;

impl Admission {
    pub(super) fn demand(&self, source: Source) -> Demand {
        let state = &self.queues[source.queue];
        let mut startable = self.slots.types().iter().filter(|job_type| {
            job_type.settings.queue == source.queue
                && !job_type.is_down
                && !(job_type.settings.needs_redis && self.redis_is_down)
        });
        let may_have_other_tenants = state.settings.is_fair && startable.clone().next().is_some();
        let has_idle_slot = startable
            .any(|job_type| job_type.eligible.is_empty() && self.slots.has_free_slot(job_type));
        let is_in_the_way = has_idle_slot || may_have_other_tenants;
        let slots = self.slots.of_queue(source.queue);
        state.demand_on(source.overflow, Demand { slots, has_idle_slot, is_in_the_way })
    }

    /// The wanted ones among the jobs that have not started, oldest first.
    pub(super) fn waiting_jobs(&self, is_wanted: impl Fn(&TrackedJob) -> bool) -> Vec<JobId> {
        let waiting = self.jobs.values().filter(|job| job.stage.is_waiting() && is_wanted(job));
        let mut ages: Vec<Age> = waiting.map(|job| job.age).collect();
        ages.sort_unstable();
        ages.into_iter().map(|age| age.job).collect()
    }

    /// Runs at each tick.
    pub(super) fn review_waiting_jobs(&mut self) {
        let mut by_source = FxHashMap::<_, Vec<_>>::default();
        for id in self.waiting_jobs(|_| true) {
            self.yield_if_holding_up(id);
            self.advance_lines();
            by_source.entry(self.jobs[&id].source).or_default().push(id);
        }
        for queue in 0..self.queues.len() {
            let is_crowded = self.queues[queue].sources(queue).any(|source| {
                self.window(source).is_half_full() && self.demand(source).is_in_the_way
            });
            self.queues[queue].measure_speed(is_crowded, self.now);
            for source in self.queues[queue].sources(queue) {
                self.review_source(source, &by_source.remove(&source).unwrap_or_default());
            }
            self.count_overflow_queues(queue);
        }
    }

    /// `waiting` has the jobs from this source that were waiting as the tick began, oldest first.
    fn review_source(&mut self, source: Source, waiting: &[JobId]) {
        if let Some(number) = source.overflow {
            let has_any = waiting.iter().any(|id| self.is_misplaced(&self.jobs[id]));
            self.queues[source.queue].overflow_sources[number].has_misplaced_jobs = has_any;
        }
        self.narrow_if_too_wide(source, waiting);
        if self.window_mut(source).take_crowded() && self.queues[source.queue].is_slow() {
            self.make_room(source, waiting);
        }
        let has_idle_slot = self.demand(source).has_idle_slot;
        for &id in waiting {
            self.return_if_held_too_long(id, has_idle_slot);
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

    fn narrow_if_too_wide(&mut self, source: Source, waiting: &[JobId]) {
        let Demand { slots, has_idle_slot, is_in_the_way } = self.demand(source);
        let jobs = waiting.iter().map(|id| &self.jobs[id]);
        let is_next = |stage| matches!(stage, Stage::Eligible | Stage::Asking | Stage::Granted);
        // These are the waiting jobs that the window was widened for.
        let blocked = jobs.clone().filter(|job| has_idle_slot || !is_next(job.stage)).count();
        let state = &mut self.queues[source.queue];
        let look_ahead = match source.overflow {
            _ if state.settings.is_fair && is_in_the_way => {
                self.slots.size_to_reach_other_tenants(source.queue)
            }
            // The broker puts an urgent job first only among those that it has not delivered.
            None if !state.settings.has_priorities => {
                self.slots.size_to_reach_other_types(source.queue)
            }
            _ => 0,
        };
        let window = state.window_of_mut(source.overflow);
        window.size_to_look_ahead = look_ahead;
        let Some(window) = window.measure(slots, blocked, self.now) else { return };
        self.actions.push(Action::Resize { source, window });
        // Deliveries that were taken while jobs were fast would now wait long here, while other
        // replicas idle. A job that others wait behind stays, so that its key keeps its order.
        let surplus = jobs.filter(|job| job.stage == Stage::Eligible).skip(window).filter(|job| {
            job.entries.iter().all(|entry| self.lines[entry.line].blocked.is_empty())
        });
        for job in surplus.map(|job| job.age.job).collect::<Vec<_>>() {
            self.take_out(job, Action::HandBack { job });
        }
    }

    /// Replaces a job with a copy at the back of its queue, once it has waited for `max_wait` or its ack timeout is near.
    fn return_if_held_too_long(&mut self, id: JobId, has_idle_slot: bool) {
        let job = &self.jobs[&id];
        let held_for = self.now - job.delivered_at;
        let is_near_timeout = held_for >= job.needs.max_hold;
        if held_for < job.needs.max_wait && !is_near_timeout {
            return;
        }
        if let Stage::BehindBacklog(number) = job.stage {
            return self.set_aside_jobs_behind(job.source.queue, number);
        }
        let Some(obstacle) = self.obstacle_of(job) else { return };
        // A job that waits only for its type, or in its own backlog's overflow queue, is in nobody's way.
        let is_in_the_way = (has_idle_slot || !matches!(obstacle, Obstacle::Type))
            && (job.source.overflow.is_none() || self.is_misplaced(job));
        // A copy comes straight back if no other replica takes it, so a short `max_wait` must not keep it circling.
        let has_paused = job.needs.waiting_since.is_none()
            || held_for >= pause_between_copies(job.delivered_at - job.age.since);
        if is_near_timeout || is_in_the_way && has_paused {
            let waiting_since = job.age.since;
            self.leave_group(id);
            self.take_out_for_copy(id, Action::Defer { job: id, waiting_since });
        }
    }
}
