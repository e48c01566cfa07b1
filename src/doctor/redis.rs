//! Checking Redis.

use super::finding::Severity::{Note, Problem, Warning};
use super::finding::{Finding, Severity, is_before, run};
use crate::config::{RedisConfig, WaitForReplicas};
use crate::store::{ServerSettings, Store};

const SUBJECT: &str = "Redis";
/// The first with sharded channels.
const OLDEST: (u32, u32) = (7, 0);

pub(super) async fn check(store: &Store, config: &RedisConfig) -> Vec<Finding> {
    let usable = store.check().await;
    let mut findings = match store.server_settings().await {
        Ok(settings) => judge(&settings, config),
        Err(_) if usable.is_err() => Vec::new(),
        Err(error) => {
            let what = format!("its version, eviction and persistence cannot be read: {error}");
            vec![Finding::new(Warning, SUBJECT, what).fix("allow the user the command INFO")]
        }
    };
    let channels = store.check_channels().await.ok().flatten();
    findings.extend(channels.map(|text| from_text(Warning, &text)));
    findings.extend(store.loss().map(|loss| Finding::new(Problem, SUBJECT, loss)));
    findings.extend(usable.err().map(|error| from_text(Problem, &error.to_string())));
    findings
}

/// The store's errors end with their fix, where they have one.
fn from_text(severity: Severity, text: &str) -> Finding {
    match text.split_once("; run: ") {
        Some((what, command)) => {
            Finding::new(severity, SUBJECT, what).fix(format!("run: {command}"))
        }
        None => Finding::new(severity, SUBJECT, text),
    }
}

fn set(key: &str, value: &str) -> String {
    format!(
        "put `{key} {value}` in redis.conf, and {}",
        run(&["redis-cli", "CONFIG", "SET", key, value])
    )
}

fn judge(server: &ServerSettings, config: &RedisConfig) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut find = |severity, what: String, fix: String| {
        findings.push(Finding::new(severity, SUBJECT, what).fix(fix))
    };
    if let Some(version) = server.version.as_ref().filter(|version| is_before(version, OLDEST)) {
        let what = format!("it is version {version}, which lacks commands that the locks need");
        find(Problem, what, "upgrade to 7.0 or later".to_owned());
    }
    if let Some(policy) = server.eviction.as_ref().filter(|policy| policy.starts_with("allkeys")) {
        let what = format!(
            "its maxmemory-policy is {policy}, which can evict any of our keys, so jobs wait when it is \
             near its maxmemory, and stop if it evicts anything"
        );
        find(Problem, what, set("maxmemory-policy", "noeviction"));
    }
    // A Redis that evicts other keys works at its limit.
    if server.is_full && server.eviction.as_ref().is_none_or(|policy| policy == "noeviction") {
        let what = "it has reached its maxmemory, so jobs that need it wait".to_owned();
        find(Problem, what, "raise maxmemory, or shorten the jobs' `remember`".to_owned());
    }
    if server.appends == Some(false) {
        // Hosted services often keep data by replicas alone.
        let severity = if server.replicas > 0 { Warning } else { Problem };
        let what = "it has no append-only file, so a restart loses commits, and jobs then stop";
        find(severity, what.to_owned(), set("appendonly", "yes"));
    } else if let Some(when) = server.fsync.as_ref().filter(|when| *when != "always") {
        let what =
            format!("its appendfsync is {when}, so a power loss can undo the latest commits");
        find(Note, what, set("appendfsync", "always"));
    }
    if server.cannot_save {
        let what = "it failed to write to its disk, and then refuses writes".to_owned();
        find(Problem, what, "free its disk; its log has the cause".to_owned());
    }
    if let WaitForReplicas::Count(wanted) = config.wait_for_replicas
        && server.replicas < wanted.into()
    {
        let has = server.replicas;
        let what =
            format!("it has {has} replicas and redis.wait_for_replicas is {wanted}, so jobs wait");
        find(Problem, what, "add replicas, or lower redis.wait_for_replicas".to_owned());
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
            !judge(&server, &RedisConfig::default()).is_empty()
        };
        assert_eq!(
            ["6.2.14", "7.0.0", "10.1.0", "unstable"].map(is_refused),
            [true, false, false, false]
        );
    }
}
