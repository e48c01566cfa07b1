//! Setting backlogs aside, so that the jobs behind them are reached.
//!
//! A *backlog* is the jobs that wait for one thing: a key, a limit, or a slot for their type. With `fair_by`, each
//! tenant has backlogs of its own. The jobs in a window are *in the way* if a job further back could use an idle slot,
//! or could be another tenant's. A window of such jobs first grows. When it is full, can grow no more and moves more
//! slowly than the broker copies, it is *crowded*, and jobs are copied to overflow queues:
//!
//! 1. A long backlog gets an overflow queue of its own. Its oldest jobs stay, and its later jobs follow in their order.
//! 2. If that leaves too little room, the youngest jobs of short backlogs go to an overflow queue that they share.
//!
//! The same rule holds for the window on an overflow queue, but only for its *misplaced* jobs: those that share the
//! queue with other backlogs, or that turn out to wait for another key. Any other job is copied once.
//!
//! While copies are held up, only jobs that cannot run are set aside. An alarm of the broker may end only once
//! messages are acked, so every job that can run must.

use std::collections::BTreeMap;
use std::time::Duration;

use super::interface::{Action, JobId, Mode, Source};
use super::lines::LineId;
use super::overflow::Choice;
use super::state::{Admission, Stage, TrackedJob};
use super::tuning::{
    COUNT_PERIOD, KEPT_PART, LONG_BACKLOG_PART, MAX_PROMPT_COPIES, MIN_LONG_BACKLOG, STANDSTILL,
    TICK, pause_between_copies,
};
use crate::job::BacklogId;

/// What a job waits for.
#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    Line(LineId),
    /// The job waits for a slot, for its type's handler, or for Redis.
    Type,
    /// The job waits for another job with the same id.
    SameId,
}

impl Admission {
    /// Returns what a job waits for, or `None` if it is about to run or waits behind its backlog.
    pub(super) fn obstacle_of(&self, job: &TrackedJob) -> Option<Obstacle> {
        match job.stage {
            // A few jobs behind one that waits for a slot belong to its backlog, or they would pass it.
            Stage::Blocked(line) if self.lines[line].is_short_and_idle() => Some(Obstacle::Type),
            Stage::Blocked(line) | Stage::InRedis(Some(line)) => Some(Obstacle::Line(line)),
            Stage::InRedis(None) => Some(Obstacle::SameId),
            Stage::Eligible | Stage::AwaitingRedis => Some(Obstacle::Type),
            _ => None,
        }
    }

    /// The writers of a key are one backlog whatever their tenants, as they run in their order. An urgent job is not
    /// of the same backlog as the jobs that it is to pass.
    fn backlog_of(&self, job: &TrackedJob, obstacle: Obstacle) -> BacklogId {
        let (priority, tenant) = (job.needs.priority, job.needs.tenant.as_deref());
        match obstacle {
            Obstacle::Line(line) => {
                let entry = job.entries.iter().find(|entry| entry.line == line);
                let tenant = tenant.filter(|_| entry.is_some_and(|it| it.mode == Mode::Shared));
                BacklogId::of((&self.lines[line].name, priority, tenant))
            }
            Obstacle::Type => BacklogId::of((job.needs.job_type, priority, tenant)),
            Obstacle::SameId => BacklogId::SHARED,
        }
    }

    /// The overflow queue that has earlier jobs of one of a new job's backlogs, if there is one.
    pub(super) fn overflow_queue_ahead_of(&self, job: &TrackedJob) -> Option<usize> {
        let overflow = &self.queues[job.source.queue].overflow;
        let is_new = job.source.overflow.is_none() && job.needs.waiting_since.is_none();
        if !is_new || job.needs.is_local || overflow.are_all_drained() {
            return None;
        }
        let lines = job.entries.iter().map(|entry| Obstacle::Line(entry.line));
        let mut backlogs = lines.chain([Obstacle::Type]).map(|it| self.backlog_of(job, it));
        backlogs.find_map(|backlog| overflow.undrained_queue_of(backlog))
    }

