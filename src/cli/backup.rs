//! `leasehold state export` and `state import` copy state and records to and from JSON Lines.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::Path;

use super::table::counted;
use super::{input, output};
use crate::client::{Client, ImportOutcome};
use crate::error::{Error, ErrorKind};

/// An import's error names at most this many of the keys that it refused to overwrite.
const MAX_KEYS_NAMED: usize = 10;
const LINES_READ_AHEAD: usize = 16;

pub(super) async fn export(client: &Client, prefix: &str, records: bool) -> Result<(), Error> {
    // Unprintable characters are escaped only for a terminal. A file gets each value as it is stored, except that
    // line breaks, which in JSON are only whitespace, become spaces.
    let write = |line: &str| match io::stdout().is_terminal() {
        true => output::json_line(line),
        false => output::line(line.replace(['\n', '\r'], " ")),
    };
    client.export(prefix, records, write).await
}

/// Imports a file or standard input. At a bad line it stops, with only the earlier lines imported.
pub(super) async fn import(
    client: &Client,
    file: Option<&Path>,
    overwrite: bool,
) -> Result<(), Error> {
    // Fail before any input is read if Redis does not answer.
    client.store().await?;
    // A record holds a reply as text, in which every character may need an escape. An escape in a key takes
    // up to 6 bytes, and 1024 bytes are for the rest of the line.
    let bounds = &client.config().bounds;
    let max_length = bounds.state.0.max(2 * bounds.reply.0) + 6 * bounds.key_length.0 + 1024;
    let cannot_read =
        |path: &Path, cause| Error::invalid(format!("cannot read {}: {cause}", path.display()));
    let source: Box<dyn io::Read + Send> = match file.filter(|path| *path != "-") {
        Some(path) => Box::new(File::open(path).map_err(|cause| cannot_read(path, cause))?),
        None => Box::new(io::stdin()),
    };
    let mut lines = input::lines(source, max_length, "any value or record", LINES_READ_AHEAD);
    let mut importer = client.import(overwrite);
    let mut result = Ok(());
    while result.is_ok()
        && let Some((number, line)) = lines.recv().await
    {
        let json = line.and_then(|line| input::json(&line, "it"));
        result = async { importer.add(&json?).await }.await.map_err(|error| match error.kind() {
            ErrorKind::Invalid => Error::invalid(format!(
                "line {number}: {error}\nThe lines before it are imported. Mend it, and import the file again."
            )),
            _ => error,
        });
    }
    let result = importer.flush().await.and(result);
    let ImportOutcome { written, unchanged, expired, refused, is_complete } = importer.outcome;
    output::note(format_args!(
        "Imported {written}; {unchanged} were there already, and {expired} have expired."
    ));
    result?;
    if client.store().await?.loss().is_some() {
        // After a complete import a replica ends the loss by itself, unless it knows of later commits.
        let subject =
            if is_complete { "If commits were made after this export, jobs" } else { "Jobs" };
        output::note(format_args!(
            "Redis has lost data. {subject} with keys wait until you run `leasehold state accept-loss`."
        ));
    }
    if refused.is_empty() {
        return Ok(());
    }
    let more = if refused.len() > MAX_KEYS_NAMED { " and more" } else { "" };
    Err(Error::other(format!(
        "left {} with another value as they are: {:?}{more}; add --overwrite to replace them",
        counted(refused.len() as u64, "key"),
        &refused[..refused.len().min(MAX_KEYS_NAMED)]
    )))
}
