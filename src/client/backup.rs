//! State and records as JSON Lines, for a backup or a move to another Redis.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use super::Client;
use crate::config::parse_time;
use crate::error::Error;
use crate::store::{Change, Kept, Saved};

/// Keys are read, or locked and written, together: up to this many, or this many bytes.
const BATCH: usize = 100;
const BATCH_BYTES: usize = 1 << 20;

/// A key and its value, or a record's name and its text.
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
}

/// Takes lines one by one, and writes them in batches.
pub(crate) struct Import<'a> {
    client: &'a Client,
    overwrites: bool,
    state: BTreeMap<String, (Box<RawValue>, Option<SystemTime>)>,
    records: Vec<Saved>,
    bytes: usize,
    pub so_far: Imported,
}

impl Client {
    /// Gives `write` a line for each key that starts with `prefix`, or for each record.
    pub(crate) async fn export(
        &self,
        kept: Kept,
        prefix: &str,
        mut write: impl FnMut(&str) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let store = self.store().await?;
        for names in Vec::from_iter(store.list(kept, prefix).await?).chunks(BATCH) {
            for Saved { name, text, expires } in store.read_saved(kept, names).await? {
                let expires_at = expires.map(|at| humantime::format_rfc3339_millis(at).to_string());
                let mut line = Line { expires_at, ..Line::default() };
                if let Kept::Records = kept {
                    (line.record, line.text) =
                        (Some(name), Some(String::from_utf8_lossy(&text).into()));
                } else {
                    let value = serde_json::from_slice(&text).map_err(|_| {
                        Error::other(format!(
                            "the state of {name:?} is not JSON; replace it with `state set`"
                        ))
                    })?;
                    (line.key, line.value) = (Some(name), Some(value));
                }
                write(&serde_json::to_string(&line).map_err(Error::other)?)?;
            }
        }
        Ok(())
    }

    pub(crate) fn import(&self, overwrites: bool) -> Import<'_> {
        let (state, records, so_far) = Default::default();
        Import { client: self, overwrites, state, records, bytes: 0, so_far }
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
                if !record.is_record() || expires.is_none() {
                    return Err(Error::invalid("it is not a record as `state export` writes one"));
                }
                self.records.push(record);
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
            let present = store.read_saved(Kept::State, &keys).await?;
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
