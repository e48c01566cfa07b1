//! Writes the `rabbitmqctl` commands that fix a queue's harmful arguments or policies.

use fancy_regex::escape;
use serde_json::json;

use super::finding::command_fix;
use super::queue_settings::QueueSettings;
use super::side_queues::order_suffixes;
use super::work_queue::WorkQueueSetup;
use crate::broker::{NO_DELIVERY_LIMIT, Policy, dead_queue_name};

/// Returns the fix for a harmful argument. The queue must be deleted, as only a new queue can have
/// other arguments.
pub(super) fn recreate_queue(setup: &WorkQueueSetup, queue: &str) -> String {
    let delete = command_fix(&["rabbitmqctl", "delete_queue", "-p", setup.vhost, queue]);
    format!("change whatever declares it, move its messages away, and then {delete}")
}

/// Returns a command that gives the work queue a policy with `definition`, and a dead-letter
/// exchange if it lacks one. Only one policy applies to a queue, so `definition` must repeat what
/// is worth keeping of the `overridden` one.
pub(super) fn set_work_queue_policy(
    setup: &WorkQueueSetup,
    overridden: &Policy,
    mut definition: QueueSettings,
) -> String {
    let has_exchange = setup.work.arguments.contains_key("x-dead-letter-exchange")
        || definition.contains_key("dead-letter-exchange");
    // An operator policy applies on top of the ordinary one, and cannot set a dead-letter exchange.
    if !has_exchange && !overridden.is_operator_policy {
        definition.insert("dead-letter-exchange".to_owned(), json!(""));
        definition.insert("dead-letter-routing-key".to_owned(), json!(dead_queue_name(setup.name)));
        // Only a quorum queue can dead-letter at least once, and only with this `overflow`.
        if setup.work.kind() != Some("classic") {
            definition.insert("dead-letter-strategy".to_owned(), json!("at-least-once"));
            definition.insert("overflow".to_owned(), json!("reject-publish"));
        }
    }
    let name = format!("leasehold-{}", setup.name);
    let pattern = format!("^{}$", escape(setup.name));
    set_policy(setup, overridden, &name, &pattern, definition)
}

/// Returns a command that takes the side queues out of the `overridden` policy, by giving them a
/// harmless one.
pub(super) fn exempt_side_queues(setup: &WorkQueueSetup, overridden: &Policy) -> String {
    let suffixes = [&["dead", "delay"], order_suffixes(setup.config)].concat().join("|");
    let pattern = format!(r"^{}\.({suffixes})(\.|$)", escape(setup.name));
    let name = format!("leasehold-{}-side-queues", setup.name);
    set_policy(setup, overridden, &name, &pattern, QueueSettings::new())
}

/// Returns a command that sets a policy with a higher priority than the `overridden` one.
fn set_policy(
    setup: &WorkQueueSetup,
    overridden: &Policy,
    name: &str,
    pattern: &str,
    mut definition: QueueSettings,
) -> String {
    // A policy cannot be empty, so an empty one gets a setting that our queues have anyway.
    let (command, key, value) = match overridden.is_operator_policy {
        true => ("set_operator_policy", "delivery-limit", json!(NO_DELIVERY_LIMIT)),
        false => ("set_policy", "overflow", json!("reject-publish")),
    };
    if definition.is_empty() {
        definition.insert(key.to_owned(), value);
    }
    let priority = overridden.priority.saturating_add(1).to_string();
    let definition = json!(definition).to_string();
    let options = ["-p", setup.vhost, "--apply-to", "queues", "--priority", &priority];
    command_fix(&[&["rabbitmqctl", command], &options[..], &[name, pattern, &definition]].concat())
}
