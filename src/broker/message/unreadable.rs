//! Properties that `lapin` cannot parse: ids and header names that are not UTF-8, and headers that
//! nest too deeply.
//!
//! Each such part is replaced with a readable *placeholder*. The original bytes are kept, so that a
//! dead letter can have them back.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use lapin::BasicProperties;
use lapin::protocol::basic::parse_properties;
use lapin::types::parsing::parse_field_table;
use lapin::types::{AMQPValue, ShortString};

use super::values::{self, short_string};

/// The header that holds all of a message's properties as bytes, if they cannot even be told apart.
const ALL_PROPERTIES: &str = "unreadable-properties";

/// How one property is encoded.
enum Layout {
    Text(&'static str),
    Table,
    Bytes(usize),
}

/// AMQP's properties, in the order in which their flags and their bytes are sent.
const PROPERTIES: [Layout; 14] = [
    Layout::Text("content_type"),
    Layout::Text("content_encoding"),
    Layout::Table,    // headers
    Layout::Bytes(1), // delivery_mode
    Layout::Bytes(1), // priority
    Layout::Text("correlation_id"),
    Layout::Text("reply_to"),
    Layout::Text("expiration"),
    Layout::Text("message_id"),
    Layout::Bytes(8), // timestamp
    Layout::Text("type"),
    Layout::Text("user_id"),
    Layout::Text("app_id"),
    Layout::Text("cluster_id"),
];

/// The parts of a delivery that the frame filter withheld from `lapin`, as the broker sent them.
#[derive(Default)]
pub(crate) struct UnparsedParts {
    pub properties: Option<Vec<u8>>,
    pub routing_key: Option<Vec<u8>>,
}

/// The bytes that the placeholders of one message replace.
#[derive(Clone, Default)]
pub(crate) struct OriginalParts {
    /// The names of the parts that cannot be read, as an error shows them.
    pub parts: Vec<String>,
    /// The original text properties, by name.
    texts: HashMap<&'static str, Vec<u8>>,
    /// The original headers as whole table entries, by the names of their placeholders.
    headers: HashMap<Vec<u8>, Vec<u8>>,
}

impl UnparsedParts {
    /// Writes the readable form of each part over the filler that the frame filter gave `lapin` in its place.
    pub fn read_into(
        self,
        properties: &mut BasicProperties,
        routing_key: &mut ShortString,
    ) -> OriginalParts {
        let mut originals = OriginalParts::default();
        if let Some(bytes) = self.routing_key {
            *routing_key = base64(&bytes);
            originals.parts.push("the routing key".to_owned());
        }
        if let Some(bytes) = self.properties {
            *properties = originals.replace_in(&bytes).unwrap_or_else(|| {
                originals.parts.push("the properties".to_owned());
                let all = [(ALL_PROPERTIES, AMQPValue::ByteArray(bytes.as_slice().into()))];
                BasicProperties::default().with_headers(values::table(all))
            });
        }
        originals
    }
}

impl OriginalParts {
    /// Parses properties, with placeholders: base64 for a text, and a byte array for a header's value.
    fn replace_in(&mut self, properties: &[u8]) -> Option<BasicProperties> {
        let (mut texts, mut headers) = (Vec::new(), Vec::new());
        let readable = rewrite(
            properties,
            |name, text| {
                str::from_utf8(text).is_err().then(|| {
                    texts.push(format!("the {name}"));
                    self.texts.insert(name, text.to_vec());
                    base64(text).as_str().into()
                })
            },
            |name, entry| {
                parse_field_table(with_long_length(entry).as_slice()).is_err().then(|| {
                    let placeholder =
                        str::from_utf8(name).map_or_else(|_| base64(name), short_string);
                    let placeholder = placeholder.as_str();
                    headers.push(format!("the header {placeholder:?}"));
                    self.headers.insert(placeholder.into(), entry.to_vec());
                    // An entry is a length byte, the name, and a typed value. `x` is the type of a byte array.
                    let value = with_long_length(&entry[1 + name.len()..]);
                    [with_short_length(placeholder.as_bytes()), b"x".to_vec(), value].concat()
                })
            },
        )?;
        self.parts.extend(texts.into_iter().chain(headers));
        parse_properties(readable.as_slice()).ok().map(|(_, properties)| properties)
    }

