//! A message as its producer sent it, and leasehold's own headers on a copy of it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::backlog::SetAside;
use super::origin::Origin;
use super::place::Place;
use super::unix_time::seconds_of_unix_time;

/// The most bytes in a message id, which is an AMQP short string.
pub(crate) const MAX_MESSAGE_ID_LENGTH: usize = 255;
/// The `debounce_number` of a job that was delayed before its job type had a `debounce`, and so was never numbered.
/// It counts as older than every numbered job of its debounce key.
pub(crate) const OLDEST_DEBOUNCED: u64 = 1;

/// A message's body, headers and properties. What templates and handlers see of it is the same for
/// every copy.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Message {
    pub body: Vec<u8>,
    pub headers: Map<String, Value>,
    pub properties: Properties,
    pub routing_key: String,
    pub own_headers: OwnHeaders,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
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

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct OwnHeaders {
    /// The job type that the sender named. It takes the message, even if the `type` keys of the queue's jobs in the
    /// config would route the message to another.
    pub job: Option<String>,
    /// How many attempts the job has spent so far.
    pub attempts: u32,
    /// How often a replica's config had no job type for the message since its last attempt. Such a delivery
    /// spends no attempt.
    pub unrouted_count: u32,
    /// How often this attempt has been replaced with a copy because it waited.
    pub deferrals: u32,
    /// When the job first came to a replica, if it has been deferred since.
    pub waiting_since: Option<SystemTime>,
    /// With which backlog and when the job was set aside, if that is how it was last deferred.
    pub set_aside: Option<SetAside>,
    /// How often the job's handler has answered `defer`.
    pub defer_replies: u32,
    /// Whether the producer waits for the result, which is then kept even if the job is not remembered.
    pub is_result_awaited: bool,
    /// When the message was meant to become ready.
    pub due: Option<SystemTime>,
    /// When the job expires, if its `expires` is a duration.
    pub expires: Option<SystemTime>,
    /// The job's place in an ordered queue, once the sequencer has passed it on.
    pub place: Option<Place>,
    pub origin: Option<Box<Origin>>,
    /// The job's number among the jobs of its `debounce` key, once the sequencer has numbered it.
    pub debounce_number: Option<u64>,
    pub last_error: Option<String>,
    /// Whether an operator has ended the job's delay, so that its `run_at` and its debounce no longer
    /// hold it back.
    pub run_now: bool,
    /// The trace context of the span that made this copy.
    pub traceparent: Option<String>,
}

impl Message {
    /// When the message became ready in its queue, if it tells. leasehold sets `due` on what it sends itself, and that
    /// includes any delay. A producer may set a timestamp.
    pub fn ready_at(&self) -> Option<SystemTime> {
        let sent = || {
            let seconds = seconds_of_unix_time(self.properties.timestamp? as f64)?;
            Some(UNIX_EPOCH + Duration::from_secs_f64(seconds))
        };
        self.own_headers.due.or_else(sent)
    }

    /// How long the message has been ready in its queue, or zero if it does not tell.
    pub fn time_in_queue(&self, now: SystemTime) -> Duration {
        self.ready_at().and_then(|ready| now.duration_since(ready).ok()).unwrap_or_default()
    }

    pub fn with_body(&self, body: Vec<u8>) -> Self {
        Self {
            body,
            headers: self.headers.clone(),
            properties: self.properties.clone(),
            routing_key: self.routing_key.clone(),
            own_headers: self.own_headers.clone(),
        }
    }

    pub fn text_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.as_str()
    }
}
