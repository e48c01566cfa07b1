//! The life of a request to Redis, from asking to its commit or release.
//!
//! With `commit = "grouped"` the first job to run opens its group for the jobs behind it in its
//! busiest line. They get their other locks ahead of time, run one after another, and commit together.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::lines::{LineId, Standing};
use super::state::{Admission, Group, Job, Opening, Stage};
use super::terms::{Action, CommitResult, GroupId, JobId, Mode, RunResult};
use super::tuning::{KEEP_FOR, MAX_GROUP_LOCKS, MAX_INVITED};

impl Admission {
    /// Asks Redis for the locks of a job that uses its lines.
    pub(super) fn ask(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let mut keeps = Vec::new();
        for (index, place) in job.places.iter().enumerate() {
            let kept_since = &mut self.lines[place.line].kept_since;
            kept_since
                .take_if(|since| place.mode != Mode::Exclusive || self.now >= *since + KEEP_FOR);
            keeps.extend(kept_since.map(|_| index));
        }
        self.last_group += 1;
        let is_batch = job.needs.batch > 0;
        let group = *job.group.insert(self.last_group);
        self.groups
            .insert(group, Group { current: Some(id), has_request: true, ..Group::default() });
        self.set_stage(id, Stage::Asking);
        self.actions.push(Action::Ask { group, job: id, keeps });
        if is_batch {
            self.gather(id);
        }
    }

    /// Redis has put the request in the line of `lock`. `allowed_in` is set if a rate is the cause.
    pub fn told_to_wait(&mut self, group: GroupId, lock: &str, allowed_in: Option<Duration>) {
        let Some(id) = self.groups.get(&group).and_then(|group| group.current) else { return };
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.allowed_at = allowed_in.map(|wait| self.now + wait);
        let is_batch = job.needs.batch > 0;
        let mut lines = job.places.iter().map(|place| place.line);
        let line = lines.clone().find(|&line| *self.lines[line].name == *lock);
        lines.by_ref().for_each(|line| self.lines[line].kept_since = None);
        self.stand_in(id, Standing::Using, |place| Some(place.line) == line);
        self.set_stage(id, Stage::InRedis(line));
        if is_batch {
            self.disband(group, line);
        }
    }

    pub fn granted(&mut self, group: GroupId) {
        let Some(id) = self.groups.get(&group).and_then(|group| group.current) else { return };
        let job = &self.jobs[&id];
        if let Stage::InRedis(Some(line)) = job.stage {
            self.lines[line].pace.note_hand_over(job.stage_since, self.now);
        }
        for place in job.places.iter().filter(|place| place.mode == Mode::Exclusive) {
            self.lines[place.line].kept_since.get_or_insert(self.now);
        }
        let is_batch = job.needs.batch > 0;
        self.stand(id, Standing::Using);
        if is_batch { self.fill_batch(group, id) } else { self.set_stage(id, Stage::Granted) }
    }

    /// The request has come to nothing, or its lease is ending. Jobs that have not started wait again.
    pub fn request_ended(&mut self, group: GroupId) {
        self.close(group);
        self.advance_group(group);
    }

    /// Takes a job that has not started out of its group, which ends if it has no other.
    pub(super) fn leave_group(&mut self, id: JobId) {
        if let Some(group) = self.jobs.get(&id).and_then(|job| job.group) {
            self.request_ended(group);
        }
    }

    /// Called as the first job of a group starts.
    pub(super) fn open_group(&mut self, id: GroupId, first: JobId) {
        let job = &self.jobs[&first];
        let written = job.places.iter().filter(|place| place.mode == Mode::Exclusive);
        let busiest = written.max_by_key(|place| self.lines[place.line].blocked.len());
        let (Some(place), Some(group)) = (busiest, self.groups.get_mut(&id)) else { return };
        if group.has_followers {
            return;
        }
        let until = self.lines[place.line].kept_since.unwrap_or(self.now) + KEEP_FOR;
        let opening =
            Opening { line: Some(place.line), until, users: FxHashMap::default(), locks: 0 };
        group.open.insert(opening).add(job);
        self.advance_group(id);
    }

