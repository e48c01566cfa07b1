//! Watches one key's state. A commit *announces* each new value on the key's channel, and the watch also
//! polls.

use std::collections::VecDeque;
use std::time::Duration;

use futures_util::FutureExt;
use redis::RedisResult;
use redis::aio::MultiplexedConnection;
use serde_json::value::RawValue;
use tokio::task::coop::unconstrained;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::read::parse;
use crate::backoff::Backoff;
use crate::store::error::StoreError;
use crate::store::handle::Store;
use crate::store::session::connect::{ChannelMessages, PrimaryFinder, Subscription};

/// A watch reads its key this often, to see the changes that it gets no announcement of: an expiry, or
/// a lost message.
const WATCH_POLL: Duration = Duration::from_secs(1);

/// A watch on one key, which gives the key's state and then each new value.
pub(crate) struct StateWatch {
    store: Store,
    key: String,
    finder: PrimaryFinder,
    subscription: Option<Subscription>,
    /// The values that `next` has yet to return, oldest first.
    seen: VecDeque<Vec<u8>>,
    /// The value that `next` returned last, which is not returned twice in a row.
    last: Option<Vec<u8>>,
}

impl Store {
    pub fn watch_state(&self, key: &str) -> StateWatch {
        StateWatch {
            store: self.clone(),
            key: key.to_owned(),
            finder: PrimaryFinder::default(),
            subscription: None,
            seen: VecDeque::new(),
            last: None,
        }
    }
}

impl StateWatch {
    /// Waits for the next value. The wait outlasts an outage, but then gives only the latest of the
    /// changes made meanwhile.
    pub async fn next(&mut self) -> Result<Box<RawValue>, StoreError> {
        let mut backoff = Backoff::reconnecting();
        loop {
            match self.seen.pop_front() {
                Some(value) if self.last.as_ref() == Some(&value) => {}
                Some(value) => return parse(&self.key, Some(self.last.insert(value))),
                None => {
                    let Err(error) = self.observe().await else { continue };
                    if backoff.is_worth_a_warning() {
                        warn!("{error}; still watching");
                    }
                    sleep(backoff.next()).await;
                }
            }
        }
    }

    /// Waits for an announcement or for the next poll, and adds the key's values to `seen`.
    async fn observe(&mut self) -> Result<(), StoreError> {
        // The meta hash exists wherever the namespace does, so its key tells which node and database have it.
        let (session, meta) = (&self.store.0.session, self.store.0.session.meta_key());
        let (mut subscription, time_limit) = match self.subscription.take() {
            Some(subscription) => (subscription, WATCH_POLL),
            None => {
                let (node, _) = self.finder.find(&session.config, &meta).await?;
                let channel = self.store.key(format_args!("changed:{}", self.key));
                // A new subscription waits for no announcement, so that the key is read at once.
                (node.subscribe(&channel).await?, Duration::ZERO)
            }
        };
        let Subscription { connection, messages, database } = &mut subscription;
        let first = timeout(time_limit, messages.next()).await.ok().transpose()?;
        let mut announced = Vec::from_iter(first);
        drain_messages(messages, &mut announced)?;
        let mut get = redis::cmd("GET");
        get.arg(self.store.state_key(&self.key));

        // The key is read if nothing was announced, or if the last value was too large and so was announced as "".
        let mut read = None;
        if announced.last().is_none_or(Vec::is_empty) {
            read = Some(get.query_async(connection).await?);
            // An announcement that has arrived meanwhile may be older or newer than the value that was read.
            // That value is then dropped, so that no values are returned out of order.
            if drain_messages(messages, &mut announced)? > 0 {
                read = None;
            }
        }
        if !announced.is_empty()
            && !is_only_database(connection, *database, &meta).await.unwrap_or(false)
        {
            announced.clear();
            read = Some(get.query_async(connection).await?);
        }
        self.seen.extend(announced.into_iter().filter(|value| !value.is_empty()));
        self.seen.extend(read.map(|value: Option<_>| value.unwrap_or_else(|| b"null".to_vec())));
        self.subscription = Some(subscription);
        Ok(())
    }
}

/// Moves the messages that have already arrived to `into`, and returns their number.
fn drain_messages(
    messages: &mut ChannelMessages,
    into: &mut Vec<Vec<u8>>,
) -> Result<usize, StoreError> {
    let before = into.len();
    while let Some(message) = unconstrained(messages.next()).now_or_never() {
        into.push(message?);
    }
    Ok(into.len() - before)
}

/// Whether no other database has our namespace. Channels are common to all the databases of a
/// server, so only then is an announcement sure to be about our key.
async fn is_only_database(
    connection: &mut MultiplexedConnection,
    ours: i64,
    meta: &str,
) -> RedisResult<bool> {
    let keyspace: String = redis::cmd("INFO").arg("keyspace").query_async(connection).await?;
    let used = keyspace.lines().filter_map(|line| line.strip_prefix("db")?.split_once(':'));
    let mut probe = redis::pipe();
    for other in used.filter_map(|(number, _)| number.parse::<i64>().ok()).filter(|&n| n != ours) {
        probe.cmd("SELECT").arg(other).ignore().cmd("EXISTS").arg(meta);
    }
    if probe.is_empty() {
        return Ok(true);
    }
    let found: Vec<bool> = probe.cmd("SELECT").arg(ours).ignore().query_async(connection).await?;
    Ok(!found.contains(&true))
}
