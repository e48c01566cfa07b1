//! The middle and the end of a job's path: asking Redis for locks, committing, and its news of both.

use std::collections::HashMap;
use std::sync::Arc;

use tracing::warn;

use super::state::{Dispatcher, Group, Job};
use crate::admission::{CommitResult, GroupId, JobId};
use crate::job::{DeathCause, DeathReason};
use crate::store::{
    Commit, Committed, DoneJob, Follower, Grant, LockClient, LockEvent, LockRequest, Outputs,
    PlaceChange,
};
use crate::worker::fate::{Fate, Interruption};
use crate::worker::receipts::follow_up_stems;

/// After this many conflicts an optimistic job takes a lease, so that it is sure to finish.
const MAX_CONFLICTS: u32 = 3;

impl Dispatcher {
    pub(super) fn ask(&mut self, id: GroupId, first: JobId, keeps: Vec<usize>) {
        let (Some(requests), Some(job)) = (&mut self.requests, self.jobs.get(&first)) else {
            return;
        };
        requests.ask(id, job.runnable.claim.clone(), keeps);
        let group = Group {
            first,
            job_type: job.runnable.job_type,
            granted_at: None,
            invited: Vec::new(),
            committing: Vec::new(),
            running: None,
            first_keys: None,
            state: HashMap::new(),
        };
        self.groups.insert(id, group);
    }

    pub(super) fn extend(&mut self, id: GroupId, jobs: Vec<JobId>) {
        let (Some(requests), Some(group)) = (&mut self.requests, self.groups.get_mut(&id)) else {
            return;
        };
        let claims = jobs.iter().filter_map(|job| self.jobs.get(job)).map(|job| {
            let claim = &job.runnable.claim;
            // A batch counts once against its limit, which its first job has seen to.
            let is_counted = claim.limit.is_some() && job.settings(&self.shared).batch.is_some();
            if is_counted {
                LockRequest { limit: None, ..(**claim).clone() }.into()
            } else {
                claim.clone()
            }
        });
        requests.extend(id, claims.collect());
        group.invited = jobs;
    }

    pub(super) fn commit(&mut self, id: GroupId, jobs: Vec<JobId>, except: Option<JobId>) {
        let places: Vec<_> = jobs.iter().map(|&job| self.place_change(job, &jobs)).collect();
        let (Some(requests), Some(group)) = (&mut self.requests, self.groups.get_mut(&id)) else {
            return;
        };
        let mut commit = Commit::default();
        for (job, place) in jobs.iter().zip(places) {
            let Some(job) = self.jobs.get_mut(job) else { continue };
            if let Some(Fate::Done(outputs)) = &job.fate {
                let (claim, changes) =
                    (job.runnable.claim.clone(), std::mem::take(&mut job.changes));
                let receipt = job.received.receipt.iter().filter(|_| !job.was_done_before);
                let follow_ups = receipt
                    .flat_map(|receipt| follow_up_stems(&job.received.config, receipt, outputs))
                    .collect();
                let is_kept = !claim.records.names.is_empty() || claim.receipt.is_some();
                let outputs = if is_kept { outputs.to_json() } else { String::new() };
                commit.jobs.push(DoneJob { claim, outputs, follow_ups, place });
                commit.history.append(&mut job.history);
                if commit.state.is_empty() {
                    commit.state = changes
                } else {
                    commit.state.extend(changes)
                }
            }
        }
        commit.except =
            except.and_then(|_| group.running.clone()).map(|(_, claim, token)| (claim, token));
        requests.commit(id, commit);
        group.committing = jobs;
    }

    /// What the commit of `together` does to the place of one of them.
    fn place_change(&self, id: JobId, together: &[JobId]) -> Option<PlaceChange> {
        let done_place = |id| {
            let job = self.jobs.get(id)?;
            let Some(Fate::Done(outputs)) = &job.fate else { return None };
            Some((job, outputs, job.received.delivery.message().own_headers.place?))
        };
        let (job, outputs, place) = done_place(&id)?;
        let sends_for_all = outputs.has_messages() && job.settings(&self.shared).batch.is_some();
        let others = together.iter().filter(|other| sends_for_all && **other != id);
        Some(PlaceChange {
            queue: self.shared.queues[job.received.queue].to_string(),
            place,
            frees: job.frees_place_in_commit(&self.shared),
            members: others.filter_map(done_place).map(|(.., place)| place).collect(),
        })
    }

    pub(super) fn end_group(&mut self, id: GroupId, is_abandoned: bool) {
        let (Some(requests), Some(group)) = (&mut self.requests, self.groups.remove(&id)) else {
            return;
        };
        if is_abandoned {
            requests.abandon(id)
        } else {
            requests.release(id)
        }
        if let Some(granted_at) = group.granted_at {
            self.shared.types[group.job_type]
                .metrics
                .lock_hold
                .observe((self.now - granted_at).as_secs_f64());
        }
    }

