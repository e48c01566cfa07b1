//! Reading and watching state. It is written only by commits.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::FutureExt;
use serde_json::value::RawValue;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::connect::{Finder, Subscription};
use super::{Store, StoreError};
use crate::backoff::Backoff;

/// How often a watch reads its key, for the changes that are not announced: expiry, or a gap.
const WATCH_POLL: Duration = Duration::from_secs(1);

fn parse(key: &str, value: Option<&[u8]>) -> Result<Box<RawValue>, StoreError> {
    serde_json::from_slice(value.unwrap_or(b"null")).map_err(|_| {
        StoreError::Malformed(format!(
            "the state of {key:?} is not JSON; replace it with `state set`"
        ))
    })
}

impl Store {
    fn state_key(&self, key: &str) -> String {
        self.key(format_args!("state:{key}"))
    }

    /// The keys' values at one moment; JSON null where unset.
    pub async fn read_state(&self, keys: &[String]) -> Result<Vec<Box<RawValue>>, StoreError> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let names: Vec<String> = keys.iter().map(|key| self.state_key(key)).collect();
        let (values,): (Vec<Option<Vec<u8>>>,) =
            self.query(redis::pipe().cmd("MGET").arg(names)).await?;
        keys.iter().zip(values).map(|(key, value)| parse(key, value.as_deref())).collect()
    }

    /// The keys that have state and start with `prefix`. This scans Redis, in small steps.
    pub async fn list_state(&self, prefix: &str) -> Result<BTreeSet<String>, StoreError> {
        let escape = |c| "\\*?[]".contains(c).then_some('\\').into_iter().chain([c]);
        let pattern: String =
            self.state_key(prefix).chars().flat_map(escape).chain(['*']).collect();
        let common = self.state_key("").len();
        let (mut keys, mut cursor) = (BTreeSet::new(), 0);
        loop {
            let mut scan = redis::pipe();
            scan.cmd("SCAN").arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT").arg(1000);
            let ((next, page),): ((u64, Vec<String>),) = self.query(&scan).await?;
            keys.extend(page.iter().filter_map(|key| key.get(common..)).map(str::to_owned));
            if next == 0 {
                return Ok(keys);
            }
            cursor = next;
        }
    }

    pub fn watch_state(&self, key: &str) -> Watch {
        Watch {
            store: self.clone(),
            key: key.to_owned(),
            finder: Finder::default(),
            subscription: None,
            last: None,
        }
    }
}

/// One key's value, and then each new one.
pub(crate) struct Watch {
    store: Store,
    key: String,
    finder: Finder,
    subscription: Option<Subscription>,
    last: Option<Vec<u8>>,
}

impl Watch {
    /// Outlasts an outage, but then gives only the latest of the changes made meanwhile.
    pub async fn next(&mut self) -> Result<Box<RawValue>, StoreError> {
        let mut backoff = Backoff::reconnecting();
        loop {
            match self.observe().await {
                Ok(value) if self.last.as_ref() == Some(&value) => {}
                Ok(value) => return parse(&self.key, Some(self.last.insert(value))),
                Err(error) => {
                    if backoff.is_worth_a_warning() {
                        warn!("{error}; still watching");
                    }
                    sleep(backoff.next()).await;
                }
            }
        }
    }

    async fn observe(&mut self) -> Result<Vec<u8>, StoreError> {
        let session = &self.store.0.session;
        let (mut subscription, patience) = match self.subscription.take() {
            Some(subscription) => (subscription, WATCH_POLL),
            None => {
                let (node, _) = self.finder.find(&session.config, &session.meta_key()).await?;
                (
                    node.subscribe(&self.store.key(format_args!("changed:{}", self.key))).await?,
                    Duration::ZERO,
                )
            }
        };
        let mut announced =
            timeout(patience, subscription.messages.next()).await.ok().transpose()?;
        let value = loop {
            if let Some(value) = announced.filter(|value| !value.is_empty()) {
                break value;
            }
            let read: Option<Vec<u8>> = redis::cmd("GET")
                .arg(self.store.state_key(&self.key))
                .query_async(&mut subscription.connection)
                .await?;
            // Announcements that came before the answer are older than it, so they go first.
            announced = subscription.messages.next().now_or_never().transpose()?;
            if announced.is_none() {
                break read.unwrap_or_else(|| b"null".to_vec());
            }
        };
        self.subscription = Some(subscription);
        Ok(value)
    }
}
