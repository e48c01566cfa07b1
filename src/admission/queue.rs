//! A work queue as admission sees it: the windows on it and on its overflow queues, and how fast its jobs end.
//!
//! The work queue and each of its overflow queues is a *source* of deliveries. All of them share one budget of bytes.

use std::collections::BTreeSet;
use std::time::Duration;

use super::interface::{Age, QueueSettings, Source, Time};
use super::overflow::OverflowQueues;
use super::tenants::Tenants;
use super::tuning::{COPY_TIME, SLOW_AFTER, WORK_QUEUE_PART};
use super::window::{Demand, Window};

/// What admission keeps for one overflow queue, beyond who owns it.
#[derive(Default)]
pub(super) struct OverflowSource {
    pub window: Window,
    /// The jobs that have come from the work queue since their backlog was set aside here. They wait until the
    /// overflow queue is drained, or are set aside themselves, so that they do not pass the jobs in it.
    pub behind: BTreeSet<Age>,
    /// The window has jobs that may keep those of other backlogs waiting in the overflow queue.
    pub has_misplaced_jobs: bool,
    pub delivered_at: Time,
    pub counted_at: Time,
}

#[derive(Default)]
pub(super) struct QueueState {
    pub settings: QueueSettings,
    /// The window on the work queue itself.
    pub window: Window,
    /// How many messages the broker had in the work queue at the last count.
    pub ready: u32,
    pub overflow: OverflowQueues,
    /// This has an entry for each of `overflow`.
    pub overflow_sources: Vec<OverflowSource>,
    pub tenants: Tenants,
    /// How many jobs have ended since the last tick.
    pub ended: usize,
    /// How much time copying the jobs of a crowded window would have saved lately, compared with running them.
    lag: Duration,
    measured_at: Time,
}

impl QueueState {
    /// The work queue, and then its overflow queues. `queue` is this queue's index.
    pub fn sources(&self, queue: usize) -> impl Iterator<Item = Source> + use<> {
        let overflow = (0..self.overflow_sources.len()).map(Some);
        [None].into_iter().chain(overflow).map(move |overflow| Source { queue, overflow })
    }

    pub fn window_of(&self, overflow: Option<usize>) -> &Window {
        overflow.map_or(&self.window, |number| &self.overflow_sources[number].window)
    }

    pub fn window_of_mut(&mut self, overflow: Option<usize>) -> &mut Window {
        overflow.map_or(&mut self.window, |number| &mut self.overflow_sources[number].window)
    }

    /// The jobs of an overflow queue are in the way only if they would be in the work queue, and some are misplaced.
    pub fn demand_on(&self, overflow: Option<usize>, of_work_queue: Demand) -> Demand {
        let may_be_in_the_way =
            overflow.is_none_or(|number| self.overflow_sources[number].has_misplaced_jobs);
        Demand { is_in_the_way: of_work_queue.is_in_the_way && may_be_in_the_way, ..of_work_queue }
    }

    pub fn held_bytes(&self) -> usize {
        let overflow = self.overflow_sources.iter().map(|source| source.window.held_bytes());
        self.window.held_bytes() + overflow.sum::<usize>()
    }

    /// Gives each window the bytes that the others leave it. The overflow queues that are in use get equal shares.
    pub fn share_bytes(&mut self) {
        let (budget, held) = (self.settings.budget, self.held_bytes());
        let left_for = |window: &Window| budget.saturating_sub(held - window.held_bytes());
        self.window.budget = left_for(&self.window);
        let share = (budget - budget / WORK_QUEUE_PART) / self.overflow.count_in_use().max(1);
        for OverflowSource { window, .. } in &mut self.overflow_sources {
            window.budget = left_for(window).min(share);
        }
    }

    /// Measures the last tick. `is_crowded` says that a window is at least half full of jobs that may be in others' way.
    pub fn measure_speed(&mut self, is_crowded: bool, now: Time) {
        let tick = now - std::mem::replace(&mut self.measured_at, now);
        let to_copy = COPY_TIME * std::mem::take(&mut self.ended) as u32;
        // One late tick, as after a pause of the whole process, says little of the queue's speed.
        let tick = tick.min(SLOW_AFTER / 2);
        self.lag = if is_crowded {
            (self.lag + tick).saturating_sub(to_copy).min(2 * SLOW_AFTER)
        } else {
            self.lag.saturating_sub(tick)
        };
    }

    /// Whether the jobs further back would be reached sooner by setting a backlog aside than by running it.
    pub fn is_slow(&self) -> bool {
        self.lag >= SLOW_AFTER
    }
}
