//! Writes the job document.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::job::{Document, Keys, Properties};

#[derive(Serialize)]
struct Written<'a> {
    seq: u64,
    job: &'a str,
    id: &'a str,
    attempt: u32,
    fence: Option<u64>,
    payload: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
    headers: &'a Map<String, Value>,
    properties: &'a Properties,
    routing_key: &'a str,
    keys: &'a Keys,
    #[serde(serialize_with = "state_by_key")]
    state: &'a Document,
    #[serde(skip_serializing_if = "Option::is_none")]
    traceparent: Option<&'a str>,
}

fn state_by_key<S: Serializer>(document: &Document, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(document.keys.iter().zip(&document.state))
}

/// The job document as one line of JSON, with no newline.
pub(crate) fn encode_document(document: &Document, seq: u64) -> Vec<u8> {
    let message = &document.message;
    let payload = message.payload();
    let written = Written {
        seq,
        job: &document.job,
        id: &document.id,
        attempt: document.attempt,
        fence: document.fence,
        payload,
        body_base64: payload.is_none().then(|| BASE64_STANDARD.encode(&message.body)),
        headers: &message.headers,
        properties: &message.properties,
        routing_key: &message.routing_key,
        keys: &document.keys,
        state: document,
        traceparent: document.traceparent.as_deref(),
    };
    let mut line = Vec::with_capacity(message.body.len() + 512);
    // This cannot fail: every map has text keys, and a Vec takes every write.
    let _ = serde_json::to_writer(&mut line, &written);
    into_one_line(line)
}

/// In valid JSON a line break stands only between tokens, and a Unicode one only inside a string.
/// Node's `readline` and Python's `splitlines` end a line at those too.
fn into_one_line(mut json: Vec<u8>) -> Vec<u8> {
    for byte in &mut json {
        *byte = if matches!(*byte, b'\n' | b'\r') { b' ' } else { *byte };
    }
    const BREAKS: [(char, &str); 3] =
        [('\u{85}', r"\u0085"), ('\u{2028}', r"\u2028"), ('\u{2029}', r"\u2029")];
    if json.is_ascii() {
        return json;
    }
    let text = String::from_utf8_lossy(&json).into_owned();
    BREAKS
        .iter()
        .fold(text, |text, (character, escape)| text.replace(*character, escape))
        .into_bytes()
}
