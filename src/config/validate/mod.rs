//! Validates a config that has been deserialized, for the rules that its types do not enforce.
//!
//! This file has the ranges, the names, and the rules for each section.

mod combinations;
mod silent_mistakes;
mod url_parts;

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::handler::HandlerChoice;
use super::{
    CommitMode, Config, ConfigError, DatabaseConfig, Expiry, HandlerConfig, HandlerKind, Input,
    JobConfig, Locking, LocksConfig, Period, QueueConfig, SEQUENCER_QUEUE_SUFFIXES, SecretUrl,
    Size, TlsConfig, parse_expiry, parse_time,
};
use crate::job::{MAX_DELAY, Template};

type ValidationResult = Result<(), ConfigError>;

const CONCURRENCY: RangeInclusive<usize> = 1..=30_000;
pub(crate) const LEASE_RANGE: RangeInclusive<Period> =
    Period(Duration::from_millis(200))..=Period::seconds(24 * 3600);
const DELAY: RangeInclusive<Period> = Period(Duration::ZERO)..=Period(MAX_DELAY);
const NONZERO_TIME: RangeInclusive<Period> = Period(Duration::from_millis(1))..=Period(MAX_DELAY);
/// The upper end is the most that RabbitMQ and Redis can be set to carry.
const BYTE_BOUND: RangeInclusive<Size> = Size(16)..=Size(512 << 20);
/// AMQP allows 255 bytes in a name. This limit leaves room for the names derived from a queue's.
const MAX_QUEUE_NAME: usize = 230;
/// Each former name costs every job one more record to look for and to write.
const MAX_FORMER_NAMES: usize = 16;
const MAX_AMQP_STRING: usize = 255;
const NO_WILDCARD_MESSAGE: &str =
    "cannot have a wildcard; name one value, as in \"${payload.items[0]}\"";

fn require(holds: bool, key: impl Display, problem: impl Display) -> ValidationResult {
    if holds { Ok(()) } else { Err(ConfigError::at(key, problem)) }
}

fn require_range<T: PartialOrd + Display>(
    key: impl Display,
    value: impl Into<Option<T>>,
    range: RangeInclusive<T>,
) -> ValidationResult {
    let Some(value) = value.into() else { return Ok(()) };
    require(
        range.contains(&value),
        key,
        format!("must be from {} to {}, not {value}", range.start(), range.end()),
    )
}

/// Refuses a name that is unfit for Redis keys, metric labels and headers.
fn require_plain_name(key: impl Display, name: &str) -> ValidationResult {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/".contains(c));
    let problem = "the name must be 1 to 200 letters, digits and _ - . : /";
    require(plain && (1..=200).contains(&name.len()), key, problem)
}

fn require_amqp_name(key: impl Display, name: &str, longest: usize) -> ValidationResult {
    let fits = name.len() <= longest && !name.contains(char::is_control);
    require(fits, key, format!("a name must be at most {longest} bytes, with no control character"))
}

fn validate_server(
    section: &str,
    urls: &[SecretUrl],
    scheme: &str,
    tls: &TlsConfig,
) -> ValidationResult {
    let (key, secure) = (format!("{section}.url"), format!("{scheme}s"));
    require(!urls.is_empty(), &key, format!("is missing; give one, as in \"{scheme}://host\""))?;
    for url in urls {
        let given = url.expose().scheme();
        require(
            given == scheme || given == secure,
            &key,
            format!("must start with {scheme}:// or {secure}://"),
        )?;
        let unused = given == scheme && *tls != TlsConfig::default();
        require(
            !unused,
            &key,
            format!("must start with {secure}://, or {section}.tls has no effect"),
        )?;
    }
    require_cert_with_key(section, tls)
}

fn require_cert_with_key(section: &str, tls: &TlsConfig) -> ValidationResult {
    let is_paired = tls.cert_file.is_some() == tls.key_file.is_some();
    require(is_paired, format!("{section}.tls"), "give both cert_file and key_file, or neither")
}

impl Config {
    pub(super) fn validate(&self) -> ValidationResult {
        // A YAML key with nothing after its colon takes its default. That is refused where the default would be unsafe,
        // as with `id` or `write`.
        self.validate_blank_keys()?;
        require_plain_name("namespace", &self.namespace)?;
        self.validate_servers()?;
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
        require_range("bounds.keys", bounds.keys, 1..=2500)?;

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
        )?;

