//! Admission's state, and the changes of a job's stage, which keep the lines and the slots consistent.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::interface::{Action, Age, GroupId, JobId, Needs, Source, Time};
use super::lines::{EntryState, LineEntry, LineId, Lines, Users};
use super::queue::QueueState;
use super::slots::Slots;
use super::tenants::TenantId;
use super::tuning::MAX_GROUP_LOCKS;
use super::window::Window;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Stage {
    /// The job's needs are not known yet.
    #[default]
    Delivered,
    /// Earlier jobs of the job's backlog are in this overflow queue, and the job stays out of its lines until they have come.
    BehindBacklog(usize),
    /// The job waits in this line.
    Blocked(LineId),
    /// The job's lines admit it, and it waits for a slot to be reserved.
    Eligible,
    /// The job waits for Redis to come back.
    AwaitingRedis,
    /// The job waits for Redis's first answer to its request.
    Asking,
    /// The job waits in Redis for this line's lock, or with `None` for the lock on its id.
    InRedis(Option<LineId>),
    /// The job is a follower in a group, and waits for the jobs before it there.
    Following,
    /// The job has its locks, and takes the next free slot.
    Granted,
    Running,
    /// The job runs in a batch, in the slot of that batch's first job.
    Batched,
    /// The job has run, and waits for its group's commit.
    Finished,
    /// The job has left its lines and its slot, and only its delivery remains to be settled.
    Settling,
}

impl Stage {
    pub fn is_waiting(self) -> bool {
        !matches!(
            self,
            Self::Delivered | Self::Running | Self::Batched | Self::Finished | Self::Settling
        )
    }
}

#[derive(Default)]
pub(super) struct TrackedJob {
    pub source: Source,
    pub bytes: usize,
    /// The serial of the window in which the job was delivered. A queue's window gets a new one when it is resized.
    pub window_serial: u64,
    /// The job's delivery cannot be settled for now, so it must not keep others out of its window.
    pub is_held_up: bool,
    pub delivered_at: Time,
    /// The job's rank in every line, the oldest first. Its `job` is this job's `JobId`.
    pub age: Age,
    /// `needs.locks` is empty here, as each lock has become one of `entries`.
    pub needs: Needs,
    pub entries: Vec<LineEntry>,
    pub stage: Stage,
    pub stage_since: Time,
    pub group: Option<GroupId>,
    pub times_yielded: u32,
    /// When the job first waited in a line or asked Redis.
    pub wants_locks_since: Option<Time>,
    /// This is set from the job's admission until it is taken out, if its queue has `fair_by`.
    pub tenant: Option<TenantId>,
    /// What the job's tenant has been charged for its current run.
    pub charge: Duration,
    /// With `fair_by`, granted jobs start in the order of this number, which is that in which they were chosen. It is 0
    /// for other jobs, which start by their age.
    pub turn: u64,
    /// The overflow queue to which the job's copy is on its way.
    pub copied_to: Option<usize>,
}

impl TrackedJob {
    pub fn runs_in_batch(&self) -> bool {
        self.needs.max_batch_size > 0
    }
}

/// The jobs that run under one request to Redis, in the order in which they move through it.
#[derive(Default)]
pub(super) struct RequestGroup {
    /// Only a batch whose jobs need nothing of Redis has no request.
    pub has_request: bool,
    /// Followers whose locks are being asked for.
    pub requested_followers: Vec<JobId>,
    /// Followers that have their locks.
    pub granted_followers: VecDeque<JobId>,
    /// The job that asks, is granted or runs.
    pub current: Option<JobId>,
    pub finished: Vec<JobId>,
    /// The jobs of the commit that is under way, if there is one.
    pub committing: Option<Vec<JobId>>,
    /// One of the finished jobs has something to commit.
    pub has_changes: bool,
    /// This is set while the group takes followers.
    pub open: Option<OpenGroup>,
    /// Followers have been requested since the group's last commit, so it holds the locks of more than one job.
    pub extended_since_commit: bool,
    /// The group's jobs have seen state that will never be committed.
    pub cannot_commit: bool,
    /// A job whose handler may still be at work. The group's locks are then left to lapse, and not released.
    pub abandoned: Option<JobId>,
}

