//! How fast a line moves, and so when a job that is deferred from it should come back.

use std::time::Duration;

use super::terms::Time;
use super::tuning::{
    DEFERRAL_COST, FORESIGHT, GUESSED_DEFERRAL, HOLD_UP_FOR, MAX_DEFERRAL, MAX_SHARERS,
    MIN_DEFERRAL, PACE_MEMORY, RETURN_EARLY, SLOW_BY,
};

#[derive(Default)]
pub(super) struct Pace {
    /// When a job last got through, or else when the first one came.
    moved_at: Time,
    /// Recent moves, and the time that they took.
    moves: u32,
    time: Duration,
    /// The part of that time in which others had the key.
    shared: Duration,
    /// For how long it has been seen moving since it was last empty.
    observed: Duration,
    /// When the last job that was deferred for the first time is due back.
    first_returns: Time,
    /// The same for jobs that were deferred again. Long delays are coarse and bring jobs back in
    /// bursts; what does not fit then is needed soon, and must not go behind all the others.
    later_returns: Time,
}

/// A job that is being deferred.
pub(super) struct Leaving {
    pub position: u32,
    pub age: Duration,
    pub was_deferred: bool,
    /// How long jobs of its type take.
    pub run_time: Option<Duration>,
}

/// The delay for a job of this age, where nothing tells how long it has yet to wait.
pub(super) fn guess_delay(age: Duration) -> Duration {
    (2 * age).clamp(GUESSED_DEFERRAL.0, GUESSED_DEFERRAL.1)
}

impl Pace {
    /// The line was empty until now, which says nothing of its pace.
    pub fn resume(&mut self, now: Time) {
        (self.moved_at, self.observed) = (now, Duration::ZERO);
    }

    /// A job is granted the key, after it has waited in Redis since then.
    pub fn note_hand_over(&mut self, since: Time, now: Time) {
        self.shared += (now - since.max(self.moved_at)).min(HOLD_UP_FOR);
    }

    pub fn note_move(&mut self, now: Time) {
        // One stall must not pass for the pace; a slow line shows itself within a few moves.
        let longest = 4 * self.interval().unwrap_or_default() + HOLD_UP_FOR;
        let time = (now - std::mem::replace(&mut self.moved_at, now)).min(longest);
        self.time += time;
        self.observed += time;
        self.moves = self.moves.saturating_add(1);
        if self.time > PACE_MEMORY && self.moves.is_multiple_of(2) {
            (self.time, self.shared, self.moves) = (self.time / 2, self.shared / 2, self.moves / 2);
        }
    }

    fn interval(&self) -> Option<Duration> {
        self.time.checked_div(self.moves)
    }

    /// Whether deferring would clear its backlog sooner than the replicas do by serving it.
    fn is_slow(&self) -> bool {
        let serving = self.time.saturating_sub(self.shared).max(self.time / MAX_SHARERS);
        // The start's share of `time` has been halved by then, and so is the allowance for it.
        let allowance = if self.observed > PACE_MEMORY { SLOW_BY / 2 } else { SLOW_BY };
        serving > DEFERRAL_COST * self.moves + allowance
    }

    /// The wait of the job at this position. A line that stands still may do so for as long again.
    /// Moving up in one that is not slow counts as no wait.
    pub fn expected_wait(&self, position: u32, now: Time) -> Duration {
        let interval = self.interval().filter(|_| self.is_slow());
        now - self.moved_at
            + (interval.unwrap_or_default() * position).min(self.observed * FORESIGHT)
    }

    /// The delay for a job, so that it returns after those deferred before it.
    pub fn book_return(&mut self, job: &Leaving, now: Time) -> Duration {
        let is_moving = |interval: &Duration| now - self.moved_at <= *interval * 10 + HOLD_UP_FOR;
        let Some(interval) = self.interval().filter(is_moving) else { return guess_delay(job.age) };
        // The line moves faster once the replicas that it shares the key with run out of jobs. Only
        // jobs that have come back are spread evenly over the replicas, so only they count on sharing.
        let shared = interval.mul_f64(RETURN_EARLY);
        let alone = job.run_time.map_or(shared, |time| time.mul_f64(RETURN_EARLY).min(shared));
        let (last, step) = match job.was_deferred {
            false => (&mut self.first_returns, alone),
            true => (&mut self.later_returns, shared),
        };
        let furthest = (self.observed * FORESIGHT).clamp(GUESSED_DEFERRAL.0, MAX_DEFERRAL);
        *last = (*last + step).max(now + alone * job.position).min(now + furthest);
        (*last - now).max(MIN_DEFERRAL)
    }

    pub fn expects_returns(&self, now: Time) -> bool {
        now < self.first_returns.max(self.later_returns)
    }
}
