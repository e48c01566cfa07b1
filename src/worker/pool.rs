//! The bounded pool.
//!
//! A job needs a *slot* to run, and a *turn* to ask for its keys. There are as many turns as slots,
//! so that a full replica does not take keys that it cannot use, and a few more for fast jobs, so
//! that no slot idles through a round trip to Redis. A job that must wait gives its turn back.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use tokio_util::either::Either;

use super::gate::{Gate, Permit, Priority};
use crate::config::Config;

pub(super) const TUNING_PERIOD: Duration = Duration::from_millis(50);
/// A lane gets an extra turn for every two runs of the last period, so keys are taken at most
/// half a period early.
const MAX_EXTRA_TURNS: usize = 512;

pub(super) struct Pool {
    pub turns: Gate,
    slots: Gate,
    /// Shared by every run, but for one that must be alone.
    company: RwLock<()>,
    /// By lane, since the last tuning.
    runs: Vec<AtomicUsize>,
}

pub(super) struct Slot<'a> {
    _permit: Permit,
    _company: Either<RwLockReadGuard<'a, ()>, RwLockWriteGuard<'a, ()>>,
}

impl Pool {
    pub fn new(config: &Config) -> Self {
        let lanes = config.jobs.len();
        let runs = (0..lanes).map(|_| AtomicUsize::new(0)).collect();
        let pool = Self {
            turns: Gate::new(lanes),
            slots: Gate::new(lanes),
            company: RwLock::new(()),
            runs,
        };
        pool.tune(config);
        pool
    }

    /// Fits the gates to the config and to the pace of late.
    pub fn tune(&self, config: &Config) {
        let size = config.pool.concurrency;
        let (mut slots, mut turns, mut extra_turns) = (Vec::new(), Vec::new(), 0);
        for (job, runs) in config.jobs.values().zip(&self.runs) {
            let runs = runs.swap(0, Ordering::Relaxed);
            // Slow jobs that began together end together, which is no sign of speed.
            let is_fast = job.needs_redis() && runs > job.slots(size);
            let extra = if is_fast { (runs / 2).min(MAX_EXTRA_TURNS) } else { 0 };
            slots.push(job.slots(size));
            turns.push(job.slots(size) + extra);
            extra_turns += extra;
        }
        self.slots.resize(size, &slots);
        self.turns.resize(size + extra_turns, &turns);
    }

    /// Cancel safe.
    pub async fn slot(&self, lane: usize, priority: Priority, alone: bool) -> Option<Slot<'_>> {
        let permit = self.slots.enter(lane, priority).await?;
        let company = if alone {
            Either::Right(self.company.write().await)
        } else {
            Either::Left(self.company.read().await)
        };
        self.runs[lane].fetch_add(1, Ordering::Relaxed);
        Some(Slot { _permit: permit, _company: company })
    }
}
