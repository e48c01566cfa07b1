//! The settings of one queue, in `[queues.NAME]`.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::values::{OneOrMany, impl_config_value};
use crate::job::{TaskFormat, Template};

#[derive(Clone, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct QueueConfig {
    /// Deliveries that a replica holds at once: a number, or "auto" to follow the work.
    pub prefetch: Prefetch,
    /// Where a message says its type; by default, "${properties.type}". With several, any match will do.
    #[default(OneOrMany::of_default("${properties.type}"))]
    pub type_from: OneOrMany<Template>,
    /// Whether a message with `reply_to` is answered there. `enqueue --wait` always is.
    #[default(true)]
    pub answer: bool,
    /// A message's tenant, such as "${payload.tenant}". Tenants then get equal shares of handler time.
    pub fair_by: Option<Template>,
    /// Whether jobs that conflict on a key run and commit in the order of the queue, on all replicas.
    pub ordered: bool,
    /// In an ordered queue: whether the jobs behind a dead letter wait for it.
    pub after_dead: AfterDead,
    /// Whether to declare it if it is missing. If not, its jobs wait until something else does.
    #[default(true)]
    pub declare: bool,
    /// The kind to declare, if the queue is missing.
    pub kind: QueueKind,
    /// Exchanges to bind the queue to. They must exist.
    pub bindings: Vec<Binding>,
    /// Further arguments to declare it with, if it is missing.
    pub arguments: BTreeMap<String, serde_json::Value>,
    /// Whether any job of the queue has a `debounce`.
    #[serde(skip)]
    pub has_debounce: bool,
    /// The format of the queue's messages, if any of its jobs runs a framework's tasks.
    #[serde(skip)]
    pub task_format: Option<TaskFormat>,
}

impl QueueConfig {
    /// Whether the queue has a sequencer. Only a sole consumer sees the order of a queue, which
    /// `debounce` needs as much as `ordered` does.
    pub fn is_sequenced(&self) -> bool {
        self.ordered || self.has_debounce
    }
}

/// A queue `Q` with a sequencer adds a queue `Q.SUFFIX` for each suffix. `Q.ordered` holds the jobs
/// whose turn has come, `Q.waiting` those with a long wait for it, and `Q.parked` those behind a halt.
pub(crate) const SEQUENCER_QUEUE_SUFFIXES: [&str; 3] = ["ordered", "waiting", "parked"];

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum QueueKind {
    #[default]
    Quorum,
    Classic,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum AfterDead {
    #[default]
    Halt,
    Continue,
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Binding {
    pub exchange: String,
    /// A key, or for a topic exchange a pattern.
    #[serde(default)]
    pub routing_key: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Prefetch {
    #[default]
    Auto,
    Fixed(u16),
}

impl_config_value!(Prefetch, ["string", "integer"]);

impl FromStr for Prefetch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(count @ 1..) => Ok(Self::Fixed(count)),
            _ if text == "auto" => Ok(Self::Auto),
            _ => Err(format!(
                "{text:?} is not a prefetch; write \"auto\" or a number from 1 to 65535"
            )),
        }
    }
}

impl fmt::Display for Prefetch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::Fixed(count) => count.fmt(formatter),
        }
    }
}
