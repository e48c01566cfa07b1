//! Finds a handler's reply among whatever else the handler prints.
//!
//! Text that is no valid reply is either ordinary output or a *malformed* reply, which fails the
//! attempt. Text counts as a malformed reply if it has a reply's field names. So does `exec` or `http` output that
//! begins like a JSON object and is none, as that may be a reply which was cut off.

use std::fmt;
use std::ops::Range;

use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_json::Value;

use super::reply::{ReplyJson, malformed};
use super::update::UpdateLine;
use crate::job::{Done, Reply, RunUpdate, without_byte_order_mark};

/// What a line on a `process` child's stdout turns out to be.
#[derive(Debug)]
pub(in crate::handler) enum ParsedLine {
    /// The line answers the call `seq`. If the reply is malformed, `reply` is a failed attempt.
    Reply { seq: u64, reply: Reply, update: RunUpdate },
    /// The line tells of a call that goes on.
    Update(UpdateLine),
    /// The line seems meant as a reply, but answers no call. The text says why.
    Malformed(String),
    /// The line is ordinary output, for the log.
    Output,
}

/// A reply in the output of an `exec` or `http` handler.
pub(in crate::handler) struct FoundReply {
    pub reply: Reply,
    pub update: RunUpdate,
    /// Where the reply stands in the output. The range is empty if no valid reply was found.
    pub range: Range<usize>,
}

impl From<Reply> for FoundReply {
    fn from(stand_in: Reply) -> Self {
        Self { reply: stand_in, update: RunUpdate::default(), range: 0..0 }
    }
}

/// Finds the reply or the update in a line from a `process` child, which is the whole line or ends it. The number says
/// where it starts. Any text before that is output that lacked a newline.
pub(in crate::handler) fn find_reply_in_line(line: &[u8]) -> (ParsedLine, usize) {
    let is_found = |it: &ParsedLine| matches!(it, ParsedLine::Reply { .. } | ParsedLine::Update(_));
    let whole = parse_whole_line(line);
    if !is_found(&whole)
        && let Some(start @ 1..) = start_of_last_object(line)
        && let last = parse_whole_line(&line[start..])
        && is_found(&last)
    {
        return (last, start);
    }
    (whole, 0)
}

fn parse_whole_line(line: &[u8]) -> ParsedLine {
    let line = without_byte_order_mark(line).trim_ascii();
    let cause = match serde_json::from_slice::<ReplyJson>(line) {
        Ok(json @ ReplyJson { seq: Some(seq), .. }) if line.starts_with(b"{") => {
            let (reply, update) = json.into_parts();
            return ParsedLine::Reply { seq, reply, update };
        }
        Ok(_) => "it must be an object with the job's `seq`".to_owned(),
        Err(cause) => cause.to_string(),
    };
    if let Some(update) = UpdateLine::parse(line) {
        return ParsedLine::Update(update);
    }
    let fields = SeenFields::of(line);
    match fields.seq {
        Some(seq) if fields.has_outcome => {
            ParsedLine::Reply { seq, reply: malformed(cause), update: RunUpdate::default() }
        }
        Some(_) => ParsedLine::Malformed(cause),
        None if mention_of_outcome(line).is_some() => ParsedLine::Malformed(cause),
        None => ParsedLine::Output,
    }
}

/// What a line that is too long to be read whole was meant as, with its `seq`.
#[derive(Debug, PartialEq)]
pub(in crate::handler) enum CutOffLine {
    Reply(u64),
    Checkpoint(u64),
}

/// Says what a line is of which only `prefix` was read, if that is enough to tell.
pub(in crate::handler) fn parse_cut_off_line(prefix: &[u8]) -> Option<CutOffLine> {
    let start = prefix.iter().position(|&byte| byte == b'{')?;
    let fields = SeenFields::of(&prefix[start..]);
    match fields.seq? {
        seq if fields.has_outcome => Some(CutOffLine::Reply(seq)),
        seq => fields.has_checkpoint.then_some(CutOffLine::Checkpoint(seq)),
    }
}

/// Returns where the JSON object that ends `text` opens. The search runs backwards, as the text
/// before the object may hold any braces and quotes.
fn start_of_last_object(text: &[u8]) -> Option<usize> {
    let text = text.trim_ascii_end();
    if !text.ends_with(b"}") {
        return None;
    }
    let (mut depth, mut in_string) = (0_usize, false);
    (0..text.len()).rev().find(|&at| {
        match text[at] {
            b'"' => {
                let backslashes = text[..at].iter().rev().take_while(|&&byte| byte == b'\\');
                in_string ^= backslashes.count() % 2 == 0;
            }
            b'}' if !in_string => depth += 1,
            b'{' if !in_string => depth -= 1,
            _ => {}
        }
        depth == 0
    })
}

