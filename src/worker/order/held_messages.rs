//! Which of the messages that the sequencer holds go where. It does no I/O and has no clock.
//!
//! A job that waits for its turn stays in the sequencer's hand, unacked, while its window moves. If the
//! window is crowded and slow, the jobs that are furthest from their turn go to the waiting queue, so
//! that those behind them are read. Jobs behind a halt go to the parked queue. Both are read in order as
//! their own windows move, and get a [`QueueRotation`] only to reach a job whose turn has come.

use std::collections::BTreeMap;
use std::time::Duration;

use super::rotation::QueueRotation;
use crate::broker::QueueCounts;
use crate::job::{Place, SequencerSource};
use crate::store::PlaceStatus;

/// How often `tick` is called.
pub(super) const TICK: Duration = Duration::from_millis(250);
/// About what it costs to move a job to another queue. A window that moves faster is soonest cleared
/// by serving it.
const MOVE_COST: Duration = Duration::from_millis(2);
/// A window in which no job has got its turn for this long will not reach a job further back by itself.
const STANDSTILL: Duration = Duration::from_secs(1);
/// A queue that has been empty and silent for this long has nothing on its way to us.
const SILENCE: Duration = Duration::from_secs(2);

/// How long a queue may take to give back the deliveries of a node that is down. A new leader first
/// tries to reach that node, for 7 s by default.
const LATE_REDELIVERY: Duration = Duration::from_secs(15);

/// Since the term began.
pub(super) type Time = Duration;
/// A place, and a number that tells copies of its message apart.
pub(super) type Ticket = (Place, u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    /// It has its turn. `after` is how long the job before it held its keys, where that is known.
    Run {
        after: Option<Duration>,
    },
    Move(SequencerSource),
    /// Another copy has been sent on.
    Drop,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Redis has yet to say where it stands. It stays until then, or a repeated call could make its
    /// place again after it has run.
    Entering {
        has_turn: bool,
    },
    /// `ahead` is the most for one that is behind a halt.
    Waiting {
        ahead: u64,
    },
    Leaving,
}

const BEHIND_HALT: Stage = Stage::Waiting { ahead: u64::MAX };

struct HeldMessage {
    source: SequencerSource,
    stage: Stage,
    /// When it must be out of the producers' queue, whose limits are not ours.
    leaves_at: Time,
}

/// How one source's window moves.
#[derive(Default)]
struct SourceState {
    window: usize,
    waiting: usize,
    /// Jobs that have got their turn after a wait: how many since the last tick, and when the last did.
    turns: u32,
    turned_at: Time,
    was_crowded: bool,
    is_slow: bool,
    rotation: Option<QueueRotation>,
    /// The jobs further back that have their turn, and since when there are any.
    wanted: Option<(Vec<Place>, Time)>,
    empty_since: Option<Time>,
    /// No message that Redis expects in it can still come.
    is_exhausted: bool,
}

#[derive(Default)]
pub(super) struct HeldMessages {
    /// Until then no source counts as exhausted.
    redeliveries_until: Time,
    held: BTreeMap<Ticket, HeldMessage>,
    flows: [SourceState; 3],
    actions: Vec<(Ticket, Action)>,
}

impl HeldMessages {
    /// `windows` are by source.
    pub fn new(windows: [usize; 3]) -> Self {
        Self {
            flows: windows.map(|window| SourceState { window, ..SourceState::default() }),
            ..Self::default()
        }
    }

    pub fn window(&self, source: SequencerSource) -> usize {
        self.flows[source as usize].window
    }

    /// An earlier sequencer's node is down, so what that held may come after other messages.
    pub fn expect_late_redeliveries(&mut self) {
        self.redeliveries_until = LATE_REDELIVERY;
    }

    pub fn take(&mut self, ticket: Ticket, source: SequencerSource, leaves_at: Time) {
        let stage = Stage::Entering { has_turn: false };
        self.held.insert(ticket, HeldMessage { source, stage, leaves_at });
        self.note_arrival(source);
    }

    /// A message has come from `source`, or has been published to it.
    pub fn note_arrival(&mut self, source: SequencerSource) {
        let flow = &mut self.flows[source as usize];
        flow.empty_since = None;
        // Only earlier sequencers leave places in the producers' queue that we do not hold.
        flow.is_exhausted &= source == SequencerSource::Queue;
    }

    /// The producers' queue has redelivered all that it is going to.
    pub fn end_redeliveries(&mut self, now: Time) {
        self.flows[SequencerSource::Queue as usize].is_exhausted |= now >= self.redeliveries_until;
    }

    pub fn expects_redeliveries(&self) -> bool {
        !self.flows[SequencerSource::Queue as usize].is_exhausted
    }

