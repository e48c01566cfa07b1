//! Which backlog has which of a work queue's overflow queues. Admission and the sequencer both decide that here.
//!
//! A backlog takes the lowest queue that is free, and *owns* it until that is empty. Replicas agree on this without
//! talking to each other, as they all consume these queues, and each message names its backlog. If two of them take
//! one queue for different backlogs at the same moment, that queue is *mixed*, and the backlog with the lower id keeps it.
//!
//! The highest queue is a spare that gets no jobs. RabbitMQ writes down that a quorum queue exists only some moments
//! after declaring it, or when it declares the next, and a crash before that would empty it. The spare also tells a
//! replica of new queues: a delivery from it shows that another replica has declared one more.

use std::ops::Index;

use crate::job::{BacklogId, MAX_OVERFLOW_QUEUES};

/// What a replica knows of one overflow queue.
#[derive(Default)]
pub(crate) struct OverflowQueue {
    pub owner: Option<BacklogId>,
    is_mixed: bool,
    /// How many messages the broker had at the last count, or `None` before the first.
    pub ready: Option<u32>,
    /// The broker had no message left at a count, and none has come or gone since.
    pub is_drained: bool,
    /// How many copies are on their way to the queue.
    copying: usize,
    /// The copies that are on their way are held up, as in an alarm of the broker.
    pub is_held_up: bool,
    /// How many of the queue's deliveries the replica holds.
    held: usize,
    is_being_counted: bool,
    /// A message has come or gone since the last count began, so that count cannot show that the queue is drained.
    has_changed: bool,
}

impl OverflowQueue {
    /// Whether the queue is known to have the jobs of several backlogs.
    pub fn has_several_backlogs(&self) -> bool {
        self.is_mixed || self.owner == Some(BacklogId::SHARED)
    }

    pub fn is_worth_counting(&self) -> bool {
        !self.is_drained && !self.is_being_counted
    }

    pub fn has_copies_on_their_way(&self) -> bool {
        self.copying > 0
    }

    fn note_change(&mut self) {
        (self.is_drained, self.has_changed) = (false, true);
    }

    fn is_free(&self) -> bool {
        self.is_drained && self.held == 0
    }

    fn forget_owner_if_free(&mut self) {
        if self.is_free() {
            (self.owner, self.is_mixed) = (None, false);
        }
    }
}

/// Where a backlog can be set aside.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Choice {
    Queue(usize),
    /// A queue is being opened or counted, so the caller should ask again soon.
    NotYet,
    /// All queues are taken, and there can be no more.
    NoneLeft,
}

#[derive(Default)]
pub(crate) struct OverflowQueues {
    queues: Vec<OverflowQueue>,
    /// How many queues there should be, the spare included.
    wanted: usize,
    /// The value of `wanted` that `take_wanted` has last returned.
    requested: usize,
    /// The broker has not let the replica open the next queue.
    pub is_refused: bool,
}

impl OverflowQueues {
    pub fn len(&self) -> usize {
        self.queues.len()
    }

    /// Notes that the replica consumes a queue, for the first time or on a new connection. Queues open in their order.
    pub fn note_opened(&mut self, number: usize) {
        self.queues.resize_with(self.len().max(number + 1), OverflowQueue::default);
        self.queues[number].is_being_counted = false;
        self.is_refused = false;
    }

    /// Asks for at least this many queues, the spare included.
    pub fn want(&mut self, count: usize) {
        self.wanted = self.wanted.max(count.min(MAX_OVERFLOW_QUEUES + 1));
    }

    /// Returns how many queues must be opened in all, once each time that this rises.
    pub fn take_wanted(&mut self) -> Option<usize> {
        (self.wanted > self.requested).then(|| {
            self.requested = self.wanted;
            self.wanted
        })
    }

    /// The queue that a backlog owns, if the broker may still have jobs in it.
    pub fn undrained_queue_of(&self, backlog: BacklogId) -> Option<usize> {
        self.queues.iter().position(|queue| queue.owner == Some(backlog) && !queue.is_drained)
    }

    pub fn are_all_drained(&self) -> bool {
        self.queues.iter().all(|queue| queue.is_drained)
    }

    pub fn is_any_held_up(&self) -> bool {
        self.queues.iter().any(|queue| queue.is_held_up)
    }

    pub fn count_in_use(&self) -> usize {
        self.queues.iter().filter(|queue| !queue.is_free()).count()
    }

    /// Finds the queue that a backlog owns, or gives it one. The caller must then call `note_copy_begun`.
    pub fn choose(&mut self, backlog: BacklogId) -> Choice {
        let count = self.len();
        let usable = &mut self.queues[..count.saturating_sub(1)];
        if let Some(number) = usable.iter().position(|queue| queue.owner == Some(backlog)) {
            return Choice::Queue(number);
        }
        let is_shared = backlog == BacklogId::SHARED;
        let owned =
            usable.iter().filter(|queue| queue.owner.is_some_and(|it| it != BacklogId::SHARED));
        if !is_shared && owned.count() + 1 >= MAX_OVERFLOW_QUEUES {
            return Choice::NoneLeft;
        }
        if let Some(number) = usable.iter().position(OverflowQueue::is_free) {
            usable[number].owner = Some(backlog);
            return Choice::Queue(number);
        }
        if usable.iter().any(|queue| queue.ready.is_none()) {
            return Choice::NotYet;
        }
        if count <= MAX_OVERFLOW_QUEUES && !self.is_refused {
            self.want((count + 1).max(2));
            return Choice::NotYet;
        }
        // The backlogs that share a queue must go somewhere, so they join the backlog of the last one.
        let last = usable.len().checked_sub(1).filter(|_| is_shared);
        last.map_or(Choice::NoneLeft, Choice::Queue)
    }

