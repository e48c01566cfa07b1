//! The threads that decode large and compressed bodies.

use std::thread::available_parallelism;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use crate::broker::Delivery;

/// How long a delivery can hold decoding back, as the broker may be blocked.
const MAX_HOLD: Duration = Duration::from_secs(2);

/// Decoding only computes, so more threads than processors would just hold more bodies at once.
pub(super) struct Decoders {
    count: u32,
    free: Semaphore,
    awaited_acks: TaskTracker,
}

impl Default for Decoders {
    fn default() -> Self {
        let (count, awaited_acks) =
            (available_parallelism().map_or(1, usize::from), TaskTracker::new());
        awaited_acks.close();
        Self { count: count as u32, free: Semaphore::new(count), awaited_acks }
    }
}

impl Decoders {
    /// Holds decoding back until this delivery is settled. That is for one which must not meet a
    /// further crash, as it is near its delivery limit or is about to become a dead letter.
    pub fn hold_until_ack(&self, delivery: &mut Delivery) {
        let (until_ack, acked) = oneshot::channel::<()>();
        delivery.on_ack_received(move || drop(until_ack));
        self.awaited_acks.spawn(timeout(MAX_HOLD, acked));
    }

    pub async fn take_one(&self) -> Option<SemaphorePermit<'_>> {
        self.take(1).await
    }

    /// No other body is decoded until the permit is dropped.
    pub async fn take_all(&self) -> Option<SemaphorePermit<'_>> {
        self.take(self.count).await
    }

    /// The semaphore is never closed, so this always gives a permit.
    async fn take(&self, count: u32) -> Option<SemaphorePermit<'_>> {
        let _ = timeout(MAX_HOLD, self.awaited_acks.wait()).await;
        self.free.acquire_many(count).await.ok()
    }
}
