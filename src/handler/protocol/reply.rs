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
use crate::job::{Done, EachJob, FanIn, FollowUp, MAX_DELAY, Publication, Reply, RetryAfter};

/// What a line from a `process` child is.
#[derive(Debug)]
pub(in crate::handler) enum Parsed {
    /// The answer to the job `seq`. A malformed one is a failed attempt.
    Reply {
        seq: u64,
        reply: Reply,
        /// Where it starts in the line. What stands before it is output that lacked a newline.
        start: usize,
    },
    /// It seems meant as a reply, but answers no job, for this reason.
    Malformed(String),
    Output,
}

pub(in crate::handler) fn read_line(line: &[u8]) -> Parsed {
    let whole = read_whole_line(line);
    if matches!(whole, Parsed::Malformed(_))
        && let Some(start) = start_of_last_object(line)
        && let Parsed::Reply { seq, reply, .. } = read_whole_line(&line[start..])
    {
        return Parsed::Reply { seq, reply, start };
    }
    whole
}

fn read_whole_line(line: &[u8]) -> Parsed {
    let line = without_bom(line).trim_ascii();
    let cause = match serde_json::from_slice::<Written>(line) {
        Ok(written @ Written { seq: Some(seq), .. }) if line.starts_with(b"{") => {
            return Parsed::Reply { seq, reply: written.into_reply(), start: 0 };
        }
        Ok(_) => "it must be an object with the job's `seq`".to_owned(),
        Err(cause) => cause.to_string(),
    };
    let names = Names::of(line);
    match names.seq {
        Some(seq) if names.outcome => Parsed::Reply { seq, reply: malformed(cause), start: 0 },
        Some(_) => Parsed::Malformed(cause),
        None if mention_of_outcome(line).is_some() => Parsed::Malformed(cause),
        None => Parsed::Output,
    }
}

/// The job that a reply answers, where its first part is enough to tell.
pub(in crate::handler) fn seq_of_reply(start: &[u8]) -> Option<u64> {
    let names = Names::of(&start[start.iter().position(|&byte| byte == b'{')?..]);
    names.seq.filter(|_| names.outcome)
}

/// Where the object that ends `text` opens. It is sought from the end, as what precedes it may hold
/// any braces and quotes.
fn start_of_last_object(text: &[u8]) -> Option<usize> {
    let text = Some(text.trim_ascii_end()).filter(|text| text.ends_with(b"}"))?;
    let (mut depth, mut in_string) = (0_usize, false);
    (0..text.len()).rev().find(|&at| {
        match text[at] {
            b'"' => {
                let backslashes = text[..at].iter().rev().take_while(|&&byte| byte == b'\\');
                in_string ^= backslashes.count() % 2 == 0;
            }
            b'}' if !in_string => depth += 1,
            b'{' if !in_string => depth -= 1,
            _ => {}
        }
        depth == 0
    })
}

/// Finds the reply in all that an `exec` or `http` handler wrote, and says where it stood.
///
/// It starts a line or ends the output, and may take several lines. No reply means done, so whatever seems meant as one must
/// be one: taking it for other output would ack the job and drop its state.
pub(in crate::handler) fn read_output(output: &[u8]) -> (Reply, Range<usize>) {
    let mention = mention_of_outcome(output);
    let before = &output[..mention.unwrap_or(output.len())];
    let start = before.windows(2).rposition(|pair| pair == b"\n{").map_or(0, |newline| newline + 1);
    let start = start_of_object_around(output, start).unwrap_or(start);
    let found = read_from(output, start, mention.is_some());
    if found.1.is_empty()
        && let Some(last) = start_of_last_object(output)
        && last > start
        && mention.is_some_and(|mention| mention > last)
        && !is_within_an_object(&output[start..last])
    {
        return read_from(output, last, true);
    }
    found
}

/// Where the whole object opens that starts a line and goes on past `at`. In JSON that has line breaks
/// but no indent, inner objects start lines too.
fn start_of_object_around(output: &[u8], at: usize) -> Option<usize> {
    let mut start = output.len() - without_bom(output).trim_ascii_start().len();
    while start < at {
        let text = &output[start..];
        let mut values = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>();
        // What has been read is passed over, so that no line is read twice.
        let (bytes, lines) = match text.starts_with(b"{").then(|| values.next()).flatten() {
            Some(Ok(_)) if start + values.byte_offset() > at => return Some(start),
            Some(Ok(_)) => (values.byte_offset(), 1),
            Some(Err(cause)) => (0, cause.line().max(1)),
            None => (0, 1),
        };
        let passed = text[bytes..].split_inclusive(|&byte| byte == b'\n').take(lines);
        start += bytes + passed.map(<[u8]>::len).sum::<usize>();
    }
    None
}

