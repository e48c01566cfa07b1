//! AMQP's values: to and from JSON, their size, and what can be sent.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde_json::Value;

/// Text as a short string, whatever it holds: those have at most 255 bytes, and no NUL.
pub(super) fn short(text: &str) -> ShortString {
    ShortString::truncated(text.replace('\0', "\u{fffd}"))
}

pub(super) fn long(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

pub(super) fn integer(number: impl TryInto<i64>) -> AMQPValue {
    AMQPValue::LongLongInt(number.try_into().unwrap_or(i64::MAX))
}

pub(super) fn table<'a>(entries: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    entries
        .into_iter()
        .map(|(name, value)| (short(name), value))
        .collect::<std::collections::BTreeMap<_, _>>()
        .into()
}

/// A received value as one that can be sent.
pub(super) fn sendable(value: &AMQPValue) -> AMQPValue {
    match value {
        AMQPValue::FieldTable(entries) => AMQPValue::FieldTable(table(
            entries.into_iter().map(|(name, value)| (name.as_str(), sendable(value))),
        )),
        AMQPValue::FieldArray(values) => {
            AMQPValue::FieldArray(values.into_iter().map(sendable).collect::<Vec<_>>().into())
        }
        other => other.clone(),
    }
}

/// Bytes that are not UTF-8 come out in base64, so that different values stay different.
fn text(bytes: &[u8]) -> Value {
    str::from_utf8(bytes).map_or_else(|_| BASE64_STANDARD.encode(bytes).into(), Value::from)
}

pub(super) fn to_json(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::Boolean(flag) => (*flag).into(),
        AMQPValue::ShortShortInt(number) => (*number).into(),
        AMQPValue::ShortShortUInt(number) => (*number).into(),
        AMQPValue::ShortInt(number) => (*number).into(),
        AMQPValue::ShortUInt(number) => (*number).into(),
        AMQPValue::LongInt(number) => (*number).into(),
        AMQPValue::LongUInt(number) => (*number).into(),
        AMQPValue::LongLongInt(number) => (*number).into(),
        AMQPValue::Timestamp(number) => (*number).into(),
        AMQPValue::Float(number) => (*number).into(),
        AMQPValue::Double(number) => (*number).into(),
        AMQPValue::DecimalValue(decimal) => {
            // The library reads the digits as unsigned, and every client writes them signed.
            // Through text, because a division by a power of ten would add an error of its own.
            let decimal = format!("{}e-{}", decimal.value.cast_signed(), decimal.scale);
            decimal.parse::<f64>().ok().into()
        }
        AMQPValue::ShortString(string) => string.as_str().into(),
        AMQPValue::LongString(bytes) => text(bytes.as_bytes()),
        AMQPValue::ByteArray(bytes) => text(bytes.as_slice()),
        AMQPValue::FieldArray(values) => values.into_iter().map(to_json).collect(),
        AMQPValue::FieldTable(entries) => {
            entries.into_iter().map(|(name, value)| (name.as_str(), to_json(value))).collect()
        }
        AMQPValue::Void => Value::Null,
    }
}

pub(super) fn from_json(value: &Value) -> AMQPValue {
    match value {
        Value::Null => AMQPValue::Void,
        Value::Bool(flag) => AMQPValue::Boolean(*flag),
        Value::Number(number) => number
            .as_i64()
            .map_or_else(|| AMQPValue::Double(number.as_f64().unwrap_or_default()), integer),
        Value::String(string) => long(string),
        Value::Array(values) => {
            AMQPValue::FieldArray(values.iter().map(from_json).collect::<Vec<_>>().into())
        }
        Value::Object(entries) => AMQPValue::FieldTable(table(
            entries.iter().map(|(name, value)| (name.as_str(), from_json(value))),
        )),
    }
}

/// The most bytes that a table's entry takes on the wire.
pub(super) fn entry_size((name, value): (&ShortString, &AMQPValue)) -> usize {
    1 + name.len() + size(value)
}

fn size(value: &AMQPValue) -> usize {
    match value {
        AMQPValue::ShortString(string) => 5 + string.len(),
        AMQPValue::LongString(bytes) => 5 + bytes.len(),
        AMQPValue::ByteArray(bytes) => 5 + bytes.len(),
        AMQPValue::FieldArray(values) => 5 + values.into_iter().map(size).sum::<usize>(),
        AMQPValue::FieldTable(entries) => 5 + entries.into_iter().map(entry_size).sum::<usize>(),
        _ => 9,
    }
}
