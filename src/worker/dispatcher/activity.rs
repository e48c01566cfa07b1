//! Showing what the dispatcher holds: in gauges, in the replica's report, and when asked.

use std::cmp::Reverse;

use super::state::Dispatcher;
use crate::store::{Answer, HeldJob, LocalLine, RunningJob, Subject, WaitingJob};
use crate::worker::shared::Activity;

/// A report names at most so many running jobs and so many lines, and so many jobs of each line.
const MAX_RUNNING: usize = 200;
const MAX_LINES: usize = 20;
const MAX_OF_A_LINE: usize = 20;

impl Dispatcher {
    pub(super) fn set_gauges(&self) {
        for (job_type, (running, waiting)) in self.shared.types.iter().zip(self.admission.counts())
        {
            job_type.metrics.running.set(running as i64);
            job_type.metrics.waiting.set(waiting as i64);
        }
        let of_sequencers = self.shared.sequencers.iter().map(|it| it.held_bytes());
        let held_bytes = self.admission.held_bytes() + of_sequencers.sum::<usize>();
        self.shared.metrics.held_bytes.set(held_bytes as i64);
    }

    pub(super) fn note_activity(&self) {
        let last_start = self.runs.values().map(|(run, _)| run.started).max();
        *self.shared.activity.lock() = Activity {
            running: self.oldest_runs(),
            lines: self.longest_lines(|_| true, MAX_OF_A_LINE),
            youngest_run_ms: (self.now - last_start.unwrap_or(self.now)).as_millis() as u64,
        };
    }

    pub(super) fn answer(&self, subject: &Subject) -> Answer {
        match subject {
            Subject::Job(label) => Answer { jobs: self.jobs_labelled(label), lines: Vec::new() },
            Subject::Line(name) => Answer {
                jobs: Vec::new(),
                lines: self.longest_lines(|lock| lock == name, usize::MAX),
            },
        }
    }

    fn jobs_labelled(&self, label: &str) -> Vec<HeldJob> {
        let jobs = self.jobs.iter().filter(|(_, job)| job.runnable.claim.label == label);
        let held = jobs.take(MAX_OF_A_LINE).map(|(id, job)| {
            let batch = self.batches.iter().find(|(_, it)| it.jobs.iter().any(|(of, _)| of == id));
            let leader = batch.map_or(id, |(first, _)| first);
            let (claim, started) =
                (&job.runnable.claim, self.runs.get(leader).map(|(run, _)| run.started));
            HeldJob {
                // One that has a fate has run, and is being committed.
                is_running: started.is_some() || job.fate.is_some(),
                attempt: job.received.attempts + 1,
                age_ms: (self.now - started.unwrap_or(job.arrived)).as_millis() as u64,
                writes: claim.keys.write().to_vec(),
                reads: claim.keys.read().to_vec(),
                limit: claim.limit.as_ref().map(|limit| limit.key.clone()),
            }
        });
        held.collect()
    }

    fn oldest_runs(&self) -> Vec<RunningJob> {
        let mut runs: Vec<_> = self.runs.iter().map(|(id, (run, _))| (run.started, id)).collect();
        runs.sort_unstable();
        let describe = |(started, id)| {
            let job = self.jobs.get(id)?;
            Some(RunningJob {
                job: self.shared.types[job.runnable.job_type].name.to_string(),
                id: job.runnable.id.to_string(),
                attempt: job.received.attempts + 1,
                age_ms: self.now.duration_since(started).as_millis() as u64,
            })
        };
        runs.into_iter().take(MAX_RUNNING).filter_map(describe).collect()
    }

    fn longest_lines(&self, is_wanted: impl Fn(&str) -> bool, most_jobs: usize) -> Vec<LocalLine> {
        let mut lines: Vec<_> =
            self.admission.lines().filter(|(lock, _)| is_wanted(lock)).collect();
        lines.sort_by_key(|(_, jobs)| Reverse(jobs.len()));
        let waiter = |lock: &str, id| {
            let job = self.jobs.get(&id)?;
            Some(WaitingJob {
                job: self.shared.types[job.runnable.job_type].name.to_string(),
                id: job.runnable.id.to_string(),
                writes: job.runnable.claim.write_locks().any(|written| written == lock),
                age_ms: (self.now - job.arrived).as_millis() as u64,
            })
        };
        let lines = lines.into_iter().take(MAX_LINES).map(|(lock, jobs)| LocalLine {
            lock: lock.to_owned(),
            count: jobs.len(),
            first: jobs.take(most_jobs).filter_map(|id| waiter(lock, id)).collect(),
        });
        lines.collect()
    }
}
