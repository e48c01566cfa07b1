//! A message as its producer sent it.

use std::time::SystemTime;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

/// A message id is an AMQP short string.
pub(crate) const MAX_MESSAGE_ID: usize = 255;

/// What templates and handlers see of a message. It is the same for every copy.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Message {
    pub body: Vec<u8>,
    pub headers: Map<String, Value>,
    pub properties: Properties,
    pub routing_key: String,
    pub trail: Trail,
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub(crate) struct Properties {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub correlation_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_to: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_encoding: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub app_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timestamp: Option<u64>,
}

/// leasehold's own notes on a message, which travel in headers that handlers do not see.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Trail {
    /// The job that the sender named; it overrides routing by type.
    pub job: Option<String>,
    /// Attempts spent so far.
    pub attempts: u32,
    /// How often this attempt has gone to wait in a delay queue.
    pub deferrals: u32,
    /// The sender waits for the result, so it is kept even if the job is not remembered.
    pub awaited: bool,
    /// When the message was meant to become ready.
    pub due: Option<SystemTime>,
    /// The span that made this copy.
    pub traceparent: Option<String>,
}

impl Message {
    /// The body, where that is JSON. Some producers put a byte order mark before it.
    pub fn payload(&self) -> Option<&RawValue> {
        serde_json::from_slice(self.json_bytes()).ok()
    }

    pub fn json_bytes(&self) -> &[u8] {
        self.body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.body)
    }

    pub fn text_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.as_str()
    }
}
