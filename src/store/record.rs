//! What is remembered of a job that is done.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Store, StoreError};
use crate::job::{FanIn, FollowUp, Publication, digest};

/// The name of a job's record. With `body`, only a message with that very body has this name.
pub(crate) fn record_name(queue: &str, job: &str, id: &str, body: Option<&[u8]>) -> String {
    let parts = [queue.as_bytes(), job.as_bytes(), id.as_bytes(), body.unwrap_or_default()];
    digest(if body.is_some() { &parts } else { &parts[..3] })
}

/// What a job sends out once it is committed. A duplicate sends it again from the record.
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
        let outputs = match parts.next() {
            None | Some([]) => Self::default(),
            Some(json) => serde_json::from_slice(json)
                .map_err(|error| StoreError::Malformed(format!("a job's record: {error}")))?,
        };
        Ok(Self { former, ..outputs })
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
        let key = self.key(format_args!("done:{name}"));
        let (record, expires): (Option<Vec<u8>>, i64) =
            self.query(redis::pipe().get(&key).cmd("PEXPIRETIME").arg(&key)).await?;
        let Some(record) = record else { return Ok(None) };
        let stamp = record.split(|&byte| byte == b' ').next().unwrap_or_default();
        let token = String::from_utf8_lossy(stamp).parse().ok().filter(|&token| token < 1 << 53);
        Ok(Some(Record {
            outputs: Outputs::from_record(&record)?,
            token: token.unwrap_or_default(),
            expires: Duration::from_millis(expires.max(0).unsigned_abs()),
        }))
    }

    pub async fn read_record(&self, name: &str) -> Result<Option<Outputs>, StoreError> {
        let key = self.key(format_args!("done:{name}"));
        let (record,): (Option<Vec<u8>>,) = self.query(redis::pipe().get(key)).await?;
        record.as_deref().map(Outputs::from_record).transpose()
    }
}
