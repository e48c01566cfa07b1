//! Which changes a running daemon can take.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Config;

/// The keys of a job that apply while the daemon runs.
const LIVE_JOB_KEYS: [&str; 8] =
    ["concurrency", "timeout", "retry", "limit", "lease", "max_wait", "remember", "state_expiry"];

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
        (config.log.level, config.pool, config.locks) =
            (new.log.level, new.pool.clone(), new.locks.clone());
        // A daemon that started without Redis cannot take up a limit or a record.
        let tunable = |name: &str| {
            let job = new.jobs.get(name).filter(|_| self.jobs.contains_key(name));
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
                ["log", "level"] | ["pool" | "locks", ..] => true,
                ["jobs", name, key, ..] => LIVE_JOB_KEYS.contains(key) && tunable(name).is_some(),
                _ => false,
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
    if names.is_empty() {
        return if old == new { Vec::new() } else { vec![Vec::new()] };
    }
    let below = |name: &'a String| {
        differences(&old[name], &new[name])
            .into_iter()
            .map(move |path| [vec![name.as_str()], path].concat())
    };
    names.into_iter().flat_map(below).collect()
}
