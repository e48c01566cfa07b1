//! How many messages, and how many bytes, the sequencer takes from each source at once. Its *sources* are the
//! producers' queue (`Queue`), the queues of jobs with a long wait for their turn, and that of parked jobs.
//!
//! The window on the producers' queue never changes: after a crash, RabbitMQ keeps the order of what it
//! takes back only for a consumer with the same prefetch. Once the bodies held from that queue exceed its
//! share of the byte budget, the sequencer stops reading, and moves waiting jobs out. They go to the other
//! sources, whose windows therefore follow the size of the bodies.

use crate::job::{MAX_OVERFLOW_QUEUES, SequencerSource};

/// After this many bodies in a row of at most half of `largest_body`, that size is halved.
const SMALL_BODIES_TO_FORGET: usize = 1024;
/// The sequencer, unlike other consumers, reconnects to change a window. A wider window
/// thus costs a new connection, so it must be at least this many times as wide.
const WORTHWHILE_WIDENING: usize = 4;

pub(super) struct SequencerWindows {
    widest: usize,
    budget: usize,
    largest_body: usize,
    small_bodies: usize,
}

impl SequencerWindows {
    /// `budget` is the bytes of all sources together.
    pub fn new(widest: usize, budget: usize) -> Self {
        Self { widest, budget, largest_body: 0, small_bodies: 0 }
    }

    pub fn budget_of(&self, source: SequencerSource) -> usize {
        match source {
            SequencerSource::Queue => self.budget / 2,
            SequencerSource::Waiting | SequencerSource::Parked => self.budget / 8,
            SequencerSource::Overflow(_) => self.budget / 4 / MAX_OVERFLOW_QUEUES,
        }
    }

    /// An overflow queue feeds one key, so it needs a narrower window than a source that feeds many.
    fn widest_of(&self, source: SequencerSource) -> usize {
        if source.overflow_number().is_some() { self.widest.div_ceil(4) } else { self.widest }
    }

    pub fn note_body(&mut self, bytes: usize) {
        self.largest_body = self.largest_body.max(bytes);
        self.small_bodies = if 2 * bytes > self.largest_body { 0 } else { self.small_bodies + 1 };
        if self.small_bodies >= SMALL_BODIES_TO_FORGET {
            (self.largest_body, self.small_bodies) = (self.largest_body / 2, 0);
        }
    }

    /// The window for a new connection.
    pub fn of(&self, source: SequencerSource) -> usize {
        let fitting = self.budget_of(source) / self.largest_body.next_power_of_two();
        if source == SequencerSource::Queue {
            self.widest
        } else {
            fitting.clamp(1, self.widest_of(source))
        }
    }

    /// Whether a source needs a new connection, given its window and the bytes that it holds.
    pub fn must_change(&self, source: SequencerSource, window: usize, held_bytes: usize) -> bool {
        let wanted = self.of(source);
        if wanted < window {
            held_bytes > self.budget_of(source)
        } else {
            wanted > window && wanted >= self.widest_of(source).min(WORTHWHILE_WIDENING * window)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_narrows_only_past_its_bytes_and_widens_once_bodies_are_small_again() {
        let mut windows = SequencerWindows::new(1024, 32 << 20);
        windows.note_body(2_000_000);
        assert_eq!(SequencerSource::FIXED.map(|source| windows.of(source)), [1024, 2, 2]);
        assert!(!windows.must_change(SequencerSource::Waiting, 1024, 2_000_000));
        assert!(windows.must_change(SequencerSource::Waiting, 1024, 6_000_000));
        assert!(!windows.must_change(SequencerSource::Queue, 1024, usize::MAX));

        (0..SMALL_BODIES_TO_FORGET).for_each(|_| windows.note_body(100));
        assert!(!windows.must_change(SequencerSource::Waiting, 2, 0));
        (0..SMALL_BODIES_TO_FORGET).for_each(|_| windows.note_body(100));
        assert!(windows.must_change(SequencerSource::Waiting, 2, 0));
    }
}
