//! What is valid in a config, but does not do what its author is likely to think.
//!
//! What is ignored stays ignored. To start obeying `?db=3` would move a running fleet to an
//! empty database, without its locks, state and records.

use super::expiry::StateExpiry;
use super::secret::AMQP_PARAMETERS;
use super::{Config, SecretUrl};

/// Keys whose default changes what is locked or remembered, or where. Others are left blank on purpose.
const SELDOM_BLANK: [&str; 6] = ["namespace", "url", "type", "id", "write", "read"];

impl Config {
    /// Each names a key, and says what to write. None holds a secret.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let mut check = |section: &str, urls: &[SecretUrl], has_password: bool| {
            for problem in urls.iter().flat_map(|url| ignored_parts(section, url, has_password)) {
                let warning = format!("{section}.url: {problem}");
                if !warnings.contains(&warning) {
                    warnings.push(warning);
                }
            }
        };
        let amqp = &self.amqp;
        check("amqp", &amqp.url, amqp.password.is_some() || amqp.password_file.is_some());
        if let Some(redis) = &self.redis {
            check("redis", &redis.url, redis.password.is_some() || redis.password_file.is_some());
        }
        if let Some(sentinel) = self.redis.as_ref().and_then(|redis| redis.sentinel.as_ref()) {
            let has_password = sentinel.password.is_some() || sentinel.password_file.is_some();
            check("redis.sentinel", &sentinel.url, has_password);
        }
        for (name, database) in &self.databases {
            check(&format!("databases.{name}"), std::slice::from_ref(&database.url), false);
        }
        for (name, job) in &self.jobs {
            let url = job.handler.as_ref().and_then(|handler| handler.url.clone());
            check(&job.handler_section(name), url.as_slice(), false);
        }
        if self.redis.as_ref().is_some_and(|redis| redis.sentinel.is_some() && redis.url.len() > 1)
        {
            warnings.push("redis.url: with redis.sentinel, all but the first URL are ignored; list the sentinels in redis.sentinel.url".to_owned());
        }
        warnings.extend(self.unused_prefixes());
        let is_suspect =
            |key: &&String| key.rsplit('.').next().is_some_and(|name| SELDOM_BLANK.contains(&name));
        warnings.extend(self.blank.iter().filter(is_suspect).map(|key| {
            format!("{key}: has no value, so it counts as left out; give one, or remove the key")
        }));
        warnings
    }

    /// A prefix need not fit the job that has it, as it may come from `defaults`.
    fn unused_prefixes(&self) -> impl Iterator<Item = String> {
        let is_used = |prefix: &str| {
            self.jobs
                .values()
                .flat_map(|job| job.write.iter())
                .any(|key| key.may_start_with(prefix))
        };
        self.jobs.iter().flat_map(move |(name, job)| {
            let prefixes = job.state_expiry.iter().flat_map(StateExpiry::prefixes);
            prefixes.filter(move |prefix| !is_used(prefix)).map(move |prefix| {
                format!("jobs.{name}.state_expiry: no write key starts with {prefix:?}; give the text that a key begins with, as in \"session:\"")
            })
        })
    }
}

fn ignored_parts(section: &str, url: &SecretUrl, has_password: bool) -> Vec<String> {
    let (whole, mut problems) = (url.expose(), Vec::new());
    let is = |scheme| whole.scheme().starts_with(scheme);
    if is("redis") && url.username().is_some() && url.password().is_none() && !has_password {
        problems.push(format!(
            "what stands before the @ is a user's name, which is ignored without a password; write {}://:PASSWORD@host, or set {section}.password",
            whole.scheme()
        ));
    }
    if !is("http") {
        let is_used = |name: &str| {
            is("amqp") && AMQP_PARAMETERS.contains(&name) || is("postgres") && name == "sslmode"
        };
        let ignored = whole.query_pairs().filter(|(name, _)| !is_used(name));
        problems
            .extend(ignored.map(|(name, value)| ignored_parameter(section, url, &name, &value)));
    }
    if whole.fragment().is_some() {
        let effect = if is("amqp") { "makes every connection fail" } else { "is ignored" };
        problems.push(format!("the part from # on {effect}; remove it, or write a # as %23"));
    }
    problems
}

fn ignored_parameter(section: &str, url: &SecretUrl, name: &str, value: &str) -> String {
    let has = |words: &[&str]| words.iter().any(|word| name.to_lowercase().contains(word));
    let scheme = match section {
        "amqp" => "amqp",
        _ if section.starts_with("databases.") => "postgres",
        _ => "redis",
    };
    let fix = if scheme == "redis" && matches!(name, "db" | "database") {
        let used = url.path().parse::<u16>().unwrap_or(0);
        format!(
            "database {used} is used; remove it to stay there, or name a database in the path, as in redis://host/3, once the data is in it"
        )
    } else if has(&["pass", "auth"]) {
        format!("set {section}.password instead")
    } else if has(&["user"]) {
        format!("write {scheme}://USER:PASSWORD@host instead")
    } else if scheme == "postgres" && has(&["ssl"]) {
        format!("for TLS write sslmode=verify-full, and give the files in {section}.tls")
    } else if scheme == "postgres" {
        "remove it; the only parameter that counts is sslmode".to_owned()
    } else if has(&["ssl", "tls", "cert", "keyfile", "verify"]) {
        let section = section.trim_end_matches(".sentinel");
        format!("for TLS write {scheme}s://, and give the files in {section}.tls")
    } else if scheme == "amqp" {
        format!("remove it; the parameters that count are {}", AMQP_PARAMETERS.join(", "))
    } else {
        "remove it".to_owned()
    };
    // A bare token after the ? is a name too.
    let is_plain = name.chars().all(|c| c.is_ascii_alphabetic() || c == '_');
    let is_named = is_plain && !value.trim_matches('=').is_empty();
    format!("the parameter {} is ignored; {fix}", if is_named { name } else { "***" })
}
