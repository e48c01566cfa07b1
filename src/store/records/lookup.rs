//! Looks up whether a job is done, and what it sent out, without locking anything.

use std::time::{Duration, UNIX_EPOCH};

use serde_bytes::ByteBuf;

use super::backup::{DataVerb, StoredValue};
use super::record::{Outputs, shorten_record_name};
use crate::store::error::StoreError;
use crate::store::handle::Store;
use crate::store::locks::request::LockRequest;

/// A record with its times, which both count from the Unix epoch.
pub(crate) struct DatedRecord {
    pub outputs: Outputs,
    /// The job's fencing token, which is the time of its grant in microseconds.
    pub token: u64,
    pub expires: Duration,
}

impl Store {
    pub async fn read_dated_record(&self, name: &str) -> Result<Option<DatedRecord>, StoreError> {
        let mut found: Vec<StoredValue> =
            self.read_data(DataVerb::ReadRecord { name: shorten_record_name(name) }).await?;
        let Some(StoredValue { text, expires, .. }) = found.pop() else { return Ok(None) };
        // A record's text begins with its token, and a space parts that from the outputs.
        let stamp = text.split(|&byte| byte == b' ').next().unwrap_or_default();
        let expires = expires.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Ok(Some(DatedRecord {
            outputs: Outputs::from_record(&text)?,
            token: String::from_utf8_lossy(stamp).parse().unwrap_or_default(),
            expires: expires.unwrap_or_default(),
        }))
    }

    pub async fn read_record(&self, name: &str) -> Result<Option<Outputs>, StoreError> {
        Ok(self.read_dated_record(name).await?.map(|record| record.outputs))
    }

    /// The outputs of a lineage's job, if a receipt says that it has committed.
    pub async fn read_receipt(&self, lineage: &str) -> Result<Option<Outputs>, StoreError> {
        let found: Vec<ByteBuf> = self.read_data(DataVerb::ReadReceipt { lineage }).await?;
        found.first().map(|record| Outputs::from_record(record)).transpose()
    }

    /// The outputs of a lock request's job, if that job has committed.
    pub async fn outputs_if_done(
        &self,
        request: &LockRequest,
    ) -> Result<Option<Outputs>, StoreError> {
        if let Some(receipt) = &request.receipt
            && let Some(outputs) = self.read_receipt(receipt.lineage()).await?
        {
            return Ok(Some(outputs));
        }
        let Some(record) = request.duplicate_record() else { return Ok(None) };
        self.read_record(record).await
    }
}
