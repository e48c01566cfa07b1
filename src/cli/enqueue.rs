//! `leasehold enqueue` publishes one job, or one for each line of standard input.

use std::io::IsTerminal;
use std::time::{Duration, SystemTime};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::{input, output};
use crate::client::{Client, Submission};
use crate::config::{Period, parse_time};
use crate::error::{Error, ErrorKind};

/// At most this many lines are published before their confirms are awaited.
const BATCH_LINES: usize = 1000;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The job's name in the config
    job: String,
    /// JSON; without it, each line of standard input is one job's
    #[arg(allow_negative_numbers = true)]
    payload: Option<String>,
    /// The message id; by default, a random one
    #[arg(long, requires = "payload")]
    id: Option<String>,
    /// Start no sooner than this, such as 30s or "1h 30m"; at most 30 days
    #[arg(long)]
    delay: Option<Period>,
    /// Start no sooner than this time, in RFC 3339 or Unix seconds; at most 30 days away
    #[arg(long, value_name = "TIME", value_parser = parse_time, conflicts_with = "delay")]
    at: Option<SystemTime>,
    /// A header of each message; may be repeated
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = input::header)]
    headers: Vec<(String, String)>,
    /// Wait for the job, and print its result in place of its id
    #[arg(long)]
    wait: bool,
    /// Stop waiting after this long; the job goes on
    #[arg(long, requires = "wait")]
    timeout: Option<Period>,
}

pub(super) async fn run(arguments: Arguments, client: &Client) -> Result<(), Error> {
    // This refuses an unknown job before any input is read.
    client.job_config(&arguments.job)?;
    let Some(payload) = &arguments.payload else { return enqueue_stdin(&arguments, client).await };
    let submission =
        arguments.submission(client, &input::json(payload.as_bytes(), "the payload")?)?;
    if arguments.wait {
        arguments.wait_for(submission).await
    } else {
        output::line(output::printable(&submission.enqueue().await?))
    }
}

impl Arguments {
    fn submission<'a>(
        &'a self,
        client: &'a Client,
        payload: &RawValue,
    ) -> Result<Submission<'a>, Error> {
        let mut submission = client.job(&self.job, payload)?.delay(*self.delay.unwrap_or_default());
        if let Some(time) = self.at {
            submission = submission.at(time);
        }
        if let Some(id) = &self.id {
            submission = submission.id(id);
        }
        if let Ok(traceparent) = std::env::var("TRACEPARENT") {
            submission = submission.traceparent(traceparent);
        }
        for (name, value) in &self.headers {
            submission = submission.header(name, value);
        }
        Ok(submission)
    }

    async fn wait_for(&self, submission: Submission<'_>) -> Result<(), Error> {
        let id = submission.checked_id()?;
        let message =
            format!("timed out waiting; later, run: leasehold result {} {id:?}", self.job);
        let timed_out = |_| Error::new(ErrorKind::TimedOut, message);
        let time_limit = self.timeout.map_or(Duration::MAX, |timeout| *timeout);
        let result: Box<RawValue> =
            timeout(time_limit, submission.wait()).await.map_err(timed_out)??;
        output::json_line(result.get())
    }
}

/// Enqueues a job for each line. At a bad line it stops, with only the earlier lines enqueued.
async fn enqueue_stdin(arguments: &Arguments, client: &Client) -> Result<(), Error> {
    if std::io::stdin().is_terminal() {
        output::note("Type one JSON payload a line, then Ctrl-D.");
    }
    let style = ProgressStyle::with_template("{spinner} {human_pos} enqueued, {per_sec}")
        .map_err(Error::other)?;
    let progress = ProgressBar::new_spinner().with_style(style);
    let max_length = client.config().bounds.body.0;
    let mut lines = input::lines(std::io::stdin(), max_length, "bounds.body", BATCH_LINES);
    let mut batch = Vec::new();
    while lines.recv_many(&mut batch, if arguments.wait { 1 } else { BATCH_LINES }).await > 0 {
        let first = batch[0].0;
        let (mut ids, mut submissions) = (Vec::new(), Vec::new());
        let checked = batch.drain(..).try_for_each(|(number, line)| {
            let at_line = |error: Error| Error::invalid(format!("line {number}: {error}"));
            let payload = input::json(&line.map_err(at_line)?, format_args!("line {number}"))?;
            let submission = arguments.submission(client, &payload)?;
            ids.push(submission.checked_id().map_err(at_line)?);
            submissions.push(submission);
            Ok(())
        });

        if let Some(submission) = submissions.pop_if(|_| arguments.wait) {
            arguments.wait_for(submission).await?;
        } else if !submissions.is_empty() {
            client.publish(&submissions).await.map_err(|error| {
                let message = format!(
                    "{error}\nThe lines before line {first} are enqueued; up to {BATCH_LINES} more may be."
                );
                Error::new(error.kind(), message)
            })?;
            if !std::io::stdout().is_terminal() {
                let ids: Vec<_> = ids.iter().map(|id| output::printable(id)).collect();
                output::line(ids.join("\n"))?;
            }
        }
        progress.inc(ids.len() as u64);
        checked.map_err(|error: Error| {
            Error::invalid(format!(
                "{error}\nThe {} job(s) before that line are enqueued, and none from it on.",
                progress.position()
            ))
        })?;
    }
    progress.finish_and_clear();
    output::note(format_args!("Enqueued {} job(s).", progress.position()));
    Ok(())
}
