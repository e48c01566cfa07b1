//! The rules for batches, debounce, `on_dead` and schedules, and what they cannot be combined with.

use std::iter::successors;
use std::time::Duration;

use jiff::Timestamp;

use super::validate::{Checked, plain_name, require, within};
use super::{
    CommitMode, Config, Expiry, JobConfig, Locking, Period, Prefetch, ScheduleConfig, parse_expiry,
};
use crate::job::MAX_DELAY;

/// One Redis command names all jobs of a batch.
const LARGEST_BATCH: usize = 1000;
/// The step of the broker's delay queues, in which a debounced job waits.
const MIN_QUIET: Period = Period(Duration::from_millis(100));

impl Config {
    pub(super) fn validate_composition(&self) -> Checked {
        for (name, job) in &self.jobs {
            self.validate_batch(name, job)?;
            validate_debounce(name, job)?;
            self.validate_hook(name, job)?;
        }
        self.schedules.iter().try_for_each(|(name, it)| self.validate_schedule(name, it))
    }

    fn validate_batch(&self, name: &str, job: &JobConfig) -> Checked {
        let (Some(batch), key) = (job.batch, || format!("jobs.{name}.batch")) else {
            return Ok(());
        };
        within(key() + ".size", batch.size, 1..=LARGEST_BATCH)?;
        within(key() + ".wait", batch.wait, Period::default()..=Period::seconds(60))?;
        let is_framework =
            |word: &String| ["leasehold.celery", "leasehold.dramatiq"].contains(&&**word);
        let prefetch = self.queues[&job.queue].prefetch;
        for (is_wrong, problem) in [
            (
                job.database.is_some(),
                "a job with a database has a claim and a transaction of its own; remove `batch` or `database`",
            ),
            (
                job.locking == Locking::Optimistic,
                "a batch holds the keys of all its jobs, and an optimistic job holds none; remove `batch` or `locking`",
            ),
            (
                job.commit == CommitMode::Grouped,
                "the jobs of a batch commit together already; write commit = \"each\"",
            ),
            (
                !job.is_given_payload(),
                "a batch is one document of many jobs, and has no body; give the handler input = \"job\"",
            ),
            (
                job.handler.iter().flat_map(|handler| &handler.command).any(is_framework),
                "Celery's tasks and Dramatiq's actors take one job at a time; use leasehold.serve for this job",
            ),
            (
                matches!(prefetch, Prefetch::Fixed(size) if usize::from(size) < batch.size),
                "it could never fill, as its queue's `prefetch` is less than its `size`; raise that",
            ),
            (
                *batch.wait >= job.max_wait(),
                "its jobs would be deferred while they wait for it; make `wait` less than `max_wait`",
            ),
        ] {
            require(!is_wrong, key(), problem)?;
        }
        Ok(())
    }

    fn validate_hook(&self, name: &str, job: &JobConfig) -> Checked {
        let (Some(hook), key) = (&job.on_dead, format!("jobs.{name}.on_dead")) else {
            return Ok(());
        };
        require(self.jobs.contains_key(hook), &key, format!("no job is named {hook:?}"))?;
        let hooks = successors(Some(hook), |hook| self.jobs.get(*hook)?.on_dead.as_ref());
        require(
            hooks.take(self.jobs.len()).all(|hook| hook != name),
            key,
            "leads back to this job, so its death could call it without end; leave the last hook without `on_dead`",
        )
    }

    fn validate_schedule(&self, name: &str, schedule: &ScheduleConfig) -> Checked {
        let (key, job) = (format!("schedules.{name}"), &schedule.job);
        plain_name(&key, name)?;
        require(
            self.jobs.contains_key(job),
            key.clone() + ".job",
            format!("no job is named {job:?}"),
        )?;
        // One that has had its last time must not keep a daemon from starting.
        let has_a_time = schedule.next_after(Timestamp::UNIX_EPOCH).is_some();
        require(has_a_time, key + ".cron", "no day has such a time")
    }
}

fn validate_debounce(name: &str, job: &JobConfig) -> Checked {
    let Some(debounce) = &job.debounce else { return Ok(()) };
    let key = |field: &str| format!("jobs.{name}.debounce.{field}");
    within(key("quiet"), debounce.quiet, MIN_QUIET..=Period(MAX_DELAY))?;
    within(key("at_most"), debounce.at_most, debounce.quiet..=Period(MAX_DELAY))?;
    let is_single = debounce.key.as_ref().is_none_or(|key| key.wildcards() == 0);
    require(is_single, key("key"), "cannot have a wildcard")?;
    let id = job.id.as_ref().map(ToString::to_string);
    require(
        id.is_none() || id != debounce.key.as_ref().map(ToString::to_string),
        key("key"),
        "is also the job's `id`, so after one run each later job would be a duplicate; remove `id`",
    )?;
    let expires = job.expires.as_ref().filter(|expires| expires.is_constant());
    let life = expires.and_then(|expires| parse_expiry(&expires.to_string()).ok());
    require(
        !matches!(life, Some(Expiry::After(life)) if life <= debounce.quiet),
        key("quiet"),
        "every job would expire while it waits; make it less than `expires`",
    )
}
