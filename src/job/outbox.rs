//! A message that an application has left in its database's outbox, with `leasehold.enqueue` or `leasehold.publish`.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value};

use super::message::Properties;

/// Where a message is to go. It is written as its kind, a colon and its name, as in the outbox's column.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(tag = "kind", content = "name", rename_all = "lowercase")]
pub(crate) enum Destination {
    Job(String),
    /// A publication to the default exchange is for the queue that its routing key names.
    Queue(String),
    Exchange(String),
}

impl Destination {
    pub fn parse(text: &str) -> Option<Self> {
        match text.split_once(':')? {
            ("job", name) => Some(Self::Job(name.to_owned())),
            ("queue", name) => Some(Self::Queue(name.to_owned())),
            ("exchange", name) => Some(Self::Exchange(name.to_owned())),
            _ => None,
        }
    }

    fn kind_and_name(&self) -> (&str, &str) {
        match self {
            Self::Job(name) => ("job", name),
            Self::Queue(name) => ("queue", name),
            Self::Exchange(name) => ("exchange", name),
        }
    }

    /// Names the destination in a sentence, as in `the job "ship"`.
    pub fn describe(&self) -> String {
        let (kind, name) = self.kind_and_name();
        format!("the {kind} {name:?}")
    }
}

impl Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name) = self.kind_and_name();
        write!(formatter, "{kind}:{name}")
    }
}

pub(crate) struct OutboxMessage {
    pub destination: Destination,
    pub id: String,
    /// The body of a job is JSON, and so UTF-8.
    pub body: Vec<u8>,
    pub headers: Option<Map<String, Value>>,
    /// What is left of a job's delay.
    pub delay: Duration,
    /// Whether the message must reach a queue.
    pub is_mandatory: bool,
    /// Only a publication has a routing key and properties.
    pub routing_key: String,
    pub properties: Option<Box<Properties>>,
}
