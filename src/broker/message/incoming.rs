//! Reading a message that the broker has delivered.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use lapin::BasicProperties;
use lapin::types::ShortString;
use serde_json::{Map, Value};

use super::headers::{Headers, header};
use super::unreadable::{OriginalParts, UnparsedParts};
use super::values::{self, short_string};
use crate::job::{Lineage, Message, Origin, OwnHeaders, Place, Properties, SetAside};

pub(crate) fn read_message(
    body: Vec<u8>,
    properties: &BasicProperties,
    routing_key: &ShortString,
) -> Message {
    let headers = Headers(properties);
    let with_nul = headers.get(header::WITH_NUL).unwrap_or_default();
    let text = |name: &str, value: &Option<ShortString>| {
        let value = value.as_ref()?;
        // Any producer can set the header, and a tool may change a property and keep the headers.
        let is_of_value = |exact: &&str| exact.len() <= 255 && short_string(exact) == *value;
        Some(with_nul[name].as_str().filter(is_of_value).unwrap_or(value.as_str()).to_owned())
    };
    // A dead letter that another tool has moved back to its queue starts afresh, as a replayed one does.
    // Only a dead letter has the header `REASON`.
    let was_dead = headers.get(header::REASON).is_some();
    let count = |name| if was_dead { 0 } else { headers.count(name) };
    Message {
        body,
        headers: headers
            .producer_headers()
            .map(|(name, value)| (name.as_str().to_owned(), values::to_json(value)))
            .collect(),
        // A copy travels under another routing key, and has the producer's in a header.
        routing_key: headers
            .text(header::ROUTING_KEY)
            .unwrap_or_else(|| routing_key.as_str().to_owned()),
        properties: Properties {
            message_id: text("message_id", properties.message_id()).filter(|id| !id.is_empty()),
            correlation_id: text("correlation_id", properties.correlation_id()),
            reply_to: text("reply_to", properties.reply_to()),
            kind: text("type", properties.kind()),
            content_type: text("content_type", properties.content_type()),
            content_encoding: text("content_encoding", properties.content_encoding()),
            app_id: text("app_id", properties.app_id()),
            user_id: text("user_id", properties.user_id())
                .or_else(|| headers.text(header::USER_ID)),
            priority: *properties.priority(),
            timestamp: *properties.timestamp(),
        },
        own_headers: OwnHeaders {
            job: headers.text(header::JOB),
            attempts: count(header::ATTEMPTS),
            unrouted_count: count(header::UNROUTED),
            deferrals: count(header::DEFERRALS),
            waiting_since: headers
                .number(header::WAITING_SINCE)
                .and_then(|micros| UNIX_EPOCH.checked_add(Duration::from_micros(micros))),
            set_aside: headers.text(header::SET_ASIDE).and_then(|text| SetAside::parse(&text)),
            defer_replies: count(header::DEFER_REPLIES),
            is_result_awaited: headers.get(header::AWAITED).is_some(),
            due: headers.time(header::DUE),
            expires: headers.time(header::EXPIRES).filter(|_| !was_dead),
            place: headers.number(header::PLACE),
            origin: headers
                .text(header::ORIGIN)
                .and_then(|text| Origin::parse(&text))
                .map(Box::new),
            debounce_number: headers.debounce_number(),
            last_error: headers.text(header::LAST_ERROR),
            run_now: headers.get(header::RUN_NOW).is_some(),
            traceparent: headers.text(header::TRACEPARENT),
        },
    }
}

/// Returns what a replica would see of a message with these headers and no other properties.
pub(crate) fn as_received(
    body: Vec<u8>,
    headers: &Map<String, Value>,
    routing_key: &str,
) -> Message {
    let properties = BasicProperties::default().with_headers(values::table_from_json(headers));
    read_message(body, &properties, &short_string(routing_key))
}

/// A message as it came from the broker, with what is needed to copy it.
pub(crate) struct IncomingMessage {
    pub message: Arc<Message>,
    /// The properties are boxed, as they are large and a delivery is often moved.
    properties: Box<BasicProperties>,
    /// The id that copies get, if the message has none.
    pub assigned_id: Option<Arc<str>>,
    /// The original bytes of the parts that `lapin` cannot parse, such as an id that is not UTF-8. `message` has
    /// placeholders for them.
    pub originals: Option<Box<OriginalParts>>,
    /// The lineage is worked out when first needed, as that takes a digest of the body.
    pub lineage: OnceLock<Box<Lineage>>,
    pub is_redelivered: bool,
}

impl IncomingMessage {
    /// What can be read of the `unparsed` parts is put back into the delivery.
    pub fn new(mut delivery: lapin::message::Delivery, unparsed: Option<UnparsedParts>) -> Self {
        let originals = unparsed
            .map(|parts| parts.read_into(&mut delivery.properties, &mut delivery.routing_key))
            .filter(|originals| !originals.parts.is_empty());
        let message = read_message(delivery.data, &delivery.properties, &delivery.routing_key);
        Self {
            message: Arc::new(message),
            properties: Box::new(delivery.properties),
            assigned_id: None,
            originals: originals.map(Box::new),
            lineage: OnceLock::new(),
            is_redelivered: delivery.redelivered,
        }
    }

    /// Returns the lineage in a copy's header, or begins a new one for a producer's message.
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
            // Its time of death is in Unix milliseconds, and 0 if it is not known.
            let died_at = headers.text(header::DIED_AT).and_then(|text| text.parse().ok());
            let died_at = died_at.map_or(0, jiff::Timestamp::as_millisecond);
            Box::new(lineage.replayed(died_at.try_into().unwrap_or(0)))
        })
    }

    /// Returns the message for a local delivery. It stands for a forwarded copy, so it counts as one that is not
    /// redelivered. It needs no `assigned_id`, as only remembered jobs run locally, and no `originals`, as a message
    /// that has those never runs.
    pub fn with_place(&self, place: Place) -> Self {
        let mut message =
            read_message(self.message.body.clone(), &self.properties, &ShortString::default());
        message.routing_key.clone_from(&self.message.routing_key);
        message.own_headers.place = Some(place);
        Self {
            message: message.into(),
            properties: self.properties.clone(),
            assigned_id: None,
            originals: None,
            lineage: Box::new(Lineage { is_copy: true, ..self.lineage().clone() }).into(),
            is_redelivered: false,
        }
    }

    /// Drops the place in the headers, which means something only in a queue that a sequencer fills.
    pub fn forget_place(&mut self) {
        if self.message.own_headers.place.is_some() {
            Arc::make_mut(&mut self.message).own_headers.place = None;
        }
    }

    pub fn headers(&self) -> Headers<'_> {
        Headers(&self.properties)
    }
}
