//! The run step of a job's path: calling the handler, stopping it, and taking in how the call has ended.
//! A call is for one or more jobs, and a job with no `batch` is a batch of one.

use std::time::{Duration, SystemTime};

use serde_json::value::RawValue;
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::warn;

use super::state::{AwaitedStep, Call, Dispatcher, Group};
use super::table::MissingEntry;
use crate::admission::{GroupId, JobId, PerJob, RunResult};
use crate::handler::HandlerResult;
use crate::job::{JobDocument, Keys, Reply};
use crate::store::{Grant, Position};
use crate::worker::batch::ack_order::AckOrder;
use crate::worker::batch::reply::{CalledJob, CalledJobs};
use crate::worker::call::NewCall;
use crate::worker::call::outcomes::{CallEnd, outcomes_of_call};
use crate::worker::checkpoints::{self, CheckpointLookup};
use crate::worker::database::claim::{add_claim, rows_of};
use crate::worker::database::outcome::ClaimResult;
use crate::worker::event::JobEvent;
use crate::worker::job::Job;
use crate::worker::outcome::{Interruption, Outcome, RerunCause};
use crate::worker::output_ids::give_ids;
use crate::worker::series::progress::SeriesPermission;
use crate::worker::shared::{CommitTarget, JobType};

impl Group {
    /// Keeps the state that Redis has read for a job, unless an earlier job of the group has changed it.
    fn add_state(&mut self, job: JobId, keys: &Keys, grant: Grant) {
        // Redis does not read the first job's keys again for the others.
        let read = keys.iter().filter(|key| job == self.first || !self.first_keys.contains(key));
        for (key, value) in read.zip(grant.state) {
            self.state.entry(key.clone()).or_insert(value);
        }
    }

    /// The state for a call. Only a group that goes on to further calls needs to keep a copy.
    fn state_of(&mut self, keys: &Keys) -> Vec<Box<RawValue>> {
        // `RedisGrouped` stands for `commit = "grouped"`, under which a group's jobs run one after another.
        let value_of = |key| match self.job_type.commit_target {
            CommitTarget::RedisGrouped => self.state.get(key).cloned(),
            _ => self.state.remove(key),
        };
        keys.iter().map(value_of).map(|value| value.unwrap_or_default()).collect()
    }
}

impl Dispatcher {
    pub(super) fn start_call(
        &mut self,
        jobs: PerJob<JobId>,
        group: Option<GroupId>,
        lock_wait: Duration,
    ) -> Result<(), MissingEntry> {
        let first = *jobs.first().ok_or(MissingEntry("job for a call"))?;
        // A job of a series is never in a batch.
        let epoch = self.jobs.get(first)?.redis_position.map(Position::epoch);
        let permission = self.series.permission_to_start(first, group, epoch);
        if permission == SeriesPermission::Later {
            self.awaiting_turn.insert(first, AwaitedStep::Start { group, lock_wait });
            return Ok(());
        }
        if let Some(group) = group {
            self.take_grants(&jobs, group, lock_wait)?;
        }
        // Redis has said that these jobs are no duplicates, so only now may one be superseded, or die of its `expires`.
        let now = SystemTime::now();
        for &id in &jobs {
            let is_cancelled = self.must_not_start(self.jobs.get(id)?);
            let job = self.jobs.get_mut(id)?;
            job.outcome = if permission == SeriesPermission::Never {
                Some(Outcome::Requeued)
            } else if is_cancelled {
                Some(Outcome::Cancelled)
            } else {
                // A job also has an `outcome_before_start` if its delivery is back with the broker.
                job.outcome_before_start(now)
            };
            job.ack_order = None;
            job.checkpoint_name = checkpoints::name_if_type_has_checkpoints(job);
        }
        let Some(mut call) = self.new_call(&jobs, first, now)? else {
            let may_still_run = false;
            return self.finish_run(&jobs, may_still_run);
        };
        if let Some(group) = group {
            call.document.state = self.groups.get_mut(group)?.state_of(&call.document.keys);
        }
        let events = self.events.clone();
        let on_end =
            move |result, claims| events.send(JobEvent::CallEnded { first, result, claims });
        let handler = call.start(&self.shared, self.now, on_end);
        self.calls.insert(first, Call { jobs, group, handler });
        Ok(())
    }

