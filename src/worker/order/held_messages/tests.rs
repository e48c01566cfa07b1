//! Tests of where held messages go, some of them against a model of a large backlog.

use std::collections::{BTreeSet, HashMap, VecDeque};

use super::searching::{SILENCE, STANDSTILL};
use super::*;
use crate::broker::QueueCounts;

const WINDOW: usize = 64;
const BUSY: QueueCounts = QueueCounts { ready: 100_000, consumers: 1 };
const EMPTY: QueueCounts = QueueCounts { ready: 0, consumers: 1 };

fn id_of(place: Place) -> MessageId {
    MessageId { place, serial: 0 }
}

/// A full window of one key's jobs, from the place 1.
fn full(source: SequencerSource) -> HeldMessages {
    let mut held_messages = HeldMessages::new(&[WINDOW; 3]);
    for place in 1..=WINDOW as u64 {
        held_messages.insert(id_of(place), source, Arc::default(), Time::MAX);
        held_messages.on_status(id_of(place), PlaceStatus::Waiting { ahead: place }, Time::ZERO);
    }
    held_messages
}

fn moved(held_messages: &mut HeldMessages) -> Vec<Place> {
    let moves = held_messages
        .decide()
        .into_iter()
        .filter(|(_, action)| *action == Action::Move(SequencerSource::Waiting));
    moves.map(|(id, _)| id.place).collect()
}

#[test]
fn a_window_that_stands_still_gives_up_its_far_half_in_order() {
    let mut held_messages = full(SequencerSource::Queue);
    held_messages.tick(TICK);
    assert!(moved(&mut held_messages).is_empty());
    held_messages.tick(2 * TICK);
    assert_eq!(moved(&mut held_messages), Vec::from_iter(33..=64));
}

#[test]
fn a_queue_of_waiting_jobs_is_turned_over_only_for_a_job_that_has_its_turn() {
    let (mut held_messages, now) = (full(SequencerSource::Waiting), 10 * STANDSTILL);
    held_messages.on_counts(SequencerSource::Waiting, BUSY, now);
    assert!(moved(&mut held_messages).is_empty());
    held_messages.on_survey(SequencerSource::Waiting, &[5000], now);
    held_messages.give_turn(1, None, now);
    held_messages.on_counts(SequencerSource::Waiting, BUSY, now);
    assert!(moved(&mut held_messages).is_empty(), "the window still moves");
    held_messages.on_counts(SequencerSource::Waiting, BUSY, now + STANDSTILL);
    assert_eq!(moved(&mut held_messages), Vec::from_iter(18..=64));
}

#[test]
fn a_job_leaves_only_after_redis_has_answered_for_it() {
    let mut held_messages = HeldMessages::new(&[WINDOW; 3]);
    held_messages.insert(id_of(7), SequencerSource::Queue, Arc::default(), Time::MAX);
    held_messages.give_turn(7, None, Time::ZERO);
    assert!(held_messages.decide().is_empty());
    held_messages.on_status(id_of(7), PlaceStatus::Waiting { ahead: 1 }, Time::ZERO);
    assert_eq!(held_messages.decide(), [(id_of(7), Action::Forward { previous_job_took: None })]);
}

#[test]
fn a_message_is_lost_only_once_its_queue_has_long_been_empty() {
    let mut held_messages = HeldMessages::new(&[WINDOW; 3]);
    held_messages.on_counts(SequencerSource::Parked, EMPTY, Time::ZERO);
    held_messages.note_source_may_have_messages(SequencerSource::Parked);
    held_messages.on_counts(SequencerSource::Parked, EMPTY, SILENCE);
    assert!(held_messages.on_survey(SequencerSource::Parked, &[7], SILENCE).is_empty());
    held_messages.on_counts(SequencerSource::Parked, EMPTY, 2 * SILENCE);
    assert_eq!(held_messages.on_survey(SequencerSource::Parked, &[7], 2 * SILENCE), [7]);
}

