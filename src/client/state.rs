//! Reads and changes state from outside a job.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};
use tokio::time::timeout;

use super::Client;
use super::lock::this_process;
use crate::error::{Error, ErrorKind};
use crate::store::{ChangeAuthor, Commit, CommitAnswer, HistoryWrite, SingleLock, StateChange};

/// Redis keeps proof of a commit for longer than this, so an answer of "lease lost" that arrives in
/// time means that nothing was written.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);

impl Client {
    /// Returns a key's last committed value. This takes no lock, and fails while Redis is known to
    /// have lost data.
    pub async fn state<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let store = self.store().await?;
        let values = store.read_state(&[key.to_owned()]).await?;
        if let Some(loss) = store.loss() {
            return Err(Error::new(ErrorKind::Unavailable, loss));
        }
        let json = values.first().map_or("null", |value| value.get());
        serde_json::from_str(json).map_err(|cause| {
            Error::invalid(format!("the state of {key:?} is not of the type asked for: {cause}"))
        })
    }

    /// Sets a key's value, once it has the key's write lock.
    pub async fn set_state(
        &self,
        key: &str,
        value: &(impl Serialize + ?Sized),
    ) -> Result<(), Error> {
        let value = to_raw_value(value)
            .map_err(|cause| Error::invalid(format!("the value is not JSON: {cause}")))?;
        let state_expiry = None;
        self.write_state([(key.to_owned(), value)].into(), state_expiry).await
    }

    /// Deletes a key's value, once it has the key's write lock.
    pub async fn delete_state(&self, key: &str) -> Result<(), Error> {
        self.set_state(key, RawValue::NULL).await
    }

    /// Changes all the keys in one step. If the lease is lost first, it locks them and tries again.
    pub(crate) async fn write_state(
        &self,
        state: BTreeMap<String, Box<RawValue>>,
        state_expiry: Option<Duration>,
    ) -> Result<(), Error> {
        state.iter().try_for_each(|(key, value)| self.check_state(key, value))?;
        let keys = Vec::from_iter(state.keys().cloned());
        loop {
            let changes = state.clone().into_iter();
            let changes =
                changes.map(|(key, value)| (key, StateChange { value, expiry: state_expiry }));
            let lease = self.lock_for_writing(&keys).await?;
            if self.commit_unless_lease_lost(lease, changes.collect()).await? {
                return Ok(());
            }
        }
    }

    pub(super) fn check_state(&self, key: &str, value: &RawValue) -> Result<(), Error> {
        let bound = self.config().bounds.state;
        if value.get().len() > bound.0 {
            return Err(Error::invalid(format!(
                "the value is larger than bounds.state, which is {bound}"
            )));
        }
        self.check_key(key)
    }

    /// Waits for the keys' write locks, and returns the granted request with its fencing token.
    pub(super) async fn lock_for_writing(
        &self,
        keys: &[String],
    ) -> Result<(SingleLock, u64), Error> {
        keys.iter().fold(self.lock(), |lock, key| lock.write(key)).into_lease().await
    }

    /// Commits the changes and releases the keys. Returns false, with nothing written, if the lease
    /// was lost.
    pub(super) async fn commit_unless_lease_lost(
        &self,
        (lease, fence): (SingleLock, u64),
        state: BTreeMap<String, StateChange>,
    ) -> Result<bool, Error> {
        let mut commit = Commit { state, ..Commit::default() };
        // A client cannot know which job a key belongs to, so it takes the largest `history` of all
        // jobs, and adds only to a history that exists already.
        if let Some(keep @ 1..) = self.config().jobs.values().map(|job| job.history).max() {
            let author = ChangeAuthor { job: "(client)", id: this_process(), fence };
            let write = |(key, change): (&String, &StateChange)| {
                HistoryWrite::new(key, &change.value, change.expiry, author, keep)
            };
            commit.history = commit.state.iter().map(write).map(HistoryWrite::if_kept).collect();
        }
        let message = "Redis stopped answering, so the change may or may not have been made";
        let unknown = |_| Error::new(ErrorKind::Unavailable, message);
        match timeout(COMMIT_TIMEOUT, lease.commit(commit)).await.map_err(unknown)? {
            CommitAnswer::Refused(error) => Err(error.into()),
            committed => Ok(matches!(committed, CommitAnswer::Committed)),
        }
    }
}