    /// The message is acked.
    pub fn release(&mut self, ticket: Ticket) {
        self.held.remove(&ticket);
    }

    /// `None` for one that is on its way out; otherwise whether Redis has yet to answer for it.
    pub fn is_entering(&self, ticket: Ticket) -> Option<bool> {
        let stage = self.held.get(&ticket)?.stage;
        (stage != Stage::Leaving).then_some(matches!(stage, Stage::Entering { .. }))
    }

    /// The jobs that wait, of one place or of all.
    pub fn waiting(&self, place: Option<Place>) -> impl Iterator<Item = Ticket> {
        let range = (place.unwrap_or(0), 0)..=(place.unwrap_or(Place::MAX), u64::MAX);
        let held = self.held.range(range).filter(|(_, held)| held.stage != Stage::Leaving);
        held.map(|(&ticket, _)| ticket)
    }

    fn set_stage(&mut self, ticket: Ticket, stage: Stage) {
        let Some(held) = self.held.get_mut(&ticket) else { return };
        let flow = &mut self.flows[held.source as usize];
        flow.waiting += usize::from(matches!(stage, Stage::Waiting { .. }));
        flow.waiting -= usize::from(matches!(held.stage, Stage::Waiting { .. }));
        held.stage = stage;
    }

    fn send(&mut self, ticket: Ticket, action: Action) {
        if let (Action::Move(to), Some(held)) = (action, self.held.get(&ticket))
            && let Some(rotation) = &mut self.flows[to as usize].rotation
            && held.source == to
        {
            rotation.note_passed(ticket.0);
        }
        self.set_stage(ticket, Stage::Leaving);
        self.actions.push((ticket, action));
    }

    /// Redis's answer for a message.
    pub fn stand(&mut self, ticket: Ticket, standing: PlaceStatus, now: Time) {
        let Some(&HeldMessage { source, stage, .. }) = self.held.get(&ticket) else { return };
        let rotation = &mut self.flows[source as usize].rotation;
        let is_read = matches!(stage, Stage::Entering { .. });
        rotation.take_if(|rotation| is_read && rotation.ends_with(ticket.0));
        let is_in_round = is_read && rotation.is_some();
        match (stage, standing) {
            (Stage::Leaving, _) => {}
            (_, PlaceStatus::Sent) => self.send(ticket, Action::Drop),
            (Stage::Entering { has_turn: true }, _) | (_, PlaceStatus::Turn) => {
                self.send(ticket, Action::Run { after: None });
                self.give_turn(ticket.0, None, now);
            }
            // Were it kept, it would later make way for nearer jobs, and be out of order in its queue.
            (_, PlaceStatus::Waiting { ahead })
                if is_in_round && ahead > self.near(source) as u64 =>
            {
                self.send(ticket, Action::Move(SequencerSource::Waiting))
            }
            (_, PlaceStatus::Waiting { ahead }) => self.set_stage(ticket, Stage::Waiting { ahead }),
            (_, PlaceStatus::Halted) if source == SequencerSource::Parked && !is_in_round => {
                self.set_stage(ticket, BEHIND_HALT)
            }
            (_, PlaceStatus::Halted) => self.send(ticket, Action::Move(SequencerSource::Parked)),
        }
    }

    /// How many jobs stay as a round begins, and how near its turn a job must be to join them.
    fn near(&self, source: SequencerSource) -> usize {
        self.window(source) / 4
    }

    /// Returns whether a message with that place is held.
    pub fn give_turn(&mut self, place: Place, after: Option<Duration>, now: Time) -> bool {
        let copies = self.held.range((place, 0)..=(place, u64::MAX));
        let copies: Vec<_> = copies.map(|(&at, held)| (at, held.source, held.stage)).collect();
        for &(ticket, source, stage) in &copies {
            match stage {
                Stage::Entering { .. } => {
                    self.set_stage(ticket, Stage::Entering { has_turn: true })
                }
                Stage::Waiting { .. } => {
                    let flow = &mut self.flows[source as usize];
                    (flow.turns, flow.turned_at) = (flow.turns + 1, now);
                    self.send(ticket, Action::Run { after });
                }
                Stage::Leaving => {}
            }
        }
        !copies.is_empty()
    }

    /// Takes in the places of a source that have their turn. Returns those whose messages are lost.
    pub fn survey(&mut self, source: SequencerSource, due: &[Place], now: Time) -> Vec<Place> {
        let mut missing: Vec<_> =
            due.iter().copied().filter(|&place| !self.give_turn(place, None, now)).collect();
        let flow = &mut self.flows[source as usize];
        let still_wanted = flow.wanted.take().filter(|(places, _)| missing.contains(&places[0]));
        let since = still_wanted.map_or(now, |(_, since)| since);
        missing.sort_unstable();
        flow.wanted = (!missing.is_empty()).then(|| (missing.clone(), since));
        if flow.is_exhausted { missing } else { Vec::new() }
    }

