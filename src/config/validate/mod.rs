//! Validates a config that has been deserialized, for the rules that its types do not enforce.

mod combinations;
mod expiry_prefixes;
mod handler;
mod job;
mod queue;
mod require;
mod servers;
mod url_parts;

use std::ops::RangeInclusive;

use super::{Config, ConfigError, Size};
use handler::validate_handler;
use job::validate_job;
pub(crate) use require::LEASE_RANGE;
pub(super) use require::MAX_CONCURRENCY;
use require::{
    CONCURRENCY, NONZERO_TIME, ValidationResult, require, require_plain_name, require_range,
};
use servers::validate_database;

/// The upper end is the most that RabbitMQ and Redis can be set to carry.
const BYTE_BOUND: RangeInclusive<Size> = Size(16)..=Size(512 << 20);

impl Config {
    pub(super) fn validate(&self) -> ValidationResult {
        require_plain_name("namespace", &self.namespace)?;
        self.validate_servers()?;
        self.validate_ranges()?;
        self.validate_console()?;
        for (name, handler) in &self.handlers {
            let section = format!("handlers.{name}");
            require_plain_name(&section, name)?;
            validate_handler(&section, handler)?;
        }
        self.databases.iter().try_for_each(|(name, database)| validate_database(name, database))?;
        self.jobs.iter().try_for_each(|(name, job)| validate_job(name, job))?;
        self.jobs.iter().try_for_each(|(name, job)| self.validate_use_of_database(name, job))?;
        self.validate_url_parts()?;
        self.validate_database_names()?;
        self.validate_expiry_prefixes()?;
        self.validate_combinations()?;
        self.queues.iter().try_for_each(|(name, queue)| self.validate_queue(name, queue))
    }

    /// Each warning names a key and says what to write. No warning holds a secret.
    pub(crate) fn warnings(&self) -> Vec<String> {
        self.expiry_prefix_warnings().into_iter().chain(self.small_pool_warning()).collect()
    }

    fn small_pool_warning(&self) -> Option<String> {
        let stated = self.jobs.iter().filter_map(|(name, job)| Some((job.stated_slots()?, name)));
        let (pool, (slots, job)) = (self.pool.slots(), stated.max()?);
        (slots > pool).then(|| {
            format!(
                "pool.concurrency: only {pool} jobs run at once, though the config of {job} allows {slots}; \
                 raise it, or leave it out"
            )
        })
    }

    fn validate_ranges(&self) -> ValidationResult {
        require_range("pool.concurrency", self.pool.concurrency, CONCURRENCY)?;
        require_range("locks.lease", self.locks.lease, LEASE_RANGE)?;
        require_range("locks.max_wait", self.locks.max_wait, NONZERO_TIME)?;

        let bounds = &self.bounds;
        for (name, size) in [
            ("body", bounds.body),
            ("reply", bounds.reply),
            ("state", bounds.state),
            ("key_length", bounds.key_length),
        ] {
            require_range(format!("bounds.{name}"), size, BYTE_BOUND)?;
        }
        // `held` bounds the bytes of all bodies in memory. Its upper limit only keeps sums of sizes from overflowing.
        require_range("bounds.held", bounds.held, Size(1024)..=Size(usize::MAX / 2 + 1))?;
        // A Redis command names up to three Redis keys for each of a job's keys, and Lua passes at most
        // 8,000 arguments.
        require_range("bounds.keys", bounds.keys, 1..=2500)
    }

    fn validate_console(&self) -> ValidationResult {
        let console = &self.console;
        let exposed = console.listen.is_some_and(|address| !address.ip().is_loopback());
        let has_token = console.token.is_some() || console.token_file.is_some();
        require(
            has_token || !exposed,
            "console.listen",
            "beyond loopback the console needs console.token or console.token_file",
        )?;
        let empty = console.token.as_ref().is_some_and(|token| token.expose().is_empty());
        require(
            !empty,
            "console.token",
            "cannot be empty; give a long random text, or remove the key",
        )
    }

    /// Refuses a blank YAML value for the config keys whose defaults would run jobs with no lock, no record or no
    /// order, or on other servers' data. A template engine leaves a key blank when its variable is
    /// unset.
    pub(super) fn validate_blank_keys(&self, blank_keys: &[String]) -> ValidationResult {
        const JOB_KEYS: [&str; 7] =
            ["type", "id", "write", "read", "remember", "database", "state_expiry"];
        let decides_safety = |key: &&String| {
            let (section, field) = key.rsplit_once('.').unwrap_or(("", key));
            match section.split_once('.').unwrap_or((section, "")) {
                ("", _) => field == "namespace",
                ("amqp" | "redis", "") => field == "url",
                ("defaults", "") => JOB_KEYS.contains(&field),
                ("jobs", job) => self.jobs.contains_key(job) && JOB_KEYS.contains(&field),
                ("queues", queue) => self.queues.contains_key(queue) && field == "ordered",
                _ => false,
            }
        };
        let Some(key) = blank_keys.iter().filter(decides_safety).min() else { return Ok(()) };
        Err(ConfigError::at(key, "has no value; give one, or remove the key"))
    }
}
