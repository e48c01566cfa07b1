//! Browsing queues: taking their messages to look at them, and handing them back as they were.
//!
//! AMQP reads a message only by taking it, which hides it from every other reader. So only one
//! browser reads at a time, and its lock is an exclusive queue. Messages go back in their order, which
//! `consume/hand_back_order.rs` sees to. That matters to a delay queue too, which expires only the
//! message at its head.
//!
//! A browser's subscriptions last until it closes, as a quorum queue does not take back what a cancelled
//! subscription held when the channel's node crashes.
//! So each ack lets one more message come, which is read next or else goes back unread. Where even
//! that one delivery could take a message past its delivery limit, the browser has no subscription
//! and asks for each message with `basic.get`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions, QueuePurgeOptions};
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::types::{FieldTable, ShortString};
use tokio::time::{Instant, sleep, timeout};

use crate::broker::connection::connect::Connection;
use crate::broker::consume::hand_back_order::{HandedBack, cancel_and_nack_to_keep_order};
use crate::broker::consume::subscriptions::Subscriptions;
use crate::broker::error::{BrokerError, RESPONSE_TIMEOUT, with_timeout};
use crate::broker::message::incoming::IncomingMessage;
use crate::broker::message::values::short_string;
use crate::broker::queues::topology::{
    QueueCounts, count, declare_temporary, delete_queue, get_message,
};

/// How long a browser waits for another to finish, and how often it checks.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);
const LOCK_POLL_PERIOD: Duration = Duration::from_millis(200);
/// A subscription is sent its whole window at once. So windows start small, and grow only while the
/// bodies are small.
const FIRST_WINDOW: usize = 16;
const MAX_WINDOW: usize = 1000;
const MAX_WINDOW_BYTES: usize = 8 << 20;
/// After this long without a message, the browser checks whether the rest have expired.
const IDLE_TIME: Duration = Duration::from_millis(200);

/// Identifies a message that a browser holds.
#[derive(Clone, Copy)]
pub(super) struct MessageHandle {
    delivery_tag: u64,
    pub queue_index: usize,
}

/// How far the browser has come in one queue.
#[derive(Default)]
struct QueueProgress {
    subscriptions: Subscriptions,
    /// The number of this queue's first subscription among all of the channel's.
    first_subscription: usize,
    /// How many of the messages that the queue had at first are yet to be taken.
    unread: usize,
    /// How many more messages the broker may send to this queue's subscriptions.
    room: usize,
}

impl QueueProgress {
    /// Returns the subscription's number among all of the channel's.
    fn subscription_of_last_delivery(&self) -> usize {
        self.first_subscription + self.subscriptions.subscription_of_last_delivery()
    }
}

/// Tags are padded, as RabbitMQ 3 takes a channel's deliveries back in the order of these tags.
fn subscription_tag(number: usize) -> ShortString {
    short_string(&format!("{number:09}"))
}

/// Reads some queues from front to back, one after the other, on one channel.
pub(super) struct QueueBrowser {
    pub connection: Connection,
    channel: Channel,
    /// The exclusive queue that serves as the lock, unless the broker allows us none.
    lock_queue: Option<String>,
    queues: Vec<String>,
    /// The progress in each queue that has been begun. The last one is being read.
    progress: Vec<QueueProgress>,
    /// How many subscriptions the channel has made, which is also the number of the next.
    subscriptions: usize,
    is_stopped: bool,
    /// Whether to ask for each message in place of subscribing. Set this before the first message
    /// is read, if one delivery too many could drop a message.
    pub gets_one_by_one: bool,
    next_window: usize,
    pub max_window: usize,
    arrived: VecDeque<(IncomingMessage, MessageHandle)>,
    /// How many messages the queues had at the start.
    pub total: u64,
    /// The number of the subscription that has each unacked message, by delivery tag.
    unacked: BTreeMap<u64, usize>,
    /// The indexes of the queues from which the browser has removed messages.
    acked: BTreeSet<usize>,
}

