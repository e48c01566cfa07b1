//! Properties and headers: what we read from a message.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString};
use serde_json::{Map, Value};

use super::unreadable::{Originals, Unparsed};
use super::values::{self, entry_size, long, short};
use crate::job::{
    Lineage, MAX_MESSAGE_ID, Message, Origin, OwnHeaders, Place, Properties, Publication,
};

/// Our headers. Their names and values are part of the stored format.
pub(super) mod header {
    pub const JOB: &str = "leasehold-job";
    pub const ATTEMPTS: &str = "leasehold-attempts";
    pub const UNROUTED: &str = "leasehold-unrouted";
    pub const DEFERRALS: &str = "leasehold-deferrals";
    pub const WAITING_SINCE: &str = "leasehold-waiting-since";
    pub const DEFER_REPLIES: &str = "leasehold-defer-replies";
    pub const AWAITED: &str = "leasehold-awaited";
    pub const DUE: &str = "leasehold-due";
    pub const EXPIRES: &str = "leasehold-expires";
    pub const PLACE: &str = "leasehold-place";
    pub const ORIGIN: &str = "leasehold-origin";
    pub const DEBOUNCED: &str = "leasehold-debounced";
    pub const LAST_ERROR: &str = "leasehold-last-error";
    pub const RUN_NOW: &str = "leasehold-run-now";
    pub const LINEAGE: &str = "leasehold-lineage";
    pub const TRACEPARENT: &str = "leasehold-traceparent";
    pub const ROUTING_KEY: &str = "leasehold-routing-key";
    pub const USER_ID: &str = "leasehold-user-id";
    pub const REASON: &str = "leasehold-reason";
    pub const ERROR: &str = "leasehold-error";
    pub const DIED_AT: &str = "leasehold-died-at";
    pub const LETTER: &str = "leasehold-letter";
    pub const DEAD_JOB: &str = "leasehold-dead-job";
    pub const DEAD_ID: &str = "leasehold-dead-id";
    pub const OUTCOME: &str = "leasehold-outcome";
}

/// All properties must fit one frame of 128 KiB. This leaves room for our headers and the broker's.
pub(crate) const MAX_HEADERS: usize = 112 * 1024;

/// Headers that the broker adds or acts on: on a copy they would route it twice, or have it dropped as a cycle.
pub(super) fn is_the_brokers(name: &str) -> bool {
    matches!(name, "CC" | "BCC" | "x-death" | "x-delivery-count" | "x-acquired-count")
        || name.starts_with("x-first-death-")
        || name.starts_with("x-last-death-")
}

fn is_the_producers(name: &str) -> bool {
    !name.starts_with("leasehold-") && !is_the_brokers(name)
}

pub(super) fn read(
    body: Vec<u8>,
    properties: &BasicProperties,
    routing_key: &ShortString,
) -> Message {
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
        own_headers: OwnHeaders {
            job: headers.text(header::JOB),
            attempts: count(header::ATTEMPTS),
            unrouted: count(header::UNROUTED),
            deferrals: count(header::DEFERRALS),
            waiting_since: headers
                .number(header::WAITING_SINCE)
                .and_then(|us| UNIX_EPOCH.checked_add(Duration::from_micros(us))),
            defer_replies: count(header::DEFER_REPLIES),
            awaited: headers.get(header::AWAITED).is_some(),
            due: headers.time(header::DUE),
            expires: headers
                .time(header::EXPIRES)
                .filter(|_| headers.get(header::REASON).is_none()),
            place: headers.number(header::PLACE),
            origin: headers.text(header::ORIGIN).and_then(|it| Origin::parse(&it)).map(Box::new),
            debounced: headers.debounce_number(),
            last_error: headers.text(header::LAST_ERROR),
            run_now: headers.get(header::RUN_NOW).is_some(),
            traceparent: headers.text(header::TRACEPARENT),
        },
    }
}

/// What a daemon would see of a message with these headers and no properties.
pub(crate) fn as_received(
    body: Vec<u8>,
    headers: &Map<String, Value>,
    routing_key: &str,
) -> Message {
    let headers = headers.iter().map(|(name, value)| (name.as_str(), values::from_json(value)));
    read(
        body,
        &BasicProperties::default().with_headers(values::table(headers)),
        &short(routing_key),
    )
}

/// Refuses headers that would not reach a handler as they are given.
pub(crate) fn check_headers(headers: &[(String, String)]) -> Result<(), String> {
    check_entries(headers.iter().map(|(name, value)| (name, long(value))))
}

/// Refuses a message that would not be sent as it is given.
pub(crate) fn check_publication(message: &Publication) -> Result<(), String> {
    if short(message.routing_key()).as_str() != message.routing_key() {
        return Err("a routing key must be at most 255 bytes long, with no NUL".to_owned());
    }
    if message.id.as_ref().is_some_and(|id| !(1..=MAX_MESSAGE_ID).contains(&id.len())) {
        return Err(format!("an id must be 1 to {MAX_MESSAGE_ID} bytes long"));
    }
    if let Some((name, _)) = message.headers().find(|(_, it)| it.is_array() || it.is_object()) {
        return Err(format!("the header {name:?} is not text, a number or a boolean"));
    }
    check_entries(message.headers().map(|(name, value)| (name, values::from_json(value))))
}

