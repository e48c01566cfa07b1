//! State and records as JSON Lines, for a backup or a move to another Redis.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use super::Client;
use crate::config::parse_time;
use crate::error::Error;
use crate::store::{Change, Saved};

/// Keys are read, or locked and written, together: up to this many, or this many bytes.
const BATCH: usize = 100;
const BATCH_BYTES: usize = 1 << 20;
/// Lua's numbers are exact below this.
const MAX_POSITION: u64 = 1 << 53;

/// A key and its value, a record's name and its text, or the positions that end a whole export.
#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Line {
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    #[serde(default, deserialize_with = "even_null", skip_serializing_if = "Option::is_none")]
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

impl Line {
    fn expiring(time: Option<SystemTime>) -> Self {
        let expires_at = time.map(|time| humantime::format_rfc3339_millis(time).to_string());
        Self { expires_at, ..Self::default() }
    }
}

fn even_null<'de, D: Deserializer<'de>>(given: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Box::deserialize(given).map(Some)
}

/// Counts of the lines that an import has dealt with.
#[derive(Default)]
pub(crate) struct Imported {
    pub written: u64,
    pub unchanged: u64,
    pub expired: u64,
    /// Keys that have another value, and keep it.
    pub refused: Vec<String>,
    /// Redis now has all of an export of everything.
    pub is_whole: bool,
}

/// Takes lines one by one, and writes them in batches.
pub(crate) struct Import<'a> {
    client: &'a Client,
    overwrites: bool,
    state: BTreeMap<String, (Box<RawValue>, Option<SystemTime>)>,
    records: Vec<Saved>,
    bytes: usize,
    /// How many keys of the file have a value now.
    keys: usize,
    pub so_far: Imported,
}

impl Client {
    /// Gives `write` a line for each key that starts with `prefix`, and `with_records` for each record.
    /// An export of everything ends with the positions by which the fleet knows it for whole.
    pub(crate) async fn export(
        &self,
        prefix: &str,
        with_records: bool,
        mut write: impl FnMut(&str) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut write = |line: Line| write(&serde_json::to_string(&line).map_err(Error::other)?);
        let store = self.store().await?;
        let positions = store.witnessed_positions().await?;
        for names in Vec::from_iter(store.list(prefix).await?).chunks(BATCH) {
            for Saved { name, text, expires } in store.read_saved_state(names).await? {
                let value = serde_json::from_slice(&text).map_err(|_| {
                    Error::other(format!(
                        "the state of {name:?} is not JSON; replace it with `state set`"
                    ))
                })?;
                write(Line { key: Some(name), value: Some(value), ..Line::expiring(expires) })?;
            }
        }
        let mut cursor = with_records.then(String::new);
        while let Some(current) = cursor {
            let (next, records) = store.scan_records(&current).await?;
            for Saved { name, text, expires } in records {
                let text = Some(String::from_utf8_lossy(&text).into());
                write(Line { record: Some(name), text, ..Line::expiring(expires) })?;
            }
            cursor = Some(next).filter(|next| !next.is_empty());
        }
        if with_records && prefix.is_empty() && store.loss().is_none() {
            write(Line { positions: Some(positions), ..Line::default() })?;
        }
        Ok(())
    }

    pub(crate) fn import(&self, overwrites: bool) -> Import<'_> {
        let (state, records, so_far) = Default::default();
        Import { client: self, overwrites, state, records, bytes: 0, keys: 0, so_far }
    }
}