    pub fn note_copy_begun(&mut self, number: usize) {
        self.queues[number].copying += 1;
        self.queues[number].note_change();
    }

    pub fn note_copy_held_up(&mut self, number: usize) {
        self.queues[number].is_held_up = true;
    }

    /// A queue's copies are published in turn, so the end of any shows that the others move again.
    pub fn note_copy_ended(&mut self, number: usize) {
        self.queues[number].copying -= 1;
        self.queues[number].is_held_up = false;
    }

    /// Notes a delivery, which is held until `note_settled`. Its `backlog` is that which its header names.
    pub fn note_delivery(&mut self, number: usize, backlog: BacklogId) {
        let queue = &mut self.queues[number];
        let owner = queue.owner.get_or_insert(backlog);
        queue.is_mixed |= *owner != backlog;
        *owner = backlog.min(*owner);
        queue.held += 1;
        queue.note_change();
        self.want(number + 2);
    }

    pub fn note_settled(&mut self, number: usize) {
        self.queues[number].held -= 1;
        self.queues[number].forget_owner_if_free();
    }

    pub fn note_count_begun(&mut self, number: usize) {
        let queue = &mut self.queues[number];
        (queue.is_being_counted, queue.has_changed) = (true, queue.copying > 0);
    }

    /// Takes the broker's count of a queue's messages, which is `None` if it has failed.
    pub fn note_count(&mut self, number: usize, ready: Option<u32>) {
        let queue = &mut self.queues[number];
        queue.is_being_counted = false;
        queue.ready = ready.or(queue.ready);
        queue.is_drained = ready == Some(0) && !queue.has_changed;
        queue.forget_owner_if_free();
    }
}

impl Index<usize> for OverflowQueues {
    type Output = OverflowQueue;

    fn index(&self, number: usize) -> &OverflowQueue {
        &self.queues[number]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_as_empty(queues: &mut OverflowQueues, number: usize) {
        queues.note_count_begun(number);
        queues.note_count(number, Some(0));
    }

    /// Sets one job of a backlog aside, and opens the queues that this needs.
    fn set_aside(queues: &mut OverflowQueues, backlog: BacklogId) -> Option<usize> {
        loop {
            match queues.choose(backlog) {
                Choice::NoneLeft => return None,
                Choice::NotYet => {
                    for number in queues.len()..queues.take_wanted().unwrap() {
                        queues.note_opened(number);
                        count_as_empty(queues, number);
                    }
                }
                Choice::Queue(number) => {
                    queues.note_copy_begun(number);
                    queues.note_copy_ended(number);
                    return Some(number);
                }
            }
        }
    }

    #[test]
    fn backlogs_get_a_queue_each_below_a_spare_and_the_last_queue_is_kept_for_sharing() {
        let mut queues = OverflowQueues::default();
        for number in 0..MAX_OVERFLOW_QUEUES - 1 {
            assert_eq!(set_aside(&mut queues, BacklogId::of(number)), Some(number));
            assert_eq!(queues.len(), number + 2);
        }
        assert_eq!(set_aside(&mut queues, BacklogId::of("one more")), None);
        assert_eq!(set_aside(&mut queues, BacklogId::SHARED), Some(MAX_OVERFLOW_QUEUES - 1));
        assert_eq!(set_aside(&mut queues, BacklogId::of(7_usize)), Some(7));
    }

    #[test]
    fn a_queue_is_free_once_a_quiet_count_has_found_it_empty_and_its_deliveries_are_settled() {
        let mut queues = OverflowQueues::default();
        let [first, second, third] = [1, 2, 3].map(BacklogId::of);
        set_aside(&mut queues, first);
        queues.note_count_begun(0);
        queues.note_delivery(0, first);
        queues.note_count(0, Some(0));
        assert_eq!(queues.undrained_queue_of(first), Some(0));

        count_as_empty(&mut queues, 0);
        assert_eq!(queues.undrained_queue_of(first), None);
        assert_eq!(set_aside(&mut queues, second), Some(1));
        queues.note_settled(0);
        assert_eq!(set_aside(&mut queues, third), Some(0));
    }

    #[test]
    fn replicas_that_took_one_queue_for_two_backlogs_come_to_agree() {
        let backlogs = [1, 2].map(BacklogId::of);
        let choices = backlogs.map(|own| {
            let mut queues = OverflowQueues::default();
            set_aside(&mut queues, own);
            backlogs.into_iter().for_each(|backlog| queues.note_delivery(0, backlog));
            assert!(queues[0].has_several_backlogs());
            backlogs.map(|backlog| set_aside(&mut queues, backlog))
        });
        assert!(choices[0] == choices[1] && choices[0][0] != choices[0][1], "{choices:?}");
    }
}