fn check_entries<'a>(headers: impl Iterator<Item = (&'a String, AMQPValue)>) -> Result<(), String> {
    let mut size = 0;
    for (name, value) in headers {
        let sent = short(name);
        if name.is_empty() || sent.as_str() != name {
            return Err("a header's name must be 1 to 255 bytes long, with no NUL".to_owned());
        }
        if !is_the_producers(name) {
            return Err(format!("the header {name:?} is reserved for leasehold or RabbitMQ"));
        }
        size += entry_size((&sent, &value));
    }
    if size > MAX_HEADERS {
        return Err(format!("the headers have {size} bytes, and the most is {MAX_HEADERS}"));
    }
    Ok(())
}

/// A message as it came from the broker.
pub(super) struct Received {
    pub message: Arc<Message>,
    /// Boxed, as they are large and a delivery is often moved.
    properties: Box<BasicProperties>,
    /// For a message with no id, the one that its copies get.
    pub given_id: Option<Arc<str>>,
    /// If it cannot be read as it is, `message` has stand-ins for these.
    pub originals: Option<Box<Originals>>,
    /// It is worked out when first needed, as that takes a digest of the body.
    pub lineage: OnceLock<Box<Lineage>>,
    is_redelivered: bool,
}

impl Received {
    pub fn new(mut delivery: lapin::message::Delivery, unparsed: Option<Unparsed>) -> Self {
        let originals = unparsed
            .map(|parts| parts.read_into(&mut delivery.properties, &mut delivery.routing_key))
            .filter(|originals| !originals.parts.is_empty());
        Self {
            message: Arc::new(read(delivery.data, &delivery.properties, &delivery.routing_key)),
            properties: Box::new(delivery.properties),
            given_id: None,
            originals: originals.map(Box::new),
            lineage: OnceLock::new(),
            is_redelivered: delivery.redelivered,
        }
    }

    pub fn lineage(&self) -> &Lineage {
        self.lineage.get_or_init(|| {
            let headers = self.headers();
            let lineage = headers.text(header::LINEAGE).and_then(|text| Lineage::parse(&text));
            let mut lineage =
                lineage.unwrap_or_else(|| Lineage::begin(&self.message, self.is_redelivered));
            lineage.was_redelivered |= self.is_redelivered;
            if headers.get(header::REASON).is_none() {
                return Box::new(lineage);
            }
            // A dead letter that any tool moves back to its queue is replayed.
            let died_at = headers.text(header::DIED_AT).and_then(|it| it.parse().ok());
            let died_at = died_at.map_or(0, jiff::Timestamp::as_millisecond);
            Box::new(lineage.replayed(died_at.try_into().unwrap_or(0)))
        })
    }

    /// The same message with a place.
    pub fn with_place(&self, place: Place) -> Self {
        let routing_key = short(&self.message.routing_key);
        let mut message = read(self.message.body.clone(), &self.properties, &routing_key);
        message.own_headers.place = Some(place);
        Self {
            message: message.into(),
            properties: self.properties.clone(),
            given_id: None,
            originals: None,
            lineage: Box::new(Lineage { is_copy: true, ..self.lineage().clone() }).into(),
            is_redelivered: false,
        }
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

    fn time(self, name: &str) -> Option<SystemTime> {
        // Past this, which is in the year 6429, a time might not be written in RFC 3339.
        let milliseconds = self.number(name).filter(|&number| number < 1 << 47)?;
        Some(UNIX_EPOCH + Duration::from_millis(milliseconds))
    }

    /// Format 1 wrote `true` and no number. Such jobs are in the order in which they were first due,
    /// which the header of one that has been retried no longer tells.
    fn debounce_number(self) -> Option<u64> {
        let has_run = || self.count(header::ATTEMPTS) + self.count(header::DEFER_REPLIES) > 0;
        let due = || self.number(header::DUE).filter(|&due| due < 1 << 47 && !has_run());
        // Redis's scripts count exactly up to 2^53.
        let number = self.get(header::DEBOUNCED)?.as_u64().filter(|&number| number < 1 << 53);
        number.or_else(due).or(Some(crate::job::OLDEST_DEBOUNCED))
    }

    /// Zero if missing; small enough to add to.
    pub fn count(self, name: &str) -> u32 {
        self.number(name).map_or(0, |count| count.min(1 << 30) as u32)
    }

    /// The broker's notes on each time that it dead-lettered the message, the latest first.
    pub fn deaths(self) -> Value {
        self.get("x-death").unwrap_or_default()
    }

    /// How often a quorum queue has counted it as delivered before.
    pub fn delivery_count(self) -> u32 {
        self.count("x-delivery-count")
    }

    pub fn all(self) -> impl Iterator<Item = (&'a ShortString, &'a AMQPValue)> {
        self.0.headers().iter().flatten()
    }

    pub fn producers(self) -> impl Iterator<Item = (&'a ShortString, &'a AMQPValue)> {
        self.all().filter(|(name, _)| is_the_producers(name.as_str()))
    }

    /// The bytes of all headers that a copy carries over.
    pub fn size(self) -> usize {
        self.producers().map(entry_size).sum()
    }
}
