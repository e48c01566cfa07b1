//! Reading and changing state from outside a job.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};
use tokio::time::timeout;

use super::Client;
use crate::error::{Error, ErrorKind};
use crate::store::{Commit, Committed, Outputs};

/// Within the life of a commit's receipt, so that "lost" can be believed.
const COMMIT_PATIENCE: Duration = Duration::from_secs(30);

impl Client {
    /// A key's last committed value. It takes no lock.
    pub async fn state<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let values = self.store().await?.read_state(&[key.to_owned()]).await?;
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
        self.write_state([(key.to_owned(), value)].into(), None).await
    }

    /// Deletes a key's value, once it has the key's write lock.
    pub async fn delete_state(&self, key: &str) -> Result<(), Error> {
        self.set_state(key, RawValue::NULL).await
    }

    /// Changes all the keys in one step.
    pub(crate) async fn write_state(
        &self,
        state: BTreeMap<String, Box<RawValue>>,
        state_expiry: Option<Duration>,
    ) -> Result<(), Error> {
        let bound = self.config().bounds.state;
        if state.values().any(|value| value.get().len() > bound.0) {
            return Err(Error::invalid(format!(
                "the value is larger than bounds.state, which is {bound}"
            )));
        }
        let commit = Commit {
            state: &state,
            state_expiry,
            records: &[],
            outputs: &Outputs::default(),
            remember: Duration::ZERO,
        };
        loop {
            let mut lease =
                state.keys().fold(self.lock(), |lock, key| lock.write(key)).into_lease().await?;
            let unknown = |_| {
                Error::new(
                    ErrorKind::Unavailable,
                    "Redis stopped answering, so the change may or may not have been made",
                )
            };
            if timeout(COMMIT_PATIENCE, lease.commit(&commit)).await.map_err(unknown)?
                == Committed::Yes
            {
                return Ok(());
            }
        }
    }
}
