//! Parses input from arguments, files and standard input, with errors that say how to correct it.

use std::io::{BufRead, BufReader, Read};

use serde_json::value::RawValue;
use tokio::sync::mpsc;

use crate::error::Error;

/// Parses JSON. `subject` names the text in an error, as in "the payload".
pub(super) fn json(text: &[u8], subject: impl std::fmt::Display) -> Result<Box<RawValue>, Error> {
    serde_json::from_slice(text).map_err(|cause| {
        let mentions = |word: &str| text.windows(word.len()).any(|part| part == word.as_bytes());
        let advice = if mentions("NaN") || mentions("Infinity") {
            "JSON has no NaN or Infinity; write null"
        } else if cause.is_eof() || mentions("\r") {
            "It must be one whole value; in JSON Lines each has a line to itself, ended by LF or CRLF"
        } else {
            r#"It must be UTF-8, with text in double quotes, as in {"name": "Ada"}"#
        };
        // The parser counts lines within this text, which would contradict a line number in `subject`.
        let cause = cause.to_string().replace(" at line 1 column", " at column");
        Error::invalid(format!("{subject} is not JSON: {cause}. {advice}"))
    })
}

/// Parses the value of a `--header` option.
pub(super) fn header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write --header as NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// Reads lines on a thread, and yields those that are not blank, each with its number. A line over
/// `max_length` yields an error that mentions `limit_name`.
pub(super) fn lines(
    source: impl Read + Send + 'static,
    max_length: usize,
    limit_name: &'static str,
    read_ahead: usize,
) -> mpsc::Receiver<(usize, Result<Vec<u8>, Error>)> {
    let (sender, lines) = mpsc::channel(read_ahead);
    std::thread::spawn(move || {
        let mut source = BufReader::new(source);
        for number in 1.. {
            let mut line = Vec::new();
            // Five extra bytes leave room for a byte order mark and CRLF. A sixth shows that the line is too long.
            let read = source.by_ref().take(max_length as u64 + 6).read_until(b'\n', &mut line);
            // If files were concatenated, any line can start with a byte order mark.
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            let line = match read {
                Ok(0) => return,
                Ok(size) if size > max_length + 5 => {
                    Err(Error::invalid(format!("it is longer than {limit_name}")))
                }
                Ok(_) if text.is_empty() => continue,
                Ok(_) => Ok(text.to_vec()),
                Err(cause) => Err(Error::other(cause)),
            };
            if sender.blocking_send((number, line)).is_err() {
                return;
            }
        }
    });
    lines
}
