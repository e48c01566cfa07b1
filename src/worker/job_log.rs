//! The line that `log.jobs` writes for each delivery that is settled.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;
use tracing::info;

use super::run::time_in_queue;
use crate::job::{Keys, Message};
use crate::telemetry::OutcomeLabel;

/// What is noted of a delivery on its way, for its line.
pub(super) struct JobLog {
    job: Option<String>,
    id: Option<Arc<str>>,
    pub keys: Arc<Keys>,
    attempt: u32,
    queued: Duration,
    arrived: Instant,
    /// When its last run started, and how long that took.
    run: Option<(Instant, Duration)>,
}

impl JobLog {
    pub fn new(job: Option<&str>, id: Option<Arc<str>>, message: &Message) -> Box<Self> {
        Box::new(Self {
            job: job.map(str::to_owned),
            id: id.or_else(|| message.properties.message_id.as_deref().map(Arc::from)),
            keys: Arc::default(),
            attempt: message.own_headers.attempts + 1,
            queued: time_in_queue(message, SystemTime::now()),
            arrived: Instant::now(),
            run: None,
        })
    }

    pub fn note_run(&mut self, attempt: u32, started: Instant, ended: Instant) {
        (self.attempt, self.run) = (attempt, Some((started, ended - started)));
    }

    pub fn write(&self, outcome: OutcomeLabel) {
        let milliseconds = |span: Duration| span.as_millis() as u64;
        let list = |keys| serde_json::to_string(keys).unwrap_or_default();
        info!(
            job = self.job,
            id = self.id.as_deref(),
            outcome = outcome.as_str(),
            attempt = self.attempt,
            write = list(self.keys.write()),
            read = list(self.keys.read()),
            queued_ms = milliseconds(self.queued),
            waited_ms = self.run.map(|(started, _)| milliseconds(started - self.arrived)),
            ran_ms = self.run.map(|(_, took)| milliseconds(took)),
            held_ms = milliseconds(self.arrived.elapsed()),
            "settled"
        );
    }
}