    /// Invites as many of the next jobs in the group's line as are likely to run before it closes.
    fn invite(&mut self, id: GroupId) {
        let Some(mut group) = self.groups.remove(&id) else { return };
        if let Some(opening) = group.open.as_mut().filter(|_| group.invited.is_empty()) {
            while let Some(job) = opening.line.and_then(|line| self.next_follower(line, opening)) {
                let run_time =
                    self.slots.types()[job.needs.job_type].run_time.unwrap_or(KEEP_FOR / 2);
                let time_left = opening.until.saturating_sub(self.now);
                let wanted = (time_left.div_duration_f64(run_time) as usize).min(MAX_INVITED);
                // Half of them are still to run when the next are asked for, so the key is never idle.
                let reserved = group.reserved.len();
                if reserved > wanted / 2 || reserved + group.invited.len() >= wanted {
                    break;
                }
                opening.add(job);
                let follower = job.age.job;
                group.invited.push(follower);
                self.jobs.entry(follower).and_modify(|job| job.group = Some(id));
                self.stand(follower, Standing::Using);
                self.set_stage(follower, Stage::Following);
            }
            if !group.invited.is_empty() {
                group.has_followers = true;
                self.actions.push(Action::Extend { group: id, jobs: group.invited.clone() });
            }
        }
        self.groups.insert(id, group);
    }

    /// The first job in `line`, if nothing but the group is in its way.
    fn next_follower(&self, line: LineId, opening: &Opening) -> Option<&Job> {
        let job = &self.jobs[&self.lines.get(line)?.first()?.job];
        let is_admitted = job.places.iter().all(|place| {
            let group = opening.users.get(&place.line).copied().unwrap_or_default();
            self.lines[place.line].admits_beside(job.age, place.mode, group)
        });
        let fits = opening.locks + job.places.len() < MAX_GROUP_LOCKS;
        let is_down = self.slots.types()[job.needs.job_type].is_down;
        (job.needs.grouped && is_admitted && fits && !is_down).then_some(job)
    }

    /// The answer to [`Action::Extend`]: for each job up to the first that was refused, whether it is
    /// a duplicate. Those are settled. Returns false if the answer has come too late to count.
    pub fn extended(&mut self, id: GroupId, duplicates: &[bool]) -> bool {
        let group = self.groups.get_mut(&id).filter(|group| !group.invited.is_empty());
        let Some(group) = group else { return false };
        let mut invited = std::mem::take(&mut group.invited);
        let refused = invited.split_off(duplicates.len().min(invited.len()));
        let mut dropped = Vec::new();
        for (job, &is_duplicate) in invited.into_iter().zip(duplicates) {
            if is_duplicate { dropped.push(job) } else { group.reserved.push_back(job) }
        }
        if let Some(opening) = &mut group.open {
            opening.line = opening.line.filter(|_| refused.is_empty());
            for place in dropped.iter().flat_map(|job| &self.jobs[job].places) {
                opening.users.entry(place.line).and_modify(|users| *users.of(place.mode) -= 1);
            }
        }
        if let Some(first) = group.current.filter(|job| self.jobs[job].needs.batch > 0) {
            self.set_stage(first, Stage::Granted);
        }
        dropped.iter().for_each(|&job| self.dismiss(job, Action::Settle { job }));
        refused.into_iter().for_each(|job| self.queue_up(job));
        self.advance_group(id);
        true
    }

