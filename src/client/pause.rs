//! Pauses and resumes a queue on every replica.

use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::Client;
use crate::error::Error;
use crate::store::{ControlAnswer, ControlChange};

/// How long to wait for the replicas to confirm. A replica that has just died drops off the list of
/// reports within this time.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(6);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The outcome of a pause or a resume.
#[derive(Serialize)]
pub(crate) struct PauseOutcome {
    /// False if the queue was already paused, or resumed, as requested.
    pub changed: bool,
    /// The number of replicas that work on the queue.
    pub replicas: usize,
    /// The number of those replicas that have not confirmed the change yet.
    pub lagging: usize,
}

impl Client {
    /// Pauses or resumes a queue, and waits briefly for every replica to confirm the change.
    pub(crate) async fn set_paused(
        &self,
        queue: &str,
        paused: bool,
    ) -> Result<PauseOutcome, Error> {
        self.check_queue(queue)?;
        let store = self.store().await?;
        let control =
            if paused { ControlChange::Pause { queue } } else { ControlChange::Resume { queue } };
        let changed = store.change_controls(control).await? == ControlAnswer::Changed;
        let deadline = Instant::now() + CONFIRM_TIMEOUT;
        loop {
            let reports = store.reports().await?;
            let working = reports.iter().filter(|report| !report.draining);
            let states: Vec<_> = working.filter_map(|report| report.paused.get(queue)).collect();
            let lagging = states.iter().filter(|&&&state| state != paused).count();
            if lagging == 0 || Instant::now() >= deadline {
                return Ok(PauseOutcome { changed, replicas: states.len(), lagging });
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
