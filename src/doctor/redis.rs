//! Checks Redis: its version, eviction, persistence and replicas, and whether it has lost data.

use super::finding::Severity::{Note, Problem, Warning};
use super::finding::{Finding, Severity, is_before};
use crate::config::{RedisConfig, WaitForReplicas};
use crate::store::{ServerSettings, Store};

const SUBJECT: &str = "Redis";
/// The first version with sharded channels.
const MIN_VERSION: (u32, u32) = (7, 0);

pub(super) async fn check(store: &Store, config: &RedisConfig) -> Vec<Finding> {
    let usable = store.check().await;
    let mut findings = match store.server_settings().await {
        Ok(settings) => check_settings(&settings, config),
        Err(_) if usable.is_err() => Vec::new(),
        Err(error) => {
            let what = format!("its version, eviction and persistence cannot be read: {error}");
            vec![Finding::new(Warning, SUBJECT, what).fix("allow the user the command INFO")]
        }
    };
    // This is a text if the user may not publish on our channels, which only makes waiting jobs poll.
    let channels = store.check_channels().await.ok().flatten();
    findings.extend(channels.map(|text| finding_from_error(Warning, &text)));
    findings.extend(store.loss().map(|loss| Finding::new(Problem, SUBJECT, loss)));
    findings.extend(usable.err().map(|error| finding_from_error(Problem, &error.to_string())));
    findings
}

/// Splits the text of a store's error into a finding and its fix. Such an error ends with its fix,
/// where it has one.
fn finding_from_error(severity: Severity, text: &str) -> Finding {
    match text.split_once("; run: ") {
        Some((what, command)) => {
            Finding::new(severity, SUBJECT, what).fix(format!("run: {command}"))
        }
        None => Finding::new(severity, SUBJECT, text),
    }
}

fn config_fix(key: &str, value: &str) -> String {
    format!("put `{key} {value}` in redis.conf, and run: redis-cli CONFIG SET {key} {value}")
}

fn check_settings(server: &ServerSettings, config: &RedisConfig) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut add_finding = |severity, what: String, fix: String| {
        findings.push(Finding::new(severity, SUBJECT, what).fix(fix))
    };
    if let Some(version) = server.version.as_ref().filter(|version| is_before(version, MIN_VERSION))
    {
        let what = format!("it is version {version}, which lacks commands that the locks need");
        add_finding(Problem, what, "upgrade to 7.0 or later".to_owned());
    }
    if let Some(policy) = server.eviction.as_ref().filter(|policy| policy.starts_with("allkeys")) {
        let what = format!(
            "its maxmemory-policy is {policy}, which can evict any of our keys, so jobs wait when it is \
             near its maxmemory, and stop if it evicts anything"
        );
        add_finding(Problem, what, config_fix("maxmemory-policy", "noeviction"));
    }
    // Under an eviction policy it is normal to be at `maxmemory`, as Redis makes room by evicting keys.
    if server.is_full && server.eviction.as_ref().is_none_or(|policy| policy == "noeviction") {
        let what = "it has reached its maxmemory, so jobs that need it wait".to_owned();
        add_finding(Problem, what, "raise maxmemory, or shorten the jobs' `remember`".to_owned());
    }
    if server.appends == Some(false) {
        // Hosted services often keep data by replicas alone.
        let severity = if server.replicas > 0 { Warning } else { Problem };
        let what = "it has no append-only file, so a restart loses commits, and jobs then stop";
        add_finding(severity, what.to_owned(), config_fix("appendonly", "yes"));
    } else if let Some(when) = server.fsync.as_ref().filter(|when| *when != "always") {
        let what =
            format!("its appendfsync is {when}, so a power loss can undo the latest commits");
        add_finding(Note, what, config_fix("appendfsync", "always"));
    }
    if server.cannot_save {
        let what = "it failed to write to its disk, and then refuses writes".to_owned();
        add_finding(Problem, what, "free its disk; its log has the cause".to_owned());
    }
    if let WaitForReplicas::Count(wanted) = config.wait_for_replicas
        && server.replicas < wanted.into()
    {
        let has = server.replicas;
        let what =
            format!("it has {has} replicas and redis.wait_for_replicas is {wanted}, so jobs wait");
        add_finding(Problem, what, "add replicas, or lower redis.wait_for_replicas".to_owned());
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_compared_by_its_numbers() {
        let is_refused = |version: &str| {
            let server = ServerSettings { version: Some(version.to_owned()), ..Default::default() };
            !check_settings(&server, &RedisConfig::default()).is_empty()
        };
        assert_eq!(
            ["6.2.14", "7.0.0", "10.1.0", "unstable"].map(is_refused),
            [true, false, false, false]
        );
    }
}