    /// Takes a result for each job of an [`Action::Start`], in its order. `may_still_run` is set if the
    /// handler could not be stopped for sure.
    pub fn finished(&mut self, results: &[(JobId, RunResult)], may_still_run: bool) {
        let Some(&(first, _)) = results.first() else { return };
        let Some(job) = self.jobs.get(&first) else { return };
        let (id, is_batch) = (job.group, job.needs.batch > 0);
        self.note_run_time(first);
        results.iter().for_each(|&(job, _)| self.set_stage(job, Stage::Finished));

        let (mut to_repeat, mut to_split, mut to_settle) = (Vec::new(), Vec::new(), Vec::new());
        let mut group = id.and_then(|id| self.groups.get_mut(&id));
        for &(job, result) in results {
            match (result, group.as_deref_mut()) {
                (RunResult::Repeat, _) => to_repeat.push(job),
                (RunResult::Split, _) => to_split.push(job),
                (_, None) => to_settle.push(job),
                // Redis would refuse the commit of a group in which a cancelled job has run by itself.
                (RunResult::Cancelled, Some(group)) if !is_batch => {
                    group.is_void = true;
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
        to_repeat.into_iter().chain(to_split).for_each(|job| self.queue_up(job));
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
        group.is_void |= result != CommitResult::Committed && !jobs.is_empty();
        // A job that is refused alone has only itself to blame. Of several, each then runs singly.
        let is_refused = result == CommitResult::Refused;
        if result == CommitResult::Committed || is_refused && jobs.len() == 1 {
            jobs.into_iter().for_each(|job| self.dismiss(job, Action::Settle { job }));
        } else {
            self.run_again(jobs, is_refused);
        }
        self.advance_group(id);
    }

    fn run_again(&mut self, jobs: Vec<JobId>, singly: bool) {
        if singly {
            self.split(&jobs);
        }
        for &id in &jobs {
            self.jobs.entry(id).and_modify(|job| job.needs.grouped &= !singly);
            self.queue_up(id);
        }
        // The next job on a key asks in the same call as the commit before it, and must not pass.
        let lines: Vec<_> =
            jobs.iter().flat_map(|id| &self.jobs[id].places).map(|p| p.line).collect();
        let is_next = |job: &&Job| {
            job.stage == Stage::Asking && job.places.iter().any(|place| lines.contains(&place.line))
        };
        let mut next: Vec<_> = self.jobs.values().filter(is_next).map(|job| job.age.job).collect();
        next.sort_unstable();
        next.into_iter().for_each(|job| self.leave_group(job));
    }

    /// Takes no more followers, and puts the jobs that have not started back into their lines.
    fn close(&mut self, id: GroupId) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        group.open = None;
        let current = group.current.take_if(|job| self.jobs[job].stage != Stage::Running);
        let unstarted =
            current.into_iter().chain(group.reserved.drain(..)).chain(group.invited.drain(..));
        unstarted.collect::<Vec<_>>().into_iter().for_each(|job| self.queue_up(job));
    }

    /// Does whatever is next for a group: start a follower, commit, or end.
    pub(super) fn advance_group(&mut self, id: GroupId) {
        match self.groups.get(&id).and_then(|group| group.open.as_ref()) {
            Some(opening) if self.now >= opening.until => self.close(id),
            Some(_) => self.invite(id),
            None => {}
        }
        let Some(group) = self.groups.get_mut(&id) else { return };
        if let (None, Some(&next)) = (group.current, group.reserved.front()) {
            group.current = group.reserved.pop_front();
            return self.set_stage(next, Stage::Granted);
        }
        let awaits_more =
            group.open.is_some() && (group.current.is_some() || !group.invited.is_empty());
        if awaits_more || group.committing.is_some() {
            return;
        }
        group.open = None;
        match group.current {
            // One slow job must not hold up those that have finished, nor the keys of the others.
            Some(running) if group.has_followers && !group.is_void => {
                self.commit(id, Some(running))
            }
            Some(_) => {}
            None if group.has_changes && !group.is_void => {
                let abandoned = group.abandoned;
                self.commit(id, abandoned);
            }
            None => self.end(id),
        }
    }

    /// The jobs leave their lines at once, so that the next ones ask in the same call to Redis.
    fn commit(&mut self, id: GroupId, except: Option<JobId>) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let jobs = std::mem::take(&mut group.finished);
        (group.committing, group.has_changes, group.has_followers) =
            (Some(jobs.clone()), false, false);
        jobs.iter().for_each(|&job| self.stand(job, Standing::Aside));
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
        if group.is_void && !group.finished.is_empty() {
            return self.run_again(group.finished, true);
        }
        group.finished.into_iter().for_each(|job| self.dismiss(job, Action::Settle { job }));
    }
}
