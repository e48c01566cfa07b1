//! Refuses mistakes that leave a config well-formed, but would silently make it unsafe.

use std::time::Duration;

use super::{ValidationResult, require};
use crate::config::warnings::describe_unused_prefix;
use crate::config::{Config, ConfigError};

impl Config {
    /// Refuses a blank value for the config keys whose defaults would run jobs with no lock, no record or no
    /// order, or on other servers' data. A template engine leaves a key blank when its variable is
    /// unset.
    pub(super) fn validate_blank_keys(&self) -> ValidationResult {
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
        let Some(key) = self.blank_keys.iter().filter(decides_safety).min() else { return Ok(()) };
        Err(ConfigError::at(key, "has no value; give one, or remove the key"))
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

    /// Refuses a prefix in `state_expiry` that fits no key, if a shorter prefix expires sooner. The
    /// keys that a misspelt prefix was meant for would get that shorter prefix's expiry.
    pub(super) fn validate_expiry_prefixes(&self) -> ValidationResult {
        for (job, table, prefix) in self.unused_expiry_prefixes() {
            // `for_key` gives the expiry of the longest prefix that matches, and `None` means never.
            let meant = table.for_key(prefix).unwrap_or(Duration::MAX);
            let mut shorter =
                prefix.char_indices().filter_map(|(end, _)| table.for_key(&prefix[..end]));
            if shorter.any(|expiry| expiry < meant) {
                let problem = describe_unused_prefix(job, prefix);
                return Err(ConfigError(format!(
                    "{problem}; as it stands, the state that it is meant for would expire too soon"
                )));
            }
        }
        Ok(())
    }
}
