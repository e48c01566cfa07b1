//! One value inside a message, and the text that a template gets from it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::number;
use super::path::PathStep;
use crate::job::{NoPayload, json};

/// Why a path gives no text.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(super) enum ValueError {
    /// The producer gave no value.
    #[error("{0}")]
    Absent(&'static str),
    /// The producer gave a value of a type that cannot be used here.
    #[error("{0}")]
    WrongType(&'static str),
    /// The producer gave something that cannot be read.
    #[error("{0}")]
    Unreadable(&'static str),
    #[error("is missing: {0}")]
    NoPayload(NoPayload),
}

impl ValueError {
    pub const MISSING: Self = Self::Absent("is missing");

    /// Whether the producer gave no value. A body that is not meant as JSON has none, while one that is broken or too
    /// large may have one.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Absent(_) | Self::NoPayload(NoPayload::NotJson))
    }

    /// Whether the message may have a text here that could not be read.
    pub fn may_hide_text(&self) -> bool {
        !self.is_absence() && !matches!(self, Self::WrongType(_))
    }
}

#[derive(Clone, Copy)]
pub(super) enum MessageValue<'a> {
    /// A part of the payload, which is read only as far as a path leads into it.
    Raw(&'a RawValue),
    /// A header, a property, or a part of the payload that a JSONPath search has found.
    Parsed(&'a Value),
    Headers(&'a Map<String, Value>),
    Text(&'a str),
    Missing,
}

impl<'a> MessageValue<'a> {
    pub fn follow(self, steps: &[PathStep]) -> Self {
        steps.iter().fold(self, |value, step| {
            let next = match step {
                PathStep::Name(name) => value.member(name),
                PathStep::Index(index) => value.elements().and_then(|elements| {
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
            Self::Raw(object) => {
                let mut found = None;
                json::for_each_member(object, |name, value| {
                    if name == wanted.as_bytes() {
                        found = Some(Self::Raw(value));
                    }
                });
                found
            }
            Self::Parsed(Value::Object(table)) | Self::Headers(table) => {
                table.get(wanted).map(Self::Parsed)
            }
            _ => None,
        }
    }

    /// The elements of an array, or `None` for any other value.
    pub fn elements(self) -> Option<Vec<Self>> {
        match self {
            Self::Raw(array) if array.get().starts_with('[') => {
                let elements: Vec<&RawValue> = serde_json::from_str(array.get()).ok()?;
                Some(elements.into_iter().map(Self::Raw).collect())
            }
            Self::Parsed(Value::Array(elements)) => {
                Some(elements.iter().map(Self::Parsed).collect())
            }
            _ => None,
        }
    }

    /// The values of an object's members, or `None` for any other value.
    pub fn members(self) -> Option<Vec<Self>> {
        match self {
            Self::Raw(object) if object.get().starts_with('{') => {
                let mut members = BTreeMap::new();
                json::for_each_member(object, |name, value| {
                    members.insert(name.to_owned(), Self::Raw(value));
                });
                Some(members.into_values().collect())
            }
            Self::Parsed(Value::Object(table)) | Self::Headers(table) => {
                Some(table.values().map(Self::Parsed).collect())
            }
            _ => None,
        }
    }

    /// The text of `{"__type__": …, "__value__": …}`, which is how Python's kombu writes a UUID, a
    /// decimal or a date. The result is the same as for that value given as plain text or as a number.
    fn tagged_text(self) -> Option<Cow<'a, str>> {
        let value = self.member("__value__")?;
        match &*self.member("__type__")?.plain_text().ok()? {
            "uuid" => {
                let digits = value.member("hex").unwrap_or(value).plain_text().ok()?;
                Some(uuid::Uuid::try_parse(&digits).ok()?.to_string().into())
            }
            "decimal" => {
                let digits = value.plain_text().ok()?;
                // A Python decimal may also be NaN or Infinity, which has no text.
                serde_json::from_str::<serde_json::Number>(&digits).ok()?;
                number::spell(&digits).map(Cow::Owned)
            }
            _ => value.plain_text().ok(),
        }
    }

    pub fn text(self) -> Result<Cow<'a, str>, ValueError> {
        match self.plain_text() {
            Err(OBJECT) => self.tagged_text().ok_or(OBJECT),
            text => text,
        }
    }

    fn plain_text(self) -> Result<Cow<'a, str>, ValueError> {
        let text = match self {
            Self::Raw(value) => raw_text(value.get())?,
            Self::Text(text) => text.into(),
            Self::Parsed(Value::String(text)) => text.into(),
            Self::Parsed(Value::Array(_)) => return Err(ARRAY),
            Self::Parsed(Value::Object(_)) | Self::Headers(_) => return Err(OBJECT),
            Self::Parsed(scalar) => raw_text(&scalar.to_string())?.into_owned().into(),
            Self::Missing => return Err(ValueError::MISSING),
        };
        if text.is_empty() { Err(ValueError::Absent("is empty")) } else { Ok(text) }
    }
}

const ARRAY: ValueError = ValueError::WrongType("is an array");
const OBJECT: ValueError = ValueError::WrongType("is an object");

fn raw_text(json: &str) -> Result<Cow<'_, str>, ValueError> {
    match json.as_bytes() {
        [b'"', inside @ .., b'"'] if !inside.contains(&b'\\') => Ok(json[1..=inside.len()].into()),
        // Half a surrogate pair is refused, as replacing it would make one key or id of two different
        // texts.
        [b'"', ..] => serde_json::from_str(json)
            .map(Cow::Owned)
            .map_err(|_| ValueError::Unreadable("holds half of a surrogate pair")),
        [b'[', ..] => Err(ARRAY),
        [b'{', ..] => Err(OBJECT),
        b"null" => Err(ValueError::Absent("is null")),
        b"true" | b"false" => Ok(json.into()),
        digits if digits.iter().all(u8::is_ascii_digit) => Ok(json.into()),
        _ => number::spell(json)
            .map(Cow::Owned)
            .ok_or(ValueError::Unreadable("is a number out of range")),
    }
}
