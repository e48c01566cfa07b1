//! The last changes of a key. A commit adds to them; see `lua/table/state.lua`.

use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Store, StoreError};

/// How long the history of a deleted key is kept, unless the key had an expiry.
const AFTER_DELETE: Duration = Duration::from_secs(7 * 24 * 3600);

/// One change, as a commit adds it to a key's history.
#[derive(Debug)]
pub(crate) struct HistoryWrite {
    pub(super) key: String,
    pub(super) json: String,
    pub(super) life: Option<Duration>,
    /// How many changes the history keeps. Negative if a key that has none is not to get one.
    pub(super) keep: i64,
}

/// Who makes a change.
#[derive(Clone, Copy)]
pub(crate) struct Author<'a> {
    pub job: &'a str,
    pub id: &'a str,
    pub fence: u64,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct PastChange {
    /// RFC 3339, by Redis's clock.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub at: String,
    pub job: String,
    pub id: String,
    pub fence: u64,
    pub value: Box<RawValue>,
}

impl HistoryWrite {
    pub fn new(
        key: &str,
        value: &RawValue,
        expiry: Option<Duration>,
        author: Author,
        keep: u32,
    ) -> Self {
        let (job, id) = (author.job.to_owned(), author.id.to_owned());
        let past =
            PastChange { at: String::new(), job, id, fence: author.fence, value: value.to_owned() };
        Self {
            key: key.to_owned(),
            json: serde_json::to_string(&past).unwrap_or_default(),
            life: expiry.or((value.get() == "null").then_some(AFTER_DELETE)),
            keep: keep.into(),
        }
    }

    /// For a change by an operator, who cannot know whether a job keeps the key's history.
    pub fn if_kept(self) -> Self {
        Self { keep: -self.keep, ..self }
    }
}

impl Store {
    /// Newest first.
    pub async fn history(&self, key: &str, most: u32) -> Result<Vec<PastChange>, StoreError> {
        let Some(last) = most.checked_sub(1) else { return Ok(Vec::new()) };
        let list = self.key(format_args!("history:{key}"));
        let (texts,): (Vec<String>,) =
            self.query(redis::pipe().lrange(list, 0, last as isize)).await?;
        let read = |text: &String| {
            let (milliseconds, json) = text.split_once(' ')?;
            let at = UNIX_EPOCH
                + Duration::from_millis(milliseconds.parse().ok().filter(|&it| it < 1 << 47)?);
            let at = humantime::format_rfc3339_millis(at).to_string();
            Some(PastChange { at, ..serde_json::from_str(json).ok()? })
        };
        let malformed = || StoreError::Malformed(format!("the history of {key:?}"));
        texts.iter().map(|text| read(text).ok_or_else(malformed)).collect()
    }
}
