//! What one job means for others: its fan-in and its `on_dead` hook. It only builds data.

use std::time::Duration;

use serde::Serialize;
use serde_json::value::RawValue;

use super::fate::Fate;
use crate::broker::shorten;
use crate::config::Config;
use crate::job::{DeathCause, FanIn};
use crate::store::{NewFanIn, ThenJob, record_name};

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
    death: &DeathCause,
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
