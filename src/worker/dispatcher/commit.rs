//! The commit step of a job's path: committing a group's jobs in Redis, or only ending their lock request.

use std::sync::Arc;

use super::run::note_lost_lease;
use super::state::Dispatcher;
use super::table::MissingEntry;
use crate::admission::{CommitResult, GroupId, JobId};
use crate::job::Place;
use crate::store::{
    ChangeAuthor, Commit, CommitAnswer, DoneJob, HistoryWrite, LockClient, PlaceChange,
};
use crate::worker::job::Job;
use crate::worker::outcome::{Outcome, Success};
use crate::worker::receipts::follow_up_receipts;

/// After this many conflicts an optimistic job takes a lease, so that it is sure to finish.
const MAX_CONFLICTS: u32 = 3;

impl Dispatcher {
    /// Commits those of `jobs` that are done, and releases the group's locks. If a job of the group
    /// is still `running`, that one keeps its locks.
    pub(super) fn commit(
        &mut self,
        group_id: GroupId,
        jobs: Vec<JobId>,
        running: Option<JobId>,
    ) -> Result<(), MissingEntry> {
        let mut places = Vec::new();
        for &id in &jobs {
            let job = self.jobs.get(id)?;
            places.extend(job.message().own_headers.place.filter(|_| success_of(job).is_some()));
        }
        let mut commit = Commit::default();
        for &id in &jobs {
            let job = self.jobs.get_mut(id)?;
            let Some(success) = success_of(job) else { continue };
            commit.jobs.push(done_job(job, success, &places));
            commit.history.extend(history_writes(job, success));
            if let Some(Outcome::Done(success)) = &mut job.outcome {
                // Where two jobs have set a key, the later one's value stays.
                let state = std::mem::take(&mut success.state);
                if commit.state.is_empty() {
                    commit.state = state
                } else {
                    commit.state.extend(state)
                }
            }
        }
        if let Some(&last) = jobs.last() {
            self.series.admit_next(last);
        }
        let group = self.groups.get_mut(group_id)?;
        let last_started = running.and_then(|_| group.last_started.clone());
        commit.job_still_running = last_started.map(|(_, request, token)| (request, token));
        group.committing = jobs;
        self.locks()?.commit(group_id, commit);
        Ok(())
    }

    pub(super) fn on_committed(
        &mut self,
        group_id: GroupId,
        answer: &CommitAnswer,
    ) -> Result<(), MissingEntry> {
        let group = self.groups.get_mut(group_id)?;
        let (jobs, job_type) = (std::mem::take(&mut group.committing), group.job_type.clone());
        // A job with a database is done whatever Redis says: it has committed there, and only this
        // replica has its reply.
        let is_done_anyway = job_type.database().is_some();
        // Such a job also commits while Redis has lost data. Restoring that data would bring its place back, so the
        // place does not count as freed then, and is freed again when the job is settled.
        let is_data_lost = self.durability.as_ref().is_some_and(|latest| latest.borrow().is_lost());
        let mut falls_back_to_lease = None;
        for id in jobs {
            let job = self.note_redis_answer(id)?;
            // If Redis refuses several jobs, each runs again alone. So only a lone job is settled with
            // an outcome that is set here.
            match answer {
                CommitAnswer::Committed => {
                    job.has_freed_place = !is_data_lost && frees_place_in_commit(job);
                    if let Some(position) = success_of(job).and(job.redis_position) {
                        self.series.note_committed(id, position.epoch());
                    }
                }
                CommitAnswer::LeaseLost => note_lost_lease(job),
                _ if is_done_anyway => {}
                // A redelivery has replaced the delivery of one of the jobs.
                CommitAnswer::Taken => job.outcome = Some(Outcome::Requeued),
                CommitAnswer::Cancelled => job.outcome = Some(Outcome::Cancelled),
                CommitAnswer::Refused(error) => job.outcome = Some(job.attempts().fail(error)),
                CommitAnswer::Conflict => {
                    job_type.metrics.conflicts.inc();
                    job.conflicts += 1;
                    if job.conflicts >= MAX_CONFLICTS {
                        Arc::make_mut(&mut job.request).optimistic = false;
                        falls_back_to_lease = Some(id);
                    }
                }
            }
        }
        let result = match answer {
            CommitAnswer::Committed => CommitResult::Committed,
            _ if is_done_anyway => CommitResult::Committed,
            CommitAnswer::Cancelled | CommitAnswer::Taken | CommitAnswer::Refused(_) => {
                CommitResult::Refused
            }
            CommitAnswer::LeaseLost | CommitAnswer::Conflict => CommitResult::Repeat,
        };
        self.admission.committed(group_id, result);
        falls_back_to_lease.map_or(Ok(()), |job| self.tell_admission_of_needs(job))
    }

