//! Parses the JSON of a handler's reply into a [`Reply`].
//!
//! A handler's stdout can mix its reply with other JSON, such as logs. If a new field shows that an object is
//! meant as the reply, also name it in `SeenFields` in `find_reply.rs`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::update::update_of;
use crate::config::{Period, Size};
use crate::job::{
    Done, EachJob, FanIn, FollowUp, MAX_DELAY, Publication, Reply, RetryAfter, RunUpdate,
    approximately,
};

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
pub(super) struct ReplyJson {
    /// The number of the call that a `process` handler replies to.
    pub seq: Option<u64>,
    outcome: ReplyKind,
    state: Option<StateJson>,
    state_expiry: Option<ExpiriesJson>,
    result: Option<Box<RawValue>>,
    enqueue: Option<Vec<FollowUpJson>>,
    publish: Option<Vec<Publication>>,
    then: Option<FollowUpJson>,
    #[serde(default, deserialize_with = "parse_failed")]
    failed: Option<Vec<FailureJson>>,
    /// For a batch, the result of each job.
    #[serde(default, deserialize_with = "parse_results")]
    results: Option<Vec<Box<RawValue>>>,
    #[serde(default, deserialize_with = "approximately")]
    error: Option<Value>,
    after: Option<DurationJson>,
    answer: Option<Box<RawValue>>,
    checkpoint: Option<Box<RawValue>>,
    #[serde(default, deserialize_with = "approximately")]
    progress: Option<Value>,
}

/// The values of a reply's `outcome`.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ReplyKind {
    Done,
    Retry,
    Reject,
    Defer,
    Unavailable,
}

/// An element of a reply's `failed`: a job of the call that is not done.
#[derive(Deserialize)]
#[serde(expecting = "an object with `index`, `outcome` and `error`")]
struct FailureJson {
    index: usize,
    outcome: Option<ReplyKind>,
    #[serde(default, deserialize_with = "approximately")]
    error: Option<Value>,
    after: Option<DurationJson>,
}

/// An element of a reply's `enqueue`, or its `then`.
#[derive(Deserialize)]
#[serde(expecting = "an object with `job` and `payload`")]
struct FollowUpJson {
    job: String,
    payload: Option<Box<RawValue>>,
    id: Option<IdJson>,
    delay: Option<DurationJson>,
    #[serde(default, deserialize_with = "approximately")]
    headers: Option<Map<String, Value>>,
}

// Serde's error for a wrong type does not name the field, so these two functions add the name.
fn parse_failed<'de, D: Deserializer<'de>, T: Deserialize<'de>>(json: D) -> Result<T, D::Error> {
    T::deserialize(json).map_err(|cause| de::Error::custom(format!("in `failed`, {cause}")))
}

fn parse_results<'de, D: Deserializer<'de>, T: Deserialize<'de>>(json: D) -> Result<T, D::Error> {
    T::deserialize(json).map_err(|cause| de::Error::custom(format!("in `results`, {cause}")))
}

impl ReplyJson {
    /// Returns the reply, and what it says of how far a job that is not done has come.
    pub fn into_parts(self) -> (Reply, RunUpdate) {
        if matches!(self.outcome, ReplyKind::Done) {
            return (self.into_done(), RunUpdate::default());
        }
        if let Some(field) = self.field_that_would_be_lost() {
            let error = format!(
                "the reply has `{field}`, which only `done` commits; keep what a later run needs in a `checkpoint`, \
                 and give `{field}` with `done`"
            );
            return (Reply::Retry { error, after: None }, RunUpdate::default());
        }
        let reply = match self.outcome.into_reply(self.error, self.after) {
            Reply::Reject { error, .. } => Reply::Reject { error, answer: self.answer },
            other => other,
        };
        (reply, update_of(self.checkpoint, self.progress))
    }

