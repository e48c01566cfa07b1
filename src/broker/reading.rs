//! One reading of a queue's dead letters or delayed jobs: keeping, replaying and removing them.
//!
//! Handing a message back counts towards a delivery limit. Where a dead letter may be near that
//! limit, a copy goes to the back of the queue in its place. The reading then copies all the letters
//! after it too, which leaves them in their order. A delayed job that passes the limit only comes out
//! of its delay early, and is delayed again for the rest.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use tokio::time::timeout;

use super::connect::{Connector, Transport};
use super::delays::delay_prefix;
use super::error::{BrokerError, RESPONSE_TIMEOUT};
use super::letter::{Among, Letter};
use super::outgoing::Outgoing;
use super::policies::Policies;
use super::publisher::Publisher;
use super::queue::Queue;
use super::reader::Reader;
use super::topology::NO_DELIVERY_LIMIT;
use super::{delivery_limit, probe};
use crate::job::OwnHeaders;

/// A letter is copied while it can still be handed back this often, as a reader may be killed.
const SPARE_RETURNS: u64 = 3;
/// Letters are published together, up to this many or this many bytes.
const BATCH: usize = 64;
const BATCH_BYTES: usize = 8 << 20;

/// Whether these are as many letters as are published together.
pub(crate) fn is_full_batch(letters: &[Letter]) -> bool {
    let bytes = letters.iter().map(|letter| letter.message().body.len());
    letters.len() >= BATCH || bytes.sum::<usize>() >= BATCH_BYTES
}

/// Each letter that it reads is to be kept, sent back or removed. If it is dropped, all that were not
/// removed are still there.
pub(crate) struct Reading<'a> {
    connector: &'a Connector,
    publisher: &'a Publisher,
    queue: &'a Queue,
    among: Among,
    reader: Reader,
    /// From this index on, the reader's queues delay jobs that have a place.
    first_with_places: usize,
    /// Found before the first letter is read.
    delivery_limit: Option<u64>,
    is_copying: bool,
    to_copy: Vec<Letter>,
    seen: HashSet<String>,
}

impl<'a> Reading<'a> {
    pub(super) async fn open(
        connector: &'a Connector,
        publisher: &'a Publisher,
        queue: &'a Queue,
        among: Among,
        waiting: &(dyn Fn() + Sync),
    ) -> Result<Self, BrokerError> {
        let connection = connector.connect(among.noun(), Transport::Relayed).await?;
        let (turn, mut queues) = match among {
            Among::Dead => (format!("{}.reader", queue.dead_name), vec![queue.dead_name.clone()]),
            Among::Delayed => {
                (delay_prefix(&queue.name) + "reader", queue.delays.queues(&connection).await?)
            }
        };
        let first_with_places = queues.len();
        if let (Among::Delayed, Some(turns)) = (among, &queue.turns) {
            queues.extend(turns.delays.queues(&connection).await?);
        }
        Ok(Self {
            connector,
            publisher,
            queue,
            among,
            reader: Reader::open(connection, turn, queues, waiting).await?,
            first_with_places,
            delivery_limit: (among == Among::Delayed).then_some(u64::MAX),
            is_copying: false,
            to_copy: Vec::new(),
            seen: HashSet::new(),
        })
    }

    /// How many letters there were when it began.
    pub fn total(&self) -> u64 {
        self.reader.total
    }

    /// No two dead letters that it gives have one id, unless one of them cannot be copied.
    pub async fn next(&mut self) -> Result<Option<Letter>, BrokerError> {
        let limit = match self.delivery_limit {
            Some(limit) => limit,
            None if self.total() == 0 => return Ok(None),
            None => self.find_delivery_limit().await?,
        };
        self.delivery_limit = Some(limit);
        self.reader.spares_deliveries = limit < SPARE_RETURNS;
        while let Some((received, tag @ (_, queue))) = self.reader.next().await? {
            if self.among == Among::Delayed {
                return Ok(Some(Letter::delayed(received, tag, queue >= self.first_with_places)));
            }
            if u64::from(received.headers().delivery_count()) + SPARE_RETURNS > limit {
                self.is_copying = true;
                self.reader.largest_window = 4 * BATCH;
            }
            let mut letter = Letter::dead(received, tag);
            if self.seen.insert(letter.letter.clone()) {
                return Ok(Some(letter));
            }
            if letter.salt.is_some() {
                // A reader was killed between copying it and removing it.
                self.remove(&letter).await?;
                continue;
            }
            if letter.can_be_copied() {
                letter.rename();
            }
            return Ok(Some(letter));
        }
        Ok(None)
    }

