//! Which waiting jobs leave the sequencer's windows, and for which queue.
//!
//! A key with a long backlog gets an overflow queue of its own. Its jobs stand there in the order of their places, so
//! the one that is to run next is always at the front, however fast or slow other keys are. All other jobs share the
//! waiting queue.

use rustc_hash::FxHashMap;

use super::{Action, BEHIND_HALT, HeldMessages, MessageId, Stage};
use crate::admission::{Choice, KEPT_PART, LONG_BACKLOG_PART, MIN_LONG_BACKLOG};
use crate::job::{BacklogId, Keys, SequencerSource};

fn backlogs_of(keys: &Keys) -> impl Iterator<Item = BacklogId> {
    keys.iter().map(BacklogId::of)
}

impl HeldMessages {
    /// The backlog of a message that has come from an overflow queue. After a change of sequencer this is a guess, which
    /// at worst gives a key a second queue.
    pub(super) fn backlog_in(&self, number: usize, keys: &Keys) -> BacklogId {
        let owner = self.overflow[number].owner;
        owner.or_else(|| backlogs_of(keys).next()).unwrap_or(BacklogId::SHARED)
    }

    /// The waiting messages of a source, each with how many places are ahead of it, in the order of their places.
    pub(super) fn waiting_in(&self, source: SequencerSource) -> Vec<(u64, MessageId)> {
        let waiting = self.held.iter().filter_map(|(&id, held)| match held.stage {
            Stage::Waiting { ahead } if held.source == source => Some((ahead, id)),
            _ => None,
        });
        waiting.collect()
    }

    /// Moves those of the `waiting` jobs of the producers' queue that belong to long backlogs to overflow queues. The
    /// jobs that are nearest their turn stay. Returns false if it must wait for a queue to be opened.
    pub(super) fn set_aside_long_backlogs(&mut self, waiting: &[(u64, MessageId)]) -> bool {
        let window = self.window(SequencerSource::Queue);
        let kept = (window / KEPT_PART).max(1) as u64;
        let long = (window / LONG_BACKLOG_PART).max(MIN_LONG_BACKLOG) as u64;
        let far = || waiting.iter().filter(|(ahead, _)| *ahead > kept);
        // This has for each key how many of the jobs name it, and how far the furthest of them is from its turn.
        let mut sizes = FxHashMap::<_, (usize, u64)>::default();
        for &(ahead, id) in far() {
            for backlog in backlogs_of(&self.held[&id].keys) {
                let (jobs, furthest) = sizes.entry(backlog).or_default();
                (*jobs, *furthest) = (*jobs + 1, ahead.max(*furthest));
            }
        }
        let mut has_all_queues = true;
        for &(_, id) in far() {
            let keys = &self.held[&id].keys;
            let with_queue =
                backlogs_of(keys).find(|&it| self.overflow.undrained_queue_of(it).is_some());
            let busiest =
                || backlogs_of(keys).max_by_key(|it| sizes[it]).filter(|it| sizes[it].1 >= long);
            let Some(backlog) = with_queue.or_else(busiest) else { continue };
            match self.overflow.choose(backlog) {
                Choice::Queue(number) => self.append_to_overflow_queue(id, number),
                Choice::NotYet => has_all_queues = false,
                Choice::NoneLeft => {}
            }
        }
        has_all_queues
    }

    /// A job that is older than one in the queue stays, as it would stand behind a job that waits for it.
    fn append_to_overflow_queue(&mut self, id: MessageId, number: usize) {
        let to = SequencerSource::Overflow(number);
        let last_place = &mut self.sources[to.index()].last_place;
        if id.place > *last_place || self.overflow[number].is_drained {
            *last_place = id.place;
            self.set_action(id, Action::Move(to));
        }
    }

    /// Moves waiting jobs out until at most `most` are left. Those that are nearest their turn stay, and
    /// none that is behind a halt.
    pub(super) fn make_room(&mut self, source: SequencerSource, most: usize) {
        let mut waiting = self.waiting_in(source);
        waiting.sort_unstable();
        let can_run =
            waiting.partition_point(|&(ahead, _)| Stage::Waiting { ahead } != BEHIND_HALT);
        let mut leaving = waiting.split_off(most.min(can_run));
        leaving.sort_unstable_by_key(|&(_, id)| id);
        for (ahead, id) in leaving {
            let is_behind_halt = Stage::Waiting { ahead } == BEHIND_HALT;
            let to =
                if is_behind_halt { SequencerSource::Parked } else { next_queue_after(source) };
            self.set_action(id, Action::Move(to));
        }
    }
}

/// Where a job goes that makes room in a source's window, and is not of a long backlog in the producers' queue.
pub(super) fn next_queue_after(source: SequencerSource) -> SequencerSource {
    source.overflow_number().map_or(SequencerSource::Waiting, SequencerSource::Overflow)
}