/// What a group needs to know in order to take followers.
#[derive(Default)]
pub(super) struct OpenGroup {
    /// The line that followers come from; `None` once one of them has been refused.
    pub line: Option<LineId>,
    /// When the group closes.
    pub until: Time,
    /// The group's own part of each line's users.
    pub users: FxHashMap<LineId, Users>,
    pub jobs: usize,
}

impl OpenGroup {
    pub fn add(&mut self, job: &TrackedJob) {
        self.jobs += 1;
        for entry in &job.entries {
            *self.users.entry(entry.line).or_default().of(entry.mode) += 1;
        }
    }

    pub fn users_of(&self, line: LineId) -> Users {
        self.users.get(&line).copied().unwrap_or_default()
    }

    /// Whether the group stays within its bound on locks if `job` joins. Each job also locks its id.
    pub fn has_room_for(&self, job: &TrackedJob) -> bool {
        self.jobs + self.users.len() + job.entries.len() < MAX_GROUP_LOCKS
    }
}

#[derive(Default)]
pub(crate) struct Admission {
    pub(super) now: Time,
    pub(super) jobs: FxHashMap<JobId, TrackedJob>,
    pub(super) groups: FxHashMap<GroupId, RequestGroup>,
    pub(super) last_group: GroupId,
    pub(super) lines: Lines,
    pub(super) slots: Slots,
    pub(super) queues: Vec<QueueState>,
    pub(super) last_turn: u64,
    pub(super) redis_is_down: bool,
    /// Lines that may admit a job that is blocked.
    pub(super) moved_lines: Vec<LineId>,
    pub(super) actions: Vec<Action>,
}

impl Admission {
    pub(super) fn window(&self, source: Source) -> &Window {
        self.queues[source.queue].window_of(source.overflow)
    }

    pub(super) fn window_mut(&mut self, source: Source) -> &mut Window {
        self.queues[source.queue].window_of_mut(source.overflow)
    }

