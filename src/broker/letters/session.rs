//! One pass over a queue's letters, in which each is kept, sent back to the queue, or removed.
//!
//! Handing a message back counts towards its queue's delivery limit. So where a dead letter may be
//! near that limit, a copy goes to the back of the queue in its place. The session then copies all
//! the letters after it too, which leaves them in their order. Delayed jobs need no copies: one
//! that passes the limit only comes out of its delay early, and is delayed again for the rest.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use tokio::time::timeout;

use super::browser::QueueBrowser;
use super::letter::{Letter, LetterKind};
use crate::broker::connection::connect::{Connector, Transport};
use crate::broker::error::{BrokerError, RESPONSE_TIMEOUT};
use crate::broker::inspect::delivery_limit::dead_letter_delivery_limit;
use crate::broker::inspect::policies::Policies;
use crate::broker::inspect::probe;
use crate::broker::publish::outgoing::OutgoingMessage;
use crate::broker::publish::publisher::Publisher;
use crate::broker::queues::delays::delay_prefix;
use crate::broker::queues::topology::NO_DELIVERY_LIMIT;
use crate::broker::queues::work_queue::WorkQueue;
use crate::job::OwnHeaders;

/// A letter is copied while it can still be handed back this often, as a reader may be killed.
const SPARE_DELIVERIES: u64 = 3;
/// Letters are published together, up to this many or this many bytes.
const MAX_BATCH: usize = 64;
const MAX_BATCH_BYTES: usize = 8 << 20;

/// Whether there are enough letters, or bytes in them, to publish them together.
pub(crate) fn is_full_batch(letters: &[Letter]) -> bool {
    let bytes = letters.iter().map(|letter| letter.message().body.len());
    letters.len() >= MAX_BATCH || bytes.sum::<usize>() >= MAX_BATCH_BYTES
}

/// A session that reads letters one by one. The caller must keep, send back or remove each of them.
/// If the session is dropped, every letter that was not removed is still in its queue.
pub(crate) struct LetterSession<'a> {
    connector: &'a Connector,
    publisher: &'a Publisher,
    queue: &'a WorkQueue,
    kind: LetterKind,
    browser: QueueBrowser,
    /// From this index on, the browser's queues delay jobs that have a place in an ordered queue.
    first_forwarded_index: usize,
    /// The queue's delivery limit, which is found before the first letter is read.
    delivery_limit: Option<u64>,
    /// Whether kept letters are replaced with copies, because one was near the delivery limit.
    is_copying: bool,
    to_copy: Vec<Letter>,
    seen_ids: HashSet<String>,
}

impl<'a> LetterSession<'a> {
    /// Opens a session, and calls `waiting` while another reader has the letters.
    pub(in crate::broker) async fn open(
        connector: &'a Connector,
        publisher: &'a Publisher,
        queue: &'a WorkQueue,
        kind: LetterKind,
        waiting: &(dyn Fn() + Sync),
    ) -> Result<Self, BrokerError> {
        let connection = connector.connect(kind.noun(), Transport::Filtered).await?;
        let (lock_queue, mut queues) = match kind {
            LetterKind::Dead => {
                (format!("{}.reader", queue.dead_queue_name), vec![queue.dead_queue_name.clone()])
            }
            LetterKind::Delayed => {
                (delay_prefix(&queue.name) + "reader", queue.delays.queues(&connection).await?)
            }
        };
        let first_forwarded_index = queues.len();
        if let (LetterKind::Delayed, Some(forwarded)) = (kind, &queue.forwarded) {
            queues.extend(forwarded.delays.queues(&connection).await?);
        }
        Ok(Self {
            connector,
            publisher,
            queue,
            kind,
            browser: QueueBrowser::open(connection, lock_queue, queues, waiting).await?,
            first_forwarded_index,
            delivery_limit: (kind == LetterKind::Delayed).then_some(u64::MAX),
            is_copying: false,
            to_copy: Vec::new(),
            seen_ids: HashSet::new(),
        })
    }

    /// How many letters there were when the session began.
    pub fn total(&self) -> u64 {
        self.browser.total
    }

    /// Returns the next letter. No two dead letters get the same id, unless one cannot be copied
    /// because its headers leave no room for ours.
    pub async fn next(&mut self) -> Result<Option<Letter>, BrokerError> {
        let limit = match self.delivery_limit {
            Some(limit) => limit,
            None if self.total() == 0 => return Ok(None),
            None => self.find_delivery_limit().await?,
        };
        self.delivery_limit = Some(limit);
        // Under so low a limit, one delivery too many could drop a letter, so the browser takes none ahead.
        self.browser.gets_one_by_one = limit < SPARE_DELIVERIES;
        while let Some((mut incoming, handle)) = self.browser.next().await? {
            if self.kind == LetterKind::Delayed {
                if handle.queue_index < self.first_forwarded_index {
                    incoming.forget_place();
                }
                return Ok(Some(Letter::delayed(incoming, handle)));
            }
            if u64::from(incoming.headers().delivery_count()) + SPARE_DELIVERIES > limit {
                self.is_copying = true;
                // Each message that the browser takes spends a delivery, so it takes only a few batches ahead.
                self.browser.max_window = 4 * MAX_BATCH;
            }
            let mut letter = Letter::dead(incoming, handle);
            if self.seen_ids.insert(letter.letter_id.clone()) {
                return Ok(Some(letter));
            }
            if letter.random_id_part.is_some() {
                // Only a letter and its copy share a random part, so a reader was killed between copying the letter
                // and removing it.
                self.remove(&letter).await?;
                continue;
            }
            if letter.can_be_copied() {
                // With no random part, the two may be separate letters that are merely equal, so both are kept.
                letter.assign_new_id();
            }
            return Ok(Some(letter));
        }
        Ok(None)
    }

