//! AMQP's field values: building them, converting them to and from JSON, and measuring their size.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use serde_json::{Map, Value};

/// Makes any text fit an AMQP short string, which has at most 255 bytes and no NUL.
pub(crate) fn short_string(text: &str) -> ShortString {
    ShortString::truncated(text.replace('\0', "\u{fffd}"))
}

pub(crate) fn long_string(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

pub(crate) fn integer(number: impl TryInto<i64>) -> AMQPValue {
    AMQPValue::LongLongInt(number.try_into().unwrap_or(i64::MAX))
}

pub(crate) fn table<'a>(entries: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    let entries = entries.into_iter().map(|(name, value)| (short_string(name), value));
    entries.collect::<BTreeMap<_, _>>().into()
}

pub(crate) fn table_from_json(entries: &Map<String, Value>) -> FieldTable {
    table(entries.iter().map(|(name, value)| (name.as_str(), from_json(value))))
}

/// Copies received entries so that they can be sent: all names in them become valid short strings.
pub(crate) fn sendable_table<'a>(
    entries: impl IntoIterator<Item = (&'a ShortString, &'a AMQPValue)>,
) -> FieldTable {
    table(entries.into_iter().map(|(name, value)| (name.as_str(), sendable(value))))
}

fn sendable(value: &AMQPValue) -> AMQPValue {
    match value {
        AMQPValue::FieldTable(entries) => AMQPValue::FieldTable(sendable_table(entries)),
        AMQPValue::FieldArray(values) => {
            AMQPValue::FieldArray(values.into_iter().map(sendable).collect::<Vec<_>>().into())
        }
        other => other.clone(),
    }
}

/// Bytes that are not UTF-8 come out in base64, so that different values stay different.
fn bytes_to_json(bytes: &[u8]) -> Value {
    str::from_utf8(bytes).map_or_else(|_| BASE64_STANDARD.encode(bytes).into(), Value::from)
}

pub(crate) fn to_json(value: &AMQPValue) -> Value {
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
            // `lapin` reads the digits as unsigned, and every client writes them signed. The number
            // is parsed from text, because a division by a power of ten would add a rounding error.
            let decimal = format!("{}e-{}", decimal.value.cast_signed(), decimal.scale);
            decimal.parse::<f64>().ok().into()
        }
        AMQPValue::ShortString(string) => string.as_str().into(),
        AMQPValue::LongString(bytes) => bytes_to_json(bytes.as_bytes()),
        AMQPValue::ByteArray(bytes) => bytes_to_json(bytes.as_slice()),
        AMQPValue::FieldArray(values) => values.into_iter().map(to_json).collect(),
        AMQPValue::FieldTable(entries) => {
            entries.into_iter().map(|(name, value)| (name.as_str(), to_json(value))).collect()
        }
        AMQPValue::Void => Value::Null,
    }
}

pub(crate) fn from_json(value: &Value) -> AMQPValue {
    match value {
        Value::Null => AMQPValue::Void,
        Value::Bool(flag) => AMQPValue::Boolean(*flag),
        Value::Number(number) => number
            .as_i64()
            .map_or_else(|| AMQPValue::Double(number.as_f64().unwrap_or_default()), integer),
        Value::String(string) => long_string(string),
        Value::Array(values) => {
            AMQPValue::FieldArray(values.iter().map(from_json).collect::<Vec<_>>().into())
        }
        Value::Object(entries) => AMQPValue::FieldTable(table_from_json(entries)),
    }
}

/// The most bytes that a table's entry takes on the wire.
pub(super) fn entry_size((name, value): (&ShortString, &AMQPValue)) -> usize {
    // One byte holds the name's length.
    1 + name.len() + size(value)
}

/// A value has a byte for its type. Then it has four for its length and its content, or at most eight for a
/// scalar.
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
