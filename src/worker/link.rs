//! A replica's use of one database: its health, its sweeping, and calls that must get through.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::backoff::Backoff;
use crate::config::DatabaseConfig;
use crate::database::{Database, DatabaseError};
use crate::telemetry::DatabaseMetrics;

/// Between checks of a database that is well, and between sweeps that leave nothing behind.
const PERIOD: Duration = Duration::from_secs(2);
/// So few rows are locked for so short a time that no claim gives up on them.
const SWEEP_STEP: i32 = 500;
const SWEEP_PAUSE: Duration = Duration::from_millis(20);
/// Between the tries of a call. Its job holds its keys meanwhile, so they stay short.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Link {
    name: String,
    pub database: Database,
    pub metrics: DatabaseMetrics,
}

impl Link {
    pub fn open(name: &str, settings: &DatabaseConfig, metrics: DatabaseMetrics) -> Arc<Self> {
        Arc::new(Self { name: name.to_owned(), database: Database::open(settings), metrics })
    }

    /// Why its jobs wait, if they do.
    pub fn trouble(&self) -> Option<String> {
        self.database.trouble().map(|error| error.about(&self.name))
    }

    /// Keeps `trouble` true, and the tables level.
    pub async fn keep_up(self: Arc<Self>) {
        tokio::join!(self.keep_checking(), self.keep_sweeping());
    }

    async fn keep_checking(&self) {
        let (mut backoff, mut reported) = (Backoff::reconnecting(), None);
        let mut up_since = Instant::now();
        loop {
            let _ = self.database.check().await;
            if self.database.is_up() {
                if reported.take().is_some() {
                    info!("the database {:?} is available", self.name);
                }
                up_since = if self.metrics.up.get() == 0 { Instant::now() } else { up_since };
                self.metrics.up.set(1);
                let _ = timeout(PERIOD, self.database.troubled()).await;
                backoff.reset_after(up_since.elapsed());
            }
            if let Some(trouble) = self.trouble() {
                self.metrics.up.set(0);
                if reported.as_ref() != Some(&trouble) {
                    warn!("jobs wait, as {trouble}");
                }
                reported = Some(trouble);
                sleep(backoff.next()).await;
            }
        }
    }

    async fn keep_sweeping(&self) {
        let mut has_failed = false;
        loop {
            sleep(PERIOD).await;
            while self.database.is_up() {
                let swept = self.database.sweep(SWEEP_STEP).await;
                let had_failed = std::mem::replace(&mut has_failed, swept.is_err());
                let swept = swept.unwrap_or_else(|error| {
                    if !had_failed {
                        warn!("old rows are not deleted, as {}", error.about(&self.name));
                    }
                    0
                });
                self.metrics.swept.inc_by(swept);
                if swept < SWEEP_STEP.unsigned_abs().into() {
                    break;
                }
                sleep(SWEEP_PAUSE).await;
            }
        }
    }

    /// Repeats a call until it succeeds, or its error is not worth waiting out.
    /// `call` is told whether it is to go alone.
    pub async fn persist<T, F>(
        &self,
        call: impl Fn(bool) -> F,
        is_worth_waiting: impl Fn(&DatabaseError) -> bool,
    ) -> Result<T, DatabaseError>
    where
        F: Future<Output = Result<T, DatabaseError>>,
    {
        let (mut backoff, mut alone) = (Backoff::new(FIRST_PAUSE, LONGEST_PAUSE), false);
        loop {
            let error = match call(alone).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let was_alone = std::mem::replace(&mut alone, matches!(error, DatabaseError::Busy));
            if alone && !was_alone {
                self.metrics.busy.inc();
            }
            if !is_worth_waiting(&error) {
                return Err(error);
            }
            sleep(backoff.next()).await;
        }
    }
}
