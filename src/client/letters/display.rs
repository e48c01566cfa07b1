//! The forms in which the commands and the console show a letter and its body.

use std::borrow::Cow;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::broker::{Letter, LetterKind};
use crate::config::Config;
use crate::job::{Message, Properties};

/// The fields of a letter that are shown as JSON, apart from its body.
#[derive(Serialize)]
pub(crate) struct LetterSummary<'a> {
    letter: &'a str,
    job: Option<&'a str>,
    id: Option<&'a str>,
    reason: &'a str,
    error: &'a str,
    attempts: u32,
    #[serde(flatten)]
    time: LetterTime<'a>,
    headers: &'a Map<String, Value>,
    properties: &'a Properties,
    routing_key: &'a str,
    /// A digest of the letter's content. Unlike the id in `letter`, two letters can share it.
    fingerprint: &'a str,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum LetterTime<'a> {
    DiedAt(Option<&'a str>),
    DueAt(Option<&'a str>),
}

impl<'a> From<&'a Letter> for LetterSummary<'a> {
    fn from(letter: &'a Letter) -> Self {
        let (message, time) = (letter.message(), letter.time.as_deref());
        Self {
            letter: &letter.letter_id,
            job: letter.job.as_deref(),
            id: letter.job_id.as_deref(),
            reason: &letter.reason,
            error: &letter.error,
            attempts: letter.attempts,
            time: match letter.kind {
                LetterKind::Dead => LetterTime::DiedAt(time),
                LetterKind::Delayed => LetterTime::DueAt(time),
            },
            headers: &message.headers,
            properties: &message.properties,
            routing_key: &message.routing_key,
            fingerprint: &letter.fingerprint,
        }
    }
}

/// A letter's body, in the most readable form that it has.
pub(crate) enum LetterBody<'a> {
    Json(&'a RawValue),
    /// The JSON in a compressed body.
    Inflated(Cow<'a, RawValue>),
    Text(&'a str),
    Binary(&'a [u8]),
}

impl<'a> LetterBody<'a> {
    pub fn of(message: &'a Message, config: &Config) -> Self {
        let inflated =
            || message.compression().and_then(|_| message.read_payload(config.bounds.body.0).ok());
        let text = || str::from_utf8(&message.body).ok().filter(|text| !text.contains('\0'));
        (message.payload().map(Self::Json))
            .or_else(|| inflated().map(Self::Inflated))
            .or_else(|| text().map(Self::Text))
            .unwrap_or(Self::Binary(&message.body))
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Json(_) => "json",
            Self::Inflated(_) => "inflated",
            Self::Text(_) => "text",
            Self::Binary(_) => "binary",
        }
    }

    pub fn payload(&self) -> Option<&RawValue> {
        match self {
            Self::Json(json) => Some(json),
            Self::Inflated(json) => Some(json),
            Self::Text(_) | Self::Binary(_) => None,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Binary(bytes) => bytes,
            _ => self.payload().map_or("", RawValue::get).as_bytes(),
        }
    }
}
