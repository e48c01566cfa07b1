//! How far a running job says that it has come.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

use crate::text::clipped;

/// A replica's report has the note of each of its oldest jobs, so a note is cut to this many characters.
const MAX_NOTE_CHARS: usize = 200;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Progress {
    pub done: Option<Number>,
    pub total: Option<Number>,
    pub note: Option<String>,
}

impl Progress {
    pub fn new(done: Option<Number>, total: Option<Number>, note: &str) -> Self {
        let note = clipped(note, MAX_NOTE_CHARS);
        Self { done, total, note: Some(note).filter(|note| !note.is_empty()) }
    }

    /// Reads a handler's `progress`. It is only for display, so a part that has the wrong type is left out, and does not
    /// cost the job the checkpoint that came with it.
    pub fn from_json(json: &Value) -> Self {
        let number = |name| json[name].as_number().cloned();
        Self::new(number("done"), number("total"), json["note"].as_str().unwrap_or_default())
    }
}

impl Display for Progress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = match (&self.done, &self.total) {
            (Some(done), Some(total)) => Some(format!("{done} of {total}")),
            (None, Some(total)) => Some(format!("? of {total}")),
            (done, None) => done.as_ref().map(Number::to_string),
        };
        let parts: Vec<_> = count.iter().chain(&self.note).map(String::as_str).collect();
        formatter.write_str(&parts.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn progress_shows_the_parts_that_it_has_and_marks_a_cut_note() {
        let shown = |json| Progress::from_json(&json).to_string();
        assert_eq!(shown(json!({"done": 5, "total": 40, "note": "May"})), "5 of 40, May");
        assert_eq!(shown(json!({"done": 0.5, "total": "many"})), "0.5");
        assert_eq!(shown(json!({"total": 3, "note": ""})), "? of 3");
        assert_eq!(shown(json!({"note": "é".repeat(201)})), "é".repeat(200) + "…");
        assert_eq!(shown(json!([1])), "");
    }
}
