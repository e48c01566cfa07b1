//! Taking the messages of some queues in hand, alone, and giving them back as they were.
//!
//! AMQP reads a message only by taking it, which hides it from every other reader. So readers take
//! turns, by an exclusive queue. Messages go back by closing the channel: a quorum queue then keeps
//! their order, which a nack would shuffle, and a delay queue expires only the message at its head.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::options::{
    BasicAckOptions, BasicCancelOptions, BasicConsumeOptions, BasicGetOptions, BasicQosOptions,
    QueueDeclareOptions, QueuePurgeOptions,
};
use lapin::types::FieldTable;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::connect::Connection;
use super::envelope::Received;
use super::error::{BrokerError, PATIENCE, in_time};
use super::probe;
use super::topology::{arguments, declare_with, look_up};
use super::values::short;

/// How long a reader waits for another to finish, and how often it looks.
const TURN_PATIENCE: Duration = Duration::from_secs(30);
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

/// A consumer that is to get so many more messages.
struct Window {
    consumer: lapin::Consumer,
    queue: usize,
    due: usize,
}

pub(super) struct Reader {
    pub connection: Connection,
    channel: Channel,
    /// The exclusive queue, unless the broker allows us none.
    turn: Option<String>,
    queues: Vec<String>,
    /// The queue that is being read, and how many of its messages are in no window yet.
    current: Option<(usize, usize)>,
    window: Option<Window>,
    windows: usize,
    next_size: usize,
    pub largest_window: usize,
    arrived: VecDeque<Taken>,
    /// Messages that were there at the start.
    pub total: u64,
    in_hand: u64,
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
        let deadline = Instant::now() + TURN_PATIENCE;
        let options = QueueDeclareOptions { exclusive: true, ..Default::default() };
        let classic = arguments([("x-queue-type", json!("classic"))]);
        let (has_turn, total) = loop {
            let has_turn = match declare_with(&connection, &turn, options, &classic).await {
                Ok(_) => Some(true),
                Err(error) if error.is_locked() => None,
                Err(error) if error.is_access_refused() || error.is_queue_limit() => Some(false),
                Err(error) => return Err(error),
            };
            // A reader that was killed, or that takes no turns, counts as a consumer while it has messages.
            if let Some(has_turn) = has_turn
                && let (total, 0) = count(&connection, &queues).await?
            {
                break (has_turn, total);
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
            current: None,
            window: None,
            windows: 0,
            next_size: FIRST_WINDOW,
            largest_window: LARGEST_WINDOW,
            arrived: VecDeque::new(),
            total,
            in_hand: 0,
            acked: BTreeSet::new(),
        })
    }

    /// A queue is read as far as it reached when its turn came, so what is added to it is not met.
    pub async fn next(&mut self) -> Result<Option<Taken>, BrokerError> {
        while self.arrived.is_empty() {
            if self.window.is_none() && !self.open_window().await? {
                break;
            }
            self.receive().await?;
        }
        Ok(self.arrived.pop_front())
    }

    /// Takes no more messages than those that are on their way.
    pub fn stop(&mut self) {
        self.current = Some((self.queues.len(), 0));
    }

    async fn open_window(&mut self) -> Result<bool, BrokerError> {
        let (at, unread) = loop {
            let at = match self.current {
                Some((at, 0)) => at + 1,
                Some(current) => break current,
                None => 0,
            };
            let Some(name) = self.queues.get(at) else { return Ok(false) };
            let ready = look_up(&self.connection, name).await?.map_or(0, |it| it.message_count());
            self.current = Some((at, ready as usize));
        };
        let due = self.next_size.min(self.largest_window).min(unread);
        (self.current, self.next_size) = (Some((at, unread - due)), 4 * due.max(FIRST_WINDOW));
        self.windows += 1;
        in_time(self.channel.basic_qos(due as u16, BasicQosOptions::default())).await?;
        let (name, tag) = (short(&self.queues[at]), short(&format!("{:09}", self.windows)));
        let options = BasicConsumeOptions::default();
        let consuming = self.channel.basic_consume(name, tag, options, FieldTable::default());
        self.window = Some(Window { consumer: in_time(consuming).await?, queue: at, due });
        Ok(true)
    }

    /// Waits for the window's next message, and ends the window after its last.
    async fn receive(&mut self) -> Result<(), BrokerError> {
        let Some(mut window) = self.window.take() else { return Ok(()) };
        let (tag, at) = (window.consumer.tag(), window.queue);
        let deadline = Instant::now() + 3 * PATIENCE;
        let delivery = loop {
            match timeout(QUIET, window.consumer.next()).await {
                Ok(delivery) => break Some(delivery.ok_or(BrokerError::ConsumerEnded)??),
                Err(_) if Instant::now() >= deadline => return Err(BrokerError::Silent),
                Err(_) if count(&self.connection, &self.queues[at..=at]).await?.0 == 0 => {
                    // Messages leave the count before they arrive.
                    let last = timeout(10 * QUIET, window.consumer.next()).await;
                    break last.ok().flatten().transpose()?;
                }
                Err(_) => {}
            }
        };
        window.due = if delivery.is_some() { window.due - 1 } else { 0 };
        delivery.into_iter().for_each(|delivery| self.take(delivery, at));
        if window.due > 0 {
            self.window = Some(window);
            return Ok(());
        }
        in_time(self.channel.basic_cancel(tag, BasicCancelOptions::default())).await?;
        while let Ok(Some(delivery)) = timeout(QUIET, window.consumer.next()).await {
            self.take(delivery?, at);
        }
        Ok(())
    }

    fn take(&mut self, delivery: lapin::message::Delivery, at: usize) {
        let (tag, relay) = (delivery.delivery_tag, self.connection.relay.as_ref());
        let unparsed = relay.and_then(|relay| relay.take_unparsed(self.channel.id(), tag));
        self.next_size = self.next_size.min((WINDOW_BYTES / delivery.data.len().max(1)).max(1));
        self.in_hand += 1;
        self.arrived.push_back((Received::new(delivery, unparsed), (tag, at)));
    }

    /// Removes a message from its queue.
    pub async fn ack(&mut self, (tag, queue): Tag) -> Result<(), BrokerError> {
        // An ack would let the open window's consumer have one more.
        while self.window.is_some() {
            self.receive().await?;
        }
        self.acked.insert(queue);
        self.in_hand -= 1;
        in_time(self.channel.basic_ack(tag, BasicAckOptions::default())).await
    }

    /// Removes all messages of the first queue, unread, and returns their number.
    pub async fn purge(&mut self) -> Result<u32, BrokerError> {
        let Some(name) = self.queues.first().filter(|_| self.total > 0) else { return Ok(0) };
        in_time(self.channel.queue_purge(short(name), QueuePurgeOptions::default())).await
    }

    /// A quorum queue's channel holds acks back while many are under way, and forgets them when it
    /// closes. `may_read` says that one more delivery does a message no harm.
    async fn await_acks(&self, may_read: bool) -> Result<(), BrokerError> {
        if may_read {
            // A get passes through the queue's log: one lets the acks go, and the next follows them.
            for name in self.acked.iter().flat_map(|&at| [&self.queues[at]; 2]) {
                in_time(self.channel.basic_get(short(name), BasicGetOptions::default())).await?;
            }
            return Ok(());
        }
        self.await_release(if self.in_hand == 0 { PATIENCE } else { 5 * QUIET }).await
    }

    /// A cancelled consumer is counted until the queue has settled, or taken back, all that it had.
    async fn await_release(&self, patience: Duration) -> Result<(), BrokerError> {
        let deadline = Instant::now() + patience;
        while count(&self.connection, &self.queues).await?.1 > 0 && Instant::now() < deadline {
            sleep(QUIET / 20).await;
        }
        Ok(())
    }

    /// Gives back all that was not acked.
    pub async fn close(self, may_read: bool) -> Result<(), BrokerError> {
        if !self.acked.is_empty() {
            self.await_acks(may_read).await?;
        }
        in_time(self.channel.close(200, "closing".into())).await?;
        self.await_release(PATIENCE).await?;
        if let Some(turn) = &self.turn {
            probe::delete(&self.connection, turn).await?;
        }
        self.connection.close().await;
        Ok(())
    }
}

/// The ready messages and the consumers of all the queues.
async fn count(connection: &Connection, queues: &[String]) -> Result<(u64, u32), BrokerError> {
    let found = try_join_all(queues.iter().map(|name| look_up(connection, name))).await?;
    let messages = found.iter().flatten().map(|queue| u64::from(queue.message_count()));
    Ok((messages.sum(), found.iter().flatten().map(lapin::Queue::consumer_count).sum()))
}
