//! Taking the messages of some queues in hand, alone, and giving them back as they were.
//!
//! AMQP reads a message only by taking it, which hides it from every other reader. So readers take
//! turns, by an exclusive queue. Messages go back in their order, as `hand_back_order.rs` explains. That
//! matters to a delay queue too, which expires only the message at its head.
//!
//! Its subscriptions last until the end, for the reason that `consumer.rs` gives. So each ack lets one more
//! message come, which is the next to be read or else goes back unread. Where even that one delivery
//! could take a message past its limit, it has no subscription and asks for each message.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::options::{
    BasicAckOptions, BasicCancelOptions, BasicConsumeOptions, BasicGetOptions, BasicQosOptions,
    QueuePurgeOptions,
};
use lapin::types::{FieldTable, ShortString};
use tokio::time::{Instant, sleep, timeout};

use super::connect::Connection;
use super::envelope::Received;
use super::error::{BrokerError, RESPONSE_TIMEOUT, in_time};
use super::hand_back_order::{HandedBack, nacks_for_order, send_nacks};
use super::probe;
use super::subscriptions::Subscriptions;
use super::topology::{self, ExclusiveQueueOwner, declare_exclusive};
use super::values::short;

/// How long a reader waits for another to finish, and how often it looks.
const TURN_TIMEOUT: Duration = Duration::from_secs(30);
const TURN_POLL: Duration = Duration::from_millis(200);
/// A consumer is sent its whole window at once. So windows start small, and grow while bodies are.
const FIRST_WINDOW: usize = 16;
const LARGEST_WINDOW: usize = 1000;
const WINDOW_BYTES: usize = 8 << 20;
/// After this long without a message, we look whether the rest have expired.
const QUIET: Duration = Duration::from_millis(200);

/// A message's delivery tag, and the index of its queue.
pub(super) type Tag = (u64, usize);
type Taken = (Received, Tag);

/// One queue whose reading has begun.
#[derive(Default)]
struct QueueBeingRead {
    subscriptions: Subscriptions,
    /// The number that the first of them has among all of the channel's.
    first_subscription: usize,
    /// How many of the messages that it had at first are yet to be taken.
    unread: usize,
    /// How many more messages the broker may send to those subscriptions.
    room: usize,
}

impl QueueBeingRead {
    fn last_subscription(&self) -> usize {
        self.first_subscription + self.subscriptions.last_subscription()
    }
}

/// RabbitMQ 3 takes a channel's deliveries back in the order of these.
fn subscription_tag(number: usize) -> ShortString {
    short(&format!("{number:09}"))
}

pub(super) struct Reader {
    pub connection: Connection,
    channel: Channel,
    /// The exclusive queue, unless the broker allows us none.
    turn: Option<String>,
    queues: Vec<String>,
    /// By queue. The last is the one that is being read.
    progress: Vec<QueueBeingRead>,
    subscriptions: usize,
    is_stopped: bool,
    /// To be set before the first message is read, if one delivery too many could drop a message.
    pub spares_deliveries: bool,
    next_size: usize,
    pub largest_window: usize,
    arrived: VecDeque<Taken>,
    /// Messages that were there at the start.
    pub total: u64,
    /// By delivery tag, the number of the subscription that has each message.
    in_hand: BTreeMap<u64, usize>,
    /// The indexes of the queues from which it has removed messages.
    acked: BTreeSet<usize>,
}

impl Reader {
    /// Waits for its turn, and calls `waiting` meanwhile. `turn` names the exclusive queue.
    pub async fn open(
        connection: Connection,
        turn: String,
        queues: Vec<String>,
        waiting: &(dyn Fn() + Sync),
    ) -> Result<Self, BrokerError> {
        let deadline = Instant::now() + TURN_TIMEOUT;
        let (has_turn, total) = loop {
            let exclusive = declare_exclusive(&connection, &turn).await?;
            // A reader that was killed, or that takes no turns, counts as a consumer while it has messages.
            if exclusive != ExclusiveQueueOwner::Another
                && let (total, 0) = count(&connection, &queues).await?
            {
                break (exclusive == ExclusiveQueueOwner::Us, total);
            }
            if Instant::now() >= deadline {
                connection.close().await;
                return Err(BrokerError::BeingRead);
            }
            waiting();
            sleep(TURN_POLL).await;
        };
        Ok(Self {
            channel: connection.channel().await?,
            connection,
            turn: has_turn.then_some(turn),
            queues,
            progress: Vec::new(),
            subscriptions: 0,
            is_stopped: false,
            spares_deliveries: false,
            next_size: FIRST_WINDOW,
            largest_window: LARGEST_WINDOW,
            arrived: VecDeque::new(),
            total,
            in_hand: BTreeMap::new(),
            acked: BTreeSet::new(),
        })
    }

