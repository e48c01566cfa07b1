//! Reads state and records with their expiries for an export, and puts records back for an import.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::record::{NAME_LENGTH, Outputs, shorten_record_name};
use crate::store::error::StoreError;
use crate::store::handle::Store;

/// A key's state or a job's record, as it is stored.
#[derive(Deserialize)]
#[serde(from = "(String, ByteBuf, u64)")]
pub(crate) struct StoredValue {
    /// The key, or the digests that name the record. An import shortens those if they are longer than Redis keeps.
    pub name: String,
    pub text: Vec<u8>,
    pub expires: Option<SystemTime>,
}

impl From<(String, ByteBuf, u64)> for StoredValue {
    fn from((name, text, expires_ms): (String, ByteBuf, u64)) -> Self {
        let expires = (expires_ms > 0).then(|| UNIX_EPOCH + Duration::from_millis(expires_ms));
        Self { name, text: text.into_vec(), expires }
    }
}

/// Lua's numbers are exact only below this.
const TOKEN_LIMIT: u64 = 1 << 53;
/// The latest expiry that is imported, in Unix milliseconds. It is in the year 6429.
const MAX_EXPIRY_MS: u128 = 1 << 47;

/// A record as `add_records` takes it: its name, its token, its expiry (Unix ms) and its outputs.
type NewRecord<'a> = (String, u64, u64, &'a str);

/// The verbs of `data.lua`.
#[derive(Serialize)]
#[serde(tag = "verb", rename_all = "snake_case")]
pub(in crate::store) enum DataVerb<'a> {
    ReadState { names: &'a [String] },
    ReadRecord { name: String },
    ReadReceipt { lineage: &'a str },
    ScanRecords { cursor: &'a str },
    AddRecords { records: Vec<NewRecord<'a>> },
}

impl StoredValue {
    pub fn is_record(&self) -> bool {
        self.as_record().is_some()
    }

    /// Returns `None` unless this is a valid record. A record's text is a token, and then a space and the outputs if
    /// there are any.
    fn as_record(&self) -> Option<NewRecord<'_>> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if self.name.len() < NAME_LENGTH || !self.name.bytes().all(is_plain) {
            return None;
        }
        Outputs::from_record(&self.text).ok()?;
        let text = str::from_utf8(&self.text).ok()?;
        let (token, outputs) = text.split_once(' ').unwrap_or((text, ""));
        let token = token.parse().ok().filter(|&token| token < TOKEN_LIMIT)?;
        let expires = self.expires?.duration_since(UNIX_EPOCH).ok()?.as_millis().min(MAX_EXPIRY_MS);
        Some((shorten_record_name(&self.name), token, expires as u64, outputs))
    }
}

impl Store {
    /// Reads, at one moment, the state of those keys that have any.
    pub async fn read_saved_state(&self, names: &[String]) -> Result<Vec<StoredValue>, StoreError> {
        self.read_data(DataVerb::ReadState { names }).await
    }

    /// Returns the cursor of the next page, and one page of records. The cursor is empty for the first
    /// page, and again after the last.
    pub async fn scan_records(
        &self,
        cursor: &str,
    ) -> Result<(String, Vec<StoredValue>), StoreError> {
        self.read_data(DataVerb::ScanRecords { cursor }).await
    }

    /// Adds the records that are missing, and returns their number.
    pub async fn add_records(&self, records: &[StoredValue]) -> Result<usize, StoreError> {
        let records = records.iter().filter_map(StoredValue::as_record).collect();
        self.change_data(DataVerb::AddRecords { records }).await
    }
}