    /// Lets the jobs behind a backlog go on once its overflow queue is drained, and sets them aside while they are in
    /// the way. If that queue takes no copies, they pass it before they would leave a slot idle. This does not wait for
    /// a tick, so that a backlog is read past at the broker's speed.
    pub(super) fn move_jobs_behind_backlogs(&mut self, queue: usize) {
        for number in 0..self.queues[queue].overflow.len() {
            let state = &self.queues[queue];
            if state.overflow_sources[number].behind.is_empty() {
                continue;
            }
            let (overflow, demand) =
                (&state.overflow[number], self.demand(Source::work_queue(queue)));
            let is_in_the_way = demand.is_in_the_way && state.window.is_half_full();
            if overflow.is_drained || overflow.is_held_up && is_in_the_way && demand.has_idle_slot {
                self.jobs_behind(queue, number).into_iter().for_each(|id| self.enqueue(id));
            } else if is_in_the_way && state.is_slow() && !overflow.is_held_up {
                self.set_aside_jobs_behind(queue, number);
            }
        }
    }

    /// If a job's copy to an overflow queue is held up, so are all that wait to be published after it.
    pub(super) fn hold_up_later_copies(&mut self, id: JobId) {
        let destination = |job: &TrackedJob| Some((job.source.queue, job.copied_to?));
        let Some((queue, number)) = self.jobs.get(&id).and_then(destination) else { return };
        if !self.queues[queue].overflow[number].is_held_up {
            self.queues[queue].overflow.note_copy_held_up(number);
            let later =
                self.jobs.iter().filter(|(_, job)| destination(job) == Some((queue, number)));
            for id in later.map(|(&id, _)| id).collect::<Vec<_>>() {
                self.hold_up(id);
            }
        }
    }

    fn jobs_behind(&self, queue: usize, number: usize) -> Vec<JobId> {
        self.queues[queue].overflow_sources[number].behind.iter().map(|age| age.job).collect()
    }

    pub(super) fn set_aside_jobs_behind(&mut self, queue: usize, number: usize) {
        for id in self.jobs_behind(queue, number) {
            // Another backlog may have become the owner of a mixed queue, and the job's own may have a new queue.
            match self.overflow_queue_ahead_of(&self.jobs[&id]) {
                Some(number) => {
                    let owner = self.queues[queue].overflow[number].owner;
                    self.set_aside(id, Some(number), owner.unwrap_or(BacklogId::SHARED));
                }
                None => self.enqueue(id),
            }
        }
    }

    /// Asks for the counts that tell when an overflow queue is drained. That is likely as soon as the queue leaves its
    /// window unfilled, and the jobs behind its backlog then wait for the answer.
    pub(super) fn count_overflow_queues(&mut self, queue: usize) {
        let state = &mut self.queues[queue];
        for (number, source) in state.overflow_sources.iter_mut().enumerate() {
            let seems_empty = source.window.has_room()
                && self.now - source.delivered_at >= TICK
                && !state.overflow[number].has_copies_on_their_way();
            let is_due = seems_empty
                || self.now - source.counted_at >= COUNT_PERIOD
                || state.overflow[number].ready.is_none();
            if is_due && state.overflow[number].is_worth_counting() {
                source.counted_at = self.now;
                state.overflow.note_count_begun(number);
                self.actions.push(Action::Count { queue, overflow: number });
            }
        }
    }

    /// Whether a job may keep those of other backlogs waiting in the queue that it has come from.
    pub(super) fn is_misplaced(&self, job: &TrackedJob) -> bool {
        let Some(obstacle) = self.obstacle_of(job) else { return false };
        let Some(number) = job.source.overflow else { return !job.needs.is_local };
        let queue = &self.queues[job.source.queue].overflow[number];
        let is_of_another = || Some(self.backlog_of(job, obstacle)) != queue.owner;
        match obstacle {
            _ if queue.is_drained => false,
            Obstacle::Type => queue.has_several_backlogs(),
            Obstacle::Line(_) | Obstacle::SameId => queue.has_several_backlogs() || is_of_another(),
        }
    }

