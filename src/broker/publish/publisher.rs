//! Publishing with confirms.
//!
//! `lapin` attaches a message that the broker returns to whichever confirm comes next. So a channel
//! serves one caller at a time, and a return counts for all of that caller's messages that have its address. It also means
//! that a message which makes the broker close its channel harms no other caller.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use deadpool::managed::{
    Manager, Metrics, Pool, PoolError, QueueMode, RecycleError, RecycleResult,
};
use futures_util::FutureExt;
use futures_util::future::maybe_done;
use lapin::Channel;
use lapin::options::BasicPublishOptions;
use tokio::time::timeout;
use tracing::warn;

use super::outgoing::{Address, OutgoingMessage};
use crate::broker::connection::connect::{Connection, Connector, Transport};
use crate::broker::error::{BrokerError, RESPONSE_TIMEOUT};
use crate::broker::message::values::short_string;

const MAX_CHANNELS: usize = 64;
/// `lapin` copies each body that it has yet to write, so a caller waits for it once they have this many bytes.
const MAX_UNWRITTEN_BYTES: usize = 256 << 10;
/// This timeout is long enough for a quorum queue to elect a new leader.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(3 * RESPONSE_TIMEOUT.as_secs());

/// Opens channels on one connection, which it makes when first asked and again when it is lost.
struct ChannelOpener {
    connector: Arc<Connector>,
    transport: Transport,
    connection: tokio::sync::Mutex<Option<Arc<Connection>>>,
}

struct ConfirmingChannel {
    connection: Arc<Connection>,
    channel: Channel,
    /// Whether a caller left before it got every confirm. The next caller must not get those instead.
    has_confirms_due: bool,
}

impl ChannelOpener {
    async fn connection(&self) -> Result<Arc<Connection>, BrokerError> {
        let mut current = self.connection.lock().await;
        if let Some(open) = current.as_ref().filter(|connection| connection.status().connected()) {
            return Ok(open.clone());
        }
        let connection = self.connector.connect("publisher", self.transport).await?;
        Ok(current.insert(Arc::new(connection)).clone())
    }
}

impl Manager for ChannelOpener {
    type Type = ConfirmingChannel;
    type Error = BrokerError;

    async fn create(&self) -> Result<ConfirmingChannel, BrokerError> {
        let connection = self.connection().await?;
        match connection.confirming_channel().await {
            Ok(channel) => Ok(ConfirmingChannel { connection, channel, has_confirms_due: false }),
            Err(_) if connection.status().blocked() => Err(BrokerError::Blocked),
            Err(error) => Err(error),
        }
    }

    async fn recycle(
        &self,
        used: &mut ConfirmingChannel,
        _: &Metrics,
    ) -> RecycleResult<BrokerError> {
        let is_reusable = used.channel.status().connected() && !used.has_confirms_due;
        is_reusable.then_some(()).ok_or_else(|| RecycleError::message("closed or left in use"))
    }
}

#[expect(clippy::expect_used, reason = "only a pool with timeouts can fail to build")]
fn pool(connector: &Arc<Connector>, transport: Transport) -> Pool<ChannelOpener> {
    let opener =
        ChannelOpener { connector: connector.clone(), transport, connection: Default::default() };
    let builder = Pool::builder(opener).max_size(MAX_CHANNELS).queue_mode(QueueMode::Lifo);
    builder.build().expect("the pool has no timeouts")
}

pub(crate) struct Publisher {
    direct: Pool<ChannelOpener>,
    /// These channels are for dead letters with properties that `lapin` cannot write. The frame filter puts their bytes in.
    filtered: Pool<ChannelOpener>,
    /// The largest body that is known to be within the broker's `max_message_size`.
    largest_accepted: AtomicUsize,
}

impl Publisher {
    pub fn new(connector: &Arc<Connector>) -> Self {
        Self {
            direct: pool(connector, Transport::Direct),
            filtered: pool(connector, Transport::Filtered),
            largest_accepted: AtomicUsize::new(0),
        }
    }

    pub async fn connection(&self) -> Result<Arc<Connection>, BrokerError> {
        self.direct.manager().connection().await
    }

    /// Whether the broker has said that it takes nothing until an alarm is over.
    pub fn is_blocked(&self) -> bool {
        let current = self.direct.manager().connection.try_lock();
        current.is_ok_and(|current| current.as_ref().is_some_and(|open| open.status().blocked()))
    }

