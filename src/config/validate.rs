//! The rules that the types alone do not keep.

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{
    Config, ConfigError, HandlerConfig, HandlerKind, Input, JobConfig, Period, QueueConfig,
    SecretUrl, Size, TlsConfig,
};
use crate::job::MAX_DELAY;

type Checked = Result<(), ConfigError>;

const CONCURRENCY: RangeInclusive<usize> = 1..=30_000;
pub(crate) const LEASE: RangeInclusive<Period> =
    Period(Duration::from_millis(200))..=Period::seconds(24 * 3600);
const DELAY: RangeInclusive<Period> = Period(Duration::ZERO)..=Period(MAX_DELAY);
const SOME_TIME: RangeInclusive<Period> = Period(Duration::from_millis(1))..=Period(MAX_DELAY);
/// The most that RabbitMQ and Redis can be set to carry.
const SOME_BYTES: RangeInclusive<Size> = Size(16)..=Size(512 << 20);
/// AMQP allows 255 bytes; this leaves room for the names derived from a queue's.
const QUEUE_NAME: usize = 230;
const SHORT_STRING: usize = 255;

fn require(holds: bool, key: impl Display, problem: impl Display) -> Checked {
    if holds { Ok(()) } else { Err(ConfigError::at(key, problem)) }
}

fn within<T: PartialOrd + Display>(
    key: impl Display,
    value: impl Into<Option<T>>,
    range: RangeInclusive<T>,
) -> Checked {
    let Some(value) = value.into() else { return Ok(()) };
    require(
        range.contains(&value),
        key,
        format!("must be from {} to {}, not {value}", range.start(), range.end()),
    )
}

/// Names stand in Redis keys, metric labels and headers.
fn plain_name(key: impl Display, name: &str) -> Checked {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/".contains(c));
    let problem = "the name must be 1 to 200 letters, digits and _ - . : /";
    require(plain && (1..=200).contains(&name.len()), key, problem)
}

fn amqp_name(key: impl Display, name: &str, longest: usize) -> Checked {
    let fits = name.len() <= longest && !name.contains(char::is_control);
    require(fits, key, format!("a name must be at most {longest} bytes, with no control character"))
}

fn server(section: &str, urls: &[SecretUrl], scheme: &str, tls: &TlsConfig) -> Checked {
    let (key, secure) = (format!("{section}.url"), format!("{scheme}s"));
    require(!urls.is_empty(), &key, "give at least one URL")?;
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
    let paired = tls.cert_file.is_some() == tls.key_file.is_some();
    require(paired, format!("{section}.tls"), "give both cert_file and key_file, or neither")
}

impl Config {
    pub(super) fn validate(&self) -> Checked {
        plain_name("namespace", &self.namespace)?;
        self.validate_servers()?;
        within("pool.concurrency", self.pool.concurrency, CONCURRENCY)?;
        within("locks.lease", self.locks.lease, LEASE)?;
        within("locks.max_wait", self.locks.max_wait, SOME_TIME)?;

        let bounds = &self.bounds;
        for (name, size) in [
            ("body", bounds.body),
            ("reply", bounds.reply),
            ("state", bounds.state),
            ("key_length", bounds.key_length),
        ] {
            within(format!("bounds.{name}"), size, SOME_BYTES)?;
        }
        within("bounds.held", bounds.held, Size(1024)..=Size(usize::MAX / 2 + 1))?;
        // One Redis command names up to three keys for each, and Lua passes at most 8,000 arguments.
        within("bounds.keys", bounds.keys, 1..=2500)?;

        let console = &self.console;
        let exposed = console.listen.is_some_and(|address| !address.ip().is_loopback());
        let guarded = console.token.is_some() || console.token_file.is_some();
        require(
            guarded || !exposed,
            "console.listen",
            "beyond loopback the console needs console.token or console.token_file",
        )?;
        let empty = console.token.as_ref().is_some_and(|token| token.expose().is_empty());
        require(!empty, "console.token", "cannot be empty")?;

        self.jobs.iter().try_for_each(|(name, job)| validate_job(name, job))?;
        self.queues.iter().try_for_each(|(name, queue)| self.validate_queue(name, queue))
    }

    fn validate_servers(&self) -> Checked {
        let amqp = &self.amqp;
        server("amqp", &amqp.url, "amqp", &amqp.tls)?;
        within("amqp.ack_timeout", amqp.ack_timeout, Period::seconds(1)..=Period(MAX_DELAY))?;
        for url in amqp.url.iter() {
            amqp_name("amqp.url", &url.path(), SHORT_STRING)?;
        }
        let Some(redis) = &self.redis else { return Ok(()) };
        server("redis", &redis.url, "redis", &redis.tls)?;
        let numbered = redis
            .url
            .iter()
            .map(SecretUrl::path)
            .all(|path| path.is_empty() || path.parse::<u16>().is_ok());
        require(numbered, "redis.url", "the path must be a database's number, or empty")?;
        redis.sentinel.as_ref().map_or(Ok(()), |sentinel| {
            server("redis.sentinel", &sentinel.url, "redis", &TlsConfig::default())
        })
    }

