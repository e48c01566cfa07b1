//! Reading and watching state. It is written only by commits.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use futures_util::FutureExt;
use redis::RedisResult;
use redis::aio::MultiplexedConnection;
use serde_json::value::RawValue;
use tokio::task::coop::unconstrained;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::connect::{Finder, Messages, Subscription};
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
        let mut found = self.read_saved_state(keys).await?.into_iter().peekable();
        let value = |key: &String| {
            let saved = found.next_if(|saved| saved.name == *key);
            parse(key, saved.as_ref().map(|saved| &saved.text[..]))
        };
        keys.iter().map(value).collect()
    }

    /// The keys that have state and start with `prefix`. This scans Redis, in small steps.
    pub async fn list(&self, prefix: &str) -> Result<BTreeSet<String>, StoreError> {
        let escape = |c| "\\*?[]".contains(c).then_some('\\').into_iter().chain([c]);
        let start = self.state_key("");
        let pattern: String =
            start.chars().chain(prefix.chars()).flat_map(escape).chain(['*']).collect();
        let common = start.len();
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
            seen: VecDeque::new(),
            last: None,
        }
    }
}

/// One key's value, and then each new one.
pub(crate) struct Watch {
    store: Store,
    key: String,
    finder: Finder,
    /// With the number of our database.
    subscription: Option<(Subscription, i64)>,
    /// Values that are yet to be given, oldest first.
    seen: VecDeque<Vec<u8>>,
    last: Option<Vec<u8>>,
}

impl Watch {
    /// Outlasts an outage, but then gives only the latest of the changes made meanwhile.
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

    /// Waits for news of the key, and adds it to `seen`.
    async fn observe(&mut self) -> Result<(), StoreError> {
        let (session, meta) = (&self.store.0.session, self.store.0.session.meta_key());
        let ((mut subscription, database), patience) = match self.subscription.take() {
            Some(subscription) => (subscription, WATCH_POLL),
            None => {
                let (node, _) = self.finder.find(&session.config, &meta).await?;
                let channel = self.store.key(format_args!("changed:{}", self.key));
                ((node.subscribe(&channel).await?, node.database), Duration::ZERO)
            }
        };
        let Subscription { connection, messages } = &mut subscription;
        let first = timeout(patience, messages.next()).await.ok().transpose()?;
        let mut announced = Vec::from_iter(first);
        take_waiting(messages, &mut announced)?;
        let mut get = redis::cmd("GET");
        get.arg(self.store.state_key(&self.key));

        // A value that is too large is announced as "".
        let mut read = None;
        if announced.last().is_none_or(Vec::is_empty) {
            read = Some(get.query_async(connection).await?);
            // Announcements that came before the answer are older than it, and later ones are newer.
            if take_waiting(messages, &mut announced)? > 0 {
                read = None;
            }
        }
        if !announced.is_empty() && !is_alone(connection, database, &meta).await.unwrap_or(false) {
            announced.clear();
            read = Some(get.query_async(connection).await?);
        }
        self.seen.extend(announced.into_iter().filter(|value| !value.is_empty()));
        self.seen.extend(read.map(|value: Option<_>| value.unwrap_or_else(|| b"null".to_vec())));
        self.subscription = Some((subscription, database));
        Ok(())
    }
}

/// Gives how many it added.
fn take_waiting(messages: &mut Messages, into: &mut Vec<Vec<u8>>) -> Result<usize, StoreError> {
    let before = into.len();
    while let Some(message) = unconstrained(messages.next()).now_or_never() {
        into.push(message?);
    }
    Ok(into.len() - before)
}

/// Whether no other database has our namespace. Channels are common to all the databases of a
/// server, so only then is an announcement sure to be about our key.
async fn is_alone(
    connection: &mut MultiplexedConnection,
    ours: i64,
    meta: &str,
) -> RedisResult<bool> {
    let keyspace: String = redis::cmd("INFO").arg("keyspace").query_async(connection).await?;
    let used = keyspace.lines().filter_map(|line| line.strip_prefix("db")?.split_once(':'));
    let mut look = redis::pipe();
    for other in used.filter_map(|(number, _)| number.parse::<i64>().ok()).filter(|&n| n != ours) {
        look.cmd("SELECT").arg(other).ignore().cmd("EXISTS").arg(meta);
    }
    if look.is_empty() {
        return Ok(true);
    }
    let found: Vec<bool> = look.cmd("SELECT").arg(ours).ignore().query_async(connection).await?;
    Ok(!found.contains(&true))
}
