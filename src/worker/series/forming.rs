//! Choosing the jobs of each series, for the sequencer. This file does no I/O and has no clock.
//!
//! A waiting job's *predecessors* are the places just before its own, one for each key on which it waits. A job can
//! join a series that has had all of them, right behind the latest.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::{SeriesHandle, SeriesId};
use crate::job::Place;

/// The most series at once. They are so few that the other replicas still get their share of the keys.
const MAX_SERIES: usize = 16;
/// A series' *depth* is how many of its jobs the dispatcher may have at once. It grows by one with each job that ends,
/// so a cut sends back little more than the series has done. The greatest depth fills a group.
const FIRST_DEPTH: usize = 4;
const MAX_DEPTH: usize = 512;
/// A series takes no job ahead of its turn while the dispatcher has this many bytes of its bodies.
const MAX_BYTES: usize = 256 << 10;
/// A series remembers this many of its places, which covers all that a sequencer's default window can hold.
const MAX_PLACES: usize = 1024;

struct FormingSeries {
    handle: SeriesHandle,
    /// The latest places of the series, in their order. Their jobs may have ended.
    places: VecDeque<Place>,
    depth: usize,
    /// How many of the series' jobs the dispatcher has, and the size of their bodies.
    jobs: usize,
    bytes: usize,
}

impl FormingSeries {
    fn add(&mut self, place: Place, bytes: usize) -> SeriesHandle {
        if self.places.len() == MAX_PLACES {
            self.places.pop_front();
        }
        self.places.push_back(place);
        (self.jobs, self.bytes) = (self.jobs + 1, self.bytes + bytes);
        self.handle.clone()
    }

    fn has_room(&self) -> bool {
        !self.handle.is_cut() && self.jobs < self.depth && self.bytes < MAX_BYTES
    }
}

/// A waiting job that may join a series. `message` is the sequencer's name for it.
struct Candidate<M> {
    message: M,
    predecessors: Vec<Place>,
    bytes: usize,
}

pub(in crate::worker) struct SeriesForming<M> {
    series: FxHashMap<SeriesId, FormingSeries>,
    /// The candidates, by their latest predecessor and then their own place.
    candidates: BTreeMap<(Place, Place), Candidate<M>>,
    /// The latest predecessor of each candidate's place.
    latest_predecessors: FxHashMap<Place, Place>,
}

impl<M> Default for SeriesForming<M> {
    fn default() -> Self {
        let (series, candidates, latest_predecessors) = Default::default();
        Self { series, candidates, latest_predecessors }
    }
}

impl<M> SeriesForming<M> {
    /// Notes a waiting job. With no `predecessors` it cannot join a series.
    pub fn note_waiting(&mut self, place: Place, message: M, predecessors: Vec<Place>, bytes: usize) {
        self.forget(place);
        if let Some(&latest) = predecessors.iter().max() {
            self.latest_predecessors.insert(place, latest);
            self.candidates.insert((latest, place), Candidate { message, predecessors, bytes });
        }
    }

    /// Notes that a job does not wait in the sequencer any more. Returns its latest predecessor, if it was a candidate.
    pub fn forget(&mut self, place: Place) -> Option<Place> {
        let latest = self.latest_predecessors.remove(&place)?;
        self.candidates.remove(&(latest, place));
        Some(latest)
    }

    /// Finds a series for a job that has its turn. It continues the series that its predecessor has ended, so that one
    /// keeps its depth. Otherwise it begins a series, unless there are too many.
    pub fn add_in_turn(&mut self, place: Place, bytes: usize) -> Option<SeriesHandle> {
        let predecessor = self.forget(place);
        let is_continued = |series: &&mut FormingSeries| {
            !series.handle.is_cut() && series.places.back().copied() == predecessor
        };
        if let Some(series) = self.series.values_mut().find(is_continued) {
            return Some(series.add(place, bytes));
        }
        (self.series.len() < MAX_SERIES).then(|| {
            let (handle, places) = (SeriesHandle::new(), VecDeque::new());
            let series = FormingSeries { handle, places, depth: FIRST_DEPTH, jobs: 0, bytes: 0 };
            self.series.entry(series.handle.id).or_insert(series).add(place, bytes)
        })
    }

    /// How many jobs the dispatcher has behind the first of their series. It ends or returns those within a moment.
    pub fn jobs_ahead_of_turn(&self) -> usize {
        self.series.values().map(|series| series.jobs.saturating_sub(1)).sum()
    }

    /// Notes that the dispatcher has acked or returned one of a series' jobs.
    pub fn note_ended(&mut self, id: SeriesId, bytes: usize) {
        if let Some(series) = self.series.get_mut(&id) {
            (series.jobs, series.bytes) = (series.jobs - 1, series.bytes - bytes);
            series.depth = MAX_DEPTH.min(series.depth + 1);
        }
    }

    /// Adds the next candidates to each series that has room, and returns them in their order. `take` is asked for each
    /// one whether it still waits. A series that is left with no job is over.
    pub fn extend(&mut self, mut take: impl FnMut(&M) -> bool) -> Vec<(M, SeriesHandle)> {
        let mut added = Vec::new();
        for series in self.series.values_mut() {
            while let Some(&last) = series.places.back().filter(|_| series.has_room()) {
                let has_had = |place| series.places.binary_search(place).is_ok();
                let mut behind_last = self.candidates.range((last, 0)..=(last, Place::MAX));
                let next = behind_last
                    .find(|(_, next)| next.predecessors.iter().all(has_had) && take(&next.message));
                let Some(((_, place), next)) =
                    next.map(|(&key, _)| key).and_then(|key| self.candidates.remove_entry(&key))
                else {
                    break;
                };
                self.latest_predecessors.remove(&place);
                added.push((next.message, series.add(place, next.bytes)));
            }
        }
        self.series.retain(|_, series| series.jobs > 0);
        added
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The places from 2 to `last` each wait for the one before, and place 1 begins a series.
    fn one_key(last: Place, bytes: usize) -> (SeriesForming<Place>, SeriesHandle) {
        let mut forming = SeriesForming::default();
        (2..=last).for_each(|place| forming.note_waiting(place, place, vec![place - 1], bytes));
        let series = forming.add_in_turn(1, bytes).unwrap();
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
        assert_eq!(forming.add_in_turn(7, 10).unwrap().id, series.id);

        series.cut();
        (0..4).for_each(|_| forming.note_ended(series.id, 10));
        assert!(added(&mut forming).is_empty());
        assert_ne!(forming.add_in_turn(8, 10).unwrap().id, series.id);
    }

    #[test]
    fn a_job_joins_only_a_series_that_has_had_all_its_predecessors() {
        let mut forming = SeriesForming::default();
        forming.add_in_turn(10, 0);
        forming.note_waiting(11, 11, vec![10], 0);
        forming.note_waiting(12, 12, vec![11, 9], 0);
        forming.note_waiting(13, 13, vec![10, 11], 0);
        forming.note_waiting(14, 14, Vec::new(), 0);
        assert_eq!(added(&mut forming), [11, 13]);
    }

    #[test]
    fn series_are_bounded_in_their_number_and_their_bytes() {
        let (mut forming, series) = one_key(100, MAX_BYTES / 2);
        assert_eq!(added(&mut forming), [2]);
        let begun = (200..300).filter_map(|place| forming.add_in_turn(place, 0)).count();
        assert_eq!(begun, MAX_SERIES - 1);

        (0..2).for_each(|_| forming.note_ended(series.id, MAX_BYTES / 2));
        assert!(forming.extend(|_| false).is_empty());
        assert!(forming.add_in_turn(300, 0).is_some());
    }
}
