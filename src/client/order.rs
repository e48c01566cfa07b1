//! Seeing why the keys of an ordered queue stand still, and freeing them.

use serde::Serialize;

use super::Client;
use crate::error::Error;
use crate::store::{Head, OrderSummary, Places};

#[derive(Clone, Serialize)]
pub(crate) struct OrderStatus {
    #[serde(flatten)]
    pub summary: OrderSummary,
    /// The halted keys, and then those on which jobs wait for a running one; the oldest of each.
    pub keys: Vec<Head>,
}

impl Client {
    /// `None` for a queue that has no sequencer.
    pub(super) async fn places(&self, queue: &str) -> Result<Option<Places>, Error> {
        self.check_queue(queue)?;
        if !self.config().queues[queue].is_sequenced() {
            return Ok(None);
        }
        Ok(Some(self.store().await?.places(queue)))
    }

    async fn ordered(&self, queue: &str) -> Result<Places, Error> {
        let not_ordered = || Error::invalid(format!("the queue {queue:?} is not `ordered`"));
        self.places(queue).await?.ok_or_else(not_ordered)
    }

    pub(crate) async fn order_status(&self, queue: &str) -> Result<OrderStatus, Error> {
        let places = self.ordered(queue).await?;
        let (summary, keys) = tokio::try_join!(places.summary(), places.list())?;
        Ok(OrderStatus { summary, keys })
    }

    /// The halted keys of all ordered queues that start with `prefix`, each with its queue.
    pub(crate) async fn halted_keys(&self, prefix: &str) -> Result<Vec<(&str, Head)>, Error> {
        let mut halted = Vec::new();
        for (queue, _) in self.config().work_queues().filter(|(_, queue)| queue.is_sequenced()) {
            let keys = self.ordered(queue).await?.list().await?.into_iter();
            let keys = keys.filter(|head| head.is_halted() && head.key.starts_with(prefix));
            halted.extend(keys.map(|head| (queue.as_str(), head)));
        }
        Ok(halted)
    }

    /// A key's first job, the one that this waits for, and so on to the root.
    pub(crate) async fn explain_key(&self, queue: &str, key: &str) -> Result<Vec<Head>, Error> {
        Ok(self.ordered(queue).await?.explain(key).await?)
    }

    /// Lets the jobs behind a key's first job pass it, and returns that job. With a `label`, only if
    /// that job is the first.
    pub(crate) async fn skip(
        &self,
        queue: &str,
        key: &str,
        label: Option<&str>,
    ) -> Result<Head, Error> {
        let nothing = || match label {
            Some(label) => Error::invalid(format_args!(
                "{label} is no longer first on the key {key:?}, so nothing was skipped"
            )),
            None => {
                Error::other(format_args!("no job of {queue:?} has a place on the key {key:?}"))
            }
        };
        self.ordered(queue).await?.skip(key, label).await?.ok_or_else(nothing)
    }
}
