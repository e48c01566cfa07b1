//! `leasehold dead` and `leasehold delayed` count, list and act on dead letters and delayed jobs.

use std::io::{self, IsTerminal};
use std::sync::Once;

use base64::prelude::{BASE64_STANDARD, Engine};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::value::RawValue;

use super::output;
use super::table::{self, clipped, counted};
use crate::broker::{Letter, LetterKind};
use crate::client::{
    Client, LetterAction, LetterBody, LetterListing, LetterSummary, ReadProgress, Selection,
};
use crate::config::Rate;
use crate::error::Error;

/// Without `--json`, a payload or a line of an error is cut to this many characters.
const MAX_CHARS: usize = 1000;
/// Without `--json`, a summary shows at most this many rows.
const MAX_ROWS: usize = 50;

#[derive(clap::Subcommand)]
pub(super) enum DeadCommand {
    /// Count dead letters by job, reason and error
    Summary(ListArguments),
    /// Show dead letters, oldest first, and leave them where they are
    List(ListArguments),
    /// Send dead letters back to their queue, as attempt 1
    Replay {
        #[command(flatten)]
        arguments: SendArguments,
        /// Also replay jobs that may have taken effect: the reasons uncommitted and maybe_done
        #[arg(long)]
        force: bool,
    },
    /// Delete dead letters for good
    Purge {
        #[command(flatten)]
        selection: Selection,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(clap::Subcommand)]
pub(super) enum DelayedCommand {
    /// Count delayed jobs by job, reason and last error
    Summary(ListArguments),
    /// Show delayed jobs, the next to run first
    List(ListArguments),
    /// Run delayed jobs now; each keeps its count of attempts
    Run(SendArguments),
}

#[derive(clap::Args)]
pub(super) struct ListArguments {
    #[command(flatten)]
    selection: Selection,
    /// Print JSON Lines, with nothing left out
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(super) struct SendArguments {
    #[command(flatten)]
    selection: Selection,
    /// Go no faster than this, such as 10/s or 600/m
    #[arg(long)]
    rate: Option<Rate>,
}

pub(super) async fn dead(command: DeadCommand, client: &Client) -> Result<(), Error> {
    match command {
        DeadCommand::Summary(arguments) => summary(client, LetterKind::Dead, arguments).await,
        DeadCommand::List(arguments) => list(client, LetterKind::Dead, arguments).await,
        DeadCommand::Replay { arguments: SendArguments { selection, rate }, force } => {
            send(client, LetterAction::Replay { rate, force }, &selection).await
        }
        DeadCommand::Purge { selection, yes } => purge(client, &selection, yes).await,
    }
}

pub(super) async fn delayed(command: DelayedCommand, client: &Client) -> Result<(), Error> {
    match command {
        DelayedCommand::Summary(arguments) => summary(client, LetterKind::Delayed, arguments).await,
        DelayedCommand::List(arguments) => list(client, LetterKind::Delayed, arguments).await,
        DelayedCommand::Run(SendArguments { selection, rate }) => {
            send(client, LetterAction::Run { rate }, &selection).await
        }
    }
}

/// Returns a callback that shows a progress bar on the terminal, until the callback is dropped.
pub(super) fn progress_bar() -> impl Fn(ReadProgress) + Sync {
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len}, {eta} left");
    let bar = ProgressBar::no_length().with_style(style.unwrap_or(ProgressStyle::default_bar()));
    let waiting_note = Once::new();
    move |progress| {
        if progress.waiting {
            return waiting_note
                .call_once(|| output::note("Waiting for another reader to finish…"));
        }
        bar.set_length(progress.total);
        bar.set_position(progress.examined);
    }
}

async fn summary(client: &Client, kind: LetterKind, arguments: ListArguments) -> Result<(), Error> {
    let listing = client.list_without_text(kind, &arguments.selection, &progress_bar()).await?;
    if arguments.json {
        return listing.groups.iter().try_for_each(output::json);
    }
    print_groups(&listing)?;
    note_count("Counted", listing.entries.len(), &listing);
    Ok(())
}

fn print_groups(listing: &LetterListing) -> Result<(), Error> {
    if listing.groups.is_empty() {
        return Ok(());
    }
    let rows = listing.groups.iter().take(MAX_ROWS).map(|group| {
        let [job, first, last] =
            [&group.job, &group.first, &group.last].map(|text| text.clone().unwrap_or("-".into()));
        let error = output::collapse_whitespace(&group.error);
        [group.count.to_string(), job, group.reason.clone(), first, last, error]
    });
    table::print(["COUNT", "JOB", "REASON", "FIRST", "LAST", "ERROR"], rows)?;
    table::print_omitted(listing.groups.len() as u64, MAX_ROWS, "rarer error")
}

async fn list(client: &Client, kind: LetterKind, arguments: ListArguments) -> Result<(), Error> {
    let render = if arguments.json { as_json } else { as_text };
    let mut render =
        |letter: &Letter| render(letter, &LetterBody::of(letter.message(), client.config()));
    let mut listing =
        client.list_letters(kind, &arguments.selection, &mut render, &progress_bar()).await?;
    for index in 0..listing.entries.len() {
        output::line(listing.text(index)?)?;
    }
    if !arguments.json {
        note_count("Listed", listing.entries.len(), &listing);
    }
    Ok(())
}

fn as_json(letter: &Letter, body: &LetterBody) -> String {
    #[derive(Serialize)]
    struct JsonLine<'a> {
        #[serde(flatten)]
        summary: LetterSummary<'a>,
        payload: Option<&'a RawValue>,
        #[serde(skip_serializing_if = "Option::is_none")]
        body_base64: Option<String>,
    }