        for (name, handler) in &self.handlers {
            let section = format!("handlers.{name}");
            require_plain_name(&section, name)?;
            validate_handler(&section, handler)?;
        }
        self.databases.iter().try_for_each(|(name, database)| validate_database(name, database))?;
        self.jobs.iter().try_for_each(|(name, job)| validate_job(name, job))?;
        self.jobs.iter().try_for_each(|(name, job)| self.validate_use_of_database(name, job))?;
        // These refuse, in turn: parts of a URL that no connection would use, databases whose names differ
        // only in case, misspelt prefixes in `state_expiry`, and bad uses of batches, debounce, `on_dead` and
        // schedules.
        self.validate_url_parts()?;
        self.validate_database_names()?;
        self.validate_expiry_prefixes()?;
        self.validate_combinations()?;
        self.queues.iter().try_for_each(|(name, queue)| self.validate_queue(name, queue))
    }

    pub(super) fn validate_defaults(&self, mut defaults: JobConfig) -> ValidationResult {
        // The config's own `locks` are validated elsewhere, so that a mistake there names that key.
        defaults.fill_dependent_defaults(&LocksConfig::default(), &self.handlers);
        validate_settings("defaults", &defaults)
    }

    fn validate_servers(&self) -> ValidationResult {
        let amqp = &self.amqp;
        validate_server("amqp", &amqp.url, "amqp", &amqp.tls)?;
        require_range(
            "amqp.ack_timeout",
            amqp.ack_timeout,
            Period::seconds(1)..=Period(MAX_DELAY),
        )?;
        for url in amqp.url.iter() {
            require_amqp_name("amqp.url", &url.path(), MAX_AMQP_STRING)?;
        }
        let is_http = |url: &SecretUrl| matches!(url.expose().scheme(), "http" | "https");
        require(
            amqp.management_url.iter().all(is_http),
            "amqp.management_url",
            "must start with http:// or https://",
        )?;
        let Some(redis) = &self.redis else { return Ok(()) };
        validate_server("redis", &redis.url, "redis", &redis.tls)?;
        let numbered = redis
            .url
            .iter()
            .map(SecretUrl::path)
            .all(|path| path.is_empty() || path.parse::<u16>().is_ok());
        require(numbered, "redis.url", "the path must be a database's number, or empty")?;
        let Some(sentinel) = &redis.sentinel else { return Ok(()) };
        validate_server("redis.sentinel", &sentinel.url, "redis", &TlsConfig::default())
    }

    fn validate_use_of_database(&self, name: &str, job: &JobConfig) -> ValidationResult {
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

    fn validate_queue(&self, name: &str, queue: &QueueConfig) -> ValidationResult {
        let key = format!("queues.{name}");
        require_amqp_name(&key, name, MAX_QUEUE_NAME)?;
        // A queue that is ordered or has a debounced job gets a sequencer, and further queues for that. No
        // suffix of theirs is longer than ".ordered".
        if queue.is_sequenced() {
            require_amqp_name(&key, name, MAX_QUEUE_NAME - ".ordered".len())?;
            for own in SEQUENCER_QUEUE_SUFFIXES.map(|suffix| format!("{name}.{suffix}")) {
                let problem = format!("it needs the name {own:?}, which another queue has");
                require(!self.queues.contains_key(&own), format!("{key}.ordered"), problem)?;
            }
        }
        for binding in &queue.bindings {
            require(!binding.exchange.is_empty(), format!("{key}.bindings"), "name an exchange")?;
            require_amqp_name(format!("{key}.bindings"), &binding.exchange, MAX_AMQP_STRING)?;
            require_amqp_name(format!("{key}.bindings"), &binding.routing_key, MAX_AMQP_STRING)?;
        }
        for argument in queue.arguments.keys() {
            require_amqp_name(format!("{key}.arguments"), argument, MAX_AMQP_STRING)?;
            require(
                argument != "x-queue-type",
                format!("{key}.arguments"),
                "give x-queue-type as `kind`",
            )?;
        }
        let used = self.jobs.is_empty() || self.jobs_of(name).next().is_some();
        require(
            used,
            &key,
            format!("no job has queue = {name:?}; correct the name, or remove this section"),
        )?;
        self.validate_message_types(name)
    }

    /// Each type of message in the queue `name` goes to one job. `None` stands for untyped messages.
    fn validate_message_types(&self, name: &str) -> ValidationResult {
        let mut jobs_by_type = HashMap::new();
        for (job, config) in self.jobs_of(name) {
            let types =
                config.types.iter().map(Some).chain(config.types.is_empty().then_some(None));
            for kind in types {
                let Some(other) = jobs_by_type.insert(kind, job).filter(|other| *other != job)
                else {
                    continue;
                };
                let taken = kind.map_or("every untyped message".to_owned(), |kind| {
                    format!("the type {kind:?}")
                });
                let problem = format!(
                    "jobs.{other} already takes {taken} of the queue {name:?}; give each job its own `type`"
                );
                return Err(ConfigError::at(format!("jobs.{job}.type"), problem));
            }
        }
        Ok(())
    }
}

