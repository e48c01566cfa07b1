//! Shows why keys of an ordered queue make no progress, and unblocks them.

use serde::Serialize;

use super::Client;
use crate::error::Error;
use crate::store::{FirstPlace, OrderSummary, Places};

#[derive(Clone, Serialize)]
pub(crate) struct OrderStatus {
    #[serde(flatten)]
    pub summary: OrderSummary,
    /// The oldest halted keys come first, and then the oldest keys on which jobs wait for a running job.
    pub keys: Vec<FirstPlace>,
}

impl Client {
    /// Returns the handle on a queue's places, or `None` if the queue has no sequencer.
    pub(super) async fn places(&self, queue: &str) -> Result<Option<Places>, Error> {
        self.check_queue(queue)?;
        if !self.config().queues[queue].is_sequenced() {
            return Ok(None);
        }
        Ok(Some(self.store().await?.places(queue)))
    }

    pub(crate) async fn require_places(&self, queue: &str) -> Result<Places, Error> {
        let not_ordered = || Error::invalid(format!("the queue {queue:?} is not `ordered`"));
        self.places(queue).await?.ok_or_else(not_ordered)
    }

    pub(crate) async fn order_status(&self, queue: &str) -> Result<OrderStatus, Error> {
        let places = self.require_places(queue).await?;
        let (summary, keys) = tokio::try_join!(places.summary(), places.list())?;
        Ok(OrderStatus { summary, keys })
    }

    /// Returns the halted keys that start with `prefix` in all ordered queues, each with its queue.
    pub(crate) async fn halted_keys(&self, prefix: &str) -> Result<Vec<(&str, FirstPlace)>, Error> {
        let mut halted = Vec::new();
        for (queue, _) in self.config().work_queues().filter(|(_, queue)| queue.is_sequenced()) {
            let keys = self.require_places(queue).await?.list().await?.into_iter();
            let keys = keys.filter(|first| first.is_halted() && first.key.starts_with(prefix));
            halted.extend(keys.map(|first| (queue.as_str(), first)));
        }
        Ok(halted)
    }

    /// Lets the jobs behind a key's first job pass it. With a `label`, only that job may be skipped.
    pub(crate) async fn skip(
        &self,
        queue: &str,
        key: &str,
        label: Option<&str>,
    ) -> Result<FirstPlace, Error> {
        let skipped = self.require_places(queue).await?.skip(key, label).await?;
        skipped.ok_or_else(|| match label {
            Some(label) => Error::invalid(format_args!(
                "{label} is no longer first on the key {key:?}, so nothing was skipped"
            )),
            None => {
                Error::other(format_args!("no job of {queue:?} has a place on the key {key:?}"))
            }
        })
    }
}
