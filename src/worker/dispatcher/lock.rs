//! The lock step of a job's path: asking Redis for its locks, and taking in the answers.

use std::collections::HashMap;
use std::sync::Arc;

use super::state::{Dispatcher, Group};
use super::table::MissingEntry;
use crate::admission::{GroupId, JobId};
use crate::job::{DeathReason, FailureCause};
use crate::store::{Follower, Grant, LockClient, LockRequest, Outputs, StoreError};
use crate::worker::job::Job;
use crate::worker::receipts::effects::duplicate_outcome;

impl Dispatcher {
    /// Begins a group with the request of its `first` job. `keeps` has the indexes, among the request's write
    /// locks, of those that the replica has just had and may keep, even if other replicas wait for them.
    pub(super) fn request_locks(
        &mut self,
        id: GroupId,
        first: JobId,
        keeps: Vec<usize>,
    ) -> Result<(), MissingEntry> {
        let request = self.jobs.get(first)?.request.clone();
        let group = Group {
            first,
            first_keys: request.keys.clone(),
            job_type: self.type_of(first)?,
            granted_at: None,
            requested_followers: Vec::new(),
            committing: Vec::new(),
            last_started: None,
            state: HashMap::new(),
        };
        self.groups.insert(id, group);
        self.locks()?.acquire(id, request, keeps);
        Ok(())
    }

    pub(super) fn on_granted(&mut self, id: GroupId, grant: Grant) -> Result<(), MissingEntry> {
        let group = self.groups.get_mut(id)?;
        group.granted_at = Some(self.now);
        let first = group.first;
        self.note_redis_answer(first)?.grant = Some(grant);
        self.admission.granted(id);
        Ok(())
    }

    /// Asks Redis to add the locks of further jobs to a group's request.
    pub(super) fn extend_request(
        &mut self,
        id: GroupId,
        jobs: Vec<JobId>,
    ) -> Result<(), MissingEntry> {
        let mut requests = Vec::with_capacity(jobs.len());
        for &job in &jobs {
            let job = self.jobs.get(job)?;
            let is_batch = || job.settings().is_some_and(|settings| settings.batch.is_some());
            // A batch counts once against its limit, which the request of its first job has seen to.
            requests.push(if job.request.limit.is_some() && is_batch() {
                Arc::new(LockRequest { limit: None, ..(*job.request).clone() })
            } else {
                job.request.clone()
            });
        }
        self.groups.get_mut(id)?.requested_followers = jobs;
        self.locks()?.extend(id, requests);
        Ok(())
    }

    /// Redis has an answer for each of the requested followers, up to the first whose keys are not free.
    pub(super) fn on_extended(
        &mut self,
        id: GroupId,
        answers: Vec<Follower>,
    ) -> Result<(), MissingEntry> {
        let requested_followers = std::mem::take(&mut self.groups.get_mut(id)?.requested_followers);
        let are_duplicates: Vec<_> =
            answers.iter().map(|answer| matches!(answer, Follower::Duplicate(_))).collect();
        // If the group has closed meanwhile, its jobs are back in their lines.
        if !self.admission.extended(id, &are_duplicates) {
            return Ok(());
        }
        for (job, answer) in requested_followers.into_iter().zip(answers) {
            let job = self.note_redis_answer(job)?;
            match answer {
                Follower::Granted(grant) => job.grant = Some(grant),
                Follower::Duplicate(outputs) => job.outcome = Some(duplicate_outcome(job, outputs)),
            }
        }
        Ok(())
    }

    /// Ends a group's first job, which Redis has found done before with these `outputs`.
    pub(super) fn on_duplicate(
        &mut self,
        id: GroupId,
        outputs: Outputs,
    ) -> Result<(), MissingEntry> {
        let first = self.groups.get(id)?.first;
        let outcome = duplicate_outcome(self.note_redis_answer(first)?, outputs);
        self.withdraw(first, outcome)
    }

    /// Makes a dead letter of a group's first job, whose keys have `size` bytes of state, which is too much.
    pub(super) fn on_oversized(&mut self, id: GroupId, size: usize) -> Result<(), MissingEntry> {
        let first = self.groups.get(id)?.first;
        let job = self.jobs.get(first)?;
        let bound = job.config.bounds.max_job_state();
        let error = format!(
            "the job's keys have {size} bytes of state, and the most for one job is {bound}"
        );
        self.withdraw(
            first,
            job.attempts().dead_without_run(FailureCause::new(DeathReason::TooLarge, error)),
        )
    }

    /// Fails an attempt of a group's first job, whose request Redis has refused.
    pub(super) fn on_refused(
        &mut self,
        id: GroupId,
        error: &StoreError,
    ) -> Result<(), MissingEntry> {
        let first = self.groups.get(id)?.first;
        self.withdraw(first, self.jobs.get(first)?.attempts().fail(error))
    }

    /// The request has lapsed or Redis is down, so the group's jobs go back to their lines.
    pub(super) fn on_request_dropped(&mut self, id: GroupId) {
        // Admission first learns whether Redis is up and which job types can start, so that it does not ask in
        // vain.
        self.update_redis_status();
        self.update_startable_job_types();
        self.admission.request_ended(id);
    }

    /// Returns the job, which from now on is settled only once Redis's replicas have what Redis has just said.
    pub(super) fn note_redis_answer(&mut self, id: JobId) -> Result<&mut Job, MissingEntry> {
        let job = self.jobs.get_mut(id)?;
        job.redis_position = self.locks.as_ref().map(LockClient::position);
        Ok(job)
    }
}
