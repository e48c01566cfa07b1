//! Reads a message's payload, which is the JSON in its body, inflated if it was compressed.

use std::borrow::Cow;
use std::io::{self, Read};

use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use serde_json::value::RawValue;

use super::{Message, json};

/// The compressions that can be inflated, as they are named in `content_encoding`, or after
/// `application/` in Celery's `compression` header.
const INFLATABLE: [&str; 4] = ["gzip", "x-gzip", "deflate", "zlib"];
/// The compressions that are known but cannot be inflated. Any other `content_encoding`, such as
/// `utf-8` or `binary`, names no compression.
const OTHER_COMPRESSIONS: [&str; 4] = ["br", "zstd", "zip", "bzip2"];

/// Why a message has no payload.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum NoPayload {
    /// The producer did not mean the body as JSON. A template counts the payload's values as absent, and may use
    /// its fallback. It may not with the other two, as such a body may have the value.
    #[error("the body cannot be read as JSON")]
    NotJson,
    #[error("the body cannot be read as JSON ({0})")]
    Broken(String),
    #[error("the body has more bytes than bounds.body, as it is or once inflated")]
    TooLarge,
}

fn is_among(name: &str, names: &[&str]) -> bool {
    names.iter().any(|known| known.eq_ignore_ascii_case(name))
}

pub(crate) fn without_byte_order_mark(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

impl Message {
    /// The body, if it is valid JSON as it stands, apart from the byte order mark that some producers
    /// put first.
    pub fn payload(&self) -> Option<&RawValue> {
        serde_json::from_slice(self.json_bytes()).ok()
    }

    pub fn json_bytes(&self) -> &[u8] {
        without_byte_order_mark(&self.body)
    }

    /// Reads the payload of a body that has at most `bound` bytes, before and after inflating. The
    /// payload is borrowed only if the body is valid JSON as it stands.
    pub fn read_payload(&self, bound: usize) -> Result<Cow<'_, RawValue>, NoPayload> {
        if self.body.len() > bound {
            return Err(NoPayload::TooLarge);
        }
        // Compressed data is never JSON, so a body that only claims to be compressed is read too.
        let plain = self.read_json(&self.body);
        let (Err(_), Some(compression)) = (&plain, self.compression()) else { return plain };
        let inflated = inflate(&self.body, compression, bound)?;
        Ok(Cow::Owned(self.read_json(&inflated)?.into_owned()))
    }

    /// The size of the body, or what it inflates to if that is more. No more than `limit` bytes are
    /// inflated, and none of them is kept.
    pub fn inflated_size(&self, limit: usize) -> usize {
        let Some(compression) = self.compression() else { return self.body.len() };
        let Ok(decoder) = decoder(&self.body, compression) else { return self.body.len() };
        let mut inflating = decoder.take(limit as u64);
        // An error is ignored, as the bytes that a broken body inflates to before its fault take memory
        // too.
        let _ = io::copy(&mut inflating, &mut io::sink());
        self.body.len().max(limit - inflating.limit() as usize)
    }

    /// What the message says that its body is compressed with.
    pub fn compression(&self) -> Option<&str> {
        // Spring adds the character set, as in "gzip, UTF-8" or "gzip:UTF-8".
        let encodings = self.properties.content_encoding.iter();
        let mut names = encodings.flat_map(|names| names.split([',', ':'])).map(str::trim);
        names
            .find(|name| is_among(name, &INFLATABLE) || is_among(name, &OTHER_COMPRESSIONS))
            .or_else(|| self.text_header("compression")?.strip_prefix("application/"))
    }

    fn read_json<'a>(&self, bytes: &'a [u8]) -> Result<Cow<'a, RawValue>, NoPayload> {
        let bytes = without_byte_order_mark(bytes);
        let text = str::from_utf8(bytes).map_err(|_| "it is not UTF-8".to_owned());
        text.and_then(|text| json::read(text).map_err(|cause| cause.to_string())).map_err(|cause| {
            if self.is_meant_as_json(bytes) { NoPayload::Broken(cause) } else { NoPayload::NotJson }
        })
    }

    fn is_meant_as_json(&self, bytes: &[u8]) -> bool {
        let is_declared = self.properties.content_type.as_ref().is_some_and(|t| t.contains("json"));
        let first = bytes.trim_ascii_start().first();
        first.is_some_and(|first| is_declared || matches!(first, b'{' | b'['))
    }
}

fn decoder<'a>(body: &'a [u8], compression: &str) -> Result<Box<dyn Read + 'a>, NoPayload> {
    if !is_among(compression, &INFLATABLE) {
        return Err(NoPayload::Broken("it is compressed, but not with gzip or zlib".to_owned()));
    }
    // The first bytes tell gzip, zlib and raw deflate apart, as the name does not: Celery calls zlib
    // "gzip", and "deflate" is zlib in Java and has no header in .NET.
    Ok(match *body {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(body)),
        // A zlib header names method 8, deflate, in its low four bits, and is a multiple of 31.
        [method, flags, ..]
            if method & 15 == 8 && u16::from_be_bytes([method, flags]) % 31 == 0 =>
        {
            Box::new(ZlibDecoder::new(body))
        }
        _ => Box::new(DeflateDecoder::new(body)),
    })
}

fn inflate(body: &[u8], compression: &str, bound: usize) -> Result<Vec<u8>, NoPayload> {
    let mut inflated = Vec::new();
    decoder(body, compression)?
        .take((bound as u64).saturating_add(1))
        .read_to_end(&mut inflated)
        .map_err(|cause| NoPayload::Broken(format!("it does not inflate: {cause}")))?;
    if inflated.len() > bound { Err(NoPayload::TooLarge) } else { Ok(inflated) }
}
