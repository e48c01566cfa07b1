//! Trying a server again: waits that double, with jitter so that replicas do not try in step, and the
//! one loop that repeats a job's call to Redis, RabbitMQ or PostgreSQL.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

/// This many doublings take even a nanosecond past any wait.
const MAX_DOUBLINGS: u32 = 64;

/// The wait after `failures` earlier ones: `first` doubled for each, up to `longest`, less up to half.
pub(crate) fn doubled(first: Duration, longest: Duration, failures: u32) -> Duration {
    // The library's jitter adds up to as much again, so it starts from the halves.
    let halves = ExponentialBuilder::new().with_min_delay(first / 2).with_max_delay(longest / 2);
    let mut waits = halves.with_jitter().without_max_times().build();
    waits.nth(failures.min(MAX_DOUBLINGS) as usize).unwrap_or(longest)
}

pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, failures: 0 }
    }

    /// The usual waits for a server that is down.
    pub fn reconnecting() -> Self {
        Self::new(Duration::from_millis(50), Duration::from_secs(2))
    }

    pub fn next(&mut self) -> Duration {
        self.failures = self.failures.saturating_add(1);
        doubled(self.first, self.longest, self.failures - 1)
    }

    /// Starts afresh if the try that just ended lasted long enough to count as a recovery.
    pub fn reset_after(&mut self, lasted: Duration) {
        if lasted >= Duration::from_secs(3) {
            self.failures = 0;
        }
    }

    /// True if no failure has been counted, after the second, and after every twentieth, so that an outage does not
    /// flood the log.
    pub fn is_worth_a_warning(&self) -> bool {
        self.failures == 2 || self.failures.is_multiple_of(20)
    }
}

/// What `retry` tells each try of the tries before it.
pub(crate) struct EarlierTries<'a, E> {
    pub last_error: Option<&'a E>,
    /// A failure of this try should be logged. That holds for the first try, the third, and every twentieth after
    /// the first.
    pub is_worth_a_warning: bool,
}

/// Repeats `call` until it succeeds, or returns its last error once `is_wanted` says no. That is asked
/// before and after each pause, and the start of a drain ends a pause early so that it is asked again.
pub(crate) async fn retry<T, E, F: Future<Output = Result<T, E>>>(
    mut backoff: Backoff,
    draining: &CancellationToken,
    is_wanted: impl Fn() -> bool,
    mut call: impl FnMut(EarlierTries<E>) -> F,
) -> Result<T, E> {
    let mut last_error = None;
    loop {
        let is_worth_a_warning = backoff.is_worth_a_warning();
        let trying = call(EarlierTries { last_error: last_error.as_ref(), is_worth_a_warning });
        let error = match trying.await {
            Ok(answer) => return Ok(answer),
            Err(error) if !is_wanted() => return Err(error),
            Err(error) => error,
        };
        if draining.is_cancelled() {
            sleep(backoff.next()).await;
        } else {
            draining.run_until_cancelled(sleep(backoff.next())).await;
        }
        if !is_wanted() {
            return Err(error);
        }
        last_error = Some(error);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_longest_with_jitter_down_to_half() {
        for (failures, full) in [(0, 1), (1, 2), (3, 8), (10, 600), (u32::MAX, 600)] {
            let wait = doubled(Duration::from_secs(1), Duration::from_secs(600), failures);
            assert!(
                (Duration::from_secs(full) / 2..=Duration::from_secs(full)).contains(&wait),
                "{wait:?}"
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_is_told_its_last_error_and_is_repeated_until_it_succeeds() {
        let call = |this: EarlierTries<u32>| {
            let failures = this.last_error.copied().unwrap_or(0);
            async move { if failures < 3 { Err(failures + 1) } else { Ok(failures) } }
        };
        let draining = CancellationToken::new();
        assert_eq!(retry(Backoff::reconnecting(), &draining, || true, call).await, Ok(3));
        assert_eq!(retry(Backoff::reconnecting(), &draining, || false, call).await, Err(1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_drain_ends_the_pause_and_no_further_call_is_made() {
        let (draining, hour) = (CancellationToken::new(), Duration::from_secs(3600));
        let (began, mut calls) = (tokio::time::Instant::now(), 0);
        let call = |_: EarlierTries<()>| {
            calls += 1;
            async { Err::<(), ()>(()) }
        };
        let retrying =
            retry(Backoff::new(hour, hour), &draining, || !draining.is_cancelled(), call);
        let drain = async {
            sleep(Duration::from_secs(1)).await;
            draining.cancel();
        };
        let (result, ()) = tokio::join!(retrying, drain);
        assert_eq!((result, calls, began.elapsed().as_secs()), (Err(()), 1, 1));
    }
}
