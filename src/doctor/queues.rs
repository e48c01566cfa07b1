//! Checks the arguments and policies of a work queue and of its side queues.

use serde_json::Value;

use super::finding::Finding;
use super::finding::Severity::{Note, Problem, Warning};
use super::queue_fixes::{exempt_side_queues, recreate_queue, set_work_queue_policy};
use super::queue_settings::{QueueRole, QueueSettings, in_effect, risk_to_jobs};
use super::side_queues::SideQueues;
use super::work_queue::{CheckedQueue, WorkQueueSetup};
use crate::broker::{Declaration, Policy};

/// The priority for a policy of ours that has to override one whose priority we cannot see.
const HIGH_PRIORITY: i64 = 1000;

fn format_setting(key: &str, value: &Value) -> String {
    if value.is_null() { format!("`{key}`") } else { format!("`{key}: {value}`") }
}

impl WorkQueueSetup<'_> {
    pub fn findings(&self) -> Vec<Finding> {
        let (work, dead) = (self.work_queue(), self.dead_queue());
        let mut findings = self.check_declaration(&work.name, &self.work);
        if work.kind == "stream" {
            return findings;
        }
        findings.extend(self.check_declaration(&dead.name, &self.dead));
        findings.extend(self.check_arguments(&work));
        findings.extend(self.check_policies(&work));
        findings.extend(self.check_dead_letter_exchange(&work));
        findings.extend(self.check_arguments(&dead));
        findings.extend(self.check_policies(&dead));
        for side in self.side_queues().into_iter().filter(|side| side.role != QueueRole::Dead) {
            findings.extend(self.check_policies(&self.side_queue(side)));
        }
        findings
    }

    /// Checks that an ordered queue can keep its order. `has_default_limit` says whether quorum
    /// queues have a delivery limit by default, as they do from RabbitMQ 4.0.
    pub fn order_findings(&self, has_default_limit: bool) -> Vec<Finding> {
        let CheckedQueue { arguments, policies, .. } = self.work_queue();
        let all = policies.iter().map(|policy| &policy.definition).chain([&arguments]);
        let limits: Vec<_> =
            all.filter_map(|settings| settings.get("delivery-limit")?.as_i64()).collect();
        // A negative limit means that there is none.
        let has_limit =
            limits.iter().any(|&limit| limit >= 0) || limits.is_empty() && has_default_limit;
        let finding = |severity, why| {
            let what = format!("{} cannot keep order: {why}", self.name);
            Finding::of_queue(severity, self.name, what)
        };
        let mut findings = Vec::new();
        if arguments.contains_key("max-priority") {
            findings
                .push(finding(Problem, "it has priorities").fix(recreate_queue(self, self.name)));
        }
        if self.work.is_quorum() && !has_limit {
            let severity = if self.policies.is_some() { Problem } else { Warning };
            let why = "with no delivery limit, what a crashed replica held goes to its back";
            findings.push(finding(severity, why).fix("give it a `delivery-limit` with a policy"));
        }
        findings
    }

    /// Checks `effects`, the settings that a probe found on a queue named like the `side` queues.
    pub fn probe_findings(&self, side: &SideQueues, effects: &QueueSettings) -> Vec<Finding> {
        // A fix sets a policy whose priority is one above that of the policy that it overrides.
        let unseen = Policy { priority: HIGH_PRIORITY - 1, ..Policy::default() };
        let fix = format!("if it is not an operator policy, {}", exempt_side_queues(self, &unseen));
        let finding_for = |(key, value): (&String, &Value)| {
            let risk = risk_to_jobs(side.role, key, value, effects)?;
            let setting = format_setting(key, value);
            let what = format!("a policy gives {} {setting}, which {risk}", side.label);
            Some(Finding::of_queue(Problem, self.name, what).fix(&fix))
        };
        effects.iter().filter_map(finding_for).collect()
    }

    fn check_declaration(&self, queue: &str, declaration: &Declaration) -> Vec<Finding> {
        let mut findings = Vec::new();
        let mut add_problem = |what: &str| {
            let finding = Finding::of_queue(Problem, self.name, format!("{queue} {what}"));
            findings.push(finding.fix(recreate_queue(self, queue)));
        };
        if declaration.kind() == Some("stream") {
            add_problem("is a stream, which skips messages and takes none back");
        }
        if declaration.is_transient {
            add_problem("is not durable, so a restart of the broker empties it");
        }
        if declaration.is_auto_delete {
            add_problem("is auto-delete, so it goes with its last consumer, messages and all");
        }
        // The fix names the one argument that is then taken from the config, as a queue with a single
        // active consumer must be consumed with a fixed window.
        if declaration.is_partial {
            let what = format!(
                "not all arguments of {queue} can be read, as its name is long or we may not configure it"
            );
            let fix = "if it has a single active consumer, say so in its `arguments` in the config";
            findings.push(Finding::of_queue(Note, self.name, what).fix(fix));
        }
        if declaration.has_single_active_consumer() {
            let what = format!(
                "{queue} has a single active consumer, so one replica works on it at a time"
            );
            findings.push(Finding::of_queue(Note, self.name, what));
        }
        findings
    }

    fn check_arguments(&self, queue: &CheckedQueue) -> Vec<Finding> {
        let &CheckedQueue { role, kind, ref name, ref arguments, ref policies } = queue;
        let all = queue.settings_in_effect();
        // An `overflow` that a policy replaces is that policy's fault.
        let is_replaced = |key: &str| {
            let sets_it = |policy: &&Policy| policy.definition.contains_key(key);
            key == "overflow" && kind == "quorum" && policies.iter().any(sets_it)
        };
        // A policy that we cannot see may give the queue the dead-letter exchange or the `overflow`
        // that it lacks.
        let is_certain = |key: &str| {
            let with_exchange = QueueRole::Work { has_dead_letter_exchange: true };
            self.policies.is_some()
                || role == QueueRole::Dead
                || risk_to_jobs(with_exchange, key, &arguments[key], &all).is_some()
        };
        let finding_for = |(key, value): (&String, &Value)| {
            let risk = risk_to_jobs(role, key, value, &all)?;
            let argument = format_setting(&format!("x-{key}"), value);
            let what = format!("{name} has the argument {argument}, which {risk}");
            let severity = if is_certain(key) { Problem } else { Warning };
            Some(Finding::of_queue(severity, self.name, what).fix(recreate_queue(self, name)))
        };
        arguments.iter().filter(|(key, _)| !is_replaced(key)).filter_map(finding_for).collect()
    }

    fn check_policies(&self, queue: &CheckedQueue) -> Vec<Finding> {
        let &CheckedQueue { role, kind, ref name, ref arguments, ref policies } = queue;
        let mut findings = Vec::new();
        for policy in policies {
            let all = in_effect(kind, arguments, &policy.definition);
            let is_safe =
                |(key, value): &(String, Value)| risk_to_jobs(role, key, value, &all).is_none();
            let fix = match role {
                QueueRole::Work { .. } => {
                    let kept = policy.definition.clone().into_iter().filter(is_safe).collect();
                    set_work_queue_policy(self, policy, kept)
                }
                QueueRole::Dead | QueueRole::Delay | QueueRole::Ordered => {
                    exempt_side_queues(self, policy)
                }
            };
            let policy_kind = if policy.is_operator_policy { "operator policy" } else { "policy" };
            for (key, value) in &policy.definition {
                let Some(risk) = risk_to_jobs(role, key, value, &all) else { continue };
                let what = format!(
                    "the {policy_kind} {:?} gives {name} {}, which {risk}",
                    policy.name,
                    format_setting(key, value)
                );
                findings.push(Finding::of_queue(Problem, self.name, what).fix(&fix));
            }
        }
        findings
    }

    fn check_dead_letter_exchange(&self, work: &CheckedQueue) -> Option<Finding> {
        // A classic queue needs none, as it has no delivery limit.
        if work.kind == "classic"
            || work.role == (QueueRole::Work { has_dead_letter_exchange: true })
        {
            return None;
        }
        let (severity, when) = match self.policies {
            Some(_) => (Problem, "it has no dead-letter exchange, so"),
            None => (Warning, "unless a policy gives it a dead-letter exchange,"),
        };
        let what = format!("{when} RabbitMQ drops a job at its delivery limit");
        // With no policy to override, the fix gets the priority 0, which is one above this.
        let none = Policy { priority: -1, ..Policy::default() };
        let current = work.policies.iter().copied().find(|policy| !policy.is_operator_policy);
        let current = current.unwrap_or(&none);
        let fix = set_work_queue_policy(self, current, current.definition.clone());
        Some(Finding::of_queue(severity, self.name, what).fix(fix))
    }
}