    /// Finds a field that only `done` commits, in a reply whose handler most likely expects it to be kept. A run from the
    /// beginning makes its outputs again, but one that goes on from a checkpoint does not.
    fn field_that_would_be_lost(&self) -> Option<&'static str> {
        let has_checkpoint = self.checkpoint.is_some();
        let has_state = self.state.as_ref().is_some_and(|state| !state.0.is_empty());
        let lost = [
            ("state", has_state && (has_checkpoint || matches!(self.outcome, ReplyKind::Defer))),
            (
                "enqueue",
                has_checkpoint && self.enqueue.as_ref().is_some_and(|jobs| !jobs.is_empty()),
            ),
            ("publish", has_checkpoint && self.publish.as_ref().is_some_and(|all| !all.is_empty())),
            ("then", has_checkpoint && self.then.is_some()),
        ];
        lost.into_iter().find_map(|(field, is_lost)| is_lost.then_some(field))
    }

    fn into_done(self) -> Reply {
        let state = self.state.into_iter().flat_map(|state| state.0);
        let mut done = Done {
            state: state.map(|(key, value)| (key, one_line(value))).collect(),
            result: self.result.map(one_line),
            enqueue: self.enqueue.into_iter().flatten().map(FollowUp::from).collect(),
            publish: self.publish.into_iter().flatten().map(with_one_line_payload).collect(),
            then: self.then.map(|job| FanIn::new(job.into())),
            ..Done::new()
        };
        if self.failed.is_some() || self.results.is_some() {
            let failed = self.failed.into_iter().flatten().map(|job| (job.index, job.into_reply()));
            let results = self.results.map(|results| results.into_iter().map(one_line).collect());
            done.each = Some(Box::new(EachJob { failed: failed.collect(), results }));
        }
        for (key, expiry) in self.state_expiry.unwrap_or_default().0 {
            if !done.state.contains_key(&key) {
                return malformed(format!(
                    "`state_expiry` names {key:?}, which `state` does not set"
                ));
            }
            done = done.with_expiry(key, expiry);
        }
        Reply::Done(done)
    }
}

impl FailureJson {
    fn into_reply(self) -> Reply {
        self.outcome.unwrap_or(ReplyKind::Retry).into_reply(self.error, self.after)
    }
}

impl ReplyKind {
    /// Makes the reply of this kind that has no other fields than `error` and `after`.
    fn into_reply(self, error: Option<Value>, after: Option<DurationJson>) -> Reply {
        let error_or = |default: &str| match error {
            Some(Value::String(text)) if !text.is_empty() => text,
            Some(Value::String(_)) | None => default.to_owned(),
            Some(other) => other.to_string(),
        };
        let after = after.map(|after| RetryAfter::Exactly(after.0.min(MAX_DELAY)));
        match self {
            Self::Done => Reply::Done(Done::new()),
            Self::Retry => Reply::Retry { error: error_or("the handler asked for a retry"), after },
            Self::Reject => Reply::reject(error_or("the handler rejected the job")),
            Self::Defer => Reply::Defer { after },
            Self::Unavailable => {
                Reply::Unavailable { error: error_or("the handler says that it is unavailable") }
            }
        }
    }
}

