//! `leasehold dead` and `leasehold delayed`.

use std::io::{self, IsTerminal};
use std::sync::Once;

use base64::prelude::{BASE64_STANDARD, Engine};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::value::RawValue;

use super::output;
use super::table::{self, clipped, counted};
use crate::broker::{Among, Letter};
use crate::client::{Action, Body, Client, LetterSummary, Listing, Mended, Progress, Selection};
use crate::config::Rate;
use crate::error::Error;

/// Characters of a payload, or of a line of an error, that are shown without `--json`.
const SHOWN: usize = 1000;
/// Rows of a summary that are shown without `--json`.
const ROWS_SHOWN: usize = 50;

#[derive(clap::Subcommand)]
pub(super) enum Dead {
    /// Count dead letters by job, reason and error
    Summary(Showing),
    /// Show dead letters, oldest first, and leave them where they are
    List(Showing),
    /// Send dead letters back to their queue, as attempt 1
    Replay {
        #[command(flatten)]
        sending: Sending,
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
pub(super) enum Delayed {
    /// Count delayed jobs by job, reason and last error
    Summary(Showing),
    /// Show delayed jobs, the next to run first
    List(Showing),
    /// Run delayed jobs now; each keeps its count of attempts
    Run(Sending),
}

#[derive(clap::Args)]
pub(super) struct Showing {
    #[command(flatten)]
    selection: Selection,
    /// Print JSON Lines, with nothing left out
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(super) struct Sending {
    #[command(flatten)]
    selection: Selection,
    /// Go no faster than this, such as 10/s or 600/m
    #[arg(long)]
    rate: Option<Rate>,
}

pub(super) async fn dead(command: Dead, client: &Client) -> Result<(), Error> {
    match command {
        Dead::Summary(showing) => summary(client, Among::Dead, showing).await,
        Dead::List(showing) => list(client, Among::Dead, showing).await,
        Dead::Replay { sending: Sending { selection, rate }, force } => {
            send(client, Action::Replay { rate, force }, &selection).await
        }
        Dead::Purge { selection, yes } => purge(client, &selection, yes).await,
    }
}

pub(super) async fn delayed(command: Delayed, client: &Client) -> Result<(), Error> {
    match command {
        Delayed::Summary(showing) => summary(client, Among::Delayed, showing).await,
        Delayed::List(showing) => list(client, Among::Delayed, showing).await,
        Delayed::Run(Sending { selection, rate }) => {
            send(client, Action::Run(rate), &selection).await
        }
    }
}

/// Shows a reading's progress on a terminal, until it is dropped.
pub(super) fn progress_bar() -> impl Fn(Progress) + Sync {
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len}, {eta} left");
    let bar = ProgressBar::no_length().with_style(style.unwrap_or(ProgressStyle::default_bar()));
    let told = Once::new();
    move |progress| {
        if progress.waiting {
            return told.call_once(|| output::note("Waiting for another reader to finish…"));
        }
        bar.set_length(progress.total);
        bar.set_position(progress.examined);
    }
}

async fn count(client: &Client, among: Among, selection: &Selection) -> Result<Listing, Error> {
    client.list_letters(among, selection, &mut |_| String::new(), &progress_bar()).await
}

async fn summary(client: &Client, among: Among, showing: Showing) -> Result<(), Error> {
    let listing = count(client, among, &showing.selection).await?;
    if showing.json {
        return listing.groups.iter().try_for_each(output::json);
    }
    print_groups(&listing)?;
    note_count("Counted", listing.entries.len(), &listing, among);
    Ok(())
}

fn print_groups(listing: &Listing) -> Result<(), Error> {
    if listing.groups.is_empty() {
        return Ok(());
    }
    let rows = listing.groups.iter().take(ROWS_SHOWN).map(|group| {
        let [job, first, last] =
            [&group.job, &group.first, &group.last].map(|text| text.clone().unwrap_or("-".into()));
        let error = group.error.split_whitespace().collect::<Vec<_>>().join(" ");
        [group.count.to_string(), job, group.reason.clone(), first, last, error]
    });
    table::print(["COUNT", "JOB", "REASON", "FIRST", "LAST", "ERROR"], rows)?;
    match listing.groups.len().saturating_sub(ROWS_SHOWN) {
        0 => Ok(()),
        rest => output::line(format_args!("… and {}", counted(rest as u64, "rarer error"))),
    }
}

async fn list(client: &Client, among: Among, showing: Showing) -> Result<(), Error> {
    let render = if showing.json { as_json } else { as_text };
    let mut render = |letter: &Letter| render(letter, &Body::of(letter.message(), client.config()));
    let mut listing =
        client.list_letters(among, &showing.selection, &mut render, &progress_bar()).await?;
    for index in 0..listing.entries.len() {
        output::line(listing.text(index)?)?;
    }
    if !showing.json {
        note_count("Listed", listing.entries.len(), &listing, among);
    }
    Ok(())
}

fn as_json(letter: &Letter, body: &Body) -> String {
    #[derive(Serialize)]
    struct Line<'a> {
        #[serde(flatten)]
        summary: LetterSummary<'a>,
        payload: Option<&'a RawValue>,
        #[serde(skip_serializing_if = "Option::is_none")]
        body_base64: Option<String>,
    }

    let is_json = matches!(body, Body::Json(_));
    let body_base64 = (!is_json).then(|| BASE64_STANDARD.encode(&letter.message().body));
    let line = Line { summary: letter.into(), payload: body.payload(), body_base64 };
    output::on_one_line(&serde_json::to_string(&line).unwrap_or_default())
}

fn as_text(letter: &Letter, body: &Body) -> String {
    let [time, job, id] = [&letter.time, &letter.job, &letter.id]
        .map(|text| clipped(text.as_deref().unwrap_or("-"), SHOWN));
    let (reason, attempts) =
        (clipped(&letter.reason, SHOWN), counted(letter.attempts.into(), "attempt"));
    let mut lines = vec![format!("{time}  {job}  {id}  {reason}, {attempts}")];
    lines.push(format!("  letter   {}", letter.letter));
    for (at, line) in letter.error.lines().enumerate() {
        lines.push(format!("  {:7}  {}", if at == 0 { "error" } else { "" }, clipped(line, SHOWN)));
    }
    let start = &body.bytes()[..body.bytes().len().min(4 * SHOWN + 4)];
    let text = String::from_utf8_lossy(start);
    let (kind, shown) = match body {
        Body::Json(_) | Body::Inflated(_) => ("payload", text.replace(['\n', '\r', '\t'], " ")),
        Body::Text(_) => ("body", text.into()),
        Body::Binary(bytes) => (
            "binary",
            format!("{} bytes, in base64: {}", bytes.len(), BASE64_STANDARD.encode(start)),
        ),
    };
    lines.push(format!("  {kind:7}  {}\n", clipped(&shown, SHOWN)));
    lines.join("\n")
}

async fn send(client: &Client, action: Action, selection: &Selection) -> Result<(), Error> {
    let listing = count(client, action.among(), selection).await?;
    mend(client, action, &selection.queue, &listing).await
}

async fn purge(client: &Client, selection: &Selection, yes: bool) -> Result<(), Error> {
    if !yes && !io::stdin().is_terminal() {
        return Err(Error::invalid("there is no terminal to ask on; add --yes to delete them"));
    }
    if yes && let Some(deleted) = client.purge_unread(selection, &progress_bar()).await? {
        output::note(format_args!("Deleted {deleted} of {}.", counted(deleted, "dead letter")));
        return Ok(());
    }
    let listing = count(client, Among::Dead, selection).await?;
    if !yes && !listing.entries.is_empty() {
        print_groups(&listing)?;
        let letters = counted(listing.entries.len() as u64, "dead letter");
        let filters = Some(selection.filters()).filter(|filters| !filters.is_empty());
        let filters = filters.map(|filters| format!(" with {filters}")).unwrap_or_default();
        let queue = &selection.queue;
        if !agrees(format!("Delete {letters} of {queue:?}{filters} for good? [y/N]")).await? {
            return Err(Error::other("nothing was deleted"));
        }
    }
    mend(client, Action::Purge, &selection.queue, &listing).await
}

async fn agrees(question: String) -> Result<bool, Error> {
    output::note(question);
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next().transpose());
    let answer = answer.await.map_err(Error::other)?.map_err(Error::other)?.unwrap_or_default();
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

async fn mend(
    client: &Client,
    action: Action,
    queue: &str,
    listing: &Listing,
) -> Result<(), Error> {
    let mut mended = Mended::default();
    client.mend(action, queue, listing.letters(None), &progress_bar(), &mut mended).await?;
    let (first, rest) = action.participle().split_at(1);
    note_count(&(first.to_uppercase() + rest), mended.done.len(), listing, action.among());
    mended.remarks().iter().for_each(output::note);
    Ok(())
}

fn note_count(verb: &str, count: usize, listing: &Listing, among: Among) {
    output::note(format_args!("{verb} {count} of {}.", counted(listing.total, among.noun())));
}