    pub(super) fn set_stage(&mut self, id: JobId, stage: Stage) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (old, age, now) = (std::mem::replace(&mut job.stage, stage), job.age, self.now);
        if old == stage {
            return;
        }
        let time_in_old = now - std::mem::replace(&mut job.stage_since, now);
        let queue = &mut self.queues[job.source.queue];
        match old {
            Stage::BehindBacklog(number) => _ = queue.overflow_sources[number].behind.remove(&age),
            Stage::Blocked(line) => drop(self.lines[line].blocked.remove(&age)),
            Stage::InRedis(Some(line)) => {
                self.lines[line].leave_redis();
                self.moved_lines.push(line);
            }
            _ => {}
        }
        match stage {
            Stage::BehindBacklog(number) => drop(queue.overflow_sources[number].behind.insert(age)),
            Stage::Blocked(line) => drop(self.lines[line].blocked.insert(age)),
            Stage::InRedis(Some(line)) => self.lines[line].enter_redis(),
            _ => {}
        }
        if matches!(stage, Stage::Blocked(_) | Stage::Asking) {
            job.wants_locks_since.get_or_insert(now);
        }
        if self.slots.job_to_run_alone == Some(id) && stage != Stage::Running {
            self.slots.job_to_run_alone = None;
        }
        if (old, stage) == (Stage::Delivered, Stage::Settling) {
            // Such a job may have no type, so there are no counts to change.
            return;
        }
        let tenant = job.tenant.map(|tenant| (tenant, queue.tenants[tenant].charged));
        self.slots.change(job.needs.job_type, |job_type| {
            job_type.waiting += usize::from(stage.is_waiting());
            job_type.waiting -= usize::from(old.is_waiting());
            if job_type.settings.batch.is_some() {
                match stage {
                    Stage::Eligible | Stage::Blocked(_) => job_type.unbatched.insert(age),
                    _ => job_type.unbatched.remove(&age),
                };
            }
            match old {
                Stage::Eligible => job_type.eligible.remove(age, job.tenant),
                Stage::Asking => job_type.asking -= 1,
                Stage::Granted => drop(job_type.granted.remove(&(job.turn, age))),
                Stage::Running => job_type.running -= 1,
                _ => {}
            }
            match stage {
                Stage::Eligible => job_type.eligible.insert(age, tenant),
                Stage::Asking => job_type.asking += 1,
                Stage::Granted => drop(job_type.granted.insert((job.turn, age))),
                Stage::Running => job_type.running += 1,
                _ => {}
            }
        });
        if tenant.is_some() {
            self.charge_for_stage(id, old, time_in_old);
        }
    }

    pub(super) fn set_entry_states_where(
        &mut self,
        id: JobId,
        state: EntryState,
        chosen: impl Fn(&LineEntry) -> bool,
    ) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        for entry in &mut job.entries {
            if entry.state != state && chosen(entry) {
                self.lines.set_entry_state(entry, job.age, state, self.now);
                if state != EntryState::Using && !self.lines[entry.line].blocked.is_empty() {
                    self.moved_lines.push(entry.line);
                }
            }
        }
    }

    pub(super) fn set_entry_states(&mut self, id: JobId, state: EntryState) {
        self.set_entry_states_where(id, state, |_| true);
    }

    /// The first line in which the job is queued and not admitted.
    pub(super) fn blocker(&self, id: JobId) -> Option<LineId> {
        let job = self.jobs.get(&id)?;
        let blocks = |entry: &&LineEntry| {
            entry.state == EntryState::Queued && !self.lines[entry.line].admits(job.age, entry.mode)
        };
        job.entries.iter().find(blocks).map(|entry| entry.line)
    }

    /// Puts a job into its lines by its age, to wait for whatever is in its way. If its queue has
    /// been closed, it goes back to the broker instead.
    pub(super) fn enqueue(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.group = None;
        if !self.queues[job.source.queue].window.is_open() {
            return self.take_out(id, Action::HandBack { job: id });
        }
        self.set_entry_states(id, EntryState::Queued);
        self.set_stage(id, self.blocker(id).map_or(Stage::Eligible, Stage::Blocked));
    }

    /// Moves on the blocked jobs that their lines now admit.
    pub(super) fn advance_lines(&mut self) {
        while let Some(line) = self.moved_lines.pop() {
            while let Some(&Age { job, .. }) =
                self.lines.get(line).and_then(|line| line.blocked.first())
            {
                let entry = self.jobs[&job].entries.iter().find(|entry| entry.line == line);
                let age = self.jobs[&job].age;
                if entry.is_some_and(|entry| !self.lines[line].admits(age, entry.mode)) {
                    break;
                }
                self.set_stage(job, self.blocker(job).map_or(Stage::Eligible, Stage::Blocked));
            }
        }
    }

    pub(super) fn leave_lines(&mut self, id: JobId) {
        self.set_entry_states(id, EntryState::Inactive);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.entries.drain(..).for_each(|entry| self.lines.leave(entry));
    }

    /// Takes out a job that has ended, and counts it towards its queue's speed.
    pub(super) fn dismiss(&mut self, id: JobId, action: Action) {
        if let Some(job) = self.jobs.get(&id) {
            self.queues[job.source.queue].ended += 1;
        }
        self.take_out_for_copy(id, action);
    }

    /// Takes out a job that is to be replaced with a copy. It counts towards the speed for which its window is sized.
    pub(super) fn take_out_for_copy(&mut self, id: JobId, action: Action) {
        if let Some(job) = self.jobs.get(&id) {
            self.window_mut(job.source).note_end();
        }
        self.take_out(id, action);
    }

    /// Ends a job's part in lines and slots, and gives the dispatcher the action that disposes of its delivery. The
    /// job counts in its window until it is settled.
    pub(super) fn take_out(&mut self, id: JobId, action: Action) {
        self.set_stage(id, Stage::Settling);
        self.leave_lines(id);
        self.leave_tenant(id);
        self.actions.push(action);
    }

    /// Notes that a job's lines and its type have moved, as the job starts.
    pub(super) fn note_start(&mut self, id: JobId) {
        let (job, now) = (&self.jobs[&id], self.now);
        job.entries.iter().for_each(|entry| self.lines[entry.line].moved_at = now);
        self.slots.change(job.needs.job_type, |job_type| {
            job_type.started_at = now;
            // `starts` decides how many jobs may take their keys before a slot is free.
            // Batches do not count, as those that were gathered ahead of their slots would be small.
            job_type.starts += usize::from(job.group.is_some() && !job.runs_in_batch());
        });
    }

    /// Counts a run that has just ended towards the moving mean of its type's run time, with a weight of 1/8.
    pub(super) fn note_run_time(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let time = self.now - job.stage_since;
        self.slots.change(job.needs.job_type, |job_type| {
            job_type.run_time = Some(job_type.run_time.map_or(time, |mean| (mean * 7 + time) / 8));
        });
    }
}
