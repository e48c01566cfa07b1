//! A *rotation* reaches jobs in the middle of a queue, by moving the jobs before them to its back. The
//! sequencer does that, and a job that it has moved is *passed*. A lower place is an older job.
//!
//! That keeps the queue's order as a circle, so what matters is where a rotation ends. It ends with the
//! oldest job in front: at once if only younger jobs were passed, and otherwise when the oldest passed job
//! is back.

use rustc_hash::FxHashSet;

use crate::job::Place;

pub(super) struct QueueRotation {
    sought: FxHashSet<Place>,
    oldest_passed: Option<Place>,
    /// The rotation ends after this many more messages, as those that it seeks may be lost.
    reads_left: usize,
}

impl QueueRotation {
    /// One pass finds the places, and a second is enough to bring the oldest job to the front.
    /// `messages` is the length of the queue.
    pub fn to_reach(places: Vec<Place>, messages: usize) -> Self {
        Self { sought: places.into_iter().collect(), ..Self::whole(2 * messages) }
    }

    /// A rotation that seeks no place, and ends after it has read this many messages. The sequencer makes one when
    /// Redis asks it to read all waiting and parked jobs.
    pub fn whole(messages: usize) -> Self {
        Self { sought: FxHashSet::default(), oldest_passed: None, reads_left: messages }
    }

    pub fn note_passed(&mut self, place: Place) {
        self.oldest_passed = Some(self.oldest_passed.map_or(place, |oldest| oldest.min(place)));
    }

    /// Notes a message that has been read, and returns whether the rotation ends with it.
    pub fn ends_with(&mut self, place: Place) -> bool {
        self.reads_left = self.reads_left.saturating_sub(1);
        if self.sought.remove(&place) && self.sought.is_empty() {
            match self.oldest_passed.take().filter(|&oldest| oldest < place) {
                Some(oldest) => drop(self.sought.insert(oldest)),
                None => return true,
            }
        }
        self.reads_left == 0
    }
}
