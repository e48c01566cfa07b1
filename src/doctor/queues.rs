//! Checks the arguments and policies of a work queue and of its *side queues*: its dead-letter queue, its delay
//! queues, and the queues that hold the jobs of an ordered queue.
//!
//! In a `WorkQueueSetup`, `work` and `dead` say how the work queue and its dead-letter queue were declared, and
//! `policies` is `None` if the vhost's policies cannot be read. `Settings` are arguments or a policy's definition,
//! under the names that policies use. `risk_to_jobs` describes the harm of one setting, or gives `None` if it is safe.

use serde_json::Value;

use super::finding::Finding;
use super::finding::Severity::{Note, Problem, Warning};
use super::queue_fixes::{exempt_side_queues, recreate_queue, set_work_queue_policy};
use super::queue_settings::{QueueRole, Settings, in_effect, risk_to_jobs};
use super::side_queues::SideQueues;
use super::work_queue::{WorkQueueSetup, argument_settings, kind_of, settings_in_effect};
use crate::broker::{Declaration, Policy, dead_queue_name};

/// The priority for a policy of ours that has to override one whose priority we cannot see.
const HIGH_PRIORITY: i64 = 1000;

fn format_setting(key: &str, value: &Value) -> String {
    if value.is_null() { format!("`{key}`") } else { format!("`{key}: {value}`") }
}

impl WorkQueueSetup<'_> {
    /// Checks the work queue, its dead-letter queue and its other side queues.
    pub fn findings(&self) -> Vec<Finding> {
        let name = self.name;
        let dead = dead_queue_name(name);
        let mut findings = self.check_declaration(name, self.work);
        if self.work.kind() == Some("stream") {
            return findings;
        }
        findings.extend(self.check_declaration(&dead, self.dead));

        let policies = self.policies_of(name, self.work);
        let has_dead_letter_exchange =
            settings_in_effect(self.work, &policies).contains_key("dead-letter-exchange");
        let role = QueueRole::Work { has_dead_letter_exchange };
        let arguments = argument_settings(self.work);
        findings.extend(self.check_arguments(role, name, self.work, &policies));
        findings.extend(self.check_policies(role, name, kind_of(self.work), &arguments, &policies));
        if !has_dead_letter_exchange {
            findings.extend(self.no_dead_letter_exchange(&policies));
        }

        let none = Settings::new();
        let policies = self.policies_of(&dead, self.dead);
        findings.extend(self.check_arguments(QueueRole::Dead, &dead, self.dead, &policies));
        findings.extend(self.check_policies(
            QueueRole::Dead,
            &dead,
            kind_of(self.dead),
            &none,
            &policies,
        ));

        for side in self.side_queues().iter().filter(|side| side.role != QueueRole::Dead) {
            let policies = self.policies_of_side_queues(side);
            findings.extend(self.check_policies(
                side.role,
                &side.label,
                side.kind,
                &none,
                &policies,
            ));
        }
        findings
    }

    /// Checks that an ordered queue can keep its order. `has_default_limit` says whether quorum
    /// queues have a delivery limit by default, as they do from RabbitMQ 4.0.
    pub fn order_findings(&self, has_default_limit: bool) -> Vec<Finding> {
        let arguments = argument_settings(self.work);
        let policies = self.policies_of(self.name, self.work);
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

    /// Checks `effects`, the settings that a probe found on a queue named like the `side` queues. A *probe*
    /// measures the effects of policies by trying them on a queue of its own.
    pub fn probe_findings(&self, side: &SideQueues, effects: &Settings) -> Vec<Finding> {
        // A fix sets a policy whose priority is one above that of the policy that it overrides.
        let unseen = Policy { priority: HIGH_PRIORITY - 1, ..Policy::default() };
        let fix = format!("if it is not an operator policy, {}", exempt_side_queues(self, &unseen));
        let finding_for = |(key, value): (&String, &Value)| {
            let risk = risk_to_jobs(side.role, key, value, effects)?;
            let what = format!(
                "a policy gives {} {}, which {risk}",
                side.label,
                format_setting(key, value)
            );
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
        // AMQP cannot read a queue's arguments, so they are found one by one from the broker's refusals of declares.
        // That search ended early, as when a long name pushes the value out of a refusal's 255 bytes, so the queue may
        // have more than were found. The fix names the one argument that is then taken from the config, as a queue with
        // a single active consumer must be consumed with a fixed window.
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

    fn check_arguments(
        &self,
        role: QueueRole,
        queue: &str,
        declaration: &Declaration,
        policies: &[&Policy],
    ) -> Vec<Finding> {
        let arguments = argument_settings(declaration);
        let all = settings_in_effect(declaration, policies);
        // An `overflow` that a policy replaces is that policy's fault.
        let is_replaced = |key: &str| {
            let sets_it = |policy: &&Policy| policy.definition.contains_key(key);
            key == "overflow" && kind_of(declaration) == "quorum" && policies.iter().any(sets_it)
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
            let what = format!("{queue} has the argument {argument}, which {risk}");
            let severity = if is_certain(key) { Problem } else { Warning };
            Some(Finding::of_queue(severity, self.name, what).fix(recreate_queue(self, queue)))
        };
        arguments.iter().filter(|(key, _)| !is_replaced(key)).filter_map(finding_for).collect()
    }

    fn check_policies(
        &self,
        role: QueueRole,
        queue: &str,
        kind: &str,
        arguments: &Settings,
        policies: &[&Policy],
    ) -> Vec<Finding> {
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
                    "the {policy_kind} {:?} gives {queue} {}, which {risk}",
                    policy.name,
                    format_setting(key, value)
                );
                findings.push(Finding::of_queue(Problem, self.name, what).fix(&fix));
            }
        }
        findings
    }

    /// Returns the finding for a work queue with no dead-letter exchange. A classic queue needs
    /// none, as it has no delivery limit.
    fn no_dead_letter_exchange(&self, policies: &[&Policy]) -> Option<Finding> {
        if self.work.kind() == Some("classic") {
            return None;
        }
        let (severity, what) = match self.policies {
            Some(_) => (
                Problem,
                "it has no dead-letter exchange, so RabbitMQ drops a job at its delivery limit",
            ),
            None => (
                Warning,
                "unless a policy gives it a dead-letter exchange, RabbitMQ drops a job at its delivery limit",
            ),
        };
        // With no policy to override, the fix gets the priority 0, which is one above this.
        let none = Policy { priority: -1, ..Policy::default() };
        let current = policies
            .iter()
            .find(|policy| !policy.is_operator_policy)
            .map_or(&none, |policy| policy);
        let fix = set_work_queue_policy(self, current, current.definition.clone());
        Some(Finding::of_queue(severity, self.name, what).fix(fix))
    }
}
