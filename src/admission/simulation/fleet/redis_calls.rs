//! Carries out a replica's actions on the model of Redis, and sends the answers back.

use super::{Event, Fleet};
use crate::admission::simulation::scenario::Work;
use crate::admission::{Action, CommitResult, GroupId, JobId, Mode};

impl Fleet {
    /// Puts jobs' indexes in place of their ids, as a delivery may be gone when its call arrives.
    pub(super) fn with_work_indexes(&self, replica: usize, mut action: Action) -> Action {
        let jobs: Vec<&mut JobId> = match &mut action {
            Action::RequestLocks { job, .. } => vec![job],
            Action::Extend { jobs, .. } => jobs.iter_mut().collect(),
            Action::Commit { jobs, except, .. } => jobs.iter_mut().chain(except).collect(),
            _ => Vec::new(),
        };
        jobs.into_iter().for_each(|job| *job = self.work_of(replica, *job) as JobId);
        action
    }

    pub(super) fn call_redis(&mut self, replica: usize, actions: Vec<Action>) {
        let back = self.setup.round_trip / 2;
        let locks = |fleet: &Self, work: JobId| fleet.work[work as usize].locks.clone();
        for action in actions {
            match action {
                Action::RequestLocks { group, job, keeps } => {
                    let answer =
                        self.redis.ask((replica, group), locks(self, job), &keeps, self.now);
                    self.after(back, Event::Answer((replica, group), answer));
                }
                Action::Extend { group, jobs } => {
                    let mut joins = |job: &&JobId| {
                        let Work { mut locks, job_type, .. } = self.work[**job as usize].clone();
                        let is_batched = job_type == 0 && self.setup.batch.is_some();
                        locks.retain(|(name, _)| !(is_batched && name.starts_with("rate")));
                        self.redis.extend((replica, group), locks, self.now)
                    };
                    let count = jobs.iter().take_while(|job| joins(job)).count();
                    self.after(back, Event::Extended((replica, group), count));
                }
                Action::Commit { group, jobs, except } => {
                    let result = self.commit(
                        (replica, group),
                        &jobs,
                        &except.map(|job| locks(self, job)).unwrap_or_default(),
                    );
                    self.after(back, Event::Committed((replica, group), result));
                }
                Action::Release { group } | Action::Abandon { group } => {
                    self.redis.release((replica, group), &[]);
                }
                _ => {}
            }
        }
        if std::mem::take(&mut self.redis.may_advance) {
            self.advance_redis();
        }
    }

    fn commit(
        &mut self,
        owner: (usize, GroupId),
        jobs: &[JobId],
        except: &[(String, Mode)],
    ) -> CommitResult {
        assert!(self.redis.release(owner, except), "a commit with no grant");
        if self.goes_wrong() {
            return if jobs.len() > 1 && self.rng.bool() {
                CommitResult::Refused
            } else {
                CommitResult::Repeat
            };
        }
        self.commits += 1;
        for &work in jobs {
            self.history[work as usize].commits += u32::from(!self.work[work as usize].fails);
        }
        CommitResult::Committed
    }

    pub(super) fn advance_redis(&mut self) {
        let replicas = self.replicas.len();
        for (owner, answer) in
            self.redis.advance(self.now).into_iter().filter(|(owner, _)| owner.0 < replicas)
        {
            self.after(self.setup.round_trip / 2, Event::Answer(owner, answer));
        }
    }
}
