//! Validates the keys of one job, and those of `[defaults]`.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::handler::validate_handler;
use super::require::{
    CONCURRENCY, LEASE_RANGE, MAX_AMQP_STRING, NONZERO_TIME, ValidationResult, require,
    require_amqp_name, require_plain_name, require_range,
};
use crate::config::handler::HandlerChoice;
use crate::config::{
    CommitMode, Config, ConfigError, Expiry, JobConfig, Locking, LocksConfig, Period, parse_expiry,
    parse_time,
};
use crate::job::{MAX_DELAY, Template};

const DELAY: RangeInclusive<Period> = Period(Duration::ZERO)..=Period(MAX_DELAY);
/// Each former name costs every job one more record to look for and to write.
const MAX_FORMER_NAMES: usize = 16;
pub(super) const NO_WILDCARD_MESSAGE: &str =
    "cannot have a wildcard; name one value, as in \"${payload.items[0]}\"";

impl Config {
    pub(in crate::config) fn validate_defaults(&self, mut defaults: JobConfig) -> ValidationResult {
        // The config's own `locks` are validated elsewhere, so that a mistake there names that key.
        defaults.fill_dependent_defaults(&LocksConfig::default(), &self.handlers);
        validate_settings("defaults", &defaults)
    }
}

pub(super) fn validate_job(name: &str, job: &JobConfig) -> ValidationResult {
    let key = |field: &str| format!("jobs.{name}.{field}");
    require_plain_name(format!("jobs.{name}"), name)?;
    require(
        !job.queue.is_empty(),
        key("queue"),
        "is missing; name a queue, here or in `defaults`",
    )?;
    let limits_nothing =
        job.limit.as_ref().is_some_and(|limit| limit.running.is_none() && limit.rate.is_none());
    require(!limits_nothing, key("limit"), "give `running`, `rate` or both")?;
    let is_few = job.formerly.len() <= MAX_FORMER_NAMES;
    require(is_few, key("formerly"), format!("give at most {MAX_FORMER_NAMES} names"))?;
    for former in job.formerly.iter() {
        require_plain_name(key("formerly"), &former.job)?;
        let is_own = former.job == name && former.queue_of(&job.queue) == job.queue;
        require(
            !is_own,
            key("formerly"),
            "names this job itself; write NAME@QUEUE for a former queue",
        )?;
    }
    validate_settings(&format!("jobs.{name}"), job)
}

/// Validates the keys that a job and `[defaults]` have in common.
fn validate_settings(section: &str, job: &JobConfig) -> ValidationResult {
    let key = |field: &str| format!("{section}.{field}");
    require_range(key("concurrency"), job.concurrency, CONCURRENCY)?;
    require_range(key("history"), job.history, 0..=10_000)?;
    require_range(key("timeout"), job.timeout, NONZERO_TIME)?;
    require_range(key("lease"), Period(job.lease()), LEASE_RANGE)?;
    require_range(key("max_wait"), Period(job.max_wait()), NONZERO_TIME)?;
    require_range(key("retry.attempts"), job.retry.attempts, 1..=1_000_000)?;
    require_range(key("retry.delay"), job.retry.delay, DELAY)?;
    require_range(key("retry.max_delay"), job.retry.max_delay, DELAY)?;
    require(
        job.commit == CommitMode::Each || job.locking == Locking::Lease,
        key("commit"),
        "a group keeps its keys from job to job, and an optimistic job holds none; remove `commit` or `locking`",
    )?;
    if let Some(id) = &job.id {
        require(
            !id.has_wildcard(),
            key("id"),
            "a job has one id, so its template cannot have a wildcard",
        )?;
        require(
            !id.is_constant(),
            key("id"),
            "would be the same for every job; take it from the message, as in \"${payload.id}\"",
        )?;
    }
    if let Some(limit) = &job.limit {
        require_range(key("limit.running"), limit.running, 1..=1_000_000)?;
        let single = limit.key.as_ref().is_none_or(|key| !key.has_wildcard());
        require(single, key("limit.key"), NO_WILDCARD_MESSAGE)?;
    }
    for exchange in job.publish_to.iter() {
        require(!exchange.is_empty(), key("publish_to"), "name an exchange")?;
        require_amqp_name(key("publish_to"), exchange, MAX_AMQP_STRING)?;
    }
    validate_time(key("run_at"), &job.run_at, |text| parse_time(text).map(drop))?;
    validate_time(key("expires"), &job.expires, |text| match parse_expiry(text)? {
        Expiry::At(_) if text.trim().parse::<f64>().is_ok() => {
            Err("a number would be Unix seconds; give a duration its unit, as in \"30s\""
                .to_owned())
        }
        _ => Ok(()),
    })?;
    match &job.handler_choice {
        Some(HandlerChoice::Own(handler)) => validate_handler(&key("handler"), handler),
        // The message does not quote the value, which may be a command or a URL with a secret in it.
        // `job.handler` is set only if the name was found.
        Some(HandlerChoice::Named(_)) => require(
            job.handler.is_some(),
            key("handler"),
            "must be a table of keys, or the NAME of a [handlers.NAME] section, and no section has this name",
        ),
        None => Ok(()),
    }
}

fn validate_time(
    key: String,
    template: &Option<Template>,
    check: fn(&str) -> Result<(), String>,
) -> ValidationResult {
    let Some(template) = template else { return Ok(()) };
    require(!template.has_wildcard(), &key, NO_WILDCARD_MESSAGE)?;
    if template.is_constant() {
        check(&template.to_string()).map_err(|problem| ConfigError::at(key, problem))?;
    }
    Ok(())
}
