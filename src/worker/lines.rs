//! The jobs of one queue that wait, by what they wait for.
//!
//! Waiters hold no slot, but each holds a delivery. When they fill the window and it cannot widen,
//! those with a long wait ahead are deferred: sent to a delay queue, each timed to come back a
//! little before its turn.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::backoff::doubled;
use crate::config::Prefetch;

const SHORTEST_DEFERRAL: Duration = Duration::from_millis(100);
/// About what a trip through a delay queue costs. A line whose jobs take less is soonest cleared by
/// serving it, and deferring them would only take the processor from it.
const DEFERRAL_COST: Duration = Duration::from_millis(3);
/// Such a line can stand still for this long while the waiters of other replicas are served.
const QUICK_LINE_PATIENCE: Duration = Duration::from_secs(5);
/// Once waiters have filled the window, newcomers are deferred at once for this long.
const CROWDED_FOR: Duration = Duration::from_secs(1);
/// Jobs come back this much faster than their line moves: a key is never idle for want of them,
/// and the few that come too early are deferred again.
const RETURN_PACE: f64 = 0.75;
/// A line can speed up, and then nothing recalls its deferred jobs; this bounds the harm.
const LONGEST_DEFERRAL: Duration = Duration::from_secs(15 * 60);
const LONGEST_GUESS: Duration = Duration::from_secs(60);
/// A line's pace is taken from this many stretches of at least this long. Waiters of two replicas
/// are served in runs, so a few single moves would say little about a fast line.
const STRETCHES: usize = 8;
const STRETCH: Duration = Duration::from_millis(250);
const FORGET_AFTER: Duration = Duration::from_secs(5);

pub(super) struct Lines {
    /// A shorter wait is not worth a trip through the broker.
    long_wait: Duration,
    state: Mutex<State>,
    grown: Notify,
}

#[derive(Default)]
struct State {
    lines: HashMap<String, Line>,
    serial: u64,
    crowded_until: Option<Instant>,
    /// The serial of the newcomer that is to be announced by `grown`.
    watched: u64,
}

impl State {
    fn is_crowded(&self, now: Instant) -> bool {
        self.crowded_until.is_some_and(|until| now < until)
    }
}

struct Line {
    /// Oldest first. Dropping its sender tells a waiter to go.
    waiters: BTreeMap<u64, oneshot::Sender<()>>,
    /// When a waiter last got through, or else the first one came.
    moved: Instant,
    /// Latest first.
    stretches: VecDeque<Stretch>,
    /// When the last deferred job is due back.
    horizon: Instant,
}

/// Some time that a line spent waiting.
#[derive(Clone, Copy, Default)]
struct Stretch {
    time: Duration,
    moves: u32,
    /// Moves of a writer that came within `DEFERRAL_COST` of the move before.
    quick_moves: u32,
}

impl Stretch {
    fn plus(self, other: &Self) -> Self {
        Self {
            time: self.time + other.time,
            moves: self.moves + other.moves,
            quick_moves: self.quick_moves + other.quick_moves,
        }
    }
}

impl Line {
    fn of_late(&self) -> Stretch {
        self.stretches.iter().fold(Stretch::default(), Stretch::plus)
    }

    /// The mean time between moves, less the longest stretch, which may be a stall that is over.
    fn pace(&self) -> Option<Duration> {
        let (all, longest) = (self.of_late(), self.stretches.iter().max_by_key(|each| each.time)?);
        (all.time - longest.time).checked_div(all.moves - longest.moves)
    }

    fn note_move(&mut self, is_writer: bool) {
        let time = std::mem::replace(&mut self.moved, Instant::now()).elapsed();
        // Readers go together, which says nothing of how long they take.
        let quick_moves = u32::from(is_writer && time < DEFERRAL_COST);
        let step = Stretch { time, moves: 1, quick_moves };
        match self.stretches.front_mut() {
            Some(latest) if latest.time < STRETCH && time < STRETCH => *latest = latest.plus(&step),
            _ => {
                self.stretches.truncate(STRETCHES - 1);
                self.stretches.push_front(step);
            }
        }
    }

