//! Showing what the dispatcher holds: in gauges, in the replica's report, and when the operator asks.

use std::cmp::Reverse;

use tokio::time::Instant;

use super::state::Dispatcher;
use crate::admission::TenantLoad;
use crate::store::{
    HeldJob, LocalLine, QuestionSubject, ReplicaAnswer, RunningJob, TenantReport, WaitingJob,
};
use crate::worker::shared::Activity;

/// A report names at most this many running jobs, this many lines, and this many jobs of each line.
const MAX_RUNNING: usize = 200;
const MAX_LINES: usize = 20;
const MAX_JOBS_OF_A_LINE: usize = 20;
/// A report names at most this many tenants of each queue.
const MAX_TENANTS: usize = 20;

impl Dispatcher {
    pub(super) fn set_gauges(&self) {
        for (job_type, (running, waiting)) in self.shared.types.iter().zip(self.admission.counts())
        {
            job_type.metrics.running.set(running as i64);
            job_type.metrics.waiting.set(waiting as i64);
        }
        let of_sequencers = self.shared.sequencers.iter().map(|status| status.held_bytes());
        let held_bytes = self.admission.held_bytes() + of_sequencers.sum::<usize>();
        self.shared.metrics.held_bytes.set(held_bytes as i64);
    }

    /// Leaves a summary of the running jobs and of the lines where the task that sends the report reads it, and sets
    /// the gauges that take a look at every job.
    pub(super) fn note_activity(&self) {
        let mut tenants = Vec::new();
        for (queue, name) in self.shared.queues.iter().enumerate() {
            let (usable, metrics) =
                (self.admission.usable_slots(queue), &self.shared.metrics.queues[name]);
            metrics.usable_slots_for_held.set(usable.held as i64);
            metrics.usable_slots_for_ready.set(usable.ready as i64);
            let busiest = self.admission.busiest_tenants(queue, MAX_TENANTS).into_iter();
            tenants.extend(busiest.map(|TenantLoad { tenant, running, held, set_aside }| {
                TenantReport {
                    queue: name.clone(),
                    tenant: tenant.to_string(),
                    running,
                    held,
                    set_aside,
                }
            }));
        }
        let last_start = self.calls.values().map(|call| call.handler.started).max();
        *self.shared.activity.lock() = Activity {
            running: self.oldest_calls(),
            lines: self.longest_lines(|_| true, MAX_JOBS_OF_A_LINE),
            tenants,
            youngest_run_ms: self.milliseconds_since(last_start.unwrap_or(self.now)),
        };
    }

    /// Answers the operator's question about one job or one lock.
    pub(super) fn answer(&self, subject: &QuestionSubject) -> ReplicaAnswer {
        match subject {
            QuestionSubject::Job(label) => {
                ReplicaAnswer { jobs: self.jobs_labelled(label), lines: Vec::new() }
            }
            QuestionSubject::Line(name) => ReplicaAnswer {
                jobs: Vec::new(),
                lines: self.longest_lines(|lock| lock == name, usize::MAX),
            },
        }
    }

    fn milliseconds_since(&self, time: Instant) -> u64 {
        (self.now - time).as_millis() as u64
    }

    /// Describes the jobs with this *label*, which is a job's name and its id.
    fn jobs_labelled(&self, label: &str) -> Vec<HeldJob> {
        let jobs =
            self.jobs.iter().filter(|(_, job)| job.request.cancel_labels().any(|it| it == label));
        let held = jobs.take(MAX_JOBS_OF_A_LINE).map(|(id, job)| {
            let call = self.calls.values().find(|call| call.jobs.contains(id));
            let started = call.map(|call| call.handler.started);
            HeldJob {
                label: job.request.label.clone(),
                // A job that has an outcome has run, and is being committed.
                is_running: started.is_some() || job.outcome.is_some(),
                attempt: job.spent_attempts + 1,
                age_ms: self.milliseconds_since(started.unwrap_or(job.arrived)),
                progress: call.and_then(|call| call.handler.status.progress()),
                writes: job.request.keys.write().to_vec(),
                reads: job.request.keys.read().to_vec(),
                limit: job.request.limit.as_ref().map(|limit| limit.key.clone()),
            }
        });
        held.collect()
    }

    /// Describes each of the calls that have been running for longest by its first job.
    fn oldest_calls(&self) -> Vec<RunningJob> {
        let mut calls: Vec<_> =
            self.calls.iter().map(|(&id, call)| (call.handler.started, id)).collect();
        calls.sort_unstable();
        // A call is kept under the `JobId` of its first job.
        let describe = |(started, id)| {
            let job = self.jobs.get(id).ok()?;
            Some(RunningJob {
                job: job.name()?.to_owned(),
                id: job.id.as_deref()?.to_owned(),
                attempt: job.spent_attempts + 1,
                age_ms: self.milliseconds_since(started),
                progress: self.calls.get(id).ok()?.handler.status.progress(),
            })
        };
        calls.into_iter().take(MAX_RUNNING).filter_map(describe).collect()
    }

    fn longest_lines(&self, is_wanted: impl Fn(&str) -> bool, max_jobs: usize) -> Vec<LocalLine> {
        let mut lines: Vec<_> =
            self.admission.lines().filter(|(lock, _)| is_wanted(lock)).collect();
        lines.sort_by_key(|(_, jobs)| Reverse(jobs.len()));
        let describe = |lock: &str, id| {
            let job = self.jobs.get(id).ok()?;
            Some(WaitingJob {
                job: job.name()?.to_owned(),
                id: job.id.as_deref()?.to_owned(),
                writes: job.request.write_locks().any(|written| written == lock),
                age_ms: self.milliseconds_since(job.arrived),
            })
        };
        let lines = lines.into_iter().take(MAX_LINES).map(|(lock, jobs)| LocalLine {
            lock: lock.to_owned(),
            count: jobs.len(),
            first: jobs.take(max_jobs).filter_map(|id| describe(lock, id)).collect(),
        });
        lines.collect()
    }
}
