//! Reading what a person has typed or saved.

use std::io::{BufRead, BufReader, Read};

use serde_json::value::RawValue;
use tokio::sync::mpsc;

use crate::error::Error;

/// `what` names the text in an error.
pub(super) fn json(text: &[u8], what: impl std::fmt::Display) -> Result<Box<RawValue>, Error> {
    serde_json::from_slice(text).map_err(|cause| {
        let mentions = |word: &str| text.windows(word.len()).any(|part| part == word.as_bytes());
        let advice = if mentions("NaN") || mentions("Infinity") {
            "JSON has no NaN or Infinity; write null"
        } else if cause.is_eof() || mentions("\r") {
            "It must be one whole value; in JSON Lines each has a line to itself, ended by LF or CRLF"
        } else {
            r#"It must be UTF-8, with text in double quotes, as in {"name": "Ada"}"#
        };
        // The parser counts lines within this one text, which would contradict `what`.
        let cause = cause.to_string().replace(" at line 1 column", " at column");
        Error::invalid(format!("{what} is not JSON: {cause}. {advice}"))
    })
}

pub(super) fn header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write --header as NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// The lines that are not blank, with their numbers, read up to `ahead` lines ahead. `bound` names
/// the longest in an error.
pub(super) fn lines(
    source: impl Read + Send + 'static,
    (longest, bound): (usize, &'static str),
    ahead: usize,
) -> mpsc::Receiver<(usize, Result<Vec<u8>, Error>)> {
    let (sender, lines) = mpsc::channel(ahead);
    std::thread::spawn(move || {
        let mut source = BufReader::new(source);
        for number in 1.. {
            let mut line = Vec::new();
            // Room for a byte order mark and a line ending.
            let line = match source.by_ref().take(longest as u64 + 6).read_until(b'\n', &mut line) {
                Ok(0) => return,
                Ok(size) if size > longest + 5 => {
                    Err(Error::invalid(format!("it is longer than {bound}")))
                }
                // Files that were joined can have a mark on any line.
                Ok(_) => Ok(line
                    .strip_prefix("\u{feff}".as_bytes())
                    .unwrap_or(&line)
                    .trim_ascii()
                    .to_vec()),
                Err(cause) => Err(Error::other(cause)),
            };
            if !line.as_ref().is_ok_and(Vec::is_empty)
                && sender.blocking_send((number, line)).is_err()
            {
                return;
            }
        }
    });
    lines
}
