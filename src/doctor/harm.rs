//! What a queue's setting does to the jobs in it.

use serde_json::{Map, Value};

use crate::broker::NO_DELIVERY_LIMIT;

/// Keys and values, as in a policy's definition.
pub(super) type Settings = Map<String, Value>;

/// A daemon replaces a message that has been delivered this often with a copy.
const DELIVERIES_NEEDED: u64 = 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// `keeps_dropped` if it has a dead-letter exchange.
    Work {
        keeps_dropped: bool,
    },
    Dead,
    Delay,
    /// It holds the jobs of an ordered queue that have a place.
    Ordered,
}

/// The settings that a queue of this kind runs with, as far as they are text. An argument beats a
/// policy, except for a quorum queue's `overflow`.
pub(super) fn in_effect(kind: &str, arguments: &Settings, policies: &Settings) -> Settings {
    let mut settings: Settings = policies.clone().into_iter().chain(arguments.clone()).collect();
    if kind == "quorum"
        && let Some(overflow) = policies.get("overflow").or(arguments.get("overflow"))
    {
        // A quorum queue knows no `reject-publish-dlx`, and falls back to its default.
        let overflow = if overflow == "reject-publish" { "reject-publish" } else { "drop-head" };
        settings.insert("overflow".to_owned(), overflow.into());
    }
    settings
}

/// What a setting does to the jobs in a queue that has these `settings` in effect, if it harms them.
pub(super) fn harm(
    role: Role,
    key: &str,
    value: &Value,
    settings: &Settings,
) -> Option<&'static str> {
    let refuses =
        settings.get("overflow").and_then(Value::as_str).is_some_and(|how| how != "drop-head");
    let is_below = |least: u64| value.as_u64().is_some_and(|limit| limit < least);
    let wants_at_least_once =
        settings.get("dead-letter-strategy").is_some_and(|it| it == "at-least-once");
    let drops = role == Role::Work { keeps_dropped: false };
    Some(match (role, key) {
        (_, "expires") => {
            "deletes the queue, with all in it, once it has been unused for that long"
        }
        (_, "message-ttl") if drops => "drops jobs that have waited that long",
        (_, "max-length" | "max-length-bytes") if drops && !refuses => "drops the oldest jobs",
        (Role::Work { .. }, "delivery-limit") if is_below(DELIVERIES_NEEDED) => {
            "gives up on jobs that were only handed back a few times, as in a rolling restart"
        }
        (Role::Work { keeps_dropped: true }, "overflow") if !refuses && wants_at_least_once => {
            "turns at-least-once dead-lettering off, so the broker can lose a job on its way there"
        }
        (Role::Dead, "message-ttl") => "deletes dead letters after that long",
        (Role::Dead, "max-length" | "max-length-bytes") => {
            "drops old dead letters, or holds up jobs that cannot become one"
        }
        (Role::Dead, "delivery-limit") if is_below(NO_DELIVERY_LIMIT.into()) => {
            "deletes a dead letter that other tools read that often"
        }
        (Role::Delay, "message-ttl") => {
            "cuts delays short, so a replica must delay each job again for the rest"
        }
        (Role::Delay, "dead-letter-routing-key") => {
            "makes delayed jobs come back early, so a replica must delay each again"
        }
        (Role::Delay, "max-length" | "max-length-bytes") => {
            "holds up retries once the queue is full"
        }
        (Role::Delay, "overflow") if !refuses => "lets the broker lose jobs between delay queues",
        (Role::Ordered, "message-ttl") => {
            "dead-letters jobs that have waited that long, and later ones then pass them"
        }
        (Role::Ordered, "max-length" | "max-length-bytes") => {
            "holds up all keys, or takes jobs out of their order, once the queue is full"
        }
        (Role::Ordered, "delivery-limit") if is_below(NO_DELIVERY_LIMIT.into()) => {
            "dead-letters jobs that have waited through that many restarts"
        }
        _ => return None,
    })
}
