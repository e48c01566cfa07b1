//! Finds the prefixes in `state_expiry` that fit no key. One that could lose data is refused, and any
//! other is warned of.

use std::time::Duration;

use super::require::ValidationResult;
use crate::config::state_expiry::StateExpiry;
use crate::config::{Config, ConfigError};

impl Config {
    pub(super) fn expiry_prefix_warnings(&self) -> Vec<String> {
        let unused = self.unused_expiry_prefixes();
        unused.map(|(job, _, prefix)| describe_unused_prefix(job, prefix)).collect()
    }

    /// Refuses a prefix in `state_expiry` that fits no key, if a shorter prefix expires sooner. The
    /// keys that a misspelt prefix was meant for would get that shorter prefix's expiry.
    pub(super) fn validate_expiry_prefixes(&self) -> ValidationResult {
        for (job, table, prefix) in self.unused_expiry_prefixes() {
            let never = Duration::MAX;
            let meant = table.for_key(prefix).unwrap_or(never);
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

    /// The prefixes in `state_expiry` tables that fit no write key of any job, each with its job's name
    /// and its table. A prefix need not fit the job that has it, as it may come from `defaults`.
    fn unused_expiry_prefixes(&self) -> impl Iterator<Item = (&str, &StateExpiry, &str)> {
        let tables =
            self.jobs.iter().filter_map(|(name, job)| Some((name, job.state_expiry.as_ref()?)));
        let prefixes = tables.flat_map(|(name, table)| {
            table.prefixes().map(move |prefix| (name.as_str(), table, prefix.as_str()))
        });
        prefixes.filter(|(.., prefix)| {
            let mut written = self.jobs.values().flat_map(|job| job.write.iter());
            !written.any(|key| key.may_start_with(prefix))
        })
    }
}

fn describe_unused_prefix(job: &str, prefix: &str) -> String {
    format!(
        "jobs.{job}.state_expiry: no write key starts with {prefix:?}; give the text that a key begins with, as in \"session:\""
    )
}
