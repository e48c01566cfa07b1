//! Checks each PostgreSQL database that a job uses: its version, its settings and our schema.

use futures_util::future::join_all;

use super::finding::Severity::{Problem, Warning};
use super::finding::{Finding, is_before};
use crate::config::{Config, DatabaseConfig};
use crate::database::{Database, ServerInfo};

const MIN_VERSION: (u32, u32) = (13, 0);

pub(super) async fn check(config: &Config) -> Vec<Finding> {
    let checks = config.used_databases().map(|(name, settings)| check_one(name, settings));
    join_all(checks).await.concat()
}

async fn check_one(name: &str, settings: &DatabaseConfig) -> Vec<Finding> {
    let database = Database::open(settings);
    let subject = format!("database {name}");
    let (usable, server_info) = tokio::join!(database.check(), database.server_info());
    let mut findings =
        server_info.map(|server_info| check_settings(&subject, &server_info)).unwrap_or_default();
    if let Err(error) = usable {
        let finding = Finding::new(Problem, &subject, format!("it {error}, so its jobs wait"));
        findings.push(Finding { fix: error.fix(name), ..finding });
    } else if let Ok(count @ 1..) = database.unconfirmed().await {
        let what = format!(
            "{count} job(s) committed more than an hour ago, and their follow-ups are not known to be sent"
        );
        // A job that has committed can still become a dead letter, as when a follow-up is too large
        // to send. Its replay sends the stored outputs and does not run the handler.
        let fix =
            "replay their dead letters; they are the rows of leasehold.done with no expires_at";
        findings.push(Finding::new(Warning, &subject, what).fix(fix));
    }
    findings
}

fn check_settings(subject: &str, server: &ServerInfo) -> Vec<Finding> {
    let mut findings = Vec::new();
    // Packagers add their own words, as in "12.4 (Debian 12.4-1)".
    let version = server.version.split(' ').next().unwrap_or_default();
    if is_before(version, MIN_VERSION) {
        let what = format!("it is version {version}, which lacks functions that the schema needs");
        findings.push(Finding::new(Problem, subject, what).fix("upgrade to 13 or later"));
    }
    for setting in &server.switched_off {
        let (severity, effect) = match setting.as_str() {
            "autovacuum" => (Warning, "the schema's tables grow without end"),
            _ => (Problem, "a crash can undo the commits of jobs that are acked"),
        };
        let finding = Finding::new(severity, subject, format!("its {setting} is off, so {effect}"));
        findings.push(finding.fix(format!("set {setting} to on, for the server and for the role")));
    }
    findings
}