impl Import<'_> {
    /// An error of the kind `Invalid` is about this line.
    pub async fn add(&mut self, json: &RawValue) -> Result<(), Error> {
        let shape = r#"a line must be {"key": …, "value": …} or {"record": …, "text": …}, with any "expires_at""#;
        let line = Some(json.get()).filter(|json| json.starts_with('{'));
        let line: Line = serde_json::from_str(line.ok_or_else(|| Error::invalid(shape))?)
            .map_err(|cause| cause.to_string().replace(" at line 1 column", " at column"))
            .map_err(|cause| Error::invalid(format!("{cause}; {shape}")))?;
        let expires = line.expires_at.as_deref().map(parse_time).transpose();
        let expires = expires.map_err(|why| Error::invalid(format!("expires_at: {why}")))?;
        match line {
            Line { key: Some(key), value: Some(value), record: None, text: None, .. } => {
                self.client.check_state(&key, &value)?;
                if self.state.contains_key(&key) {
                    self.flush().await?;
                }
                self.state.insert(key, (value, expires));
            }
            Line { key: None, value: None, record: Some(name), text: Some(text), .. } => {
                let record = Saved { name, text: text.into(), expires };
                if !record.is_record() {
                    return Err(Error::invalid("it is not a record as `state export` writes one"));
                }
                self.records.push(record);
            }
            Line { key: None, record: None, positions: Some(positions), .. }
                if positions.iter().all(|&position| position < MAX_POSITION) =>
            {
                self.flush().await?;
                // A key that the export lacks had been deleted, and an old snapshot has brought it back.
                let store = self.client.store().await?;
                if self.so_far.refused.is_empty() && store.list("").await?.len() <= self.keys {
                    store.note_import(&positions).await?;
                    self.so_far.is_whole = true;
                }
            }
            _ => return Err(Error::invalid(shape)),
        }
        self.bytes += json.get().len();
        let most = BATCH.min(self.client.config().bounds.keys);
        if self.state.len() + self.records.len() >= most || self.bytes >= BATCH_BYTES {
            self.flush().await?;
        }
        Ok(())
    }

    /// Writes the lines that are still held.
    pub async fn flush(&mut self) -> Result<(), Error> {
        let (mut state, mut records) =
            (std::mem::take(&mut self.state), std::mem::take(&mut self.records));
        let (lines, now) = (state.len() + records.len(), SystemTime::now());
        state.retain(|_, (_, expires)| expires.is_none_or(|at| at > now));
        records.retain(|record| record.expires.is_none_or(|at| at > now));
        self.so_far.expired += (lines - state.len() - records.len()) as u64;
        self.bytes = 0;
        if !state.is_empty() {
            self.keys += state.len();
            self.write_state(&state).await?;
        }
        if !records.is_empty() {
            let added = self.client.store().await?.add_records(&records).await?;
            self.so_far.written += added as u64;
            self.so_far.unchanged += (records.len() - added) as u64;
        }
        Ok(())
    }

    async fn write_state(
        &mut self,
        state: &BTreeMap<String, (Box<RawValue>, Option<SystemTime>)>,
    ) -> Result<(), Error> {
        let (store, keys) = (self.client.store().await?, Vec::from_iter(state.keys().cloned()));
        loop {
            let lease = self.client.lock_for_writing(&keys).await?;
            let present = store.read_saved_state(&keys).await?;
            let (mut changes, mut refused) = (BTreeMap::new(), Vec::new());
            for (key, (value, expires)) in state {
                let old = present.iter().find(|saved| saved.name == *key).map(|saved| &saved.text);
                if self.overwrites || old.is_none() {
                    let left =
                        |at: SystemTime| at.duration_since(SystemTime::now()).unwrap_or_default();
                    let expiry = expires.map(|at| left(at).max(Duration::from_millis(1)));
                    changes.insert(key.clone(), Change { value: value.clone(), expiry });
                } else if old.is_some_and(|old| compact(old) != compact(value.get().as_bytes())) {
                    refused.push(key.clone());
                }
            }
            let written = changes.len();
            if self.client.commit_state(lease, changes).await? {
                self.so_far.written += written as u64;
                self.so_far.unchanged += (keys.len() - written - refused.len()) as u64;
                self.so_far.refused.append(&mut refused);
                return Ok(());
            }
        }
    }
}

/// JSON without its spacing. Parsing it would round large numbers, and find different ones equal.
fn compact(json: &[u8]) -> Vec<u8> {
    let (mut is_text, mut is_escaped) = (false, false);
    let is_kept = |byte: &u8| {
        is_text ^= *byte == b'"' && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        is_text || !byte.is_ascii_whitespace()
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
