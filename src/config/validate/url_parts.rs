//! Refuses the parts of a URL that no connection would use.
//!
//! To start obeying such a part would be unsafe: a fleet that has run with `?db=3` has its locks, state
//! and records in database 0. No message repeats a value of the URL, as any of them may be a secret.

use super::require::{ValidationResult, require};
use crate::config::secret::AMQP_PARAMETERS;
use crate::config::{Config, ConfigError, RedisConfig, SecretUrl};

impl Config {
    pub(super) fn validate_url_parts(&self) -> ValidationResult {
        let amqp = &self.amqp;
        check_parts("amqp", &amqp.url, &AMQP_PARAMETERS)?;
        let vhost =
            |url: &SecretUrl| Some(url.path()).filter(|path| !path.is_empty() && path != "/");
        require(
            all_equal(&amqp.url, vhost),
            "amqp.url",
            "the URLs are nodes of one cluster, so give each the same vhost",
        )?;
        if let Some(url) = &amqp.management_url {
            check_fragment("amqp.management_url", url)?;
            require(
                url.username().is_some() || url.password().is_none(),
                "amqp.management_url",
                "a password with no user would be ignored; write USER:PASSWORD@host, or remove it to use the login of amqp.url",
            )?;
        }
        if let Some(redis) = &self.redis {
            check_redis(redis)?;
        }
        // An HTTP handler is sent its URL's parameters, so only a fragment would be lost.
        let named =
            self.handlers.iter().map(|(name, handler)| (format!("handlers.{name}"), handler));
        let of_jobs = (self.jobs.iter())
            .filter_map(|(name, job)| Some((job.handler_section(name), job.handler.as_ref()?)));
        for (section, handler) in named.chain(of_jobs) {
            if let Some(url) = &handler.url {
                check_fragment(&format!("{section}.url"), url)?;
            }
        }
        Ok(())
    }
}

fn check_redis(redis: &RedisConfig) -> ValidationResult {
    check_parts("redis", &redis.url, &[])?;
    let has_password = redis.password.is_some() || redis.password_file.is_some();
    check_redis_user("redis", &redis.url, has_password)?;
    require(
        all_equal(&redis.url, database_number),
        "redis.url",
        "the URLs are nodes of one Redis, so give each the number of the database that has the data",
    )?;
    let Some(sentinel) = &redis.sentinel else { return Ok(()) };
    require(
        redis.url.len() == 1,
        "redis.url",
        "with redis.sentinel, all but the first URL would be ignored; keep the first, and list the sentinels in redis.sentinel.url",
    )?;
    require(
        sentinel.url.iter().all(|url| matches!(url.path().as_str(), "" | "0")),
        "redis.sentinel.url",
        "a sentinel has no databases, so remove the path; the primary's name goes in redis.sentinel.name, and its database in redis.url",
    )?;
    check_parts("redis.sentinel", &sentinel.url, &[])?;
    let has_password = sentinel.password.is_some() || sentinel.password_file.is_some();
    check_redis_user("redis.sentinel", &sentinel.url, has_password)
}

fn database_number(url: &SecretUrl) -> u16 {
    url.path().parse().unwrap_or(0)
}

fn all_equal<T: PartialEq>(urls: &[SecretUrl], part: impl Fn(&SecretUrl) -> T) -> bool {
    urls.windows(2).all(|pair| part(&pair[0]) == part(&pair[1]))
}

/// Refuses a user's name without a password. The client would not log in, and so would be the user
/// `default`.
fn check_redis_user(section: &str, urls: &[SecretUrl], has_password: bool) -> ValidationResult {
    urls.iter().try_for_each(|url| {
        let is_default_user = url.username().is_none_or(|name| name == "default");
        require(
            is_default_user || has_password || url.password().is_some(),
            format_args!("{section}.url"),
            format_args!(
                "what stands before the @ is a user's name, which would be ignored without a password; write {}://:PASSWORD@host, set {section}.password, or remove the name",
                url.expose().scheme()
            ),
        )
    })
}

fn check_fragment(key: &str, url: &SecretUrl) -> ValidationResult {
    let problem = "the part from # on would be ignored; remove it, or write a # as %23";
    require(url.expose().fragment().is_none(), key, problem)
}

/// Refuses a fragment, and any parameter but the `known` ones, which the section's client reads.
fn check_parts(section: &str, urls: &[SecretUrl], known: &[&str]) -> ValidationResult {
    let key = format!("{section}.url");
    for url in urls {
        let mut seen = Vec::new();
        for (name, value) in url.expose().query_pairs() {
            if !known.contains(&&*name) {
                // A bare token after the ? is parsed as a name, and may be a secret.
                let is_plain = name.chars().all(|c| c.is_ascii_alphabetic() || c == '_');
                let is_name = is_plain && !value.trim_matches('=').is_empty();
                let shown = if is_name { &name } else { "***" };
                let fix = fix_for_parameter(section, url, &name, known);
                let problem = format!("the parameter {shown} would be ignored; {fix}");
                return Err(ConfigError::at(key, problem));
            }
            let problem = format!("the parameter {name} is given twice; keep one");
            require(!seen.contains(&name), &key, problem)?;
            seen.push(name);
        }
        check_fragment(&key, url)?;
    }
    Ok(())
}

fn fix_for_parameter(section: &str, url: &SecretUrl, name: &str, known: &[&str]) -> String {
    let name = name.to_lowercase();
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    let scheme = url.expose().scheme();
    if section == "redis" && matches!(name.as_str(), "db" | "database") {
        let used = database_number(url);
        format!(
            "if leasehold has run with this URL, its data is in database {used}, so remove the parameter and change nothing else; only for a new namespace, name the database in the path, as in {scheme}://host/NUMBER"
        )
    } else if has(&["pass", "auth"]) {
        format!("remove it, and set {section}.password")
    } else if has(&["user"]) {
        format!("remove it, and write {scheme}://USER:PASSWORD@host")
    } else if has(&["ssl", "tls", "cert", "keyfile", "verify"]) {
        let secure = if section == "amqp" { "amqps" } else { "rediss" };
        let section = section.trim_end_matches(".sentinel");
        format!("remove it; for TLS write {secure}://, and give the files in {section}.tls")
    } else if known.is_empty() {
        "remove it".to_owned()
    } else {
        format!("remove it, as this URL takes only {}", known.join(", "))
    }
}
