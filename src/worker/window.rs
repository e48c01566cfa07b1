//! How many deliveries to take at once.

use std::time::Duration;

use tokio::time::Instant;

use crate::config::Prefetch;

/// An automatic window holds about this much work, which hides the trip to the broker.
const DEPTH: Duration = Duration::from_millis(100);
/// The most that speed, and the most that waiting, can add to a window.
const DEEPEST: usize = 1024;
/// Deferrals need no slots, and go faster when many await their confirms together.
const WHILE_CROWDED: usize = 128;
/// Resizing costs a new subscription, so a window shrinks only when it has long been too large.
const SHRINK_AFTER: Duration = Duration::from_secs(1);

/// What a queue's intake has seen since it last asked.
pub(super) struct Load {
    /// Slots that its jobs can use.
    pub slots: usize,
    pub settled: usize,
    /// Jobs that wait in a line. An automatic window widens by as many, as holding one costs less
    /// than deferring it.
    pub waiters: usize,
    /// The window is full, and mostly of those.
    pub clogged: bool,
    /// Waiters are being deferred, to get at the jobs behind them.
    pub crowded: bool,
    /// How many of the largest recent messages fit in its share of `bounds.held`.
    pub fitting: usize,
}

pub(super) struct Window {
    prefetch: Prefetch,
    size: usize,
    measured: Instant,
    fitted: Instant,
}

impl Window {
    pub fn new(prefetch: Prefetch) -> Self {
        Self { prefetch, size: 0, measured: Instant::now(), fitted: Instant::now() }
    }

    pub fn adjust(&mut self, load: &Load) -> usize {
        let now = Instant::now();
        let period = now - std::mem::replace(&mut self.measured, now);
        let wanted = match self.prefetch {
            Prefetch::Fixed(size) => size.into(),
            Prefetch::Auto => {
                // Slow jobs that began together end together, which is no sign of speed.
                let settled = if load.settled > load.slots { load.settled } else { 0 };
                let for_speed =
                    (settled as f64 * DEPTH.div_duration_f64(period.max(DEPTH / 4))) as usize;
                let for_deferrals = if load.crowded { WHILE_CROWDED } else { 0 };
                let for_waiters = load.waiters.min(DEEPEST);
                ((2 * load.slots).max(for_deferrals) + for_waiters).max(for_speed.min(DEEPEST))
            }
        };
        let wanted = wanted.min(load.fitting).max(1);

        if wanted * 2 > self.size {
            self.fitted = now;
        }
        let is_fixed = self.prefetch != Prefetch::Auto;
        let too_small = wanted * 2 >= self.size * 3
            || self.size < wanted.min(2 * load.slots)
            || ((is_fixed || load.clogged) && wanted > self.size);
        // A new size comes on top of the deliveries that are held.
        let may_grow = load.waiters < DEEPEST || self.size < 2 * load.slots;
        if (too_small && may_grow) || self.size > load.fitting || now - self.fitted >= SHRINK_AFTER
        {
            (self.size, self.fitted) = (wanted, now);
        }
        self.size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn after(window: &mut Window, ticks: usize, settled: usize, fitting: usize) -> usize {
        let mut size = 0;
        for _ in 0..ticks {
            tokio::time::advance(Duration::from_millis(50)).await;
            size = window.adjust(&Load {
                slots: 8,
                settled,
                waiters: 0,
                clogged: false,
                crowded: false,
                fitting,
            });
        }
        size
    }

    #[tokio::test(start_paused = true)]
    async fn an_automatic_window_follows_the_work_within_the_byte_bound() {
        let mut window = Window::new(Prefetch::Auto);
        assert_eq!(after(&mut window, 1, 8, usize::MAX).await, 16);
        assert_eq!(after(&mut window, 1, 2000, usize::MAX).await, DEEPEST);
        assert_eq!(after(&mut window, 5, 0, usize::MAX).await, DEEPEST);
        assert_eq!(after(&mut window, 20, 0, usize::MAX).await, 16);
        assert_eq!(after(&mut window, 1, 2000, 3).await, 3);
    }

    #[test]
    fn waiters_widen_it_up_to_a_bound() {
        let mut window = Window::new(Prefetch::Auto);
        let sizes = [0, 16, 1000, 1020, 5000].map(|waiters| {
            window.adjust(&Load {
                slots: 8,
                settled: 0,
                waiters,
                clogged: true,
                crowded: false,
                fitting: usize::MAX,
            })
        });
        assert_eq!(sizes, [16, 32, 1016, 1036, 1036]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_number_overrides_it() {
        assert_eq!(after(&mut Window::new(Prefetch::Fixed(5)), 30, 2000, usize::MAX).await, 5);
    }
}