    /// Sets aside jobs of a crowded window. `waiting` has the window's waiting jobs, oldest first.
    pub(super) fn make_room(&mut self, source: Source, waiting: &[JobId]) {
        let mut backlogs = BTreeMap::<_, Vec<_>>::new();
        let are_copies_held_up = self.queues[source.queue].overflow.is_any_held_up();
        let has_idle_slot = self.demand(source).has_idle_slot;
        let may_leave = |job: &&TrackedJob| {
            self.is_misplaced(job) && (!are_copies_held_up || has_idle_slot && self.is_stuck(job))
        };
        for job in waiting.iter().map(|id| &self.jobs[id]).filter(may_leave) {
            if let Some(obstacle) = self.obstacle_of(job) {
                backlogs.entry(self.backlog_of(job, obstacle)).or_default().push(job.age.job);
            }
        }
        let capacity = self.window(source).capacity();
        // Each job that stays is listed with its rank in its backlog. Backlogs are taken in the order of their ids, so
        // that replicas which see the same ones give them the same queues.
        let (mut staying, mut awaits_queue) = (Vec::new(), false);
        for (backlog, mut jobs) in backlogs {
            if jobs.len() >= (capacity / LONG_BACKLOG_PART).max(MIN_LONG_BACKLOG) {
                awaits_queue |= self.set_aside_long_backlog(source, backlog, &mut jobs);
            }
            staying.extend(jobs.into_iter().enumerate().map(|(rank, id)| (rank, backlog, id)));
        }
        if !awaits_queue && 2 * staying.len() >= capacity {
            self.set_aside_short_backlogs(source, staying);
        }
    }

    /// Takes the jobs that it sets aside out of `jobs`. Returns true if it must wait for a queue to be opened.
    fn set_aside_long_backlog(
        &mut self,
        source: Source,
        backlog: BacklogId,
        jobs: &mut Vec<JobId>,
    ) -> bool {
        let state = &self.queues[source.queue];
        let own_queue = state.overflow.undrained_queue_of(backlog);
        // Jobs of the work queue that are not behind their backlog are older than those in its overflow queue.
        let are_where_they_belong =
            own_queue.is_some_and(|own| source.overflow.is_none_or(|from| from == own));
        if are_where_they_belong || !state.settings.has_overflow_queues {
            return false;
        }
        let leaves_shared_queue =
            source.overflow.is_some_and(|from| state.overflow[from].has_several_backlogs());
        let may_move = |job: &TrackedJob| {
            leaves_shared_queue
                || job.needs.deferrals < MAX_PROMPT_COPIES
                || source.overflow.is_none()
                || self.is_stuck(job)
        };
        // The jobs that stay keep the backlog running until its first copies are delivered.
        let kept = own_queue.map_or((self.window(source).capacity() / KEPT_PART).max(1), |_| 0);
        let (leaving, staying): (Vec<_>, Vec<_>) = jobs
            .iter()
            .enumerate()
            .partition(|&(rank, id)| rank >= kept && may_move(&self.jobs[id]));
        if leaving.is_empty() {
            return false;
        }
        let choice = self.queues[source.queue].overflow.choose(backlog);
        if let Choice::Queue(number) = choice {
            leaving.into_iter().for_each(|(_, &id)| self.set_aside(id, Some(number), backlog));
            *jobs = staying.into_iter().map(|(_, &id)| id).collect();
        }
        choice == Choice::NotYet
    }

