//! The name of a job's record, and the outputs that the record holds.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::job::{FanIn, FollowUp, Publication, digest};
use crate::store::error::StoreError;

/// The name of a job's record. With `body`, only a message with that very body has this name.
pub(crate) fn record_name(queue: &str, job: &str, id: &str, body: Option<&[u8]>) -> String {
    let parts = [queue.as_bytes(), job.as_bytes(), id.as_bytes(), body.unwrap_or_default()];
    digest(if body.is_some() { &parts } else { &parts[..3] })
}

/// The name for a job that has no `id` in the config. It joins two names, as a duplicate must have the same id
/// and body, while the job's result is found by the id alone.
pub(crate) fn double_record_name(queue: &str, job: &str, id: &str, body: &[u8]) -> String {
    record_name(queue, job, id, Some(body)) + &record_name(queue, job, id, None)
}

/// Redis keeps this many characters of a digest, which hold 90 bits.
pub(in crate::store) const NAME_LENGTH: usize = 15;

/// Shortens a record's name to the form that `records.lua` takes. A name in that form stays as it is. A name
/// is one digest, which is shorter than `2 * NAME_LENGTH`, or the two of `double_record_name`.
pub(in crate::store) fn shorten_record_name(name: &str) -> String {
    let part = |start: usize| name.get(start..start + NAME_LENGTH).unwrap_or_default();
    let is_double = name.len() >= 2 * NAME_LENGTH;
    [part(0), if is_double { part(name.len() / 2) } else { "" }].concat()
}

/// What a job sends out once it is committed. A redelivery sends it again from its receipt or its record.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Outputs {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub enqueue: Vec<FollowUp>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub publish: Vec<Publication>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub then: Option<Box<FanIn>>,
    /// The lineage that has committed, as receipts name it. The lineages of the follow-ups are derived
    /// from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lineage: Option<String>,
    /// The delivery that committed has sent its messages and been acked. Only Redis sets this.
    #[serde(skip_serializing)]
    pub is_sent: bool,
    /// If the outputs come from one of the request's `former` records, this is that record's index.
    #[serde(skip)]
    pub former: Option<usize>,
}

impl Outputs {
    pub fn result(&self) -> &RawValue {
        self.result.as_deref().unwrap_or(RawValue::NULL)
    }

    pub fn has_messages(&self) -> bool {
        !(self.enqueue.is_empty() && self.publish.is_empty() && self.then.is_none())
    }

    /// Keeps only the result, for a duplicate that has nothing else to send.
    pub fn without_messages(self) -> Self {
        Self { result: self.result, ..Self::default() }
    }

    /// The outputs as a record stores them. The text is empty for a job with no outputs, as most jobs
    /// are.
    pub fn to_json(&self) -> String {
        if self.result.is_none() && !self.has_messages() {
            return String::new();
        }
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Parses a record, which is the committing token, a space, and the JSON. The script puts
    /// `<index>:` before a record that it found among the request's `former` records.
    pub(in crate::store) fn from_record(record: &[u8]) -> Result<Self, StoreError> {
        let mut parts = record.splitn(2, |&byte| byte == b' ');
        let stamp = parts.next().and_then(|stamp| str::from_utf8(stamp).ok());
        let former = stamp.and_then(|stamp| stamp.split_once(':')?.0.parse().ok());
        let outputs: Self = match parts.next() {
            None | Some([]) => Self::default(),
            Some(json) => serde_json::from_slice(json)
                .map_err(|error| StoreError::Malformed(format!("a job's record: {error}")))?,
        };
        let is_sent = outputs.is_sent;
        Ok(Self { former, is_sent, ..if is_sent { outputs.without_messages() } else { outputs } })
    }
}
