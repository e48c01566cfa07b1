//! `leasehold try` runs one job's handler with no broker and no Redis, and says what a daemon would make
//! of its reply. It asks the same code as the daemon for that. A job that has a database really commits there.

mod database;
mod report;
mod sample;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::slice;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::value::RawValue;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::{input, output};
use crate::client::{Client, Submission};
use crate::config::{Config, Period};
use crate::decode::route_and_decode;
use crate::error::Error;
use crate::handler::{Handler, HandlerResult, Handlers, STOP_GRACE};
use crate::job::{
    DeathReason, Done, EachJob, FailureCause, JobDocument, Keys, Message, Reply, StopReason,
};
use crate::store::Outputs;
use crate::telemetry::logs;
use crate::worker::{
    Attempts, CallEnd, CalledJob, CalledJobs, Interruption, Outcome, RerunCause, outcomes_of_call,
    validate_checkpoint,
};
use database::IssuedClaim;
use report::Report;

const HANDLER_START_TIMEOUT: Duration = Duration::from_secs(5);
/// The start of a job's timeout can move while the job runs, so its end is looked for this often.
const TIMEOUT_POLL: Duration = Duration::from_millis(25);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The job's name in the config; with --message, the job that should take it
    #[arg(required_unless_present = "message")]
    job: Option<String>,
    /// JSON; for a job with `batch`, one for each job of the batch
    #[arg(allow_negative_numbers = true, required_unless_present = "message")]
    payload: Vec<String>,
    /// A whole message, which is routed as a daemon would: JSON with `payload` or `body_base64`, and
    /// any of `headers`, `properties` and `routing_key`; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "payload")]
    message: Option<PathBuf>,
    /// The queue that the message arrives on; by default the job's, or the only one
    #[arg(long, requires = "message", conflicts_with = "payload")]
    queue: Option<String>,
    /// The keys' state, as a JSON object; a key left out is null
    #[arg(long, default_value = "{}", value_name = "JSON")]
    state: String,
    /// For a `then` job, how its children have ended: a JSON array with `id`, `outcome` and `result`
    #[arg(long, value_name = "JSON")]
    children: Option<String>,
    /// The checkpoint that the handler is told an earlier run has saved
    #[arg(long, value_name = "JSON", allow_negative_numbers = true)]
    checkpoint: Option<String>,
    /// A header of the message; may be repeated
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = input::header)]
    headers: Vec<(String, String)>,
    /// The message's routing key; by default, the queue's name
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
    /// The message id
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// The attempt that the handler is told it is
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: u32,
    /// Print one JSON object: committed, job, document, reply, checkpoint and error
    #[arg(long)]
    json: bool,
}

