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
/// About what a trip through a delay queue costs the broker. A faster line is soonest cleared by
/// serving it.
const DEFERRAL_COST: Duration = Duration::from_millis(2);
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
    /// Latest first: a time spent waiting, and the moves that it took in.
    stretches: VecDeque<(Duration, u32)>,
    /// When the last deferred job is due back.
    horizon: Instant,
}

impl Line {
    /// The mean time between moves, less the longest stretch, which may be a stall that is over.
    fn pace(&self) -> Option<Duration> {
        let (longest, its_moves) = *self.stretches.iter().max()?;
        let time: Duration = self.stretches.iter().map(|(time, _)| time).sum();
        let moves: u32 = self.stretches.iter().map(|(_, moves)| moves).sum();
        (time - longest).checked_div(moves - its_moves)
    }

    fn note_move(&mut self) {
        let step = std::mem::replace(&mut self.moved, Instant::now()).elapsed();
        match self.stretches.front_mut() {
            Some((time, moves)) if *time < STRETCH && step < STRETCH => {
                (*time, *moves) = (*time + step, *moves + 1);
            }
            _ => {
                self.stretches.truncate(STRETCHES - 1);
                self.stretches.push_front((step, 1));
            }
        }
    }

    /// Judged by its best stretch, as a rush of newcomers, or of deferrals, slows a line down.
    fn outruns_deferral(&self) -> bool {
        self.stretches.iter().any(|&(time, moves)| time >= STRETCH && time < DEFERRAL_COST * moves)
    }

    /// How many waiters have a short wait ahead. The first always keeps its place.
    fn worth_keeping(&self, long_wait: Duration) -> usize {
        let watched: Duration = self.stretches.iter().map(|(time, _)| time).sum();
        match self.pace() {
            _ if self.moved.elapsed() >= long_wait => 1,
            Some(pace) if watched * 2 >= long_wait && !self.outruns_deferral() => {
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
    pub fn served(self) {
        self.on_line(Line::note_move);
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
    async fn a_fast_line_that_moves_in_fits_sends_nobody_off() {
        let lines = Lines::new(Prefetch::Auto);
        for (index, place) in join(&lines, 2000).into_iter().enumerate() {
            advance(Duration::from_micros(if index < 1996 { 200 } else { 20_000 })).await;
            place.served();
        }
        let mut places = join(&lines, 1000);
        lines.make_room();
        assert!(places.iter_mut().all(|place| place.crowded_out().now_or_never().is_none()));
    }

    #[tokio::test(start_paused = true)]
    async fn deferred_jobs_come_back_a_little_faster_than_their_line_moves() {
        let lines = Lines::new(Prefetch::Auto);
        for place in join(&lines, 3) {
            advance(Duration::from_secs(1)).await;
            place.served();
        }
        let delays: Vec<_> =
            join(&lines, 4).into_iter().map(|place| place.defer(0).as_millis()).collect();
        assert_eq!(delays, [750, 1500, 2250, 3000]);
    }
}
