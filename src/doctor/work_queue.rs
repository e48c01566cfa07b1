//! What RabbitMQ says of one work queue and its side queues: how they were declared, and which
//! policies apply.

use super::queue_settings::{QueueRole, QueueSettings, in_effect};
use super::side_queues::SideQueues;
use crate::broker::{Declaration, Policies, Policy, dead_queue_name};
use crate::config::QueueConfig;

pub(super) struct WorkQueueSetup<'a> {
    pub vhost: &'a str,
    pub name: &'a str,
    pub config: &'a QueueConfig,
    /// The declaration of the work queue itself.
    pub work: Declaration,
    /// The declaration of its dead-letter queue.
    pub dead: Declaration,
    /// All policies of the vhost, or `None` if they cannot be read.
    pub policies: Option<&'a Policies>,
}

/// One queue, or side queues that are checked as one, with the sources of its settings.
pub(super) struct CheckedQueue<'a> {
    pub role: QueueRole,
    pub name: String,
    pub kind: &'a str,
    /// The arguments, under the names that policies use.
    pub arguments: QueueSettings,
    pub policies: Vec<&'a Policy>,
}

impl CheckedQueue<'_> {
    pub fn settings_in_effect(&self) -> QueueSettings {
        let policies = self.policies.iter().flat_map(|policy| policy.definition.clone());
        in_effect(self.kind, &self.arguments, &policies.collect())
    }
}

impl WorkQueueSetup<'_> {
    pub fn work_queue(&self) -> CheckedQueue<'_> {
        let role = |has_dead_letter_exchange| QueueRole::Work { has_dead_letter_exchange };
        let mut queue = self.declared(role(false), self.name.to_owned(), &self.work);
        queue.role = role(queue.settings_in_effect().contains_key("dead-letter-exchange"));
        queue
    }

    pub fn dead_queue(&self) -> CheckedQueue<'_> {
        self.declared(QueueRole::Dead, dead_queue_name(self.name), &self.dead)
    }

    pub fn side_queues(&self) -> Vec<SideQueues> {
        SideQueues::of(self.name, self.config)
    }

    pub fn side_queue(&self, side: SideQueues) -> CheckedQueue<'_> {
        let SideQueues { role, label, names, kind, .. } = side;
        let mut policies = Vec::new();
        for policy in names.iter().flat_map(|name| self.policies_of(name, kind)) {
            if !policies.contains(&policy) {
                policies.push(policy);
            }
        }
        CheckedQueue { role, name: label, kind, arguments: QueueSettings::new(), policies }
    }

    fn declared<'a>(
        &'a self,
        role: QueueRole,
        name: String,
        declaration: &'a Declaration,
    ) -> CheckedQueue<'a> {
        // A queue whose type is not known counts as a quorum queue.
        let kind = declaration.kind().unwrap_or("quorum");
        let arguments = (declaration.arguments.iter())
            .filter_map(|(key, value)| Some((key.strip_prefix("x-")?.to_owned(), value.clone())))
            .collect();
        CheckedQueue { role, policies: self.policies_of(&name, kind), name, kind, arguments }
    }

    fn policies_of(&self, queue: &str, kind: &str) -> Vec<&Policy> {
        self.policies.map(|all| all.applying_to(queue, kind)).unwrap_or_default()
    }
}
