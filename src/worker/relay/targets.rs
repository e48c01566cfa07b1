//! What a relay knows of the queues and exchanges that it publishes to, its *targets*. There is no I/O here.
//!
//! If one of several messages that are published together has a bad target, the broker does not say which, nor which of
//! the others it has taken. And a queue that is nearly full may refuse one message and take the next, which would change
//! their order. So messages are published together only if their targets have lately taken one.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::job::Destination;

/// For this long after a failure, each message for a target is published alone.
const ALONE_FOR: Duration = Duration::from_secs(10);
/// Past this many targets, those with no failure are forgotten, as an application may use each queue only once.
const MAX_TARGETS: usize = 10_000;

#[derive(Clone, Copy)]
struct Standing {
    waits_until: Instant,
    alone_until: Instant,
}

#[derive(Default)]
pub(super) struct Targets(HashMap<Destination, Standing>);

impl Targets {
    /// Whether a message for the target may be published together with others.
    pub fn is_proven(&self, target: &Destination, now: Instant) -> bool {
        self.0.get(target).is_some_and(|standing| standing.alone_until <= now)
    }

    /// The targets to which nothing is to be published yet.
    pub fn waiting(&self, now: Instant) -> impl Iterator<Item = &Destination> {
        self.0.iter().filter(move |(_, it)| it.waits_until > now).map(|(target, _)| target)
    }

    pub fn note_success(&mut self, target: &Destination, now: Instant) {
        if !self.0.contains_key(target) {
            if self.0.len() >= MAX_TARGETS {
                self.0.retain(|_, standing| standing.alone_until > now);
            }
            self.0.insert(target.clone(), Standing { waits_until: now, alone_until: now });
        }
    }

    /// Makes the target wait for `pause`, and has its messages published alone for some time after that.
    pub fn note_failure(&mut self, target: &Destination, pause: Duration, now: Instant) {
        let waits_until = now + pause;
        self.0
            .insert(target.clone(), Standing { waits_until, alone_until: waits_until + ALONE_FOR });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_proven_by_a_success_and_a_failure_outlasts_the_next_success() {
        let (mut targets, target) = (Targets::default(), Destination::Queue("q".into()));
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        assert!(!targets.is_proven(&target, start));
        targets.note_success(&target, start);
        assert!(targets.is_proven(&target, start));

        targets.note_failure(&target, second, start);
        assert_eq!(targets.waiting(start).collect::<Vec<_>>(), [&target]);
        assert_eq!(targets.waiting(start + second).count(), 0);
        targets.note_success(&target, start + second);
        assert!(!targets.is_proven(&target, start + ALONE_FOR));
        assert!(targets.is_proven(&target, start + second + ALONE_FOR));
    }
}
