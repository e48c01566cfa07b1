//! The *pace* of a line is how fast it moves, and a line *moves* each time that one of its jobs starts. The
//! pace tells how long a job will wait, and so when a deferred job should come back.

use std::time::Duration;

use super::interface::Time;
use super::tuning::{
    DEFERRAL_COST, GUESSED_DEFERRAL, HOLD_UP_FOR, MAX_DEFERRAL, MAX_EXTRAPOLATION, MAX_SHARERS,
    MIN_DEFERRAL, PACE_MEMORY, RETURN_EARLY, WARM_UP_ALLOWANCE,
};

#[derive(Default)]
pub(super) struct Pace {
    /// When a job last started, or else when the first job joined the line.
    moved_at: Time,
    /// The number of recent moves.
    moves: u32,
    /// The time that the recent moves took.
    time: Duration,
    /// The part of `time` in which other replicas had the key.
    others_time: Duration,
    /// For how long the line has been seen moving since it was last empty.
    observed: Duration,
    /// When the last job that was deferred for the first time is due back.
    first_returns: Time,
    /// When the last job that was deferred a further time is due back. Long delays are coarse and bring
    /// jobs back in bursts. A job that does not fit then is needed soon, and must not go behind all the
    /// others.
    later_returns: Time,
}

pub(super) struct DeferredJob {
    /// The job's rank among those that wait for the same thing, from 1.
    pub rank: u32,
    pub age: Duration,
    /// The job has been deferred before.
    pub was_deferred: bool,
    /// How long jobs of its type take.
    pub run_time: Option<Duration>,
}

/// The delay for a job of this age, where nothing tells how long it has yet to wait.
pub(super) fn guess_delay(age: Duration) -> Duration {
    (2 * age).clamp(GUESSED_DEFERRAL.0, GUESSED_DEFERRAL.1)
}

impl Pace {
    /// Restarts the clock of a line that was empty until now, as that time says nothing of its pace.
    pub fn resume(&mut self, now: Time) {
        (self.moved_at, self.observed) = (now, Duration::ZERO);
    }

    /// Notes that a job was granted the key after it had waited in Redis from `since` on.
    pub fn note_grant_after_wait(&mut self, since: Time, now: Time) {
        self.others_time += (now - since.max(self.moved_at)).min(HOLD_UP_FOR);
    }

    pub fn note_start(&mut self, now: Time) {
        // One stall must not pass for the pace; a slow line shows itself within a few moves.
        // `HOLD_UP_FOR`, which is how long a job may hold others up, serves in this file as a pause that is no stall.
        let longest = 4 * self.interval().unwrap_or_default() + HOLD_UP_FOR;
        let time = (now - std::mem::replace(&mut self.moved_at, now)).min(longest);
        self.time += time;
        self.observed += time;
        self.moves = self.moves.saturating_add(1);
        // Halving makes old moves fade. It keeps the mean only if the count is even.
        if self.time > PACE_MEMORY && self.moves.is_multiple_of(2) {
            (self.time, self.others_time, self.moves) =
                (self.time / 2, self.others_time / 2, self.moves / 2);
        }
    }

    /// The mean time between moves.
    fn interval(&self) -> Option<Duration> {
        self.time.checked_div(self.moves)
    }

    /// Whether deferring would clear the line's backlog sooner than the replicas do by running it.
    fn is_slow(&self) -> bool {
        // Time in which others had the key is left out, as far as `MAX_SHARERS` allows.
        let serving = self.time.saturating_sub(self.others_time).max(self.time / MAX_SHARERS);
        // After `PACE_MEMORY`, the time that the first moves took has been halved, so the allowance for them is too.
        let allowance =
            if self.observed > PACE_MEMORY { WARM_UP_ALLOWANCE / 2 } else { WARM_UP_ALLOWANCE };
        serving > DEFERRAL_COST * self.moves + allowance
    }

    /// Estimates the wait of the job at this rank. A line that stands still may do so for as long
    /// again. Moving up in a line that is not slow counts as no wait.
    pub fn expected_wait(&self, rank: u32, now: Time) -> Duration {
        let interval = self.interval().filter(|_| self.is_slow());
        now - self.moved_at
            + (interval.unwrap_or_default() * rank).min(self.observed * MAX_EXTRAPOLATION)
    }

    /// Chooses and records a job's delay, so that it returns after the jobs that were deferred before it.
    pub fn schedule_return(&mut self, job: &DeferredJob, now: Time) -> Duration {
        let is_moving = |interval: &Duration| now - self.moved_at <= *interval * 10 + HOLD_UP_FOR;
        let Some(interval) = self.interval().filter(is_moving) else { return guess_delay(job.age) };
        // Returns are spaced by `shared`, the line's present pace, or by `alone`, its pace once the other replicas that
        // use the key run out of jobs. A job's first deferral assumes that they soon will, as this replica may have
        // taken most of the backlog. Jobs that have come back are taken to be spread evenly over the replicas, so a
        // further deferral assumes that the key stays shared.
        let shared = interval.mul_f64(RETURN_EARLY);
        let alone = job.run_time.map_or(shared, |time| time.mul_f64(RETURN_EARLY).min(shared));
        let (last, step) = match job.was_deferred {
            false => (&mut self.first_returns, alone),
            true => (&mut self.later_returns, shared),
        };
        let furthest = (self.observed * MAX_EXTRAPOLATION).clamp(GUESSED_DEFERRAL.0, MAX_DEFERRAL);
        *last = (*last + step).max(now + alone * job.rank).min(now + furthest);
        (*last - now).max(MIN_DEFERRAL)
    }

    pub fn expects_returns(&self, now: Time) -> bool {
        now < self.first_returns.max(self.later_returns)
    }
}
