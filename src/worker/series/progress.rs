//! Keeping the jobs of each series in their order, for the dispatcher. This file does no I/O and has no clock.
//!
//! A job is a *member* of its series until its place is freed or it is cut off, so the first member has its turn. Only
//! that one may send anything, be copied or halt its keys. A later one may start only if it has `commit = "grouped"` and
//! the job before it has succeeded with nothing to send. A job that is cut off after its start may still commit.

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{SeriesHandle, SeriesId};
use crate::admission::{GroupId, JobId, Time};

/// A series is cut if none of its jobs has started or ended for this long. So no job waits here behind one that is slow
/// or stuck, or that the operator has skipped. A group stays open for a quarter of this time.
const MAX_STANDSTILL: Duration = Duration::from_millis(100);

/// What the dispatcher is to do with a job of a series.
#[derive(Debug, PartialEq)]
pub(in crate::worker) enum SeriesAction {
    /// Give the job to admission, so that it asks for its locks.
    Admit(JobId),
    /// Have a job that admission knows run by itself, as the job before it has something to send.
    Ungroup(JobId),
    /// Ask again for a job that has been told `SeriesPermission::Later`, as the answer has changed.
    Resume(JobId),
    /// The job has been cut off. If it has not started, it goes back to the sequencer now.
    Withdraw(JobId),
    /// The job is the first of a series that stands still. If it has not started, it may go back too.
    Overdue(JobId),
}

/// When a job may start, or may be settled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::worker) enum SeriesPermission {
    Now,
    Later,
    /// The job has been cut off, and goes back to the sequencer.
    Never,
}

#[derive(Clone, Copy, PartialEq)]
enum MemberStage {
    /// Admission does not know the job's needs yet. These members are always the last of their series.
    Unadmitted,
    Admitted,
    /// The job's run in this group has succeeded, and is not known to be committed.
    Succeeded(GroupId),
    /// The job has committed in this epoch of Redis.
    Committed {
        epoch: u64,
    },
}

struct SeriesMember {
    job: JobId,
    /// The job may start ahead of its turn.
    is_grouped: bool,
    /// The job has succeeded with something to send. That can still fail, so the next job must wait for it.
    has_to_send: bool,
    stage: MemberStage,
    /// The job has been told `SeriesPermission::Later`.
    awaits_turn: bool,
}

struct RunningSeries {
    handle: SeriesHandle,
    /// The members in the order of their places, which is also that of their `JobId`s.
    members: VecDeque<SeriesMember>,
    moved_at: Time,
}

impl RunningSeries {
    /// Admits the next members that may ask for their locks, and resumes the first if it awaits its turn.
    fn advance(&mut self, actions: &mut Vec<SeriesAction>) {
        let admitted =
            self.members.partition_point(|member| member.stage != MemberStage::Unadmitted);
        for (index, member) in (admitted..).zip(self.members.range_mut(admitted..)) {
            if index > 0 && !member.is_grouped {
                break;
            }
            member.stage = MemberStage::Admitted;
            actions.push(SeriesAction::Admit(member.job));
        }
        if let Some(first) = self.members.front_mut().filter(|first| first.awaits_turn) {
            first.awaits_turn = false;
            actions.push(SeriesAction::Resume(first.job));
        }
    }

    fn cut_from(&mut self, index: usize, actions: &mut Vec<SeriesAction>) {
        self.handle.cut();
        actions.extend(self.members.drain(index..).map(
            |SeriesMember { job, awaits_turn, .. }| {
                if awaits_turn { SeriesAction::Resume(job) } else { SeriesAction::Withdraw(job) }
            },
        ));
    }
}

/// Each method does nothing, and allows everything, for a job that is in no series.
#[derive(Default)]
pub(in crate::worker) struct SeriesProgress {
    /// The series that have members.
    series: FxHashMap<SeriesId, RunningSeries>,
    /// The series of each job, which it keeps when it is cut off.
    series_of: FxHashMap<JobId, SeriesId>,
    actions: Vec<SeriesAction>,
    now: Time,
}