    /// Whether the broker is to be asked about a source.
    pub fn wants_count(&self, source: SequencerSource) -> bool {
        let flow = &self.flows[source as usize];
        flow.wanted.is_some() || flow.rotation.is_some()
    }

    /// The broker's counts of a source.
    pub fn count(&mut self, source: SequencerSource, counts: QueueCounts, now: Time) {
        let flow = &mut self.flows[source as usize];
        if counts.ready == 0 && counts.consumers == 1 {
            flow.rotation = None;
            let is_silent = now - *flow.empty_since.get_or_insert(now) >= SILENCE;
            flow.is_exhausted |= is_silent && now >= self.redeliveries_until;
            return;
        }
        flow.empty_since = None;
        // A round is made once waiting has cost as much as it does.
        let is_stuck = now - flow.turned_at >= STANDSTILL;
        let is_worth_a_round = |since: Time| is_stuck || now - since >= MOVE_COST * counts.ready;
        if flow.rotation.is_none()
            && source != SequencerSource::Queue
            && let Some((places, _)) = flow.wanted.take_if(|(_, since)| is_worth_a_round(*since))
        {
            let messages = counts.ready as usize + flow.window;
            self.begin_rotation(source, QueueRotation::to_reach(places, messages));
        }
    }

    /// Has all of a source's messages read, of which the broker has `ready`.
    pub fn read_through(&mut self, source: SequencerSource, ready: u32) {
        self.begin_rotation(source, QueueRotation::whole(ready as usize + self.window(source)));
    }

    fn begin_rotation(&mut self, source: SequencerSource, rotation: QueueRotation) {
        self.flows[source as usize].rotation = Some(rotation);
        self.make_room(source, self.near(source));
    }

    pub fn is_reading_through(&self) -> bool {
        self.flows.iter().any(|flow| flow.rotation.is_some())
    }

    pub fn tick(&mut self, now: Time) {
        for flow in &mut self.flows {
            let is_crowded = flow.waiting >= flow.window / 2;
            let is_slow = MOVE_COST * std::mem::take(&mut flow.turns) < TICK;
            flow.is_slow = is_slow && is_crowded && flow.was_crowded;
            flow.was_crowded = is_crowded;
        }
        let is_overdue = |held: &HeldMessage| {
            matches!(held.stage, Stage::Waiting { .. }) && held.leaves_at <= now
        };
        let overdue = self.held.iter().filter(|(_, held)| is_overdue(held));
        for ticket in overdue.map(|(&ticket, _)| ticket).collect::<Vec<_>>() {
            self.send(ticket, Action::Move(SequencerSource::Waiting));
        }
    }

    /// The bodies from the producers' queue have used up their bytes, so those that wait must leave.
    pub fn make_room_for_bodies(&mut self) {
        if self.flows[SequencerSource::Queue as usize].waiting > 0 {
            self.make_room(SequencerSource::Queue, 0);
        }
    }

    /// What is to be done about all that has been told since the last call, in this order.
    pub fn decide(&mut self) -> Vec<(Ticket, Action)> {
        for source in SequencerSource::ALL {
            let flow = &self.flows[source as usize];
            let is_pressed = if source == SequencerSource::Queue {
                flow.is_slow
            } else {
                flow.rotation.is_some()
            };
            if is_pressed && flow.waiting > flow.window * 3 / 4 {
                self.make_room(source, flow.window / 2);
            }
        }
        std::mem::take(&mut self.actions)
    }

    /// Keeps at most so many jobs: those that are nearest their turn, and none behind a halt.
    fn make_room(&mut self, source: SequencerSource, most: usize) {
        let waiting = self.held.iter().filter_map(|(&ticket, held)| match held.stage {
            Stage::Waiting { ahead } if held.source == source => Some((ahead, ticket)),
            _ => None,
        });
        let mut waiting: Vec<_> = waiting.collect();
        waiting.sort_unstable();
        let can_run =
            waiting.partition_point(|&(ahead, _)| Stage::Waiting { ahead } != BEHIND_HALT);
        let mut leaving = waiting.split_off(most.min(can_run));
        leaving.sort_unstable_by_key(|&(_, ticket)| ticket);
        for (ahead, ticket) in leaving {
            let is_behind_halt = Stage::Waiting { ahead } == BEHIND_HALT;
            let to =
                if is_behind_halt { SequencerSource::Parked } else { SequencerSource::Waiting };
            self.send(ticket, Action::Move(to));
        }
    }
}

#[cfg(test)]
mod tests;
