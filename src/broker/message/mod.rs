//! The AMQP form of a message. Nothing here talks to the broker.
//!
//! - `incoming`: reading a delivered message.
//! - `headers`: the names of our headers, and reading any header's value.
//! - `checks`: refusing headers and ids that AMQP cannot carry.
//! - `unreadable`: placeholders for properties that `lapin` cannot parse.
//! - `values`: AMQP's field values, to and from JSON.

pub(super) mod checks;
pub(super) mod headers;
pub(super) mod incoming;
pub(super) mod unreadable;
pub(super) mod values;