    /// Gives each job its fencing token, and the group the state that Redis has read for the jobs.
    fn take_grants(
        &mut self,
        jobs: &[JobId],
        group: GroupId,
        lock_wait: Duration,
    ) -> Result<(), MissingEntry> {
        let group = self.groups.get_mut(group)?;
        for (index, &id) in jobs.iter().enumerate() {
            let job = self.jobs.get_mut(id)?;
            let grant = job.grant.take().ok_or(MissingEntry("grant for a job that starts"))?;
            if let (0, Some(job_type)) = (index, &job.job_type) {
                job_type.metrics.lock_wait.observe(lock_wait.as_secs_f64());
                job.span.record_child("lock wait", lock_wait);
                group.last_started = Some((id, job.request.clone(), grant.token));
            }
            job.token = Some(grant.token);
            group.add_state(id, &job.request.keys, grant);
        }
        Ok(())
    }

    /// The call for those of `jobs` that have no outcome, or `None` if all have one. It has no state yet.
    fn new_call(
        &self,
        jobs: &[JobId],
        first: JobId,
        now: SystemTime,
    ) -> Result<Option<NewCall>, MissingEntry> {
        let (job_type, first) = (self.type_of(first)?, self.jobs.get(first)?);
        let called = self.called_jobs(jobs)?;
        if called.is_empty() {
            return Ok(None);
        }
        let settings = &first.config.jobs[&*job_type.name];
        let trace_span = first.span.child("handler");
        let mut documents = called.iter().map(|(_, job)| {
            let queued = job.message().time_in_queue(now).max(self.now - job.arrived);
            job_type.metrics.queue_time.observe(queued.as_secs_f64());
            job.document(&job_type, &trace_span, now)
        });
        let document = match settings.batch {
            Some(_) => JobDocument::of_batch(documents.collect()),
            None => documents.next(),
        };
        let Some(mut document) = document else { return Ok(None) };
        let claim = job_type.database().map(|_| {
            let rows = called.iter().map(|(_, job)| rows_of(job)).collect();
            add_claim(&mut document, rows, &first.config)
        });
        Ok(Some(NewCall {
            document,
            timeout: settings.timeout,
            crash_histories: called
                .iter()
                .filter_map(|(_, job)| job.crash_history.clone())
                .collect(),
            debounced: called.iter().filter_map(|(_, job)| job.debounced.clone()).collect(),
            claim,
            checkpoint: (first.checkpoint_name.clone()).map(|name| CheckpointLookup {
                name,
                is_replayed: first.delivery.lineage().is_replayed,
            }),
            trace_span,
            log_span: first.log_span(),
            job_type,
        }))
    }

    /// Those of a call's jobs that the handler is given. The others had an outcome before it began.
    fn called_jobs(&self, jobs: &[JobId]) -> Result<PerJob<(JobId, &Job)>, MissingEntry> {
        let mut called = PerJob::with_capacity(jobs.len());
        for &id in jobs {
            let job = &**self.jobs.get(id)?;
            called.extend(job.outcome.is_none().then_some((id, job)));
        }
        Ok(called)
    }

    /// Stops the group's running call, as its lease is lost or about to be. The handler is killed by `gone_by`.
    pub(super) fn on_lease_expiring(
        &mut self,
        group: GroupId,
        gone_by: Instant,
    ) -> Result<(), MissingEntry> {
        // A job that has its locks and awaits its turn must not start any more.
        self.series.cut_unless_in_turn(self.groups.get(group)?.first);
        // The group may be between two calls, or waiting for its commit.
        if let Some((first, ..)) = self.groups.get(group)?.last_started
            && let Ok(call) = self.calls.get_mut(first)
        {
            call.handler.interrupt(Interruption::LeaseLost, self.now, Some(gone_by));
        }
        self.admission.request_ended(group);
        Ok(())
    }

