//! `leasehold job` finds a job by its id, and says where it is.

use super::letters::progress_bar;
use super::output;
use super::table::{age, clipped, counted};
use crate::client::{
    BlockingJob, Client, FoundCheckpoint, FoundLetter, JobLocation, JobSearchResult, UnsentJob,
    describe_job,
};
use crate::error::Error;
use crate::job::Progress;
use crate::store::FanInProgress;

/// Without `--json`, a line is cut to this many characters, as an error or a result can be long.
const MAX_CHARS: usize = 1000;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The job's name in the config, or just the id of a Celery or Dramatiq task
    job: String,
    /// The job's id, as `enqueue` and `status` print it, or its task's id
    #[arg(allow_hyphen_values = true)]
    id: Option<String>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

/// Prints each place where the job was found, and fails if there is none.
pub(super) async fn run(arguments: Arguments, client: &Client) -> Result<(), Error> {
    let Arguments { job, id, json } = arguments;
    let (job, id) = client.job_and_id(&job, id.as_deref())?;
    let search = client.find_job(job, id, Some(&progress_bar())).await?;
    if json {
        output::json(&search)?;
    } else {
        for location in &search.found {
            output::line(clipped(&describe(location), MAX_CHARS))?;
        }
        if let Some(checkpoint) = &search.checkpoint {
            output::line(clipped(&describe_checkpoint(checkpoint), MAX_CHARS))?;
        }
    }
    for part in &search.unsearched {
        output::note(format_args!("Not searched: {part}."));
    }
    if search.found.is_empty() { Err(Error::other(not_found_message(&search))) } else { Ok(()) }
}

fn not_found_message(JobSearchResult { job, id, remember_ms, .. }: &JobSearchResult) -> String {
    let done = match remember_ms {
        0 => "or be done, as this job has no `remember`".to_owned(),
        _ => format!("or have been done more than {} ago", age(*remember_ms)),
    };
    format!(
        "{} was not seen. It may still be ready in its queue, never have been sent, {done}.",
        describe_job(job, id)
    )
}

fn describe(location: &JobLocation) -> String {
    let at = |letter: &FoundLetter, word| {
        letter.at.as_ref().map(|at| format!("{word} {at}, ")).unwrap_or_default()
    };
    let error = |letter: &FoundLetter| output::collapse_whitespace(&letter.error);
    let (state, detail) = match location {
        JobLocation::Running { replica, attempt, age_ms, progress } => {
            let progress = describe_progress(progress.as_ref());
            ("running", format!("on {replica} for {}, attempt {attempt}{progress}", age(*age_ms)))
        }
        JobLocation::Waiting { replica: Some(replica), age_ms, behind } => {
            let since = age(age_ms.unwrap_or_default());
            ("waiting", format!("on {replica} for {since}, {}", describe_blockers(behind)))
        }
        JobLocation::Waiting { replica: None, behind, .. } => {
            ("waiting", format!("in order, {}", describe_blockers(behind)))
        }
        JobLocation::Unsent(UnsentJob { database, age_ms, error }) => {
            let why = error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
            ("unsent", format!("in the outbox of {database} for {}{why}", age(*age_ms)))
        }
        JobLocation::Delayed(job) => {
            let last = if job.error.is_empty() { "" } else { "; last error: " };
            let next = format!("attempt {} is next ({})", job.attempts + 1, job.reason);
            ("delayed", format!("{}{next}{last}{}", at(job, "until"), error(job)))
        }
        JobLocation::Dead(dead) => {
            let why = format!("{} after {}", dead.reason, counted(dead.attempts.into(), "attempt"));
            ("dead", format!("{}{why}, letter {}: {}", at(dead, "since"), dead.letter, error(dead)))
        }
        JobLocation::Done { at, result } => {
            let at = at.as_ref().map(|at| format!("at {at}, ")).unwrap_or_default();
            ("done", format!("{at}with the result {}", output::on_one_line(result.get())))
        }
        JobLocation::Parent(progress) => ("parent", describe_children(progress)),
        JobLocation::Cancelled { age_ms } => {
            ("cancelled", format!("{} ago, so it is dropped when it arrives", age(*age_ms)))
        }
    };
    format!("{state:9}  {detail}")
}

fn describe_checkpoint(FoundCheckpoint { at, value, progress }: &FoundCheckpoint) -> String {
    let (progress, value) =
        (describe_progress(progress.as_ref()), output::on_one_line(value.get()));
    format!("{:9}  at {at}{progress}, with the checkpoint {value}", "saved")
}

fn describe_progress(progress: Option<&Progress>) -> String {
    progress.map_or_else(String::new, |it| {
        format!(", progress {}", output::collapse_whitespace(&it.to_string()))
    })
}

fn describe_children(
    FanInProgress { children, ended, outcomes, finished: then_has_ended }: &FanInProgress,
) -> String {
    let outcomes = outcomes.iter().map(|(outcome, count)| format!(", {count} {outcome}"));
    let then = match (then_has_ended, ended < children) {
        (true, _) => "has ended",
        (false, true) => "waits for the rest",
        (false, false) => "is enqueued, running or dead",
    };
    let outcomes: String = outcomes.collect();
    format!("{ended} of {children} children have ended{outcomes}; its `then` job {then}")
}

fn describe_blockers(behind: &[BlockingJob]) -> String {
    if behind.is_empty() {
        return "for a slot, its rate or its handler".to_owned();
    }
    let phrases = behind.iter().map(|BlockingJob { key, job, id, halted }| {
        format!("for {key:?} behind {job} {id:?}{}", if *halted { ", which is dead" } else { "" })
    });
    phrases.collect::<Vec<_>>().join(", and ")
}