    /// Sets aside all but a quarter of a window. The first jobs of each backlog stay, and of those the oldest.
    fn set_aside_short_backlogs(
        &mut self,
        source: Source,
        mut jobs: Vec<(usize, BacklogId, JobId)>,
    ) {
        let (window, state) = (self.window(source), &self.queues[source.queue]);
        // A window is set to 0 when a body does not fit in the queue's bytes, and may not widen until held jobs leave.
        // So at size 0 the quarter is rounded down, and even the last job can be set aside.
        let spared = if window.is_zero() { jobs.len() / 4 } else { jobs.len().div_ceil(4) };
        let has_idle_slot = self.demand(source).has_idle_slot;
        jobs.sort_unstable_by_key(|(rank, _, id)| (*rank, self.jobs[id].age));
        let may_move = |&&(rank, backlog, id): &&(usize, BacklogId, JobId)| {
            let job = &self.jobs[&id];
            let has_own_queue = state.overflow.undrained_queue_of(backlog).is_some();
            match (source.overflow, job.needs.set_aside_at) {
                // With every slot busy, a tenant's first job is in the way of no job that should run before it.
                _ if !has_idle_slot && (rank == 0 || has_own_queue) => false,
                (Some(_), _) => has_idle_slot && self.is_stuck(job),
                (None, Some(_)) => self.has_paused(job),
                (None, None) => true,
            }
        };
        let mut leaving: Vec<_> = jobs[spared..].iter().filter(may_move).map(|job| job.2).collect();
        if leaving.is_empty() {
            return;
        }
        leaving.sort_unstable_by_key(|id| self.jobs[id].age);
        let state = &mut self.queues[source.queue];
        let choice = match state.settings.has_overflow_queues {
            true => state.overflow.choose(BacklogId::SHARED),
            false => Choice::NoneLeft,
        };
        let to = match choice {
            Choice::NotYet => return,
            Choice::Queue(number) => Some(number),
            Choice::NoneLeft => None,
        };
        // At the back of its own queue a job loses its order for good. Without `fair_by`, that is worth it only if the
        // queue would otherwise stand still.
        if to.is_none() && !self.queues[source.queue].settings.is_fair {
            leaving.retain(|id| self.is_stuck(&self.jobs[id]));
        }
        leaving.into_iter().for_each(|id| self.set_aside(id, to, BacklogId::SHARED));
    }

    /// Whether what a job waits for stands still, and the job has not been copied just now.
    fn is_stuck(&self, job: &TrackedJob) -> bool {
        let job_type = &self.slots.types()[job.needs.job_type];
        let moved_at = match self.obstacle_of(job) {
            Some(Obstacle::Line(line)) => self.lines[line].moved_at,
            Some(Obstacle::Type) => job_type.started_at,
            Some(Obstacle::SameId) | None => job.stage_since,
        };
        let standstill = STANDSTILL + 2 * job_type.run_time.unwrap_or(Duration::ZERO);
        self.now - moved_at >= standstill && self.has_paused(job)
    }

    /// Whether enough time has passed since a job was set aside for it to be copied again.
    fn has_paused(&self, job: &TrackedJob) -> bool {
        job.needs.set_aside_at.is_none_or(|at| {
            self.now.saturating_sub(at) >= pause_between_copies(at.saturating_sub(job.age.since))
        })
    }

    /// With no overflow queue to go `to`, the job goes to the back of its work queue.
    fn set_aside(&mut self, job: JobId, to: Option<usize>, backlog: BacklogId) {
        self.leave_group(job);
        let Some(tracked) = self.jobs.get_mut(&job) else { return };
        tracked.copied_to = to;
        let (waiting_since, overflow) =
            (tracked.age.since, &mut self.queues[tracked.source.queue].overflow);
        if let Some(number) = to {
            overflow.note_copy_begun(number);
            if overflow[number].is_held_up {
                self.hold_up(job);
            }
        }
        self.take_out_for_copy(job, Action::SetAside { job, to, backlog, waiting_since });
    }
}
