//! Forming batches. A batch is a group whose jobs run in one call of the handler, and so in one slot.
//!
//! Jobs with `batch` wait in their lines one by one, as any jobs do. The first to get a slot is joined by
//! the jobs that conflict with nothing outside the batch. If Redis tells the first job to wait, the others
//! return to their lines, so a busy key holds up only the jobs that need it.

use std::collections::VecDeque;

use super::interface::{Action, GroupId, JobId};
use super::lines::LineId;
use super::state::{Admission, OpenGroup, Stage, TrackedJob};
use super::tuning::MAX_BATCH_BYTES;

/// Jobs share a batch only if this value is the same for all of them. It includes the line of the job's
/// limit, because a batch counts once against a limit.
fn batch_kind(job: &TrackedJob) -> (usize, bool, Option<LineId>) {
    let limit = job.entries.last().filter(|_| job.needs.has_limit).map(|entry| entry.line);
    (job.needs.max_batch_size, job.needs.needs_redis, limit)
}

impl Admission {
    /// Adds waiting jobs to the batch of `first` as followers, oldest first, until the batch is full. With `fair_by`, the
    /// jobs of the same tenant as `first` come before all others, as that tenant is charged for the call.
    pub(super) fn gather(&mut self, first: JobId) {
        let leader = &self.jobs[&first];
        let Some(id) = leader.group else { return };
        let Some(group) = self.groups.get(&id) else { return };
        let (kind, mut requested_followers) =
            (batch_kind(leader), group.requested_followers.clone());
        // `open_group` counts the batch's locks and its own users of each line, which are no conflict for a
        // job that joins.
        let (mut open_group, mut bytes) = (OpenGroup::default(), 0);
        for job in requested_followers.iter().map(|job| &self.jobs[job]).chain([leader]) {
            open_group.add(job);
            bytes += job.bytes;
        }
        let (job_type, size, mut last) = (leader.needs.job_type, leader.needs.max_batch_size, None);
        let mut only_tenant = leader.tenant;
        while requested_followers.len() + 1 < size {
            let joins = |job: &&TrackedJob| {
                let is_free = job.entries.iter().all(|entry| {
                    let own_users = open_group.users_of(entry.line);
                    self.lines[entry.line].is_free_beside(job.age, entry.mode, own_users)
                });
                is_free
                    && batch_kind(job) == kind
                    && only_tenant.is_none_or(|it| job.tenant == Some(it))
            };
            let unbatched = &self.slots.types()[job_type].unbatched;
            let later = last.map_or_else(|| unbatched.range(..), |age| unbatched.range(age..));
            let Some(job) = later.map(|age| &self.jobs[&age.job]).find(joins) else {
                last = None;
                if only_tenant.take().is_some() { continue } else { break }
            };
            bytes += job.bytes;
            if bytes > MAX_BATCH_BYTES || !open_group.has_room_for(job) {
                break;
            }
            open_group.add(job);
            let follower = last.insert(job.age).job;
            requested_followers.push(follower);
            self.make_follower(follower, id);
        }
        self.groups.entry(id).and_modify(|group| group.requested_followers = requested_followers);
    }

    /// Forms a batch of jobs that need nothing of Redis, as a group that makes no lock request.
    pub(super) fn gather_without_redis(&mut self, first: JobId) {
        let id = self.begin_group(first);
        self.gather(first);
        self.groups.entry(id).and_modify(|group| {
            group.granted_followers.extend(group.requested_followers.drain(..))
        });
    }

    /// Returns a batch's followers to their lines, because its first job must wait in Redis for `line`.
    /// Jobs that need that lock wait in the replica meanwhile, and join this batch or a later one.
    /// `line` is `None` if the job waits for the lock on its id, which has no line here.
    pub(super) fn requeue_followers(&mut self, id: GroupId, line: Option<LineId>) {
        if let Some(line) = line {
            self.lines[line].wait_for_redis();
        }
        let requested_followers =
            self.groups.get_mut(&id).map(|group| std::mem::take(&mut group.requested_followers));
        requested_followers.into_iter().flatten().for_each(|job| self.enqueue(job));
    }

    /// Requests the followers' locks, now that the batch's first job has its own. The batch starts once
    /// Redis has said which followers have theirs.
    pub(super) fn fill_batch(&mut self, id: GroupId, first: JobId) {
        self.set_stage(first, Stage::Asking);
        self.gather(first);
        match self.groups.get(&id).map(|group| group.requested_followers.clone()) {
            Some(jobs) if !jobs.is_empty() => self.actions.push(Action::Extend { group: id, jobs }),
            _ => self.set_stage(first, Stage::Granted),
        }
    }

    /// Returns the jobs that run in one call with the batch's first job, and so in its slot.
    pub(super) fn start_rest_of_batch(&mut self, id: GroupId) -> VecDeque<JobId> {
        let group = self.groups.get_mut(&id);
        let jobs =
            group.map(|group| std::mem::take(&mut group.granted_followers)).unwrap_or_default();
        for &job in &jobs {
            self.note_start(job);
            self.set_stage(job, Stage::Batched);
        }
        jobs
    }

    /// Halves the batch size of these jobs, because one of them has made them all fail. The new size also
    /// keeps them out of the batches of other jobs.
    pub(super) fn split(&mut self, jobs: &[JobId]) {
        for &job in jobs {
            let half = jobs.len().div_ceil(2);
            self.jobs
                .entry(job)
                .and_modify(|job| job.needs.max_batch_size = job.needs.max_batch_size.min(half));
        }
    }
}
