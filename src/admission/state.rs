//! All that admission knows, and the moves of a job from stage to stage that keep it consistent.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::lines::{LineId, Lines, Place, Standing, Users};
use super::slots::Slots;
use super::terms::{Action, Age, GroupId, JobId, Needs, Time};
use super::window::Window;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    /// Its needs are not known yet.
    Delivered,
    /// It waits in this line.
    Blocked(LineId),
    /// It waits for a slot to be set aside.
    Eligible,
    /// It waits for Redis to come back.
    AwaitingRedis,
    Asking,
    /// It waits in Redis: for this line's lock, or else for its id.
    InRedis(Option<LineId>),
    /// It is to run in a group, after the jobs before it there.
    Following,
    Granted,
    Running,
    /// It runs in a batch, in the slot of that batch's first job.
    Batched,
    /// It has run, and waits for its group's commit.
    Finished,
    /// Only its delivery is left.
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

pub(super) struct Job {
    pub queue: usize,
    pub bytes: usize,
    /// The serial of the window that it came in.
    pub window: u64,
    /// It cannot be settled for now.
    pub is_set_aside: bool,
    pub delivered_at: Time,
    pub age: Age,
    /// Its locks have become its `places`.
    pub needs: Needs,
    pub places: Vec<Place>,
    pub stage: Stage,
    pub stage_since: Time,
    pub group: Option<GroupId>,
    /// How often it has made way for others.
    pub setbacks: u32,
    pub wants_locks_since: Option<Time>,
    /// When its rate allows it to start, where Redis has said so.
    pub allowed_at: Option<Time>,
}

/// The jobs that run under one request to Redis, in the order in which they move through it.
#[derive(Default)]
pub(super) struct Group {
    /// Only a batch whose jobs need nothing of Redis has no request.
    pub has_request: bool,
    /// Followers whose locks are being asked for.
    pub invited: Vec<JobId>,
    /// Followers that have their locks.
    pub reserved: VecDeque<JobId>,
    /// The job that asks, is granted or runs.
    pub current: Option<JobId>,
    pub finished: Vec<JobId>,
    /// Set while a commit is under way.
    pub committing: Option<Vec<JobId>>,
    /// One of the finished jobs has something to commit.
    pub has_changes: bool,
    /// Set while it takes followers.
    pub open: Option<Opening>,
    /// It holds locks of jobs other than the current one.
    pub has_followers: bool,
    /// Its jobs have seen state that will never be committed.
    pub is_void: bool,
    /// A job whose handler may still be at work.
    pub abandoned: Option<JobId>,
}

#[derive(Default)]
pub(super) struct Opening {
    /// The line that followers come from; `None` once one of them has been refused.
    pub line: Option<LineId>,
    pub until: Time,
    /// The group's own part of each line's users.
    pub users: FxHashMap<LineId, Users>,
    pub locks: usize,
}

impl Opening {
    pub fn add(&mut self, job: &Job) {
        self.locks += 1;
        for place in &job.places {
            let users = self.users.entry(place.line).or_insert_with(|| {
                self.locks += 1;
                Default::default()
            });
            *users.of(place.mode) += 1;
        }
    }
}

/// Decides what to start, what to ask Redis for, what to defer, and how wide each window is.
#[derive(Default)]
pub(crate) struct Admission {
    pub(super) now: Time,
    pub(super) jobs: FxHashMap<JobId, Job>,
    pub(super) groups: FxHashMap<GroupId, Group>,
    pub(super) last_group: GroupId,
    pub(super) lines: Lines,
    pub(super) slots: Slots,
    pub(super) windows: Vec<Window>,
    pub(super) redis_is_down: bool,
    /// Lines that may admit a job that is blocked.
    pub(super) moved_lines: Vec<LineId>,
    pub(super) actions: Vec<Action>,
}

