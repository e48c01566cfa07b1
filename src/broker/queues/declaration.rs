//! Finding out how an existing queue was declared.
//!
//! AMQP has no request for that. But a declare succeeds only with the queue's own arguments, and a
//! refusal names the first that differs, with its value. So we declare until the broker agrees.

use std::time::Duration;

use lapin::options::QueueDeclareOptions;
use serde_json::{Value, json};

use super::topology::{Arguments, CONSUMER_TIMEOUT, declare_with};
use crate::broker::connection::connect::Connection;
use crate::broker::error::BrokerError;
use crate::job::Priorities;

const QUEUE_TYPE: &str = "x-queue-type";
const SINGLE_ACTIVE_CONSUMER: &str = "x-single-active-consumer";
/// This is more than the number of arguments that the broker compares.
const MAX_DECLARES: usize = 32;

/// The arguments and flags with which a queue was declared.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Declaration {
    pub arguments: Arguments,
    pub is_transient: bool,
    pub is_auto_delete: bool,
    /// Whether the queue has exactly the arguments that we would give it.
    pub is_ours: bool,
    /// Whether the search ended early, so that the queue may have more arguments than these.
    pub is_partial: bool,
}

impl Declaration {
    /// The declaration of a queue that we declare with these arguments.
    pub fn ours(arguments: Arguments) -> Self {
        Self { arguments, is_ours: true, ..Self::default() }
    }

    /// The queue's type, where it is known: `classic`, `quorum` or `stream`.
    pub fn kind(&self) -> Option<&str> {
        self.arguments.get(QUEUE_TYPE)?.as_str()
    }

    pub fn is_quorum(&self) -> bool {
        self.kind() == Some("quorum")
    }

    pub fn has_single_active_consumer(&self) -> bool {
        self.arguments.get(SINGLE_ACTIVE_CONSUMER) == Some(&Value::Bool(true))
    }

    pub fn message_ttl(&self) -> Option<Duration> {
        self.arguments.get("x-message-ttl")?.as_u64().map(Duration::from_millis)
    }

    pub fn priorities(&self) -> Priorities {
        match self.arguments.get("x-max-priority").and_then(Value::as_u64) {
            Some(highest) => Priorities::UpTo(highest.try_into().unwrap_or(u8::MAX)),
            None if self.is_quorum() => Priorities::UrgentOrNot,
            None => Priorities::Ignored,
        }
    }

    /// Whether a message that is rejected goes to `queue`.
    pub fn dead_letters_to(&self, queue: &str) -> bool {
        let is = |name: &str, value: &str| self.arguments.get(name).is_some_and(|own| own == value);
        is("x-dead-letter-exchange", "") && is("x-dead-letter-routing-key", queue)
    }

    /// Finds out how the queue `name`, which must exist, was declared. The first guess is
    /// `expected`, the arguments that we would give it.
    pub(in crate::broker) async fn read(
        connection: &Connection,
        name: &str,
        expected: Arguments,
    ) -> Result<Self, BrokerError> {
        let mut guess = Self::ours(expected.clone());
        // Some brokers refuse this argument for a classic queue.
        guess.arguments.remove(CONSUMER_TIMEOUT);
        for _ in 0..MAX_DECLARES {
            let options = QueueDeclareOptions {
                durable: !guess.is_transient,
                auto_delete: guess.is_auto_delete,
                ..Default::default()
            };
            let error = match declare_with(connection, name, options, &guess.arguments).await {
                Ok(_) => return Ok(guess),
                Err(error) if error.is_access_refused() => break,
                Err(error) => error,
            };
            let Some(refusal) = error.precondition_failure() else { return Err(error) };
            // After the first refusal the search starts afresh, from a quorum queue with no other argument.
            if guess.is_ours {
                guess = Self::default();
                guess.arguments.insert(QUEUE_TYPE.to_owned(), json!("quorum"));
            } else if !guess.correct(refusal, &expected) {
                break;
            }
        }
        // The search has ended early. The broker compares the type late, so that is still only our guess.
        // Whether the queue has a single active consumer is taken from the config, if it says so.
        if guess.is_ours {
            guess = Self::default();
        }
        guess.arguments.remove(QUEUE_TYPE);
        guess
            .arguments
            .extend(expected.into_iter().filter(|(name, _)| name == SINGLE_ACTIVE_CONSUMER));
        Ok(Self { is_partial: true, ..guess })
    }

    /// Corrects the guess by the text of a refusal. Returns false if the text says nothing new.
    fn correct(&mut self, refusal: &str, expected: &Arguments) -> bool {
        let Some((name, rest)) =
            refusal.split_once("inequivalent arg '").and_then(|(_, rest)| rest.split_once('\''))
        else {
            return false;
        };
        let before = self.clone();
        match name {
            "durable" => self.is_transient = true,
            "auto_delete" => self.is_auto_delete = true,
            _ => {
                // A refusal has at most 255 bytes, so a long name pushes the value out of it.
                let likely = || match (name, self.kind()) {
                    (QUEUE_TYPE, Some("quorum")) => Some(json!("classic")),
                    (QUEUE_TYPE, _) => Some(json!("stream")),
                    (SINGLE_ACTIVE_CONSUMER, _) => Some(json!(true)),
                    _ => expected.get(name).cloned(),
                };
                let value = current_value(rest).or_else(likely);
                self.arguments.extend(value.map(|value| (name.to_owned(), value)));
            }
        }
        *self != before
    }
}

/// Parses the value from "… but current is 'quorum'" or "… but current is the value '5' of type 'long'".
fn current_value(refusal: &str) -> Option<Value> {
    let (_, current) = refusal.split_once(" but current is ")?;
    let Some(typed) = current.strip_prefix("the value '") else {
        return Some(current.strip_prefix('\'')?.strip_suffix('\'')?.into());
    };
    match typed.rsplit_once("' of type '")? {
        (text, "longstr'") => Some(text.into()),
        (text, kind) => kind.ends_with('\'').then(|| text.parse().ok())?,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_refusal_gives_the_queues_value() {
        let received = "received the value 'quorum' of type 'longstr'";
        for (name, rest, value) in [
            (QUEUE_TYPE, "received 'quorum' but current is 'stream'", json!("stream")),
            (QUEUE_TYPE, &format!("{received} but current is none"), json!("classic")),
            ("x-max-length", "but current is the value '5' of type 'signedint'", json!(5)),
            (
                "x-dead-letter-exchange",
                "but current is the value '5' of type 'longstr'",
                json!("5"),
            ),
            (
                SINGLE_ACTIVE_CONSUMER,
                "but current is the value 'false' of type 'bool'",
                json!(false),
            ),
            (SINGLE_ACTIVE_CONSUMER, "received none but curr...", json!(true)),
        ] {
            let mut guess = Declaration::default();
            guess.arguments.insert(QUEUE_TYPE.to_owned(), json!("quorum"));
            let refusal = format!("inequivalent arg '{name}' for queue 'q' in vhost '/': {rest}");
            assert!(guess.correct(&refusal, &Arguments::new()), "{refusal}");
            assert_eq!(guess.arguments[name], value);
        }
    }
}
