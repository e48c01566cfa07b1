//! Exports and imports state and records as JSON Lines, for a backup or a move to another Redis.
//!
//! A complete export ends with the line `positions`. It has only the token of each position, without the epoch: that
//! of the latest commit, and of each earlier one that a witness may name. After an import, the fleet uses them to
//! tell whether the new Redis has all the data.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use super::Client;
use crate::config::parse_time;
use crate::error::Error;
use crate::store::{StateChange, StoredValue};

/// Keys are read, or locked and written, in batches of at most this many lines and bytes.
const MAX_BATCH_LINES: usize = 100;
const MAX_BATCH_BYTES: usize = 1 << 20;
/// Lua's numbers are exact below this.
const MAX_TOKEN: u64 = 1 << 53;

/// The values that an import has yet to write, by key, each with the time at which it expires.
type PendingState = BTreeMap<String, (Box<RawValue>, Option<SystemTime>)>;

/// One line of an export: a key and its value, a record's name and its text, or the positions.
#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct ExportLine {
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    #[serde(default, deserialize_with = "deserialize_keeping_null")]
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    record: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    positions: Option<Vec<u64>>,
}

impl ExportLine {
    fn expiring(time: Option<SystemTime>) -> Self {
        let expires_at = time.map(|time| humantime::format_rfc3339_millis(time).to_string());
        Self { expires_at, ..Self::default() }
    }
}

/// Reads a JSON `null` as a value, where serde would take it for a missing field.
fn deserialize_keeping_null<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Box<RawValue>>, D::Error> {
    Box::deserialize(deserializer).map(Some)
}

/// What an import has done with the lines that it has read.
#[derive(Default)]
pub(crate) struct ImportOutcome {
    pub written: u64,
    pub unchanged: u64,
    pub expired: u64,
    /// The keys that were not written because Redis has a different value for them.
    pub refused: Vec<String>,
    /// Whether the file was a complete export, and Redis now has all of it.
    pub is_complete: bool,
}

/// Takes the lines of an export one by one, and writes them in batches.
pub(crate) struct Importer<'a> {
    client: &'a Client,
    overwrites: bool,
    state: PendingState,
    records: Vec<StoredValue>,
    bytes: usize,
    /// The number of unexpired keys that the import has flushed so far.
    key_count: usize,
    pub outcome: ImportOutcome,
}

impl Client {
    /// Calls `write` with a line for each key that starts with `prefix` and, if `with_records` is
    /// set, for each record. A complete export ends with the positions.
    pub(crate) async fn export(
        &self,
        prefix: &str,
        with_records: bool,
        mut write: impl FnMut(&str) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut write =
            |line: ExportLine| write(&serde_json::to_string(&line).map_err(Error::other)?);
        let store = self.store().await?;
        // The positions are read first, so that the export has every commit that they name.
        let positions = store.witnessed_positions().await?;
        for names in Vec::from_iter(store.list_state_keys(prefix).await?).chunks(MAX_BATCH_LINES) {
            for StoredValue { name, text, expires } in store.read_saved_state(names).await? {
                let not_json =
                    |_| format!("the state of {name:?} is not JSON; replace it with `state set`");
                let value =
                    Some(serde_json::from_slice(&text).map_err(not_json).map_err(Error::other)?);
                write(ExportLine { key: Some(name), value, ..ExportLine::expiring(expires) })?;
            }
        }
        // A scan of the records begins and ends with an empty cursor.
        let mut cursor = with_records.then(String::new);
        while let Some(current) = cursor {
            let (next, records) = store.scan_records(&current).await?;
            for StoredValue { name, text, expires } in records {
                let text = Some(String::from_utf8_lossy(&text).into());
                write(ExportLine { record: Some(name), text, ..ExportLine::expiring(expires) })?;
            }
            cursor = Some(next).filter(|next| !next.is_empty());
        }
        // An export is not complete if Redis is known to have lost data.
        if with_records && prefix.is_empty() && store.loss().is_none() {
            write(ExportLine { positions: Some(positions), ..ExportLine::default() })?;
        }
        Ok(())
    }

    pub(crate) fn import(&self, overwrites: bool) -> Importer<'_> {
        let (state, records, outcome) = Default::default();
        Importer { client: self, overwrites, state, records, bytes: 0, key_count: 0, outcome }
    }
}

