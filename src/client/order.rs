//! Shows why keys of an ordered queue make no progress, and unblocks them.
//!
//! Each job of an ordered queue has a *place* in Redis, which is its number in the queue's order.
//! A key's *head* is the job that is first on it. A key is *halted* while its head is a dead
//! letter.

use serde::Serialize;

use super::Client;
use crate::error::Error;
use crate::store::{FirstPlace, OrderSummary, Places};

#[derive(Clone, Serialize)]
pub(crate) struct OrderStatus {
    #[serde(flatten)]
    pub summary: OrderSummary,
    /// The heads of the oldest halted keys, and then of the oldest keys on which jobs wait for a
    /// running job.
    pub keys: Vec<FirstPlace>,
}

impl Client {
    /// Returns the handle on a queue's places, or `None` if the queue has no sequencer. A queue has one
    /// if it is `ordered`, or if one of its jobs has `debounce`.
    pub(super) async fn places(&self, queue: &str) -> Result<Option<Places>, Error> {
        self.check_queue(queue)?;
        if !self.config().queues[queue].is_sequenced() {
            return Ok(None);
        }
        Ok(Some(self.store().await?.places(queue)))
    }

    async fn require_places(&self, queue: &str) -> Result<Places, Error> {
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
            let keys = keys.filter(|head| head.is_halted() && head.key.starts_with(prefix));
            halted.extend(keys.map(|head| (queue.as_str(), head)));
        }
        Ok(halted)
    }

    /// Returns a key's head, then the job that the head waits for, and so on to the end of the
    /// chain.
    pub(crate) async fn explain_key(
        &self,
        queue: &str,
        key: &str,
    ) -> Result<Vec<FirstPlace>, Error> {
        Ok(self.require_places(queue).await?.explain(key).await?)
    }

    /// Lets the jobs behind a key's head pass it, and returns the head. If a `label` is given, the
    /// head is skipped only if it is the job with that label, which is a job's name and its id.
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