    /// A queue is read as far as it reached when its turn came, so what is added to it is not met.
    pub async fn next(&mut self) -> Result<Option<Taken>, BrokerError> {
        while self.arrived.is_empty() {
            match self.progress.last() {
                Some(QueueBeingRead { unread: 1.., room: 1.., .. }) => self.receive().await?,
                _ if self.is_stopped => break,
                Some(QueueBeingRead { unread: 1.., .. }) if self.spares_deliveries => {
                    self.get().await?
                }
                Some(QueueBeingRead { unread: 1.., .. }) => self.subscribe().await?,
                _ => {
                    let Some(name) = self.queues.get(self.progress.len()) else { break };
                    let unread = topology::count(&self.connection, name).await?.ready as usize;
                    self.progress.push(QueueBeingRead {
                        unread,
                        first_subscription: self.subscriptions,
                        ..QueueBeingRead::default()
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

    /// Makes room for the next messages of the queue that is being read.
    async fn subscribe(&mut self) -> Result<(), BrokerError> {
        let Some((at, progress)) = self.progress.iter_mut().enumerate().next_back() else {
            return Ok(());
        };
        let size = self.next_size.min(self.largest_window).min(progress.unread);
        self.next_size = 4 * size.max(FIRST_WINDOW);
        let tag = subscription_tag(self.subscriptions);
        self.subscriptions += 1;
        in_time(self.channel.basic_qos(size as u16, BasicQosOptions::default())).await?;
        let name = short(&self.queues[at]);
        let (options, none) = (BasicConsumeOptions::default(), FieldTable::default());
        let consuming = self.channel.basic_consume(name, tag, options, none);
        progress.subscriptions.add(in_time(consuming).await?);
        progress.room += size;
        Ok(())
    }

    /// Waits for the next message of the queue that is being read, or finds that it has none left.
    async fn receive(&mut self) -> Result<(), BrokerError> {
        let Some((at, progress)) = self.progress.iter_mut().enumerate().next_back() else {
            return Ok(());
        };
        let deadline = Instant::now() + 3 * RESPONSE_TIMEOUT;
        let delivery = loop {
            match timeout(QUIET, progress.subscriptions.next()).await {
                Ok(delivery) => break Some(delivery.ok_or(BrokerError::ConsumerEnded)??),
                Err(_) if Instant::now() >= deadline => return Err(BrokerError::Silent),
                Err(_) if count(&self.connection, &self.queues[at..=at]).await?.0 == 0 => {
                    // Messages leave the count before they arrive.
                    let last = timeout(10 * QUIET, progress.subscriptions.next()).await;
                    break last.ok().flatten().transpose()?;
                }
                Err(_) => {}
            }
        };
        progress.room -= 1;
        progress.unread = if delivery.is_some() { progress.unread - 1 } else { 0 };
        let subscription = progress.last_subscription();
        delivery.into_iter().for_each(|delivery| self.take(delivery, at, subscription));
        Ok(())
    }

    /// Asks for the next message of the queue that is being read.
    async fn get(&mut self) -> Result<(), BrokerError> {
        let Some((at, progress)) = self.progress.iter_mut().enumerate().next_back() else {
            return Ok(());
        };
        let getting = self.channel.basic_get(short(&self.queues[at]), BasicGetOptions::default());
        let message = in_time(getting).await?;
        progress.unread = if message.is_some() { progress.unread - 1 } else { 0 };
        message.into_iter().for_each(|message| self.take(message.delivery, at, 0));
        Ok(())
    }

    fn take(&mut self, delivery: lapin::message::Delivery, at: usize, subscription: usize) {
        let (tag, relay) = (delivery.delivery_tag, self.connection.relay.as_ref());
        let unparsed = relay.and_then(|relay| relay.take_unparsed(self.channel.id(), tag));
        self.next_size = self.next_size.min((WINDOW_BYTES / delivery.data.len().max(1)).max(1));
        self.in_hand.insert(tag, subscription);
        self.arrived.push_back((Received::new(delivery, unparsed), (tag, at)));
    }

    /// Removes a message from its queue.
    pub async fn ack(&mut self, (tag, queue): Tag) -> Result<(), BrokerError> {
        if let Some(progress) = self.progress.get_mut(queue).filter(|_| !self.spares_deliveries) {
            progress.room += 1;
        }
        self.acked.insert(queue);
        self.in_hand.remove(&tag);
        in_time(self.channel.basic_ack(tag, BasicAckOptions::default())).await
    }

    /// Removes all messages of the first queue, unread, and returns their number.
    pub async fn purge(&mut self) -> Result<u32, BrokerError> {
        let Some(name) = self.queues.first().filter(|_| self.total > 0) else { return Ok(0) };
        in_time(self.channel.queue_purge(short(name), QueuePurgeOptions::default())).await
    }

    /// A quorum queue's channel holds acks back while many are under way, and forgets them when it
    /// closes.
    async fn await_acks(&self) -> Result<(), BrokerError> {
        if !self.spares_deliveries {
            // A get passes through the queue's log: one lets the acks go, and the next follows them.
            for name in self.acked.iter().flat_map(|&at| [&self.queues[at]; 2]) {
                in_time(self.channel.basic_get(short(name), BasicGetOptions::default())).await?;
            }
            return Ok(());
        }
        self.await_release(if self.in_hand.is_empty() { RESPONSE_TIMEOUT } else { 5 * QUIET }).await
    }

    /// A channel that has asked for messages counts as a consumer until the queue has settled them, or
    /// taken them back.
    async fn await_release(&self, patience: Duration) -> Result<(), BrokerError> {
        let deadline = Instant::now() + patience;
        while count(&self.connection, &self.queues).await?.1 > 0 && Instant::now() < deadline {
            sleep(QUIET / 20).await;
        }
        Ok(())
    }

    /// Acks have let later messages come to earlier subscriptions, so a close may not keep their order.
    async fn hand_back_in_order(&mut self) -> Result<(), BrokerError> {
        for progress in &mut self.progress {
            while let Some(Some(Ok(unread))) = progress.subscriptions.next().now_or_never() {
                self.in_hand.insert(unread.delivery_tag, progress.last_subscription());
            }
        }
        let handed_back = |(&tag, &subscription)| HandedBack { tag, subscription };
        let nacks = nacks_for_order(self.in_hand.iter().map(handed_back).collect());
        for tag in (0..self.subscriptions).filter(|_| !nacks.is_empty()).map(subscription_tag) {
            in_time(self.channel.basic_cancel(tag, BasicCancelOptions::default())).await?;
        }
        Ok(send_nacks(&self.channel, &nacks).await?)
    }

    /// Gives back all that was not acked.
    pub async fn close(mut self) -> Result<(), BrokerError> {
        if !self.acked.is_empty() {
            self.await_acks().await?;
            self.hand_back_in_order().await?;
        }
        in_time(self.channel.close(200, "closing".into())).await?;
        self.await_release(RESPONSE_TIMEOUT).await?;
        if let Some(turn) = &self.turn {
            probe::delete(&self.connection, turn).await?;
        }
        self.connection.close().await;
        Ok(())
    }
}

/// The ready messages and the consumers of all the queues.
async fn count(connection: &Connection, queues: &[String]) -> Result<(u64, u32), BrokerError> {
    let counts = try_join_all(queues.iter().map(|name| topology::count(connection, name))).await?;
    let messages = counts.iter().map(|queue| u64::from(queue.ready));
    Ok((messages.sum(), counts.iter().map(|queue| queue.consumers).sum()))
}