/// Exits with 0 only if the job would be committed.
pub(super) async fn run(
    arguments: Arguments,
    config: Config,
    handlers: &Handlers,
) -> Result<ExitCode, Error> {
    logs::start(config.log.level, config.log.format);
    let mut report = Report::new(arguments.json);
    let committed = try_job(&arguments, &Client::new(config), handlers, &mut report).await;
    report.finish(&committed)?;
    Ok(if committed? { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns whether the job, or every job of the batch, would be committed.
async fn try_job(
    arguments: &Arguments,
    client: &Client,
    handlers: &Handlers,
    report: &mut Report,
) -> Result<bool, Error> {
    let config = client.config();
    let (mut document, former_records) = prepare_call(arguments, client, report)?;
    let name = document.job.clone();
    let settings = &config.jobs[&*name];
    let jobs = if settings.batch.is_some() { &document.jobs } else { slice::from_ref(&document) };
    let jobs: Vec<_> = jobs.iter().map(|job| (job.id.clone(), job.keys.clone())).collect();
    let claim = match client.database_of(settings) {
        Some(database) => {
            Some(IssuedClaim::issue(database, &mut document, former_records, config).await?)
        }
        None => None,
    };
    report.document(&document)?;

    let handler = Handler::start(&name, config, handlers)?;
    let status = document.status.clone();
    let (result, interruption) = call(&handler, document, settings.timeout).await;
    handler.shut_down().await;
    let mut failure = None;
    if let Some(checkpoint) = status.take_new_checkpoint() {
        report.checkpoint(&checkpoint)?;
        // Only real messages can tell whether the producer gives them ids.
        let (has_lease, has_id) = (settings.needs_redis(), true);
        failure = validate_checkpoint(&checkpoint, settings, has_lease, has_id).err();
    }
    // A daemon lets a job that is done within a moment pass, but a trial is there to find the mistake.
    let result = failure.map_or(result, |failure| HandlerResult::Replied(*failure));
    let mut end = CallEnd { result, interruption, claims: Vec::new() };
    if let Some(claim) = &claim {
        end.claims = claim.revoke(&end, settings).await?;
    }
    // What the handler has committed in its database outranks its reply, so it is shown instead.
    let has_committed = end.has_committed();
    let says_done = matches!(end.result, HandlerResult::Replied(Reply::Done(_)));
    let has_shown_reply = !has_committed && show_reply(&end.result, report)?;

    // The job counts as on its first delivery, with no place in an ordered queue, and with no record or receipt
    // from which a redelivery could send its outputs again.
    let attempts = Attempts { spent: 0, unrouted: 0, allowed: settings.retry.attempts };
    let members = jobs.iter().map(|(id, keys)| CalledJob {
        id,
        keys,
        attempts,
        defer_replies: 0,
        is_cancelled: false,
        can_send_again: false,
        has_place: false,
    });
    let call = CalledJobs { name: &name, settings, config, members: members.collect() };
    let outcomes = outcomes_of_call(end, &call);
    let are_all_done = outcomes.iter().all(|outcome| matches!(outcome, Outcome::Done(_)));
    let has_done_job = outcomes.iter().any(|outcome| matches!(outcome, Outcome::Done(_)));
    if has_committed && (has_done_job || settings.batch.is_some()) {
        report.reply(&Reply::Done(committed_reply(outcomes, settings.batch.is_some())?))?;
        return Ok(are_all_done);
    }
    let error = match outcomes.into_iter().next() {
        // The handler has answered `done` without committing in its database.
        Some(Outcome::Dead { cause, .. }) if cause.reason == DeathReason::Uncommitted => {
            let problem = "this job would go to the dead letters as uncommitted";
            return Err(Error::other(format!("{problem}: {}", cause.error)));
        }
        // The call has failed as a whole, so the error is that of no single job.
        Some(Outcome::RerunInReplica(RerunCause::BatchFailed(error))) => error,
        Some(Outcome::Retried { cause, .. } | Outcome::Dead { cause, .. }) if jobs.len() == 1 => {
            cause.error
        }
        _ => return Ok(are_all_done),
    };
    match (has_shown_reply, says_done) {
        (true, true) => Err(Error::other(format!("this would not be committed: {error}"))),
        // The reply that was shown has the error.
        (true, false) => Ok(false),
        (false, _) => Err(Error::other(error)),
    }
}

/// Puts the outcomes of jobs that have committed in their database together, as the reply that would have had them.
fn committed_reply(
    outcomes: impl IntoIterator<Item = Outcome>,
    is_batch: bool,
) -> Result<Done, Error> {
    let (mut done, mut results, mut failed) = (Done::new(), Vec::new(), Vec::new());
    for (index, outcome) in outcomes.into_iter().enumerate() {
        results.push(outcome.outputs().map_or(RawValue::NULL, Outputs::result).to_owned());
        match outcome {
            Outcome::Done(success) => {
                if let Some(error) = success.contradiction {
                    return Err(Error::other(format!("the job at index {index}: {error}")));
                }
                let Outputs { result, enqueue, publish, then, .. } = success.outputs;
                done.result = result.filter(|_| !is_batch);
                done.enqueue.extend(enqueue);
                done.publish.extend(publish);
                done.then = done.then.or(then);
            }
            Outcome::Retried { cause, after } => {
                failed.push((index, Reply::Retry { error: cause.error, after }));
            }
            Outcome::Dead { cause, .. } => failed.push((index, Reply::reject(cause.error))),
            _ => failed.push((index, Reply::Defer { after: None })),
        }
    }
    done.each = is_batch.then(|| EachJob { failed, results: Some(results) }.into());
    Ok(done)
}

/// Returns false if the handler was stopped before it replied.
fn show_reply(result: &HandlerResult, report: &mut Report) -> Result<bool, Error> {
    match result {
        HandlerResult::Replied(reply) => report.reply(reply)?,
        HandlerResult::Disconnected { error } => {
            report.reply(&Reply::Retry { error: error.clone(), after: None })?;
        }
        HandlerResult::TimedOut { error } => report.reply(&Reply::reject(error.clone()))?,
        HandlerResult::Unavailable => {
            return Err(Error::other(
                "the handler cannot be started or reached; a daemon would hold the job until it can",
            ));
        }
        HandlerResult::Stopped { .. } | HandlerResult::Abandoned => return Ok(false),
    }
    Ok(true)
}

impl Arguments {
    fn queue<'a>(&'a self, client: &'a Client) -> Result<&'a str, Error> {
        client.config().require_jobs()?;
        let of_job = self.job.as_ref().map(|job| client.job_config(job)).transpose()?;
        let queues: Vec<_> = client.config().work_queues().map(|(name, _)| name.as_str()).collect();
        match (self.queue.as_ref().or(of_job.map(|job| &job.queue)), queues.as_slice()) {
            (Some(queue), _) if queues.contains(&queue.as_str()) => Ok(queue),
            (None, [only]) => Ok(only),
            _ => Err(Error::invalid(format!("give --queue, as one of: {}", queues.join(", ")))),
        }
    }

    fn message(&self, client: &Client, queue: &str, index: usize) -> Result<Message, Error> {
        let id = self.id.clone().map(|id| if index == 0 { id } else { format!("{id}-{index}") });
        let mut message = match (&self.message, &self.job, self.payload.get(index)) {
            (Some(file), ..) => sample::read(file, queue)?,
            (None, Some(job), Some(payload)) => {
                let payload = input::json(payload.as_bytes(), "the payload")?;
                // A task's message depends on the id and the headers.
                let mut submission = id.iter().fold(client.job(job, &payload)?, Submission::id);
                for (name, value) in &self.headers {
                    submission = submission.header(name, value);
                }
                submission.check_task()?;
                // This builds the message that a client would publish, as a replica would receive it.
                submission.as_new_job().as_received(queue)
            }
            _ => return Err(Error::invalid("give a job and its payload, or --message")),
        };
        message
            .headers
            .extend(self.headers.iter().map(|(name, value)| (name.clone(), value.as_str().into())));
        message.routing_key = self.routing_key.clone().unwrap_or(message.routing_key);
        message.properties.message_id = id.or(message.properties.message_id);
        Ok(message)
    }
}

/// Returns the document of the job or of the batch, and each job's records under its former names.
fn prepare_call(
    arguments: &Arguments,
    client: &Client,
    report: &mut Report,
) -> Result<(JobDocument, Vec<Vec<String>>), Error> {
    let (first, former) = prepare(arguments, 0, client, report)?;
    let (job, count) = (first.job.clone(), arguments.payload.len());
    let batch = client.job_config(&job)?.batch;
    let most = batch.map_or(1, |batch| batch.size);
    if count > most {
        let problem =
            format!("give at most {most} payload(s), as a call of {job} has no more jobs");
        return Err(Error::invalid(problem));
    }
    let (mut document, mut former) = (first, vec![former]);
    if batch.is_some() {
        let rest = (1..count).map(|index| prepare(arguments, index, client, report));
        let (rest, of_rest): (Vec<_>, Vec<_>) = rest.collect::<Result<_, _>>()?;
        former.extend(of_rest);
        let jobs = [document].into_iter().chain(rest).collect();
        document = JobDocument::of_batch(jobs).ok_or_else(|| Error::invalid("give a payload"))?;
    }
    document.state = state_of(&document.keys, &arguments.state)?;
    Ok((document, former))
}

/// As `prepare_call`, for the payload at `index` alone. Its document has no state yet.
fn prepare(
    arguments: &Arguments,
    index: usize,
    client: &Client,
    report: &mut Report,
) -> Result<(JobDocument, Vec<String>), Error> {
    let (config, queue) = (client.config(), arguments.queue(client)?);
    let message = arguments.message(client, queue, index)?;
    // The message was never on the wire, so its headers have no size there.
    let header_bytes = 0;
    let (job, decoded) = route_and_decode(config, queue, &message, header_bytes);
    report.job = job.map(str::to_owned);
    if let (Some(job), Some(expected)) = (job, &arguments.job)
        && job != expected
    {
        return Err(Error::other(format!("this message goes to the job {job}, not to {expected}")));
    }
    let dead = |death: FailureCause| {
        Error::invalid(format!("this job would go to the dead letters: {}", death.error))
    };
    let (job, decoded, now) = (job.unwrap_or_default(), decoded.map_err(dead)?, SystemTime::now());
    let start = decoded.timing.run_at.map_or(now, |run_at| run_at.max(now));
    decoded.timing.check_expiry(start).map_err(dead)?;
    if start > now {
        output::note(format_args!(
            "A daemon would hold this job until {}.",
            humantime::format_rfc3339_seconds(start)
        ));
    }
    let children = arguments.children.as_ref().map(|it| input::json(it.as_bytes(), "--children"));
    let checkpoint =
        arguments.checkpoint.as_ref().map(|it| input::json(it.as_bytes(), "--checkpoint"));
    // A real fence follows Redis's clock in microseconds, so this one looks like it.
    let fence = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
    let document = JobDocument {
        queue: queue.into(),
        job: job.into(),
        id: decoded.id,
        has_own_id: client.job_config(job)?.id.is_some(),
        attempt: arguments.attempt,
        fence: (!decoded.keys.is_empty()).then_some(fence),
        claim: None,
        message: message.into(),
        state: Vec::new(),
        keys: decoded.keys,
        deadline: now + *client.job_config(job)?.timeout,
        traceparent: None,
        children: children.transpose()?.map(Into::into),
        checkpoint: checkpoint.transpose()?.map(Into::into),
        status: Arc::default(),
        jobs: Vec::new(),
    };
    let former_records = decoded.former_identities.into_iter().map(|former| former.record_to_write);
    Ok((document, former_records.collect()))
}

fn state_of(keys: &Keys, given: &str) -> Result<Vec<Box<RawValue>>, Error> {
    let mut given: BTreeMap<String, Box<RawValue>> =
        serde_json::from_str(given).map_err(|cause| {
            Error::invalid(format!("--state must be a JSON object of keys and values: {cause}"))
        })?;
    let state = keys
        .iter()
        .map(|key| given.remove(key).unwrap_or_else(|| RawValue::NULL.to_owned()))
        .collect();
    for key in given.keys() {
        output::note(format_args!(
            "{key:?} is not one of this job's keys, so the handler does not see it."
        ));
    }
    Ok(state)
}

/// Calls the handler, and stops it if it takes longer than `limit`.
async fn call(
    handler: &Handler,
    document: JobDocument,
    limit: Period,
) -> (HandlerResult, Option<Interruption>) {
    if timeout(HANDLER_START_TIMEOUT, handler.ready()).await.is_err() {
        return (HandlerResult::Unavailable, None);
    }
    let (status, started) = (document.status.clone(), Instant::now());
    let (stop, stopping) = watch::channel(None);
    let mut call = std::pin::pin!(handler.call(document, stopping));
    while !status.has_timed_out(started, *limit, Instant::now()) {
        if let Ok(result) = timeout(TIMEOUT_POLL, &mut call).await {
            return (result, None);
        }
    }
    status.set_stop_reason(StopReason::Timeout);
    stop.send_replace(Some(Instant::now() + STOP_GRACE));
    (call.await, Some(Interruption::Timeout(limit)))
}
