//! The life of a group, from its lock request to its commit or release.
//!
//! A batch whose jobs need nothing of Redis is a group too, with no request. With `commit = "grouped"`, the first job
//! to run *opens* its group to the jobs behind it in its busiest line. These followers get their other locks ahead of
//! time, run one after another, and commit together.

use super::interface::{Action, CommitResult, GroupId, JobId, Mode, PerJob, RunResult};
use super::lines::{EntryState, LineId};
use super::state::{Admission, OpenGroup, RequestGroup, Stage, TrackedJob};
use super::tuning::{KEEP_FOR, MAX_FOLLOWERS_AHEAD};

impl Admission {
    /// Asks Redis for the locks of a job that its lines have admitted, which begins a new group.
    pub(super) fn ask(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        // For `KEEP_FOR` after a write lock's grant, the replica may take that lock again ahead of other replicas that
        // wait.
        let mut keeps = Vec::new();
        for (index, entry) in job.entries.iter().enumerate() {
            let kept_since = &mut self.lines[entry.line].kept_since;
            kept_since
                .take_if(|since| entry.mode != Mode::Exclusive || self.now >= *since + KEEP_FOR);
            keeps.extend(kept_since.map(|_| index));
        }
        let is_batch = job.runs_in_batch();
        let group = self.begin_group(id);
        self.set_stage(id, Stage::Asking);
        self.actions.push(Action::RequestLocks { group, job: id, keeps });
        if is_batch {
            self.gather(id);
        }
    }

    pub(super) fn begin_group(&mut self, first: JobId) -> GroupId {
        self.last_group += 1;
        let id = self.last_group;
        let has_request = self.jobs[&first].needs.needs_redis;
        let group = RequestGroup { current: Some(first), has_request, ..RequestGroup::default() };
        self.groups.insert(id, group);
        self.jobs.entry(first).and_modify(|job| job.group = Some(id));
        id
    }

    pub(super) fn make_follower(&mut self, follower: JobId, group: GroupId) {
        self.jobs.entry(follower).and_modify(|job| job.group = Some(group));
        self.set_entry_states(follower, EntryState::Using);
        self.set_stage(follower, Stage::Following);
    }

    /// Redis has put the request in the line of `lock`.
    pub fn told_to_wait(&mut self, group: GroupId, lock: &str) {
        let Some(id) = self.groups.get(&group).and_then(|group| group.current) else { return };
        let Some(job) = self.jobs.get(&id) else { return };
        let is_batch = job.runs_in_batch();
        let lines = job.entries.iter().map(|entry| entry.line);
        // The lock on the job's id has no line here, so for that lock this is `None`.
        let line = lines.clone().find(|&line| *self.lines[line].name == *lock);
        lines.for_each(|line| self.lines[line].kept_since = None);
        // Redis can move a request to another line. If the job has let others pass there meanwhile, that entry is
        // `Inactive`, and must be `Using` again. Its other entries stay as they are.
        self.set_entry_states_where(id, EntryState::Using, |entry| Some(entry.line) == line);
        self.set_stage(id, Stage::InRedis(line));
        if is_batch {
            self.requeue_followers(group, line);
        }
    }

    pub fn granted(&mut self, group: GroupId) {
        let Some(id) = self.groups.get(&group).and_then(|group| group.current) else { return };
        let job = &self.jobs[&id];
        for entry in job.entries.iter().filter(|entry| entry.mode == Mode::Exclusive) {
            self.lines[entry.line].kept_since.get_or_insert(self.now);
        }
        let is_batch = job.runs_in_batch();
        self.set_entry_states(id, EntryState::Using);
        if is_batch { self.fill_batch(group, id) } else { self.set_stage(id, Stage::Granted) }
    }

    /// Notes that the request has failed, or that its lease is ending. Jobs that have not started wait
    /// again.
    pub fn request_ended(&mut self, group: GroupId) {
        self.close(group);
        self.advance_group(group);
    }

    /// Takes a job that has not started out of its group. This closes the group, which ends if none of its
    /// jobs has started.
    pub(super) fn leave_group(&mut self, id: JobId) {
        if let Some(group) = self.jobs.get(&id).and_then(|job| job.group) {
            self.request_ended(group);
        }
    }

