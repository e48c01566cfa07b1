//! A bound on how many large or compressed bodies are decoded at once.

use std::thread::available_parallelism;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use crate::broker::Delivery;

/// Decoding waits at most this long for an ack, as the broker may be blocked.
const MAX_PAUSE: Duration = Duration::from_secs(2);

/// The pool has a permit for each processor. Decoding only computes, so more threads would just hold
/// more bodies in memory at once.
pub(super) struct DecoderPool {
    size: u32,
    permits: Semaphore,
    awaited_acks: TaskTracker,
}

impl Default for DecoderPool {
    fn default() -> Self {
        let size = available_parallelism().map_or(1, usize::from);
        let awaited_acks = TaskTracker::new();
        // A closed tracker still takes tasks. Closing it lets `wait` return whenever it has none.
        awaited_acks.close();
        Self { size: size as u32, permits: Semaphore::new(size), awaited_acks }
    }
}

impl DecoderPool {
    /// Pauses all decoding until this delivery is acked. Decoding another body can crash the daemon, and
    /// this message would then be delivered again. That matters if it is near its delivery limit, or is about to
    /// become a dead letter.
    pub fn pause_until_ack(&self, delivery: &mut Delivery) {
        let (until_ack, acked) = oneshot::channel::<()>();
        delivery.on_ack_received(move || drop(until_ack));
        self.awaited_acks.spawn(timeout(MAX_PAUSE, acked));
    }

    pub async fn take_one(&self) -> Option<SemaphorePermit<'_>> {
        self.take(1).await
    }

    /// No other body is decoded until the returned permit is dropped.
    pub async fn take_all(&self) -> Option<SemaphorePermit<'_>> {
        self.take(self.size).await
    }

    /// The semaphore is never closed, so this always gives a permit.
    async fn take(&self, count: u32) -> Option<SemaphorePermit<'_>> {
        let _ = timeout(MAX_PAUSE, self.awaited_acks.wait()).await;
        self.permits.acquire_many(count).await.ok()
    }
}