/// Whether what follows `text` may be just a part of a broken reply.
fn is_within_an_object(text: &[u8]) -> bool {
    let count = |brace| text.iter().filter(|&&byte| byte == brace).count();
    count(b'{') > count(b'}') || mention_of_outcome(text).is_some()
}

fn read_from(output: &[u8], start: usize, mentions_outcome: bool) -> (Reply, Range<usize>) {
    let text = without_bom(&output[start..]).trim_ascii_start();
    let start = output.len() - text.len();
    if !text.starts_with(b"{") {
        let cause = "it must be a JSON object that starts a line or ends the output";
        return (if mentions_outcome { malformed(cause) } else { Reply::Done(Done::new()) }, 0..0);
    }
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<Written>();
    match values.next() {
        Some(Ok(written)) => (written.into_reply(), start..start + values.byte_offset()),
        Some(Err(cause)) if mentions_outcome || Names::of(text).suggest_a_reply() => {
            (malformed(cause), 0..0)
        }
        _ => (Reply::Done(Done::new()), 0..0),
    }
}

/// Reads what a handler gave to `leasehold.commit`: the parts of a reply that are sent out.
pub(crate) fn read_outputs(json: &str) -> Result<Done, String> {
    #[derive(Deserialize)]
    struct Stored {
        result: Option<Box<RawValue>>,
        enqueue: Option<Vec<WrittenFollowUp>>,
        publish: Option<Vec<Publication>>,
        then: Option<WrittenFollowUp>,
    }
    let stored: Stored = serde_json::from_str(json).map_err(|cause| cause.to_string())?;
    Ok(Done {
        result: stored.result,
        enqueue: stored.enqueue.into_iter().flatten().map(FollowUp::from).collect(),
        publish: stored.publish.unwrap_or_default(),
        then: stored.then.map(|job| FanIn::new(job.into())),
        ..Done::new()
    })
}

/// Another attempt would most likely be as large, so there is none.
pub(in crate::handler) fn too_large(bound: Size) -> Reply {
    let error =
        format!("the reply is larger than bounds.reply ({bound}); send less, or raise the bound");
    Reply::TooLarge { error }
}

const MALFORMED: &str = "the reply is malformed: ";

fn malformed(cause: impl Display) -> Reply {
    Reply::Retry { error: format!("{MALFORMED}{cause}"), after: None }
}

/// Why the handler's own reply could not be read, if `reply` only stands in for it.
pub(crate) fn why_unreadable(reply: &Reply) -> Option<&str> {
    match reply {
        Reply::Retry { error, .. } if error.starts_with(MALFORMED) => Some(error),
        Reply::TooLarge { error } => Some(error),
        _ => None,
    }
}

fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// Where `outcome` last stands in quotes. Single ones count: a printed Python dict has them.
fn mention_of_outcome(text: &[u8]) -> Option<usize> {
    text.windows(9).rposition(|word| word == b"\"outcome\"" || word == b"'outcome'")
}