/// Parses the JSON that a handler gave to the SQL function `leasehold.commit`. That JSON has the
/// fields of a `done` reply that are sent out: the result and the messages to publish.
pub(crate) fn parse_committed_outputs(json: &str) -> Result<CommittedOutputs, String> {
    #[derive(Deserialize)]
    struct OutputsJson {
        result: Option<Box<RawValue>>,
        enqueue: Option<Vec<FollowUpJson>>,
        publish: Option<Vec<Publication>>,
        then: Option<FollowUpJson>,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct FallbackJson {
        leasehold_fallback: Box<RawValue>,
    }
    let stored: OutputsJson = serde_json::from_str(json).map_err(|cause| cause.to_string())?;
    // `serde` would also read an array of one element as that struct.
    let object = stored.result.as_deref().map(RawValue::get).filter(|it| it.starts_with('{'));
    let fallback = object.and_then(|it| serde_json::from_str::<FallbackJson>(it).ok());
    let is_result_fallback = fallback.is_some();
    let done = Done {
        result: fallback.map(|it| it.leasehold_fallback).or(stored.result).map(one_line),
        enqueue: stored.enqueue.into_iter().flatten().map(FollowUp::from).collect(),
        publish: stored.publish.into_iter().flatten().map(with_one_line_payload).collect(),
        then: stored.then.map(|job| FanIn::new(job.into())),
        ..Done::new()
    };
    Ok(CommittedOutputs { done, is_result_fallback })
}

/// What a handler has stored with `leasehold.commit`.
#[derive(Default)]
pub(crate) struct CommittedOutputs {
    pub done: Done,
    /// The handler knows its result only after the commit, so the stored one counts only if no reply brings another.
    pub is_result_fallback: bool,
}

/// Parses an entry of the `failed` that a batch's handler gave to `leasehold.commit`.
pub(crate) fn parse_committed_failure(json: &str) -> Reply {
    let unreadable = |cause| Reply::Retry {
        error: format!("the job's entry in `failed` cannot be read: {cause}"),
        after: None,
    };
    serde_json::from_str(json).map_or_else(unreadable, FailureJson::into_reply)
}

/// Makes the stand-in for a reply that is larger than `bound`.
pub(in crate::handler) fn too_large(bound: Size) -> Reply {
    let error =
        format!("the reply is larger than bounds.reply ({bound}); send less, or raise the bound");
    Reply::TooLarge { error }
}

const MALFORMED_PREFIX: &str = "the reply is malformed: ";

/// Makes the stand-in for a reply that cannot be parsed, which is a failed attempt.
pub(super) fn malformed(cause: impl Display) -> Reply {
    Reply::Retry { error: format!("{MALFORMED_PREFIX}{cause}"), after: None }
}

/// Returns why the handler's own reply could not be read, if `reply` is a stand-in for it.
pub(crate) fn why_unreadable(reply: &Reply) -> Option<&str> {
    match reply {
        Reply::Retry { error, .. } if error.starts_with(MALFORMED_PREFIX) => Some(error),
        Reply::TooLarge { error } => Some(error),
        _ => None,
    }
}

/// Removes the line breaks from a value, because values are later printed one to a line. Trimming
/// is safe, as white space at a line break is never inside a JSON string.
pub(super) fn one_line(value: Box<RawValue>) -> Box<RawValue> {
    if !value.get().contains(['\n', '\r']) {
        return value;
    }
    RawValue::from_string(value.get().split(['\n', '\r']).map(str::trim_ascii).collect())
        .unwrap_or(value)
}

fn with_one_line_payload(message: Publication) -> Publication {
    Publication { payload: message.payload.map(one_line), ..message }
}

impl From<FollowUpJson> for FollowUp {
    fn from(json: FollowUpJson) -> Self {
        let payload = json.payload.map_or_else(|| RawValue::NULL.to_owned(), one_line);
        let delay = json.delay.map_or(Duration::ZERO, |delay| delay.0);
        Self {
            id: json.id.map(|id| id.0),
            headers: json.headers,
            ..Self::new(json.job, payload, delay)
        }
    }
}

/// A duration, written as text like "30s" or as a number of seconds.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct DurationJson(Duration);

impl TryFrom<Value> for DurationJson {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        if let Some(text) = value.as_str() {
            return text.parse().map(|Period(delay)| Self(delay));
        }
        let seconds =
            value.as_f64().ok_or("a duration is text like \"30s\", or a number of seconds")?;
        // A handler that computes the time left until some moment gets a negative number once that
        // moment has passed.
        Ok(Self(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)))
    }
}

/// A reply's `state_expiry`: for each key a duration, or `None` for "never".
#[derive(Default, Deserialize)]
#[serde(try_from = "Value")]
struct ExpiriesJson(Vec<(String, Option<Duration>)>);

impl TryFrom<Value> for ExpiriesJson {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let by_key = match value {
            Value::Object(by_key) => by_key,
            // PHP and Lua write an empty map as `[]`.
            Value::Array(none) if none.is_empty() => return Ok(Self::default()),
            _ => return Err("`state_expiry` must be an object of durations by key".to_owned()),
        };
        let mut expiries = Vec::new();
        for (key, expiry) in by_key.into_iter().filter(|(_, expiry)| !expiry.is_null()) {
            let duration =
                if expiry == "never" { None } else { Some(DurationJson::try_from(expiry)?.0) };
            expiries.push((key, duration));
        }
        Ok(Self(expiries))
    }
}

/// A follow-up's `id`: text, or an integer with all of its digits kept.
#[derive(Deserialize)]
#[serde(try_from = "Box<RawValue>")]
struct IdJson(String);

impl TryFrom<Box<RawValue>> for IdJson {
    type Error = &'static str;

    fn try_from(value: Box<RawValue>) -> Result<Self, Self::Error> {
        let json = value.get();
        let is_integer = json.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        let id = if is_integer { Some(json.to_owned()) } else { serde_json::from_str(json).ok() };
        id.filter(|id| !id.is_empty())
            .map(Self)
            .ok_or("an `id` is text that is not empty, or an integer")
    }
}

/// A reply's `state`: values by key. `[]` is accepted too, as PHP and Lua write an empty map so.
struct StateJson(BTreeMap<String, Box<RawValue>>);

impl<'de> Deserialize<'de> for StateJson {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        let values = if json == "[]" { Ok(BTreeMap::new()) } else { serde_json::from_str(json) };
        values
            .map(Self)
            .map_err(|_| de::Error::custom("`state` must be an object of values by key"))
    }
}
