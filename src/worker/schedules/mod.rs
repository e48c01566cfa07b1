//! Publishing each schedule's job when its time comes.
//!
//! Every replica watches Redis's clock, and the one that reserves a due time publishes its job. If that
//! replica dies, another publishes the job again under the same id, and the job's record makes it run once.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::sleep;
use tracing::{info, warn};

use super::shared::Shared;
use crate::backoff::Backoff;
use crate::broker::{BrokerError, NewJob};
use crate::config::{Config, ConfigError, ScheduleConfig};
use crate::decode::decode;
use crate::job::Origin;
use crate::store::{Store, StoreError, TickStatus};

/// The longest sleep is short enough that a change of the clock is soon noticed.
const MAX_SLEEP: Duration = Duration::from_secs(30);
/// The pause between checks of a due time that another replica has reserved.
const RESERVED_PAUSE: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
enum FiringError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Broker(#[from] BrokerError),
}

fn job_id(name: &str, due: Timestamp) -> String {
    format!("{name}-{due}")
}

fn scheduled<'a>(config: &'a Config, job: &'a str, id: &'a str, payload: &'a str) -> NewJob<'a> {
    NewJob { origin: Some(&Origin::Schedule), ..NewJob::new(config, job, id, payload) }
}

/// Refuses a schedule whose jobs would all go to the dead letters.
pub(crate) fn check_schedules(config: &Config) -> Result<(), ConfigError> {
    config.schedules.iter().try_for_each(|(name, ScheduleConfig { job, payload, .. })| {
        let (id, payload) = (job_id(name, Timestamp::UNIX_EPOCH), payload.to_string());
        let new_job = scheduled(config, job, &id, &payload);
        let decoded = decode(config, job, &new_job.as_received(&config.jobs[job].queue));
        new_job.task_message().and(decoded.map(drop).map_err(|death| death.error)).map_err(|why| {
            let problem = format!("the job {job} could not run with it: {why}");
            ConfigError::at(format!("schedules.{name}.payload"), problem)
        })
    })
}

/// Publishes the jobs of the schedule `name` until the replica drains.
pub(super) async fn keep_firing(shared: Arc<Shared>, name: String) {
    let (config, mut backoff) = (shared.config(), Backoff::reconnecting());
    let Some(store) = &shared.store else { return };
    while !shared.draining.is_cancelled() {
        store.up().await;
        let pause = match fire_if_due(&shared, store, &config, &name).await {
            Ok(pause) => {
                backoff = Backoff::reconnecting();
                pause.min(MAX_SLEEP)
            }
            Err(error) => {
                if backoff.is_worth_a_warning() {
                    warn!(schedule = name, "cannot keep to the schedule: {error}");
                }
                backoff.next()
            }
        };
        sleep(pause).await;
    }
}

/// Publishes the schedule's job if it is due, and returns how long to wait before the next check.
async fn fire_if_due(
    shared: &Shared,
    store: &Store,
    config: &Config,
    name: &str,
) -> Result<Duration, FiringError> {
    let (schedule, now) = (&config.schedules[name], store.now().await?);
    let checked_at = tokio::time::Instant::now();
    // With no due time yet, 1970 stands in. Redis answers `Done` for it, and still notes when it first saw the
    // schedule, as only later times are owed.
    let due = schedule.latest_at(now).map_or(Timestamp::UNIX_EPOCH, |due| due.timestamp());
    // A tick is one due time. It is `Taken` while another replica publishes its job, and `Done` if nothing is left
    // to publish.
    match store.reserve_tick(name, schedule, due).await? {
        TickStatus::Taken => return Ok(RESERVED_PAUSE),
        TickStatus::Done => {}
        TickStatus::Ours => {
            let (id, payload) = (job_id(name, due), schedule.payload.to_string());
            let (job, queue) = (&schedule.job, &config.jobs[&schedule.job].queue);
            shared
                .broker
                .enqueue(queue, &[scheduled(config, job, &id, &payload)], Duration::ZERO)
                .await?;
            store.note_tick_published(name, schedule, due).await?;
            info!(schedule = name, job, id, "enqueued by its schedule");
        }
    }
    let wait = schedule.next_after(now).map(|next| next.timestamp().duration_since(now));
    Ok(wait.map_or(MAX_SLEEP, |wait| wait.unsigned_abs().saturating_sub(checked_at.elapsed())))
}
