//! Deciding where each message that the sequencer holds goes. This file does no I/O and has no clock.
//!
//! The sequencer holds a job that waits for its turn, unacked, for as long as its window moves. If the window is
//! crowded and slow, the jobs that are furthest from their turn are moved out, so that those behind them are read:
//! `setting_aside` chooses an overflow queue or the waiting queue for each. Jobs behind a halt go to the parked queue.
//!
//! A *source* is one of those queues or the producers' queue. Each is read in order as its own window moves. If several
//! keys share a source, a job whose turn has come can be in its middle, and `searching` then reaches it. A *step* is one
//! call of the sequencer to Redis.

mod searching;
mod setting_aside;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::rotation::QueueRotation;
use crate::admission::{COPY_TIME, OverflowQueues};
use crate::job::{Keys, Place, SequencerSource};
use crate::store::PlaceStatus;
use setting_aside::next_queue_after;

/// How often `tick` is called.
pub(super) const TICK: Duration = Duration::from_millis(250);

/// How long a queue may take to give back the deliveries of a node that is down. A new leader first
/// tries to reach that node, for 7 s by default.
const LATE_REDELIVERY: Duration = Duration::from_secs(15);

/// A moment, as the time since the term began.
pub(super) type Time = Duration;

/// What stands for the place of a job that needs none, as it has no keys or its queue is not ordered.
pub(super) const NO_PLACE: Place = 0;

/// Identifies a held message. The serial tells copies with the same place apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct MessageId {
    pub place: Place,
    pub serial: u64,
}

/// All ids whose places are from `first` to `last`.
fn ids_between(first: Place, last: Place) -> RangeInclusive<MessageId> {
    MessageId { place: first, serial: 0 }..=MessageId { place: last, serial: u64::MAX }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    /// Forward the job, which has its turn. How long the job before it held its keys is not always known.
    Forward { previous_job_took: Option<Duration> },
    /// Move the message to the back of this queue.
    Move(SequencerSource),
    /// Only ack the message, as another copy of it has been forwarded.
    Drop,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Redis has yet to give the place's status. The message stays until then, or a repeated step could
    /// create its place again after the job has run. `has_turn` says that its turn has come meanwhile.
    AwaitingStatus { has_turn: bool },
    /// The job waits behind `ahead` earlier places. That number is `u64::MAX` behind a halt.
    Waiting { ahead: u64 },
    /// The message's action has been decided, and it waits for its ack.
    Leaving,
}

const BEHIND_HALT: Stage = Stage::Waiting { ahead: u64::MAX };

struct HeldMessage {
    source: SequencerSource,
    keys: Arc<Keys>,
    stage: Stage,
    /// The overflow queue to which the message's copy is on its way.
    copied_to: Option<usize>,
    /// When a message of the producers' queue that still waits is moved to the waiting queue, which is well before the
    /// broker's ack timeout. It is at once for a message near its delivery limit, as each change of sequencer would
    /// deliver that again. It is `Time::MAX` for the other sources.
    leaves_at: Time,
    /// How long the job before it took, if a notice has said so whose turn Redis has yet to confirm.
    previous_job_took: Option<Duration>,
}

/// How one source's window moves.
#[derive(Default)]
struct SourceState {
    window: usize,
    /// How many of the source's held messages are `Stage::Waiting`.
    waiting: usize,
    /// When a job last got its turn after a wait.
    last_turn_at: Time,
    /// For an overflow queue, the latest place that this sequencer has moved to it.
    last_place: Place,
    rotation: Option<QueueRotation>,
    /// The places that have their turn and whose messages are further back in the queue, and since when.
    due_further_back: Option<(Vec<Place>, Time)>,
    empty_since: Option<Time>,
    /// No message that Redis expects in this source can still come.
    is_exhausted: bool,
}

impl SourceState {
    fn is_crowded(&self) -> bool {
        2 * self.waiting >= self.window
    }
}

