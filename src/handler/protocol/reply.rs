//! Reads a handler's reply, and tells it from whatever else the handler prints.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::Range;
use std::time::Duration;

use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::config::{Period, Size};
use crate::job::{Done, FollowUp, MAX_DELAY, Reply};

/// What a line from a `process` child is.
#[derive(Debug)]
pub(in crate::handler) enum Heard {
    /// The answer to the job `seq`. A malformed one is a failed attempt.
    Reply {
        seq: u64,
        reply: Reply,
    },
    /// It seems meant as a reply, but answers no job, for this reason.
    Garbled(String),
    Output,
}

pub(in crate::handler) fn read_line(line: &[u8]) -> Heard {
    let line = without_bom(line).trim_ascii();
    let cause = match serde_json::from_slice::<Written>(line) {
        Ok(written @ Written { seq: Some(seq), .. }) if line.starts_with(b"{") => {
            return Heard::Reply { seq, reply: written.into_reply() };
        }
        Ok(_) => "it must be an object with the job's `seq`".to_owned(),
        Err(cause) => cause.to_string(),
    };
    let names = Names::of(line);
    match names.seq {
        Some(seq) if names.outcome => Heard::Reply { seq, reply: malformed(cause) },
        Some(_) => Heard::Garbled(cause),
        None if mention_of_outcome(line).is_some() => Heard::Garbled(cause),
        None => Heard::Output,
    }
}

/// The job that a reply answers, where its first part is enough to tell.
pub(in crate::handler) fn seq_of_reply(start: &[u8]) -> Option<u64> {
    let names = Names::of(start);
    names.seq.filter(|_| names.outcome)
}

/// Finds the reply in all that an `exec` or `http` handler wrote, and says where it stood.
///
/// It starts a line and may take several. No reply means done, so whatever seems meant as one must
/// be one: taking it for other output would ack the job and drop its state.
pub(in crate::handler) fn read_output(output: &[u8]) -> (Reply, Range<usize>) {
    let mention = mention_of_outcome(output);
    let before = &output[..mention.unwrap_or(output.len())];
    let start = before.windows(2).rposition(|pair| pair == b"\n{").map_or(0, |newline| newline + 1);
    let text = without_bom(&output[start..]).trim_ascii_start();
    let start = output.len() - text.len();
    if !text.starts_with(b"{") {
        let cause = "it must be a JSON object that starts a line";
        return (mention.map_or(Reply::Done(Done::new()), |_| malformed(cause)), 0..0);
    }
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<Written>();
    match values.next() {
        Some(Ok(written)) => (written.into_reply(), start..start + values.byte_offset()),
        Some(Err(cause)) if mention.is_some() || Names::of(text).suggest_a_reply() => {
            (malformed(cause), 0..0)
        }
        _ => (Reply::Done(Done::new()), 0..0),
    }
}

/// Another attempt would most likely be as large, so there is none.
pub(in crate::handler) fn too_large(bound: Size) -> Reply {
    let error =
        format!("the reply is larger than bounds.reply ({bound}); send less, or raise the bound");
    Reply::TooLarge { error }
}

fn malformed(cause: impl Display) -> Reply {
    Reply::Retry { error: format!("the reply is malformed: {cause}"), after: None }
}

fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// Where `outcome` last stands in quotes. Single ones count: a printed Python dict has them.
fn mention_of_outcome(text: &[u8]) -> Option<usize> {
    text.windows(9).rposition(|word| word == b"\"outcome\"" || word == b"'outcome'")
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Written {
    seq: Option<u64>,
    outcome: Outcome,
    state: Option<State>,
    result: Option<Box<RawValue>>,
    enqueue: Option<Vec<WrittenFollowUp>>,
    error: Option<Value>,
    after: Option<Delay>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Done,
    Retry,
    Reject,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `job` and `payload`")]
struct WrittenFollowUp {
    job: String,
    payload: Option<Box<RawValue>>,
    id: Option<Id>,
    delay: Option<Delay>,
}

impl Written {
    fn into_reply(self) -> Reply {
        let error = match self.error {
            Some(Value::String(text)) => text,
            Some(other) => other.to_string(),
            None => String::new(),
        };
        match self.outcome {
            Outcome::Done => Reply::Done(Done {
                state: self
                    .state
                    .into_iter()
                    .flat_map(|state| state.0)
                    .map(|(key, value)| (key, one_line(value)))
                    .collect(),
                result: self.result.map(one_line),
                enqueue: self.enqueue.into_iter().flatten().map(FollowUp::from).collect(),
            }),
            Outcome::Retry => Reply::Retry {
                error: or_else(error, "the handler asked for a retry"),
                after: self.after.map(|after| after.0.min(MAX_DELAY)),
            },
            Outcome::Reject => {
                Reply::Reject { error: or_else(error, "the handler rejected the job") }
            }
        }
    }
}

/// Values are printed a line each later on. White space at a line break is never inside a string.
fn one_line(value: Box<RawValue>) -> Box<RawValue> {
    if !value.get().contains(['\n', '\r']) {
        return value;
    }
    RawValue::from_string(value.get().split(['\n', '\r']).map(str::trim_ascii).collect())
        .unwrap_or(value)
}

fn or_else(error: String, default: &str) -> String {
    if error.is_empty() { default.to_owned() } else { error }
}

impl From<WrittenFollowUp> for FollowUp {
    fn from(written: WrittenFollowUp) -> Self {
        let payload = written.payload.map_or_else(|| RawValue::NULL.to_owned(), one_line);
        let delay = written.delay.map_or(Duration::ZERO, |delay| delay.0);
        Self { id: written.id.map(|id| id.0), ..Self::new(written.job, payload, delay) }
    }
}

/// Duration text, or a number of seconds.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Delay(Duration);

impl TryFrom<Value> for Delay {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        if let Some(text) = value.as_str() {
            return text.parse().map(|Period(delay)| Self(delay));
        }
        let seconds =
            value.as_f64().ok_or("a duration is text like \"30s\", or a number of seconds")?;
        // "Until then" comes out negative once the time has passed.
        Ok(Self(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)))
    }
}

/// Text, or an integer with all of its digits.
#[derive(Deserialize)]
#[serde(try_from = "Box<RawValue>")]
struct Id(String);

impl TryFrom<Box<RawValue>> for Id {
    type Error = &'static str;

    fn try_from(value: Box<RawValue>) -> Result<Self, Self::Error> {
        let written = value.get();
        let is_integer = written.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        let id =
            if is_integer { Some(written.to_owned()) } else { serde_json::from_str(written).ok() };
        id.filter(|id| !id.is_empty())
            .map(Self)
            .ok_or("an `id` is text that is not empty, or an integer")
    }
}

/// Values by key. PHP and Lua write an empty map as `[]`.
struct State(BTreeMap<String, Box<RawValue>>);

impl<'de> Deserialize<'de> for State {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let written = <&RawValue>::deserialize(deserializer)?.get();
        let values =
            if written == "[]" { Ok(BTreeMap::new()) } else { serde_json::from_str(written) };
        values
            .map(Self)
            .map_err(|_| de::Error::custom("`state` must be an object of values by key"))
    }
}

/// What an object is seen to hold, up to its end or its first syntax error.
#[derive(Default)]
struct Names {
    seq: Option<u64>,
    outcome: bool,
    /// It has a part of a `done` reply.
    effects: bool,
    broken: bool,
}

impl Names {
    fn of(text: &[u8]) -> Self {
        let mut names = Self::default();
        names.broken =
            serde_json::Deserializer::from_slice(text).deserialize_map(&mut names).is_err();
        names
    }

    fn suggest_a_reply(&self) -> bool {
        self.outcome || self.effects || self.broken
    }
}

impl<'de> Visitor<'de> for &mut Names {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some(name) = map.next_key::<String>()? {
            self.outcome |= name == "outcome";
            self.effects |= matches!(name.as_str(), "state" | "result" | "enqueue");
            if name == "seq" {
                self.seq = map.next_value::<Value>()?.as_u64();
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}
