//! Finds what is valid in a config, but does not do what its author is likely to think. A mistake that
//! could give a wrong result or lose data is refused instead, in `validate`.

use super::Config;
use super::state_expiry::StateExpiry;

impl Config {
    /// Each warning names a key and says what to write. No warning holds a secret.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let unused = self.unused_expiry_prefixes();
        unused.map(|(job, _, prefix)| describe_unused_prefix(job, prefix)).collect()
    }

    /// The prefixes in `state_expiry` tables that fit no write key of any job, each with its job's name
    /// and its table. A prefix need not fit the job that has it, as it may come from `defaults`.
    pub(super) fn unused_expiry_prefixes(
        &self,
    ) -> impl Iterator<Item = (&str, &StateExpiry, &str)> {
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

pub(super) fn describe_unused_prefix(job: &str, prefix: &str) -> String {
    format!(
        "jobs.{job}.state_expiry: no write key starts with {prefix:?}; give the text that a key begins with, as in \"session:\""
    )
}