impl QueueBrowser {
    /// Takes the exclusive queue `lock_queue`, and calls `waiting` while another reader is at work.
    pub async fn open(
        connection: Connection,
        lock_queue: String,
        queues: Vec<String>,
        waiting: &(dyn Fn() + Sync),
    ) -> Result<Self, BrokerError> {
        let deadline = Instant::now() + LOCK_TIMEOUT;
        let (has_lock, total) = loop {
            let locking = declare_temporary(&connection, &lock_queue).await;
            let has_lock = locking.is_ok();
            let may_read = match locking {
                Ok(()) => true,
                // A queue whose node has just gone down is not found, and cannot be declared either.
                Err(error) if error.is_locked() || error.is_not_found() => false,
                // The broker allows us no such queue, so we read without the lock.
                Err(error) if error.is_access_refused() || error.is_queue_limit() => true,
                Err(error) => return Err(error),
            };
            // A reader that was killed, or that takes no lock, counts as a consumer while it has messages.
            if may_read
                && let QueueCounts { ready, consumers: 0 } =
                    sum_counts(&connection, &queues).await?
            {
                break (has_lock, ready.into());
            }
            if Instant::now() >= deadline {
                connection.close().await;
                return Err(BrokerError::BeingRead);
            }
            waiting();
            sleep(LOCK_POLL_PERIOD).await;
        };
        Ok(Self {
            channel: connection.channel().await?,
            connection,
            lock_queue: has_lock.then_some(lock_queue),
            queues,
            progress: Vec::new(),
            subscriptions: 0,
            is_stopped: false,
            gets_one_by_one: false,
            next_window: FIRST_WINDOW,
            max_window: MAX_WINDOW,
            arrived: VecDeque::new(),
            total,
            unacked: BTreeMap::new(),
            acked: BTreeSet::new(),
        })
    }

    /// Returns the next message. Messages that join a queue after its reading has begun are not read.
    pub async fn next(&mut self) -> Result<Option<(IncomingMessage, MessageHandle)>, BrokerError> {
        while self.arrived.is_empty() {
            let index = self.progress.len().saturating_sub(1);
            match self.progress.last() {
                Some(QueueProgress { unread: 1.., room: 1.., .. }) => self.receive(index).await?,
                _ if self.is_stopped => break,
                Some(QueueProgress { unread: 1.., .. }) if self.gets_one_by_one => {
                    self.get(index).await?
                }
                Some(QueueProgress { unread: 1.., .. }) => self.subscribe(index).await?,
                _ => {
                    let Some(name) = self.queues.get(self.progress.len()) else { break };
                    let unread = count(&self.connection, name).await?.ready as usize;
                    self.progress.push(QueueProgress {
                        unread,
                        first_subscription: self.subscriptions,
                        ..QueueProgress::default()
                    });
                }
            }
        }
        Ok(self.arrived.pop_front())
    }

    /// Takes no more messages than those that are on their way.
    pub fn stop(&mut self) {
        self.is_stopped = true;
    }

    /// Adds a subscription, which makes room for the next messages of the queue at `index`.
    async fn subscribe(&mut self, index: usize) -> Result<(), BrokerError> {
        let progress = &mut self.progress[index];
        let size = self.next_window.min(self.max_window).min(progress.unread);
        self.next_window = 4 * size.max(FIRST_WINDOW);
        let tag = subscription_tag(self.subscriptions);
        self.subscriptions += 1;
        with_timeout(self.channel.basic_qos(size as u16, BasicQosOptions::default())).await?;
        let name = short_string(&self.queues[index]);
        let options = BasicConsumeOptions::default();
        let consuming = self.channel.basic_consume(name, tag, options, FieldTable::default());
        progress.subscriptions.add(with_timeout(consuming).await?);
        progress.room += size;
        Ok(())
    }

    /// Waits for the next message of the queue at `index`, or finds that the queue has none left.
    async fn receive(&mut self, index: usize) -> Result<(), BrokerError> {
        let progress = &mut self.progress[index];
        let deadline = Instant::now() + 3 * RESPONSE_TIMEOUT;
        let delivery = loop {
            match timeout(IDLE_TIME, progress.subscriptions.next()).await {
                Ok(delivery) => break Some(delivery.ok_or(BrokerError::ConsumerEnded)??),
                Err(_) if Instant::now() >= deadline => return Err(BrokerError::TimedOut),
                Err(_) if count(&self.connection, &self.queues[index]).await?.ready == 0 => {
                    // Messages leave the count before they arrive.
                    let last = timeout(10 * IDLE_TIME, progress.subscriptions.next()).await;
                    break last.ok().flatten().transpose()?;
                }
                Err(_) => {}
            }
        };
        progress.room -= 1;
        progress.unread = if delivery.is_some() { progress.unread - 1 } else { 0 };
        let subscription = progress.subscription_of_last_delivery();
        if let Some(delivery) = delivery {
            self.hold(delivery, index, subscription);
        }
        Ok(())
    }

    /// Asks for the next message of the queue at `index`.
    async fn get(&mut self, index: usize) -> Result<(), BrokerError> {
        match get_message(&self.channel, &self.queues[index]).await? {
            Some(delivery) => {
                self.progress[index].unread -= 1;
                // No subscription has this message, so all such messages share one number.
                let subscription = 0;
                self.hold(delivery, index, subscription);
            }
            None => self.progress[index].unread = 0,
        }
        Ok(())
    }

