//! Starting a job's handler, stopping it, and taking in how it ended.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::state::{Dispatcher, Group, Job};
use crate::admission::{GroupId, JobId, RunResult};
use crate::config::CommitMode;
use crate::handler::HandlerResult;
use crate::job::{Done, JobDocument, Keys};
use crate::store::{Change, Outputs};
use crate::telemetry::Span;
use crate::worker::database::{self, Verdict, claim_for};
use crate::worker::event::Event;
use crate::worker::fate::{Conclusion, Fate, Interruption, conclude};
use crate::worker::run::{Call, Run, time_in_queue};
use crate::worker::shared::Shared;
use crate::worker::vet::{refuse_own_duplicate, vet};

impl Group {
    /// The state of a grouped job's keys: what the jobs before it have left, or else what Redis `read`.
    fn state_for(&mut self, keys: &Arc<Keys>, read: Vec<Box<RawValue>>) -> Vec<Box<RawValue>> {
        let was_read =
            |key: &&String| self.first_keys.as_ref().is_none_or(|first| !first.contains(key));
        for (key, value) in keys.iter().filter(was_read).zip(read) {
            self.state.entry(key.clone()).or_insert(value);
        }
        self.first_keys.get_or_insert_with(|| keys.clone());
        keys.iter()
            .map(|key| self.state.get(key).map_or(RawValue::NULL, |value| value).to_owned())
            .collect()
    }
}

impl Job {
    /// Why the job must not start after all.
    pub(super) fn fate_before_start(&self, now: SystemTime) -> Option<Fate> {
        // The broker has its message again, and another replica may have run and forgotten it by now.
        if self.received.receipt.is_some() && !self.received.delivery.is_current() {
            return Some(Fate::Requeued);
        }
        if self.received.debounced.as_ref().is_some_and(|job| job.is_overtaken()) {
            return Some(Fate::Superseded);
        }
        self.received.timing.check_expiry(now).err().map(Fate::Dead)
    }

    /// Its document, with no fence or state yet, for a run that starts now by both clocks.
    pub(super) fn document(
        &self,
        shared: &Shared,
        span: &Span,
        instant: Instant,
        now: SystemTime,
    ) -> JobDocument {
        let (job_type, settings) = (&shared.types[self.runnable.job_type], self.settings(shared));
        let message = self.received.delivery.message();
        let queued = time_in_queue(message, now).max(instant - self.arrived);
        job_type.metrics.queued.observe(queued.as_secs_f64());
        JobDocument {
            queue: job_type.queue.clone(),
            job: job_type.name.clone(),
            id: self.runnable.id.clone(),
            has_own_id: settings.id.is_some(),
            attempt: self.received.attempts + 1,
            fence: None,
            claim: None,
            message: message.clone(),
            keys: self.runnable.claim.keys.clone(),
            state: Vec::new(),
            children: self.runnable.children.clone(),
            jobs: Vec::new(),
            deadline: now + *settings.timeout,
            traceparent: span
                .traceparent()
                .or_else(|| message.text_header("traceparent").map(str::to_owned)),
        }
    }
}

impl Dispatcher {
    pub(super) fn start(&mut self, id: JobId, group_id: Option<GroupId>, lock_wait: Duration) {
        if self.jobs.get(&id).is_some_and(|job| self.is_cancelled(&job.runnable)) {
            return self.take_in(id, group_id, Conclusion::Settle(Fate::Cancelled), false);
        }
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (job_type, now) = (&self.shared.types[job.runnable.job_type], SystemTime::now());
        let (settings, keys) = (job.settings(&self.shared), job.runnable.claim.keys.clone());
        let (timeout, is_grouped) = (settings.timeout, settings.commit == CommitMode::Grouped);

        let (mut fence, mut state) = (None, Vec::new());
        if let (Some(group), Some(grant)) =
            (group_id.and_then(|id| self.groups.get_mut(&id)), job.grant.take())
        {
            job_type.metrics.lock_wait.observe(lock_wait.as_secs_f64());
            job.received.span.record("lock wait", lock_wait);
            group.running = Some((id, job.runnable.claim.clone(), grant.token));
            fence = (!keys.is_empty()).then_some(grant.token);
            state = if is_grouped { group.state_for(&keys, grant.state) } else { grant.state };
        }
        // Only now is it known to be no duplicate, and a group has the state that was read for it.
        if let Some(fate) = job.fate_before_start(now) {
            return self.take_in(id, group_id, Conclusion::Settle(fate), false);
        }

        let span = job.received.span.child("handler");
        let mut document = job.document(&self.shared, &span, self.now, now);
        (document.fence, document.state) = (fence, state);
        job.fence = fence;
        let records = &job.runnable.claim.records.names;
        let claim = job_type.database.as_ref().map(|_| {
            claim_for(&mut document, records, Some(&job.received.delivery), &job.received.config)
        });
        let (suspicions, logs) =
            (job.runnable.suspicion.iter().cloned().collect(), job.received.log_span(&self.shared));
        let call = Call {
            job_type: job.runnable.job_type,
            document,
            timeout,
            suspicions,
            debounced: job.received.debounced.iter().cloned().collect(),
            claim,
            span,
            logs,
        };
        let events = self.events.clone();
        let ended =
            move |ending, verdict| drop(events.send(Event::Ended { job: id, ending, verdict }));
        self.runs.insert(id, (Run::start(&self.shared, call, self.now, ended), group_id));
    }