    /// Finds the dead letters' delivery limit. It fails if letters may have to be copied, and the
    /// broker would not take the copies.
    async fn find_delivery_limit(&self) -> Result<u64, BrokerError> {
        let policies = Policies::read(&self.connector.config).await.unwrap_or(None);
        let body_size = 0;
        let can_publish =
            async || probe::try_publishing(&*self.publisher.connection().await?, body_size).await;
        // Without the policies, copies cannot be ruled out.
        if policies.is_none() {
            can_publish().await?;
        }
        let connection = &self.browser.connection;
        let letters = self.total() as u32;
        let limit =
            dead_letter_delivery_limit(connection, self.queue, policies.as_ref(), letters).await?;
        if policies.is_some() && limit < NO_DELIVERY_LIMIT.into() {
            can_publish().await?;
        }
        Ok(limit)
    }

    /// Leaves a letter in its queue, if need be as a copy.
    pub async fn keep(&mut self, letter: Letter) -> Result<(), BrokerError> {
        if (self.is_copying || letter.has_new_id()) && letter.can_be_copied() {
            self.to_copy.push(letter);
        }
        if is_full_batch(&self.to_copy) { self.flush().await } else { Ok(()) }
    }

    /// Replaces the kept letters with their copies. A letter whose copy is refused is handed back.
    pub async fn flush(&mut self) -> Result<(), BrokerError> {
        let letters = std::mem::take(&mut self.to_copy);
        let copies: Vec<_> = letters.iter().map(Letter::copy).collect();
        let sent =
            timeout(4 * RESPONSE_TIMEOUT, self.queue.send_dead(self.publisher, &copies)).await;
        let sent = sent.unwrap_or(Err(BrokerError::TimedOut));
        let Some(refused) = refused_indexes(&sent) else {
            // Reading on would only use up the deliveries of more letters.
            self.browser.stop();
            return sent;
        };
        for (index, letter) in letters.iter().enumerate() {
            if !refused.contains(&index) {
                self.remove(letter).await?;
            }
        }
        Ok(())
    }

    /// Sends jobs to their queue, a dead one as attempt 1, and only then removes their letters. The
    /// ids of the removed letters are added to `done`, and the other letters are kept. With
    /// `keep_places`, every letter must have a place.
    pub async fn send_back(
        &mut self,
        letters: Vec<Letter>,
        keep_places: bool,
        done: &mut Vec<String>,
    ) -> Result<(), BrokerError> {
        let headers: Vec<_> =
            letters.iter().map(|letter| headers_for_sending_back(letter, keep_places)).collect();
        let Some(first) = headers.first() else { return Ok(()) };
        let mut jobs = Vec::new();
        for (letter, own_headers) in letters.iter().zip(&headers) {
            jobs.push(OutgoingMessage::copy(&letter.incoming, own_headers));
        }
        // The first job picks the queue for all.
        let sending = self.queue.for_copy(first).send(self.publisher, &jobs, Duration::ZERO);
        let sent =
            timeout(4 * RESPONSE_TIMEOUT, sending).await.unwrap_or(Err(BrokerError::Blocked));
        for (index, letter) in letters.into_iter().enumerate() {
            if refused_indexes(&sent).is_some_and(|refused| !refused.contains(&index)) {
                self.remove(&letter).await?;
                done.push(letter.letter_id);
            } else {
                self.keep(letter).await?;
            }
        }
        sent
    }

    pub async fn remove(&mut self, letter: &Letter) -> Result<(), BrokerError> {
        self.browser.ack(letter.handle).await
    }

    /// Removes all dead letters, unread, and returns their number. A purge works even during an alarm.
    pub async fn purge(&mut self) -> Result<u32, BrokerError> {
        self.browser.purge().await
    }

    /// Ends the session, and keeps every letter that is left.
    pub async fn close(mut self) -> Result<(), BrokerError> {
        let kept = self.keep_the_rest().await;
        kept.and(self.browser.close().await)
    }

    /// If older letters have been copied to the back, the unread ones must follow them.
    async fn keep_the_rest(&mut self) -> Result<(), BrokerError> {
        while self.is_copying
            && let Some(letter) = self.next().await?
        {
            self.keep(letter).await?;
        }
        self.flush().await
    }
}

/// Returns the indexes of the messages that the broker did not take, or `None` if that is unknown.
fn refused_indexes(sent: &Result<(), BrokerError>) -> Option<&[usize]> {
    match sent {
        Ok(()) => Some(&[]),
        Err(BrokerError::Refused { indexes } | BrokerError::TooLarge { indexes, .. }) => {
            Some(indexes)
        }
        Err(_) => None,
    }
}

/// The job is due at once, and a dead letter's counts start afresh.
fn headers_for_sending_back(letter: &Letter, keeps_place: bool) -> OwnHeaders {
    let old = letter.message().own_headers.clone();
    let now = OwnHeaders {
        place: old.place.filter(|_| keeps_place),
        due: Some(SystemTime::now()),
        ..old
    };
    match letter.kind {
        LetterKind::Dead => OwnHeaders {
            attempts: 0,
            unrouted_count: 0,
            deferrals: 0,
            defer_replies: 0,
            expires: None,
            ..now
        },
        LetterKind::Delayed => OwnHeaders { run_now: true, ..now },
    }
}
