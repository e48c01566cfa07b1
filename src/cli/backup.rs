//! `leasehold state export` and `state import`.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::Path;

use super::table::counted;
use super::{input, output};
use crate::client::{Client, Imported};
use crate::error::{Error, ErrorKind};

/// Keys that are named, of those that an import has refused.
const NAMED: usize = 10;

pub(super) async fn export(client: &Client, prefix: &str, records: bool) -> Result<(), Error> {
    // A file gets each value's characters as they are, so that importing it again changes nothing.
    let write = |line: &str| match io::stdout().is_terminal() {
        true => output::json_line(line),
        false => output::line(line.replace(['\n', '\r'], " ")),
    };
    client.export(prefix, records, write).await
}

/// Stops at the first bad line, with all before it imported and none after.
pub(super) async fn import(
    client: &Client,
    file: Option<&Path>,
    overwrite: bool,
) -> Result<(), Error> {
    client.store().await?;
    // A record holds a reply as text, in which every character may need an escape.
    let bounds = &client.config().bounds;
    let longest = (
        bounds.state.0.max(2 * bounds.reply.0) + 6 * bounds.key_length.0 + 1024,
        "any value or record",
    );
    let mut lines = match file.filter(|path| *path != "-") {
        Some(path) => {
            let unreadable =
                |cause| Error::invalid(format!("cannot read {}: {cause}", path.display()));
            input::lines(File::open(path).map_err(unreadable)?, longest, 16)
        }
        None => input::lines(io::stdin(), longest, 16),
    };
    let (mut import, mut outcome) = (client.import(overwrite), Ok(()));
    while outcome.is_ok()
        && let Some((number, line)) = lines.recv().await
    {
        let json = line.and_then(|line| input::json(&line, "it"));
        outcome = async { import.add(&json?).await }.await.map_err(|error| match error.kind() {
            ErrorKind::Invalid => Error::invalid(format!(
                "line {number}: {error}\nThe lines before it are imported. Mend it, and import the file again."
            )),
            _ => error,
        });
    }
    let outcome = import.flush().await.and(outcome);
    let Imported { written, unchanged, expired, refused, is_whole } = import.so_far;
    output::note(format_args!(
        "Imported {written}; {unchanged} were there already, and {expired} have expired."
    ));
    outcome?;
    if client.store().await?.loss().is_some() {
        let unless = if is_whole { "If commits were made after this export, jobs" } else { "Jobs" };
        output::note(format_args!(
            "Redis has lost data. {unless} with keys wait until you run `leasehold state accept-loss`."
        ));
    }
    if refused.is_empty() {
        return Ok(());
    }
    let more = if refused.len() > NAMED { " and more" } else { "" };
    Err(Error::other(format!(
        "left {} with another value as they are: {:?}{more}; add --overwrite to replace them",
        counted(refused.len() as u64, "key"),
        &refused[..refused.len().min(NAMED)]
    )))
}
