//! Starting one call of a handler for a batch of jobs, and taking in how it ended for each.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use serde_json::value::RawValue;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::warn;

use super::state::{AckTurn, Batch, Dispatcher};
use crate::admission::{GroupId, JobId, RunResult};
use crate::handler::HandlerResult;
use crate::job::{Done, JobDocument, Reply};
use crate::worker::batch::{Member, share_out};
use crate::worker::event::Event;
use crate::worker::fate::{Conclusion, Fate, Interruption, conclude};
use crate::worker::received::Received;
use crate::worker::run::{Call, Run};
use crate::worker::settle::settle;
use crate::worker::unsettled::HOLD_AFTER;
use crate::worker::vet::refuse_own_duplicate;

impl Dispatcher {
    pub(super) fn start_batch(&mut self, ids: Vec<JobId>, group: GroupId, lock_wait: Duration) {
        let Some((&first, leader)) = ids.first().and_then(|id| self.jobs.get_key_value(id)) else {
            return;
        };
        let (shared, now) = (self.shared.clone(), SystemTime::now());
        let (job_type, claim) = (leader.runnable.job_type, leader.runnable.claim.clone());
        let (span, logs) =
            (leader.received.span.child("handler"), leader.received.log_span(&shared));
        let timeout = leader.settings(&shared).timeout;
        if let Some((group, grant)) = self.groups.get_mut(&group).zip(leader.grant.as_ref()) {
            shared.types[job_type].metrics.lock_wait.observe(lock_wait.as_secs_f64());
            group.running = Some((first, claim.clone(), grant.token));
        }

        let (mut jobs, mut documents, mut suspicions) = (Vec::new(), Vec::new(), Vec::new());
        let (mut state, mut debounced) = (HashMap::new(), Vec::new());
        for id in ids {
            let is_cancelled = self.jobs.get(&id).is_some_and(|it| self.is_cancelled(&it.runnable));
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            let (keys, grant) = (&job.runnable.claim.keys, job.grant.take());
            let fence = grant.as_ref().filter(|_| !keys.is_empty()).map(|grant| grant.token);
            // The keys of the first job are not read again for the others.
            let read = keys.iter().filter(|key| id == first || !claim.keys.contains(key));
            state.extend(read.cloned().zip(grant.into_iter().flat_map(|grant| grant.state)));

            job.fate =
                is_cancelled.then_some(Fate::Cancelled).or_else(|| job.fate_before_start(now));
            job.turn = None;
            job.fence = fence;
            if job.fate.is_none() {
                documents
                    .push(JobDocument { fence, ..job.document(&shared, &span, self.now, now) });
                debounced.extend(job.received.debounced.clone());
                suspicions.extend(job.runnable.suspicion.clone());
            }
            jobs.push((id, job.fate.as_ref().map(|_| RunResult::Failed)));
        }
        let Some(mut document) = JobDocument::of_batch(documents) else {
            return self.finish_batch(Batch { jobs }, Vec::new(), false);
        };
        let value = |key| state.remove(key).unwrap_or_else(|| RawValue::NULL.to_owned());
        document.state = document.keys.iter().map(value).collect();

        let call =
            Call { job_type, document, timeout, suspicions, debounced, claim: None, span, logs };
        let events = self.events.clone();
        let ended = move |ending, _| drop(events.send(Event::BatchEnded { first, ending }));
        self.runs.insert(first, (Run::start(&shared, call, self.now, ended), Some(group)));
        self.batches.insert(first, Batch { jobs });
    }

    pub(super) fn end_batch(&mut self, first: JobId, ending: HandlerResult) {
        let (Some((run, _)), Some(batch), Some(leader)) =
            (self.runs.remove(&first), self.batches.remove(&first), self.jobs.get(&first))
        else {
            return;
        };
        let metrics = &self.shared.types[leader.runnable.job_type].metrics;
        metrics.duration.observe((self.now - run.started).as_secs_f64());
        let _logs = leader.received.log_span(&self.shared).entered();
        let may_still_run =
            matches!(ending, HandlerResult::Abandoned | HandlerResult::Disconnected { .. });
        let called = batch.jobs.iter().filter(|(_, result)| result.is_none());
        let called: Vec<_> = called.map(|&(id, _)| id).collect();
        for id in &called {
            let Some(job) = self.jobs.get_mut(id) else { continue };
            job.has_run = true;
            if let Some(log) = &mut job.received.log {
                log.note_run(job.received.attempts + 1, run.started, self.now);
            }
        }
        let results = match conclude(ending, run.interruption) {
            Conclusion::Commit(done) => self.take_in_reply(&called, done).unwrap_or_else(|reply| {
                self.take_in_failure(
                    &called,
                    conclude(HandlerResult::Replied(*reply), run.interruption),
                )
            }),
            other => self.take_in_failure(&called, other),
        };
        self.finish_batch(batch, results, may_still_run);
    }

    /// `results` are those of the jobs that were in the call.
    fn finish_batch(&mut self, batch: Batch, results: Vec<RunResult>, may_still_run: bool) {
        let mut results = results.into_iter();
        let with_result = |(id, result): (_, Option<_>)| {
            (id, result.or_else(|| results.next()).unwrap_or(RunResult::Repeat))
        };
        let all: Vec<_> = batch.jobs.into_iter().map(with_result).collect();
        self.admission.batch_finished(&all, may_still_run);
    }