#[derive(Default)]
pub(super) struct HeldMessages {
    /// Until this time, no source counts as exhausted.
    redeliveries_until: Time,
    held: BTreeMap<MessageId, HeldMessage>,
    /// These stand at `SequencerSource::index`.
    sources: Vec<SourceState>,
    pub overflow: OverflowQueues,
    /// How many jobs have got their turn after a wait since the last tick, and how many have been moved out of the
    /// producers' queue.
    turns: u32,
    moves: usize,
    /// At the last tick, the jobs that waited or had just been moved filled half of the window on the producers' queue.
    was_crowded: bool,
    /// That window was crowded at the last two ticks, and moving jobs out would clear it sooner than their turns do.
    is_slow: bool,
    /// A long backlog has found no overflow queue yet. To look for one takes a pass over the window, so that is repeated
    /// only after a tick or a count, and not for each message and turn.
    awaits_overflow_queue: bool,
    actions: Vec<(MessageId, Action)>,
}

impl HeldMessages {
    /// `windows` has the size for each source.
    pub fn new(windows: &[usize]) -> Self {
        let mut held = Self::default();
        windows.iter().for_each(|&window| held.add_source(window));
        held
    }

    /// Notes that the sequencer consumes the next source, which after the fixed ones is an overflow queue.
    pub fn add_source(&mut self, window: usize) {
        self.sources.push(SourceState { window, ..SourceState::default() });
        if let Some(number) = self.sources().last().and_then(SequencerSource::overflow_number) {
            self.overflow.note_opened(number);
        }
    }

    pub fn sources(&self) -> impl Iterator<Item = SequencerSource> + Clone + use<> {
        SequencerSource::first(self.sources.len())
    }

    pub fn window(&self, source: SequencerSource) -> usize {
        self.sources[source.index()].window
    }

    fn count_turn(&mut self, source: SequencerSource, now: Time) {
        self.turns += 1;
        self.sources[source.index()].last_turn_at = now;
    }

    /// Notes that an earlier sequencer's RabbitMQ node is down, so the messages that it held may come after
    /// others.
    pub fn expect_late_redeliveries(&mut self) {
        self.redeliveries_until = LATE_REDELIVERY;
    }

    pub fn insert(
        &mut self,
        id: MessageId,
        source: SequencerSource,
        keys: Arc<Keys>,
        leaves_at: Time,
    ) {
        if let Some(number) = source.overflow_number() {
            self.overflow.note_delivery(number, self.backlog_in(number, &keys));
        }
        let stage = Stage::AwaitingStatus { has_turn: false };
        let held = HeldMessage {
            source,
            keys,
            stage,
            copied_to: None,
            leaves_at,
            previous_job_took: None,
        };
        self.held.insert(id, held);
        // A job that was only on its way needs no rotation.
        self.sources[source.index()].due_further_back.take_if(|(places, _)| {
            places.retain(|&place| place != id.place);
            places.is_empty()
        });
        self.note_source_may_have_messages(source);
    }

    /// A message has come from `source`, or may have been published to it.
    pub fn note_source_may_have_messages(&mut self, source: SequencerSource) {
        let state = &mut self.sources[source.index()];
        state.empty_since = None;
        // An exhausted producers' queue stays so, as only earlier sequencers leave places there that this
        // one does not hold.
        state.is_exhausted &= source == SequencerSource::Queue;
    }

    /// The producers' queue has redelivered all that it is going to.
    pub fn stop_expecting_redeliveries(&mut self, now: Time) {
        self.sources[SequencerSource::Queue.index()].is_exhausted |= now >= self.redeliveries_until;
    }

    pub fn expects_redeliveries(&self) -> bool {
        !self.sources[SequencerSource::Queue.index()].is_exhausted
    }

    /// Forgets a message that is being acked.
    pub fn release(&mut self, id: MessageId) {
        let Some(held) = self.held.remove(&id) else { return };
        if let Some(number) = held.source.overflow_number() {
            self.overflow.note_settled(number);
        }
        if let Some(number) = held.copied_to {
            self.overflow.note_copy_ended(number);
        }
    }