impl SeriesProgress {
    /// Sets the time of the events that follow.
    pub fn set_time(&mut self, now: Time) {
        self.now = now;
    }

    /// Returns the actions that have become due since the last call.
    pub fn contains(&self, job: JobId) -> bool {
        self.series_of.contains_key(&job)
    }

    pub fn take_actions(&mut self) -> Vec<SeriesAction> {
        std::mem::take(&mut self.actions)
    }

    /// Calls `change` with a member's series and its index there. Returns `None` for any other job.
    fn with_member<T>(
        &mut self,
        job: JobId,
        change: impl FnOnce(&mut RunningSeries, usize, &mut Vec<SeriesAction>) -> T,
    ) -> Option<T> {
        let id = self.series_of.get(&job)?;
        let series = self.series.get_mut(id)?;
        let index = series.members.binary_search_by_key(&job, |member| member.job).ok()?;
        let changed = change(series, index, &mut self.actions);
        if series.members.is_empty() {
            self.series.remove(id);
        }
        Some(changed)
    }

    /// Adds a job at the end of a series that is not cut.
    pub fn add(&mut self, job: JobId, handle: SeriesHandle, is_grouped: bool) {
        self.series_of.insert(job, handle.id);
        let (id, members, moved_at) = (handle.id, VecDeque::new(), self.now);
        let series = self.series.entry(id).or_insert(RunningSeries { handle, members, moved_at });
        let is_grouped = is_grouped && !series.members.back().is_some_and(|last| last.has_to_send);
        let stage = MemberStage::Unadmitted;
        series.members.push_back(SeriesMember {
            job,
            is_grouped,
            has_to_send: false,
            stage,
            awaits_turn: false,
        });
        series.advance(&mut self.actions);
    }

    /// Gives a member the permission that `decide` finds, from its series and its index there.
    fn permission_of(
        &mut self,
        job: JobId,
        decide: impl FnOnce(&mut RunningSeries, usize) -> SeriesPermission,
    ) -> SeriesPermission {
        let permission = self.with_member(job, |series, index, actions| {
            let permission = decide(series, index);
            series.members[index].awaits_turn = permission == SeriesPermission::Later;
            if permission == SeriesPermission::Never {
                series.cut_from(index, actions);
            }
            permission
        });
        permission.unwrap_or(if self.series_of.contains_key(&job) {
            SeriesPermission::Never
        } else {
            SeriesPermission::Now
        })
    }

    /// Says when a job may start, which has got its locks in this `group` and this `epoch` of Redis.
    pub fn permission_to_start(
        &mut self,
        job: JobId,
        group: Option<GroupId>,
        epoch: Option<u64>,
    ) -> SeriesPermission {
        let now = self.now;
        self.permission_of(job, |series, index| {
            // An earlier run of the job no longer counts.
            (series.members[index].stage, series.moved_at) = (MemberStage::Admitted, now);
            let is_grouped = series.members[index].is_grouped;
            match index.checked_sub(1).map(|before| series.members[before].stage) {
                None => SeriesPermission::Now,
                // The two jobs commit together, or else this one commits only if the other has.
                Some(MemberStage::Succeeded(its_group))
                    if is_grouped && group == Some(its_group) =>
                {
                    SeriesPermission::Now
                }
                // A Redis that has this job's grant also has that commit, which came earlier in the same epoch.
                Some(MemberStage::Committed { epoch: its_epoch })
                    if is_grouped && epoch == Some(its_epoch) =>
                {
                    SeriesPermission::Now
                }
                // The jobs before it need no lock and no slot any more, so this one can keep its own meanwhile.
                Some(MemberStage::Committed { .. }) if !is_grouped => SeriesPermission::Later,
                Some(_) => SeriesPermission::Never,
            }
        })
    }

    /// Whether the job may run in a group, if its config says so.
    pub fn may_be_grouped(&mut self, job: JobId) -> bool {
        self.with_member(job, |series, index, _| series.members[index].is_grouped).unwrap_or(true)
    }

