//! Validates the keys that refer to other keys: `database`, `batch`, `debounce`, `on_dead` and schedules.

use std::iter::successors;
use std::time::Duration;

use jiff::Timestamp;

use super::require::{ValidationResult, require, require_plain_name, require_range};
use crate::config::{
    CommitMode, Config, Expiry, JobConfig, Locking, Period, Prefetch, ScheduleConfig, parse_expiry,
};
use crate::job::MAX_DELAY;

/// A batch is limited because a single Redis command names all of its jobs.
const MAX_BATCH_SIZE: usize = 1000;
/// A debounced job waits in the broker's delay queues, which have no finer step than this.
const MIN_QUIET: Period = Period(Duration::from_millis(100));

impl Config {
    pub(super) fn validate_combinations(&self) -> ValidationResult {
        for (name, job) in &self.jobs {
            self.validate_batch(name, job)?;
            validate_debounce(name, job)?;
            self.validate_on_dead(name, job)?;
        }
        self.schedules
            .iter()
            .try_for_each(|(name, schedule)| self.validate_schedule(name, schedule))
    }

    pub(super) fn validate_use_of_database(&self, name: &str, job: &JobConfig) -> ValidationResult {
        let Some(database) = &job.database else { return Ok(()) };
        // No message quotes the value of `database`, as it may be a URL with a password in it.
        let rules = [
            (
                self.databases.contains_key(database),
                "database",
                "must be the NAME of a [databases.NAME] section, and no section has this name",
            ),
            (
                job.id.is_some(),
                "id",
                "is missing, and a job with a database commits once for each id; take it from the message, as in \"${payload.id}\" or \"${properties.message_id}\"",
            ),
            (
                // Celery counts a task's tries in the header `retries`.
                job.id.as_ref().is_none_or(|id| !id.to_string().contains(".retries")),
                "id",
                "counts a task's retries, so each try of one task could commit in the database; use the task's id alone",
            ),
            (
                !job.remember().is_zero(),
                "remember",
                "must be more than 0s, as a producer's duplicate of a job with a database would commit again",
            ),
            (
                job.locking == Locking::Lease,
                "locking",
                "optimistic jobs run side by side, so in a database each would void the other's claim; remove `locking`",
            ),
            (
                job.commit == CommitMode::Each,
                "commit",
                "a job with a database commits in a transaction of its own, so it cannot be grouped; remove `commit`",
            ),
        ];
        for (holds, field, problem) in rules {
            require(holds, format_args!("jobs.{name}.{field}"), problem)?;
        }
        Ok(())
    }

    fn validate_batch(&self, name: &str, job: &JobConfig) -> ValidationResult {
        let Some(batch) = job.batch else { return Ok(()) };
        let key = format!("jobs.{name}.batch");
        require_range(format!("{key}.size"), batch.size, 1..=MAX_BATCH_SIZE)?;
        require_range(format!("{key}.wait"), batch.wait, Period::default()..=Period::seconds(60))?;
        let prefetch = self.queues[&job.queue].prefetch;
        for (is_wrong, problem) in [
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
                job.task_format.is_some(),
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
            require(!is_wrong, &key, problem)?;
        }
        Ok(())
    }

    /// `on_dead` names a *hook*: the job that is enqueued when this one becomes a dead letter.
    fn validate_on_dead(&self, name: &str, job: &JobConfig) -> ValidationResult {
        let Some(hook) = &job.on_dead else { return Ok(()) };
        let key = format!("jobs.{name}.on_dead");
        require(self.jobs.contains_key(hook), &key, format!("no job is named {hook:?}"))?;
        let hooks = successors(Some(hook), |hook| self.jobs.get(*hook)?.on_dead.as_ref());
        require(
            hooks.take(self.jobs.len()).all(|hook| hook != name),
            key,
            "leads back to this job, so its death could call it without end; leave the last hook without `on_dead`",
        )
    }

    fn validate_schedule(&self, name: &str, schedule: &ScheduleConfig) -> ValidationResult {
        let key = format!("schedules.{name}");
        let job = &schedule.job;
        require_plain_name(&key, name)?;
        require(
            self.jobs.contains_key(job),
            format!("{key}.job"),
            format!("no job is named {job:?}"),
        )?;
        // The search starts in 1970, as a schedule whose last time is past must not keep a daemon from
        // starting.
        let has_a_time = schedule.next_after(Timestamp::UNIX_EPOCH).is_some();
        require(has_a_time, key + ".cron", "no day has such a time")
    }
}

fn validate_debounce(name: &str, job: &JobConfig) -> ValidationResult {
    let Some(debounce) = &job.debounce else { return Ok(()) };
    let key = |field: &str| format!("jobs.{name}.debounce.{field}");
    require_range(key("quiet"), debounce.quiet, MIN_QUIET..=Period(MAX_DELAY))?;
    require_range(key("at_most"), debounce.at_most, debounce.quiet..=Period(MAX_DELAY))?;
    let is_single = debounce.key.as_ref().is_none_or(|key| !key.has_wildcard());
    require(is_single, key("key"), "cannot have a wildcard")?;
    let id = job.id.as_ref().map(ToString::to_string);
    require(
        id.is_none() || id != debounce.key.as_ref().map(ToString::to_string),
        key("key"),
        "is also the job's `id`, so after one run each later job would be a duplicate; remove `id`",
    )?;
    let expires = job.expires.as_ref().filter(|expires| expires.is_constant());
    let lifetime = expires.and_then(|expires| parse_expiry(&expires.to_string()).ok());
    require(
        !matches!(lifetime, Some(Expiry::After(lifetime)) if lifetime <= debounce.quiet),
        key("quiet"),
        "every job would expire while it waits; make it less than `expires`",
    )
}