fn validate_database(name: &str, database: &DatabaseConfig) -> ValidationResult {
    let (section, tls) = (format!("databases.{name}"), &database.tls);
    let key = format!("{section}.url");
    require_plain_name(&section, name)?;
    let is_postgres = matches!(database.url.expose().scheme(), "postgres" | "postgresql");
    require(is_postgres, &key, "must start with postgres:// or postgresql://")?;
    let mode = database.ssl_mode();
    let is_known =
        |mode| ["disable", "prefer", "require", "verify-ca", "verify-full"].contains(&mode);
    require(
        mode.as_deref().is_none_or(is_known),
        &key,
        "sslmode must be verify-full, verify-ca, require, prefer or disable",
    )?;
    require(
        mode.as_deref() != Some("disable") || *tls == TlsConfig::default(),
        &key,
        format!("has sslmode=disable, so {section}.tls has no effect"),
    )?;
    require_cert_with_key(&section, tls)
}

fn validate_job(name: &str, job: &JobConfig) -> ValidationResult {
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
            id.wildcards() == 0,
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
        let single = limit.key.as_ref().is_none_or(|key| key.wildcards() == 0);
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
    require(template.wildcards() == 0, &key, NO_WILDCARD_MESSAGE)?;
    if template.is_constant() {
        check(&template.to_string()).map_err(|problem| ConfigError::at(key, problem))?;
    }
    Ok(())
}

fn validate_handler(section: &str, handler: &HandlerConfig) -> ValidationResult {
    use HandlerKind::{Exec, Http, Process};
    let key = |field: &str| format!("{section}.{field}");
    let fields: [(&str, bool, &[HandlerKind]); 13] = [
        ("command", !handler.command.is_empty(), &[Process, Exec]),
        ("env", !handler.env.is_empty(), &[Process, Exec]),
        ("dir", handler.dir.is_some(), &[Process, Exec]),
        ("processes", handler.processes.is_some(), &[Process]),
        ("in_flight", handler.in_flight.is_some(), &[Process]),
        ("max_jobs", handler.max_jobs.is_some(), &[Process]),
        ("input", handler.input.is_some(), &[Exec, Http]),
        ("reject_on", handler.reject_on.is_some(), &[Exec, Http]),
        ("defer_on", handler.defer_on.is_some(), &[Exec, Http]),
        ("unavailable_on", handler.unavailable_on.is_some(), &[Exec, Http]),
        ("url", handler.url.is_some(), &[Http]),
        ("headers", !handler.headers.is_empty(), &[Http]),
        ("tls", handler.tls.is_some(), &[Http]),
    ];
    for (field, given, kinds) in fields {
        let problem = format!("does not apply to a handler of kind {:?}; remove it", handler.kind)
            .to_lowercase();
        require(!given || kinds.contains(&handler.kind), key(field), problem)?;
    }
    require_range(key("processes"), handler.processes, 1..=1024)?;
    require_range(key("in_flight"), handler.in_flight, CONCURRENCY)?;
    require(
        handler.max_jobs != Some(0),
        key("max_jobs"),
        "must be at least 1; leave it out to keep children for good",
    )?;
    let mut lists_by_code = HashMap::new();
    for (list, codes) in [
        ("reject_on", &handler.reject_on),
        ("defer_on", &handler.defer_on),
        ("unavailable_on", &handler.unavailable_on),
    ] {
        for &code in codes.iter().flatten() {
            require_range(key(list), code, if handler.kind == Http { 300..=599 } else { 1..=255 })?;
            let first = *lists_by_code.entry(code).or_insert(list);
            require(
                first == list,
                key(list),
                format!("{code} is also in {first}; keep it in one"),
            )?;
        }
    }
    if handler.kind != Http {
        let named = handler.command.first().is_some_and(|program| !program.is_empty());
        return require(
            named,
            key("command"),
            "give the program and its arguments, as in [\"python3\", \"handler.py\"]",
        );
    }
    require(
        handler.input != Some(Input::Argument),
        key("input"),
        "\"argument\" is for exec; write \"body\" or \"job\"",
    )?;
    validate_server(
        section,
        handler.url.as_slice(),
        "http",
        &handler.tls.clone().unwrap_or_default(),
    )
}
