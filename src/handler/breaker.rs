//! A circuit breaker, which pauses calls while a handler cannot be reached. A call that finds the
//! handler down *trips* the breaker, and one that gets through *resets* it.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use crate::backoff::doubled;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(5);
/// The longest that a call is expected to take to find the handler down, apart from connecting.
const TIME_TO_FAIL: Duration = Duration::from_secs(1);

/// Returns how long to pause after this many failures in a row. Jitter takes off up to half.
pub(super) fn pause_after_failures(failures: u32) -> Duration {
    doubled(FIRST_PAUSE, MAX_PAUSE, failures.saturating_sub(1))
}

/// A circuit breaker with no half-open state. After a pause every call goes ahead, and the first to
/// fail starts a longer pause. A single trial call would hold the others back for as long as its
/// job runs.
#[derive(Default)]
pub(super) struct Breaker {
    outage: Mutex<Option<Outage>>,
    /// How long a call may try to connect, if it makes a connection.
    connect_timeout: Duration,
}

#[derive(Clone, Copy)]
struct Outage {
    pauses: u32,
    paused_until: Instant,
}

impl Breaker {
    pub fn with_connect_timeout(connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..Self::default() }
    }

    /// Whether the handler counts as up. It does once a call gets through, which ends the outage. It also does if no
    /// call has failed within `time_to_fail` of the last pause's end. That proves less, so the outage is remembered,
    /// and a later failure goes on with its longer pauses.
    pub fn is_up(&self) -> bool {
        let time_to_fail = self.connect_timeout + TIME_TO_FAIL;
        self.outage.lock().is_none_or(|outage| outage.paused_until + time_to_fail < Instant::now())
    }

    pub fn is_paused(&self) -> bool {
        self.paused_until().is_some()
    }

    fn paused_until(&self) -> Option<Instant> {
        self.outage.lock().map(|outage| outage.paused_until).filter(|&until| until > Instant::now())
    }

    pub async fn ready(&self) {
        while let Some(until) = self.paused_until() {
            sleep_until(until).await;
        }
    }

    pub fn trip(&self, error: &str) {
        let now = Instant::now();
        let mut outage = self.outage.lock();
        // Calls that fail together count once.
        if outage.is_some_and(|outage| outage.paused_until > now) {
            return;
        }
        let pauses = outage.map_or(1, |outage| outage.pauses.saturating_add(1));
        let pause = pause_after_failures(pauses);
        *outage = Some(Outage { pauses, paused_until: now + pause });
        drop(outage);
        warn!(
            error,
            pause_ms = pause.as_millis() as u64,
            "the handler is down; its jobs wait, and spend no attempt"
        );
    }

    pub fn reset(&self) {
        if self.outage.lock().take().is_some() {
            info!("the handler is up again");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pauses_double_up_to_a_ceiling_and_calls_that_fail_together_count_once() {
        let breaker = Breaker::default();
        for full in [100, 200, 400, 800, 1600, 3200, 5000, 5000] {
            let start = Instant::now();
            breaker.trip("refused");
            breaker.trip("refused");
            breaker.ready().await;
            assert!(!breaker.is_up() && !breaker.is_paused());
            assert!((full / 2..=full + 1).contains(&start.elapsed().as_millis()), "{full}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_ends_with_a_success_or_when_nothing_fails_any_more() {
        let breaker = Breaker::default();
        breaker.trip("refused");
        breaker.reset();
        assert!(breaker.is_up() && !breaker.is_paused());

        breaker.trip("refused");
        tokio::time::advance(Duration::from_secs(2)).await;
        assert!(breaker.is_up());
    }
}
