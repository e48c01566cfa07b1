//! Which job of a burst is the last. `lua/debounce.lua` has the rules.

use std::sync::LazyLock;
use std::time::Duration;

use redis::Script;
use tokio::time::Instant;

use super::wire::milliseconds;
use super::{Store, StoreError};
use crate::config::DebounceConfig;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/debounce.lua")));

/// A job that has a `debounce`, by the digests that stand for it in Redis.
pub(crate) struct Debounced {
    /// The same for the jobs that supersede each other.
    pub key: String,
    /// The same for all copies of this one.
    pub name: String,
    /// The record by which it is a duplicate, if it has one.
    pub record: Option<String>,
    /// When its message says that it was sent, in milliseconds; 0 if it does not.
    pub sent: u64,
}

/// When a job came to this replica.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub at: Instant,
    /// Rises from job to job.
    pub serial: u64,
    /// It has been to a replica before, so nothing tells which jobs it came after.
    pub is_repeated: bool,
}

impl Store {
    /// How long the job has yet to wait; `None` if it is superseded. `arrival` is left out for a
    /// job that has been counted.
    pub async fn debounce(
        &self,
        job: &Debounced,
        settings: &DebounceConfig,
        arrival: Option<Arrival>,
    ) -> Result<Option<Duration>, StoreError> {
        let keys = [
            self.key(format_args!("debounce:{}", job.key)),
            self.key(format_args!("debounced:{}", job.name)),
            self.key(format_args!("done:{}", job.record.as_deref().unwrap_or_default())),
        ];
        let mut script = SCRIPT.key(&keys);
        match arrival {
            None => script.arg("look"),
            Some(Arrival { at, serial, is_repeated }) => script
                .arg(if is_repeated { "again" } else { "new" })
                .arg(milliseconds(*settings.quiet))
                .arg(milliseconds(*settings.at_most.unwrap_or_default()))
                .arg((at.elapsed().as_micros() as u64, self.session_id(), serial, job.sent)),
        };
        let wait: i64 = script.invoke_async(&mut self.connection()?).await?;
        Ok(wait.try_into().ok().map(Duration::from_millis))
    }
}
