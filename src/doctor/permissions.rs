//! Checks that the RabbitMQ user may do all that a daemon does.

use std::collections::BTreeSet;

use fancy_regex::escape;

use super::finding::{Finding, Severity, command_fix};
use super::side_queues::{non_delay_queue_names, queues_with_delays};
use crate::broker::{
    BrokerError, Inspector, Permission, delay_queue_names, fallback_exchange_names,
    overflow_queue_name,
};
use crate::config::Config;
use crate::job::MAX_DELAY;

/// The name by which permissions know the default exchange.
const DEFAULT_EXCHANGE: &str = "amq.default";

/// Tests each of `permissions` on the names of our queues, and the rights on the exchanges that the
/// config names.
pub(super) async fn check(
    inspector: &Inspector,
    config: &Config,
    permissions: &[Permission],
) -> Result<Vec<Finding>, BrokerError> {
    let mut findings = Vec::new();
    for (queue, settings) in config.work_queues() {
        let mut names = non_delay_queue_names(queue, settings);
        for delayed in queues_with_delays(queue, settings) {
            // There is a delay queue for each binary digit of a delay. The first and the last stand for all.
            let levels = delay_queue_names(&delayed, MAX_DELAY);
            names.extend(levels.first().into_iter().chain(levels.last()).cloned());
            names.push(overflow_queue_name(&delayed, 0));
            // These two exchanges bring back a delayed message whose routing key no longer spells a delay.
            names.extend(fallback_exchange_names(&delayed));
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
            if !refused.is_empty() {
                lacking.push(format!("{permission} on {}", refused.join(", ")));
            }
        }
        for binding in &settings.bindings {
            // A test of a binding also needs rights on the queue, so it is made only if nothing is lacking so far.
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
            let user = inspector.user();
            let what = format!("the user {user:?} lacks permission to {}", lacking.join("; "));
            let fix = grant_all(inspector, config);
            findings.push(Finding::of_queue(Severity::Problem, queue, what).fix(fix));
        }
    }
    Ok(findings)
}

pub(super) fn cannot_publish(inspector: &Inspector, config: &Config) -> Finding {
    let what =
        format!("the user {:?} lacks permission to write on {DEFAULT_EXCHANGE}", inspector.user());
    Finding::new(Severity::Problem, "RabbitMQ", what).fix(grant_all(inspector, config))
}

/// Returns the fix that grants the user every permission that the config needs.
fn grant_all(inspector: &Inspector, config: &Config) -> String {
    let queues = config.work_queues().map(|(queue, _)| format!(r"{}(\..+)?", escape(queue)));
    // RabbitMQ gives names that begin with `amq.gen-` to the queues that are declared with no name.
    let own: Vec<_> = queues.chain([r"amq\.gen-.+".to_owned()]).collect();
    let bindings = config.work_queues().flat_map(|(_, queue)| &queue.bindings);
    let bound: BTreeSet<_> =
        bindings.map(|binding| escape(&binding.exchange).into_owned()).collect();
    let pattern = |more: Vec<String>| format!("^({})$", [own.clone(), more].concat().join("|"));
    let configure = pattern(Vec::new());
    let read = pattern(bound.into_iter().collect());
    let published = config.jobs.values().flat_map(|job| job.publish_to.iter().map(String::as_str));
    let written: BTreeSet<_> = published.chain([DEFAULT_EXCHANGE]).collect();
    let write = pattern(written.into_iter().map(|name| escape(name).into_owned()).collect());
    let (vhost, user) = (inspector.vhost(), inspector.user());
    let words = ["rabbitmqctl", "set_permissions", "-p", &vhost, &user, &configure, &write, &read];
    format!("add whatever else this user needs to the three patterns, and {}", command_fix(&words))
}