    /// Whether Redis has yet to give a message's status, or `None` if the message is leaving or gone.
    pub fn awaits_status(&self, id: MessageId) -> Option<bool> {
        let stage = self.held.get(&id)?.stage;
        (stage != Stage::Leaving).then_some(matches!(stage, Stage::AwaitingStatus { .. }))
    }

    /// The messages that are not leaving, of one place or of all.
    pub fn waiting(&self, place: Option<Place>) -> impl Iterator<Item = MessageId> {
        let range = ids_between(place.unwrap_or(0), place.unwrap_or(Place::MAX));
        let held = self.held.range(range).filter(|(_, held)| held.stage != Stage::Leaving);
        held.map(|(&id, _)| id)
    }

    fn set_stage(&mut self, id: MessageId, stage: Stage) {
        let Some(held) = self.held.get_mut(&id) else { return };
        let state = &mut self.sources[held.source.index()];
        state.waiting += usize::from(matches!(stage, Stage::Waiting { .. }));
        state.waiting -= usize::from(matches!(held.stage, Stage::Waiting { .. }));
        held.stage = stage;
    }

    fn set_action(&mut self, id: MessageId, action: Action) {
        if let (Action::Move(to), Some(held)) = (action, self.held.get_mut(&id)) {
            self.moves += usize::from(held.source == SequencerSource::Queue);
            held.copied_to = to.overflow_number().inspect(|&it| self.overflow.note_copy_begun(it));
            // A rotation keeps its queue's order by ending only when the oldest job is in front again.
            if let Some(rotation) =
                self.sources[to.index()].rotation.as_mut().filter(|_| held.source == to)
            {
                rotation.note_passed(id.place);
            }
        }
        self.set_stage(id, Stage::Leaving);
        self.actions.push((id, action));
    }

    /// Acts on the status that Redis has given for a message's place.
    pub fn on_status(&mut self, id: MessageId, status: PlaceStatus, now: Time) {
        let Some(&HeldMessage { source, stage, previous_job_took, .. }) = self.held.get(&id) else {
            return;
        };
        let rotation = &mut self.sources[source.index()].rotation;
        // A message's first status counts as its being read by a rotation, which may end with it.
        let is_read = matches!(stage, Stage::AwaitingStatus { .. });
        rotation.take_if(|rotation| is_read && rotation.ends_with(id.place));
        let is_in_rotation = is_read && rotation.is_some();
        match (stage, status) {
            (Stage::Leaving, _) => {}
            // Another copy of the message has been forwarded.
            (_, PlaceStatus::Sent) => self.set_action(id, Action::Drop),
            (Stage::AwaitingStatus { has_turn: true }, _) | (_, PlaceStatus::Turn) => {
                self.set_action(id, Action::Forward { previous_job_took });
                self.give_turn(id.place, None, now);
            }
            // If the job were kept, a nearer job would later displace it, and it would be out of order in
            // its queue.
            (_, PlaceStatus::Waiting { ahead })
                if is_in_rotation && ahead > self.near(source) as u64 =>
            {
                self.set_action(id, Action::Move(next_queue_after(source)))
            }
            (_, PlaceStatus::Waiting { ahead }) => self.set_stage(id, Stage::Waiting { ahead }),
            (_, PlaceStatus::Halted) if source == SequencerSource::Parked && !is_in_rotation => {
                self.set_stage(id, BEHIND_HALT)
            }
            (_, PlaceStatus::Halted) => self.set_action(id, Action::Move(SequencerSource::Parked)),
        }
    }

