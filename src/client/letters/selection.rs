//! The filters with which an operator selects letters, on the command line or in the console's API.

use std::collections::HashSet;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Deserializer, Serialize};

use crate::broker::{Letter, LetterKind};
use crate::config::{Expiry, parse_expiry};
use crate::error::Error;

/// Selects the oldest `limit` of a queue's letters that match every filter. An unknown field is an
/// error, because ignoring a misspelt filter would select every letter.
#[derive(Clone, Debug, Default, Deserialize, Serialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub(crate) struct Selection {
    /// The work queue, without ".dead"
    pub queue: String,
    /// Only this job's
    #[arg(long)]
    pub job: Option<String>,
    /// Only those with this reason, as `summary` prints it
    #[arg(long)]
    pub reason: Option<String>,
    /// Only those with this job id, or this id of a Celery or Dramatiq task
    #[arg(long, allow_hyphen_values = true)]
    pub id: Option<String>,
    /// Only those whose error contains this text
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub error: Option<String>,
    /// Only those that died, or are due, at this time or later: RFC 3339, Unix seconds, or a span
    /// from now such as 2h
    #[arg(long, value_name = "TIME")]
    pub since: Option<String>,
    /// Only those that died, or are due, at this time or earlier
    #[arg(long, value_name = "TIME")]
    pub until: Option<String>,
    /// Only the letters with these ids, as `list` prints them
    #[arg(long, value_name = "ID", num_args = 1..)]
    #[serde(default, deserialize_with = "deserialize_ids")]
    pub letter: Option<Vec<String>>,
    /// Only the oldest so many that match
    #[arg(long, value_name = "COUNT")]
    pub limit: Option<u64>,
}

/// Reads ids from a list, or from one string with commas or spaces, as a query string has no lists.
fn deserialize_ids<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<String>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Ids {
        List(Vec<String>),
        Words(String),
    }
    Ok(Option::deserialize(deserializer)?.map(|ids| match ids {
        Ids::List(ids) => ids,
        Ids::Words(words) => words.split([',', ' ']).map(str::to_owned).collect(),
    }))
}

impl Selection {
    /// Describes the filters, as in `job "pay" and error "timeout"`. The text is empty if there are none.
    pub fn describe_filters(&self) -> String {
        let letters = self.letter.as_ref().map(|ids| ids.join(" "));
        let all = [
            ("job", &self.job),
            ("reason", &self.reason),
            ("id", &self.id),
            ("error", &self.error),
            ("since", &self.since),
            ("until", &self.until),
            ("letter", &letters),
        ];
        let given =
            all.iter().filter_map(|(name, text)| Some(format!("{name} {:?}", text.as_ref()?)));
        given.collect::<Vec<_>>().join(" and ")
    }

    /// Validates the filters. A span such as `2h` lies in the future for delayed jobs, and in the
    /// past for dead letters.
    pub(super) fn to_filter(&self, kind: LetterKind) -> Result<LetterFilter<'_>, Error> {
        // An unset variable in a script must not select every letter.
        if self.error.as_ref().is_some_and(|text| text.trim().is_empty()) {
            return Err(Error::invalid("error: the text is empty, which would match every letter"));
        }
        let now = SystemTime::now();
        let time = |name, text: &Option<String>| {
            let Some(text) = text else { return Ok(None) };
            // An expiry is written as these filters are: as a time, or as a span.
            match parse_expiry(text).map_err(|why| Error::invalid(format!("{name}: {why}")))? {
                Expiry::At(time) => Ok::<_, Error>(Some(time)),
                Expiry::After(span) if kind == LetterKind::Delayed => Ok(Some(now + *span)),
                Expiry::After(span) => Ok(Some(now.checked_sub(*span).unwrap_or(UNIX_EPOCH))),
            }
        };
        Ok(LetterFilter {
            selection: self,
            since: time("since", &self.since)?,
            until: time("until", &self.until)?,
            letters: self.letter.as_ref().map(|ids| ids.iter().map(|id| id.trim()).collect()),
        })
    }
}

/// A [`Selection`] whose times and letter ids are parsed.
pub(super) struct LetterFilter<'a> {
    selection: &'a Selection,
    since: Option<SystemTime>,
    until: Option<SystemTime>,
    letters: Option<HashSet<&'a str>>,
}

impl LetterFilter<'_> {
    /// Whether a letter matches. `time` is when it died or is due. Spaces around a filter's text
    /// are ignored, because they often come with pasting.
    pub fn matches(&self, letter: &Letter, time: Option<SystemTime>) -> bool {
        let Selection { job, reason, id, error, .. } = self.selection;
        let equals = |wanted: &Option<String>, text: Option<&str>| {
            wanted.as_deref().is_none_or(|wanted| Some(wanted.trim()) == text)
        };
        equals(job, letter.job.as_deref())
            && (equals(id, letter.job_id.as_deref()) || self.has_exact_id(letter))
            && equals(reason, Some(&letter.reason))
            && error.as_ref().is_none_or(|text| letter.error.contains(text.trim()))
            && self.since.is_none_or(|since| time.is_some_and(|time| time >= since))
            && self.until.is_none_or(|until| time.is_some_and(|time| time <= until))
            && self.letters.as_ref().is_none_or(|ids| ids.contains(letter.letter_id.as_str()))
    }

    pub fn has_exact_id(&self, letter: &Letter) -> bool {
        self.selection.id.is_some()
            && [&letter.job_id, &letter.task_id].contains(&&self.selection.id)
    }
}

#[cfg(test)]
mod tests {
    use axum::extract::Query;
    use serde_json::json;

    use super::*;

    // A listing shows each letter's `fingerprint`, a digest of its content, but two letters can share one and it is no
    // filter. The error lists the filters, among them `letter`, which is the one to use.
    #[test]
    fn a_filter_by_fingerprint_is_refused_and_not_ignored() {
        let body = json!({ "queue": "bank", "fingerprint": "abc" });
        let in_body = serde_json::from_value::<Selection>(body).unwrap_err().to_string();
        let uri = "/dead?queue=bank&fingerprint=abc".parse().unwrap();
        let in_query = Query::<Selection>::try_from_uri(&uri).unwrap_err().body_text();

        for error in [in_body, in_query] {
            assert!(error.contains("unknown field `fingerprint`"), "{error}");
            assert!(error.contains("`letter`"), "{error}");
        }
    }
}
