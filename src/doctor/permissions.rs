//! Whether the RabbitMQ user may do all that a daemon does.

use std::collections::BTreeSet;

use fancy_regex::escape;

use super::finding::{Finding, Severity, run};
use super::side_queues::{with_delays, without_delay_queues};
use crate::broker::{BrokerError, Inspector, Permission, delay_queue_names, way_back_names};
use crate::config::Config;
use crate::job::MAX_DELAY;

/// The name by which permissions know the default exchange.
const DEFAULT_EXCHANGE: &str = "amq.default";

/// `permissions` are those to try on each name of ours.
pub(super) async fn check(
    inspector: &Inspector,
    config: &Config,
    permissions: &[Permission],
) -> Result<Vec<Finding>, BrokerError> {
    let mut findings = Vec::new();
    for (queue, settings) in config.work_queues() {
        let mut names = without_delay_queues(queue, settings);
        for delayed in with_delays(queue, settings) {
            let levels = delay_queue_names(&delayed, MAX_DELAY);
            names.extend(levels.first().into_iter().chain(levels.last()).cloned());
            names.extend(way_back_names(&delayed));
        }
        let mut lacking = Vec::new();
        for &permission in permissions {
            let mut refused = Vec::new();
            for name in &names {
                if !inspector.is_allowed(permission, name).await? {
                    refused.push(name.as_str());
                }
            }
            let permission = format!("{permission:?}").to_lowercase();
            lacking.extend(
                (!refused.is_empty()).then(|| format!("{permission} on {}", refused.join(", "))),
            );
        }
        for binding in &settings.bindings {
            if lacking.is_empty() && !inspector.may_bind(queue, &binding.exchange).await {
                lacking.push(format!("read on {}", binding.exchange));
            }
        }
        for exchange in config.jobs_of(queue).flat_map(|(_, job)| job.publish_to.iter()) {
            if !inspector.is_allowed(Permission::Write, exchange).await? {
                lacking.push(format!("write on {exchange}"));
            }
        }
        if !lacking.is_empty() {
            let what = format!(
                "the user {:?} lacks permission to {}",
                inspector.user(),
                lacking.join("; ")
            );
            findings.push(
                Finding::of_queue(Severity::Problem, queue, what).fix(grant_all(inspector, config)),
            );
        }
    }
    Ok(findings)
}

pub(super) fn cannot_publish(inspector: &Inspector, config: &Config) -> Finding {
    let what =
        format!("the user {:?} lacks permission to write on {DEFAULT_EXCHANGE}", inspector.user());
    Finding::new(Severity::Problem, "RabbitMQ", what).fix(grant_all(inspector, config))
}

fn grant_all(inspector: &Inspector, config: &Config) -> String {
    let queues = config.work_queues().map(|(queue, _)| format!(r"{}(\..+)?", escape(queue)));
    let own: Vec<_> = queues.chain([r"amq\.gen-.+".to_owned()]).collect();
    let bindings = config.work_queues().flat_map(|(_, queue)| &queue.bindings);
    let bound: BTreeSet<_> =
        bindings.map(|binding| escape(&binding.exchange).into_owned()).collect();
    let pattern = |more: Vec<String>| format!("^({})$", [own.clone(), more].concat().join("|"));
    let (configure, read) = (pattern(Vec::new()), pattern(bound.into_iter().collect()));
    let published = config.jobs.values().flat_map(|job| job.publish_to.iter().map(String::as_str));
    let written: BTreeSet<_> = published.chain([DEFAULT_EXCHANGE]).collect();
    let write = pattern(written.into_iter().map(|name| escape(name).into_owned()).collect());
    let (vhost, user) = (inspector.vhost(), inspector.user());
    let command =
        run(&["rabbitmqctl", "set_permissions", "-p", &vhost, &user, &configure, &write, &read]);
    format!("add whatever else this user needs to the three patterns, and {command}")
}
