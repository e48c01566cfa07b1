//! A message that a job sends to one of the user's exchanges.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::json::approximately;

/// An element of a reply's `publish`, both as a handler writes it and as the job's record keeps it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(expecting = "an object with `exchange`, `routing_key` and `payload`")]
pub(crate) struct Publication {
    pub exchange: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub routing_key: Option<String>,
    #[serde(default)]
    pub payload: Option<Box<RawValue>>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "approximately")]
    pub headers: Option<Map<String, Value>>,
    /// The message id. By default it is derived from the job's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
}

impl Publication {
    pub fn routing_key(&self) -> &str {
        self.routing_key.as_deref().unwrap_or_default()
    }

    pub fn payload(&self) -> &RawValue {
        self.payload.as_deref().unwrap_or(RawValue::NULL)
    }

    pub fn headers(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.headers.iter().flatten()
    }
}
