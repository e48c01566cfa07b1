//! Slips that leave a config well-formed, and would make it unsafe without a word.

use std::time::Duration;

use super::validate::{Checked, require};
use super::warnings::describe_unused_prefix;
use super::{Config, ConfigError};

impl Config {
    /// A template engine leaves a key blank when its variable is unset. The defaults of these keys
    /// would run jobs with no lock, no record or no order, or on other servers' data.
    pub(super) fn validate_blank_keys(&self) -> Checked {
        const OF_JOBS: [&str; 7] =
            ["type", "id", "write", "read", "remember", "database", "state_expiry"];
        let decides_safety = |key: &&String| {
            let (section, field) = key.rsplit_once('.').unwrap_or(("", key));
            match section.split_once('.').unwrap_or((section, "")) {
                ("", _) => field == "namespace",
                ("amqp" | "redis", "") => field == "url",
                ("defaults", "") => OF_JOBS.contains(&field),
                ("jobs", job) => self.jobs.contains_key(job) && OF_JOBS.contains(&field),
                ("queues", queue) => self.queues.contains_key(queue) && field == "ordered",
                _ => false,
            }
        };
        let Some(key) = self.blank.iter().filter(decides_safety).min() else { return Ok(()) };
        Err(ConfigError::at(key, "has no value; give one, or remove the key"))
    }

    /// A variable meant for `databases.Main` adds `databases.main`, and jobs would go on using the
    /// file's URL.
    pub(super) fn validate_database_names(&self) -> Checked {
        self.databases.keys().try_for_each(|name| {
            let lower = name.to_lowercase();
            require(
                lower == *name || !self.databases.contains_key(&lower),
                format_args!("databases.{name}"),
                format_args!(
                    "differs from databases.{lower} only in case; variables reach only names in lower case, so rename it"
                ),
            )
        })
    }

    /// If a prefix is misspelt, the keys that it was meant for get the expiry of a shorter one.
    pub(super) fn validate_expiry_prefixes(&self) -> Checked {
        for (job, table, prefix) in self.unused_expiry_prefixes() {
            let meant = table.of(prefix).unwrap_or(Duration::MAX);
            let mut shorter = prefix.char_indices().filter_map(|(end, _)| table.of(&prefix[..end]));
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
