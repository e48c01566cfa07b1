//! Writing to the terminal, where text from a message must stay text.

use std::fmt::Display;
use std::io::Write;

use crate::error::Error;

/// Control characters as `\u001b` and the like, which is also how JSON may write them.
pub(super) fn printable(text: &str) -> String {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            shown.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            shown.push(character);
        }
    }
    shown
}

/// One line of data. If its reader has gone, as `head` does, the process ends quietly.
pub(super) fn line(text: impl Display) -> Result<(), Error> {
    conclude(writeln!(std::io::stdout(), "{text}"))
}

/// What `line` makes of a write to standard output, for a command that has to clean up first.
pub(super) fn conclude(written: std::io::Result<()>) -> Result<(), Error> {
    match written {
        Err(cause) if cause.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(141),
        written => written
            .map_err(|cause| Error::other(format!("cannot write to standard output: {cause}"))),
    }
}

/// JSON as one line, with its numbers as they are. A raw line break or tab in JSON is only spacing.
pub(super) fn on_one_line(json: &str) -> String {
    printable(&json.replace(['\n', '\r', '\t'], " "))
}

pub(super) fn json_line(json: &str) -> Result<(), Error> {
    line(on_one_line(json))
}

pub(super) fn json(value: &impl serde::Serialize) -> Result<(), Error> {
    json_line(&serde_json::to_string(value).map_err(Error::other)?)
}

/// A remark for the person at the terminal.
pub(super) fn note(text: impl Display) {
    let lines: Vec<String> = text.to_string().lines().map(printable).collect();
    let _ = writeln!(std::io::stderr(), "{}", lines.join("\n"));
}
