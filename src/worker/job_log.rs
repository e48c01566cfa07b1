//! The line that `log.jobs` writes for each delivery that is settled.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::time::Instant;
use tracing::info;

use crate::job::{Keys, Message};
use crate::telemetry::OutcomeLabel;

/// The facts for a job's log line, which are collected along the job's path.
pub(super) struct JobLog {
    pub keys: Arc<Keys>,
    attempt: u32,
    time_in_queue: Duration,
    arrived: Instant,
    /// When the job's last run started, and how long that run took.
    run: Option<(Instant, Duration)>,
}

impl JobLog {
    pub fn new(message: &Message) -> Box<Self> {
        Box::new(Self {
            keys: Arc::default(),
            attempt: message.own_headers.attempts + 1,
            time_in_queue: time_in_queue(message, SystemTime::now()),
            arrived: Instant::now(),
            run: None,
        })
    }

    pub fn note_run(&mut self, attempt: u32, started: Instant, ended: Instant) {
        self.attempt = attempt;
        self.run = Some((started, ended - started));
    }

    pub fn write(&self, job: Option<&str>, id: Option<&str>, outcome: OutcomeLabel) {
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
            waited_ms = self.run.map(|(started, _)| milliseconds(started - self.arrived)),
            ran_ms = self.run.map(|(_, took)| milliseconds(took)),
            held_ms = milliseconds(self.arrived.elapsed()),
            "settled"
        );
    }
}

/// How long a message has been ready in its queue, or zero if it does not say when it was due or sent.
pub(super) fn time_in_queue(message: &Message, now: SystemTime) -> Duration {
    let timestamp = message.properties.timestamp;
    let sent = timestamp.and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
    let ready = message.own_headers.due.or(sent);
    ready.and_then(|ready| now.duration_since(ready).ok()).unwrap_or_default()
}
