//! What a replica's sequencer of one queue tells the rest of the replica, for its metrics and readiness.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::worker::unsettled::UNREADY_AFTER;

#[derive(Default)]
pub(in crate::worker) struct SequencerStatus {
    /// The size of the messages that the sequencer holds.
    held_bytes: AtomicUsize,
    /// Since when the replica has been unable to forward jobs, and why. It is set only while the replica has the
    /// sequencer's *lease*, by which Redis picks the replica that is to be the sequencer.
    failure: Mutex<Option<(Instant, String)>>,
}

impl SequencerStatus {
    pub fn held_bytes(&self) -> usize {
        self.held_bytes.load(Ordering::Relaxed)
    }

    pub fn set_held_bytes(&self, bytes: usize) {
        self.held_bytes.store(bytes, Ordering::Relaxed);
    }

    pub fn note_failure(&self, cause: String) {
        let mut failure = self.failure.lock();
        *failure = Some((failure.take().map_or_else(Instant::now, |(since, _)| since), cause));
    }

    pub fn clear_failure(&self) {
        self.failure.lock().take();
    }

    /// Why no job is forwarded, once that has lasted long enough to make the replica unready.
    pub fn trouble(&self) -> Option<String> {
        let (since, cause) = self.failure.lock().clone()?;
        (since.elapsed() >= UNREADY_AFTER).then_some(cause)
    }
}