    /// Publishes in order. A message that is refused does not keep the others back. `exchange` and `routing_key` are for
    /// the messages that have no address of their own.
    pub async fn publish(
        &self,
        exchange: &str,
        routing_key: &str,
        messages: &[OutgoingMessage<'_>],
    ) -> Result<(), BrokerError> {
        let mut refused = Vec::new();
        let (mut is_queue_full, mut is_unrouted) = (false, false);
        let mut limit = usize::MAX;
        let mut start = 0;
        while let Some(first) = messages.get(start) {
            if first.body.len() > limit {
                refused.push(start);
                start += 1;
                continue;
            }
            let batch = self.next_batch(&messages[start..]);
            match self.publish_batch(exchange, routing_key, batch).await {
                Ok(RefusedOrReturned { indexes, has_returned }) => {
                    self.largest_accepted.fetch_max(first.body.len(), Ordering::Relaxed);
                    is_unrouted |= has_returned;
                    is_queue_full |= !indexes.is_empty();
                    refused.extend(indexes.into_iter().map(|index| start + index));
                    start += batch.len();
                }
                Err(error) => {
                    // If the broker has named a lower size limit, go on with that. Any other error is final.
                    limit = error.size_limit().filter(|&named| named < limit).ok_or(error)?;
                    self.largest_accepted.fetch_min(limit, Ordering::Relaxed);
                }
            }
        }
        match (refused.is_empty(), is_queue_full) {
            (true, _) => Ok(()),
            _ if is_unrouted => Err(BrokerError::Unrouted { indexes: refused }),
            (false, true) => Err(BrokerError::Refused { indexes: refused }),
            (false, false) => Err(BrokerError::TooLarge { indexes: refused, limit }),
        }
    }

    /// Returns the first messages that can be sent together. A message that may be too large goes
    /// alone: the broker would close the channel over it, and we could not tell which of the others
    /// it had taken. A message that needs the frame filter goes alone too.
    fn next_batch<'a, 'b>(&self, messages: &'a [OutgoingMessage<'b>]) -> &'a [OutgoingMessage<'b>] {
        let largest = self.largest_accepted.load(Ordering::Relaxed);
        let is_plain = |message: &&OutgoingMessage| {
            message.body.len() <= largest && message.originals.is_none()
        };
        &messages[..messages.iter().take_while(is_plain).count().max(1)]
    }

    async fn publish_batch(
        &self,
        exchange: &str,
        routing_key: &str,
        messages: &[OutgoingMessage<'_>],
    ) -> Result<RefusedOrReturned, BrokerError> {
        let originals = messages.first().and_then(|message| message.originals);
        let pool = if originals.is_some() { &self.filtered } else { &self.direct };
        let mut pooled = Box::pin(pool.get()).await.map_err(|error| match error {
            PoolError::Backend(error) => error,
            _ => BrokerError::TimedOut,
        })?;
        let ConfirmingChannel { connection, channel, has_confirms_due } = &mut *pooled;
        if let Some((frame_filter, originals)) = connection.frame_filter.as_ref().zip(originals) {
            frame_filter.restore_in_next(channel.id(), originals.clone());
        }
        *has_confirms_due = true;
        let mut confirmed = Box::pin(publish_on(channel, exchange, routing_key, messages));
        let result = loop {
            match timeout(CONFIRM_TIMEOUT, &mut confirmed).await {
                Ok(result) => break result,
                // The messages are on their way; sending them again would only make duplicates.
                Err(_) if connection.status().blocked() => warn!("{}", BrokerError::Blocked),
                Err(_) => return Err(BrokerError::TimedOut),
            }
        };
        *has_confirms_due = result.is_err();
        result
    }

    pub async fn close(&self) {
        for pool in [&self.direct, &self.filtered] {
            let current = pool.manager().connection.try_lock().map(|mut current| current.take());
            if let Ok(Some(connection)) = current {
                connection.close().await;
            }
        }
    }
}

/// The messages that the broker has refused, and those that it may have returned.
struct RefusedOrReturned {
    indexes: Vec<usize>,
    has_returned: bool,
}

/// Sends all messages and then awaits every confirm, so that none is left for the channel's next caller.
async fn publish_on(
    channel: &Channel,
    exchange: &str,
    routing_key: &str,
    messages: &[OutgoingMessage<'_>],
) -> Result<RefusedOrReturned, BrokerError> {
    let mut confirms = Vec::with_capacity(messages.len());
    let (mut unwritten, mut unwritten_bytes) = (Vec::new(), 0);
    let common = Address::new(exchange, routing_key, true);
    for (index, OutgoingMessage { body, properties, address, .. }) in messages.iter().enumerate() {
        let Address { exchange, routing_key, needs_queue } = address.as_ref().unwrap_or(&common);
        let options = BasicPublishOptions { mandatory: *needs_queue, ..Default::default() };
        let (exchange, routing_key) = (short_string(exchange), short_string(routing_key));
        let sending =
            channel.basic_publish(exchange, routing_key, options, body, properties.clone());
        // The first poll queues the message, in its order. Waiting for each write would cost a system call for each.
        let mut sending = Box::pin(maybe_done(sending));
        sending.as_mut().now_or_never();
        unwritten.push(sending);
        unwritten_bytes += body.len();
        if unwritten_bytes >= MAX_UNWRITTEN_BYTES || index + 1 == messages.len() {
            for mut sending in unwritten.drain(..) {
                sending.as_mut().await;
                confirms.extend(sending.as_mut().take_output().transpose()?);
            }
            unwritten_bytes = 0;
        }
    }
    let (mut is_refused, mut returned_from) = (Vec::with_capacity(messages.len()), BTreeSet::new());
    for confirm in confirms {
        let confirmation = confirm.await?;
        is_refused.push(!confirmation.is_ack());
        let returned = confirmation.take_message().map(|message| message.delivery);
        returned_from.extend(returned.map(|it| (it.exchange, it.routing_key)));
    }
    let may_be_returned = |message: &OutgoingMessage| {
        let is_returned_from = |Address { exchange, routing_key, .. }: &Address| {
            returned_from.contains(&(short_string(exchange), short_string(routing_key)))
        };
        !returned_from.is_empty() && message.address.as_ref().is_none_or(is_returned_from)
    };
    let is_untaken = |&index: &usize| is_refused[index] || may_be_returned(&messages[index]);
    let indexes = (0..messages.len()).filter(is_untaken).collect();
    Ok(RefusedOrReturned { indexes, has_returned: !returned_from.is_empty() })
}
