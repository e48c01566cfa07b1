//! A single request, for callers that are not jobs.

use std::sync::Arc;

use tokio::time::Instant;

use super::claim::{Commit, LockRequest};
use super::error::StoreError;
use super::handle::Store;
use super::news::{Committed, LockEvent};
use super::requests::{LockClient, RequestId};

/// A claim on its way to a grant, and then its lease. Dropping it releases it.
pub(crate) struct Request {
    /// `None` only while it is dropped.
    requests: Option<LockClient>,
    claim: Arc<LockRequest>,
    id: RequestId,
    is_asked: bool,
    /// Set once the lease is ending.
    gone_by: Option<Instant>,
}

impl Store {
    pub fn request(&self, claim: LockRequest) -> Request {
        let requests = Some(self.requests(0));
        Request { requests, claim: claim.into(), id: 0, is_asked: false, gone_by: None }
    }
}

impl Request {
    async fn next(&mut self) -> Vec<LockEvent> {
        let Some(requests) = &mut self.requests else { return std::future::pending().await };
        let news: Vec<_> = requests.next().await.into_iter().map(|(_, news)| news).collect();
        for news in &news {
            if let LockEvent::Expiring(time) = news {
                self.gone_by = Some(*time);
            }
        }
        news
    }

    /// Asks, or waits for news of what was asked: the token of the grant, or `None` while it stands
    /// in line. It must be polled to keep its place. After an error it may be called again. Cancel safe.
    pub async fn token(&mut self) -> Result<Option<u64>, StoreError> {
        loop {
            if let Some(requests) = self.requests.as_mut().filter(|_| !self.is_asked) {
                (self.id, self.is_asked) = (self.id + 1, true);
                requests.ask(self.id, self.claim.clone(), Vec::new());
            }
            let mut status = None;
            for news in self.next().await {
                self.is_asked &= !matches!(news, LockEvent::Dropped(_) | LockEvent::Refused(_));
                status = match news {
                    LockEvent::Granted(grant) => Some(Ok(Some(grant.token))),
                    LockEvent::Waiting { .. } => Some(Ok(None)),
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

    /// Renews for as long as it is polled. Resolves when the lease is lost or about to be, with the
    /// time by which the holder must be gone. Cancel safe.
    pub async fn keep(&mut self) -> Instant {
        loop {
            if let Some(time) = self.gone_by {
                return time;
            }
            self.next().await;
        }
    }

    /// Commits and releases, however long Redis takes to say what came of it.
    pub async fn commit(mut self, commit: Commit) -> Committed {
        self.requests
            .iter_mut()
            .zip([commit])
            .for_each(|(requests, commit)| requests.commit(self.id, commit));
        loop {
            for news in self.next().await {
                if let LockEvent::Committed(committed) = news {
                    return committed;
                }
            }
        }
    }

    /// Releases, and waits to hear so. If Redis cannot be told, the lease lapses.
    pub async fn release(mut self) {
        if let Some(requests) = &mut self.requests {
            requests.release(self.id);
            requests.flush().await;
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let Some(mut requests) = self.requests.take() else { return };
        requests.release(self.id);
        let store = requests.store().clone();
        store.0.releases.spawn_on(async move { requests.flush().await }, &store.0.runtime);
    }
}
