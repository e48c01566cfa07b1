//! What one job means for others: its debounce, its fan-in and its `on_dead` hook. It only builds data.

use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;
use serde_json::value::RawValue;

use super::fate::Fate;
use crate::broker::shorten;
use crate::config::Config;
use crate::job::{Death, FanIn, Message, digest};
use crate::store::{Claim, Debounced, NewFanIn, ThenJob, record_name};

/// Errors are cut to this for a fan-in, which may have thousands.
const CHILD_ERROR: usize = 1024;
const HOOK_ERROR: usize = 8 * 1024;
/// A finished fan-in's counts are shown for at least this long.
const SHOWN_FOR: Duration = Duration::from_secs(3600);

/// `None` if the config lacks either job, or `then` has no id yet.
pub(super) fn new_fan_in(
    config: &Config,
    (parent, parent_id): (&str, &str),
    fan_in: &FanIn,
    children: usize,
) -> Option<NewFanIn> {
    let (settings, job) = (config.jobs.get(parent)?, &fan_in.job);
    let then = ThenJob {
        queue: config.job_called(&job.job)?.1.queue.clone(),
        job: job.job.clone(),
        id: job.id.clone()?,
        payload: job.payload.clone(),
        delay_ms: job.delay_ms,
    };
    let parent = record_name(&settings.queue, parent, parent_id, None);
    Some(NewFanIn { children, then, parent, keep: settings.remember().max(SHOWN_FOR) })
}

/// The result and the error that a child reports, if this fate turns out to end it.
pub(super) fn last_words(fate: &Fate) -> (Option<Box<RawValue>>, Option<String>) {
    match fate {
        Fate::Done(outputs) | Fate::Duplicate(outputs) => (outputs.result.clone(), None),
        Fate::Failed { death, .. } | Fate::Rejected(death) | Fate::Dead(death) => {
            (None, Some(shorten(&death.error, CHILD_ERROR)))
        }
        _ => (None, None),
    }
}

/// The payload of an `on_dead` job.
pub(super) fn hook_payload(
    job: &str,
    id: Option<&str>,
    death: &Death,
    payload: Option<&RawValue>,
) -> String {
    #[derive(Serialize)]
    struct Dead<'a> {
        job: &'a str,
        id: Option<&'a str>,
        reason: &'a str,
        error: String,
        payload: Option<&'a RawValue>,
    }
    let (reason, error) = (death.reason.as_str(), shorten(&death.error, HOOK_ERROR));
    serde_json::to_string(&Dead { job, id, reason, error, payload }).unwrap_or_default()
}

/// What Redis is told of a job with the debounce key `key`. `names` are its queue, its name and its id.
pub(super) fn debounced(
    names: [&str; 3],
    key: &str,
    message: &Message,
    claim: &Claim,
) -> Debounced {
    let [queue, job, id] = names.map(str::as_bytes);
    Debounced {
        key: digest(&[queue, job, key.as_bytes()]),
        name: digest(&[queue, job, id, &message.body]),
        record: claim.duplicate_record().map(str::to_owned),
        sent: sent_ms(message),
    }
}

fn sent_ms(message: &Message) -> u64 {
    let due = message.trail.due.and_then(|due| due.duration_since(UNIX_EPOCH).ok());
    // AMQP means seconds, and many producers give milliseconds.
    let stamp = message.properties.timestamp.map(|it| if it < 1 << 37 { it * 1000 } else { it });
    due.map(|due| due.as_millis() as u64).or(stamp).filter(|&ms| ms < 1 << 47).unwrap_or(0)
}