    pub(super) fn end_run(
        &mut self,
        id: JobId,
        ending: HandlerResult,
        verdict: Option<Box<Verdict>>,
    ) {
        let (Some((run, group)), Some(job)) = (self.runs.remove(&id), self.jobs.get_mut(&id))
        else {
            return;
        };
        let metrics = &self.shared.types[job.runnable.job_type].metrics;
        metrics.duration.observe((self.now - run.started).as_secs_f64());
        if let Some(log) = &mut job.received.log {
            log.note_run(job.received.attempts + 1, run.started, self.now);
        }
        job.has_run = true;
        let may_still_run =
            matches!(ending, HandlerResult::Abandoned | HandlerResult::Disconnected { .. });
        let ending = match ending {
            HandlerResult::Replied(reply) => {
                let (keys, settings) = (&job.runnable.claim.keys, job.settings(&self.shared));
                let (name, config) =
                    (&self.shared.types[job.runnable.job_type].name, &job.received.config);
                let reply = vet(reply, keys, settings, config);
                // After a commit in the database it is too late to fail the attempt.
                let ids = [&*job.runnable.id];
                HandlerResult::Replied(if verdict.is_some() {
                    reply
                } else {
                    refuse_own_duplicate(reply, name, &ids, config)
                })
            }
            other => other,
        };
        let Some(verdict) = verdict else {
            return self.take_in(id, group, conclude(ending, run.interruption), may_still_run);
        };
        job.was_done_before = matches!(*verdict, Verdict::DoneBefore(_));
        // A transaction that has committed is over, wherever its handler is.
        let may_still_run = may_still_run && !verdict.is_done();
        let conclusion = job.received.log_span(&self.shared).in_scope(|| {
            let (settings, config) = (job.settings(&self.shared), &job.received.config);
            database::conclude(*verdict, ending, run.interruption, settings, config)
        });
        self.take_in(id, group, conclusion, may_still_run);
    }

    fn take_in(
        &mut self,
        id: JobId,
        group: Option<GroupId>,
        conclusion: Conclusion,
        may_still_run: bool,
    ) {
        let result = self.note_conclusion(id, group, conclusion);
        self.admission.finished(id, result, may_still_run);
    }

    /// Keeps with the job what it is to commit, and its fate.
    pub(super) fn note_conclusion(
        &mut self,
        id: JobId,
        group: Option<GroupId>,
        conclusion: Conclusion,
    ) -> RunResult {
        let Some(job) = self.jobs.get_mut(&id) else { return RunResult::Repeat };
        match conclusion {
            Conclusion::Commit(done) => {
                if let Some(group) = group
                    .and_then(|id| self.groups.get_mut(&id))
                    .filter(|group| group.first_keys.is_some())
                {
                    group.state.extend(done.state.clone());
                }
                let Done { state, state_expiry, result, enqueue, publish, then, each: _ } = done;
                let by_config = job.settings(&self.shared).state_expiry.as_ref();
                let change = |(key, value): (String, _)| {
                    let by_reply = state_expiry.get(&key).copied();
                    let expiry = by_reply.unwrap_or_else(|| by_config?.of(&key));
                    (key, Change { value, expiry })
                };
                job.changes = state.into_iter().map(change).collect();
                job.history = job.history_writes(&self.shared);
                let mut outputs = Outputs { result, enqueue, publish, then, ..Outputs::default() };
                // A redelivery that has no id, or another name by then, would derive other ids.
                job.received.name_follow_ups(&self.shared, &mut outputs);
                job.fate = Some(Fate::Done(outputs));
                RunResult::Succeeded
            }
            Conclusion::Settle(fate) => match job.fate.insert(fate) {
                Fate::Cancelled => RunResult::Cancelled,
                _ => RunResult::Failed,
            },
            Conclusion::LeaseLost => {
                self.note_lost_lease(id);
                RunResult::Repeat
            }
            Conclusion::HandlerUnavailable => {
                self.check_handlers();
                RunResult::Repeat
            }
        }
    }

    pub(super) fn check_handlers(&mut self) {
        let (is_unchecked, is_lost) =
            self.durability.as_ref().map_or((false, false), |durability| {
                let durability = durability.borrow();
                (!self.shared.witness.has_checked(&durability), durability.is_lost())
            });
        for (index, job_type) in self.shared.types.iter().enumerate() {
            // One that is down gets a call now and then, as only that can show otherwise.
            let is_worth_a_call =
                job_type.handler.is_up() || job_type.handler.ready().now_or_never().is_some();
            let is_cut_off =
                job_type.database.as_ref().is_some_and(|link| !link.takes(&job_type.name));
            let lacks_data = is_unchecked && job_type.uses_redis || is_lost && job_type.needs_state;
            self.admission.set_handler_up(index, is_worth_a_call && !is_cut_off && !lacks_data);
        }
    }

    /// Stops or withdraws the jobs that the operator has cancelled.
    pub(super) fn cancel_jobs(&mut self) {
        let cancelled = self.jobs.iter().filter(|(_, job)| self.is_cancelled(&job.runnable));
        for id in cancelled.map(|(&id, _)| id).collect::<Vec<_>>() {
            match self.runs.get_mut(&id) {
                Some((run, _)) => run.interrupt(Interruption::Cancel, self.now, None),
                None => self.withdraw(id, Fate::Cancelled),
            }
        }
    }
}
