//! `leasehold try`.

mod database;
mod report;
mod sample;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::value::RawValue;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::{input, output};
use crate::client::Client;
use crate::config::{Config, Period};
use crate::decode::identify;
use crate::error::Error;
use crate::handler::{Handler, HandlerResult, Handlers};
use crate::job::{DeathCause, JobDocument, Keys, Message, Reply};
use crate::telemetry::logs;
use crate::worker::{Member, STOP_GRACE, refuse_own_duplicate, share_out, uncommitted_error, vet};
use database::Claimed;
use report::Report;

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
    /// Print one JSON object: committed, job, document, reply and error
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

async fn try_job(
    arguments: &Arguments,
    client: &Client,
    handlers: &Handlers,
    report: &mut Report,
) -> Result<bool, Error> {
    let (config, (mut document, former)) =
        (client.config(), prepare_call(arguments, client, report)?);
    let of_batch: Vec<_> = document.jobs.iter().map(|job| job.keys.clone()).collect();
    let (job, id, keys) = (document.job.clone(), document.id.clone(), document.keys.clone());
    let settings = &config.jobs[&*job];
    let claimed = match client.database_of(settings) {
        Some(database) => Some(Claimed::issue(database, &mut document, former, config).await?),
        None => None,
    };
    report.document(&document)?;

    let handler = Handler::start(&job, config, handlers)?;
    let mut reply = call(&handler, document, settings.timeout).await;
    handler.shut_down().await;
    if let Some(claimed) = &claimed
        && let Some(done) = claimed.end(&mut reply, settings, config).await?
    {
        return report.reply(&Reply::Done(done)).map(|()| true);
    }
    let reply = reply?;
    report.reply(&reply)?;
    let says_done = matches!(reply, Reply::Done(_));
    if let Some(error) = claimed.as_ref().and_then(|_| uncommitted_error(&reply)) {
        return Err(Error::other(format!(
            "this job would go to the dead letters as uncommitted: {error}"
        )));
    }
    let vetted = match reply {
        Reply::Done(done) if !of_batch.is_empty() => {
            let members: Vec<_> = of_batch
                .iter()
                .map(|keys| Member { keys, can_send_again: false, has_place: false })
                .collect();
            match share_out(done, &members, settings, config) {
                Ok(replies) => return Ok(replies.iter().all(|it| matches!(it, Reply::Done(_)))),
                Err(failure) => *failure,
            }
        }
        reply => refuse_own_duplicate(vet(reply, &keys, settings, config), &job, &[&id], config),
    };
    match vetted {
        Reply::Retry { error, .. } | Reply::TooLarge { error } if says_done => {
            Err(Error::other(format!("this would not be committed: {error}")))
        }
        _ => Ok(says_done),
    }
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
        let mut message = match (&self.message, &self.job, self.payload.get(index)) {
            (Some(file), ..) => sample::read(file, queue)?,
            (None, Some(job), Some(payload)) => {
                let payload = input::json(payload.as_bytes(), "the payload")?;
                client.job(job, &payload)?.as_new_job(None).as_received(queue)
            }
            _ => return Err(Error::invalid("give a job and its payload, or --message")),
        };
        message
            .headers
            .extend(self.headers.iter().map(|(name, value)| (name.clone(), value.as_str().into())));
        message.routing_key = self.routing_key.clone().unwrap_or(message.routing_key);
        let id = self.id.clone().map(|id| if index == 0 { id } else { format!("{id}-{index}") });
        message.properties.message_id = id.or(message.properties.message_id);
        Ok(message)
    }
}

/// The document of the job, or of the batch.
fn prepare_call(
    arguments: &Arguments,
    client: &Client,
    report: &mut Report,
) -> Result<(JobDocument, Vec<String>), Error> {
    let (first, former) = prepare(arguments, 0, client, report)?;
    let (job, count) = (first.job.clone(), arguments.payload.len());
    let batch = client.job_config(&job)?.batch;
    let most = batch.map_or(1, |batch| batch.size);
    if count > most {
        let problem =
            format!("give at most {most} payload(s), as a call of {job} has no more jobs");
        return Err(Error::invalid(problem));
    }
    let mut document = first;
    if batch.is_some() {
        let rest = (1..count).map(|index| prepare(arguments, index, client, report).map(|it| it.0));
        let jobs = [Ok(document)].into_iter().chain(rest).collect::<Result<_, _>>()?;
        document = JobDocument::of_batch(jobs).ok_or_else(|| Error::invalid("give a payload"))?;
    }
    document.state = state_of(&document.keys, &arguments.state)?;
    Ok((document, former))
}

/// The document for the payload at `index`, with no state; and its records under its former names.
fn prepare(
    arguments: &Arguments,
    index: usize,
    client: &Client,
    report: &mut Report,
) -> Result<(JobDocument, Vec<String>), Error> {
    let (config, queue) = (client.config(), arguments.queue(client)?);
    let message = arguments.message(client, queue, index)?;
    let (job, decoded) = identify(config, queue, &message, 0);
    report.job = job.map(str::to_owned);
    if let (Some(job), Some(expected)) = (job, &arguments.job)
        && job != expected
    {
        return Err(Error::other(format!("this message goes to the job {job}, not to {expected}")));
    }
    let dead = |death: DeathCause| {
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
        jobs: Vec::new(),
    };
    Ok((document, decoded.former.into_iter().map(|former| former.record).collect()))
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

async fn call(handler: &Handler, document: JobDocument, limit: Period) -> Result<Reply, Error> {
    let unavailable = || {
        Error::other(
            "the handler cannot be started or reached; a daemon would hold the job until it can",
        )
    };
    timeout(Duration::from_secs(5), handler.ready()).await.map_err(|_| unavailable())?;
    let (stop, stopping) = watch::channel(None);
    let mut call = std::pin::pin!(handler.call(document, stopping));
    let ending = match timeout(*limit, &mut call).await {
        Ok(ending) => ending,
        Err(_) => {
            stop.send_replace(Some(Instant::now() + STOP_GRACE));
            call.await
        }
    };
    match ending {
        HandlerResult::Replied(reply) => Ok(reply),
        HandlerResult::Disconnected { error } => Ok(Reply::Retry { error, after: None }),
        HandlerResult::Unavailable => Err(unavailable()),
        HandlerResult::Stopped { hint: Some(hint) } => {
            Err(Error::other(format!("timed out after {limit}; {hint}")))
        }
        HandlerResult::Stopped { hint: None } | HandlerResult::Abandoned => {
            Err(Error::other(format!("timed out after {limit}")))
        }
    }
}