    /// Has a job that has not started run and commit by itself, although it has `commit = "grouped"`.
    pub fn ungroup(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.stage.is_waiting()) else { return };
        job.needs.grouped = false;
        self.leave_group(id);
    }

    /// Opens a group to followers, as its first job starts. A follower's start calls this too, and changes nothing.
    pub(super) fn open_to_followers(&mut self, id: GroupId, first: JobId) {
        let job = &self.jobs[&first];
        let written = job.entries.iter().filter(|entry| entry.mode == Mode::Exclusive);
        let busiest = written.max_by_key(|entry| self.lines[entry.line].blocked.len());
        let (Some(entry), Some(group)) = (busiest, self.groups.get_mut(&id)) else { return };
        if group.extended_since_commit {
            return;
        }
        let until = self.lines[entry.line].kept_since.unwrap_or(self.now) + KEEP_FOR;
        let open_group = OpenGroup { line: Some(entry.line), until, ..OpenGroup::default() };
        group.open.insert(open_group).add(job);
        self.advance_group(id);
    }

    /// Requests the locks of as many of the next jobs in the group's line as are likely to run before the
    /// group closes.
    fn request_followers(&mut self, id: GroupId) {
        let Some(mut group) = self.groups.remove(&id) else { return };
        if let Some(open_group) =
            group.open.as_mut().filter(|_| group.requested_followers.is_empty())
        {
            while let Some(job) =
                open_group.line.and_then(|line| self.next_follower(line, open_group))
            {
                let run_time =
                    self.slots.types()[job.needs.job_type].run_time.unwrap_or(KEEP_FOR / 2);
                let time_left = open_group.until.saturating_sub(self.now);
                let wanted =
                    (time_left.div_duration_f64(run_time) as usize).min(MAX_FOLLOWERS_AHEAD);
                // More are requested once at most half of `wanted` are granted and have yet to run. Those run while
                // Redis answers, so the key does not stand idle.
                let granted_followers = group.granted_followers.len();
                if granted_followers > wanted / 2
                    || granted_followers + group.requested_followers.len() >= wanted
                {
                    break;
                }
                open_group.add(job);
                group.requested_followers.push(job.age.job);
                self.make_follower(job.age.job, id);
            }
            if !group.requested_followers.is_empty() {
                group.extended_since_commit = true;
                self.actions
                    .push(Action::Extend { group: id, jobs: group.requested_followers.clone() });
            }
        }
        self.groups.insert(id, group);
    }

    /// The first job in `line`, if nothing but the group is in its way.
    fn next_follower(&self, line: LineId, open_group: &OpenGroup) -> Option<&TrackedJob> {
        let job = &self.jobs[&self.lines.get(line)?.first()?.job];
        let is_admitted = job.entries.iter().all(|entry| {
            let own_users = open_group.users_of(entry.line);
            self.lines[entry.line].admits_beside(job.age, entry.mode, own_users)
        });
        let is_down = self.slots.types()[job.needs.job_type].is_down;
        (job.needs.grouped && is_admitted && open_group.has_room_for(job) && !is_down)
            .then_some(job)
    }

    /// Takes Redis's answer to [`Action::Extend`], which says for each job before the first refused one
    /// whether it is a duplicate. Duplicates are settled. Returns false if the answer has come too late to
    /// count.
    pub fn extended(&mut self, id: GroupId, duplicates: &[bool]) -> bool {
        let group = self.groups.get_mut(&id).filter(|group| !group.requested_followers.is_empty());
        let Some(group) = group else { return false };
        let mut requested_followers = std::mem::take(&mut group.requested_followers);
        let refused =
            requested_followers.split_off(duplicates.len().min(requested_followers.len()));
        let mut dropped = Vec::new();
        for (job, &is_duplicate) in requested_followers.into_iter().zip(duplicates) {
            if is_duplicate { dropped.push(job) } else { group.granted_followers.push_back(job) }
        }
        if let Some(open_group) = &mut group.open {
            // After a refusal the group takes no more followers.
            open_group.line = open_group.line.filter(|_| refused.is_empty());
            for entry in dropped.iter().flat_map(|job| &self.jobs[job].entries) {
                open_group.users.entry(entry.line).and_modify(|users| *users.of(entry.mode) -= 1);
            }
        }
        if let Some(first) = group.current.filter(|job| self.jobs[job].runs_in_batch()) {
            self.set_stage(first, Stage::Granted);
        }
        dropped.iter().for_each(|&job| self.dismiss(job, Action::Settle { job }));
        refused.into_iter().for_each(|job| self.enqueue(job));
        self.advance_group(id);
        true
    }

    /// Takes a result for each job of an [`Action::Start`], in its order. `may_still_run` is set if the
    /// handler could not be stopped for sure.
    pub fn finished(&mut self, results: &[(JobId, RunResult)], may_still_run: bool) {
        let Some(&(first, _)) = results.first() else { return };
        let Some(job) = self.jobs.get(&first) else { return };
        let (id, is_batch) = (job.group, job.runs_in_batch());
        self.note_run_time(first);
        results.iter().for_each(|&(job, _)| self.set_stage(job, Stage::Finished));

        let (mut to_repeat, mut to_split, mut to_settle) = (Vec::new(), Vec::new(), PerJob::new());
        let mut group = id.and_then(|id| self.groups.get_mut(&id));
        for &(job, result) in results {
            match (result, group.as_deref_mut()) {
                (RunResult::Repeat, _) => to_repeat.push(job),
                (RunResult::Split, _) => to_split.push(job),
                (_, None) => to_settle.push(job),
                // Outside a batch, a cancelled job voids its group's commit. The group's finished jobs then run again
                // one by one.
                (RunResult::Cancelled, Some(group)) if !is_batch => {
                    group.cannot_commit = true;
                    to_settle.push(job);
                }
                (_, Some(group)) => {
                    group.has_changes |= group.has_request && result == RunResult::Succeeded;
                    group.finished.push(job);
                }
            }
        }
        if let Some(group) = group {
            group.current = None;
            group.abandoned = may_still_run.then_some(first);
        }
        let must_close = may_still_run || !to_repeat.is_empty() || !to_settle.is_empty();
        self.split(&to_split);
        to_repeat.into_iter().chain(to_split).for_each(|job| self.enqueue(job));
        to_settle.into_iter().for_each(|job| self.dismiss(job, Action::Settle { job }));
        let Some(id) = id else { return };
        if must_close {
            self.close(id);
        }
        self.advance_group(id);
    }

    pub fn committed(&mut self, id: GroupId, result: CommitResult) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let jobs = group.committing.take().unwrap_or_default();
        group.cannot_commit |= result != CommitResult::Committed && !jobs.is_empty();
        // A job that is refused alone is the cause, so it is settled. If several are refused, each runs
        // again by itself.
        let is_refused = result == CommitResult::Refused;
        if result == CommitResult::Committed || is_refused && jobs.len() == 1 {
            jobs.into_iter().for_each(|job| self.dismiss(job, Action::Settle { job }));
        } else {
            self.run_again(jobs, is_refused);
        }
        self.advance_group(id);
    }

    /// Returns jobs whose commit has failed to their lines. With `singly` they give up grouped commits, and
    /// their batches are halved.
    fn run_again(&mut self, jobs: Vec<JobId>, singly: bool) {
        if singly {
            self.split(&jobs);
        }
        for &id in &jobs {
            self.jobs.entry(id).and_modify(|job| job.needs.grouped &= !singly);
            self.enqueue(id);
        }
        // The next job on a key has asked in the same Redis call as the failed commit. Its request is
        // ended, so that it does not overtake the jobs that run again.
        let lines: Vec<_> =
            jobs.iter().flat_map(|id| &self.jobs[id].entries).map(|entry| entry.line).collect();
        let is_next = |job: &&TrackedJob| {
            job.stage == Stage::Asking
                && job.entries.iter().any(|entry| lines.contains(&entry.line))
        };
        let mut next: Vec<_> = self.jobs.values().filter(is_next).map(|job| job.age.job).collect();
        next.sort_unstable();
        next.into_iter().for_each(|job| self.leave_group(job));
    }

    /// Closes a group to followers, and puts its jobs that have not started back into their lines.
    fn close(&mut self, id: GroupId) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        group.open = None;
        let current = group.current.take_if(|job| self.jobs[job].stage != Stage::Running);
        let unstarted = current
            .into_iter()
            .chain(group.granted_followers.drain(..))
            .chain(group.requested_followers.drain(..));
        unstarted.collect::<Vec<_>>().into_iter().for_each(|job| self.enqueue(job));
    }

    /// Does whatever is next for a group: start a follower, commit, or end.
    pub(super) fn advance_group(&mut self, id: GroupId) {
        match self.groups.get(&id).and_then(|group| group.open.as_ref()) {
            Some(open_group) if self.now >= open_group.until => self.close(id),
            Some(_) => self.request_followers(id),
            None => {}
        }
        let Some(group) = self.groups.get_mut(&id) else { return };
        if let (None, Some(&next)) = (group.current, group.granted_followers.front()) {
            group.current = group.granted_followers.pop_front();
            return self.set_stage(next, Stage::Granted);
        }
        let awaits_more = group.open.is_some()
            && (group.current.is_some() || !group.requested_followers.is_empty());
        if awaits_more || group.committing.is_some() {
            return;
        }
        group.open = None;
        match group.current {
            // One slow job must not hold up those that have finished, nor the keys of the others.
            Some(running) if group.extended_since_commit && !group.cannot_commit => {
                self.commit(id, Some(running))
            }
            Some(_) => {}
            None if group.has_changes && !group.cannot_commit => {
                let abandoned = group.abandoned;
                self.commit(id, abandoned);
            }
            None => self.end(id),
        }
    }

    /// Commits the group's finished jobs. They stop blocking their lines at once, so that the next jobs ask
    /// for their locks in the same call to Redis. `except` is a job that may still run, and keeps its locks.
    fn commit(&mut self, id: GroupId, except: Option<JobId>) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let jobs = std::mem::take(&mut group.finished);
        group.committing = Some(jobs.clone());
        group.has_changes = false;
        group.extended_since_commit = false;
        jobs.iter().for_each(|&job| self.set_entry_states(job, EntryState::Inactive));
        self.actions.push(Action::Commit { group: id, jobs, except });
    }

    /// Ends a group that has nothing left to commit.
    fn end(&mut self, id: GroupId) {
        let Some(group) = self.groups.remove(&id) else { return };
        match group.abandoned {
            _ if !group.has_request => {}
            Some(_) => self.actions.push(Action::Abandon { group: id }),
            None => self.actions.push(Action::Release { group: id }),
        }
        if group.cannot_commit && !group.finished.is_empty() {
            let singly = true;
            return self.run_again(group.finished, singly);
        }
        group.finished.into_iter().for_each(|job| self.dismiss(job, Action::Settle { job }));
    }
}
