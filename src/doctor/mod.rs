//! Checks the set-up of the servers and the handlers for what would lose or stall a job.
//!
//! `leasehold doctor` runs every check. A daemon that starts runs only the checks that publish and
//! declare nothing. A *probe* is a check that declares temporary queues and watches what RabbitMQ
//! does to them, which shows the effects of policies that we cannot read.

mod database;
mod finding;
mod handlers;
mod permissions;
mod queue_fixes;
mod queue_settings;
mod queues;
mod rabbitmq;
mod redis;
mod side_queues;
mod work_queue;

use std::time::Duration;

use tokio::time::sleep;
use tracing::{info, warn};

use crate::backoff::Backoff;
use crate::config::Config;
use crate::handler::Handlers;
use crate::store::{SessionRole, Store};
pub(crate) use finding::{Finding, Severity};

/// Runs every check, and returns the findings with the worst first. Probes watch their queues for
/// `probe_for`.
pub(crate) async fn run_all_checks(
    config: &Config,
    handlers: &Handlers,
    probe_for: Duration,
) -> Vec<Finding> {
    let of_rabbitmq = async {
        let checked = rabbitmq::check(config, Some(probe_for)).await;
        checked.unwrap_or_else(|error| vec![rabbitmq::unreachable(&error)])
    };
    let of_redis = async {
        let Some(settings) = &config.redis else { return Vec::new() };
        redis::check(&Store::open(config, settings, SessionRole::Client), settings).await
    };
    let (of_rabbitmq, of_redis, of_databases, of_handlers) = tokio::join!(
        of_rabbitmq,
        of_redis,
        database::check(config),
        handlers::check(config, handlers)
    );
    let of_config =
        config.warnings().into_iter().map(|what| Finding::new(Severity::Warning, "config", what));
    let mut findings =
        [of_rabbitmq, of_redis, of_databases, of_handlers, of_config.collect()].concat();
    findings.sort_by_key(|finding| finding.severity);
    findings
}

/// Logs what can be seen without publishing or declaring, once each server can be reached.
pub(crate) async fn log_findings(config: &Config, store: Option<&Store>) {
    let of_rabbitmq = async {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
        let probe_for = None;
        loop {
            match rabbitmq::check(config, probe_for).await {
                Ok(findings) => return findings.iter().for_each(log),
                Err(_) => sleep(backoff.next()).await,
            }
        }
    };
    let of_redis = async {
        if let Some((store, settings)) = store.zip(config.redis.as_ref()) {
            store.until_answering().await;
            redis::check(store, settings).await.iter().for_each(log);
        }
    };
    tokio::join!(of_rabbitmq, of_redis);
}

fn log(Finding { severity, subject, what, fix, queue }: &Finding) {
    let fix = fix.as_ref().map(|fix| format!("; {fix}")).unwrap_or_default();
    match severity {
        Severity::Note => info!(queue, "{subject}: {what}{fix}"),
        Severity::Problem | Severity::Warning => warn!(queue, "{subject}: {what}{fix}"),
    }
}
