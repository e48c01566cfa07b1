//! The messages that we publish: new jobs, copies, dead letters, answers and what jobs publish.

use std::borrow::Cow;
use std::time::{SystemTime, UNIX_EPOCH};

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde_json::{Map, Value};

use crate::broker::message::headers::{MAX_HEADER_BYTES, header, is_broker_header};
use crate::broker::message::incoming::{IncomingMessage, read_message};
use crate::broker::message::unreadable::OriginalParts;
use crate::broker::message::values::{self, integer, long_string, short_string};
use crate::config::Config;
use crate::job::{
    DeathReason, FailureCause, Lineage, Message, Origin, OutboxMessage, OwnHeaders, Place,
    Properties, Publication, Task, TaskMessage, random_id,
};

// An error or an id is shortened to these sizes, in bytes, before it goes into a header.
const MAX_ERROR: usize = 8 * 1024;
const MAX_LAST_ERROR: usize = 1024;
const MAX_ID: usize = 1024;
/// The delivery mode of a message that the broker writes to disk.
const PERSISTENT: u8 = 2;

/// How a job ended, as an answer's `leasehold-outcome` header says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AnswerKind {
    Done,
    Dead,
    Cancelled,
}

impl AnswerKind {
    pub(in crate::broker) fn as_str(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Dead => "dead",
            Self::Cancelled => "cancelled",
        }
    }
}

/// A job that leasehold itself publishes.
#[derive(Clone, Copy, Default)]
pub(crate) struct NewJob<'a> {
    pub job: &'a str,
    pub id: &'a str,
    pub payload: &'a str,
    pub headers: Option<&'a Map<String, Value>>,
    /// The job runs this task of Celery or Dramatiq, so `payload` has the task's arguments.
    pub task: Option<Task<'a>>,
    /// The queue on which the sender waits for the answer.
    pub reply_to: Option<&'a str>,
    pub traceparent: Option<&'a str>,
    pub origin: Option<&'a Origin>,
    /// A follow-up is given its lineage, as its parent may send it more than once.
    pub lineage: Option<&'a Lineage>,
}

impl<'a> NewJob<'a> {
    pub fn new(config: &'a Config, job: &'a str, id: &'a str, payload: &'a str) -> Self {
        Self { job, id, payload, task: config.task_named(job), ..Self::default() }
    }

    /// The message in the format of the job's framework, if it needs one. An error says why the payload cannot be the
    /// arguments of a task. Senders refuse such a payload, and one that is stored already is sent as it is.
    pub fn task_message(&self) -> Result<Option<TaskMessage>, String> {
        self.task.map_or(Ok(None), |task| task.message(self.id, self.payload, self.headers))
    }

    /// Returns the message as a replica will see it, once it is published to `queue`.
    pub fn as_received(&self, queue: &str) -> Message {
        let OutgoingMessage { body, properties, .. } =
            OutgoingMessage::new_job(self, queue, SystemTime::now());
        read_message(body.into_owned(), &properties, &short_string(queue))
    }
}

#[derive(Default)]
pub(crate) struct OutgoingMessage<'a> {
    pub body: Cow<'a, [u8]>,
    pub properties: BasicProperties,
    /// The bytes of the properties that `lapin` could not parse, to be sent in place of their placeholders. Only a
    /// dead letter has them, as such a message never runs.
    pub originals: Option<&'a OriginalParts>,
    /// Where the message goes, if that is not the same for all that are published together.
    pub address: Option<Address<'a>>,
}

pub(crate) struct Address<'a> {
    pub exchange: Cow<'a, str>,
    pub routing_key: Cow<'a, str>,
    /// Whether it is an error if no queue takes the message. For one of the user's exchanges it is none.
    pub needs_queue: bool,
}

impl<'a> Address<'a> {
    pub fn new(exchange: &'a str, routing_key: &'a str, needs_queue: bool) -> Self {
        Self { exchange: exchange.into(), routing_key: routing_key.into(), needs_queue }
    }
}

/// Cuts `text` to at most `limit` bytes. The middle goes, as an error begins with its cause and
/// ends with the last output.
pub(crate) fn truncate_middle(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    // The 3 bytes from each half make room for the ellipsis and its spaces.
    let half = limit / 2 - 3;
    format!(
        "{} … {}",
        &text[..text.floor_char_boundary(half)],
        &text[text.ceil_char_boundary(text.len() - half)..]
    )
}

