//! The jobs of a queue whose copies or follow-ups the broker does not take. They show in a metric, and
//! after some seconds in the replica's readiness.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::IntGauge;
use tokio::time::Instant;

/// A publish that the broker has not confirmed after this long is held up, and not just slow.
pub(super) const HELD_UP_AFTER: Duration = Duration::from_secs(1);
/// A full queue that is being worked off refuses for moments, which is no reason to be unready.
pub(super) const UNREADY_AFTER: Duration = Duration::from_secs(5);

pub(super) struct UnsettledJobs {
    gauge: IntGauge,
    next_serial: AtomicU64,
    /// Since when each job is held up and why, by a serial that puts the oldest first.
    jobs: Mutex<BTreeMap<u64, (Instant, String)>>,
}

impl UnsettledJobs {
    pub fn new(gauge: IntGauge) -> Self {
        Self { gauge, next_serial: AtomicU64::new(0), jobs: Mutex::default() }
    }

    /// Counts one more job in the metric, and returns its serial. It counts for `trouble` once it has a cause.
    pub fn add(&self) -> u64 {
        self.gauge.inc();
        self.next_serial.fetch_add(1, Ordering::Relaxed)
    }

    pub fn set_cause(&self, serial: u64, cause: String) {
        self.jobs.lock().entry(serial).or_insert_with(|| (Instant::now(), String::new())).1 = cause;
    }

    pub fn remove(&self, serial: u64) {
        self.jobs.lock().remove(&serial);
        self.gauge.dec();
    }

    /// How many jobs are held up and why the oldest is, once that has lasted for `UNREADY_AFTER`.
    pub fn trouble(&self) -> Option<(usize, String)> {
        let jobs = self.jobs.lock();
        let (since, cause) = jobs.values().next()?;
        (since.elapsed() >= UNREADY_AFTER).then(|| (jobs.len(), cause.clone()))
    }
}
