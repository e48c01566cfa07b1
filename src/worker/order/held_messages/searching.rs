//! Reaching a job that has its turn, and whose message the sequencer does not hold.
//!
//! A *survey* is the part of Redis's answer that lists such places. The broker's counts of their source then decide. If
//! it is empty, their messages are lost. If its window is crowded, a [`QueueRotation`] moves the jobs before them to the back.

use std::time::Duration;

use super::{HeldMessages, Time};
use crate::broker::QueueCounts;
use crate::job::{Place, SequencerSource};
use crate::worker::order::rotation::QueueRotation;

/// About what a rotation costs for each job in its queue.
const ROTATION_COST: Duration = Duration::from_millis(2);
/// A window in which no job has got its turn for this long will not reach a job further back by itself.
pub(super) const STANDSTILL: Duration = Duration::from_secs(1);
/// A queue that has been empty and silent for this long has no message on its way to the sequencer.
pub(super) const SILENCE: Duration = Duration::from_secs(2);

impl HeldMessages {
    /// How many jobs stay as a rotation begins, and how near its turn a job must be to join them.
    pub(super) fn near(&self, source: SequencerSource) -> usize {
        self.window(source) / 4
    }

    /// Takes in the places of a source that have their turn. Returns those whose messages are lost.
    pub fn on_survey(&mut self, source: SequencerSource, due: &[Place], now: Time) -> Vec<Place> {
        let mut missing: Vec<_> =
            due.iter().copied().filter(|&place| !self.give_turn(place, None, now)).collect();
        let state = &mut self.sources[source.index()];
        let still_wanted =
            state.due_further_back.take().filter(|(places, _)| missing.contains(&places[0]));
        let since = still_wanted.map_or(now, |(_, since)| since);
        missing.sort_unstable();
        state.due_further_back = (!missing.is_empty()).then(|| (missing.clone(), since));
        if state.is_exhausted { missing } else { Vec::new() }
    }

    /// Whether the broker is to be asked for a source's counts. An overflow queue that does not fill its window may be
    /// drained, and so free for another key.
    pub fn wants_count(&self, source: SequencerSource) -> bool {
        let state = &self.sources[source.index()];
        let may_be_drained =
            |number| self.overflow[number].is_worth_counting() && !state.is_crowded();
        state.due_further_back.is_some()
            || state.rotation.is_some()
            || source.overflow_number().is_some_and(may_be_drained)
    }

    pub fn note_count_begun(&mut self, source: SequencerSource) {
        if let Some(number) = source.overflow_number() {
            self.overflow.note_count_begun(number);
        }
    }

    /// Acts on the broker's counts of a source, which may begin or end a rotation.
    pub fn on_counts(&mut self, source: SequencerSource, counts: QueueCounts, now: Time) {
        if let Some(number) = source.overflow_number() {
            self.overflow.note_count(number, Some(counts.ready));
            self.awaits_overflow_queue = false;
        }
        let state = &mut self.sources[source.index()];
        // The queue is empty, and no consumer but this sequencer can hold any of its messages.
        if counts.ready == 0 && counts.consumers == 1 {
            state.rotation = None;
            let is_silent = now - *state.empty_since.get_or_insert(now) >= SILENCE;
            state.is_exhausted |= is_silent && now >= self.redeliveries_until;
            return;
        }
        state.empty_since = None;
        // A rotation begins once waiting has cost as much time as the rotation will.
        let is_stuck = now - state.last_turn_at >= STANDSTILL;
        let is_worth_rotating =
            |since: Time| is_stuck || now - since >= ROTATION_COST * counts.ready;
        // A window that has room brings the next jobs by itself.
        if state.rotation.is_none()
            && state.is_crowded()
            && source != SequencerSource::Queue
            && let Some((places, _)) =
                state.due_further_back.take_if(|(_, since)| is_worth_rotating(*since))
        {
            let messages = counts.ready as usize + state.window;
            self.begin_rotation(source, QueueRotation::to_reach(places, messages));
        }
    }

    /// Begins a rotation through all of a source's messages, of which the broker has `ready`.
    pub fn rotate_whole(&mut self, source: SequencerSource, ready: u32) {
        self.begin_rotation(source, QueueRotation::whole(ready as usize + self.window(source)));
    }

    fn begin_rotation(&mut self, source: SequencerSource, rotation: QueueRotation) {
        self.sources[source.index()].rotation = Some(rotation);
        self.make_room(source, self.near(source));
    }

    pub fn is_rotating(&self) -> bool {
        self.sources.iter().any(|state| state.rotation.is_some())
    }
}
