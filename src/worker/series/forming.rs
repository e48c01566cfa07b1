//! Choosing the jobs of each series, for the sequencer. This file does no I/O and has no clock.
//!
//! A waiting job's *predecessors* are the places just before its own, one for each key on which it waits. A job can
//! join a series that has had all of them, right behind the latest.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::{SeriesHandle, SeriesId};
use crate::job::Place;

/// The most series at once, unless their jobs are of a fast type. They are so few that the other replicas still get
/// their share of the keys.
const MAX_SERIES: usize = 16;
/// A series' *depth* is how many of its jobs the dispatcher may have at once. It grows by one with each job that ends,
/// so a cut sends back little more than the series has done.
const FIRST_DEPTH: usize = 4;
const MAX_DEPTH: usize = 256;
/// No series takes a job while the dispatcher has this many bytes of their bodies, as it counts them a second time.
const MAX_BYTES: usize = 2 << 20;
/// A series remembers this many of its places, which covers all that a sequencer's default window can hold.
const MAX_PLACES: usize = 1024;

struct FormingSeries {
    handle: SeriesHandle,
    /// The latest places of the series, in their order. Their jobs may have ended.
    places: VecDeque<Place>,
    depth: usize,
    /// How many of the series' jobs the dispatcher has.
    jobs: usize,
    /// The candidates up to this place have been asked about again for this series.
    asked_until: Place,
}

/// A waiting job that may join a series. `message` is the sequencer's name for it.
struct SeriesCandidate<M> {
    message: M,
    predecessors: Vec<Place>,
    bytes: usize,
}

pub(in crate::worker) struct SeriesForming<M> {
    series: FxHashMap<SeriesId, FormingSeries>,
    by_last_place: FxHashMap<Place, SeriesId>,
    /// The series that may be able to take more jobs, or may be over.
    changed: Vec<SeriesId>,
    /// How many jobs of all series the dispatcher has, and the size of their bodies.
    jobs: usize,
    bytes: usize,
    to_ask_again: Vec<M>,
    /// The candidates, by their latest predecessor and then their own place.
    candidates: BTreeMap<(Place, Place), SeriesCandidate<M>>,
    /// The latest predecessor of each candidate's place.
    latest_predecessors: FxHashMap<Place, Place>,
}

impl<M: Copy> SeriesForming<M> {
    pub fn new() -> Self {
        Self {
            series: FxHashMap::default(),
            by_last_place: FxHashMap::default(),
            changed: Vec::new(),
            jobs: 0,
            bytes: 0,
            to_ask_again: Vec::new(),
            candidates: BTreeMap::new(),
            latest_predecessors: FxHashMap::default(),
        }
    }

    /// Notes a waiting job. With no `predecessors` it cannot join a series.
    pub fn note_waiting(
        &mut self,
        place: Place,
        message: M,
        predecessors: Vec<Place>,
        bytes: usize,
    ) {
        self.forget(place);
        if let Some(&latest) = predecessors.iter().max() {
            self.latest_predecessors.insert(place, latest);
            self.candidates
                .insert((latest, place), SeriesCandidate { message, predecessors, bytes });
            self.changed.extend(self.by_last_place.get(&latest));
        }
    }

    /// Notes that a job does not wait in the sequencer any more. Returns its latest predecessor, if it was a candidate.
    pub fn forget(&mut self, place: Place) -> Option<Place> {
        let latest = self.latest_predecessors.remove(&place)?;
        self.candidates.remove(&(latest, place));
        Some(latest)
    }

    fn add(&mut self, id: SeriesId, place: Place, bytes: usize) -> Option<SeriesHandle> {
        let series = self.series.get_mut(&id)?;
        if let Some(last) = series.places.back() {
            self.by_last_place.remove(last);
        }
        if series.places.len() == MAX_PLACES {
            series.places.pop_front();
        }
        series.places.push_back(place);
        self.by_last_place.insert(place, id);
        (series.jobs, self.jobs, self.bytes) = (series.jobs + 1, self.jobs + 1, self.bytes + bytes);
        Some(series.handle.clone())
    }

    /// Finds a series for a job that has its turn. The job continues the series that ends with its predecessor, so that
    /// one keeps its depth. Otherwise it begins a series, if there is room for one.
    pub fn add_in_turn(
        &mut self,
        place: Place,
        bytes: usize,
        is_fast: bool,
    ) -> Option<SeriesHandle> {
        let continued = self
            .forget(place)
            .and_then(|predecessor| self.by_last_place.get(&predecessor).copied());
        let id = match continued
            .filter(|id| self.series.get(id).is_some_and(|series| !series.handle.is_cut()))
        {
            _ if self.bytes >= MAX_BYTES => return None,
            Some(id) => id,
            None if is_fast || self.series.len() < MAX_SERIES => {
                let (handle, places) = (SeriesHandle::new(), VecDeque::new());
                let id = handle.id;
                self.series.insert(
                    id,
                    FormingSeries { handle, places, depth: FIRST_DEPTH, jobs: 0, asked_until: 0 },
                );
                id
            }
            None => return None,
        };
        self.changed.push(id);
        self.add(id, place, bytes)
    }

    /// How many jobs the dispatcher has behind the first of their series. It ends or returns those within a moment.
    pub fn jobs_ahead_of_turn(&self) -> usize {
        self.jobs.saturating_sub(self.series.len())
    }

    /// Notes that the dispatcher has acked or returned one of a series' jobs.
    pub fn note_ended(&mut self, id: SeriesId, bytes: usize) {
        if let Some(series) = self.series.get_mut(&id) {
            (series.jobs, self.jobs, self.bytes) =
                (series.jobs - 1, self.jobs - 1, self.bytes - bytes);
            series.depth = MAX_DEPTH.min(series.depth + 1);
            self.changed.push(id);
        }
    }

