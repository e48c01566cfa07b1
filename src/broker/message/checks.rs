//! Checking, before a message is published, that AMQP can carry its headers, id and routing key.
//!
//! `short_string` makes a text fit an AMQP short string, so a text that it changes cannot be sent as it is.

use serde_json::{Map, Value};

use super::headers::{MAX_HEADER_BYTES, is_producer_header};
use super::values::{self, entry_size, short_string};
use crate::job::{MAX_MESSAGE_ID_LENGTH, Publication};

/// Refuses headers that would not reach a handler as they are given.
pub(crate) fn check_headers(headers: &Map<String, Value>) -> Result<(), String> {
    let mut size = 0;
    for (name, value) in headers {
        let sent = short_string(name);
        if name.is_empty() || sent.as_str() != name {
            return Err("a header's name must be 1 to 255 bytes long, with no NUL".to_owned());
        }
        if !is_producer_header(name) {
            return Err(format!("the header {name:?} is reserved for leasehold or RabbitMQ"));
        }
        size += entry_size((&sent, &values::from_json(value)));
    }
    if size > MAX_HEADER_BYTES {
        return Err(format!("the headers have {size} bytes, and the most is {MAX_HEADER_BYTES}"));
    }
    Ok(())
}

/// Refuses a routing key or headers that would not be sent as they are given, and an id of the wrong length.
pub(crate) fn check_publication(message: &Publication) -> Result<(), String> {
    if short_string(message.routing_key()).as_str() != message.routing_key() {
        return Err("a routing key must be at most 255 bytes long, with no NUL".to_owned());
    }
    if message.id.as_ref().is_some_and(|id| !(1..=MAX_MESSAGE_ID_LENGTH).contains(&id.len())) {
        return Err(format!("an id must be 1 to {MAX_MESSAGE_ID_LENGTH} bytes long"));
    }
    if let Some((name, _)) =
        message.headers().find(|(_, value)| value.is_array() || value.is_object())
    {
        return Err(format!("the header {name:?} is not text, a number or a boolean"));
    }
    message.headers.as_ref().map_or(Ok(()), check_headers)
}
