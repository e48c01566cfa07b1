//! One value inside a message, and the text that it gives to a template.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::path::Step;
use super::payload::NoPayload;
use super::{json, number};

/// Why a path gives no text.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(super) enum Problem {
    /// The producer gave no value.
    #[error("{0}")]
    Absent(&'static str),
    /// It gave a value of another sort.
    #[error("{0}")]
    Unfit(&'static str),
    /// It gave something that cannot be made out.
    #[error("{0}")]
    Unreadable(&'static str),
    #[error("is missing: {0}")]
    NoPayload(NoPayload),
}

impl Problem {
    pub const MISSING: Self = Self::Absent("is missing");

    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Absent(_) | Self::NoPayload(NoPayload::NotJson))
    }

    /// Whether there may be a text that was not seen.
    pub fn may_hide_a_text(&self) -> bool {
        !self.is_absence() && !matches!(self, Self::Unfit(_))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Node<'a> {
    /// A part of the payload, which is read only as far as a path leads into it.
    Written(&'a RawValue),
    Parsed(&'a Value),
    Table(&'a Map<String, Value>),
    Text(&'a str),
    Missing,
}

impl<'a> Node<'a> {
    pub fn follow(self, steps: &[Step]) -> Self {
        steps.iter().fold(self, |node, step| {
            let next = match step {
                Step::Name(name) => node.member(name),
                Step::Index(index) => node.elements().and_then(|elements| {
                    let from_start =
                        if *index < 0 { elements.len() as i64 + index } else { *index };
                    elements.get(usize::try_from(from_start).ok()?).copied()
                }),
            };
            next.unwrap_or(Self::Missing)
        })
    }

    /// Of two members with one name the last counts, as it does for most handlers.
    fn member(self, wanted: &str) -> Option<Self> {
        match self {
            Self::Written(object) => {
                let mut found = None;
                json::for_each_member(object, |name, value| {
                    if name == wanted.as_bytes() {
                        found = Some(Self::Written(value));
                    }
                });
                found
            }
            Self::Parsed(Value::Object(table)) | Self::Table(table) => {
                table.get(wanted).map(Self::Parsed)
            }
            _ => None,
        }
    }

    /// `None` for all but an array.
    pub fn elements(self) -> Option<Vec<Self>> {
        match self {
            Self::Written(array) if array.get().starts_with('[') => {
                let elements: Vec<&RawValue> = serde_json::from_str(array.get()).ok()?;
                Some(elements.into_iter().map(Self::Written).collect())
            }
            Self::Parsed(Value::Array(elements)) => {
                Some(elements.iter().map(Self::Parsed).collect())
            }
            _ => None,
        }
    }

    /// The values of its members; `None` for all but an object.
    pub fn members(self) -> Option<Vec<Self>> {
        match self {
            Self::Written(object) if object.get().starts_with('{') => {
                let mut members = BTreeMap::new();
                json::for_each_member(object, |name, value| {
                    members.insert(name.to_owned(), Self::Written(value));
                });
                Some(members.into_values().collect())
            }
            Self::Parsed(Value::Object(table)) | Self::Table(table) => {
                Some(table.values().map(Self::Parsed).collect())
            }
            _ => None,
        }
    }

    /// The text of `{"__type__": …, "__value__": …}`, which is how Python's kombu writes a UUID, a
    /// decimal or a date. It is that of the same value given as text or as a number.
    fn tagged_text(self) -> Option<Cow<'a, str>> {
        let value = self.member("__value__")?;
        match &*self.member("__type__")?.plain_text().ok()? {
            "uuid" => {
                let digits = value.member("hex").unwrap_or(value).plain_text().ok()?;
                Some(uuid::Uuid::try_parse(&digits).ok()?.to_string().into())
            }
            "decimal" => {
                let digits = value.plain_text().ok()?;
                // It may also be NaN or Infinity.
                serde_json::from_str::<serde_json::Number>(&digits).ok()?;
                number::spell(&digits).map(Cow::Owned)
            }
            _ => value.plain_text().ok(),
        }
    }

    pub fn text(self) -> Result<Cow<'a, str>, Problem> {
        match self.plain_text() {
            Err(OBJECT) => self.tagged_text().ok_or(OBJECT),
            text => text,
        }
    }

    fn plain_text(self) -> Result<Cow<'a, str>, Problem> {
        let text = match self {
            Self::Written(value) => written_text(value.get())?,
            Self::Text(text) => text.into(),
            Self::Parsed(Value::String(text)) => text.into(),
            Self::Parsed(Value::Array(_)) => return Err(ARRAY),
            Self::Parsed(Value::Object(_)) | Self::Table(_) => return Err(OBJECT),
            Self::Parsed(scalar) => written_text(&scalar.to_string())?.into_owned().into(),
            Self::Missing => return Err(Problem::MISSING),
        };
        if text.is_empty() { Err(Problem::Absent("is empty")) } else { Ok(text) }
    }
}

const ARRAY: Problem = Problem::Unfit("is an array");
const OBJECT: Problem = Problem::Unfit("is an object");

fn written_text(json: &str) -> Result<Cow<'_, str>, Problem> {
    match json.as_bytes() {
        [b'"', inside @ .., b'"'] if !inside.contains(&b'\\') => Ok(json[1..=inside.len()].into()),
        // Replacing the half would make one key, or one id, of two different texts.
        [b'"', ..] => serde_json::from_str(json)
            .map(Cow::Owned)
            .map_err(|_| Problem::Unreadable("holds half of a surrogate pair")),
        [b'[', ..] => Err(ARRAY),
        [b'{', ..] => Err(OBJECT),
        b"null" => Err(Problem::Absent("is null")),
        b"true" | b"false" => Ok(json.into()),
        digits if digits.iter().all(u8::is_ascii_digit) => Ok(json.into()),
        _ => number::spell(json)
            .map(Cow::Owned)
            .ok_or(Problem::Unreadable("is a number out of range")),
    }
}
