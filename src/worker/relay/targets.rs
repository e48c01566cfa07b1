//! What a relay knows of its *targets*. A target is the queue or the exchange that a message is published to, so the jobs
//! of one queue are several destinations and one target. There is no I/O here.
//!
//! If one of several messages that are published together is for a missing exchange, the broker does not say which of the
//! others it has taken. And a queue that is nearly full may refuse one message and take the next, which would change their
//! order. So messages are published together only if each one's target has lately taken a message, and refused none.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::backoff::doubled;
use crate::job::Destination;

/// A target that has had no message for this long may have been deleted since.
const TRUSTED_FOR: Duration = Duration::from_secs(5);
/// The first pause after a failure. It doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A round tries at most this many of the targets that have failed, so that thousands of them delay no other.
const MAX_RETRIED: usize = 20;
/// A target that has not been tried for this long is forgotten, as an application may use each queue only once.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);

/// Why a target has not taken a message.
#[derive(Clone, Copy)]
pub(super) enum TargetFailure {
    /// The target does not exist, or we may not publish to it.
    Missing,
    /// The queue is full. It is likely to be so again.
    Full,
    /// The target itself may be well, as when Redis is away or another target has closed the channel.
    Unknown,
}

impl TargetFailure {
    /// The longest pause before the target is tried again, and for how long its messages are then published alone.
    fn longest_pause_and_time_alone(self) -> (Duration, Duration) {
        match self {
            Self::Missing => (Duration::from_secs(10), Duration::ZERO),
            Self::Full => (Duration::from_millis(500), FORGOTTEN_AFTER),
            Self::Unknown => (Duration::from_millis(500), TRUSTED_FOR),
        }
    }
}

#[derive(Clone, Copy)]
struct TargetState {
    last_tried: Instant,
    /// The failures since the last success.
    failures: u32,
    waits_until: Instant,
    alone_until: Instant,
}

#[derive(Default)]
pub(super) struct Targets(HashMap<Destination, TargetState>);

impl Targets {
    /// Whether a message for the target may be published together with others.
    pub fn is_trusted(&self, target: &Destination, now: Instant) -> bool {
        self.0.get(target).is_some_and(|state| {
            state.failures == 0 && state.alone_until <= now && now < state.last_tried + TRUSTED_FOR
        })
    }

    /// Returns the targets that the next round is to leave out. Of those that are due for another try, it gets the ones that
    /// have been due for longest. Their next turn comes after all others', even if they turn out to have no rows any more.
    pub fn leave_out(&mut self, now: Instant) -> Vec<&Destination> {
        self.0.retain(|_, state| now < state.last_tried + FORGOTTEN_AFTER);
        let mut failed: Vec<_> =
            self.0.iter_mut().filter(|(_, state)| state.failures > 0).collect();
        failed.sort_unstable_by_key(|(_, state)| state.waits_until);
        let due = failed.partition_point(|(_, state)| state.waits_until <= now).min(MAX_RETRIED);
        failed.drain(..due).for_each(|(_, state)| state.waits_until = now);
        failed.into_iter().map(|(target, _)| target).collect()
    }

    pub fn note_success(&mut self, target: &Destination, now: Instant) {
        let state = self.state_of(target, now);
        (state.last_tried, state.failures) = (now, 0);
    }

    pub fn note_failure(&mut self, target: &Destination, failure: TargetFailure, now: Instant) {
        let (longest_pause, time_alone) = failure.longest_pause_and_time_alone();
        let state = self.state_of(target, now);
        state.waits_until = now + doubled(FIRST_PAUSE, longest_pause, state.failures);
        state.alone_until = state.alone_until.max(now + time_alone);
        (state.last_tried, state.failures) = (now, state.failures.saturating_add(1));
    }

    fn state_of(&mut self, target: &Destination, now: Instant) -> &mut TargetState {
        let new = TargetState { last_tried: now, failures: 0, waits_until: now, alone_until: now };
        self.0.entry(target.clone()).or_insert(new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn queue(name: impl ToString) -> Destination {
        Destination::Queue(name.to_string())
    }

    #[test]
    fn trust_needs_a_recent_success_and_a_queue_that_has_not_been_full() {
        let (mut targets, start) = (Targets::default(), Instant::now());
        let (missing, full) = (queue("missing"), queue("full"));
        assert!(!targets.is_trusted(&missing, start));
        targets.note_failure(&missing, TargetFailure::Missing, start);
        targets.note_failure(&full, TargetFailure::Full, start);
        assert_eq!(targets.leave_out(start).len(), 2);
        assert_eq!(targets.leave_out(start + SECOND).len(), 0);
        assert!(!targets.is_trusted(&missing, start + SECOND));

        targets.note_success(&missing, start + SECOND);
        targets.note_success(&full, start + SECOND);
        assert!(targets.is_trusted(&missing, start + SECOND));
        assert!(!targets.is_trusted(&full, start + SECOND));
        assert!(!targets.is_trusted(&missing, start + SECOND + TRUSTED_FOR));
    }

    #[test]
    fn many_failed_targets_take_turns() {
        let (mut targets, start) = (Targets::default(), Instant::now());
        let all: Vec<_> = (0..3 * MAX_RETRIED).map(queue).collect();
        all.iter().for_each(|target| targets.note_failure(target, TargetFailure::Missing, start));
        let mut untried = all.clone();
        for round in 1..=3 {
            let left_out = targets.leave_out(start + SECOND * round);
            assert_eq!(left_out.len(), 2 * MAX_RETRIED);
            untried.retain(|target| left_out.contains(&target));
        }
        assert_eq!(untried, []);
        assert_eq!(targets.leave_out(start + FORGOTTEN_AFTER).len(), 0);
    }
}
