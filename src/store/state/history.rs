//! A key's history, which is a list of its last changes. A commit adds to it, in `state.lua`.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The history of a deleted key is kept for this long, unless the key had an expiry.
const AFTER_DELETE: Duration = Duration::from_secs(7 * 24 * 3600);

/// One change, as a commit adds it to a key's history.
#[derive(Debug)]
pub(crate) struct HistoryWrite {
    pub(in crate::store) key: String,
    pub(in crate::store) json: String,
    /// How long the history lasts after this change, or `None` if it does not expire.
    pub(in crate::store) life: Option<Duration>,
    /// The number of changes that the history keeps. It is negated if a key that has no history must
    /// not get one.
    pub(in crate::store) keep: i64,
}

#[derive(Clone, Copy)]
pub(crate) struct ChangeAuthor<'a> {
    pub job: &'a str,
    pub id: &'a str,
    pub fence: u64,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct PastChange {
    /// The time of the change by Redis's clock, in RFC 3339.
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
        author: ChangeAuthor,
        keep: u32,
    ) -> Self {
        let (job, id) = (author.job.to_owned(), author.id.to_owned());
        // `at` is left out, as the script adds the time.
        let past =
            PastChange { at: String::new(), job, id, fence: author.fence, value: value.to_owned() };
        Self {
            key: key.to_owned(),
            json: serde_json::to_string(&past).unwrap_or_default(),
            // A null value deletes the key.
            life: expiry.or((value.get() == "null").then_some(AFTER_DELETE)),
            keep: keep.into(),
        }
    }

    /// Makes the write apply only to a key that has a history already. An operator who changes a key
    /// cannot know whether a job keeps its history.
    pub fn if_kept(self) -> Self {
        Self { keep: -self.keep, ..self }
    }
}