/// Finds the reply in all that an `exec` or `http` handler wrote.
///
/// A reply starts a line or ends the output, and may take several lines. No reply means `done`, so
/// whatever seems meant as a reply must count as one: taking it for other output would ack the job
/// and drop its state.
pub(in crate::handler) fn find_reply_in_output(output: &[u8]) -> FoundReply {
    // First try the last object that starts a line before the last mention of `outcome`.
    let mention = mention_of_outcome(output);
    let before = &output[..mention.unwrap_or(output.len())];
    let start = before.windows(2).rposition(|pair| pair == b"\n{").map_or(0, |newline| newline + 1);
    let start = start_of_object_around(output, start).unwrap_or(start);
    let found = parse_reply_at(output, start, mention.is_some());
    // Otherwise try the object that ends the output, which may follow text with no newline.
    if found.range.is_empty()
        && let Some(last) = start_of_last_object(output)
        && last > start
        && mention.is_some_and(|mention| mention > last)
        && !is_within_an_object(&output[start..last])
    {
        return parse_reply_at(output, last, true);
    }
    found
}

/// Returns the start of the outer object that begins a line and contains the offset `at`. In JSON
/// that has line breaks but no indent, inner objects begin lines too.
fn start_of_object_around(output: &[u8], at: usize) -> Option<usize> {
    let mut start = output.len() - without_byte_order_mark(output).trim_ascii_start().len();
    while start < at {
        let text = &output[start..];
        let mut values = serde_json::Deserializer::from_slice(text).into_iter::<IgnoredAny>();
        // Skip all that the parser has consumed, so that no line is parsed twice.
        let (bytes, lines) = match text.starts_with(b"{").then(|| values.next()).flatten() {
            Some(Ok(_)) if start + values.byte_offset() > at => return Some(start),
            Some(Ok(_)) => (values.byte_offset(), 1),
            Some(Err(cause)) => (0, cause.line().max(1)),
            None => (0, 1),
        };
        let passed = text[bytes..].split_inclusive(|&byte| byte == b'\n').take(lines);
        start += bytes + passed.map(<[u8]>::len).sum::<usize>();
    }
    None
}

/// Whether the object that follows `text` may be only an inner part of a broken reply.
fn is_within_an_object(text: &[u8]) -> bool {
    let count = |brace| text.iter().filter(|&&byte| byte == brace).count();
    count(b'{') > count(b'}') || mention_of_outcome(text).is_some()
}

/// Parses the reply at `start`. Text that is no reply is malformed if it seems meant as one, and
/// otherwise means `done`.
fn parse_reply_at(output: &[u8], start: usize, mentions_outcome: bool) -> FoundReply {
    let text = without_byte_order_mark(&output[start..]).trim_ascii_start();
    let start = output.len() - text.len();
    if !text.starts_with(b"{") {
        let cause = "it must be a JSON object that starts a line or ends the output";
        return if mentions_outcome { malformed(cause) } else { Reply::Done(Done::new()) }.into();
    }
    let mut values = serde_json::Deserializer::from_slice(text).into_iter::<ReplyJson>();
    match values.next() {
        Some(Ok(json)) => {
            let (reply, update) = json.into_parts();
            FoundReply { reply, update, range: start..start + values.byte_offset() }
        }
        Some(Err(cause)) if mentions_outcome || SeenFields::of(text).suggest_a_reply() => {
            malformed(cause).into()
        }
        _ => Reply::Done(Done::new()).into(),
    }
}

/// Returns where the word `outcome` last stands in quotes. Single quotes count, because a printed
/// Python dict has them.
fn mention_of_outcome(text: &[u8]) -> Option<usize> {
    let quoted_length = "'outcome'".len();
    text.windows(quoted_length).rposition(|word| word == b"\"outcome\"" || word == b"'outcome'")
}

/// Which of a reply's fields a JSON object has, up to its end or its first syntax error.
#[derive(Default)]
struct SeenFields {
    seq: Option<u64>,
    has_outcome: bool,
    has_checkpoint: bool,
    /// Whether the object has a field that belongs to a `done` reply.
    has_done_field: bool,
    has_syntax_error: bool,
}

impl SeenFields {
    fn of(text: &[u8]) -> Self {
        let mut fields = Self::default();
        fields.has_syntax_error =
            serde_json::Deserializer::from_slice(text).deserialize_map(&mut fields).is_err();
        fields
    }

    fn suggest_a_reply(&self) -> bool {
        self.has_outcome || self.has_done_field || self.has_syntax_error
    }
}

impl<'de> Visitor<'de> for &mut SeenFields {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some(name) = map.next_key::<String>()? {
            self.has_outcome |= name == "outcome";
            self.has_checkpoint |= name == "checkpoint";
            self.has_done_field |=
                matches!(name.as_str(), "state" | "state_expiry" | "result" | "enqueue");
            if name == "seq" {
                self.seq = map.next_value::<Value>()?.as_u64();
            } else if matches!(name.as_str(), "publish" | "failed" | "then") {
                // A script that prints its statistics may well use these names, so they count only
                // if their value looks like a reply's.
                let value = map.next_value::<Value>()?;
                // `publish` lists objects with an `exchange`, `failed` lists objects with an `index`, and `then` is
                // an object with a `job`.
                let telling_field =
                    value[0].get("exchange").or(value[0].get("index")).or(value.get("job"));
                self.has_done_field |= telling_field.is_some();
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}
