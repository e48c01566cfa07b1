//! Sorts the changes in a config file into those that a running daemon applies and those that need a restart.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Config, live_keys};

/// A running daemon's config after its file has changed.
pub(crate) struct Reloaded {
    pub config: Config,
    /// The changed keys that `config` has taken over.
    pub applied: Vec<String>,
    /// The changed keys for which `config` keeps the old value.
    pub need_restart: Vec<String>,
}

impl Config {
    /// Returns this config with the values that `new` has for the live keys.
    pub(crate) fn reloaded(&self, new: &Self) -> Reloaded {
        let mut config = self.clone();
        config.copy_live_keys(new);
        // Returns a job's new settings, if the running daemon can apply their live keys.
        let tunable = |name: &str| {
            let (old_job, new_job) = (self.jobs.get(name)?, new.jobs.get(name)?);
            // A daemon that started without Redis cannot take up a limit or a record.
            let lacks_redis = self.redis.is_none() && new_job.needs_redis();
            // `database` is no live key, so the job keeps it, but the new values were validated without it.
            let lost_database = old_job.database.is_some() && new_job.database.is_none();
            (!lacks_redis && !lost_database).then_some(new_job)
        };
        for (name, job) in &mut config.jobs {
            if let Some(new) = tunable(name) {
                job.copy_live_keys(new);
            }
        }

        let (mut applied, mut need_restart) = (Vec::new(), Vec::new());
        // The config takes over only the raw values that are applied, so a change that needs a restart is reported
        // again at each reload.
        for path in differences(&self.raw_values, &new.raw_values) {
            let is_live = match path.as_slice() {
                ["jobs", name, key @ ..] => {
                    live_keys::is_among(key, live_keys::JOB_KEYS) && tunable(name).is_some()
                }
                // This is a top-level value, or an empty section that comes or goes. The latter counts as applied if
                // the section can have live keys, and all else here needs a restart.
                [section] => live_keys::DAEMON_KEYS.iter().any(|key| key.starts_with(&[section])),
                key => live_keys::is_among(key, live_keys::DAEMON_KEYS),
            };
            if is_live {
                let value = path.iter().fold(&new.raw_values, |value, name| &value[name]).clone();
                *path.iter().fold(&mut config.raw_values, |value, name| &mut value[name]) = value;
                applied.push(path.join("."));
            } else {
                need_restart.push(path.join("."));
            }
        }
        Reloaded { config, applied, need_restart }
    }
}

/// Returns the path of each value that differs, as the names of the tables that lead to it.
fn differences<'a>(old: &'a Value, new: &'a Value) -> Vec<Vec<&'a str>> {
    let names: BTreeSet<&String> = [old, new]
        .into_iter()
        .filter_map(Value::as_object)
        .flat_map(|table| table.keys())
        .collect();
    // A value that has become a table, or the reverse, differs as a whole.
    let is_table = |value: &Value| value.is_object() || value.is_null();
    if names.is_empty() || !(is_table(old) && is_table(new)) {
        return if old == new { Vec::new() } else { vec![Vec::new()] };
    }
    let below = |name: &'a String| {
        differences(&old[name], &new[name])
            .into_iter()
            .map(move |path| [vec![name.as_str()], path].concat())
    };
    names.into_iter().flat_map(below).collect()
}