    /// Returns a copy's encoded properties, with the originals in place of its placeholders.
    pub fn restore(&self, properties: &[u8]) -> Option<Vec<u8>> {
        rewrite(
            properties,
            |name, _| self.texts.get(name).cloned(),
            |name, _| self.headers.get(name).cloned(),
        )
    }
}

fn base64(bytes: &[u8]) -> ShortString {
    short_string(&BASE64_STANDARD.encode(bytes))
}

/// `bytes` came from a short string, so its length fits.
fn with_short_length(bytes: &[u8]) -> Vec<u8> {
    [&[bytes.len() as u8], bytes].concat()
}

fn with_long_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

fn take_short<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = *bytes.split_off_first()?;
    bytes.split_off(..usize::from(length))
}

fn take_long<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = u32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?);
    bytes.split_off(..length as usize)
}

/// Takes a table's next entry, and returns its name and all of its bytes.
fn take_entry<'a>(table: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let whole = *table;
    let name = take_short(table)?;
    // The letter is the value's AMQP type, which decides its length.
    match table.split_off_first()? {
        b'S' | b'x' | b'A' | b'F' => take_long(table),
        b'V' => table.split_off(..0),
        b't' | b'b' | b'B' => table.split_off(..1),
        b's' | b'u' | b'U' => table.split_off(..2),
        b'I' | b'i' | b'f' => table.split_off(..4),
        b'D' => table.split_off(..5),
        b'l' | b'L' | b'd' | b'T' => table.split_off(..8),
        _ => None,
    }?;
    Some((name, &whole[..whole.len() - table.len()]))
}

/// Copies encoded properties. Each of the two functions may return a replacement for what it is
/// shown. The result is `None` if the bytes are not well formed.
fn rewrite(
    mut bytes: &[u8],
    mut replace_text: impl FnMut(&'static str, &[u8]) -> Option<Vec<u8>>,
    mut replace_entry: impl FnMut(&[u8], &[u8]) -> Option<Vec<u8>>,
) -> Option<Vec<u8>> {
    let mut copy = bytes.split_off(..2)?.to_vec();
    let flags = u16::from_be_bytes([copy[0], copy[1]]);
    for (_, layout) in (0..).zip(PROPERTIES).filter(|(index, _)| flags & (0x8000 >> index) != 0) {
        match layout {
            Layout::Bytes(length) => copy.extend(bytes.split_off(..length)?),
            Layout::Text(name) => {
                let text = take_short(&mut bytes)?;
                copy.extend(with_short_length(replace_text(name, text).as_deref().unwrap_or(text)));
            }
            Layout::Table => {
                let mut table = take_long(&mut bytes)?;
                let mut entries = Vec::new();
                while !table.is_empty() {
                    let (name, entry) = take_entry(&mut table)?;
                    entries.extend(replace_entry(name, entry).as_deref().unwrap_or(entry));
                }
                copy.extend(with_long_length(&entries));
            }
        }
    }
    Some(copy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_bytes_cause_a_panic_and_whatever_is_followed_is_copied_as_it_is() {
        let entries = b"\x01\xffS\x00\x00\x00\x01a\x01nI\x00\x00\x00\x07";
        let valid = [b"\x24\x00", with_long_length(entries).as_slice(), b"\x02\xff\xfe"].concat();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut bytes = valid.clone();
            bytes[random.usize(..valid.len())] = random.u8(..);
            if let Some(copy) = rewrite(&bytes, |_, _| None, |_, _| None) {
                assert!(bytes.starts_with(&copy));
            }
            let unparsed = UnparsedParts { properties: Some(bytes), routing_key: None };
            unparsed.read_into(&mut BasicProperties::default(), &mut short_string(""));
        }
    }
}
