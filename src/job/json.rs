//! Reads JSON as producers really write it.
//!
//! A `RawValue` is checked for its syntax alone, so it holds half a surrogate pair, `1e999` and
//! any depth of nesting, none of which a `Value` can. Payloads are therefore kept as text, and
//! read one level at a time.

use std::borrow::Cow;
use std::fmt;

use serde::de::{DeserializeOwned, Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

/// The deepest nesting that `serde_json` reads into a `Value` or a typed one.
pub(super) const MAX_DEPTH: usize = 127;

/// Checks that `text` is JSON. The `NaN` and `Infinity` that Python writes become null, as in
/// JavaScript.
pub(super) fn read(text: &str) -> serde_json::Result<Cow<'_, RawValue>> {
    serde_json::from_str(text).map(Cow::Borrowed).or_else(|cause| {
        let is_not_finite = |token: &str| matches!(token, "NaN" | "Infinity" | "-Infinity");
        // Both tests are quick, where cutting a binary body into tokens would not be.
        if !text.contains("NaN") && !text.contains("Infinity") {
            return Err(cause);
        }
        let finite = tokens(text).map(|token| if is_not_finite(token) { "null" } else { token });
        RawValue::from_string(finite.collect()).map(Cow::Owned)
    })
}

/// Calls `visit` with the name and the value of each member of an object.
pub(super) fn for_each_member<'a>(object: &'a RawValue, visit: impl FnMut(&[u8], &'a RawValue)) {
    /// A member's name is read as bytes, as it too can hold half a surrogate pair.
    #[derive(Deserialize)]
    #[serde(transparent)]
    struct Name<'a>(#[serde(borrow, with = "serde_bytes")] Cow<'a, [u8]>);

    struct Members<F>(F);

    impl<'a, F: FnMut(&[u8], &'a RawValue)> Visitor<'a> for Members<F> {
        type Value = ();

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<(), M::Error> {
            while let Some((Name(name), value)) = map.next_entry()? {
                self.0(&name, value);
            }
            Ok(())
        }
    }

    // The syntax is checked already, so this fails only if the value is not an object. Then nothing is visited.
    let _ = object.deserialize_map(Members(visit));
}

/// How many levels of arrays and objects `value` has.
pub(super) fn depth(value: &RawValue) -> usize {
    nested_tokens(value).map(|(depth, _)| depth).max().unwrap_or_default()
}

/// Returns the nearest JSON that `serde_json` can read whole. Half a surrogate pair becomes U+FFFD, and
/// a number out of range, or what is nested past [`MAX_DEPTH`], becomes null.
pub(crate) fn approximate_json(value: &RawValue) -> String {
    rewrite(value, |scalar| match scalar.as_bytes() {
        [b'"', ..] => repair_surrogates(scalar),
        [b'-' | b'0'..=b'9', ..] if serde_json::from_str::<f64>(scalar).is_err() => "null".into(),
        _ => scalar.into(),
    })
}

/// Deserializes the `approximate_json` of a value. This is for a field that must become UTF-8, such as an error, and
/// that a handler may have cut in the middle of a surrogate pair.
pub(crate) fn approximately<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    json: D,
) -> Result<T, D::Error> {
    let value = Box::<RawValue>::deserialize(json)?;
    serde_json::from_str(&approximate_json(&value)).map_err(D::Error::custom)
}

/// Returns JSON in the shape of `approximate_json(value)`, in which each scalar is replaced by its byte
/// offset in `value`.
pub(super) fn offsets(value: &RawValue) -> String {
    let start = value.get().as_ptr().addr();
    rewrite(value, |scalar| (scalar.as_ptr().addr() - start).to_string().into())
}

/// The scalar that starts at one of the `offsets` of `value`.
pub(super) fn scalar_at(value: &RawValue, offset: usize) -> Option<&RawValue> {
    serde_json::from_str(tokens(value.get().get(offset..)?).next()?).ok()
}

/// Copies `value` with each scalar replaced by what `scalar` returns. What is nested too deeply becomes null.
fn rewrite<'a>(value: &'a RawValue, scalar: impl Fn(&'a str) -> Cow<'a, str>) -> String {
    let mut tokens = nested_tokens(value).peekable();
    let mut text = String::with_capacity(value.get().len());
    while let Some((depth, token)) = tokens.next() {
        match token {
            "[" | "{" if depth == MAX_DEPTH + 1 => text += "null",
            _ if depth > MAX_DEPTH => {}
            "[" | "{" | "]" | "}" | "," | ":" => text += token,
            name if matches!(tokens.peek(), Some((_, ":"))) => text += &repair_surrogates(name),
            _ => text += &scalar(token),
        }
    }
    text
}

/// Replaces each lone half of a surrogate pair in a JSON string literal by U+FFFD.
fn repair_surrogates(string: &str) -> Cow<'_, str> {
    if !string.contains(r"\u") {
        return string.into();
    }
    // As bytes, each half of a pair comes out as three invalid ones, of which the first is 0xED.
    let bytes: serde_bytes::ByteBuf = serde_json::from_str(string).unwrap_or_default();
    let pieces = bytes
        .utf8_chunks()
        .flat_map(|chunk| [chunk.valid(), if chunk.invalid() == [0xed] { "\u{fffd}" } else { "" }]);
    Value::String(pieces.collect()).to_string().into()
}

/// Returns all tokens but white space, each with the number of arrays and objects that it is part of.
fn nested_tokens(value: &RawValue) -> impl Iterator<Item = (usize, &str)> {
    let mut open = 0;
    tokens(value.get()).filter(|token| !token.trim_ascii_start().is_empty()).map(move |token| {
        let depth = open + usize::from(matches!(token, "[" | "{"));
        open = depth.saturating_sub(matches!(token, "]" | "}").into());
        (depth, token)
    })
}

/// Cuts any text into strings, bare words, and single characters of punctuation or white space.
fn tokens(mut text: &str) -> impl Iterator<Item = &str> {
    let ends_word = |byte: &u8| b"[]{},:\" \t\r\n".contains(byte);
    std::iter::from_fn(move || {
        let bytes = text.as_bytes();
        let length = match bytes.first()? {
            b'"' => {
                // Starting as escaped keeps the opening quote from closing the string.
                let mut escaped = true;
                let closing = bytes.iter().position(|&byte| {
                    let closes = !escaped && byte == b'"';
                    escaped = !escaped && byte == b'\\';
                    closes
                });
                closing.map(|at| at + 1)
            }
            first if ends_word(first) => Some(1),
            _ => bytes.iter().position(ends_word),
        };
        let token;
        (token, text) = text.split_at(length.unwrap_or(text.len()));
        Some(token)
    })
}