    /// Fails if letters may have to be copied, and the broker would not take the copies.
    async fn find_delivery_limit(&self) -> Result<u64, BrokerError> {
        let policies = Policies::read(&self.connector.config).await.unwrap_or(None);
        let can_publish =
            async || probe::try_publishing(&*self.publisher.connection().await?, 0).await;
        if policies.is_none() {
            can_publish().await?;
        }
        let (connection, letters) = (&self.reader.connection, self.total() as u32);
        let limit =
            delivery_limit::of_dead_letters(connection, self.queue, policies.as_ref(), letters)
                .await?;
        if policies.is_some() && limit < NO_DELIVERY_LIMIT.into() {
            can_publish().await?;
        }
        Ok(limit)
    }

    /// Leaves a letter where it is.
    pub async fn keep(&mut self, letter: Letter) -> Result<(), BrokerError> {
        if (self.is_copying || letter.is_renamed()) && letter.can_be_copied() {
            self.to_copy.push(letter);
        }
        if is_full_batch(&self.to_copy) { self.flush().await } else { Ok(()) }
    }

    /// Replaces the kept letters with their copies. One whose copy is refused is handed back.
    pub async fn flush(&mut self) -> Result<(), BrokerError> {
        let letters = std::mem::take(&mut self.to_copy);
        let copies: Vec<_> = letters.iter().map(Letter::copy).collect();
        let sent =
            timeout(4 * RESPONSE_TIMEOUT, self.queue.send_dead(self.publisher, &copies)).await;
        let sent = sent.unwrap_or(Err(BrokerError::Silent));
        let Some(refused) = refusals(&sent) else {
            // Reading on would only use up the deliveries of more letters.
            self.reader.stop();
            return sent;
        };
        for (_, letter) in letters.iter().enumerate().filter(|(at, _)| !refused.contains(at)) {
            self.remove(letter).await?;
        }
        Ok(())
    }

    /// Sends jobs to their queue, a dead one as attempt 1, and only then removes their letters. Those
    /// that are removed are added to `done` by id, and the rest are kept. With `keep_places`, all of
    /// them have a place.
    pub async fn send_back(
        &mut self,
        letters: Vec<Letter>,
        keep_places: bool,
        done: &mut Vec<String>,
    ) -> Result<(), BrokerError> {
        let trails: Vec<_> =
            letters.iter().map(|letter| own_headers(letter, keep_places)).collect();
        let Some(first) = trails.first() else { return Ok(()) };
        let jobs = letters.iter().zip(&trails);
        let jobs: Vec<_> = jobs
            .map(|(letter, own_headers)| Outgoing::copy(&letter.received, own_headers))
            .collect();
        let sending = self.queue.for_copy(first).send(self.publisher, &jobs, Duration::ZERO);
        let sent =
            timeout(4 * RESPONSE_TIMEOUT, sending).await.unwrap_or(Err(BrokerError::Blocked));
        for (at, letter) in letters.into_iter().enumerate() {
            if refusals(&sent).is_some_and(|refused| !refused.contains(&at)) {
                self.remove(&letter).await?;
                done.push(letter.letter);
            } else {
                self.keep(letter).await?;
            }
        }
        sent
    }

    pub async fn remove(&mut self, letter: &Letter) -> Result<(), BrokerError> {
        self.reader.ack(letter.tag).await
    }

    /// Removes all dead letters, unread, and returns their number. It works during an alarm.
    pub async fn purge(&mut self) -> Result<u32, BrokerError> {
        self.reader.purge().await
    }

    /// Keeps all that is left.
    pub async fn close(mut self) -> Result<(), BrokerError> {
        let kept = self.keep_the_rest().await;
        kept.and(self.reader.close().await)
    }

    /// If older letters have gone to the back, the unread ones follow them.
    async fn keep_the_rest(&mut self) -> Result<(), BrokerError> {
        while self.is_copying
            && let Some(letter) = self.next().await?
        {
            self.keep(letter).await?;
        }
        self.flush().await
    }
}

/// The positions of the messages that the broker did not take; `None` if we do not know.
fn refusals(sent: &Result<(), BrokerError>) -> Option<&[usize]> {
    match sent {
        Ok(()) => Some(&[]),
        Err(BrokerError::Refused { positions } | BrokerError::TooLarge { positions, .. }) => {
            Some(positions)
        }
        Err(_) => None,
    }
}

fn own_headers(letter: &Letter, keeps_place: bool) -> OwnHeaders {
    let old = letter.message().own_headers.clone();
    let now = OwnHeaders {
        place: old.place.filter(|_| keeps_place),
        due: Some(SystemTime::now()),
        ..old
    };
    match letter.among {
        Among::Dead => OwnHeaders {
            attempts: 0,
            unrouted: 0,
            deferrals: 0,
            defer_replies: 0,
            expires: None,
            ..now
        },
        Among::Delayed => OwnHeaders { run_now: true, ..now },
    }
}
