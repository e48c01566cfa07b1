//! Says where a job of an ordered queue stands, and in which queue its message waits.

use serde::{Serialize, Serializer};

/// A job's number in an ordered queue. Places rise in the order of the queue, and none is used twice.
pub(crate) type Place = u64;

/// A queue from which the sequencer takes messages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SequencerSource {
    /// The queue that producers publish to.
    Queue,
    /// The queue of the jobs that have a long wait for their turn, and whose keys have no overflow queue of their own.
    Waiting,
    /// The queue of the jobs that are halted behind a dead letter.
    Parked,
    /// The overflow queue of this number, which has the backlog of one key.
    Overflow(usize),
}

impl SequencerSource {
    /// The sources that every sequencer has.
    pub const FIXED: [Self; 3] = [Self::Queue, Self::Waiting, Self::Parked];

    /// Lists `count` sources in the order of their indexes.
    pub fn first(count: usize) -> impl Iterator<Item = Self> + Clone {
        Self::FIXED.into_iter().chain((0..).map(Self::Overflow)).take(count)
    }

    pub fn index(self) -> usize {
        match self {
            Self::Queue => 0,
            Self::Waiting => 1,
            Self::Parked => 2,
            Self::Overflow(number) => Self::FIXED.len() + number,
        }
    }

    pub fn overflow_number(self) -> Option<usize> {
        self.index().checked_sub(Self::FIXED.len())
    }
}

/// Redis counts the places of an overflow queue among the waiting ones, and keeps the queue's number with each.
impl Serialize for SequencerSource {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Queue => serializer.serialize_str("queue"),
            Self::Waiting => serializer.serialize_str("waiting"),
            Self::Parked => serializer.serialize_str("parked"),
            Self::Overflow(number) => serializer.collect_str(&format_args!("waiting:{number}")),
        }
    }
}
