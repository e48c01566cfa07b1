//! `leasehold try`.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Serialize;
use serde_json::value::RawValue;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::{input, output};
use crate::client::Client;
use crate::config::{Config, Period};
use crate::error::Error;
use crate::handler::{Ending, Handler, Handlers, encode_document};
use crate::job::{Document, Fields, Keys, Reply};
use crate::telemetry::logs;
use crate::worker::{STOP_GRACE, decode, vet};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The job's name in the config
    job: String,
    /// JSON
    #[arg(allow_negative_numbers = true)]
    payload: String,
    /// The keys' state, as a JSON object; a key left out is null
    #[arg(long, default_value = "{}", value_name = "JSON")]
    state: String,
    /// A header of the message; may be repeated
    #[arg(long = "header", value_name = "NAME=VALUE")]
    headers: Vec<String>,
}

/// Exits with 0 only if the job would be committed.
pub(super) async fn run(
    arguments: Arguments,
    config: Config,
    handlers: &Handlers,
) -> Result<ExitCode, Error> {
    logs::start(config.log.level, config.log.format);
    let client = Client::new(config);
    let (config, document) = (client.config(), prepare(&arguments, &client)?);
    let keys = document.keys.clone();
    output::json_line(&format!("keys:  {}", serde_json::to_string(&keys).map_err(Error::other)?))?;
    output::json_line(&format!(
        "job:   {}",
        String::from_utf8_lossy(&encode_document(&document, 1))
    ))?;

    let handler = Handler::start(&arguments.job, config, handlers)?;
    let reply = call(&handler, document, config.jobs[&arguments.job].timeout).await;
    handler.shut_down().await;
    let reply = reply?;
    output::json_line(&format!("reply: {}", describe(&reply)?))?;
    let says_done = matches!(reply, Reply::Done(_));
    match vet(reply, &keys, config) {
        Reply::Done(_) => Ok(ExitCode::SUCCESS),
        Reply::Retry { error, .. } | Reply::TooLarge { error } if says_done => {
            Err(Error::other(format!("this would not be committed: {error}")))
        }
        _ => Ok(ExitCode::FAILURE),
    }
}

fn prepare(arguments: &Arguments, client: &Client) -> Result<Document, Error> {
    let settings = client.job_config(&arguments.job)?;
    let submission =
        client.job(&arguments.job, &input::json(arguments.payload.as_bytes(), "the payload")?)?;
    let mut message = submission.as_new_job(None).as_received(&settings.queue);
    for header in &arguments.headers {
        let (name, value) =
            header.split_once('=').ok_or_else(|| Error::invalid("write --header as NAME=VALUE"))?;
        message.headers.insert(name.to_owned(), value.into());
    }
    let dead = |death: crate::job::Death| {
        Error::invalid(format!("this job would go to the dead letters: {}", death.error))
    };
    let decoded =
        decode(client.config(), &arguments.job, &message, &Fields::new(&message)).map_err(dead)?;
    let now = SystemTime::now();
    let fence = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
    Ok(Document {
        job: arguments.job.as_str().into(),
        id: decoded.id,
        attempt: 1,
        fence: (!decoded.keys.is_empty()).then_some(fence),
        message: message.into(),
        state: state_of(&decoded.keys, &arguments.state)?,
        keys: decoded.keys,
        deadline: now + *settings.timeout,
        traceparent: None,
    })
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

async fn call(handler: &Handler, document: Document, limit: Period) -> Result<Reply, Error> {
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
        Ending::Replied(reply) => Ok(reply),
        Ending::Unavailable => Err(unavailable()),
        Ending::Stopped { hint: Some(hint) } => {
            Err(Error::other(format!("timed out after {limit}; {hint}")))
        }
        Ending::Stopped { hint: None } | Ending::Abandoned => {
            Err(Error::other(format!("timed out after {limit}")))
        }
    }
}

/// The reply as a handler would write it.
fn describe(reply: &Reply) -> Result<String, Error> {
    #[derive(Serialize)]
    struct Next<'a> {
        job: &'a str,
        payload: &'a RawValue,
        delay: Period,
    }
    #[derive(Serialize)]
    #[serde(tag = "outcome", rename_all = "lowercase")]
    enum Shown<'a> {
        Done {
            state: &'a BTreeMap<String, Box<RawValue>>,
            result: Option<&'a RawValue>,
            enqueue: Vec<Next<'a>>,
        },
        Retry {
            error: &'a str,
            after: Option<Period>,
        },
        Reject {
            error: &'a str,
        },
    }

    let shown = match reply {
        Reply::Done(done) => {
            let enqueue = done.enqueue.iter().map(|next| Next {
                job: &next.job,
                payload: &next.payload,
                delay: Period(next.delay()),
            });
            Shown::Done {
                state: &done.state,
                result: done.result.as_deref(),
                enqueue: enqueue.collect(),
            }
        }
        Reply::Retry { error, after } => Shown::Retry { error, after: after.map(Period) },
        Reply::Reject { error } | Reply::TooLarge { error } => Shown::Reject { error },
    };
    serde_json::to_string(&shown).map_err(Error::other)
}