impl Admission {
    pub(super) fn set_stage(&mut self, id: JobId, stage: Stage) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (old, age, now) = (std::mem::replace(&mut job.stage, stage), job.age, self.now);
        if old == stage {
            return;
        }
        job.stage_since = now;
        match old {
            Stage::Blocked(line) => drop(self.lines[line].blocked.remove(&age)),
            Stage::InRedis(Some(line)) => {
                self.lines[line].leave_redis();
                self.moved_lines.push(line);
            }
            _ => {}
        }
        match stage {
            Stage::Blocked(line) => drop(self.lines[line].blocked.insert(age)),
            Stage::InRedis(Some(line)) => self.lines[line].enter_redis(),
            _ => {}
        }
        if matches!(stage, Stage::Blocked(_) | Stage::Asking) {
            job.wants_locks_since.get_or_insert(now);
        }
        if self.slots.alone == Some(id) && stage != Stage::Running {
            self.slots.alone = None;
        }
        if (old, stage) == (Stage::Delivered, Stage::Settling) {
            // It may be of no type.
            return;
        }
        self.slots.change(job.needs.job_type, |job_type| {
            if job_type.waiting == 0 {
                job_type.pace.resume(now);
            }
            job_type.waiting += usize::from(stage.is_waiting());
            job_type.waiting -= usize::from(old.is_waiting());
            if job_type.settings.batch.is_some() {
                match stage {
                    Stage::Eligible | Stage::Blocked(_) => job_type.unbatched.insert(age),
                    _ => job_type.unbatched.remove(&age),
                };
            }
            match old {
                Stage::Eligible => drop(job_type.eligible.remove(&age)),
                Stage::Asking => job_type.asking -= 1,
                Stage::Granted => drop(job_type.granted.remove(&age)),
                Stage::Running => job_type.running -= 1,
                _ => {}
            }
            match stage {
                Stage::Eligible => drop(job_type.eligible.insert(age)),
                Stage::Asking => job_type.asking += 1,
                Stage::Granted => drop(job_type.granted.insert(age)),
                Stage::Running => job_type.running += 1,
                _ => {}
            }
        });
    }

    /// Sets the job's standing in those of its lines that are `chosen`.
    pub(super) fn stand_in(
        &mut self,
        id: JobId,
        standing: Standing,
        chosen: impl Fn(&Place) -> bool,
    ) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        for place in &mut job.places {
            if place.standing != standing && chosen(place) {
                self.lines.set_standing(place, job.age, standing, self.now);
                if standing != Standing::Using && !self.lines[place.line].blocked.is_empty() {
                    self.moved_lines.push(place.line);
                }
            }
        }
    }

    pub(super) fn stand(&mut self, id: JobId, standing: Standing) {
        self.stand_in(id, standing, |_| true);
    }

    /// The first line in which the job is queued and not admitted.
    pub(super) fn blocker(&self, id: JobId) -> Option<LineId> {
        let job = self.jobs.get(&id)?;
        let blocks = |place: &&Place| {
            place.standing == Standing::Queued
                && !self.lines[place.line].admits(job.age, place.mode)
        };
        job.places.iter().find(blocks).map(|place| place.line)
    }

    /// Puts a job into its lines by its age, to wait for whatever is in its way. If its queue has
    /// been closed, it goes back to the broker instead.
    pub(super) fn queue_up(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        (job.group, job.allowed_at) = (None, None);
        if !self.windows[job.queue].is_open() {
            return self.dismiss(id, Action::HandBack { job: id });
        }
        self.stand(id, Standing::Queued);
        self.set_stage(id, self.blocker(id).map_or(Stage::Eligible, Stage::Blocked));
    }

    /// Moves on the blocked jobs that their lines now admit.
    pub(super) fn advance_lines(&mut self) {
        while let Some(line) = self.moved_lines.pop() {
            while let Some(&Age { job, .. }) = self.lines.get(line).and_then(|l| l.blocked.first())
            {
                let place = self.jobs[&job].places.iter().find(|place| place.line == line);
                let age = self.jobs[&job].age;
                if place.is_some_and(|place| !self.lines[line].admits(age, place.mode)) {
                    break;
                }
                self.set_stage(job, self.blocker(job).map_or(Stage::Eligible, Stage::Blocked));
            }
        }
    }

    pub(super) fn leave_lines(&mut self, id: JobId) {
        self.stand(id, Standing::Aside);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.places.drain(..).for_each(|place| self.lines.leave(place, self.now));
    }

    /// Ends a job's part in lines and slots. It counts in its window until it is settled.
    pub(super) fn retire(&mut self, id: JobId) {
        self.set_stage(id, Stage::Settling);
        self.leave_lines(id);
    }

    pub(super) fn dismiss(&mut self, id: JobId, action: Action) {
        self.retire(id);
        self.actions.push(action);
    }

    /// The job starts, which shows the pace of its lines and its type.
    pub(super) fn note_move(&mut self, id: JobId) {
        let (job, now) = (&self.jobs[&id], self.now);
        job.places.iter().for_each(|place| self.lines[place.line].pace.note_move(now));
        self.slots.change(job.needs.job_type, |job_type| {
            job_type.pace.note_move(now);
            // Batches that were gathered ahead of their slots would be small.
            job_type.starts += usize::from(job.group.is_some() && job.needs.batch == 0);
        });
    }

    /// The job's run ends.
    pub(super) fn note_run_time(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let time = self.time_in_stage(job);
        self.slots.change(job.needs.job_type, |job_type| {
            job_type.run_time = Some(job_type.run_time.map_or(time, |mean| (mean * 7 + time) / 8));
        });
    }

    pub(super) fn time_in_stage(&self, job: &Job) -> Duration {
        self.now - job.stage_since
    }
}
