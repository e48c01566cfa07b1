//! Jobs with `batch`: a group whose jobs run in one call, and so in one slot.
//!
//! They wait in their lines one by one, as any jobs do. The first to get a slot takes along those
//! that nothing but the batch keeps back. If Redis has it wait, they return to their lines, so a busy
//! key holds up only the jobs that need it.

use std::collections::VecDeque;

use super::lines::{LineId, Standing};
use super::state::{Admission, Group, Job, Opening, Stage};
use super::terms::{Action, GroupId, JobId};
use super::tuning::{MAX_BATCH_BYTES, MAX_GROUP_LOCKS};

/// Jobs share a batch only if this is the same for them. The batch counts once against the limit.
fn sort_of(job: &Job) -> (usize, bool, Option<LineId>) {
    let limit = job.places.last().filter(|_| job.needs.has_limit).map(|place| place.line);
    (job.needs.batch, job.needs.asks_redis, limit)
}

impl Admission {
    /// Invites waiting jobs, oldest first, until the batch that `first` leads is full.
    pub(super) fn gather(&mut self, first: JobId) {
        let leader = &self.jobs[&first];
        let Some((id, group)) = leader.group.and_then(|id| self.groups.get_key_value(&id)) else {
            return;
        };
        let (id, sort, mut invited) = (*id, sort_of(leader), group.invited.clone());
        let (mut opening, mut bytes) = (Opening::default(), 0);
        for job in invited.iter().map(|job| &self.jobs[job]).chain([leader]) {
            opening.add(job);
            bytes += job.bytes;
        }
        let (job_type, size, mut last) = (leader.needs.job_type, leader.needs.batch, None);
        while invited.len() + 1 < size {
            let joins = |job: &&Job| {
                let is_free = job.places.iter().all(|place| {
                    let batch = opening.users.get(&place.line).copied().unwrap_or_default();
                    self.lines[place.line].is_free_beside(job.age, place.mode, batch)
                });
                is_free && sort_of(job) == sort
            };
            let unbatched = &self.slots.types()[job_type].unbatched;
            let later = last.map_or_else(|| unbatched.range(..), |age| unbatched.range(age..));
            let Some(job) = later.map(|age| &self.jobs[&age.job]).find(joins) else { break };
            bytes += job.bytes;
            if bytes > MAX_BATCH_BYTES || opening.locks + job.places.len() >= MAX_GROUP_LOCKS {
                break;
            }
            opening.add(job);
            let follower = last.insert(job.age).job;
            invited.push(follower);
            self.jobs.entry(follower).and_modify(|job| job.group = Some(id));
            self.stand(follower, Standing::Using);
            self.set_stage(follower, Stage::Following);
        }
        self.groups.entry(id).and_modify(|group| group.invited = invited);
    }

    /// For jobs that need nothing of Redis: a group that makes no request.
    pub(super) fn gather_without_redis(&mut self, first: JobId) {
        self.last_group += 1;
        let id = self.last_group;
        self.groups.insert(id, Group { current: Some(first), ..Group::default() });
        self.jobs.entry(first).and_modify(|job| job.group = Some(id));
        self.gather(first);
        self.groups.entry(id).and_modify(|group| group.reserved.extend(group.invited.drain(..)));
    }

    /// The first job waits in Redis. Others that need the same lock wait here, to join it or a later batch.
    pub(super) fn disband(&mut self, id: GroupId, line: Option<LineId>) {
        line.into_iter().for_each(|line| self.lines[line].shut());
        let invited = self.groups.get_mut(&id).map(|group| std::mem::take(&mut group.invited));
        invited.into_iter().flatten().for_each(|job| self.queue_up(job));
    }

    /// The first job has its locks. It starts once Redis has said which of the others have theirs.
    pub(super) fn fill_batch(&mut self, id: GroupId, first: JobId) {
        self.set_stage(first, Stage::Asking);
        self.gather(first);
        match self.groups.get(&id).map(|group| group.invited.clone()) {
            Some(jobs) if !jobs.is_empty() => self.actions.push(Action::Extend { group: id, jobs }),
            _ => self.set_stage(first, Stage::Granted),
        }
    }

    /// Returns the jobs that run in one call with the batch's first job, and so in its slot.
    pub(super) fn start_rest_of_batch(&mut self, id: GroupId) -> VecDeque<JobId> {
        let group = self.groups.get_mut(&id);
        let jobs = group.map(|group| std::mem::take(&mut group.reserved)).unwrap_or_default();
        for &job in &jobs {
            self.note_move(job);
            self.set_stage(job, Stage::Batched);
        }
        jobs
    }

    /// One of these jobs is to blame for a failure of all. They run again in halves, apart from other jobs.
    pub(super) fn split(&mut self, jobs: &[JobId]) {
        for &job in jobs {
            let half = jobs.len().div_ceil(2);
            self.jobs.entry(job).and_modify(|job| job.needs.batch = job.needs.batch.min(half));
        }
    }
}
