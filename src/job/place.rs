//! Where a job of an ordered queue stands, and where its message waits.

use serde::Serialize;

/// Rises in the order of the queue, and is never used twice.
pub(crate) type Place = u64;

/// A queue from which the sequencer takes messages.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum SequencerSource {
    /// The one that producers publish to.
    Queue,
    /// Jobs that have a long wait for their turn.
    Waiting,
    /// Jobs behind a halt.
    Parked,
}

impl SequencerSource {
    /// In the order of their indexes.
    pub const ALL: [Self; 3] = [Self::Queue, Self::Waiting, Self::Parked];
}
