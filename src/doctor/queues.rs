//! Judging the arguments and policies of a work queue and of the queues beside it.

use fancy_regex::escape;
use serde_json::{Value, json};

use super::finding::Severity::{Note, Problem, Warning};
use super::finding::{Finding, run};
use super::harm::{Role, Settings, harm, in_effect};
use super::side_queues::{SideQueues, order_suffixes};
use crate::broker::{Declaration, NO_DELIVERY_LIMIT, Policies, Policy, dead_name};
use crate::config::QueueConfig;

/// For a policy of ours that has to beat one whose priority we cannot see.
const HIGH_PRIORITY: i64 = 1000;

fn setting(key: &str, value: &Value) -> String {
    if value.is_null() { format!("`{key}`") } else { format!("`{key}: {value}`") }
}

/// A queue's arguments under the names that policies use.
fn own_settings(declaration: &Declaration) -> Settings {
    let arguments = declaration.arguments.iter();
    arguments
        .filter_map(|(name, value)| Some((name.strip_prefix("x-")?.to_owned(), value.clone())))
        .collect()
}

/// A declaration that cannot be read counts as that of a quorum queue.
fn kind_of(declaration: &Declaration) -> &str {
    declaration.kind().unwrap_or("quorum")
}

fn settings_in_effect(declaration: &Declaration, policies: &[&Policy]) -> Settings {
    let of_policies = policies.iter().flat_map(|policy| policy.definition.clone()).collect();
    in_effect(kind_of(declaration), &own_settings(declaration), &of_policies)
}

/// Where the broker sends what it takes out of a queue.
pub(super) enum DeadLetterTarget {
    Exchange(String),
    /// It goes through the default exchange.
    Queue(String),
}

/// What is known of one work queue.
pub(super) struct Family<'a> {
    pub vhost: &'a str,
    pub name: &'a str,
    pub config: &'a QueueConfig,
    pub work: &'a Declaration,
    pub dead: &'a Declaration,
    /// `None` if they cannot be read.
    pub policies: Option<&'a Policies>,
}

