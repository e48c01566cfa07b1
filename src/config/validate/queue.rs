//! Validates a queue's settings, and that its jobs do not compete for a message.

use std::collections::HashMap;

use super::job::NO_WILDCARD_MESSAGE;
use super::require::{MAX_AMQP_STRING, ValidationResult, require, require_amqp_name};
use crate::config::{Config, ConfigError, QueueConfig, SEQUENCER_QUEUE_SUFFIXES};

/// AMQP allows 255 bytes in a name. This limit leaves room for the names derived from a queue's.
const MAX_QUEUE_NAME: usize = 230;

impl Config {
    pub(super) fn validate_queue(&self, name: &str, queue: &QueueConfig) -> ValidationResult {
        let key = format!("queues.{name}");
        require_amqp_name(&key, name, MAX_QUEUE_NAME)?;
        if queue.is_sequenced() {
            // No suffix is longer than ".ordered".
            require_amqp_name(&key, name, MAX_QUEUE_NAME - ".ordered".len())?;
            for own in SEQUENCER_QUEUE_SUFFIXES.map(|suffix| format!("{name}.{suffix}")) {
                let problem = format!("it needs the name {own:?}, which another queue has");
                require(!self.queues.contains_key(&own), format!("{key}.ordered"), problem)?;
            }
        }
        if let Some(template) = &queue.fair_by {
            let key = format!("{key}.fair_by");
            require(!template.has_wildcard(), &key, NO_WILDCARD_MESSAGE)?;
            let problem = "is the same for every message, so all would be one tenant; \
                           name a field, as in \"${payload.tenant}\"";
            require(!template.is_constant(), &key, problem)?;
        }
        let (bindings, arguments) = (format!("{key}.bindings"), format!("{key}.arguments"));
        for binding in &queue.bindings {
            require(!binding.exchange.is_empty(), &bindings, "name an exchange")?;
            require_amqp_name(&bindings, &binding.exchange, MAX_AMQP_STRING)?;
            require_amqp_name(&bindings, &binding.routing_key, MAX_AMQP_STRING)?;
        }
        for argument in queue.arguments.keys() {
            require_amqp_name(&arguments, argument, MAX_AMQP_STRING)?;
            require(argument != "x-queue-type", &arguments, "give x-queue-type as `kind`")?;
        }
        let used = self.jobs.is_empty() || self.jobs_of(name).next().is_some();
        require(
            used,
            &key,
            format!("no job has queue = {name:?}; correct the name, or remove this section"),
        )?;
        self.validate_message_types(name)
    }

    /// Each type of message in the queue `name` goes to one job. `None` stands for untyped messages.
    fn validate_message_types(&self, name: &str) -> ValidationResult {
        let mut jobs_by_type = HashMap::new();
        for (job, config) in self.jobs_of(name) {
            let types =
                config.types.iter().map(Some).chain(config.types.is_empty().then_some(None));
            for kind in types {
                let Some(other) = jobs_by_type.insert(kind, job).filter(|other| *other != job)
                else {
                    continue;
                };
                let taken = kind.map_or("every untyped message".to_owned(), |kind| {
                    format!("the type {kind:?}")
                });
                let problem = format!(
                    "jobs.{other} already takes {taken} of the queue {name:?}; give each job its own `type`"
                );
                return Err(ConfigError::at(format!("jobs.{job}.type"), problem));
            }
        }
        Ok(())
    }
}
