//! A whole message, as `try --message` reads it.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::broker::as_received;
use crate::error::Error;
use crate::job::{Message, Properties};

/// Other fields are passed over, so that a job document or a listed dead letter will do.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Written {
    /// Takes the place of routing, as the header `leasehold-job` does.
    job: Option<String>,
    #[serde(default, deserialize_with = "even_if_null")]
    payload: Option<Box<RawValue>>,
    body_base64: Option<String>,
    headers: Option<Map<String, Value>>,
    properties: Option<Properties>,
    routing_key: Option<String>,
}

/// Reads `null` as a payload, where serde would take it for a missing one.
fn even_if_null<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(value).map(Some)
}

/// Reads the message as a replica would receive it from `queue`. The path `-` is standard input.
pub(super) fn read(path: &Path, queue: &str) -> Result<Message, Error> {
    let invalid = |problem: String| Error::invalid(format!("{}: {problem}", path.display()));
    let text = match path.to_str() {
        Some("-") => std::io::read_to_string(std::io::stdin()),
        _ => std::fs::read_to_string(path),
    };
    let text = text.map_err(|cause| invalid(cause.to_string()))?;
    let shape =
        r#"write one JSON object, as in {"payload": {"id": 7}, "headers": {"task": "pay"}}"#;
    let written: Written = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| invalid(format!("{cause}; {shape}")))?;
    let body = match (written.body_base64, written.payload) {
        (Some(encoded), _) => BASE64_STANDARD
            .decode(encoded)
            .map_err(|cause| invalid(format!("`body_base64` is not base64: {cause}")))?,
        (None, Some(payload)) => payload.get().into(),
        (None, None) => {
            return Err(invalid(format!("it has no `payload` or `body_base64`; {shape}")));
        }
    };
    let routing_key = written.routing_key.unwrap_or_else(|| queue.to_owned());
    let mut message = as_received(body, &written.headers.unwrap_or_default(), &routing_key);
    message.properties = written.properties.unwrap_or_default();
    message.own_headers.job = written.job.or(message.own_headers.job);
    Ok(message)
}