    /// Stops each call that has a job which the operator has cancelled, and withdraws such jobs that wait.
    pub(super) fn cancel_jobs(&mut self) -> Result<(), MissingEntry> {
        let mut stopped = Vec::new();
        for (&first, call) in self.calls.iter() {
            if self.called_jobs(&call.jobs)?.iter().any(|(_, job)| self.is_cancelled(job)) {
                stopped.push(first);
            }
        }
        for first in stopped {
            self.calls.get_mut(first)?.handler.interrupt(Interruption::Cancel, self.now, None);
        }
        let cancelled = self.jobs.iter().filter(|(_, job)| self.must_not_start(job));
        let cancelled: Vec<_> = cancelled.map(|(&id, _)| id).collect();
        cancelled.into_iter().try_for_each(|id| self.withdraw(id, Outcome::Cancelled))
    }

    pub(super) fn end_call(
        &mut self,
        first: JobId,
        result: HandlerResult,
        claims: Vec<ClaimResult>,
    ) -> Result<(), MissingEntry> {
        // The job's keys are still held, so its next run is sure to find its last checkpoint.
        if !matches!(result, HandlerResult::Replied(Reply::Done(_))) {
            self.save_checkpoint(first)?;
        }
        let Call { jobs, group, mut handler } = self.calls.remove(first)?;
        let job_type = self.type_of(first)?;
        job_type.metrics.duration.observe((self.now - handler.started).as_secs_f64());
        let end =
            CallEnd::new(result, handler.checkpoint_failure.take(), handler.interruption, claims);
        let may_still_run = end.may_still_run();

        let outcomes = self.outcomes_of(end, &jobs, first, &job_type)?;
        let mut reruns = outcomes.iter().filter_map(|(id, outcome)| match outcome {
            Outcome::RerunInReplica(cause) => Some((*id, cause)),
            _ => None,
        });
        if let Some((id, cause)) = reruns.next() {
            self.note_rerun(id, cause, 1 + reruns.count())?;
        }
        for (id, mut outcome) in outcomes {
            let job = self.jobs.get_mut(id)?;
            job.has_run = true;
            if let Some(log) = &mut job.log {
                log.note_run(job.spent_attempts + 1, handler.started, self.now);
            }
            if let Outcome::Done(success) = &mut outcome {
                // The outputs get their ids before the commit stores them. A redelivery may have to send them again,
                // and could derive other ids if its message has no id or its job type has been renamed.
                give_ids(job, &mut success.outputs);
                if let Some(group) = group {
                    self.series.note_succeeded(id, group, job.has_to_send(&success.outputs));
                }
                if let (Some(group), CommitTarget::RedisGrouped) = (group, &job_type.commit_target)
                {
                    let changes = success.state.iter();
                    let values = changes.map(|(key, change)| (key.clone(), change.value.clone()));
                    self.groups.get_mut(group)?.state.extend(values);
                }
            }
            if let Some(group) = group
                && let Some(discard) = checkpoints::discard_for(job, &outcome)
                && let Some(locks) = &mut self.locks
            {
                locks.discard_checkpoint_on_release(group, discard);
            }
            job.outcome = Some(outcome);
        }
        if jobs.len() > 1 {
            self.set_ack_order(&jobs)?;
        }
        self.finish_run(&jobs, may_still_run)
    }