    /// Most of its jobs take less than a deferral. Its pace may still be several times slower, as
    /// it shares the key with other replicas.
    fn is_quick(&self) -> bool {
        let Stretch { moves, quick_moves, .. } = self.of_late();
        quick_moves * 2 > moves && self.pace().is_none_or(|pace| pace < 5 * DEFERRAL_COST)
    }

    /// How many waiters have a short wait ahead. The first always keeps its place.
    fn worth_keeping(&self, long_wait: Duration) -> usize {
        let still_for = self.moved.elapsed();
        match self.pace() {
            _ if self.is_quick() && still_for < QUICK_LINE_PATIENCE => usize::MAX,
            _ if still_for >= long_wait => 1,
            // A rush of newcomers slows a line at first, so it is not judged at once.
            Some(pace) if self.of_late().time * 2 >= long_wait => {
                (long_wait.div_duration_f64(pace) as usize).max(1)
            }
            _ => usize::MAX,
        }
    }

    /// The delay for a job that has been deferred `deferrals` times before.
    fn book_return(&mut self, deferrals: u32, long_wait: Duration) -> Duration {
        let now = Instant::now();
        let is_moving = |pace: &Duration| self.moved.elapsed() <= (*pace * 10).max(long_wait);
        let Some(pace) = self.pace().filter(is_moving) else {
            // Nothing tells how long it will be; each guess is four times the last.
            return doubled(Duration::from_secs(1), LONGEST_GUESS, deferrals.saturating_mul(2));
        };
        let due = self.horizon.max(now) + pace.mul_f64(RETURN_PACE);
        if due > now + LONGEST_DEFERRAL {
            return doubled(LONGEST_DEFERRAL, LONGEST_DEFERRAL, 0);
        }
        self.horizon = due;
        // Other replicas book returns that we cannot see, so a job that keeps coming early backs off.
        (due - now).max(doubled(SHORTEST_DEFERRAL, LONGEST_GUESS, deferrals))
    }
}

impl Lines {
    pub fn new(prefetch: Prefetch) -> Self {
        // An automatic window holds a thousand waiters before it is full, which even a fast key
        // takes most of a second to serve.
        let long_wait = Duration::from_millis(if prefetch == Prefetch::Auto { 1500 } else { 100 });
        Self { long_wait, state: Mutex::default(), grown: Notify::new() }
    }

    /// A job that comes from another line keeps its seniority, as it keeps its ticket in Redis.
    pub fn join(&self, name: String, before: Option<Place>) -> Place<'_> {
        let seniority = before.map(|place| place.serial);
        let (stay, told_to_go) = oneshot::channel();
        let (now, mut state) = (Instant::now(), self.state.lock());
        let is_crowded = state.is_crowded(now);
        state.serial += 1;
        if state.serial == state.watched {
            self.grown.notify_one();
        }
        let serial = seniority.unwrap_or(state.serial);
        let fresh = || Line {
            waiters: BTreeMap::new(),
            moved: now,
            stretches: VecDeque::new(),
            horizon: now,
        };
        let line = state.lines.entry(name.clone()).or_insert_with(fresh);
        if line.waiters.is_empty() {
            line.moved = now;
        }
        if !is_crowded || line.waiters.range(..serial).count() < line.worth_keeping(self.long_wait)
        {
            line.waiters.insert(serial, stay);
        }
        Place { lines: self, name, serial, told_to_go }
    }

    /// Has `grown` resolve once this many more jobs have joined a line.
    pub fn watch_for(&self, newcomers: usize) {
        let mut state = self.state.lock();
        state.watched = state.serial + newcomers as u64;
    }

    /// Cancel safe.
    pub async fn grown(&self) {
        self.grown.notified().await;
    }

    pub fn is_crowded(&self) -> bool {
        self.state.lock().is_crowded(Instant::now())
    }

    /// Counts the waiters, and forgets the lines that have long had none.
    pub fn review(&self) -> usize {
        let (now, mut state) = (Instant::now(), self.state.lock());
        state.lines.retain(|_, line| {
            !line.waiters.is_empty() || now < line.moved.max(line.horizon) + FORGET_AFTER
        });
        state.lines.values().map(|line| line.waiters.len()).sum()
    }

    /// Sends off the waiters with a long wait ahead, and for a while the newcomers with one.
    pub fn make_room(&self) {
        let mut state = self.state.lock();
        state.crowded_until = Some(Instant::now() + CROWDED_FOR);
        for line in state.lines.values_mut() {
            let keep = line.worth_keeping(self.long_wait);
            while line.waiters.len() > keep {
                line.waiters.pop_last();
            }
        }
    }
}

