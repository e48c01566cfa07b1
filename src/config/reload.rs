//! Which changes a running daemon can take.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Config, live};

/// A running daemon's config after its file has changed.
pub(crate) struct Reloaded {
    pub config: Config,
    pub applied: Vec<String>,
    pub need_restart: Vec<String>,
}

impl Config {
    /// This config with the live keys of `new`.
    pub(crate) fn reloaded(&self, new: &Self) -> Reloaded {
        let mut config = self.clone();
        config.tune(new);
        // A daemon that started without Redis cannot take up a limit or a record.
        let tunable = |name: &str| {
            // Nor were the keys of a job that has lost its database checked against the rules for one.
            let (old, job) = (self.jobs.get(name)?, new.jobs.get(name));
            let job = job.filter(|job| old.database.is_none() || job.database.is_some());
            job.filter(|job| self.redis.is_some() || !job.needs_redis())
        };
        for (name, job) in &mut config.jobs {
            if let Some(new) = tunable(name) {
                job.tune(new);
            }
        }

        let (mut applied, mut need_restart) = (Vec::new(), Vec::new());
        for path in differences(&self.given, &new.given) {
            let live = match path.as_slice() {
                ["jobs", name, key @ ..] => {
                    live::is_among(key, live::OF_JOB) && tunable(name).is_some()
                }
                // An empty section that comes or goes changes nothing.
                [section] => live::OF_DAEMON.iter().any(|key| key.starts_with(&[section])),
                key => live::is_among(key, live::OF_DAEMON),
            };
            if live {
                let value = path.iter().fold(&new.given, |value, name| &value[name]).clone();
                *path.iter().fold(&mut config.given, |value, name| &mut value[name]) = value;
            }
            if live { &mut applied } else { &mut need_restart }.push(path.join("."));
        }
        Reloaded { config, applied, need_restart }
    }
}

/// The paths of the values that differ.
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
