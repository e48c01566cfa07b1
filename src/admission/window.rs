//! How many deliveries to take from one queue at once.
//!
//! The broker fixes a window when we subscribe. So a new size is a new window, which comes on top
//! of the deliveries that are held, and only deliveries of the current window make room in it.

use super::terms::{QueueSettings, Time};
use super::tuning::{MOST_SET_ASIDE, MOST_WAITING, SHRINK_AFTER, TICK, WINDOW_DEPTH};

/// What the jobs of a queue ask of its window.
pub(super) struct Demand {
    /// How many of them can run at once.
    pub slots: usize,
    /// A slot is idle that a job further back in the queue could use.
    pub has_idle_slot: bool,
}

#[derive(Default)]
pub(super) struct Window {
    settings: QueueSettings,
    is_open: bool,
    size: usize,
    /// Tells the current window from those before it.
    serial: u64,
    /// The deliveries held: of the current window, and in all.
    current: usize,
    held: usize,
    held_bytes: usize,
    /// Those of them that cannot be settled for now: of the current window, and in all.
    current_aside: usize,
    aside: usize,
    /// The largest body of late; `None` before the first.
    largest: Option<usize>,
    /// A delivery has found no room for its body.
    overflowed: bool,
    /// Deliveries settled since the last tick, and the size that the last tick's would call for.
    settled: usize,
    for_speed: usize,
    /// See [`Slots::look_ahead`](super::slots::Slots::look_ahead).
    pub look_ahead: usize,
    /// When its size was last about right.
    needed_at: Time,
    /// Since the last tick it has been full beside an idle slot, and unable to grow.
    is_crowded: bool,
}

impl Window {
    /// For a new connection, or after a pause.
    pub fn open(&mut self, settings: QueueSettings) {
        (self.settings, self.is_open) = (settings, true);
        self.set_size(0);
    }

