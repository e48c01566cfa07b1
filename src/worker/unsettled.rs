//! Jobs whose copy or follow-ups the broker does not take. They are held aside while we keep
//! trying, so that they stop no other job, and they show in a metric and in readiness.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::IntGauge;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::backoff::Backoff;
use crate::broker::{Broker, BrokerError};

/// A confirm that takes this long is not just slow.
pub(super) const HOLD_AFTER: Duration = Duration::from_secs(1);
/// A full queue that is being worked off refuses for moments, which is no reason to be unready.
pub(super) const UNREADY_AFTER: Duration = Duration::from_secs(5);
/// Only we make room in a job's own queue, so it cannot wait for room there without end.
const DETOUR_AFTER: Duration = Duration::from_secs(10);
/// The shortest delay. A delay queue keeps a message until its target has room.
const DETOUR: Duration = Duration::from_millis(100);
/// Each try sends a large body, and the limit seldom changes.
const TOO_LARGE_PAUSE: Duration = Duration::from_secs(30);

/// One queue's unsettled jobs.
pub(super) struct Unsettled {
    gauge: IntGauge,
    jobs: Mutex<Jobs>,
}

#[derive(Default)]
struct Jobs {
    last_serial: u64,
    /// Since when each is held, oldest first, and why.
    held: BTreeMap<u64, (Instant, String)>,
}

impl Unsettled {
    pub fn new(gauge: IntGauge) -> Self {
        Self { gauge, jobs: Mutex::default() }
    }

    /// How many are held and why the oldest is, once that has been held for long.
    pub fn trouble(&self) -> Option<(usize, String)> {
        let jobs = self.jobs.lock();
        let (since, cause) = jobs.held.values().next()?;
        (since.elapsed() >= UNREADY_AFTER).then(|| (jobs.held.len(), cause.clone()))
    }
}

/// The publishing that settles one job. Once that has been held up, the job counts as unsettled
/// until this is dropped.
pub(super) struct Publishing<'a> {
    unsettled: &'a Unsettled,
    broker: &'a Broker,
    draining: &'a CancellationToken,
    set_aside: &'a (dyn Fn() + Sync),
    serial: OnceLock<u64>,
    may_have_sent_twice: AtomicBool,
}

impl<'a> Publishing<'a> {
    /// `set_aside` is called when the job is first held up.
    pub fn new(
        unsettled: &'a Unsettled,
        broker: &'a Broker,
        draining: &'a CancellationToken,
        set_aside: &'a (dyn Fn() + Sync),
    ) -> Self {
        Self {
            unsettled,
            broker,
            draining,
            set_aside,
            serial: OnceLock::new(),
            may_have_sent_twice: AtomicBool::new(false),
        }
    }

    /// Whether a try has failed in a way that leaves open if the broker took its message.
    pub fn may_have_sent_twice(&self) -> bool {
        self.may_have_sent_twice.load(Ordering::Relaxed)
    }

    pub fn tries(&self) -> Tries<'_> {
        Tries { publishing: self, backoff: Backoff::reconnecting(), first_refused: None }
    }

    fn hold(&self, cause: &BrokerError) {
        let mut jobs = self.unsettled.jobs.lock();
        let serial = *self.serial.get_or_init(|| {
            (self.set_aside)();
            self.unsettled.gauge.inc();
            jobs.last_serial += 1;
            jobs.last_serial
        });
        jobs.held.entry(serial).or_insert_with(|| (Instant::now(), String::new())).1 =
            cause.to_string();
    }
}

impl Drop for Publishing<'_> {
    fn drop(&mut self) {
        if let Some(serial) = self.serial.get() {
            self.unsettled.jobs.lock().held.remove(serial);
            self.unsettled.gauge.dec();
        }
    }
}

/// The tries to publish one thing.
pub(super) struct Tries<'a> {
    publishing: &'a Publishing<'a>,
    backoff: Backoff,
    first_refused: Option<Instant>,
}

impl Tries<'_> {
    /// The future is boxed, as settling has many places that publish, and each would carry its size.
    pub async fn run(
        &self,
        mut publish: Pin<Box<impl Future<Output = Result<(), BrokerError>>>>,
    ) -> Result<(), BrokerError> {
        loop {
            match timeout(HOLD_AFTER, &mut publish).await {
                Ok(result) => return result,
                Err(_) if self.publishing.broker.is_blocked() => {
                    self.publishing.hold(&BrokerError::Blocked)
                }
                // What the last try was told says more than that this one takes its time.
                Err(_) if self.first_refused.is_some() => {}
                Err(_) => self.publishing.hold(&BrokerError::Silent),
            }
        }
    }

    /// Waits for the next try, after one that failed.
    pub async fn pause(&mut self, error: &BrokerError) {
        self.publishing.hold(error);
        self.publishing.may_have_sent_twice.fetch_or(error.leaves_doubt(), Ordering::Relaxed);
        let is_too_large = matches!(error, BrokerError::TooLarge { .. });
        if self.backoff.is_worth_a_warning() || is_too_large {
            warn!("cannot publish, so the job is held: {error}");
        }
        if matches!(error, BrokerError::Refused { .. }) {
            self.first_refused.get_or_insert_with(Instant::now);
        }
        if is_too_large {
            self.publishing.draining.run_until_cancelled(sleep(TOO_LARGE_PAUSE)).await;
        } else {
            sleep(self.backoff.next()).await;
        }
    }

    /// The delay with which to publish to the job's own queue, if `asked` is the one that is due.
    pub fn delay_to_own_queue(&self, asked: Duration) -> Duration {
        let is_stuck = self.first_refused.is_some_and(|since| since.elapsed() >= DETOUR_AFTER);
        if is_stuck { asked.max(DETOUR) } else { asked }
    }
}