    /// The next job of a series that has room for one, with its place and its size.
    fn next_of(&self, id: SeriesId, take: &mut impl FnMut(M) -> bool) -> Option<(M, Place, usize)> {
        let series = self.series.get(&id)?;
        if series.handle.is_cut() || series.jobs >= series.depth || self.bytes >= MAX_BYTES {
            return None;
        }
        let last = *series.places.back()?;
        let has_had = |place| series.places.binary_search(place).is_ok();
        let mut behind_last = self.candidates.range((last, 0)..=(last, Place::MAX));
        let (&(_, place), next) = behind_last
            .find(|(_, next)| next.predecessors.iter().all(has_had) && take(next.message))?;
        Some((next.message, place, next.bytes))
    }

    /// Notes the next candidates in a series' row that have a predecessor which the series has not had. That place may be
    /// gone by now, which only Redis can say.
    fn note_to_ask_again(&mut self, id: SeriesId) {
        let Some(series) = self.series.get_mut(&id).filter(|series| !series.handle.is_cut()) else {
            return;
        };
        let Some((&first, &last)) = series.places.front().zip(series.places.back()) else { return };
        let behind = |place| self.candidates.range((place, 0)..=(place, Place::MAX)).next();
        if series.jobs >= series.depth
            || behind(last).is_none_or(|(&(_, next), _)| next <= series.asked_until)
        {
            return;
        }
        let row = std::iter::successors(behind(last), |&(&(_, place), _)| behind(place));
        for (&(_, place), candidate) in row.take(series.depth) {
            series.asked_until = place;
            if candidate.predecessors.iter().any(|&predecessor| predecessor < first) {
                self.to_ask_again.push(candidate.message);
            }
        }
    }

    /// Returns the messages for which a new status from Redis may let a series go on.
    pub fn take_to_ask_again(&mut self) -> Vec<M> {
        std::mem::take(&mut self.to_ask_again)
    }

    /// Adds the next candidates to each series that has room, and returns them in their order. `take` is asked for each
    /// one whether it still waits. A series that is left with no job is over.
    pub fn extend(&mut self, mut take: impl FnMut(M) -> bool) -> Vec<(M, SeriesHandle)> {
        let mut added = Vec::new();
        while let Some(id) = self.changed.pop() {
            while let Some((message, place, bytes)) = self.next_of(id, &mut take) {
                self.forget(place);
                added.extend(self.add(id, place, bytes).map(|series| (message, series)));
            }
            self.note_to_ask_again(id);
            if let Entry::Occupied(series) = self.series.entry(id)
                && series.get().jobs == 0
                && let Some(last) = series.remove().places.back()
            {
                self.by_last_place.remove(last);
            }
        }
        added
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The places from 2 to `last` each wait for the one before, and place 1 begins a series.
    fn one_key(last: Place, bytes: usize) -> (SeriesForming<Place>, SeriesHandle) {
        let mut forming = SeriesForming::new();
        (2..=last).for_each(|place| forming.note_waiting(place, place, vec![place - 1], bytes));
        let series = forming.add_in_turn(1, bytes, false).unwrap();
        (forming, series)
    }

    fn added(forming: &mut SeriesForming<Place>) -> Vec<Place> {
        forming.extend(|_| true).into_iter().map(|(place, _)| place).collect()
    }

    #[test]
    fn a_series_deepens_as_its_jobs_end_and_takes_none_once_it_is_cut() {
        let (mut forming, series) = one_key(100, 10);
        assert_eq!(added(&mut forming), [2, 3, 4]);
        forming.note_ended(series.id, 10);
        assert_eq!(added(&mut forming), [5, 6]);
        assert_eq!(forming.add_in_turn(7, 10, false).unwrap().id, series.id);

        series.cut();
        (0..4).for_each(|_| forming.note_ended(series.id, 10));
        assert!(added(&mut forming).is_empty());
        assert_ne!(forming.add_in_turn(8, 10, false).unwrap().id, series.id);
    }

    #[test]
    fn a_job_joins_only_a_series_that_has_had_all_its_predecessors() {
        let mut forming = SeriesForming::new();
        forming.add_in_turn(10, 0, false);
        forming.note_waiting(11, 11, vec![10], 0);
        forming.note_waiting(12, 12, vec![11, 9], 0);
        forming.note_waiting(13, 13, vec![10, 11], 0);
        forming.note_waiting(14, 14, Vec::new(), 0);
        assert_eq!(added(&mut forming), [11, 13]);

        forming.note_waiting(15, 15, vec![13, 8], 0);
        forming.note_waiting(16, 16, vec![15], 0);
        assert!(added(&mut forming).is_empty());
        assert_eq!(forming.take_to_ask_again(), [15]);
        forming.note_waiting(15, 15, vec![13, 8], 0);
        assert!(added(&mut forming).is_empty() && forming.take_to_ask_again().is_empty());
        forming.note_waiting(15, 15, vec![13], 0);
        assert_eq!(added(&mut forming), [15]);
    }

    #[test]
    fn series_are_bounded_in_their_bytes_and_unless_fast_in_their_number() {
        let (mut forming, series) = one_key(100, MAX_BYTES / 2);
        assert_eq!(added(&mut forming), [2]);
        assert!(forming.add_in_turn(200, 0, true).is_none());

        (0..2).for_each(|_| forming.note_ended(series.id, MAX_BYTES / 2));
        assert!(forming.extend(|_| false).is_empty() && forming.by_last_place.is_empty());
        let begun = (200..300).filter_map(|place| forming.add_in_turn(place, 0, false)).count();
        assert_eq!(begun, MAX_SERIES);
        assert!(forming.add_in_turn(300, 0, true).is_some());
    }
}
