//! A replica's use of one PostgreSQL database: checking its health, releasing receipts, *sweeping*
//! (deleting old rows), counting what waits in its outbox, and retrying the calls that must get through.
//!
//! The database keeps *receipts* of deliveries, as Redis does. One is released once its ack is safe.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use crate::backoff::{Backoff, EarlierTries, retry};
use crate::config::DatabaseConfig;
use crate::database::{Database, DatabaseError, JobRows, SCHEMA_VERSION};
use crate::telemetry::DatabaseMetrics;

/// The pause between checks of a healthy database, and between sweeps that leave no old row behind.
const PERIOD: Duration = Duration::from_secs(2);
/// The most rows that a sweep deletes at once. They are locked so briefly that no claim gives up on them.
const ROWS_PER_SWEEP: i32 = 500;
const SWEEP_PAUSE: Duration = Duration::from_millis(20);
/// Receipts are released this often, and this many to a statement.
const RELEASE_PERIOD: Duration = Duration::from_millis(500);
const RECEIPTS_PER_RELEASE: usize = 500;
/// The first pause between the tries of a call. The job holds its keys meanwhile, so the pauses stay short.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_millis(500);

pub(in crate::worker) struct DatabaseSession {
    pub name: String,
    pub database: Database,
    pub metrics: DatabaseMetrics,
    /// The names of the jobs whose handlers have committed under autocommit. These jobs wait for as long as
    /// this replica lives, as a new handler process or a new call would run the same code.
    autocommitting: Mutex<BTreeSet<String>>,
    /// The deliveries whose acks are safe, and whose receipts are still in the database.
    acked: Arc<Mutex<Vec<JobRows>>>,
    /// This lock is held while receipts are released, so that a drain waits for a call that is under way.
    releasing: tokio::sync::Mutex<()>,
}

