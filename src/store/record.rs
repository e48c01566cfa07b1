//! What is remembered of a job that is done.

use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use serde_json::value::RawValue;

use super::backup::{Saved, Verb};
use super::{LockRequest, Store, StoreError};
use crate::job::{FanIn, FollowUp, Publication, digest};

/// The name of a job's record. With `body`, only a message with that very body has this name.
pub(crate) fn record_name(queue: &str, job: &str, id: &str, body: Option<&[u8]>) -> String {
    let parts = [queue.as_bytes(), job.as_bytes(), id.as_bytes(), body.unwrap_or_default()];
    digest(if body.is_some() { &parts } else { &parts[..3] })
}

/// The name for a job with the default id: a duplicate has the same id and body, and its result is
/// found by the id alone.
pub(crate) fn record_name_with_result(queue: &str, job: &str, id: &str, body: &[u8]) -> String {
    record_name(queue, job, id, Some(body)) + &record_name(queue, job, id, None)
}

/// Redis keeps this many characters of a digest, which are 90 bits.
pub(super) const NAME_LENGTH: usize = 15;

/// A record's name as `lua/table/records.lua` takes it. It leaves such a name as it is.
pub(super) fn stored_name(name: &str) -> String {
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
    /// The lineage that has committed, as receipts name it. Those of the follow-ups are derived from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lineage: Option<String>,
    /// The delivery that committed has sent its messages and been acked. Only Redis sets this.
    #[serde(skip_serializing)]
    pub is_sent: bool,
    /// Which of the claim's former records these were found in, if in one of those.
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

    /// What is left for a duplicate that has nothing to send but its answer.
    pub fn without_messages(self) -> Self {
        Self { result: self.result, ..Self::default() }
    }

    /// Empty for a job with no outputs, as most are.
    pub fn to_json(&self) -> String {
        if self.result.is_none() && !self.has_messages() {
            return String::new();
        }
        serde_json::to_string(self).unwrap_or_default()
    }

    /// A record is the committing token, a space, and the JSON. The script puts `<index>:` before a
    /// former one.
    pub(super) fn from_record(record: &[u8]) -> Result<Self, StoreError> {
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

/// A record, with what it tells of the time. Both count from 1970.
pub(crate) struct Record {
    pub outputs: Outputs,
    /// The time of its job's grant, in microseconds.
    pub token: u64,
    pub expires: Duration,
}

impl Store {
    pub async fn read_dated_record(&self, name: &str) -> Result<Option<Record>, StoreError> {
        let mut found: Vec<Saved> =
            self.read_data(Verb::ReadRecord { name: stored_name(name) }).await?;
        let Some(Saved { text, expires, .. }) = found.pop() else { return Ok(None) };
        let stamp = text.split(|&byte| byte == b' ').next().unwrap_or_default();
        Ok(Some(Record {
            outputs: Outputs::from_record(&text)?,
            token: String::from_utf8_lossy(stamp).parse().unwrap_or_default(),
            expires: expires
                .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
                .unwrap_or_default(),
        }))
    }

    pub async fn read_record(&self, name: &str) -> Result<Option<Outputs>, StoreError> {
        Ok(self.read_dated_record(name).await?.map(|record| record.outputs))
    }

    /// The outputs of a lineage's job, if a receipt says that it has committed.
    pub async fn read_receipt(&self, lineage: &str) -> Result<Option<Outputs>, StoreError> {
        let found: Vec<ByteBuf> = self.read_data(Verb::ReadReceipt { lineage }).await?;
        found.first().map(|record| Outputs::from_record(record)).transpose()
    }

    /// The outputs of a claim's job, if it has committed.
    pub async fn outputs_if_done(
        &self,
        claim: &LockRequest,
    ) -> Result<Option<Outputs>, StoreError> {
        if let Some(receipt) = &claim.receipt
            && let Some(outputs) = self.read_receipt(receipt.lineage()).await?
        {
            return Ok(Some(outputs));
        }
        let Some(record) = claim.duplicate_record() else { return Ok(None) };
        self.read_record(record).await
    }
}
