//! Properties and headers: what we read from a message, and what we write on ours.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde_json::Value;

use super::Outcome;
use super::values::{self, entry_size, integer, long, short};
use crate::job::{Death, Message, Properties, Reason, Trail};

/// Our headers. Their names and values are part of the stored format.
pub(super) mod header {
    pub const JOB: &str = "leasehold-job";
    pub const ATTEMPTS: &str = "leasehold-attempts";
    pub const DEFERRALS: &str = "leasehold-deferrals";
    pub const AWAITED: &str = "leasehold-awaited";
    pub const DUE: &str = "leasehold-due";
    pub const TRACEPARENT: &str = "leasehold-traceparent";
    pub const ROUTING_KEY: &str = "leasehold-routing-key";
    pub const USER_ID: &str = "leasehold-user-id";
    pub const REASON: &str = "leasehold-reason";
    pub const ERROR: &str = "leasehold-error";
    pub const DIED_AT: &str = "leasehold-died-at";
    pub const DEAD_JOB: &str = "leasehold-dead-job";
    pub const DEAD_ID: &str = "leasehold-dead-id";
    pub const OUTCOME: &str = "leasehold-outcome";
}

/// All properties must fit one frame of 128 KiB. This leaves room for our headers and the broker's.
pub(crate) const MAX_HEADERS: usize = 112 * 1024;
const MAX_ERROR: usize = 8 * 1024;
const MAX_ID: usize = 1024;
const PERSISTENT: u8 = 2;

/// Headers that the broker adds or acts on: on a copy they would route it twice, or have it dropped as a cycle.
fn is_the_brokers(name: &str) -> bool {
    matches!(name, "CC" | "BCC" | "x-death" | "x-delivery-count" | "x-acquired-count")
        || name.starts_with("x-first-death-")
        || name.starts_with("x-last-death-")
}

fn is_the_producers(name: &str) -> bool {
    !name.starts_with("leasehold-") && !is_the_brokers(name)
}

fn read(body: Vec<u8>, properties: &BasicProperties, routing_key: &ShortString) -> Message {
    let headers = Headers(properties);
    let text = |value: &Option<ShortString>| value.as_ref().map(|value| value.as_str().to_owned());
    // A dead letter that was moved back by hand starts afresh too.
    let count = |name| if headers.get(header::REASON).is_some() { 0 } else { headers.count(name) };
    Message {
        body,
        headers: headers
            .producers()
            .map(|(name, value)| (name.as_str().to_owned(), values::to_json(value)))
            .collect(),
        routing_key: headers
            .text(header::ROUTING_KEY)
            .unwrap_or_else(|| routing_key.as_str().to_owned()),
        properties: Properties {
            message_id: text(properties.message_id()).filter(|id| !id.is_empty()),
            correlation_id: text(properties.correlation_id()),
            reply_to: text(properties.reply_to()),
            kind: text(properties.kind()),
            content_type: text(properties.content_type()),
            content_encoding: text(properties.content_encoding()),
            app_id: text(properties.app_id()),
            user_id: text(properties.user_id()).or_else(|| headers.text(header::USER_ID)),
            priority: *properties.priority(),
            timestamp: *properties.timestamp(),
        },
        trail: Trail {
            job: headers.text(header::JOB),
            attempts: count(header::ATTEMPTS),
            deferrals: count(header::DEFERRALS),
            awaited: headers.get(header::AWAITED).is_some(),
            due: headers
                .number(header::DUE)
                .and_then(|ms| UNIX_EPOCH.checked_add(Duration::from_millis(ms))),
            traceparent: headers.text(header::TRACEPARENT),
        },
    }
}

/// A message as it came from the broker.
pub(super) struct Received {
    pub message: Arc<Message>,
    /// Boxed, as they are large and a delivery is often moved.
    properties: Box<BasicProperties>,
    /// For a message with no id, the one that its copies get.
    pub given_id: Option<Arc<str>>,
}

impl Received {
    pub fn new(body: Vec<u8>, properties: BasicProperties, routing_key: &ShortString) -> Self {
        let message = Arc::new(read(body, &properties, routing_key));
        Self { message, properties: Box::new(properties), given_id: None }
    }