impl Family<'_> {
    pub fn findings(&self) -> Vec<Finding> {
        let (name, dead) = (self.name, dead_name(self.name));
        let mut findings = self.judge_kind(name, self.work);
        if self.work.kind() == Some("stream") {
            return findings;
        }
        findings.extend(self.judge_kind(&dead, self.dead));

        let policies = self.applying_to(name, self.work);
        let keeps_dropped =
            settings_in_effect(self.work, &policies).contains_key("dead-letter-exchange");
        let role = Role::Work { keeps_dropped };
        findings.extend(self.judge_arguments(role, name, self.work, &policies));
        findings.extend(self.judge_policies(
            role,
            name,
            kind_of(self.work),
            &own_settings(self.work),
            &policies,
        ));
        findings
            .extend((!keeps_dropped).then(|| self.no_dead_letter_exchange(&policies)).flatten());

        let policies = self.applying_to(&dead, self.dead);
        findings.extend(self.judge_arguments(Role::Dead, &dead, self.dead, &policies));
        findings.extend(self.judge_policies(
            Role::Dead,
            &dead,
            kind_of(self.dead),
            &Settings::new(),
            &policies,
        ));

        for side in self.side_queues().iter().filter(|side| side.role != Role::Dead) {
            let policies = self.applying_to_any(side);
            findings.extend(self.judge_policies(
                side.role,
                &side.label,
                side.kind,
                &Settings::new(),
                &policies,
            ));
        }
        findings
    }

    /// `None` if the work queue has no dead-letter exchange, or sends to the queue that we declare.
    pub fn foreign_dead_letter_target(&self) -> Option<DeadLetterTarget> {
        let settings = settings_in_effect(self.work, &self.applying_to(self.name, self.work));
        let text = |key| Some(settings.get(key)?.as_str()?.to_owned());
        match text("dead-letter-exchange")? {
            exchange if !exchange.is_empty() => Some(DeadLetterTarget::Exchange(exchange)),
            _ => text("dead-letter-routing-key")
                .filter(|queue| *queue != dead_name(self.name))
                .map(DeadLetterTarget::Queue),
        }
    }

    /// For an ordered queue. From RabbitMQ 4.0 a quorum queue `has_default_limit`.
    pub fn order_findings(&self, has_default_limit: bool) -> Vec<Finding> {
        let (own, policies) = (own_settings(self.work), self.applying_to(self.name, self.work));
        let all = policies.iter().map(|policy| &policy.definition).chain([&own]);
        let limits: Vec<_> = all.filter_map(|it| it.get("delivery-limit")?.as_i64()).collect();
        let has_limit =
            limits.iter().any(|&limit| limit >= 0) || limits.is_empty() && has_default_limit;
        let finding = |severity, why| {
            Finding::of_queue(
                severity,
                self.name,
                format!("{} cannot keep order: {why}", self.name),
            )
        };
        let mut findings = Vec::new();
        if own.contains_key("max-priority") {
            findings.push(finding(Problem, "it has priorities").fix(self.replace(self.name)));
        }
        if self.work.is_quorum() && !has_limit {
            let severity = if self.policies.is_some() { Problem } else { Warning };
            let why = "with no delivery limit, what a crashed replica held goes to its back";
            findings.push(finding(severity, why).fix("give it a `delivery-limit` with a policy"));
        }
        findings
    }

    pub fn side_queues(&self) -> Vec<SideQueues> {
        SideQueues::of(self.name, self.config)
    }

    /// `effects` are those that a probe found on a queue named like these.
    pub fn probe_findings(&self, side: &SideQueues, effects: &Settings) -> Vec<Finding> {
        let unseen = Policy { priority: HIGH_PRIORITY - 1, ..Policy::default() };
        let fix = format!("if it is not an operator policy, {}", self.exempt_side_queues(&unseen));
        let judge = |(key, value): (&String, &Value)| {
            let harm = harm(side.role, key, value, effects)?;
            let what =
                format!("a policy gives {} {}, which {harm}", side.label, setting(key, value));
            Some(Finding::of_queue(Problem, self.name, what).fix(&fix))
        };
        effects.iter().filter_map(judge).collect()
    }

    fn applying_to_any(&self, side: &SideQueues) -> Vec<&Policy> {
        let mut policies: Vec<&Policy> = Vec::new();
        for name in &side.names {
            let applying =
                self.policies.into_iter().flat_map(|all| all.applying_to(name, side.kind));
            let new: Vec<_> = applying.filter(|policy| !policies.contains(policy)).collect();
            policies.extend(new);
        }
        policies
    }

    fn applying_to(&self, queue: &str, declaration: &Declaration) -> Vec<&Policy> {
        self.policies.map(|all| all.applying_to(queue, kind_of(declaration))).unwrap_or_default()
    }

    fn judge_kind(&self, queue: &str, declaration: &Declaration) -> Vec<Finding> {
        let problems = [
            (
                declaration.kind() == Some("stream"),
                "is a stream, which skips messages and takes none back",
            ),
            (declaration.is_transient, "is not durable, so a restart of the broker empties it"),
            (
                declaration.is_auto_delete,
                "is auto-delete, so it goes with its last consumer, messages and all",
            ),
        ];
        let mut findings: Vec<_> = (problems.into_iter().filter(|(holds, _)| *holds))
            .map(|(_, what)| {
                Finding::of_queue(Problem, self.name, format!("{queue} {what}"))
                    .fix(self.replace(queue))
            })
            .collect();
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

    /// Only a new queue can have other arguments.
    fn replace(&self, queue: &str) -> String {
        let delete = run(&["rabbitmqctl", "delete_queue", "-p", self.vhost, queue]);
        format!("change whatever declares it, move its messages away, and then {delete}")
    }

    fn judge_arguments(
        &self,
        role: Role,
        queue: &str,
        declaration: &Declaration,
        policies: &[&Policy],
    ) -> Vec<Finding> {
        let own = own_settings(declaration);
        let all = settings_in_effect(declaration, policies);
        // An `overflow` that a policy replaces is that policy's fault.
        let is_replaced = |key: &str| {
            let sets_it = |policy: &&Policy| policy.definition.contains_key(key);
            key == "overflow" && kind_of(declaration) == "quorum" && policies.iter().any(sets_it)
        };
        // A policy that we cannot see may give it the dead-letter exchange or the overflow that it lacks.
        let is_certain = |key: &str| {
            let with_exchange = Role::Work { keeps_dropped: true };
            self.policies.is_some()
                || role == Role::Dead
                || harm(with_exchange, key, &own[key], &all).is_some()
        };
        let judge = |(key, value): (&String, &Value)| {
            let harm = harm(role, key, value, &all)?;
            let what = format!(
                "{queue} has the argument {}, which {harm}",
                setting(&format!("x-{key}"), value)
            );
            let severity = if is_certain(key) { Problem } else { Warning };
            Some(Finding::of_queue(severity, self.name, what).fix(self.replace(queue)))
        };
        own.iter().filter(|(key, _)| !is_replaced(key)).filter_map(judge).collect()
    }

    fn judge_policies(
        &self,
        role: Role,
        queue: &str,
        kind: &str,
        own: &Settings,
        policies: &[&Policy],
    ) -> Vec<Finding> {
        let mut findings = Vec::new();
        for policy in policies {
            let all = in_effect(kind, own, &policy.definition);
            let harmless = |(key, value): &(String, Value)| harm(role, key, value, &all).is_none();
            let fix = match role {
                Role::Work { .. } => self.set_for_work_queue(
                    policy,
                    policy.definition.clone().into_iter().filter(harmless).collect(),
                ),
                Role::Dead | Role::Delay | Role::Ordered => self.exempt_side_queues(policy),
            };
            let sort = if policy.is_operators { "operator policy" } else { "policy" };
            for (key, value) in &policy.definition {
                let Some(harm) = harm(role, key, value, &all) else { continue };
                let what = format!(
                    "the {sort} {:?} gives {queue} {}, which {harm}",
                    policy.name,
                    setting(key, value)
                );
                findings.push(Finding::of_queue(Problem, self.name, what).fix(&fix));
            }
        }
        findings
    }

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
        let none = Policy { priority: -1, ..Policy::default() };
        let current =
            policies.iter().find(|policy| !policy.is_operators).map_or(&none, |policy| policy);
        let definition = current.definition.clone();
        Some(
            Finding::of_queue(severity, self.name, what)
                .fix(self.set_for_work_queue(current, definition)),
        )
    }

    /// Only one policy applies to a queue, so ours carries on the `definition` of the one that it beats.
    fn set_for_work_queue(&self, beaten: &Policy, mut definition: Settings) -> String {
        let has_exchange = self.work.arguments.contains_key("x-dead-letter-exchange")
            || definition.contains_key("dead-letter-exchange");
        if !has_exchange && !beaten.is_operators {
            definition.insert("dead-letter-exchange".to_owned(), json!(""));
            definition.insert("dead-letter-routing-key".to_owned(), json!(dead_name(self.name)));
            if self.work.kind() != Some("classic") {
                definition.insert("dead-letter-strategy".to_owned(), json!("at-least-once"));
                definition.insert("overflow".to_owned(), json!("reject-publish"));
            }
        }
        let (name, pattern) =
            (format!("leasehold-{}", self.name), format!("^{}$", escape(self.name)));
        self.set_policy(beaten, &name, &pattern, definition)
    }

    fn exempt_side_queues(&self, beaten: &Policy) -> String {
        let suffixes = [&["dead", "delay"], order_suffixes(self.config)].concat().join("|");
        let pattern = format!(r"^{}\.({suffixes})(\.|$)", escape(self.name));
        self.set_policy(
            beaten,
            &format!("leasehold-{}-side-queues", self.name),
            &pattern,
            Settings::new(),
        )
    }

    fn set_policy(
        &self,
        beaten: &Policy,
        name: &str,
        pattern: &str,
        mut definition: Settings,
    ) -> String {
        // A policy cannot be empty, so it says what our queues have anyway.
        let (command, key, value) = match beaten.is_operators {
            true => ("set_operator_policy", "delivery-limit", json!(NO_DELIVERY_LIMIT)),
            false => ("set_policy", "overflow", json!("reject-publish")),
        };
        if definition.is_empty() {
            definition.insert(key.to_owned(), value);
        }
        let (priority, definition) =
            (beaten.priority.saturating_add(1).to_string(), json!(definition).to_string());
        let options = ["-p", self.vhost, "--apply-to", "queues", "--priority", &priority];
        run(&[&["rabbitmqctl", command], &options[..], &[name, pattern, &definition]].concat())
    }
}
