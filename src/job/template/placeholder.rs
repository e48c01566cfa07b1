//! Parses and evaluates what stands between a template's `${` and `}`.
//!
//! A placeholder is a path, or several with `??` between them. Its last alternative may be a literal.

use std::str::FromStr;

use super::Fields;
use super::path::{Path, chars_outside_quotes, unescape};
use super::value::{MessageValue, ValueError};

#[derive(Clone, Debug)]
pub(super) struct Placeholder {
    pub source: String,
    /// The first of these paths that has a value fills the placeholder.
    paths: Vec<Path>,
    /// The text to use if no path has a value.
    literal: Option<String>,
}

/// The parts of `source` between the `??` that stand outside quotes.
fn alternatives(source: &str) -> Vec<&str> {
    let (mut alternatives, mut start) = (Vec::new(), 0);
    for (at, _) in chars_outside_quotes(source) {
        if at >= start && source[at..].starts_with("??") {
            alternatives.push(source[start..at].trim());
            start = at + 2;
        }
    }
    alternatives.push(source[start..].trim());
    alternatives
}

impl FromStr for Placeholder {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        let mut alternatives = alternatives(source);
        let has_several = alternatives.len() > 1;
        let literal = alternatives.pop_if(|last| has_several && last.starts_with('\''));
        let literal = literal.map(|quoted| {
            // A character outside the quotes, as in `'a' 'b'`, means that this is not one literal.
            let inside = quoted[1..]
                .strip_suffix('\'')
                .filter(|_| chars_outside_quotes(quoted).count() == 0);
            let text = inside.and_then(unescape).filter(|text| !text.is_empty());
            text.ok_or("a literal is text that is not empty, in single quotes")
        });
        let path = |text: &str| match text.chars().next() {
            Some('\'' | '"' | '0'..='9') => {
                Err("only the last after ?? may be a literal, in single quotes".to_owned())
            }
            _ => text.parse(),
        };
        Ok(Self {
            source: source.trim().to_owned(),
            paths: alternatives.into_iter().map(path).collect::<Result<_, _>>()?,
            literal: literal.transpose()?,
        })
    }
}

/// Fails for a value that the producer left out: one that is missing, null or empty text. A value of the wrong type
/// is for the caller to refuse.
fn require_present(value: MessageValue<'_>) -> Result<MessageValue<'_>, ValueError> {
    value.text().err().filter(ValueError::is_absence).map_or(Ok(value), Err)
}

impl Placeholder {
    pub fn has_wildcard(&self) -> bool {
        self.paths.iter().any(|path| path.wildcard.is_some())
    }

    /// The value of a placeholder that has no wildcard.
    pub fn value<'a>(&'a self, fields: &'a Fields) -> Result<MessageValue<'a>, ValueError> {
        self.first_present(|path| require_present(fields.value_at(path)?), |literal| literal)
    }

    /// The placeholder's value, or one value for each match of its wildcard.
    pub fn values<'a>(&'a self, fields: &'a Fields) -> Result<Vec<MessageValue<'a>>, ValueError> {
        let read = |path: &Path| match path.wildcard {
            Some(_) => fields.matches_of(path),
            None => Ok(vec![require_present(fields.value_at(path)?)?]),
        };
        self.first_present(read, |literal| vec![literal])
    }

    /// The same as `values`, but with each array replaced by its elements.
    pub fn flattened_values<'a>(
        &'a self,
        fields: &'a Fields,
    ) -> Result<Vec<MessageValue<'a>>, ValueError> {
        let values = self.values(fields)?.into_iter();
        Ok(values.flat_map(|value| value.elements().unwrap_or_else(|| vec![value])).collect())
    }

    /// Reads the first alternative that has a value. Only an absent value is skipped, because after a
    /// wrong value the next alternative could name another key.
    fn first_present<'a, T>(
        &'a self,
        read: impl Fn(&Path) -> Result<T, ValueError>,
        from_literal: impl FnOnce(MessageValue<'a>) -> T,
    ) -> Result<T, ValueError> {
        let mut absence = ValueError::MISSING;
        for path in &self.paths {
            match read(path) {
                Err(problem) if problem.is_absence() => absence = problem,
                found => return found,
            }
        }
        self.literal.as_deref().map(MessageValue::Text).map(from_literal).ok_or(absence)
    }
}