impl DatabaseSession {
    pub fn open(name: &str, settings: &DatabaseConfig, metrics: DatabaseMetrics) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            database: Database::open(settings),
            metrics,
            autocommitting: Mutex::default(),
            acked: Arc::default(),
            releasing: tokio::sync::Mutex::default(),
        })
    }

    /// Whether the jobs of this name may start.
    pub fn allows_start(&self, job: &str) -> bool {
        self.database.is_up() && !self.is_autocommitting(job)
    }

    pub fn is_autocommitting(&self, job: &str) -> bool {
        self.autocommitting.lock().contains(job)
    }

    /// Makes the jobs of this name wait from now on.
    pub fn note_autocommit(&self, job: &str) {
        if self.autocommitting.lock().insert(job.to_owned()) {
            error!("{}", self.describe_autocommit(job));
        }
    }

    fn describe_autocommit(&self, job: &str) -> String {
        format!(
            "the jobs named {job:?} wait, as their handler called leasehold.commit under autocommit in \
             the database {:?}, where a retry would repeat its writes; put the writes and the call in \
             one transaction, and restart the handler and this replica",
            self.name
        )
    }

    /// Why some or all of the database's jobs wait, if they do.
    pub fn trouble(&self) -> Option<String> {
        let mut troubles = Vec::from_iter(self.outage());
        troubles.extend(self.autocommitting.lock().iter().map(|job| self.describe_autocommit(job)));
        (!troubles.is_empty()).then(|| troubles.join("; "))
    }

    fn outage(&self) -> Option<String> {
        self.database.last_error().map(|error| error.describe(&self.name))
    }

    /// Returns a watcher for `Delivery::watch_ack`, which calls it with whether the ack became safe. If
    /// it did, the delivery's receipt is released.
    pub fn release_when_safe(&self, job: JobRows) -> impl FnOnce(bool) + use<> {
        let acked = Arc::clone(&self.acked);
        move |is_safe| acked.lock().extend(is_safe.then_some(job))
    }

    /// Releases the receipts of all acks that are known to be safe. After a failure the rest wait for
    /// the next call; they stay few, as no job is acked while its database is down.
    pub async fn release_receipts(&self) {
        let _releasing = self.releasing.lock().await;
        let mut jobs = std::mem::take(&mut *self.acked.lock());
        while !jobs.is_empty() && self.database.is_up() {
            let rest = jobs.len().saturating_sub(RECEIPTS_PER_RELEASE);
            if self.database.release_receipts(&jobs[rest..]).await.is_err() {
                break;
            }
            jobs.truncate(rest);
        }
        self.acked.lock().append(&mut jobs);
    }

    /// Runs the database's background work, which keeps `trouble` current and the tables from growing.
    pub async fn run_upkeep(self: Arc<Self>) {
        tokio::join!(
            self.keep_checking(),
            self.keep_sweeping(),
            self.keep_releasing(),
            self.keep_counting()
        );
    }

    /// Keeps the metrics of the outbox current. While the database is down, they keep their last values.
    async fn keep_counting(&self) {
        loop {
            sleep(PERIOD).await;
            if self.database.is_up()
                && let Ok(waiting) = self.database.outbox().status().await
            {
                let messages: u64 = waiting.iter().map(|it| it.messages).sum();
                let oldest_ms = waiting.iter().map(|it| it.oldest_ms).max().unwrap_or_default();
                self.metrics.outbox_messages.set(messages.cast_signed());
                self.metrics.outbox_oldest.set((oldest_ms / 1000).cast_signed());
            }
        }
    }

    async fn keep_releasing(&self) {
        loop {
            sleep(RELEASE_PERIOD).await;
            self.release_receipts().await;
        }
    }

    /// Checks the database, and upgrades an older schema if our role may.
    async fn check(&self) {
        let Err(DatabaseError::OlderSchema(_)) = self.database.check().await else { return };
        match self.database.upgrade_if_allowed().await {
            Ok(false) => {}
            Ok(true) => {
                info!(
                    "upgraded the schema in the database {:?} to version {SCHEMA_VERSION}",
                    self.name
                );
                let _ = self.database.check().await;
            }
            Err(error) => {
                warn!("the schema is not upgraded yet, as {}", error.describe(&self.name))
            }
        }
    }

    async fn keep_checking(&self) {
        let (mut backoff, mut reported) = (Backoff::reconnecting(), None);
        let mut up_since = Instant::now();
        loop {
            self.check().await;
            if self.database.is_up() {
                if reported.take().is_some() {
                    info!("the database {:?} is available", self.name);
                }
                up_since = if self.metrics.up.get() == 0 { Instant::now() } else { up_since };
                self.metrics.up.set(1);
                let _ = timeout(PERIOD, self.database.went_down()).await;
                backoff.reset_after(up_since.elapsed());
            }
            if let Some(trouble) = self.outage() {
                self.metrics.up.set(0);
                if reported.as_ref() != Some(&trouble) {
                    warn!("messages and jobs wait, as {trouble}");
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
                let swept = self.database.sweep(ROWS_PER_SWEEP).await;
                let had_failed = std::mem::replace(&mut has_failed, swept.is_err());
                let swept = swept.unwrap_or_else(|error| {
                    if !had_failed {
                        warn!("old rows are not deleted, as {}", error.describe(&self.name));
                    }
                    0
                });
                self.metrics.swept_rows.inc_by(swept);
                if swept < ROWS_PER_SWEEP.unsigned_abs().into() {
                    break;
                }
                sleep(SWEEP_PAUSE).await;
            }
        }
    }

    /// Repeats a call until it succeeds, or `is_wanted` says no. The calls of several jobs share a
    /// statement, so a call that has met locked rows is given `true`, which tells it to go alone and hold
    /// up no other. The start of a drain ends a pause early, so that `is_wanted` is asked again.
    pub async fn retry<T, F: Future<Output = Result<T, DatabaseError>>>(
        &self,
        draining: &CancellationToken,
        is_wanted: impl Fn() -> bool,
        call: impl Fn(bool) -> F,
    ) -> Result<T, DatabaseError> {
        let try_once = |this_try: EarlierTries<DatabaseError>| {
            let goes_alone = matches!(this_try.last_error, Some(DatabaseError::Busy));
            call(goes_alone).inspect_err(move |error| {
                if matches!(error, DatabaseError::Busy) && !goes_alone {
                    self.metrics.busy_calls.inc();
                }
            })
        };
        retry(Backoff::new(FIRST_PAUSE, MAX_PAUSE), draining, is_wanted, try_once).await
    }
}
