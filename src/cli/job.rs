//! `leasehold job`.

use super::letters::progress_bar;
use super::output;
use super::table::{age, clipped, counted};
use crate::client::{Blocker, Client, Lying, Sighting, Whereabouts};
use crate::error::Error;
use crate::store::Progress;

/// Characters of an error or a result that are shown without `--json`.
const SHOWN: usize = 1000;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The job's name in the config
    job: String,
    /// Its id, as `enqueue` and `status` print it
    #[arg(allow_hyphen_values = true)]
    id: String,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

/// Fails if the job was not seen.
pub(super) async fn run(
    Arguments { job, id, json }: Arguments,
    client: &Client,
) -> Result<(), Error> {
    let seen = client.find_job(&job, &id, Some(&progress_bar())).await?;
    if json {
        output::json(&seen)?;
    } else {
        seen.found
            .iter()
            .try_for_each(|sighting| output::line(clipped(&describe(sighting), SHOWN)))?;
    }
    seen.unsearched.iter().for_each(|part| output::note(format_args!("Not searched: {part}.")));
    if seen.found.is_empty() { Err(Error::other(not_seen(&seen))) } else { Ok(()) }
}

fn not_seen(Whereabouts { job, id, remember_ms, .. }: &Whereabouts) -> String {
    let done = match remember_ms {
        0 => "or be done, as this job has no `remember`".to_owned(),
        _ => format!("or have been done more than {} ago", age(*remember_ms)),
    };
    format!(
        "{job} {id:?} was not seen. It may still be ready in its queue, never have been sent, {done}."
    )
}

fn describe(sighting: &Sighting) -> String {
    let at = |letter: &Lying, word| {
        letter.at.as_ref().map(|at| format!("{word} {at}, ")).unwrap_or_default()
    };
    let error = |letter: &Lying| letter.error.split_whitespace().collect::<Vec<_>>().join(" ");
    let (state, detail) = match sighting {
        Sighting::Running { replica, attempt, age_ms } => {
            ("running", format!("on {replica} for {}, attempt {attempt}", age(*age_ms)))
        }
        Sighting::Waiting { replica: Some(replica), age_ms, behind } => {
            let since = age(age_ms.unwrap_or_default());
            ("waiting", format!("on {replica} for {since}, {}", blockers(behind)))
        }
        Sighting::Waiting { behind, .. } => ("waiting", format!("in order, {}", blockers(behind))),
        Sighting::Delayed(job) => {
            let last = if job.error.is_empty() { "" } else { "; last error: " };
            let next = format!("attempt {} is next ({})", job.attempts + 1, job.reason);
            ("delayed", format!("{}{next}{last}{}", at(job, "until"), error(job)))
        }
        Sighting::Dead(dead) => {
            let why = format!("{} after {}", dead.reason, counted(dead.attempts.into(), "attempt"));
            ("dead", format!("{}{why}, letter {}: {}", at(dead, "since"), dead.letter, error(dead)))
        }
        Sighting::Done { at, result } => {
            let at = at.as_ref().map(|at| format!("at {at}, ")).unwrap_or_default();
            ("done", format!("{at}with the result {}", output::on_one_line(result.get())))
        }
        Sighting::Parent(progress) => ("parent", describe_children(progress)),
        Sighting::Cancelled { age_ms } => {
            ("cancelled", format!("{} ago, so it is dropped when it arrives", age(*age_ms)))
        }
    };
    format!("{state:9}  {detail}")
}

fn describe_children(Progress { children, ended, outcomes, finished }: &Progress) -> String {
    let outcomes = outcomes.iter().map(|(outcome, count)| format!(", {count} {outcome}"));
    let then = match (finished, ended < children) {
        (true, _) => "has ended",
        (false, true) => "waits for the rest",
        (false, false) => "is enqueued, running or dead",
    };
    let outcomes: String = outcomes.collect();
    format!("{ended} of {children} children have ended{outcomes}; its `then` job {then}")
}

fn blockers(behind: &[Blocker]) -> String {
    if behind.is_empty() {
        return "for a slot, its rate or its handler".to_owned();
    }
    let each = behind.iter().map(|Blocker { key, job, id, halted }| {
        format!("for {key:?} behind {job} {id:?}{}", if *halted { ", which is dead" } else { "" })
    });
    each.collect::<Vec<_>>().join(", and ")
}