    pub fn headers(&self) -> Headers<'_> {
        Headers(&self.properties)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Headers<'a>(pub &'a BasicProperties);

impl<'a> Headers<'a> {
    pub fn get(self, name: &str) -> Option<Value> {
        self.0.headers().as_ref()?.inner().get(name).map(values::to_json)
    }

    pub fn text(self, name: &str) -> Option<String> {
        self.get(name)?.as_str().map(str::to_owned)
    }

    fn number(self, name: &str) -> Option<u64> {
        self.get(name)?.as_u64()
    }

    /// Zero if missing; small enough to add to.
    pub fn count(self, name: &str) -> u32 {
        self.number(name).map_or(0, |count| count.min(1 << 30) as u32)
    }

    fn producers(self) -> impl Iterator<Item = (&'a ShortString, &'a AMQPValue)> {
        self.0.headers().iter().flatten().filter(|(name, _)| is_the_producers(name.as_str()))
    }

    /// The bytes of all headers that a copy carries over.
    pub fn size(self) -> usize {
        self.producers().map(entry_size).sum()
    }
}

/// A job that leasehold itself publishes.
pub(crate) struct NewJob<'a> {
    pub job: &'a str,
    pub id: &'a str,
    pub payload: &'a str,
    /// The queue on which the sender waits for the answer.
    pub reply_to: Option<&'a str>,
    pub traceparent: Option<&'a str>,
}

impl NewJob<'_> {
    /// The message as a daemon will see it, once it is published to `queue`.
    pub fn as_received(&self, queue: &str) -> Message {
        let Letter { body, properties } = Letter::new_job(self, queue, SystemTime::now());
        read(body.into_owned(), &properties, &short(queue))
    }
}

/// A message that is ready to publish.
pub(super) struct Letter<'a> {
    pub body: Cow<'a, [u8]>,
    pub properties: BasicProperties,
}

/// At most `limit` bytes of `text`. The middle goes: an error begins with its cause and ends with the last output.
fn shorten(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    let half = limit / 2 - 3;
    format!(
        "{} … {}",
        &text[..text.floor_char_boundary(half)],
        &text[text.ceil_char_boundary(text.len() - half)..]
    )
}

