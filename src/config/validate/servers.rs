//! Validates `[amqp]`, `[redis]` and `[databases]`.

use super::require::{
    MAX_AMQP_STRING, ValidationResult, require, require_amqp_name, require_plain_name,
    require_range,
};
use crate::config::{Config, DatabaseConfig, Period, SecretUrl, TlsConfig};
use crate::job::MAX_DELAY;

impl Config {
    pub(super) fn validate_servers(&self) -> ValidationResult {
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

    /// Refuses two databases whose names differ only in case. An environment variable meant for
    /// `databases.Main` adds `databases.main`, and jobs would go on using the file's URL.
    pub(super) fn validate_database_names(&self) -> ValidationResult {
        for name in self.databases.keys() {
            let lower = name.to_lowercase();
            require(
                lower == *name || !self.databases.contains_key(&lower),
                format_args!("databases.{name}"),
                format_args!(
                    "differs from databases.{lower} only in case; variables reach only names in lower case, so rename it"
                ),
            )?;
        }
        Ok(())
    }
}

pub(super) fn validate_database(name: &str, database: &DatabaseConfig) -> ValidationResult {
    let (section, tls) = (format!("databases.{name}"), &database.tls);
    let key = format!("{section}.url");
    require_plain_name(&section, name)?;
    require(
        database.url.get("sslmode") != Some("disable") || *tls == TlsConfig::default(),
        &key,
        format!("has sslmode=disable, so {section}.tls has no effect"),
    )?;
    require_cert_with_key(&section, tls)?;
    let is_paired = database.url.get("sslcert").is_some() == database.url.get("sslkey").is_some();
    require(is_paired, key, "give both sslcert and sslkey, or neither")
}

pub(super) fn validate_server(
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