    pub fn close(&mut self) {
        self.is_open = false;
        self.set_size(0);
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Whether it takes nothing, for want of room for a body.
    pub fn is_shut(&self) -> bool {
        self.size == 0
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Whether a body of this size can be held. One always can.
    pub fn has_room_for(&mut self, bytes: usize) -> bool {
        self.largest = self.largest.max(Some(bytes));
        // Once one has gone back, those after it follow, so that they stay in order.
        self.overflowed |= self.held > 0 && self.held_bytes + bytes > self.settings.budget;
        self.is_open && self.size > 0 && !self.overflowed
    }

    /// Returns the serial to give to `remove`.
    pub fn add(&mut self, bytes: usize) -> u64 {
        self.current += 1;
        self.held += 1;
        self.held_bytes += bytes;
        self.serial
    }

    pub fn remove(&mut self, serial: u64, bytes: usize) {
        self.current -= usize::from(serial == self.serial);
        self.held -= 1;
        self.held_bytes -= bytes;
        self.settled += 1;
    }

    pub fn set_aside(&mut self, serial: u64) {
        self.current_aside += usize::from(serial == self.serial);
        self.aside += 1;
    }

    /// Undoes `set_aside`.
    pub fn take_back(&mut self, serial: u64) {
        self.current_aside -= usize::from(serial == self.serial);
        self.aside -= 1;
    }

    fn set_size(&mut self, size: usize) -> usize {
        self.current_aside = 0;
        (self.size, self.current, self.overflowed) = (size, 0, false);
        self.serial += 1;
        size
    }

    /// The size for jobs that do not wait.
    fn usual_size(&self, slots: usize) -> usize {
        self.settings.prefetch.unwrap_or((2 * slots).max(self.for_speed).max(self.look_ahead))
    }

    /// How many bodies fit in this many bytes. Before the first has come, an automatic window
    /// expects the worst. Sizes count in powers of two, so that the answer seldom changes.
    fn bodies_in(&self, bytes: usize) -> usize {
        let unknown = if self.settings.prefetch.is_some() { 1 } else { self.settings.largest_body };
        bytes / self.largest.unwrap_or(unknown).next_power_of_two()
    }

    /// The widest new window that is sure to stay within the bytes.
    fn room(&self) -> usize {
        let free = self.settings.budget.saturating_sub(self.held_bytes);
        // What the current window still allows may be on its way.
        let room = self.bodies_in(free).saturating_sub(self.size.saturating_sub(self.current));
        let one_fits =
            self.held == 0 || self.size == 0 && self.largest.is_some_and(|size| size <= free);
        room.max(usize::from(one_fits))
    }

    /// A new size, if the window must grow, or shrink to fit its bytes.
    pub fn adjust(&mut self, demand: &Demand, now: Time) -> Option<usize> {
        if !self.is_open {
            return None;
        }
        let usual = self.usual_size(demand.slots);
        if self.overflowed {
            return Some(self.set_size(0));
        }
        if self.size > self.bodies_in(self.settings.budget).max(1) {
            return Some(self.set_size(usual.min(self.room())));
        }

        // A new window leaves behind the deliveries that are set aside, if we can take more of those.
        let has_room_aside = self.aside < MOST_SET_ASIDE && self.room() > 0;
        if has_room_aside && 2 * self.current_aside >= self.size.max(1) {
            return Some(self.set_size(usual.min(self.room())));
        }
        let held = if has_room_aside { self.held - self.aside } else { self.held };

        let least = self.settings.prefetch.unwrap_or(2 * demand.slots);
        let widest = self.settings.prefetch.unwrap_or(least.max(demand.slots + MOST_WAITING));
        // It need not be quite full: the last of its room would pass jobs only a few at a time.
        let wanted = if demand.has_idle_slot { usual.max(3 * held) } else { usual };
        let wanted = wanted.min(widest).min(self.room());
        let is_worth_it = wanted >= 2 * self.size || wanted == widest || wanted == least;
        if wanted > self.size && is_worth_it && (held < widest || self.size < least) {
            self.needed_at = now;
            return Some(self.set_size(if held < widest { wanted } else { wanted.min(least) }));
        }
        self.is_crowded |= demand.has_idle_slot && self.current >= self.size;
        None
    }

    /// Called at each tick. Returns a new size, if the window has long been too wide. `blocked`
    /// counts the jobs that it was widened for.
    pub fn measure(&mut self, slots: usize, blocked: usize, now: Time) -> Option<usize> {
        let settled = std::mem::take(&mut self.settled);
        // Slow jobs that began together end together, which is no sign of speed.
        let per_depth = (settled as f64 * WINDOW_DEPTH.div_duration_f64(TICK)) as usize;
        self.for_speed = if settled > slots { per_depth } else { 0 };
        if settled > 0 && self.size > 0 {
            self.largest = self.largest.map(|largest| largest - largest / 32);
        }
        let usual = self.usual_size(slots);
        if self.size <= 2 * usual + 4 * blocked {
            self.needed_at = now;
        }
        (now - self.needed_at >= SHRINK_AFTER).then(|| self.set_size(usual.min(self.room())))
    }

    pub fn take_crowded(&mut self) -> bool {
        std::mem::take(&mut self.is_crowded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sets aside every delivery that comes, and returns how many did.
    fn deliveries_until_stalled(prefetch: Option<usize>, budget: usize) -> usize {
        let (mut window, demand) = (Window::default(), Demand { slots: 4, has_idle_slot: true });
        window.open(QueueSettings { prefetch, budget, largest_body: 1024 });
        while let Some(size) = window.adjust(&demand, Time::ZERO) {
            for _ in 0..size {
                assert!(window.has_room_for(1024));
                let serial = window.add(1024);
                window.set_aside(serial);
            }
        }
        window.held
    }

    #[test]
    fn deliveries_that_are_set_aside_make_room_up_to_their_count_and_the_bytes() {
        for prefetch in [None, Some(4)] {
            assert_eq!(deliveries_until_stalled(prefetch, 1 << 30), MOST_SET_ASIDE);
            assert_eq!(deliveries_until_stalled(prefetch, 100 << 10), 100);
        }
    }
}
