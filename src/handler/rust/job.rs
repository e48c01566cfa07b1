//! The job document, as a Rust handler sees it.

use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::Failure;
use crate::job::Document;

/// One run of a job, with its payload read as a `T`.
///
/// A body that is not JSON is read as `null`. So a plain `Job` takes any message, and has its bytes
/// in [`body`](Self::body).
#[derive(Debug)]
pub struct Job<T = Value> {
    /// The message's body.
    pub payload: T,
    document: Document,
}

impl<T: DeserializeOwned> Job<T> {
    pub(super) fn read(document: Document) -> Result<Self, Failure> {
        let payload =
            serde_json::from_slice(document.message.json_bytes()).or_else(
                |cause| match document.message.payload() {
                    Some(_) => Err(Failure::reject(format!(
                        "the payload does not fit the handler: {cause}"
                    ))),
                    None => serde_json::from_str("null")
                        .map_err(|_| Failure::reject("the body is not JSON")),
                },
            )?;
        Ok(Self { payload, document })
    }
}

impl<T> Job<T> {
    /// The job's name in the config.
    pub fn name(&self) -> &str {
        &self.document.job
    }

    /// The same on every attempt: use it to make an outside effect happen once.
    pub fn id(&self) -> &str {
        &self.document.id
    }

    /// Counts from 1.
    pub fn attempt(&self) -> u32 {
        self.document.attempt
    }

    /// The fencing token, which is higher with each grant; `None` for a job with no keys.
    pub fn fence(&self) -> Option<u64> {
        self.document.fence
    }

    /// When the job's `timeout` ends.
    pub fn deadline(&self) -> SystemTime {
        self.document.deadline
    }

    /// The message's bytes.
    pub fn body(&self) -> &[u8] {
        &self.document.message.body
    }

    /// The message's headers.
    pub fn headers(&self) -> &Map<String, Value> {
        &self.document.message.headers
    }

    /// The routing key that the message was first published with.
    pub fn routing_key(&self) -> &str {
        &self.document.message.routing_key
    }

    /// The W3C trace context to pass on to what the job calls.
    pub fn traceparent(&self) -> Option<&str> {
        self.document.traceparent.as_deref()
    }

    /// The keys that the job may change, sorted.
    pub fn write_keys(&self) -> &[String] {
        self.document.keys.write()
    }

    /// The keys that the job only reads, sorted.
    pub fn read_keys(&self) -> &[String] {
        self.document.keys.read()
    }

    /// The state of one of the job's keys; `None` where it is unset.
    ///
    /// # Errors
    ///
    /// If the key is not one of the job's, or its value is not a `V`.
    pub fn state<V: DeserializeOwned>(&self, key: &str) -> Result<Option<V>, Failure> {
        let mut state = self.document.keys.iter().zip(&self.document.state);
        let (_, value) = state.find(|(held, _)| *held == key).ok_or_else(|| {
            Failure::retry(format!(
                "{key:?} is not a key of this job; add it to `write` or `read` in the config"
            ))
        })?;
        serde_json::from_str(value.get()).map_err(|cause| {
            Failure::retry(format!("the state of {key:?} does not fit the handler: {cause}"))
        })
    }
}