    fn hold(&mut self, delivery: Delivery, queue_index: usize, subscription: usize) {
        let delivery_tag = delivery.delivery_tag;
        let unparsed = self.connection.take_unparsed(&self.channel, delivery_tag);
        let bodies_that_fit = MAX_WINDOW_BYTES / delivery.data.len().max(1);
        self.next_window = self.next_window.min(bodies_that_fit.max(1));
        self.unacked.insert(delivery_tag, subscription);
        let handle = MessageHandle { delivery_tag, queue_index };
        self.arrived.push_back((IncomingMessage::new(delivery, unparsed), handle));
    }

    /// Removes a message from its queue.
    pub async fn ack(&mut self, message: MessageHandle) -> Result<(), BrokerError> {
        if !self.gets_one_by_one
            && let Some(progress) = self.progress.get_mut(message.queue_index)
        {
            progress.room += 1;
        }
        self.acked.insert(message.queue_index);
        self.unacked.remove(&message.delivery_tag);
        with_timeout(self.channel.basic_ack(message.delivery_tag, BasicAckOptions::default())).await
    }

    /// Removes all messages of the first queue, unread, and returns their number.
    pub async fn purge(&mut self) -> Result<u32, BrokerError> {
        let Some(name) = self.queues.first().filter(|_| self.total > 0) else { return Ok(0) };
        with_timeout(self.channel.queue_purge(short_string(name), QueuePurgeOptions::default()))
            .await
    }

    /// Waits until the queues have the acks. A quorum queue's channel holds acks back while many
    /// are under way, and forgets them when it closes.
    async fn await_acks(&self) -> Result<(), BrokerError> {
        if !self.gets_one_by_one {
            // A quorum queue answers a get only after the channel's earlier requests. So after one get the channel
            // sends the acks that it held back, and after a second the queue has them.
            for name in self.acked.iter().flat_map(|&index| [&self.queues[index]; 2]) {
                get_message(&self.channel, name).await?;
            }
            return Ok(());
        }
        // With unacked messages the channel stays a consumer, so the wait can only run out, and is kept short.
        let max_wait = if self.unacked.is_empty() { RESPONSE_TIMEOUT } else { 5 * IDLE_TIME };
        self.await_release(max_wait).await
    }

    /// Waits until the queues have no consumers. A channel that has asked for messages counts as
    /// one until the queue has settled them, or taken them back.
    async fn await_release(&self, max_wait: Duration) -> Result<(), BrokerError> {
        let deadline = Instant::now() + max_wait;
        while sum_counts(&self.connection, &self.queues).await?.consumers > 0
            && Instant::now() < deadline
        {
            sleep(IDLE_TIME / 20).await;
        }
        Ok(())
    }

    /// Hands back the unacked messages. Acks have let later messages come to earlier subscriptions,
    /// so merely closing the channel may not keep their order.
    async fn hand_back_unacked(&mut self) -> Result<(), BrokerError> {
        for progress in &mut self.progress {
            while let Some(Some(Ok(unread))) = progress.subscriptions.next().now_or_never() {
                self.unacked.insert(unread.delivery_tag, progress.subscription_of_last_delivery());
            }
        }
        let handed_back = |(&tag, &subscription)| HandedBack { tag, subscription };
        let unacked = self.unacked.iter().map(handed_back).collect();
        // Subscriptions are cancelled from the end of this list, so the oldest goes first.
        let mut tags = (0..self.subscriptions).rev().map(subscription_tag).collect();
        cancel_and_nack_to_keep_order(&self.channel, &mut tags, unacked).await
    }

    /// Hands back every message that was not acked, and releases the lock.
    pub async fn close(mut self) -> Result<(), BrokerError> {
        if !self.acked.is_empty() {
            self.await_acks().await?;
            self.hand_back_unacked().await?;
        }
        with_timeout(self.channel.close(REPLY_SUCCESS, "closing".into())).await?;
        self.await_release(RESPONSE_TIMEOUT).await?;
        if let Some(lock_queue) = &self.lock_queue {
            delete_queue(&self.connection, lock_queue).await?;
        }
        self.connection.close().await;
        Ok(())
    }
}

async fn sum_counts(
    connection: &Connection,
    queues: &[String],
) -> Result<QueueCounts, BrokerError> {
    let counts = try_join_all(queues.iter().map(|name| count(connection, name))).await?;
    Ok(QueueCounts {
        ready: counts.iter().map(|queue| queue.ready).fold(0, u32::saturating_add),
        consumers: counts.iter().map(|queue| queue.consumers).sum(),
    })
}
