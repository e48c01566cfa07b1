//! Says where a job of an ordered queue stands, and in which queue its message waits.

use serde::Serialize;

/// A job's number in an ordered queue. Places rise in the order of the queue, and none is used twice.
pub(crate) type Place = u64;

/// A queue from which the sequencer takes messages.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum SequencerSource {
    /// The queue that producers publish to.
    Queue,
    /// The queue of the jobs that have a long wait for their turn.
    Waiting,
    /// The queue of the jobs that are halted behind a dead letter.
    Parked,
}

impl SequencerSource {
    /// All sources, listed so that `source as usize` is the index of each.
    pub const ALL: [Self; 3] = [Self::Queue, Self::Waiting, Self::Parked];
}
