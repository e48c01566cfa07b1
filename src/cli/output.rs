//! Writes to standard output and standard error. Text from a message must be escaped, so that it cannot
//! control the terminal. `note`, `json` and `json_line` do that, but a caller of `line` must use `printable` itself.

use std::fmt::Display;
use std::io::Write;

use crate::error::Error;

/// Escapes control characters and bidirectional overrides as `\u001b` and the like, which is also
/// valid inside a JSON string.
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

/// Prints a line of data. If the pipe is closed, as by `head`, the process exits quietly with the
/// code that a shell gives for SIGPIPE.
pub(super) fn line(text: impl Display) -> Result<(), Error> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(cause) if cause.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(141),
        written => written
            .map_err(|cause| Error::other(format!("cannot write to standard output: {cause}"))),
    }
}

/// Puts JSON on one line without parsing it, so that its numbers stay exact. This is safe because a
/// raw line break or tab in JSON can only be spacing.
pub(super) fn on_one_line(json: &str) -> String {
    printable(&json.replace(['\n', '\r', '\t'], " "))
}

/// Replaces each run of spaces and line breaks with one space.
pub(super) fn collapse_whitespace(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

pub(super) fn json_line(json: &str) -> Result<(), Error> {
    line(on_one_line(json))
}

pub(super) fn json(value: &impl serde::Serialize) -> Result<(), Error> {
    json_line(&serde_json::to_string(value).map_err(Error::other)?)
}

/// Prints a message for the operator on standard error.
pub(super) fn note(text: impl Display) {
    let lines: Vec<String> = text.to_string().lines().map(printable).collect();
    let _ = writeln!(std::io::stderr(), "{}", lines.join("\n"));
}