/// A job's place among the waiters. Dropping it leaves.
pub(super) struct Place<'a> {
    lines: &'a Lines,
    name: String,
    serial: u64,
    told_to_go: oneshot::Receiver<()>,
}

impl Place<'_> {
    pub fn name(&self) -> &str {
        &self.name
    }

    fn on_line<T: Default>(&self, action: impl FnOnce(&mut Line) -> T) -> T {
        self.lines.state.lock().lines.get_mut(&self.name).map(action).unwrap_or_default()
    }

    /// Resolves when the job should be deferred. Cancel safe, but must not be polled again after.
    pub async fn crowded_out(&mut self) {
        let _ = (&mut self.told_to_go).await;
    }

    /// The job got through.
    pub fn served(self, is_writer: bool) {
        self.on_line(|line| line.note_move(is_writer));
    }

    /// The job goes to a delay queue; returns for how long.
    pub fn defer(self, deferrals: u32) -> Duration {
        self.on_line(|line| line.book_return(deferrals, self.lines.long_wait))
            .max(SHORTEST_DEFERRAL)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.on_line(|line| line.waiters.remove(&self.serial));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::time::advance;

    use super::*;

    fn join(lines: &Lines, count: usize) -> Vec<Place<'_>> {
        (0..count).map(|_| lines.join("hot".to_owned(), None)).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_stalled_line_keeps_only_its_first_waiter() {
        let lines = Lines::new(Prefetch::Auto);
        let mut places = join(&lines, 4);
        lines.make_room();
        assert!(places.iter_mut().all(|place| place.crowded_out().now_or_never().is_none()));
        advance(Duration::from_secs(2)).await;
        lines.make_room();
        let gone: Vec<_> =
            places.iter_mut().map(|place| place.crowded_out().now_or_never().is_some()).collect();
        assert_eq!(gone, [false, true, true, true]);
    }

    #[tokio::test(start_paused = true)]
    async fn quick_writers_stay_through_the_turns_of_other_replicas_and_readers_do_not() {
        for is_writer in [true, false] {
            let lines = Lines::new(Prefetch::Auto);
            for (index, place) in join(&lines, 600).into_iter().enumerate() {
                advance(Duration::from_millis(if index % 20 == 0 { 100 } else { 1 })).await;
                place.served(is_writer);
            }
            let mut places = join(&lines, 1000);
            lines.make_room();
            assert_eq!(places[999].crowded_out().now_or_never().is_none(), is_writer);

            advance(QUICK_LINE_PATIENCE).await;
            lines.make_room();
            assert!(places[1].crowded_out().now_or_never().is_some());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn deferred_jobs_come_back_a_little_faster_than_their_line_moves() {
        let lines = Lines::new(Prefetch::Auto);
        for place in join(&lines, 3) {
            advance(Duration::from_secs(1)).await;
            place.served(true);
        }
        let delays: Vec<_> =
            join(&lines, 4).into_iter().map(|place| place.defer(0).as_millis()).collect();
        assert_eq!(delays, [750, 1500, 2250, 3000]);
    }
}
