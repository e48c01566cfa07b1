//! What is remembered of a job that is done.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Store, StoreError};
use crate::job::{FollowUp, digest};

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
}

impl Outputs {
    pub fn result(&self) -> &RawValue {
        self.result.as_deref().unwrap_or(RawValue::NULL)
    }

    /// Empty for a job with no outputs, as most are.
    pub(super) fn to_json(&self) -> String {
        if self.result.is_none() && self.enqueue.is_empty() {
            return String::new();
        }
        serde_json::to_string(self).unwrap_or_default()
    }

    /// A record is the committing token, a space, and the JSON.
    pub(super) fn from_record(record: &[u8]) -> Result<Self, StoreError> {
        match record.splitn(2, |&byte| byte == b' ').nth(1) {
            None | Some([]) => Ok(Self::default()),
            Some(json) => serde_json::from_slice(json)
                .map_err(|error| StoreError::Malformed(format!("a job's record: {error}"))),
        }
    }
}

impl Store {
    pub async fn read_record(&self, name: &str) -> Result<Option<Outputs>, StoreError> {
        let key = self.key(format_args!("done:{name}"));
        let (record,): (Option<Vec<u8>>,) = self.query(redis::pipe().get(key)).await?;
        record.as_deref().map(Outputs::from_record).transpose()
    }
}