impl Importer<'_> {
    /// Adds a line to the batch, and writes the batch if it is full. An error of the kind `Invalid`
    /// means that this line is bad.
    pub async fn add(&mut self, json: &RawValue) -> Result<(), Error> {
        let usage = r#"a line must be {"key": …, "value": …} or {"record": …, "text": …}, with any "expires_at""#;
        let line = Some(json.get()).filter(|json| json.starts_with('{'));
        let line: ExportLine = serde_json::from_str(line.ok_or_else(|| Error::invalid(usage))?)
            .map_err(|cause| cause.to_string().replace(" at line 1 column", " at column"))
            .map_err(|cause| Error::invalid(format!("{cause}; {usage}")))?;
        let expires = line.expires_at.as_deref().map(parse_time).transpose();
        let expires = expires.map_err(|why| Error::invalid(format!("expires_at: {why}")))?;
        match line {
            ExportLine { key: Some(key), value: Some(value), record: None, text: None, .. } => {
                self.client.check_state(&key, &value)?;
                if self.state.contains_key(&key) {
                    self.flush().await?;
                }
                self.state.insert(key, (value, expires));
            }
            ExportLine { key: None, value: None, record: Some(name), text: Some(text), .. } => {
                let record = StoredValue { name, text: text.into(), expires };
                if !record.is_record() {
                    return Err(Error::invalid("it is not a record as `state export` writes one"));
                }
                self.records.push(record);
            }
            ExportLine { key: None, record: None, positions: Some(positions), .. }
                if positions.iter().all(|&token| token < MAX_TOKEN) =>
            {
                self.flush().await?;
                // If Redis has more keys than the export, an old snapshot has brought back a key
                // that was deleted. The data then does not match the export's positions.
                let store = self.client.store().await?;
                if self.outcome.refused.is_empty()
                    && store.list_state_keys("").await?.len() <= self.key_count
                {
                    store.note_import(&positions).await?;
                    self.outcome.is_complete = true;
                }
            }
            _ => return Err(Error::invalid(usage)),
        }
        self.bytes += json.get().len();
        // A batch's keys are locked in one request, and `bounds.keys` is the most keys that one job may have.
        let max_lines = MAX_BATCH_LINES.min(self.client.config().bounds.keys);
        if self.state.len() + self.records.len() >= max_lines || self.bytes >= MAX_BATCH_BYTES {
            self.flush().await?;
        }
        Ok(())
    }

    /// Writes the lines that are still buffered, except those that have expired.
    pub async fn flush(&mut self) -> Result<(), Error> {
        let mut state = std::mem::take(&mut self.state);
        let mut records = std::mem::take(&mut self.records);
        let lines = state.len() + records.len();
        let now = SystemTime::now();
        state.retain(|_, (_, expires)| expires.is_none_or(|at| at > now));
        records.retain(|record| record.expires.is_none_or(|at| at > now));
        self.outcome.expired += (lines - state.len() - records.len()) as u64;
        self.bytes = 0;
        if !state.is_empty() {
            self.key_count += state.len();
            self.write_state(&state).await?;
        }
        if !records.is_empty() {
            let added = self.client.store().await?.add_records(&records).await?;
            self.outcome.written += added as u64;
            self.outcome.unchanged += (records.len() - added) as u64;
        }
        Ok(())
    }

    async fn write_state(&mut self, state: &PendingState) -> Result<(), Error> {
        let store = self.client.store().await?;
        let keys = Vec::from_iter(state.keys().cloned());
        loop {
            let lease = self.client.lock_for_writing(&keys).await?;
            let present = store.read_saved_state(&keys).await?;
            let (mut changes, mut refused) = (BTreeMap::new(), Vec::new());
            for (key, (value, expires)) in state {
                let old = present.iter().find(|saved| saved.name == *key).map(|saved| &saved.text);
                if self.overwrites || old.is_none() {
                    let time_left =
                        |at: SystemTime| at.duration_since(SystemTime::now()).unwrap_or_default();
                    let expiry = expires.map(|at| time_left(at).max(Duration::from_millis(1)));
                    changes.insert(key.clone(), StateChange { value: value.clone(), expiry });
                } else if old.is_some_and(|old| compact(old) != compact(value.get().as_bytes())) {
                    refused.push(key.clone());
                }
            }
            let written = changes.len();
            if self.client.commit_unless_lease_lost(lease, changes).await? {
                self.outcome.written += written as u64;
                self.outcome.unchanged += (keys.len() - written - refused.len()) as u64;
                self.outcome.refused.append(&mut refused);
                return Ok(());
            }
        }
    }
}

/// Removes the spacing from JSON, so that two values can be compared. Parsing them instead would
/// round large numbers, and so make different numbers equal.
fn compact(json: &[u8]) -> Vec<u8> {
    let (mut in_string, mut is_escaped) = (false, false);
    let is_kept = |byte: &u8| {
        in_string ^= *byte == b'"' && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        in_string || !byte.is_ascii_whitespace()
    };
    json.iter().copied().filter(is_kept).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_spacing_outside_text_is_left_out() {
        assert_eq!(compact(b"{ \"a \\\" b\\\\\" :\n[1, 2] }"), b"{\"a \\\" b\\\\\":[1,2]}");
    }
}
