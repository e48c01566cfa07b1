//! The methods by which the dispatcher tells admission of deliveries and outages, and `decide`, which returns what to
//! do about them. The methods for Redis's answers and the ends of runs are in `groups`.

use std::cmp::Reverse;

use super::interface::{Action, Age, JobId, Needs, PerJob, Settings, Source, Time};
use super::lines::EntryState;
use super::queue::QueueState;
use super::state::{Admission, Stage, TrackedJob};
use super::tuning::{MAX_WAITING, WINDOW_DEPTH};
use crate::job::BacklogId;

impl Admission {
    /// Every queue is closed at first.
    pub fn new(settings: &Settings, queues: usize) -> Self {
        let queues = std::iter::repeat_with(QueueState::default).take(queues).collect();
        let mut admission = Self { queues, ..Self::default() };
        admission.set_settings(settings);
        admission
    }

    pub fn set_settings(&mut self, settings: &Settings) {
        self.slots.tune(settings);
    }

    /// Sets the time of the events that follow.
    pub fn set_time(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    /// Notes a new delivery, which counts in its window from now until `settled` is called. A delivery from an
    /// overflow queue names the `backlog` with which it was set aside.
    pub fn delivered(
        &mut self,
        id: JobId,
        source: Source,
        bytes: usize,
        backlog: Option<BacklogId>,
    ) {
        if let Some(number) = source.overflow {
            let queue = &mut self.queues[source.queue];
            queue.overflow.note_delivery(number, backlog.unwrap_or(BacklogId::SHARED));
            queue.overflow_sources[number].delivered_at = self.now;
        }
        let job = TrackedJob {
            source,
            bytes,
            window_serial: self.window_mut(source).add(bytes),
            delivered_at: self.now,
            // A copy carries its age in microseconds, and must not come back older than the jobs that came before it.
            age: Age {
                since: Time::from_micros(self.now.as_micros() as u64),
                job: id,
                ..Age::default()
            },
            stage_since: self.now,
            ..TrackedJob::default()
        };
        self.jobs.insert(id, job);
    }

    /// Has a job that has started count in its window anew, as it was delivered again on a new connection.
    /// A window gets a new serial with each resize, and each job has the serial under which it was delivered.
    pub fn redelivered(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let window = self.queues[job.source.queue].window_of_mut(job.source.overflow);
        window.remove(job.window_serial, job.bytes);
        let old = std::mem::replace(&mut job.window_serial, window.add(job.bytes));
        if job.is_held_up {
            window.undo_held_up(old);
            window.note_held_up(job.window_serial);
        }
    }

    /// Puts a delivered job into its lines. For a job that waits already, this replaces its needs.
    pub fn admit(&mut self, id: JobId, mut needs: Needs) {
        if self.jobs.get(&id).is_none_or(|job| job.stage == Stage::Settling) {
            return;
        }
        self.set_stage(id, Stage::Delivered);
        self.leave_lines(id);
        self.leave_tenant(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.age.priority = Reverse(needs.priority);
        // Lines are ordered by age, and a job that was deferred keeps the age of its first arrival.
        job.age.since = job.age.since.min(needs.waiting_since.unwrap_or(Time::MAX));
        let locks = std::mem::take(&mut needs.locks);
        job.entries =
            locks.iter().map(|(name, mode)| self.lines.join(name, *mode, self.now)).collect();
        job.needs = needs;
        self.join_tenant(id);
        let job = &self.jobs[&id];
        match self.overflow_queue_ahead_of(job).filter(|_| self.window(job.source).is_open()) {
            Some(number) => self.set_stage(id, Stage::BehindBacklog(number)),
            None => self.enqueue(id),
        }
    }

    /// Takes out a job that is not to run, and has it settled. Returns false if the job has started, or is
    /// already being settled. A job that `returns_unchanged` to wait elsewhere says nothing of its queue's speed.
    pub fn withdraw(&mut self, id: JobId, returns_unchanged: bool) -> bool {
        let is_unstarted =
            |job: &TrackedJob| job.stage.is_waiting() || job.stage == Stage::Delivered;
        if self.jobs.get(&id).is_some_and(is_unstarted) {
            // This ends the job's group, and puts the job back into its lines, or hands it back if its queue is closed.
            self.leave_group(id);
        }
        let is_withdrawn = self.jobs.get(&id).is_some_and(is_unstarted);
        if is_withdrawn && returns_unchanged {
            self.take_out(id, Action::Settle { job: id });
        } else if is_withdrawn {
            self.dismiss(id, Action::Settle { job: id });
        }
        is_withdrawn
    }

    /// Notes that the call of a started job begins only now, so that its wait does not count as its type's run time.
    pub fn began_late(&mut self, id: JobId) {
        self.jobs.entry(id).and_modify(|job| job.stage_since = self.now);
    }

    /// Forgets a job whose delivery has been acked or handed back.
    pub fn settled(&mut self, id: JobId) {
        let Some(job) = self.jobs.remove(&id) else { return };
        let window = self.window_mut(job.source);
        if job.is_held_up {
            window.undo_held_up(job.window_serial);
        }
        window.remove(job.window_serial, job.bytes);
        let overflow = &mut self.queues[job.source.queue].overflow;
        if let Some(number) = job.source.overflow {
            overflow.note_settled(number);
        }
        if let Some(number) = job.copied_to {
            overflow.note_copy_ended(number);
        }
    }

    /// Notes that a delivery cannot be settled for now, so that it does not keep others out of its window.
    pub fn held_up(&mut self, id: JobId) {
        self.hold_up(id);
        self.hold_up_later_copies(id);
    }

    pub(super) fn hold_up(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.is_held_up) {
            job.is_held_up = true;
            let (source, serial) = (job.source, job.window_serial);
            self.window_mut(source).note_held_up(serial);
        }
    }

    /// Says whether jobs of this type can start. If they no longer can, those that wait give up their locks.
    pub fn set_handler_up(&mut self, job_type: usize, is_up: bool) {
        let was_down = self
            .slots
            .change(job_type, |type_state| std::mem::replace(&mut type_state.is_down, !is_up));
        if !is_up && !was_down {
            for id in self.waiting_jobs(|job| job.needs.job_type == job_type) {
                self.leave_group(id);
                if self.jobs[&id].stage == Stage::Granted {
                    self.enqueue(id);
                }
            }
        }
    }

    pub fn set_redis_up(&mut self, is_up: bool) {
        if std::mem::replace(&mut self.redis_is_down, !is_up) && is_up {
            let waiting = self.waiting_jobs(|job| job.stage == Stage::AwaitingRedis);
            waiting.into_iter().for_each(|id| self.enqueue(id));
        }
    }

    /// Measures speeds and reviews the waiting jobs. This must be called every
    /// [`TICK`](super::tuning::TICK).
    pub fn tick(&mut self) {
        self.slots.measure();
        let open = self.groups.iter().filter(|(_, group)| group.open.is_some());
        let mut open: Vec<_> = open.map(|(&id, _)| id).collect();
        open.sort_unstable();
        open.into_iter().for_each(|group| self.advance_group(group));
        self.charge_long_runs();
        self.review_waiting_jobs();
    }

    /// Returns the actions that follow from all that admission has been told since the last call.
    pub fn decide(&mut self) -> Vec<Action> {
        (0..self.queues.len()).for_each(|queue| self.move_jobs_behind_backlogs(queue));
        // A free slot is first offered to each type in turn. Otherwise a fast type, whose next jobs have
        // their keys already, would take it every time.
        loop {
            self.advance_lines();
            match self.slots.next_to_ask(self.now) {
                Some(job) => self.take_locks(job),
                None if self.start_granted_jobs() => {}
                None => break,
            }
        }
        (0..self.queues.len()).for_each(|queue| self.adjust_sources(queue));
        std::mem::take(&mut self.actions)
    }

    /// Starts getting the locks of an eligible job, for which a slot has just been reserved.
    fn take_locks(&mut self, id: JobId) {
        self.note_chosen(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        self.last_turn += 1;
        job.turn = job.tenant.map_or(0, |_| self.last_turn);
        // A job's entries in its lines are inactive if it has yielded. That is counted, as a job that has yielded
        // often keeps its position from then on, so that it cannot starve.
        let has_yielded = job.entries.iter().any(|entry| entry.state == EntryState::Inactive);
        job.times_yielded += u32::from(has_yielded);
        let (asks_redis, is_batch) = (job.needs.needs_redis, job.runs_in_batch());
        self.set_entry_states(id, EntryState::Queued);
        match self.blocker(id) {
            Some(line) => self.set_stage(id, Stage::Blocked(line)),
            None if !asks_redis => {
                self.set_stage(id, Stage::Granted);
                if is_batch {
                    self.gather_without_redis(id);
                }
            }
            None if self.redis_is_down => self.set_stage(id, Stage::AwaitingRedis),
            None => {
                self.set_entry_states(id, EntryState::Using);
                self.ask(id);
            }
        }
    }

    /// Starts the granted jobs that have a slot, and returns whether there were any.
    fn start_granted_jobs(&mut self) -> bool {
        let mut has_started = false;
        while let Some(id) = self.slots.job_to_run_alone.or_else(|| self.slots.next_to_start()) {
            if self.jobs[&id].needs.runs_alone {
                self.slots.job_to_run_alone = Some(id);
                if !self.slots.are_all_free() {
                    break;
                }
            }
            self.start(id);
            has_started = true;
        }
        has_started
    }

    fn start(&mut self, id: JobId) {
        self.note_start(id);
        let job = &self.jobs[&id];
        let (group, grouped, asks_redis) = (job.group, job.needs.grouped, job.needs.needs_redis);
        let lock_wait = job.stage_since - job.wants_locks_since.unwrap_or(job.stage_since);
        let mut jobs = PerJob::from([id]);
        if let Some(group) = group.filter(|_| job.runs_in_batch()) {
            jobs.extend(self.start_rest_of_batch(group));
        }
        self.set_stage(id, Stage::Running);
        self.actions.push(Action::Start { jobs, group: group.filter(|_| asks_redis), lock_wait });
        if let Some(group) = group.filter(|_| grouped) {
            self.open_to_followers(group, id);
        }
    }

    /// How many jobs of each type run, and how many wait.
    pub fn counts(&self) -> impl Iterator<Item = (usize, usize)> {
        self.slots.types().iter().map(|job_type| (job_type.running, job_type.waiting))
    }

    /// Whether this replica, at the speed of the type's latest runs, would get through the widest window within the time
    /// that a window is meant to hold. More replicas are then of no use to a queue that one replica feeds. `long_calls`
    /// counts the slots that will not be free soon.
    pub fn is_fast(&self, job_type: usize, long_calls: usize) -> bool {
        let slots = self.slots.of_type(job_type).saturating_sub(long_calls);
        let is_fast = |run_time| run_time * (MAX_WAITING as u32) < WINDOW_DEPTH * slots as u32;
        let job_type = &self.slots.types()[job_type];
        !job_type.is_down && job_type.run_time.is_some_and(is_fast)
    }

    pub fn held_bytes(&self) -> usize {
        self.queues.iter().map(QueueState::held_bytes).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Each lock that jobs wait for in this replica, with those jobs in order.
    pub fn lines(&self) -> impl Iterator<Item = (&str, impl ExactSizeIterator<Item = JobId>)> {
        let busy = self.lines.iter().filter(|line| !line.blocked.is_empty());
        busy.map(|line| (&*line.name, line.blocked.iter().map(|age| age.job)))
    }
}