    fn take_in_reply(&mut self, ids: &[JobId], done: Done) -> Result<Vec<RunResult>, Box<Reply>> {
        let jobs: Vec<_> = ids.iter().filter_map(|id| self.jobs.get(id)).collect();
        let Some(first) = jobs.first() else { return Ok(Vec::new()) };
        let members: Vec<_> = (jobs.iter())
            .map(|job| Member {
                keys: &job.runnable.claim.keys,
                can_send_again: job.runnable.claim.records.find_duplicates
                    || job.runnable.claim.receipt.is_some(),
                has_place: job.received.holds_place(),
            })
            .collect();
        let (name, config) =
            (&self.shared.types[first.runnable.job_type].name, &first.received.config);
        let own_ids: Vec<_> = jobs.iter().map(|job| &*job.runnable.id).collect();
        let done = match refuse_own_duplicate(Reply::Done(done), name, &own_ids, config) {
            Reply::Done(done) => done,
            refusal => return Err(refusal.into()),
        };
        let replies = share_out(done, &members, first.settings(&self.shared), config)?;
        let results = ids.iter().zip(replies).map(|(&id, reply)| {
            self.note_conclusion(id, None, conclude(HandlerResult::Replied(reply), None))
        });
        let results = results.collect();
        self.order_acks(ids);
        Ok(results)
    }

    /// What holds for the whole batch, where that is no success.
    fn take_in_failure(&mut self, ids: &[JobId], conclusion: Conclusion) -> Vec<RunResult> {
        let fate_of_each: fn(&Fate) -> Fate = |fate| match fate {
            Fate::AskedToWait(after) => Fate::AskedToWait(*after),
            Fate::Cancelled => Fate::Cancelled,
            _ => Fate::Requeued,
        };
        match (conclusion, ids) {
            (
                Conclusion::Settle(Fate::Failed { death, .. } | Fate::Rejected(death)),
                [_, _, ..],
            ) => {
                let (jobs, error) = (ids.len(), death.error);
                warn!(jobs, error, "the batch failed, so its halves run by themselves");
                vec![RunResult::Split; jobs]
            }
            (failure @ Conclusion::Settle(Fate::Failed { .. } | Fate::Rejected(_)), &[id]) => {
                vec![self.note_conclusion(id, None, failure)]
            }
            (Conclusion::Settle(fate), _) => {
                let result = |&id: &JobId| {
                    let is_cancelled =
                        |id| self.jobs.get(id).is_some_and(|it| self.is_cancelled(&it.runnable));
                    if matches!(fate, Fate::Cancelled) && !is_cancelled(&id) {
                        return RunResult::Repeat;
                    }
                    self.note_conclusion(id, None, Conclusion::Settle(fate_of_each(&fate)))
                };
                ids.iter().map(result).collect()
            }
            (repeat, _) => {
                let result = ids.first().map(|&first| self.note_conclusion(first, None, repeat));
                vec![result.unwrap_or(RunResult::Repeat); ids.len()]
            }
        }
    }

    /// The other jobs of a batch that is stopped run again, and spend no attempt.
    pub(super) fn stop_cancelled_batches(&mut self) {
        let is_cancelled = |(id, result): &(JobId, Option<RunResult>)| {
            result.is_none() && self.jobs.get(id).is_some_and(|it| self.is_cancelled(&it.runnable))
        };
        let stopped = self.batches.iter().filter(|(_, batch)| batch.jobs.iter().any(is_cancelled));
        for first in stopped.map(|(&first, _)| first).collect::<Vec<_>>() {
            if let Some((run, _)) = self.runs.get_mut(&first) {
                run.interrupt(Interruption::Cancel, self.now, None);
            }
        }
    }

    fn order_acks(&mut self, ids: &[JobId]) {
        let sends_without_record = |id: &&JobId| {
            self.jobs.get(id).is_some_and(|job| {
                matches!(&job.fate, Some(Fate::Done(outputs)) if outputs.has_messages())
                    && !job.runnable.claim.records.find_duplicates
            })
        };
        let Some(&first) = ids.iter().find(sends_without_record) else { return };
        let (sender, receiver) = watch::channel(false);
        for &id in ids {
            let job = self.jobs.get_mut(&id).filter(|job| matches!(job.fate, Some(Fate::Done(_))));
            job.into_iter().for_each(|job| job.turn = Some(AckTurn::Later(receiver.clone())));
        }
        self.jobs.entry(first).and_modify(|job| job.turn = Some(AckTurn::First(sender)));
    }

    pub(super) fn settle_in_turn(&self, job: JobId, received: Received, fate: Fate, turn: AckTurn) {
        let (shared, events) = (self.shared.clone(), self.events.clone());
        tokio::spawn(async move {
            let set_aside = || drop(events.send(Event::HeldUp { job }));
            match turn {
                AckTurn::First(others) => {
                    others.send_replace(settle(&shared, received, fate, &set_aside).await);
                }
                AckTurn::Later(mut first) => {
                    if timeout(HOLD_AFTER, first.changed()).await.is_err() {
                        set_aside();
                    }
                    let is_sent = first.wait_for(|is_acked| *is_acked).await.is_ok();
                    let fate = if is_sent { fate } else { Fate::Requeued };
                    settle(&shared, received, fate, &set_aside).await;
                }
            }
            let _ = events.send(Event::Settled { job });
        });
    }
}