    /// Gives a place its turn, and returns whether a message with that place is held.
    pub fn give_turn(
        &mut self,
        place: Place,
        previous_job_took: Option<Duration>,
        now: Time,
    ) -> bool {
        let copies = self.held.range(ids_between(place, place));
        let copies: Vec<_> = copies.map(|(&id, held)| (id, held.source, held.stage)).collect();
        for &(id, source, stage) in &copies {
            match stage {
                Stage::AwaitingStatus { .. } => {
                    self.set_stage(id, Stage::AwaitingStatus { has_turn: true })
                }
                Stage::Waiting { .. } => {
                    self.count_turn(source, now);
                    self.set_action(id, Action::Forward { previous_job_took });
                }
                Stage::Leaving => {}
            }
        }
        !copies.is_empty()
    }

    /// Notes a turn that counts only once a step has confirmed it. Returns the messages to ask about.
    pub fn note_unconfirmed_turn(
        &mut self,
        place: Place,
        previous_job_took: Duration,
    ) -> Vec<MessageId> {
        for (_, held) in self.held.range_mut(ids_between(place, place)) {
            held.previous_job_took = Some(previous_job_took);
        }
        self.waiting(Some(place)).collect()
    }

    /// Lets a waiting message leave ahead of its turn, in a series. Returns false if the message does not wait.
    pub fn take_for_series(&mut self, id: MessageId, now: Time) -> bool {
        let Some(&HeldMessage { source, stage: Stage::Waiting { .. }, .. }) = self.held.get(&id)
        else {
            return false;
        };
        self.count_turn(source, now);
        self.set_stage(id, Stage::Leaving);
        true
    }

    /// Has a message wait again that has come back from a series. Its turn may have come meanwhile, so Redis must be
    /// asked for its status.
    pub fn wait_again(&mut self, id: MessageId) {
        self.set_stage(id, Stage::Waiting { ahead: 0 });
        self.held.entry(id).and_modify(|held| held.previous_job_took = None);
    }

    pub fn tick(&mut self, now: Time) {
        let queue = &self.sources[SequencerSource::Queue.index()];
        let is_crowded = queue.waiting + std::mem::take(&mut self.moves) >= queue.window / 2;
        let is_slow = COPY_TIME * std::mem::take(&mut self.turns) < TICK;
        self.is_slow = is_slow && is_crowded && self.was_crowded;
        self.was_crowded = is_crowded;
        self.awaits_overflow_queue = false;

        let mut overdue = self.waiting_in(SequencerSource::Queue);
        overdue.retain(|(_, id)| self.held[id].leaves_at <= now);
        self.move_out_at_once(&overdue);
    }

    /// Moves out all waiting jobs of the producers' queue. This is called when the bodies held from that
    /// queue exceed its budget of bytes.
    pub fn make_room_for_bodies(&mut self) {
        if self.sources[SequencerSource::Queue.index()].waiting > 0 {
            self.move_out_at_once(&self.waiting_in(SequencerSource::Queue));
        }
    }

    /// These jobs of the producers' queue cannot wait for an overflow queue to be opened.
    fn move_out_at_once(&mut self, waiting: &[(u64, MessageId)]) {
        self.set_aside_long_backlogs(waiting);
        for &(_, id) in waiting {
            if self.held[&id].stage != Stage::Leaving {
                self.set_action(id, Action::Move(SequencerSource::Waiting));
            }
        }
    }

    /// Returns the actions that have become due since the last call, in the order in which to carry them
    /// out.
    pub fn decide(&mut self) -> Vec<(MessageId, Action)> {
        for source in self.sources() {
            let state = &self.sources[source.index()];
            let (is_full, half) = (state.waiting > state.window * 3 / 4, state.window / 2);
            let makes_room = match source {
                _ if !is_full => false,
                SequencerSource::Queue if !self.is_slow || self.awaits_overflow_queue => false,
                SequencerSource::Queue => {
                    let has_all_queues = self.set_aside_long_backlogs(&self.waiting_in(source));
                    self.awaits_overflow_queue = !has_all_queues;
                    has_all_queues
                }
                _ => state.rotation.is_some(),
            };
            if makes_room {
                self.make_room(source, half);
            }
        }
        std::mem::take(&mut self.actions)
    }
}

#[cfg(test)]
mod tests;
