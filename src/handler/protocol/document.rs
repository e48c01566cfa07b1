//! Writes the job document of a job or a batch. docs/handlers.md describes each field.

use std::borrow::Cow;
use std::num::NonZeroU32;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::job::{Ending, JobDocument, Keys, Properties};

/// A document's `seq` pairs it with its reply. A `process` handler numbers its calls from this, and the
/// other kinds, whose replies cannot be mixed up, give it to every call.
pub(in crate::handler) const FIRST_SEQ: u64 = 1;

#[derive(Serialize)]
struct DocumentJson<'a> {
    /// The number that the reply must repeat. A job in a batch has no `seq` and no `state`.
    #[serde(skip_serializing_if = "Option::is_none")]
    seq: Option<u64>,
    job: &'a str,
    id: &'a str,
    idempotency_key: String,
    attempt: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    deferred: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    ordered: bool,
    fence: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    claim: Option<&'a str>,
    payload: Option<Cow<'a, RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
    headers: &'a Map<String, Value>,
    properties: &'a Properties,
    queue: &'a str,
    routing_key: &'a str,
    keys: &'a Keys,
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<StateJson<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    traceparent: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    children: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    checkpoint: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ended: Option<&'a Ending<'a>>,
}

#[derive(Serialize)]
struct BatchDocumentJson<'a> {
    seq: u64,
    job: &'a str,
    jobs: Vec<DocumentJson<'a>>,
    fence: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    claim: Option<&'a str>,
    keys: &'a Keys,
    state: StateJson<'a>,
}

/// Serializes a document's state as an object of values by key.
struct StateJson<'a>(&'a JobDocument);

impl Serialize for StateJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.keys.iter().zip(&self.0.state))
    }
}

/// Returns the job document as one line of JSON, with no newline.
pub(crate) fn encode_document(document: &JobDocument, seq: u64) -> Vec<u8> {
    let mut line = Vec::with_capacity(document.message.body.len() + 512);
    // Serializing cannot fail: every map has text keys, and a Vec takes every write.
    let _ = if document.jobs.is_empty() {
        serde_json::to_writer(&mut line, &document_json(document, Some(seq)))
    } else {
        let JobDocument { job, fence, keys, jobs, .. } = document;
        let jobs = jobs.iter().map(|job| document_json(job, None)).collect();
        let (claim, state) = (document.claim.as_deref(), StateJson(document));
        let batch = BatchDocumentJson { seq, job, jobs, fence: *fence, claim, keys, state };
        serde_json::to_writer(&mut line, &batch)
    };
    into_one_line(line)
}

/// Returns the line that tells a monitor how a job has ended, which is the job's document with one more field.
pub(in crate::handler) fn encode_ending(
    document: &JobDocument,
    ending: &Ending,
    seq: u64,
) -> Vec<u8> {
    let json = DocumentJson { ended: Some(ending), ..document_json(document, Some(seq)) };
    into_one_line(serde_json::to_vec(&json).unwrap_or_default())
}

fn document_json(document: &JobDocument, seq: Option<u64>) -> DocumentJson<'_> {
    let message = &document.message;
    let payload = document.payload();
    // The payload is borrowed only if the body is valid JSON as it stands. Any other body is also given in
    // base64.
    let is_the_body = matches!(payload, Some(Cow::Borrowed(_)));
    DocumentJson {
        seq,
        job: &document.job,
        id: &document.id,
        idempotency_key: document.idempotency_key(),
        attempt: document.attempt,
        deferred: NonZeroU32::new(message.own_headers.defer_replies),
        ordered: message.own_headers.place.is_some(),
        fence: document.fence,
        claim: document.claim.as_deref(),
        payload,
        body_base64: (!is_the_body).then(|| BASE64_STANDARD.encode(&message.body)),
        headers: &message.headers,
        properties: &message.properties,
        queue: &document.queue,
        routing_key: &message.routing_key,
        keys: &document.keys,
        state: seq.map(|_| StateJson(document)),
        traceparent: document.traceparent.as_deref(),
        children: document.children.as_deref(),
        checkpoint: document.checkpoint.as_deref(),
        ended: None,
    }
}

/// Removes every line break from `json` without changing its meaning. In valid JSON an ASCII line
/// break stands only between tokens, so it becomes a space. A Unicode one stands only inside a
/// string, so it is escaped: Node's `readline` and Python's `splitlines` end a line at those too.
fn into_one_line(mut json: Vec<u8>) -> Vec<u8> {
    for byte in &mut json {
        *byte = if matches!(*byte, b'\n' | b'\r') { b' ' } else { *byte };
    }
    const UNICODE_LINE_BREAKS: [(char, &str); 3] =
        [('\u{85}', r"\u0085"), ('\u{2028}', r"\u2028"), ('\u{2029}', r"\u2029")];
    if json.is_ascii() {
        return json;
    }
    let mut text = String::from_utf8_lossy(&json).into_owned();
    for (character, escape) in UNICODE_LINE_BREAKS {
        text = text.replace(character, escape);
    }
    text.into_bytes()
}
