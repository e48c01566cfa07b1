//! Applies `[defaults]`, the keys that every job has unless it gives its own.

use config::{Map, Value, ValueKind};

/// Removes `defaults` from a config that is not yet deserialized, and copies its keys into each job.
pub(super) fn apply(given: &mut Value) {
    let ValueKind::Table(sections) = &mut given.kind else { return };
    let Some(ValueKind::Table(defaults)) = sections.remove("defaults").map(|value| value.kind)
    else {
        return;
    };
    let Some(ValueKind::Table(jobs)) = sections.get_mut("jobs").map(|jobs| &mut jobs.kind) else {
        return;
    };
    let on_dead = defaults.get("on_dead").map(Value::to_string);
    for (name, job) in jobs {
        if let ValueKind::Table(own) = &mut job.kind {
            // `on_dead` names the job that is told of a dead letter. The job that the default names does
            // not get that default, or it would call itself.
            let is_default_on_dead = on_dead.as_ref() == Some(name) && !own.contains_key("on_dead");
            fill(own, &defaults);
            own.retain(|key, _| !(is_default_on_dead && key == "on_dead"));
        }
    }
}

/// Adds the keys that `own` lacks. Tables such as `retry` are filled key by key, but a handler is taken
/// whole, as its keys depend on its kind.
fn fill(own: &mut Map<String, Value>, defaults: &Map<String, Value>) {
    for (name, default) in defaults {
        match (own.get_mut(name).map(|value| &mut value.kind), &default.kind) {
            (None, _) => drop(own.insert(name.clone(), default.clone())),
            (Some(ValueKind::Table(own)), ValueKind::Table(defaults)) if name != "handler" => {
                fill(own, defaults);
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::config::Config;

    const DEFAULTS: &str = r#"
        [defaults]
        queue = "q"
        timeout = "1m"
        write = "${payload.key}"
        retry = { attempts = 3 }
        limit = { key = "${payload.tenant}" }
        handler = { kind = "exec", command = ["true"] }
        [jobs.plain]
        limit = { running = 2 }
        [jobs.own]
        type = "own"
        timeout = "2s"
        write = []
        retry = { delay = "5s" }
        limit = { rate = "1/s" }
        handler = { kind = "http", url = "http://app" }
    "#;

    #[test]
    fn a_job_has_each_default_that_it_does_not_replace() {
        let config = serde_json::to_value(Config::from_toml(DEFAULTS).unwrap()).unwrap();
        let (plain, own) = (&config["jobs"]["plain"], &config["jobs"]["own"]);
        assert_eq!(
            (&plain["timeout"], &plain["write"]),
            (&json!("1m"), &json!(["${payload.key}"]))
        );
        assert_eq!(plain["limit"], json!({"key": "${payload.tenant}", "running": 2, "rate": null}));
        assert_eq!((&own["timeout"], &own["write"]), (&json!("2s"), &json!([])));
        assert_eq!(own["retry"], json!({"attempts": 3, "delay": "5s", "max_delay": "10m"}));
        assert_eq!((&own["queue"], own["handler"].get("command")), (&json!("q"), None));
    }

    #[test]
    fn a_default_may_supply_a_required_key_of_a_table() {
        let text = "defaults.debounce.quiet = '2s'\njobs.j = { queue = 'q', debounce.key = 'k' }";
        let config = Config::from_toml(text).unwrap();
        assert_eq!(config.jobs["j"].debounce.as_ref().unwrap().quiet.as_secs(), 2);
    }

    #[test]
    fn a_mistake_in_the_defaults_is_reported_there() {
        for (right, wrong, expected) in [
            ("timeout = \"1m", "timeuot = \"1m", "defaults: unknown key `timeuot`"),
            ("\"1m\"", "60", "defaults.timeout: \"60\" is not a duration"),
            ("attempts = 3", "attempts = 0", "defaults.retry.attempts: must be from 1"),
            ("queue = \"q\"", "", "jobs.own.queue: is missing"),
        ] {
            let error = Config::from_toml(&DEFAULTS.replace(right, wrong)).unwrap_err().to_string();
            assert!(error.starts_with(expected), "{error}");
        }
    }

    #[test]
    fn a_changed_default_is_reloaded_for_the_jobs_that_have_it() {
        let changed = Config::from_toml(&DEFAULTS.replace("1m", "2m")).unwrap();
        let reloaded = Config::from_toml(DEFAULTS).unwrap().reloaded(&changed);
        assert_eq!(reloaded.applied, ["jobs.plain.timeout"]);
        assert!(reloaded.need_restart.is_empty());
        assert_eq!(reloaded.config.jobs["plain"].timeout.as_secs(), 120);
    }
}