    /// The outcome of each job that was in a call.
    fn outcomes_of(
        &self,
        end: CallEnd,
        jobs: &[JobId],
        first: JobId,
        job_type: &JobType,
    ) -> Result<PerJob<(JobId, Outcome)>, MissingEntry> {
        let (first, called) = (self.jobs.get(first)?, self.called_jobs(jobs)?);
        let members = called.iter().map(|(_, job)| CalledJob {
            id: job.id.as_deref().unwrap_or_default(),
            keys: &job.request.keys,
            attempts: job.attempts(),
            defer_replies: job.message().own_headers.defer_replies,
            is_cancelled: self.is_cancelled(job),
            can_send_again: job.request.records.find_duplicates || job.receipt.is_some(),
            has_place: job.holds_place(),
        });
        let (name, config) = (&*job_type.name, &*first.config);
        let call =
            CalledJobs { name, settings: &config.jobs[name], config, members: members.collect() };
        // Only what a database has said can be worth a line in the log.
        let _logs = (!end.claims.is_empty()).then(|| first.log_span().entered());
        Ok(called.iter().map(|&(id, _)| id).zip(outcomes_of_call(end, &call)).collect())
    }

    /// Takes note, once for a call of so many `jobs`, of why they run again.
    fn note_rerun(
        &mut self,
        first: JobId,
        cause: &RerunCause,
        jobs: usize,
    ) -> Result<(), MissingEntry> {
        match cause {
            RerunCause::LeaseLost => note_lost_lease(self.jobs.get(first)?),
            // This tells admission which job types can start now.
            RerunCause::HandlerUnavailable => self.update_startable_job_types(),
            RerunCause::BatchFailed(error) => {
                let _logs = self.jobs.get(first)?.log_span().entered();
                warn!(jobs, error, "the batch failed, so its halves run by themselves");
            }
            RerunCause::OtherJobCancelled => {}
        }
        Ok(())
    }

    /// Has the job that sends a batch's messages acked before the others, unless `find_duplicates` says that a record
    /// keeps those messages. The order is set even if a receipt keeps them, though a redelivery then finds them there.
    fn set_ack_order(&mut self, jobs: &[JobId]) -> Result<(), MissingEntry> {
        let (mut sender, mut others) = (None, Vec::new());
        for &id in jobs {
            let job = self.jobs.get(id)?;
            match &job.outcome {
                Some(Outcome::Done(success))
                    if success.outputs.has_messages() && !job.request.records.find_duplicates =>
                {
                    sender = Some(id);
                }
                Some(Outcome::Done(_)) => others.push(id),
                _ => {}
            }
        }
        let Some(sender) = sender else { return Ok(()) };
        let (is_acked, first_is_acked) = watch::channel(false);
        self.jobs.get_mut(sender)?.ack_order = Some(AckOrder::First(is_acked));
        for id in others {
            self.jobs.get_mut(id)?.ack_order = Some(AckOrder::Later(first_is_acked.clone()));
        }
        Ok(())
    }

    /// Tells admission how the run of these jobs has ended. A job that is to run again loses its outcome.
    /// If the handler `may_still_run` elsewhere, as after a broken HTTP connection, the locks are left to lapse.
    fn finish_run(&mut self, jobs: &[JobId], may_still_run: bool) -> Result<(), MissingEntry> {
        let mut results = PerJob::with_capacity(jobs.len());
        for &id in jobs {
            let outcome = &mut self.jobs.get_mut(id)?.outcome;
            let result =
                match outcome.as_ref().ok_or(MissingEntry("job's outcome after its run"))? {
                    Outcome::Done(_) => RunResult::Succeeded,
                    Outcome::Cancelled => RunResult::Cancelled,
                    Outcome::RerunInReplica(RerunCause::BatchFailed(_)) => RunResult::Split,
                    Outcome::RerunInReplica(_) => RunResult::Repeat,
                    _ => RunResult::Failed,
                };
            outcome.take_if(|outcome| matches!(outcome, Outcome::RerunInReplica(_)));
            results.push((id, result));
        }
        self.admission.finished(&results, may_still_run);
        Ok(())
    }
}

pub(super) fn note_lost_lease(job: &Job) {
    let _logs = job.log_span().entered();
    if job.database().is_some() && matches!(job.outcome, Some(Outcome::Done(_))) {
        warn!("the lease was lost, but the job has committed in its database");
    } else {
        warn!("the lease was lost; nothing was committed, and the job will run again");
    }
    if let Some(job_type) = &job.job_type {
        job_type.metrics.leases_lost.inc();
    }
}