    fn validate_queue(&self, name: &str, queue: &QueueConfig) -> Checked {
        let key = format!("queues.{name}");
        amqp_name(&key, name, QUEUE_NAME)?;
        for binding in &queue.bindings {
            require(!binding.exchange.is_empty(), format!("{key}.bindings"), "name an exchange")?;
            amqp_name(format!("{key}.bindings"), &binding.exchange, SHORT_STRING)?;
            amqp_name(format!("{key}.bindings"), &binding.routing_key, SHORT_STRING)?;
        }
        for argument in queue.arguments.keys() {
            amqp_name(format!("{key}.arguments"), argument, SHORT_STRING)?;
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

        let mut takers = HashMap::new();
        for (job, config) in self.jobs_of(name) {
            let types =
                config.types.iter().map(Some).chain(config.types.is_empty().then_some(None));
            for kind in types {
                let Some(other) = takers.insert(kind, job).filter(|other| *other != job) else {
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

fn validate_job(name: &str, job: &JobConfig) -> Checked {
    let key = |field: &str| format!("jobs.{name}.{field}");
    plain_name(format!("jobs.{name}"), name)?;
    require(!job.queue.is_empty(), key("queue"), "name a queue")?;
    within(key("concurrency"), job.concurrency, CONCURRENCY)?;
    within(key("timeout"), job.timeout, SOME_TIME)?;
    within(key("lease"), Period(job.lease()), LEASE)?;
    within(key("max_wait"), Period(job.max_wait()), SOME_TIME)?;
    within(key("retry.attempts"), job.retry.attempts, 1..=1_000_000)?;
    within(key("retry.delay"), job.retry.delay, DELAY)?;
    within(key("retry.max_delay"), job.retry.max_delay, DELAY)?;
    let instant = job.state_expiry.is_some_and(|expiry| expiry.as_millis() == 0);
    require(
        !instant,
        key("state_expiry"),
        "must be at least 1ms; leave it out to keep state for good",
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
        require(
            limit.running.is_some() || limit.rate.is_some(),
            key("limit"),
            "give `running`, `rate` or both",
        )?;
        within(key("limit.running"), limit.running, 1..=1_000_000)?;
        let single = limit.key.as_ref().is_none_or(|key| key.wildcards() == 0);
        require(single, key("limit.key"), "cannot have a wildcard")?;
    }
    job.handler.as_ref().map_or(Ok(()), |handler| validate_handler(&key("handler"), handler))
}

fn validate_handler(section: &str, handler: &HandlerConfig) -> Checked {
    use HandlerKind::{Exec, Http, Process};
    let key = |field: &str| format!("{section}.{field}");
    let fields: [(&str, bool, &[HandlerKind]); 11] = [
        ("command", !handler.command.is_empty(), &[Process, Exec]),
        ("env", !handler.env.is_empty(), &[Process, Exec]),
        ("dir", handler.dir.is_some(), &[Process, Exec]),
        ("processes", handler.processes.is_some(), &[Process]),
        ("in_flight", handler.in_flight.is_some(), &[Process]),
        ("max_jobs", handler.max_jobs.is_some(), &[Process]),
        ("input", handler.input.is_some(), &[Exec, Http]),
        ("reject_on", handler.reject_on.is_some(), &[Exec, Http]),
        ("url", handler.url.is_some(), &[Http]),
        ("headers", !handler.headers.is_empty(), &[Http]),
        ("tls", handler.tls.is_some(), &[Http]),
    ];
    for (field, given, kinds) in fields {
        let problem = format!("does not apply to a handler of kind {:?}; remove it", handler.kind)
            .to_lowercase();
        require(!given || kinds.contains(&handler.kind), key(field), problem)?;
    }
    within(key("processes"), handler.processes, 1..=1024)?;
    within(key("in_flight"), handler.in_flight, CONCURRENCY)?;
    require(
        handler.max_jobs != Some(0),
        key("max_jobs"),
        "must be at least 1; leave it out to keep children for good",
    )?;
    for &code in handler.reject_on.iter().flatten() {
        within(key("reject_on"), code, if handler.kind == Http { 300..=599 } else { 1..=255 })?;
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
    server(section, handler.url.as_slice(), "http", &handler.tls.clone().unwrap_or_default())
}