/// Encodes leasehold's own headers, and leaves out those that have their default value.
fn encode_own_headers(own: &OwnHeaders, routing_key: &str) -> Vec<(&'static str, AMQPValue)> {
    let since_epoch = |time: Option<SystemTime>| time?.duration_since(UNIX_EPOCH).ok();
    let millis = |time| since_epoch(time).map(|since| integer(since.as_millis()));
    let micros = |time| since_epoch(time).map(|since| integer(since.as_micros()));
    let count = |count: u32| (count > 0).then(|| integer(count));
    let flag = |is_set: bool| is_set.then_some(AMQPValue::Boolean(true));
    let last_error = own.last_error.as_ref().map(|error| truncate_middle(error, MAX_LAST_ERROR));
    let headers = [
        (header::ROUTING_KEY, Some(truncated(routing_key))),
        (header::JOB, own.job.as_deref().map(truncated)),
        (header::ATTEMPTS, count(own.attempts)),
        (header::UNROUTED, count(own.unrouted_count)),
        (header::DEFERRALS, count(own.deferrals)),
        (header::WAITING_SINCE, micros(own.waiting_since)),
        (header::SET_ASIDE, own.set_aside.map(|set_aside| long_string(&set_aside.to_string()))),
        (header::DEFER_REPLIES, count(own.defer_replies)),
        (header::EXPIRES, millis(own.expires)),
        (header::PLACE, own.place.map(integer)),
        (header::LAST_ERROR, last_error.as_deref().map(long_string)),
        (header::RUN_NOW, flag(own.run_now)),
        (header::AWAITED, flag(own.is_result_awaited)),
        (header::ORIGIN, own.origin.as_ref().map(|origin| long_string(&origin.to_string()))),
        (header::DEBOUNCED, own.debounce_number.map(integer)),
        (header::DUE, millis(own.due)),
        (header::TRACEPARENT, own.traceparent.as_deref().map(truncated)),
    ];
    headers.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// A header value of at most 255 bytes.
fn truncated(text: &str) -> AMQPValue {
    long_string(&text[..text.floor_char_boundary(255)])
}

fn given_headers(headers: Option<&Map<String, Value>>) -> impl Iterator<Item = (&str, AMQPValue)> {
    headers.into_iter().flatten().map(|(name, value)| (name.as_str(), values::from_json(value)))
}

/// A property's name, its value, and the function that sets it.
type TextProperty<'a> =
    (&'static str, Option<&'a str>, fn(BasicProperties, ShortString) -> BasicProperties);

/// The text properties that are passed on as a producer has given them.
fn text_properties(given: &Properties) -> [TextProperty<'_>; 6] {
    // Only a consumer of this pseudo-queue may name it.
    let reply_to = given.reply_to.as_deref().filter(|to| *to != "amq.rabbitmq.reply-to");
    let encoding = given.content_encoding.as_deref();
    [
        ("correlation_id", given.correlation_id.as_deref(), BasicProperties::with_correlation_id),
        ("reply_to", reply_to, BasicProperties::with_reply_to),
        ("type", given.kind.as_deref(), BasicProperties::with_type),
        ("content_type", given.content_type.as_deref(), BasicProperties::with_content_type),
        ("content_encoding", encoding, BasicProperties::with_content_encoding),
        ("app_id", given.app_id.as_deref(), BasicProperties::with_app_id),
    ]
}

fn json_properties() -> BasicProperties {
    BasicProperties::default()
        .with_delivery_mode(PERSISTENT)
        .with_content_type(short_string("application/json"))
}

impl<'a> OutgoingMessage<'a> {
    fn new(body: impl Into<Cow<'a, [u8]>>, properties: BasicProperties) -> Self {
        Self { body: body.into(), properties, originals: None, address: None }
    }

    pub fn new_job(job: &NewJob<'a>, queue: &str, due: SystemTime) -> Self {
        let own_headers = OwnHeaders {
            job: Some(job.job.to_owned()),
            is_result_awaited: job.reply_to.is_some(),
            due: Some(due),
            origin: job.origin.cloned().map(Box::new),
            ..OwnHeaders::default()
        };
        let mut headers: Vec<(&str, _)> = encode_own_headers(&own_headers, queue);
        headers.extend(
            job.lineage.map(|lineage| (header::LINEAGE, long_string(&lineage.to_string()))),
        );
        headers.extend(job.traceparent.map(|parent| ("traceparent", long_string(parent))));
        let task = job.task_message().ok().flatten();
        let of_task = task.iter().flat_map(|task| &task.headers);
        headers.extend(of_task.map(|(name, value)| (*name, long_string(value))));
        headers.extend(given_headers(job.headers));
        let mut properties = json_properties()
            .with_message_id(short_string(job.id))
            .with_headers(values::table(headers));
        if let Some(reply_to) = job.reply_to {
            properties = properties
                .with_reply_to(short_string(reply_to))
                .with_correlation_id(short_string(job.id));
        }
        match task {
            Some(task) => Self::new(task.body.into_bytes(), properties),
            None => Self::new(job.payload.as_bytes(), properties),
        }
    }

    pub fn publication(message: &'a Publication, traceparent: Option<&str>) -> Self {
        let given = given_headers(message.headers.as_ref());
        let headers = traceparent.map(|parent| ("traceparent", long_string(parent))).into_iter();
        let properties = json_properties()
            .with_message_id(short_string(message.id.as_deref().unwrap_or_default()))
            .with_headers(values::table(headers.chain(given)));
        let needs_queue = false;
        let address = Some(Address::new(&message.exchange, message.routing_key(), needs_queue));
        Self { address, ..Self::new(message.payload().get().as_bytes(), properties) }
    }

    /// Builds a message of `leasehold.publish`. It has no address yet.
    pub fn outbox_publication(message: &'a OutboxMessage, lineage: Option<&Lineage>) -> Self {
        let lineage = lineage.map(|lineage| (header::LINEAGE, long_string(&lineage.to_string())));
        let headers = values::table(given_headers(message.headers.as_ref()).chain(lineage));
        let mut properties =
            json_properties().with_message_id(short_string(&message.id)).with_headers(headers);
        if let Some(given) = &message.properties {
            for (_, text, set) in text_properties(given) {
                properties = text.map(short_string).into_iter().fold(properties, set);
            }
            properties =
                given.priority.into_iter().fold(properties, BasicProperties::with_priority);
        }
        Self::new(message.body.as_slice(), properties)
    }

    pub fn answer(request: &Properties, kind: AnswerKind, body: &'a str) -> Self {
        let mut properties = json_properties()
            .with_headers(values::table([(header::OUTCOME, long_string(kind.as_str()))]));
        if let Some(id) = &request.correlation_id {
            properties = properties.with_correlation_id(short_string(id));
        }
        Self::new(body.as_bytes(), properties)
    }

    /// Copies a message with its producer's headers, and with `own_headers` in place of its own.
    pub fn copy(incoming: &'a IncomingMessage, own_headers: &OwnHeaders) -> Self {
        let headers = values::sendable_table(incoming.headers().producer_headers());
        Self::copy_with(incoming, own_headers, headers)
    }

    pub fn copy_with_place(incoming: &'a IncomingMessage, place: Option<Place>) -> Self {
        Self::copy(incoming, &OwnHeaders { place, ..incoming.message.own_headers.clone() })
    }

    /// Copies a message, and adds our own headers to `headers`. The copy has no `expiration`, which
    /// would cut a delay short or expire a dead letter. Its `user_id` moves to a header, as the
    /// broker refuses one that is not our own login.
    fn copy_with(
        incoming: &'a IncomingMessage,
        own_headers: &OwnHeaders,
        mut headers: FieldTable,
    ) -> Self {
        let message = &*incoming.message;
        let given = &message.properties;
        // A message that came with no id may have been assigned one, which its copies keep.
        let message_id = given.message_id.as_deref().or(incoming.assigned_id.as_deref());
        let id: TextProperty = ("message_id", message_id, BasicProperties::with_message_id);
        let texts = [id].into_iter().chain(text_properties(given));
        let mut properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
        // `lapin` cannot write a NUL in a property, so `short_string` replaces it, and a header keeps the exact text.
        let mut with_nul = Vec::new();
        for (name, text, set) in texts {
            let Some(text) = text else { continue };
            properties = set(properties, short_string(text));
            if text.contains('\0') {
                with_nul.push((name, long_string(text)));
            }
        }

        let mut ours = encode_own_headers(own_headers, &message.routing_key);
        ours.push((header::LINEAGE, long_string(&incoming.lineage().to_string())));
        ours.extend(given.user_id.as_deref().map(|user| (header::USER_ID, truncated(user))));
        if !with_nul.is_empty() {
            ours.push((header::WITH_NUL, AMQPValue::FieldTable(values::table(with_nul))));
        }
        for (name, value) in ours {
            headers.insert(short_string(name), value);
        }
        properties = properties.with_headers(headers);
        if let Some(priority) = given.priority {
            properties = properties.with_priority(priority);
        }
        if let Some(timestamp) = given.timestamp {
            properties = properties.with_timestamp(timestamp);
        }
        Self::new(message.body.as_slice(), properties)
    }

    /// Builds a dead letter. If the message's headers leave no room for ours, there are two
    /// letters: the message without those headers, and a second that has them as its body.
    pub fn dead(
        incoming: &'a IncomingMessage,
        (job, id): (Option<&str>, Option<&str>),
        attempts: u32,
        death: &FailureCause,
    ) -> Vec<Self> {
        // A message that could not be decoded may still have yielded its id, which `death` then has.
        let id = id.or(death.id.as_deref());
        let own_headers = OwnHeaders {
            deferrals: 0,
            waiting_since: None,
            set_aside: None,
            last_error: None,
            ..incoming.message.own_headers.clone()
        };
        let death_headers = |reason: DeathReason, error: &str| {
            let died_at = humantime::format_rfc3339_millis(SystemTime::now());
            let mut headers = vec![
                (header::REASON, long_string(reason.as_str())),
                (header::ERROR, long_string(&truncate_middle(error, MAX_ERROR))),
                (header::ATTEMPTS, integer(attempts)),
                (header::LETTER, long_string(&random_id())),
                (header::DIED_AT, long_string(&died_at.to_string())),
            ];
            headers.extend(job.map(|job| (header::DEAD_JOB, long_string(job))));
            headers
                .extend(id.map(|id| (header::DEAD_ID, long_string(&truncate_middle(id, MAX_ID)))));
            headers
        };
        let job_death_headers = death_headers(death.reason, &death.error);
        let originals = incoming.originals.as_deref();
        if incoming.headers().size() <= MAX_HEADER_BYTES {
            let letter = Self { originals, ..Self::copy(incoming, &own_headers) };
            return vec![letter.with_headers(job_death_headers)];
        }
        let bare = Self::copy_with(incoming, &own_headers, FieldTable::default());
        let headers = Value::from(incoming.message.headers.clone()).to_string();
        let headers_letter = Self::new(headers.into_bytes(), json_properties());
        let explanation = "not a job: the headers of the dead letter before this one";
        vec![
            Self { originals, ..bare }.with_headers(job_death_headers),
            headers_letter.with_headers(death_headers(DeathReason::Headers, explanation)),
        ]
    }

    /// Copies a dead letter as it is, but with a delivery count that starts afresh.
    pub fn copy_of_dead_letter(incoming: &'a IncomingMessage) -> Self {
        // Of the broker's own headers, only `x-death` and its like stay, which say why it was
        // dead-lettered.
        let is_kept = |name: &str| !is_broker_header(name) || name.contains("-death");
        let kept = incoming.headers().all().filter(|(name, _)| is_kept(name.as_str()));
        let copy =
            Self::copy_with(incoming, &incoming.message.own_headers, values::sendable_table(kept));
        Self { originals: incoming.originals.as_deref(), ..copy }
    }

    /// Adds headers, which replace any of the same name.
    pub fn with_headers<'n>(self, more: impl IntoIterator<Item = (&'n str, AMQPValue)>) -> Self {
        let mut headers = self.properties.headers().clone().unwrap_or_default();
        for (name, value) in more {
            headers.insert(short_string(name), value);
        }
        Self { properties: self.properties.with_headers(headers), ..self }
    }
}
