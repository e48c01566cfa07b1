//! Checks each PostgreSQL database of the config: its version, its settings, our schema and its outbox.

use futures_util::future::join_all;

use super::finding::Severity::{Note, Problem, Warning};
use super::finding::{Finding, is_before};
use crate::config::{Config, DatabaseConfig, TlsUse, Verification};
use crate::database::{Database, DestinationStatus, ServerInfo};
use crate::job::Destination;

const MIN_VERSION: (u32, u32) = (13, 0);

pub(super) async fn check(config: &Config) -> Vec<Finding> {
    let checks = config.databases.iter().map(|(name, settings)| check_one(name, settings, config));
    join_all(checks).await.concat()
}

async fn check_one(name: &str, settings: &DatabaseConfig, config: &Config) -> Vec<Finding> {
    let database = Database::open(settings);
    let subject = format!("database {name}");
    let (usable, server_info) = tokio::join!(database.check(), database.server_info());
    let mut findings =
        server_info.map(|server_info| check_settings(&subject, &server_info)).unwrap_or_default();
    if settings.tls_use() == TlsUse::Always && settings.verification() == Verification::Nothing {
        let what = "its sslmode=require encrypts, but accepts any server's certificate";
        findings.push(Finding::new(Note, &subject, what).fix("write sslmode=verify-full"));
    }
    if let Err(error) = usable {
        let (severity, effect) = match config.has_jobs_in(name) {
            true => (Problem, "its jobs wait"),
            false => (Warning, "its outbox is not relayed"),
        };
        let finding = Finding::new(severity, &subject, format!("it {error}, so {effect}"));
        findings.push(Finding { fix: error.fix(name), ..finding });
        return findings;
    }
    match database.outbox().status().await {
        Ok(all) => findings.extend(all.iter().filter_map(|it| check_outbox(&subject, it, config))),
        Err(error) => {
            let finding = Finding::new(
                Problem,
                &subject,
                format!("it {error}, so its outbox is not relayed"),
            );
            findings.push(Finding { fix: error.fix(name), ..finding });
        }
    }
    if let Ok(count @ 1..) = database.unconfirmed().await {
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

fn check_outbox(subject: &str, waiting: &DestinationStatus, config: &Config) -> Option<Finding> {
    let is_known = |job: &str| config.job_by_any_name(job).is_some();
    let (destination, count) = (&waiting.destination, waiting.messages);
    let why = waiting.trouble(is_known)?;
    let what = format!("its outbox has {count} message(s) for {}: {why}", destination.describe());
    let remedy = match destination {
        Destination::Job(job) if !is_known(job) => "add the job to the config",
        _ => "see `leasehold status` and the replicas' logs",
    };
    let fix = format!(
        "{remedy}, or delete the rows of leasehold.outbox whose destination is {:?}",
        destination.to_string()
    );
    Some(Finding::new(Warning, subject, what).fix(fix))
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