#[test]
fn no_message_is_lost_while_a_node_that_is_down_may_still_give_it_back() {
    let mut held_messages = HeldMessages::new(&[WINDOW; 3]);
    held_messages.expect_late_redeliveries();
    held_messages.stop_expecting_redeliveries(Time::ZERO);
    held_messages.on_counts(SequencerSource::Queue, EMPTY, Time::ZERO);
    held_messages.on_counts(SequencerSource::Queue, EMPTY, SILENCE);
    assert!(
        held_messages.expects_redeliveries()
            && held_messages.on_survey(SequencerSource::Queue, &[7], SILENCE).is_empty()
    );
    held_messages.stop_expecting_redeliveries(LATE_REDELIVERY);
    assert_eq!(held_messages.on_survey(SequencerSource::Queue, &[7], LATE_REDELIVERY), [7]);
}

/// A backlog in the waiting and parked queues, as Redis and the broker keep it. A job's key is its place
/// modulo `keys`. A message is read in each step, and every so many steps a job of each key commits.
struct Backlog {
    held_messages: HeldMessages,
    keys: u64,
    lines: Vec<BTreeSet<Place>>,
    halted: BTreeSet<u64>,
    queues: [VecDeque<Place>; 3],
    sources: HashMap<Place, SequencerSource>,
    held: [usize; 3],
    running: Vec<Place>,
    steps: u64,
    moves: usize,
}

impl Backlog {
    fn new(source: SequencerSource, keys: u64, places: impl IntoIterator<Item = Place>) -> Self {
        let mut queues = <[VecDeque<Place>; 3]>::default();
        queues[source.index()].extend(places);
        let places = || queues[source.index()].iter().copied();
        Self {
            held_messages: HeldMessages::new(&[WINDOW; 3]),
            keys,
            lines: (0..keys)
                .map(|key| places().filter(|place| place % keys == key).collect())
                .collect(),
            halted: BTreeSet::new(),
            sources: places().map(|place| (place, source)).collect(),
            queues,
            held: [0; 3],
            running: Vec::new(),
            steps: 0,
            moves: 0,
        }
    }

    fn now(&self) -> Time {
        Duration::from_millis(self.steps)
    }

    fn status(&self, place: Place) -> PlaceStatus {
        match self.lines[(place % self.keys) as usize].range(..place).take(10 * WINDOW).count() {
            _ if self.halted.contains(&(place % self.keys)) => PlaceStatus::Halted,
            0 => PlaceStatus::Turn,
            ahead => PlaceStatus::Waiting { ahead: ahead as u64 },
        }
    }

    fn free(&mut self, key: u64) {
        self.halted.remove(&key);
        for id in self.held_messages.waiting(None).collect::<Vec<_>>() {
            self.held_messages.on_status(id, self.status(id.place), self.now());
        }
    }

    fn step(&mut self, source: SequencerSource) {
        let (index, now) = (source.index(), self.now());
        if self.held[index] < WINDOW
            && let Some(place) = self.queues[index].pop_front()
        {
            self.held[index] += 1;
            let id = MessageId { place, serial: self.steps };
            self.held_messages.insert(id, source, Arc::default(), Time::MAX);
            self.held_messages.on_status(id, self.status(place), now);
        }
        if self.steps.is_multiple_of(TICK.as_millis() as u64) {
            let heads = self.lines.iter().filter_map(|line| line.first().copied());
            let due: Vec<_> = heads
                .filter(|head| self.sources.get(head) == Some(&source))
                .filter(|&head| self.status(head) == PlaceStatus::Turn)
                .collect();
            self.held_messages.on_survey(source, &due, now);
            let ready = self.queues[index].len() as u32;
            self.held_messages.on_counts(source, QueueCounts { ready, consumers: 1 }, now);
        }
        for (id, action) in self.held_messages.decide() {
            self.held_messages.release(id);
            self.held[self.sources.remove(&id.place).unwrap().index()] -= 1;
            let Action::Move(to) = action else {
                self.running.push(id.place);
                continue;
            };
            self.queues[to.index()].push_back(id.place);
            self.sources.insert(id.place, to);
            self.moves += 1;
        }
    }

    /// Runs until the keys that are not halted have no jobs left, and returns how many moves that took.
    fn run(&mut self) -> usize {
        let is_live = |backlog: &Self, key| {
            !backlog.halted.contains(&key) && !backlog.lines[key as usize].is_empty()
        };
        while (0..self.keys).any(|key| is_live(self, key)) {
            self.steps += 1;
            assert!(self.steps < 200_000, "it stands still, after {} moves", self.moves);
            self.step(SequencerSource::Waiting);
            self.step(SequencerSource::Parked);
            for place in self.running.extract_if(.., |_| self.steps.is_multiple_of(5)) {
                let line = &mut self.lines[(place % self.keys) as usize];
                assert_eq!(line.pop_first(), Some(place));
                if let Some(&next) = line.first() {
                    self.held_messages.give_turn(next, None, Duration::from_millis(self.steps));
                }
            }
        }
        std::mem::take(&mut self.moves)
    }
}