    pub fn note_succeeded(&mut self, job: JobId, group: GroupId, has_to_send: bool) {
        self.with_member(job, |series, index, actions| {
            let member = &mut series.members[index];
            (member.stage, member.has_to_send) = (MemberStage::Succeeded(group), has_to_send);
            if let Some(next) =
                series.members.get_mut(index + 1).filter(|next| has_to_send && next.is_grouped)
            {
                next.is_grouped = false;
                actions.push(SeriesAction::Ungroup(next.job));
            }
        });
    }

    pub fn note_committed(&mut self, job: JobId, epoch: u64) {
        self.with_member(job, |series, index, _| {
            series.members[index].stage = MemberStage::Committed { epoch }
        });
    }

    /// Admits the job after this one, which is about to commit. The commit and that job's lock request then share a
    /// call to Redis.
    pub fn admit_next(&mut self, job: JobId) {
        self.with_member(job, |series, index, actions| {
            let next = series.members.get_mut(index + 1);
            if let Some(next) = next.filter(|next| next.stage == MemberStage::Unadmitted) {
                next.stage = MemberStage::Admitted;
                actions.push(SeriesAction::Admit(next.job));
            }
        });
    }

    pub fn cut_off(&mut self, job: JobId) {
        self.with_member(job, |series, index, actions| series.cut_from(index, actions));
    }

    /// Cuts off the jobs after one that is not done.
    pub fn cut_after(&mut self, job: JobId) {
        self.with_member(job, |series, index, actions| series.cut_from(index + 1, actions));
    }

    /// Cuts off a job that cannot wait here any longer, and those after it, unless it has its turn.
    pub fn cut_unless_in_turn(&mut self, job: JobId) {
        self.with_member(job, |series, index, actions| series.cut_from(index.max(1), actions));
    }

    /// Says when a job that has ended, and still has its place, may be settled.
    pub fn permission_to_settle(&mut self, job: JobId) -> SeriesPermission {
        self.permission_of(job, |_, index| {
            if index == 0 { SeriesPermission::Now } else { SeriesPermission::Later }
        })
    }

    /// Forgets a job. If its place stays, the jobs after it will not get their turn here.
    pub fn remove(&mut self, job: JobId, is_place_freed: bool) {
        let now = self.now;
        self.with_member(job, |series, index, actions| {
            series.members.remove(index);
            if !is_place_freed {
                series.cut_from(index, actions);
            }
            series.moved_at = now;
            series.advance(actions);
        });
        self.series_of.remove(&job);
    }