    let is_json = matches!(body, LetterBody::Json(_));
    let body_base64 = (!is_json).then(|| BASE64_STANDARD.encode(&letter.message().body));
    let line = JsonLine { summary: letter.into(), payload: body.payload(), body_base64 };
    output::on_one_line(&serde_json::to_string(&line).unwrap_or_default())
}

fn as_text(letter: &Letter, body: &LetterBody) -> String {
    let [time, job, id] = [&letter.time, &letter.job, &letter.job_id]
        .map(|text| clipped(text.as_deref().unwrap_or("-"), MAX_CHARS));
    let reason = clipped(&letter.reason, MAX_CHARS);
    let attempts = counted(letter.attempts.into(), "attempt");
    let mut lines = vec![format!("{time}  {job}  {id}  {reason}, {attempts}")];
    lines.push(format!("  letter   {}", letter.letter_id));
    for (index, line) in letter.error.lines().enumerate() {
        let label = if index == 0 { "error" } else { "" };
        lines.push(format!("  {label:7}  {}", clipped(line, MAX_CHARS)));
    }
    // A character has at most four bytes. Take one character more, so that `clipped` marks the cut.
    let start = &body.bytes()[..body.bytes().len().min(4 * MAX_CHARS + 4)];
    let text = String::from_utf8_lossy(start);
    let (kind, shown) = match body {
        LetterBody::Json(_) | LetterBody::Inflated(_) => {
            ("payload", text.replace(['\n', '\r', '\t'], " "))
        }
        LetterBody::Text(_) => ("body", text.into()),
        LetterBody::Binary(bytes) => (
            "binary",
            format!("{} bytes, in base64: {}", bytes.len(), BASE64_STANDARD.encode(start)),
        ),
    };
    lines.push(format!("  {kind:7}  {}\n", clipped(&shown, MAX_CHARS)));
    lines.join("\n")
}

async fn send(client: &Client, action: LetterAction, selection: &Selection) -> Result<(), Error> {
    let listing = client.list_without_text(action.kind(), selection, &progress_bar()).await?;
    apply_and_report(client, action, &listing).await
}

async fn purge(client: &Client, selection: &Selection, yes: bool) -> Result<(), Error> {
    if !yes && !io::stdin().is_terminal() {
        return Err(Error::invalid("there is no terminal to ask on; add --yes to delete them"));
    }
    if yes && let Some(deleted) = client.try_purge_unread(selection, &progress_bar()).await? {
        output::note(format_args!("Deleted {deleted} of {}.", counted(deleted, "dead letter")));
        return Ok(());
    }
    let listing = client.list_without_text(LetterKind::Dead, selection, &progress_bar()).await?;
    if !yes && !listing.entries.is_empty() {
        print_groups(&listing)?;
        let letters = counted(listing.entries.len() as u64, "dead letter");
        let filters = selection.describe_filters();
        let filters = if filters.is_empty() { filters } else { format!(" with {filters}") };
        let queue = &selection.queue;
        if !confirm(format!("Delete {letters} of {queue:?}{filters} for good? [y/N]")).await? {
            return Err(Error::other("nothing was deleted"));
        }
    }
    apply_and_report(client, LetterAction::Purge, &listing).await
}

async fn confirm(question: String) -> Result<bool, Error> {
    output::note(question);
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next().transpose());
    let answer = answer.await.map_err(Error::other)?.map_err(Error::other)?.unwrap_or_default();
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

async fn apply_and_report(
    client: &Client,
    action: LetterAction,
    listing: &LetterListing,
) -> Result<(), Error> {
    let outcome = client.apply_to_listing(action, listing, &progress_bar()).await?;
    let (initial, rest) = action.participle().split_at(1);
    note_count(&(initial.to_uppercase() + rest), outcome.done.len(), listing);
    outcome.remarks().iter().for_each(output::note);
    Ok(())
}

fn note_count(verb: &str, count: usize, LetterListing { examined, kind, .. }: &LetterListing) {
    output::note(format_args!("{verb} {count} of {}.", counted(*examined, kind.noun())));
}
