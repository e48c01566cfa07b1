//! Waits that double, with jitter so that replicas do not try again in step.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// Enough to take a nanosecond past any wait.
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

    /// For trying a server again.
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

    /// True for the first failure and now and then after it, so that an outage does not flood the log.
    pub fn is_worth_a_warning(&self) -> bool {
        self.failures == 2 || self.failures.is_multiple_of(20)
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
}