const JOBS: u64 = 3000;

#[test]
fn halted_keys_are_freed_one_by_one_for_a_pass_each_however_their_jobs_are_mixed() {
    let interleaved = Vec::from_iter(1..=JOBS);
    for keys in [1, 2, 5] {
        let mut backlog = Backlog::new(SequencerSource::Parked, keys, interleaved.clone());
        backlog.halted.extend(0..keys);
        for key in (0..keys).rev() {
            backlog.free(key);
            let moves = backlog.run();
            assert!(moves <= 2 * JOBS as usize, "{moves} moves for key {key} of {keys}");
        }
    }
}

#[test]
fn a_queue_that_is_out_of_order_is_put_right_in_a_pass_or_two() {
    let cases: [&[_]; 4] = [
        &[1501..=JOBS, 1..=1500],
        &[33..=JOBS, 1..=32],
        &[1..=500, 2801..=JOBS, 501..=2800],
        &[1..=100, 201..=JOBS, 101..=200],
    ];
    for runs in cases {
        let moves = Backlog::new(SequencerSource::Waiting, 1, runs.iter().cloned().flatten()).run();
        assert!(moves <= 2 * JOBS as usize, "{moves} moves for {runs:?}");
    }
}

#[test]
fn a_backlog_that_is_in_order_is_not_moved() {
    assert_eq!(Backlog::new(SequencerSource::Waiting, 3, 1..=JOBS).run(), 0);
}

/// Reads the jobs of these keys from the producers' queue while none ends. Returns the places that each source gets.
fn set_aside(keys: impl Iterator<Item = usize>) -> Vec<Vec<Place>> {
    let mut held_messages = HeldMessages::new(&[WINDOW; 3]);
    let (mut lengths, mut moved) = (HashMap::<_, u64>::new(), vec![Vec::new(); 40]);
    let mut now = Time::ZERO;
    for (key, place) in keys.zip(1..) {
        let keys = Keys::new(vec![format!("own {place}"), key.to_string()], Vec::new());
        held_messages.insert(id_of(place), SequencerSource::Queue, keys.into(), Time::MAX);
        let ahead = *lengths.entry(key).and_modify(|length| *length += 1).or_insert(1);
        held_messages.on_status(id_of(place), PlaceStatus::Waiting { ahead }, now);
        while held_messages.held.len() == WINDOW {
            now += TICK;
            held_messages.tick(now);
            for (id, action) in held_messages.decide() {
                let Action::Move(to) = action else { panic!("{action:?}") };
                moved[to.index()].push(id.place);
                held_messages.release(id);
            }
            for number in
                held_messages.overflow.len()..held_messages.overflow.take_wanted().unwrap_or(0)
            {
                held_messages.add_source(WINDOW);
                held_messages.note_count_begun(SequencerSource::Overflow(number));
                held_messages.on_counts(SequencerSource::Overflow(number), EMPTY, now);
            }
        }
    }
    moved
}

#[test]
fn each_key_with_a_long_backlog_gets_an_overflow_queue_that_has_its_jobs_in_their_order() {
    let key_by_key: fn(usize) -> usize = |n| n / 300;
    for key_of in [key_by_key, |n| n % 10] {
        let moved = set_aside((0..3000).map(key_of));
        let overflow: Vec<_> = moved[3..].iter().filter(|places| !places.is_empty()).collect();
        assert_eq!(overflow.len(), 10);
        for places in overflow {
            let keys = BTreeSet::from_iter(places.iter().map(|&place| key_of(place as usize - 1)));
            assert!(places.is_sorted() && keys.len() == 1 && places.len() > 200, "{places:?}");
        }
    }
}

#[test]
fn the_keys_that_find_no_overflow_queue_share_the_waiting_queue() {
    let moved = set_aside((0..4000).map(|n| n / 100));
    assert_eq!(moved[3..].iter().filter(|places| !places.is_empty()).count(), 31);
    assert!(moved[SequencerSource::Waiting.index()].len() > 800);
}
