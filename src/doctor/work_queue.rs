//! What RabbitMQ says of one work queue: how the queue and its dead-letter queue were declared, and
//! which policies apply. A *work queue* is a queue that the config takes jobs from.

use super::queue_settings::{Settings, in_effect};
use super::side_queues::SideQueues;
use crate::broker::{Declaration, Policies, Policy, dead_queue_name};
use crate::config::QueueConfig;

/// Returns a queue's arguments under the names that policies use.
pub(super) fn argument_settings(declaration: &Declaration) -> Settings {
    let arguments = declaration.arguments.iter();
    arguments
        .filter_map(|(name, value)| Some((name.strip_prefix("x-")?.to_owned(), value.clone())))
        .collect()
}

/// Returns the queue's type. A queue whose type is not known counts as a quorum queue.
pub(super) fn kind_of(declaration: &Declaration) -> &str {
    declaration.kind().unwrap_or("quorum")
}

pub(super) fn settings_in_effect(declaration: &Declaration, policies: &[&Policy]) -> Settings {
    let of_policies = policies.iter().flat_map(|policy| policy.definition.clone()).collect();
    in_effect(kind_of(declaration), &argument_settings(declaration), &of_policies)
}

/// Where the broker sends what it takes out of a queue.
pub(super) enum DeadLetterTarget {
    Exchange(String),
    /// The messages go to this queue, through the default exchange.
    Queue(String),
}

/// What is known of one work queue.
pub(super) struct WorkQueueSetup<'a> {
    pub vhost: &'a str,
    pub name: &'a str,
    pub config: &'a QueueConfig,
    /// The declaration of the work queue itself.
    pub work: &'a Declaration,
    /// The declaration of its dead-letter queue.
    pub dead: &'a Declaration,
    /// All policies of the vhost, or `None` if they cannot be read.
    pub policies: Option<&'a Policies>,
}

impl WorkQueueSetup<'_> {
    /// Returns where the work queue dead-letters to. Returns `None` if it has no dead-letter
    /// exchange, or sends to the dead-letter queue that we declare.
    pub fn foreign_dead_letter_target(&self) -> Option<DeadLetterTarget> {
        let settings = settings_in_effect(self.work, &self.policies_of(self.name, self.work));
        let text = |key| Some(settings.get(key)?.as_str()?.to_owned());
        match text("dead-letter-exchange")? {
            exchange if !exchange.is_empty() => Some(DeadLetterTarget::Exchange(exchange)),
            _ => text("dead-letter-routing-key")
                .filter(|queue| *queue != dead_queue_name(self.name))
                .map(DeadLetterTarget::Queue),
        }
    }

    /// Returns the queues that leasehold declares beside this one, for dead letters, delays and order.
    pub fn side_queues(&self) -> Vec<SideQueues> {
        SideQueues::of(self.name, self.config)
    }

    pub fn policies_of_side_queues(&self, side: &SideQueues) -> Vec<&Policy> {
        let mut policies: Vec<&Policy> = Vec::new();
        for name in &side.names {
            let applying =
                self.policies.into_iter().flat_map(|all| all.applying_to(name, side.kind));
            let new: Vec<_> = applying.filter(|policy| !policies.contains(policy)).collect();
            policies.extend(new);
        }
        policies
    }

    pub fn policies_of(&self, queue: &str, declaration: &Declaration) -> Vec<&Policy> {
        self.policies.map(|all| all.applying_to(queue, kind_of(declaration))).unwrap_or_default()
    }
}