fn trail_headers(trail: &Trail, routing_key: &str) -> Vec<(&'static str, AMQPValue)> {
    let due = trail.due.and_then(|due| due.duration_since(UNIX_EPOCH).ok());
    let headers = [
        (header::ROUTING_KEY, Some(long(short(routing_key).as_str()))),
        (header::JOB, trail.job.as_deref().map(|job| long(short(job).as_str()))),
        (header::ATTEMPTS, (trail.attempts > 0).then(|| integer(trail.attempts))),
        (header::DEFERRALS, (trail.deferrals > 0).then(|| integer(trail.deferrals))),
        (header::AWAITED, trail.awaited.then_some(AMQPValue::Boolean(true))),
        (header::DUE, due.map(|due| integer(due.as_millis()))),
        (
            header::TRACEPARENT,
            trail.traceparent.as_deref().map(|parent| long(short(parent).as_str())),
        ),
    ];
    headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn json_properties() -> BasicProperties {
    BasicProperties::default()
        .with_delivery_mode(PERSISTENT)
        .with_content_type(short("application/json"))
}

impl<'a> Letter<'a> {
    pub fn new_job(job: &NewJob<'a>, queue: &str, due: SystemTime) -> Self {
        let trail = Trail {
            job: Some(job.job.to_owned()),
            awaited: job.reply_to.is_some(),
            due: Some(due),
            ..Trail::default()
        };
        let mut headers = trail_headers(&trail, queue);
        headers.extend(job.traceparent.map(|parent| ("traceparent", long(parent))));
        let mut properties =
            json_properties().with_message_id(short(job.id)).with_headers(values::table(headers));
        if let Some(reply_to) = job.reply_to {
            properties =
                properties.with_reply_to(short(reply_to)).with_correlation_id(short(job.id));
        }
        Self { body: job.payload.as_bytes().into(), properties }
    }

    pub fn answer(request: &Properties, outcome: Outcome, body: &'a str) -> Self {
        let mut properties = json_properties()
            .with_headers(values::table([(header::OUTCOME, long(outcome.as_str()))]));
        if let Some(id) = &request.correlation_id {
            properties = properties.with_correlation_id(short(id));
        }
        Self { body: body.as_bytes().into(), properties }
    }

    pub fn copy(received: &'a Received, trail: &Trail) -> Self {
        let headers = received
            .headers()
            .producers()
            .map(|(name, value)| (name.as_str(), values::sendable(value)));
        Self::copy_with(received, trail, values::table(headers))
    }

    /// Leaves out `expiration`, which would cut a delay short or expire a dead letter, and moves
    /// `user_id` to a header, as the broker refuses one that is not our own login.
    fn copy_with(received: &'a Received, trail: &Trail, mut headers: FieldTable) -> Self {
        let message = &*received.message;
        let given = &message.properties;
        let user_id =
            given.user_id.as_deref().map(|user| (header::USER_ID, long(short(user).as_str())));
        for (name, value) in trail_headers(trail, &message.routing_key).into_iter().chain(user_id) {
            headers.insert(short(name), value);
        }

        type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
        let texts: [(Option<&str>, Setter); 7] = [
            (
                given.message_id.as_deref().or(received.given_id.as_deref()),
                BasicProperties::with_message_id,
            ),
            (given.correlation_id.as_deref(), BasicProperties::with_correlation_id),
            // Only a consumer of that pseudo-queue may name it.
            (
                given.reply_to.as_deref().filter(|to| *to != "amq.rabbitmq.reply-to"),
                BasicProperties::with_reply_to,
            ),
            (given.kind.as_deref(), BasicProperties::with_type),
            (given.content_type.as_deref(), BasicProperties::with_content_type),
            (given.content_encoding.as_deref(), BasicProperties::with_content_encoding),
            (given.app_id.as_deref(), BasicProperties::with_app_id),
        ];
        let mut properties =
            BasicProperties::default().with_delivery_mode(PERSISTENT).with_headers(headers);
        for (text, set) in texts {
            properties = text.map(short).into_iter().fold(properties, set);
        }
        properties = given.priority.into_iter().fold(properties, BasicProperties::with_priority);
        properties = given.timestamp.into_iter().fold(properties, BasicProperties::with_timestamp);
        Self { body: message.body.as_slice().into(), properties }
    }

    /// One dead letter; or, if the headers leave no room for ours, one without them and a second
    /// that has them as its body.
    pub fn dead(
        received: &'a Received,
        (job, id): (Option<&str>, Option<&str>),
        attempts: u32,
        death: &Death,
    ) -> Vec<Self> {
        let trail = Trail { deferrals: 0, ..received.message.trail.clone() };
        let verdict = |reason: Reason, error: &str| {
            let mut headers = vec![
                (header::REASON, long(reason.as_str())),
                (header::ERROR, long(&shorten(error, MAX_ERROR))),
                (header::ATTEMPTS, integer(attempts)),
                (
                    header::DIED_AT,
                    long(&humantime::format_rfc3339_millis(SystemTime::now()).to_string()),
                ),
            ];
            headers.extend(job.map(|job| (header::DEAD_JOB, long(job))));
            headers.extend(id.map(|id| (header::DEAD_ID, long(&shorten(id, MAX_ID)))));
            headers
        };
        let marked = |letter: Self, verdict: Vec<(&str, AMQPValue)>| {
            let mut headers: BTreeMap<_, _> = letter
                .properties
                .headers()
                .iter()
                .flat_map(|table| table.inner().clone())
                .collect();
            headers.extend(verdict.into_iter().map(|(name, value)| (short(name), value)));
            Self { body: letter.body, properties: letter.properties.with_headers(headers.into()) }
        };

        let verdict_of_job = verdict(death.reason, &death.error);
        if received.headers().size() <= MAX_HEADERS {
            return vec![marked(Self::copy(received, &trail), verdict_of_job)];
        }
        let headers = Value::from(received.message.headers.clone()).to_string();
        let annex = Self { body: headers.into_bytes().into(), properties: json_properties() };
        vec![
            marked(Self::copy_with(received, &trail, FieldTable::default()), verdict_of_job),
            marked(
                annex,
                verdict(
                    Reason::Headers,
                    "not a job: the headers of the dead letter before this one",
                ),
            ),
        ]
    }
}
