//! Says which settings of a RabbitMQ queue put its jobs at risk. A queue gets its settings from the
//! arguments that it was declared with, and from the broker's policies.

use serde_json::{Map, Value};

use crate::broker::NO_DELIVERY_LIMIT;

/// A queue's settings by key, as in a policy's definition.
pub(super) type QueueSettings = Map<String, Value>;

/// The lowest safe `delivery-limit` that a policy can give a work queue. A daemon replaces a message with a copy, whose
/// count starts again, after 2 to 10 deliveries: half of the declared `x-delivery-limit`, whatever a policy says.
const MIN_DELIVERY_LIMIT: u64 = 10;

/// What leasehold uses a queue for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum QueueRole {
    Work {
        has_dead_letter_exchange: bool,
    },
    Dead,
    Delay,
    /// The queue holds the jobs that a sequencer has forwarded, or has set aside to wait or to be parked.
    Ordered,
}

/// Returns the settings that a queue of this kind runs with. An argument overrides a policy, except
/// for a quorum queue's `overflow`. The result is exact only for text values, as RabbitMQ combines
/// numeric limits by other rules.
pub(super) fn in_effect(
    kind: &str,
    arguments: &QueueSettings,
    policies: &QueueSettings,
) -> QueueSettings {
    let mut settings: QueueSettings =
        policies.clone().into_iter().chain(arguments.clone()).collect();
    if kind == "quorum"
        && let Some(overflow) = policies.get("overflow").or(arguments.get("overflow"))
    {
        // A quorum queue knows no `reject-publish-dlx`, and falls back to its default.
        let overflow = if overflow == "reject-publish" { "reject-publish" } else { "drop-head" };
        settings.insert("overflow".to_owned(), overflow.into());
    }
    settings
}

/// Describes the risk that the setting `key: value` poses to a queue's jobs, or returns `None` if
/// it is safe. `settings` are all that the queue has in effect.
pub(super) fn risk_to_jobs(
    role: QueueRole,
    key: &str,
    value: &Value,
    settings: &QueueSettings,
) -> Option<&'static str> {
    let rejects_when_full =
        settings.get("overflow").and_then(Value::as_str).is_some_and(|how| how != "drop-head");
    let is_below = |least: u64| value.as_u64().is_some_and(|limit| limit < least);
    let wants_at_least_once =
        settings.get("dead-letter-strategy").is_some_and(|strategy| strategy == "at-least-once");
    let drops_jobs = role == QueueRole::Work { has_dead_letter_exchange: false };
    Some(match (role, key) {
        (_, "expires") => {
            "deletes the queue, with all in it, once it has been unused for that long"
        }
        (_, "message-ttl") if drops_jobs => "drops jobs that have waited that long",
        (_, "max-length" | "max-length-bytes") if drops_jobs && !rejects_when_full => {
            "drops the oldest jobs"
        }
        (QueueRole::Work { .. }, "delivery-limit") if is_below(MIN_DELIVERY_LIMIT) => {
            "gives up on jobs that were only handed back a few times, as in a rolling restart"
        }
        (QueueRole::Work { has_dead_letter_exchange: true }, "overflow")
            if !rejects_when_full && wants_at_least_once =>
        {
            "turns at-least-once dead-lettering off, so the broker can lose a job on its way there"
        }
        (QueueRole::Dead, "message-ttl") => "deletes dead letters after that long",
        (QueueRole::Dead, "max-length" | "max-length-bytes") => {
            "drops old dead letters, or holds up jobs that cannot become one"
        }
        (QueueRole::Dead, "delivery-limit") if is_below(NO_DELIVERY_LIMIT.into()) => {
            "deletes a dead letter that other tools read that often"
        }
        (QueueRole::Delay, "message-ttl") => {
            "cuts delays short, so a replica must delay each job again for the rest"
        }
        (QueueRole::Delay, "dead-letter-routing-key") => {
            "makes delayed jobs come back early, so a replica must delay each again"
        }
        (QueueRole::Delay, "max-length" | "max-length-bytes") => {
            "holds up retries once the queue is full"
        }
        (QueueRole::Delay, "overflow") if !rejects_when_full => {
            "lets the broker lose jobs between delay queues"
        }
        (QueueRole::Ordered, "message-ttl") => {
            "dead-letters jobs that have waited that long, and later ones then pass them"
        }
        (QueueRole::Ordered, "max-length" | "max-length-bytes") => {
            "holds up all keys, or takes jobs out of their order, once the queue is full"
        }
        (QueueRole::Ordered, "delivery-limit") if is_below(NO_DELIVERY_LIMIT.into()) => {
            "dead-letters jobs that have waited through that many restarts"
        }
        _ => return None,
    })
}
