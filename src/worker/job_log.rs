//! The line that `log.jobs` writes for each delivery that is settled.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;
use tracing::info;

use crate::job::{Keys, Message};
use crate::telemetry::OutcomeLabel;

/// The facts for a job's log line, which are collected along the job's path.
pub(super) struct JobLog {
    pub keys: Arc<Keys>,
    attempt: u32,
    time_in_queue: Duration,
    /// When the job's last run started, and how long that run took.
    run: Option<(Instant, Duration)>,
}

impl JobLog {
    pub fn new(message: &Message) -> Box<Self> {
        Box::new(Self {
            keys: Arc::default(),
            attempt: message.own_headers.attempts + 1,
            time_in_queue: message.time_in_queue(SystemTime::now()),
            run: None,
        })
    }

    pub fn note_run(&mut self, attempt: u32, started: Instant, ended: Instant) {
        self.attempt = attempt;
        self.run = Some((started, ended - started));
    }

    pub fn write(
        &self,
        job: Option<&str>,
        id: Option<&str>,
        arrived: Instant,
        outcome: OutcomeLabel,
    ) {
        let milliseconds = |span: Duration| span.as_millis() as u64;
        let list = |keys| serde_json::to_string(keys).unwrap_or_default();
        info!(
            job,
            id,
            outcome = outcome.as_str(),
            attempt = self.attempt,
            write = list(self.keys.write()),
            read = list(self.keys.read()),
            queued_ms = milliseconds(self.time_in_queue),
            waited_ms = self.run.map(|(started, _)| milliseconds(started - arrived)),
            ran_ms = self.run.map(|(_, took)| milliseconds(took)),
            held_ms = milliseconds(arrived.elapsed()),
            "settled"
        );
    }
}
