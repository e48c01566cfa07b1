//! One lock request with a lock client of its own, for callers that are not jobs.

use std::sync::Arc;

use tokio::time::Instant;

use super::client::{LockClient, RequestId};
use super::commit::Commit;
use super::event::{CommitAnswer, LockEvent};
use super::request::LockRequest;
use crate::store::error::StoreError;
use crate::store::handle::Store;
use crate::store::session::UNUSED_STATE_BOUND;

/// A lock request that waits for its grant, and then holds the lease. Dropping this releases the
/// request.
pub(crate) struct SingleLock {
    /// The client is `None` only during `drop`.
    client: Option<LockClient>,
    request: Arc<LockRequest>,
    id: RequestId,
    /// Whether the request under `id` has been made, and has not been dropped or refused since.
    is_asked: bool,
    /// Once the lease is ending, this is the time by which the holder must be gone.
    gone_by: Option<Instant>,
}

impl Store {
    pub fn single_lock(&self, request: LockRequest) -> SingleLock {
        let client = Some(self.lock_client(UNUSED_STATE_BOUND));
        SingleLock { client, request: request.into(), id: 0, is_asked: false, gone_by: None }
    }
}

impl SingleLock {
    async fn next(&mut self) -> Vec<LockEvent> {
        let Some(client) = &mut self.client else { return std::future::pending().await };
        let events: Vec<_> = client.next().await.into_iter().map(|(_, event)| event).collect();
        for event in &events {
            if let LockEvent::Expiring(time) = event {
                self.gone_by = Some(*time);
            }
        }
        events
    }

    /// Makes the request if need be, and waits for its next event. Returns the token of the grant, or
    /// `None` while the request waits in a line in Redis, where it stays only while this is polled. After an
    /// error this may be called again. It is cancel safe.
    pub async fn token(&mut self) -> Result<Option<u64>, StoreError> {
        loop {
            if let Some(client) = self.client.as_mut().filter(|_| !self.is_asked) {
                (self.id, self.is_asked) = (self.id + 1, true);
                let kept_locks = Vec::new();
                client.acquire(self.id, self.request.clone(), kept_locks);
            }
            let mut status = None;
            for event in self.next().await {
                self.is_asked &= !matches!(event, LockEvent::Dropped(_) | LockEvent::Refused(_));
                status = match event {
                    LockEvent::Granted(grant) => Some(Ok(Some(grant.token))),
                    LockEvent::Waiting { .. } => Some(Ok(None)),
                    // A request that was dropped with no error is made again by the next turn of the loop.
                    LockEvent::Dropped(error) => error.map(Err),
                    LockEvent::Refused(error) => Some(Err(error)),
                    _ => status,
                };
            }
            if let Some(status) = status {
                return status;
            }
        }
    }

    /// Renews the lease for as long as this is polled. Resolves when the lease is lost or about to be,
    /// with the time by which the holder must be gone. This is cancel safe.
    pub async fn keep_renewing(&mut self) -> Instant {
        loop {
            if let Some(time) = self.gone_by {
                return time;
            }
            self.next().await;
        }
    }

    /// Commits, releases the locks, and waits for the outcome, however long Redis takes to tell it.
    pub async fn commit(mut self, commit: Commit) -> CommitAnswer {
        if let Some(client) = &mut self.client {
            client.commit(self.id, commit);
        }
        loop {
            for event in self.next().await {
                if let LockEvent::Committed(committed) = event {
                    return committed;
                }
            }
        }
    }

    /// Releases the locks, and waits for Redis's answer. If Redis cannot be reached, the lease expires.
    pub async fn release(mut self) {
        if let Some(client) = &mut self.client {
            client.release(self.id);
            client.flush().await;
        }
    }
}

impl Drop for SingleLock {
    fn drop(&mut self) {
        let Some(mut client) = self.client.take() else { return };
        client.release(self.id);
        let store = client.store().clone();
        // `drop` cannot wait, so a task sends the release.
        store.0.releases.spawn_on(async move { client.flush().await }, &store.0.runtime);
    }
}