#[derive(Default, Deserialize)]
#[serde(expecting = "a JSON object")]
struct Written {
    seq: Option<u64>,
    outcome: ReplyKind,
    state: Option<State>,
    state_expiry: Option<Expiries>,
    result: Option<Box<RawValue>>,
    enqueue: Option<Vec<WrittenFollowUp>>,
    publish: Option<Vec<Publication>>,
    then: Option<WrittenFollowUp>,
    // Read apart, as a reply to a job that is no batch may use these names for its own ends.
    failed: Option<Box<RawValue>>,
    results: Option<Box<RawValue>>,
    error: Option<Value>,
    after: Option<Delay>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ReplyKind {
    Done,
    #[default]
    Retry,
    Reject,
    Defer,
    Unavailable,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `job` and `payload`")]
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
        let after = self.after.map(|after| RetryAfter::Exactly(after.0.min(MAX_DELAY)));
        match self.outcome {
            ReplyKind::Done => self.state_expiry.unwrap_or_default().apply(Done {
                state: self
                    .state
                    .into_iter()
                    .flat_map(|state| state.0)
                    .map(|(key, value)| (key, one_line(value)))
                    .collect(),
                state_expiry: BTreeMap::new(),
                result: self.result.map(one_line),
                enqueue: self.enqueue.into_iter().flatten().map(FollowUp::from).collect(),
                publish: self.publish.into_iter().flatten().map(on_one_line).collect(),
                then: self.then.map(|job| FanIn::new(job.into())),
                each: (self.failed.is_some() || self.results.is_some())
                    .then(|| read_each_job(self.failed.as_deref(), self.results.as_deref()).into()),
            }),
            ReplyKind::Retry => {
                Reply::Retry { error: or_else(error, "the handler asked for a retry"), after }
            }
            ReplyKind::Defer => Reply::Defer { after },
            ReplyKind::Unavailable => Reply::Unavailable {
                error: or_else(error, "the handler says that it is unavailable"),
            },
            ReplyKind::Reject => {
                Reply::Reject { error: or_else(error, "the handler rejected the job") }
            }
        }
    }
}

fn read_each_job(failed: Option<&RawValue>, results: Option<&RawValue>) -> EachJob {
    #[derive(Deserialize)]
    #[serde(expecting = "an object with `index`, `outcome` and `error`")]
    struct Failed {
        index: usize,
        outcome: Option<ReplyKind>,
        error: Option<Value>,
        after: Option<Delay>,
    }
    let read = || {
        let failed: Vec<Failed> = serde_json::from_str(failed.map_or("[]", RawValue::get))
            .map_err(|cause| format!("in `failed`, {cause}"))?;
        let results: Option<Vec<_>> = serde_json::from_str(results.unwrap_or(RawValue::NULL).get())
            .map_err(|cause| format!("in `results`, {cause}"))?;
        let failed = failed.into_iter().map(|Failed { index, outcome, error, after }| {
            let outcome = outcome.unwrap_or_default();
            (index, Written { outcome, error, after, ..Written::default() }.into_reply())
        });
        let results = results.map(|all| all.into_iter().map(one_line).collect());
        Ok(EachJob { failed: failed.collect(), results, malformed: None })
    };
    read().unwrap_or_else(|cause| EachJob { malformed: Some(cause), ..EachJob::default() })
}

/// Values are printed a line each later on. White space at a line break is never inside a string.
fn one_line(value: Box<RawValue>) -> Box<RawValue> {
    if !value.get().contains(['\n', '\r']) {
        return value;
    }
    RawValue::from_string(value.get().split(['\n', '\r']).map(str::trim_ascii).collect())
        .unwrap_or(value)
}

fn on_one_line(message: Publication) -> Publication {
    Publication { payload: message.payload.map(one_line), ..message }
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

/// By key: a `Delay`, or "never".
#[derive(Default, Deserialize)]
#[serde(try_from = "Value")]
struct Expiries(Vec<(String, Option<Duration>)>);

impl TryFrom<Value> for Expiries {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let entries = match value {
            Value::Object(entries) => entries,
            Value::Array(none) if none.is_empty() => return Ok(Self::default()),
            _ => return Err("`state_expiry` must be an object of durations by key".to_owned()),
        };
        let given = entries.into_iter().filter(|(_, expiry)| !expiry.is_null());
        let read = |(key, expiry): (String, Value)| {
            let expiry = (expiry != "never").then(|| Delay::try_from(expiry)).transpose()?;
            Ok((key, expiry.map(|expiry| expiry.0)))
        };
        given.map(read).collect::<Result<_, _>>().map(Self)
    }
}

impl Expiries {
    fn apply(self, done: Done) -> Reply {
        if let Some((key, _)) = self.0.iter().find(|(key, _)| !done.state.contains_key(key)) {
            return malformed(format!("`state_expiry` names {key:?}, which `state` does not set"));
        }
        Reply::Done(
            self.0.into_iter().fold(done, |done, (key, expiry)| done.with_expiry(key, expiry)),
        )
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
            } else if name == "publish" || name == "failed" {
                // A script that prints its statistics may well use these words.
                let first = &map.next_value::<Value>()?[0];
                self.effects |= first.get("exchange").or(first.get("index")).is_some();
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}
