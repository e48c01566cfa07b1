//! Lists the live keys. The reload and the schema are made from this list, and the Helm chart from the schema.

use super::{Config, JobConfig};

/// Defines a constant that lists the given fields, and a method that copies them from a newer config.
macro_rules! live_keys {
    ($list:ident of $section:ty: $($first:ident $(.$rest:ident)*),+) => {
        pub(super) const $list: &[&[&str]] = &[$(&[stringify!($first) $(, stringify!($rest))*]),+];

        impl $section {
            pub(super) fn copy_live_keys(&mut self, new: &Self) {
                $(self.$first$(.$rest)*.clone_from(&new.$first$(.$rest)*);)+
            }
        }
    };
}

live_keys!(DAEMON_KEYS of Config: log.level, log.jobs, pool.concurrency, locks.lease, locks.max_wait);
live_keys!(JOB_KEYS of JobConfig: concurrency, timeout, retry, limit, lease, max_wait, remember, state_expiry, history);

/// Whether `path` is one of `keys`, or lies below one.
pub(super) fn is_among(path: &[&str], keys: &[&[&str]]) -> bool {
    keys.iter().any(|key| path.starts_with(key))
}

/// Returns the names of all live keys, such as `log.level` and `jobs.*.timeout`.
pub(super) fn names() -> Vec<String> {
    let of_job = JOB_KEYS.iter().map(|key| format!("jobs.*.{}", key.join(".")));
    DAEMON_KEYS.iter().map(|key| key.join(".")).chain(of_job).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::names;
    use crate::config::tests::project_file;

    #[test]
    fn the_reference_marks_the_live_keys_and_no_others() {
        let (mut section, mut marked) = (String::new(), BTreeSet::new());
        for line in project_file("leasehold.toml").lines() {
            let first = line.trim_start_matches("#~ ").split(' ').next().unwrap();
            if first.starts_with('[') {
                section = first.trim_matches(['[', ']']).replace("jobs.transfer", "jobs.*");
            } else if line.contains("# live.") {
                marked.insert(format!("{section}.{first}"));
            }
        }
        assert_eq!(marked, names().into_iter().collect());
    }
}