    pub(super) fn hear(&mut self, id: GroupId, news: LockEvent) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let first = group.first;
        match news {
            LockEvent::Granted(grant) => {
                group.granted_at = Some(self.now);
                self.note_grant(first, grant);
                self.admission.granted(id);
            }
            LockEvent::Waiting { lock, allowed_in } => {
                self.admission.told_to_wait(id, &lock, allowed_in)
            }
            LockEvent::Duplicate(outputs) => {
                if let Some(fate) = self.note_duplicate(first, outputs) {
                    self.withdraw(first, fate);
                }
            }
            LockEvent::Oversized(size) => {
                let bound = self.shared.config().bounds.job_state();
                let error = format!(
                    "the job's keys have {size} bytes of state, and the most for one job is {bound}"
                );
                self.withdraw(first, Fate::Dead(DeathCause::new(DeathReason::TooLarge, error)));
            }
            LockEvent::Refused(error) => self.withdraw(first, Fate::failed(error, None)),
            LockEvent::Dropped(_) => {
                self.check_redis();
                self.check_handlers();
                self.admission.request_ended(id);
            }
            LockEvent::Extended(followers) => self.hear_of_followers(id, followers),
            LockEvent::Expiring(gone_by) => {
                if let Some((run, _)) =
                    group.running.as_ref().and_then(|(job, ..)| self.runs.get_mut(job))
                {
                    run.interrupt(Interruption::LeaseLost, self.now, Some(gone_by));
                }
                self.admission.request_ended(id);
            }
            LockEvent::Committed(committed) => self.hear_of_commit(id, &committed),
        }
    }

    /// The job, which from now on is settled only once Redis's replicas have what Redis has just said.
    fn job_with_news(&mut self, id: JobId) -> Option<&mut Job> {
        let job = self.jobs.get_mut(&id)?;
        job.received.position = self.requests.as_ref().map(LockClient::position);
        Some(job)
    }

    fn note_grant(&mut self, id: JobId, grant: Grant) {
        if let Some(job) = self.job_with_news(id) {
            job.grant = Some(grant);
        }
    }

    fn note_duplicate(&mut self, id: JobId, outputs: Outputs) -> Option<Fate> {
        self.job_with_news(id).map(|job| job.duplicate(outputs))
    }

    fn hear_of_followers(&mut self, id: GroupId, followers: Vec<Follower>) {
        let invited = self.groups.get_mut(&id).map(|group| std::mem::take(&mut group.invited));
        let duplicates: Vec<_> =
            followers.iter().map(|each| matches!(each, Follower::Duplicate(_))).collect();
        // If the group has closed meanwhile, its jobs are back in their lines.
        if !self.admission.extended(id, &duplicates) {
            return;
        }
        for (job, follower) in invited.into_iter().flatten().zip(followers) {
            match follower {
                Follower::Granted(grant) => self.note_grant(job, grant),
                Follower::Duplicate(outputs) => {
                    let fate = self.note_duplicate(job, outputs);
                    let Some((fate, removed)) = fate.zip(self.remove(job)) else { continue };
                    self.settle(job, removed.received, fate);
                }
            }
        }
    }

    fn hear_of_commit(&mut self, id: GroupId, committed: &Committed) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let (jobs, mut takes_lease) = (std::mem::take(&mut group.committing), None);
        let shared = self.shared.clone();
        let job_type = &shared.types[group.job_type];
        // A job with a database commits during a loss, and its place comes back if the data is restored.
        let is_data_lost = self.durability.as_ref().is_some_and(|it| it.borrow().is_lost());
        for id in jobs {
            let Some(job) = self.job_with_news(id) else { continue };
            // Of a refused group no job is settled, so only a lone job meets the fate that is set here.
            match committed {
                Committed::Yes => {
                    job.received.has_freed_place =
                        !is_data_lost && job.frees_place_in_commit(&shared);
                }
                Committed::LeaseLost => self.note_lost_lease(id),
                _ if job_type.database.is_some() => {}
                Committed::Taken => job.fate = Some(Fate::Requeued),
                Committed::Cancelled => job.fate = Some(Fate::Cancelled),
                Committed::Refused(error) => job.fate = Some(Fate::failed(error, None)),
                Committed::Conflict => {
                    job_type.metrics.conflicts.inc();
                    job.conflicts += 1;
                    if job.conflicts >= MAX_CONFLICTS {
                        Arc::make_mut(&mut job.runnable.claim).optimistic = false;
                        takes_lease = Some(id);
                    }
                }
            }
        }
        let result = match committed {
            Committed::Yes => CommitResult::Committed,
            // Such a job has committed in its database, and only this replica has its reply.
            _ if job_type.database.is_some() => CommitResult::Committed,
            Committed::Cancelled | Committed::Taken | Committed::Refused(_) => {
                CommitResult::Refused
            }
            Committed::LeaseLost | Committed::Conflict => CommitResult::Repeat,
        };
        self.admission.committed(id, result);
        takes_lease.into_iter().for_each(|job| self.state_needs(job));
    }

    pub(super) fn note_lost_lease(&self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        let _logs = job.received.log_span(&self.shared).entered();
        if job.received.database(&self.shared).is_some() && matches!(job.fate, Some(Fate::Done(_)))
        {
            warn!("the lease was lost, but the job has committed in its database");
        } else {
            warn!("the lease was lost; nothing was committed, and the job will run again");
        }
        self.shared.types[job.runnable.job_type].metrics.leases_lost.inc();
    }
}
