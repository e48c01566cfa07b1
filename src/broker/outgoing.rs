//! The messages that we publish: new jobs, copies, dead letters, answers and what jobs publish.

use std::borrow::Cow;
use std::time::{SystemTime, UNIX_EPOCH};

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde_json::Value;

use super::envelope::{MAX_HEADERS, Received, header, is_the_brokers, read};
use super::unreadable::Originals;
use super::values::{self, integer, long, short};
use crate::job::{
    DeathCause, DeathReason, Lineage, Message, Origin, OwnHeaders, Properties, Publication,
    random_id,
};

const MAX_ERROR: usize = 8 * 1024;
const MAX_LAST_ERROR: usize = 1024;
const MAX_ID: usize = 1024;
const PERSISTENT: u8 = 2;

/// How a job ended, as an answer's `leasehold-outcome` header says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AnswerKind {
    Done,
    Dead,
    Cancelled,
}

impl AnswerKind {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Dead => "dead",
            Self::Cancelled => "cancelled",
        }
    }
}

/// A job that leasehold itself publishes.
#[derive(Clone, Copy)]
pub(crate) struct NewJob<'a> {
    pub job: &'a str,
    pub id: &'a str,
    pub payload: &'a str,
    pub headers: &'a [(String, String)],
    /// The queue on which the sender waits for the answer.
    pub reply_to: Option<&'a str>,
    pub traceparent: Option<&'a str>,
    pub origin: Option<&'a Origin>,
    /// For a follow-up, which its parent may send more than once.
    pub lineage: Option<&'a Lineage>,
}

impl<'a> NewJob<'a> {
    pub fn new(job: &'a str, id: &'a str, payload: &'a str) -> Self {
        Self {
            job,
            id,
            payload,
            headers: &[],
            reply_to: None,
            traceparent: None,
            origin: None,
            lineage: None,
        }
    }

    /// The message as a daemon will see it, once it is published to `queue`.
    pub fn as_received(&self, queue: &str) -> Message {
        let Outgoing { body, properties, .. } = Outgoing::new_job(self, queue, SystemTime::now());
        read(body.into_owned(), &properties, &short(queue))
    }
}

/// A message that is ready to publish.
pub(super) struct Outgoing<'a> {
    pub body: Cow<'a, [u8]>,
    pub properties: BasicProperties,
    /// What is to be sent in place of the stand-ins among its properties.
    pub originals: Option<&'a Originals>,
    /// Set for a message to one of the user's exchanges, which need not have a queue for it.
    pub own_routing_key: Option<&'a str>,
}