    /// Ends a group, and has `end_locks` release its locks or leave them until their lease ends.
    pub(super) fn end_request(
        &mut self,
        id: GroupId,
        end_locks: fn(&mut LockClient, GroupId),
    ) -> Result<(), MissingEntry> {
        let group = self.groups.remove(id)?;
        end_locks(self.locks()?, id);
        if let Some(granted_at) = group.granted_at {
            group.job_type.metrics.lock_hold.observe((self.now - granted_at).as_secs_f64());
        }
        Ok(())
    }
}

fn success_of(job: &Job) -> Option<&Success> {
    match &job.outcome {
        Some(Outcome::Done(success)) => Some(success),
        _ => None,
    }
}

/// What Redis stores of one job. `places` are those of all jobs that are done in the same commit.
fn done_job(job: &Job, success: &Success, places: &[Place]) -> DoneJob {
    let (request, outputs) = (&job.request, &success.outputs);
    // Redis keeps outputs in a record or a receipt, from which a redelivery can send them again.
    let keeps_outputs = !request.records.names.is_empty() || request.receipt.is_some();
    let place_change = |place| {
        // One job sends for its whole batch, and no later job on any of the batch's keys may send first. So Redis
        // keeps the places of the other `members` until this one is freed, even after their jobs have ended.
        let is_batch = job.settings().is_some_and(|settings| settings.batch.is_some());
        let others = places.iter().copied().filter(|&other| other != place);
        PlaceChange {
            queue: job.queue_name().to_owned(),
            place,
            frees: frees_place_in_commit(job),
            members: if is_batch && outputs.has_messages() { others.collect() } else { Vec::new() },
        }
    };
    DoneJob {
        request: request.clone(),
        outputs: if keeps_outputs { outputs.to_json() } else { String::new() },
        // These are the receipts of the follow-ups that are about to be sent. A job that `was_done_before` was
        // found done in its database, and is settled as a duplicate.
        follow_ups: if success.was_done_before {
            Vec::new()
        } else {
            follow_up_receipts(job, outputs)
        },
        place: job.message().own_headers.place.map(place_change),
        checkpoint: job.checkpoint_name.clone(),
    }
}

/// A job keeps its place in an ordered queue until the broker has all that it sends. One that is acked
/// after its batch's sender keeps it too, because a crash before that ack has it run again. The
/// sender is the job that sends the batch's messages. It and those that wait for its ack have an `ack_order`.
fn frees_place_in_commit(job: &Job) -> bool {
    job.ack_order.is_none()
        && success_of(job).is_some_and(|success| {
            !job.has_to_send(&success.outputs) && success.contradiction.is_none()
        })
}

/// What a job's changes add to the histories of their keys, if its config keeps any.
fn history_writes(job: &Job, success: &Success) -> Vec<HistoryWrite> {
    let Some(keep @ 1..) = job.settings().map(|settings| settings.history) else {
        return Vec::new();
    };
    let author = ChangeAuthor {
        job: job.name().unwrap_or_default(),
        id: job.id.as_deref().unwrap_or_default(),
        fence: job.token.unwrap_or_default(),
    };
    let changes = success.state.iter();
    changes
        .map(|(key, change)| HistoryWrite::new(key, &change.value, change.expiry, author, keep))
        .collect()
}
