//! `leasehold dead`.

use std::io::IsTerminal;
use std::ops::ControlFlow;

use base64::prelude::{BASE64_STANDARD, Engine};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::value::RawValue;

use super::output;
use super::table::{clipped, counted};
use crate::broker::DeadLetter;
use crate::client::{Client, Obituary, Pass, Progress, Selection};
use crate::config::Rate;
use crate::error::Error;

/// Characters of a payload, or of a line of an error, that are shown without `--json`.
const SHOWN: usize = 1000;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show dead letters, oldest first, and leave them where they are
    List {
        #[command(flatten)]
        filters: Filters,
        /// Print JSON Lines, with whole payloads, headers and properties
        #[arg(long)]
        json: bool,
    },
    /// Send dead letters back to their queue, as attempt 1
    Replay {
        #[command(flatten)]
        filters: Filters,
        /// Go no faster than this, such as 10/s or 600/m
        #[arg(long)]
        rate: Option<Rate>,
    },
    /// Delete dead letters for good
    Purge {
        #[command(flatten)]
        filters: Filters,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(clap::Args)]
pub(super) struct Filters {
    /// The work queue, without ".dead"
    queue: String,
    /// Only this job's
    #[arg(long)]
    job: Option<String>,
    /// Only those that died so: rejected, exhausted, unrouted, template, too_large, crashed, or a
    /// reason of RabbitMQ's such as delivery_limit
    #[arg(long)]
    reason: Option<String>,
    /// Only those with this job id
    #[arg(long)]
    id: Option<String>,
    /// Only the oldest so many that match
    #[arg(long, value_name = "COUNT")]
    limit: Option<u64>,
}

impl From<Filters> for Selection {
    fn from(Filters { queue, job, reason, id, limit }: Filters) -> Self {
        Self { queue, job, reason, id, limit, fingerprint: None }
    }
}

pub(super) async fn run(command: Command, client: &Client) -> Result<(), Error> {
    match command {
        Command::List { filters, json } => list(client, &filters.into(), json).await,
        Command::Replay { filters, rate } => {
            let selection = filters.into();
            let pass = with_bar(client.dead_letters(&selection).await?)?;
            summarize("Replayed", pass.replay(rate).await?);
            Ok(())
        }
        Command::Purge { filters, yes } => purge(client, filters.into(), yes).await,
    }
}

async fn list(client: &Client, selection: &Selection, json: bool) -> Result<(), Error> {
    let print = if json { print_json } else { print_text };
    let mut printed = Ok(());
    let reader = |letter| {
        printed = print(&letter);
        if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    let progress = client.dead_letters(selection).await?.list(reader).await?;
    if !json {
        summarize("Listed", progress);
    }
    printed
}

fn print_json(letter: &DeadLetter) -> Result<(), Error> {
    #[derive(Serialize)]
    struct Line<'a> {
        #[serde(flatten)]
        obituary: Obituary<'a>,
        payload: Option<&'a RawValue>,
        #[serde(skip_serializing_if = "Option::is_none")]
        body_base64: Option<String>,
    }

    let payload = letter.message().payload();
    let body_base64 = payload.is_none().then(|| BASE64_STANDARD.encode(&letter.message().body));
    output::json(&Line { obituary: letter.into(), payload, body_base64 })
}

fn print_text(letter: &DeadLetter) -> Result<(), Error> {
    let [died_at, job, id] = [&letter.died_at, &letter.job, &letter.id]
        .map(|text| clipped(text.as_deref().unwrap_or("-"), SHOWN));
    let (reason, attempts) =
        (clipped(&letter.reason, SHOWN), counted(letter.attempts.into(), "attempt"));
    let error: Vec<_> = letter.error.lines().map(|line| clipped(line, SHOWN)).collect();
    let (kind, body) = match letter.message().payload() {
        Some(payload) => ("payload", payload.get().replace(['\n', '\r', '\t'], " ").into()),
        None => ("body", String::from_utf8_lossy(&letter.message().body)),
    };
    output::line(format_args!("{died_at}  {job}  {id}  {reason}, {attempts}"))?;
    output::line(format_args!("  error    {}", error.join("\n           ")))?;
    output::line(format_args!("  {kind:7}  {}\n", clipped(&body, SHOWN)))
}

async fn purge(client: &Client, mut selection: Selection, yes: bool) -> Result<(), Error> {
    if !yes {
        if !std::io::stdin().is_terminal() {
            return Err(Error::invalid("there is no terminal to ask on; add --yes to delete them"));
        }
        let found = with_bar(client.dead_letters(&selection).await?)?.count().await?;
        let letters = counted(found.selected, "dead letter");
        let question = format!("Delete {letters} of {:?} for good? [y/N]", selection.queue);
        if found.selected > 0 && !agrees(question).await? {
            return Err(Error::other("nothing was deleted"));
        }
        // Those that died while we asked were not agreed to.
        selection.limit = Some(found.selected);
    }
    summarize("Deleted", with_bar(client.dead_letters(&selection).await?)?.purge().await?);
    Ok(())
}

async fn agrees(question: String) -> Result<bool, Error> {
    output::note(question);
    let answer = tokio::task::spawn_blocking(|| std::io::stdin().lines().next().transpose());
    let answer = answer.await.map_err(Error::other)?.map_err(Error::other)?.unwrap_or_default();
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

/// The bar shows only on a terminal, and is gone when the pass ends.
fn with_bar(pass: Pass<'_>) -> Result<Pass<'_>, Error> {
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len}, {eta} left");
    let bar = ProgressBar::no_length()
        .with_style(style.map_err(Error::other)?)
        .with_finish(ProgressFinish::AndClear);
    Ok(pass.observed(move |progress| {
        bar.set_length(progress.total);
        bar.set_position(progress.examined);
    }))
}

fn summarize(verb: &str, Progress { selected, total, .. }: Progress) {
    output::note(format_args!("{verb} {selected} of {}.", counted(total, "dead letter")));
}