/// At most `limit` bytes of `text`. The middle goes: an error begins with its cause and ends with the last output.
pub(crate) fn shorten(text: &str, limit: usize) -> String {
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

fn trail_headers(own_headers: &OwnHeaders, routing_key: &str) -> Vec<(&'static str, AMQPValue)> {
    let [due, expires, waiting_since] =
        [own_headers.due, own_headers.expires, own_headers.waiting_since]
            .map(|time| time?.duration_since(UNIX_EPOCH).ok());
    let headers = [
        (header::ROUTING_KEY, Some(long(short(routing_key).as_str()))),
        (header::JOB, own_headers.job.as_deref().map(|job| long(short(job).as_str()))),
        (header::ATTEMPTS, (own_headers.attempts > 0).then(|| integer(own_headers.attempts))),
        (header::UNROUTED, (own_headers.unrouted > 0).then(|| integer(own_headers.unrouted))),
        (header::DEFERRALS, (own_headers.deferrals > 0).then(|| integer(own_headers.deferrals))),
        (header::WAITING_SINCE, waiting_since.map(|since| integer(since.as_micros()))),
        (
            header::DEFER_REPLIES,
            (own_headers.defer_replies > 0).then(|| integer(own_headers.defer_replies)),
        ),
        (header::EXPIRES, expires.map(|expires| integer(expires.as_millis()))),
        (header::PLACE, own_headers.place.map(integer)),
        (
            header::LAST_ERROR,
            own_headers.last_error.as_ref().map(|it| long(&shorten(it, MAX_LAST_ERROR))),
        ),
        (header::RUN_NOW, own_headers.run_now.then_some(AMQPValue::Boolean(true))),
        (header::AWAITED, own_headers.awaited.then_some(AMQPValue::Boolean(true))),
        (header::ORIGIN, own_headers.origin.as_ref().map(|origin| long(&origin.to_string()))),
        (header::DEBOUNCED, own_headers.debounced.map(integer)),
        (header::DUE, due.map(|due| integer(due.as_millis()))),
        (
            header::TRACEPARENT,
            own_headers.traceparent.as_deref().map(|parent| long(short(parent).as_str())),
        ),
    ];
    headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn json_properties() -> BasicProperties {
    BasicProperties::default()
        .with_delivery_mode(PERSISTENT)
        .with_content_type(short("application/json"))
}

impl<'a> Outgoing<'a> {
    fn new(body: impl Into<Cow<'a, [u8]>>, properties: BasicProperties) -> Self {
        Self { body: body.into(), properties, originals: None, own_routing_key: None }
    }

    pub fn empty() -> Self {
        Self::new(Vec::new(), BasicProperties::default())
    }

    pub fn new_job(job: &NewJob<'a>, queue: &str, due: SystemTime) -> Self {
        let own_headers = OwnHeaders {
            job: Some(job.job.to_owned()),
            awaited: job.reply_to.is_some(),
            due: Some(due),
            origin: job.origin.cloned().map(Box::new),
            ..OwnHeaders::default()
        };
        let mut headers: Vec<(&str, _)> = trail_headers(&own_headers, queue);
        headers.extend(job.lineage.map(|lineage| (header::LINEAGE, long(&lineage.to_string()))));
        headers.extend(job.traceparent.map(|parent| ("traceparent", long(parent))));
        headers.extend(job.headers.iter().map(|(name, value)| (name.as_str(), long(value))));
        let mut properties =
            json_properties().with_message_id(short(job.id)).with_headers(values::table(headers));
        if let Some(reply_to) = job.reply_to {
            properties =
                properties.with_reply_to(short(reply_to)).with_correlation_id(short(job.id));
        }
        Self::new(job.payload.as_bytes(), properties)
    }

    pub fn publication(message: &'a Publication, traceparent: Option<&str>) -> Self {
        let given =
            message.headers().map(|(name, value)| (name.as_str(), values::from_json(value)));
        let headers = traceparent.map(|parent| ("traceparent", long(parent))).into_iter();
        let properties = json_properties()
            .with_message_id(short(message.id.as_deref().unwrap_or_default()))
            .with_headers(values::table(headers.chain(given)));
        let own_routing_key = Some(message.routing_key());
        Self { own_routing_key, ..Self::new(message.payload().get().as_bytes(), properties) }
    }

    pub fn answer(request: &Properties, kind: AnswerKind, body: &'a str) -> Self {
        let mut properties =
            json_properties().with_headers(values::table([(header::OUTCOME, long(kind.as_str()))]));
        if let Some(id) = &request.correlation_id {
            properties = properties.with_correlation_id(short(id));
        }
        Self::new(body.as_bytes(), properties)
    }

    pub fn copy(received: &'a Received, own_headers: &OwnHeaders) -> Self {
        let headers = received
            .headers()
            .producers()
            .map(|(name, value)| (name.as_str(), values::sendable(value)));
        Self::copy_with(received, own_headers, values::table(headers))
    }

    /// Leaves out `expiration`, which would cut a delay short or expire a dead letter, and moves
    /// `user_id` to a header, as the broker refuses one that is not our own login.
    fn copy_with(
        received: &'a Received,
        own_headers: &OwnHeaders,
        mut headers: FieldTable,
    ) -> Self {
        let message = &*received.message;
        let given = &message.properties;
        let user_id =
            given.user_id.as_deref().map(|user| (header::USER_ID, long(short(user).as_str())));
        let lineage = (header::LINEAGE, long(&received.lineage().to_string()));
        let ours = trail_headers(own_headers, &message.routing_key).into_iter().chain(user_id);
        for (name, value) in ours.chain([lineage]) {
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
        Self::new(message.body.as_slice(), properties)
    }

    /// One dead letter; or, if the headers leave no room for ours, one without them and a second
    /// that has them as its body.
    pub fn dead(
        received: &'a Received,
        (job, id): (Option<&str>, Option<&str>),
        attempts: u32,
        death: &DeathCause,
    ) -> Vec<Self> {
        let id = id.or(death.id.as_deref());
        let own_headers = OwnHeaders {
            deferrals: 0,
            waiting_since: None,
            last_error: None,
            ..received.message.own_headers.clone()
        };
        let verdict = |reason: DeathReason, error: &str| {
            let mut headers = vec![
                (header::REASON, long(reason.as_str())),
                (header::ERROR, long(&shorten(error, MAX_ERROR))),
                (header::ATTEMPTS, integer(attempts)),
                (header::LETTER, long(&random_id())),
                (
                    header::DIED_AT,
                    long(&humantime::format_rfc3339_millis(SystemTime::now()).to_string()),
                ),
            ];
            headers.extend(job.map(|job| (header::DEAD_JOB, long(job))));
            headers.extend(id.map(|id| (header::DEAD_ID, long(&shorten(id, MAX_ID)))));
            headers
        };
        let verdict_of_job = verdict(death.reason, &death.error);
        let originals = received.originals.as_deref();
        if received.headers().size() <= MAX_HEADERS {
            return vec![
                Self { originals, ..Self::copy(received, &own_headers) }.with(verdict_of_job),
            ];
        }
        let bare = Self::copy_with(received, &own_headers, FieldTable::default());
        let headers = Value::from(received.message.headers.clone()).to_string();
        let annex = Self::new(headers.into_bytes(), json_properties());
        let what = "not a job: the headers of the dead letter before this one";
        vec![
            Self { originals, ..bare }.with(verdict_of_job),
            annex.with(verdict(DeathReason::Headers, what)),
        ]
    }

    /// A dead letter as it is, but with a delivery count that starts afresh.
    pub fn same_dead_letter(received: &'a Received) -> Self {
        let is_kept = |name: &str| !is_the_brokers(name) || name.contains("-death");
        let headers = received
            .headers()
            .all()
            .filter(|(name, _)| is_kept(name.as_str()))
            .map(|(name, value)| (name.as_str(), values::sendable(value)));
        let copy = Self::copy_with(received, &received.message.own_headers, values::table(headers));
        Self { originals: received.originals.as_deref(), ..copy }
    }

    /// With these headers as well.
    pub fn with<'n>(self, more: impl IntoIterator<Item = (&'n str, AMQPValue)>) -> Self {
        let mut headers = self.properties.headers().clone().unwrap_or_default();
        for (name, value) in more {
            headers.insert(short(name), value);
        }
        Self { properties: self.properties.with_headers(headers), ..self }
    }
}
