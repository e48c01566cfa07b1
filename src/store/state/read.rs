//! Reads and lists the state of keys, and reads their histories.

use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::value::RawValue;

use super::history::PastChange;
use crate::store::error::StoreError;
use crate::store::handle::Store;

/// A time in Unix milliseconds from this one on, which is in the year 6429, might not be writable in RFC 3339.
const TIME_LIMIT_MS: u64 = 1 << 47;

pub(super) fn parse(key: &str, value: Option<&[u8]>) -> Result<Box<RawValue>, StoreError> {
    serde_json::from_slice(value.unwrap_or(b"null")).map_err(|_| StoreError::state_is_not_json(key))
}

impl Store {
    pub(super) fn state_key(&self, key: &str) -> String {
        self.key(format_args!("state:{key}"))
    }

    /// Reads the keys' state at one moment. A key with no state gives JSON null.
    pub async fn read_state(&self, keys: &[String]) -> Result<Vec<Box<RawValue>>, StoreError> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        // This has only the keys that have state, in the order of `keys`.
        let mut found = self.read_saved_state(keys).await?.into_iter().peekable();
        let value = |key: &String| {
            let saved = found.next_if(|saved| saved.name == *key);
            parse(key, saved.as_ref().map(|saved| &saved.text[..]))
        };
        keys.iter().map(value).collect()
    }

    /// Lists the keys that have state and start with `prefix`. This scans Redis, in small steps.
    pub async fn list_state_keys(&self, prefix: &str) -> Result<BTreeSet<String>, StoreError> {
        let escape = |c| "\\*?[]".contains(c).then_some('\\').into_iter().chain([c]);
        let start = self.state_key("");
        let pattern: String =
            start.chars().chain(prefix.chars()).flat_map(escape).chain(['*']).collect();
        let (mut keys, mut cursor) = (BTreeSet::new(), 0);
        loop {
            let mut scan = redis::pipe();
            scan.cmd("SCAN").arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT").arg(1000);
            let (next, page): (u64, Vec<String>) = self.query_one(&scan).await?;
            keys.extend(page.iter().filter_map(|key| key.get(start.len()..)).map(str::to_owned));
            if next == 0 {
                return Ok(keys);
            }
            cursor = next;
        }
    }

    /// Reads up to `most` of a key's last changes, newest first.
    pub async fn history(&self, key: &str, most: u32) -> Result<Vec<PastChange>, StoreError> {
        let Some(last) = most.checked_sub(1) else { return Ok(Vec::new()) };
        let list = self.key(format_args!("history:{key}"));
        let texts: Vec<String> =
            self.query_one(redis::pipe().lrange(list, 0, last as isize)).await?;
        let read = |text: &String| {
            let (milliseconds, json) = text.split_once(' ')?;
            let milliseconds = milliseconds.parse().ok().filter(|&time| time < TIME_LIMIT_MS)?;
            let at = UNIX_EPOCH + Duration::from_millis(milliseconds);
            let at = humantime::format_rfc3339_millis(at).to_string();
            Some(PastChange { at, ..serde_json::from_str(json).ok()? })
        };
        let malformed = || StoreError::Malformed(format!("the history of {key:?}"));
        texts.iter().map(|text| read(text).ok_or_else(malformed)).collect()
    }
}