    /// Cuts each series that stands still.
    pub fn tick(&mut self) {
        for series in self.series.values_mut() {
            if self.now.saturating_sub(series.moved_at) >= MAX_STANDSTILL {
                series.moved_at = self.now;
                // The jobs that have succeeded wait only for Redis, and stay so that the last of them can send.
                let has_succeeded = |member: &SeriesMember| {
                    matches!(
                        member.stage,
                        MemberStage::Succeeded(_) | MemberStage::Committed { .. }
                    )
                };
                let last_kept = series.members.iter().rposition(has_succeeded).unwrap_or(0);
                series.cut_from(last_kept + 1, &mut self.actions);
                self.actions
                    .extend(series.members.front().map(|first| SeriesAction::Overdue(first.job)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::SeriesAction::{Admit, Overdue, Resume, Ungroup, Withdraw};
    use super::*;

    const GROUP: Option<GroupId> = Some(7);
    const EPOCH: Option<u64> = Some(100);

    /// A series of the jobs 1 to 3.
    fn three(is_grouped: bool) -> (SeriesProgress, SeriesHandle) {
        let (mut progress, handle) = (SeriesProgress::default(), SeriesHandle::new());
        (1..=3).for_each(|job| progress.add(job, handle.clone(), is_grouped));
        (progress, handle)
    }

    #[test]
    fn a_job_that_is_not_grouped_starts_only_once_the_places_before_it_are_freed() {
        let (mut progress, handle) = three(false);
        assert_eq!(progress.take_actions(), [Admit(1)]);
        progress.admit_next(1);
        progress.remove(1, true);
        assert_eq!(progress.permission_to_start(2, GROUP, EPOCH), SeriesPermission::Now);
        progress.admit_next(2);
        assert_eq!(progress.take_actions(), [Admit(2), Admit(3)]);

        progress.note_committed(2, 100);
        assert_eq!(progress.permission_to_start(3, GROUP, EPOCH), SeriesPermission::Later);
        progress.remove(2, false);
        assert_eq!(progress.take_actions(), [Resume(3)]);
        assert!(
            progress.permission_to_start(3, GROUP, EPOCH) == SeriesPermission::Never
                && handle.is_cut()
        );
    }

    #[test]
    fn a_grouped_job_follows_a_success_in_its_group_or_a_commit_in_its_epoch() {
        type FirstJob = fn(&mut SeriesProgress);
        let cases: [(FirstJob, bool); 6] = [
            (|progress| progress.note_succeeded(1, 7, false), true),
            (|progress| progress.note_committed(1, 100), true),
            (|progress| progress.note_succeeded(1, 6, false), false),
            (|progress| progress.note_committed(1, 99), false),
            (|_| {}, false),
            // The job runs again, so its earlier success no longer counts.
            (
                |progress| {
                    progress.note_succeeded(1, 7, false);
                    progress.permission_to_start(1, GROUP, EPOCH);
                },
                false,
            ),
        ];
        for (first_job, may_start) in cases {
            let (mut progress, _) = three(true);
            assert_eq!(progress.take_actions(), [Admit(1), Admit(2), Admit(3)]);
            first_job(&mut progress);
            assert_eq!(
                progress.permission_to_start(2, GROUP, EPOCH) == SeriesPermission::Now,
                may_start
            );
            assert_eq!(progress.take_actions().contains(&Withdraw(3)), !may_start);
        }
    }

    #[test]
    fn the_job_after_one_that_sends_waits_for_its_turn_even_if_it_comes_later() {
        let (mut progress, handle) = three(true);
        progress.take_actions();
        progress.note_succeeded(1, 7, true);
        assert_eq!(progress.take_actions(), [Ungroup(2)]);
        progress.note_committed(1, 100);
        assert_eq!(progress.permission_to_start(2, GROUP, EPOCH), SeriesPermission::Later);

        progress.note_succeeded(3, 8, true);
        progress.add(4, handle, true);
        assert_eq!([2, 3, 4].map(|job| progress.may_be_grouped(job)), [false, true, false]);
    }

    #[test]
    fn jobs_are_settled_one_after_another_and_none_after_a_place_that_stays() {
        let (mut progress, _) = three(true);
        progress.take_actions();
        let permissions = [1, 2, 3].map(|job| progress.permission_to_settle(job));
        assert_eq!(
            permissions,
            [SeriesPermission::Now, SeriesPermission::Later, SeriesPermission::Later]
        );
        progress.remove(1, true);
        assert_eq!(progress.take_actions(), [Resume(2)]);
        assert_eq!(progress.permission_to_settle(2), SeriesPermission::Now);

        progress.remove(2, false);
        assert_eq!(progress.take_actions(), [Resume(3)]);
        assert_eq!(progress.permission_to_settle(3), SeriesPermission::Never);
        progress.remove(3, false);
        assert!(progress.series.is_empty() && progress.series_of.is_empty());
    }

    #[test]
    fn a_series_that_stands_still_keeps_only_its_first_job() {
        let (mut progress, handle) = three(false);
        progress.take_actions();
        progress.set_time(MAX_STANDSTILL / 2);
        progress.tick();
        assert!(!handle.is_cut());
        progress.set_time(MAX_STANDSTILL);
        progress.tick();
        assert_eq!(progress.take_actions(), [Withdraw(2), Withdraw(3), Overdue(1)]);
        assert_eq!(
            [1, 2].map(|job| progress.permission_to_start(job, GROUP, EPOCH)),
            [SeriesPermission::Now, SeriesPermission::Never]
        );
    }
}
