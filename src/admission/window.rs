//! How many deliveries to take from one queue at once.
//!
//! A window can be widened at any time. To narrow it is to replace it: the new window comes on top of
//! the deliveries that are held, and only its own deliveries make room in it. What the old one still
//! receives is handed back, and may lose its order. So a window is replaced only for a good reason.
//!
//! A window is *fixed* if `settings.prefetch` gives its size, and otherwise *automatic*. The window grows to make up
//! for the deliveries that are held up. A *tick* is the time from one call of `measure` to the next.

use super::interface::{QueueSettings, Time};
use super::tuning::{MAX_HELD_UP, MAX_WAITING, REOPEN_AFTER, SHRINK_AFTER, TICK, WINDOW_DEPTH};

/// What the jobs of a queue ask of its window.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    /// How many of the queue's jobs can run at once.
    pub slots: usize,
    /// A slot is idle that a job further back in the queue could use.
    pub has_idle_slot: bool,
    /// The window's jobs may keep out others that should run before them.
    pub is_in_the_way: bool,
}

#[derive(Default)]
pub(super) struct Window {
    settings: QueueSettings,
    /// How many bytes of bodies this window may hold.
    pub budget: usize,
    is_open: bool,
    size: usize,
    /// This number tells the current window from those that it has replaced.
    serial: u64,
    /// How many deliveries of the current window are held.
    held_in_current: usize,
    /// How many deliveries are held, of all windows.
    held: usize,
    held_bytes: usize,
    /// How many deliveries of the current window are held up.
    held_up_in_current: usize,
    /// How many deliveries are held up, of all windows.
    held_up: usize,
    /// The size of the largest recent body, or `None` before the first.
    largest_recent_body: Option<usize>,
    /// A delivery has found no room for its body.
    overflowed: bool,
    /// How many jobs have ended or been deferred since the last tick.
    ended: usize,
    /// When the last tick was.
    measured_at: Time,
    /// The size that the speed of the last tick calls for.
    size_for_speed: usize,
    /// The size that reaches past one backlog, to the jobs of other types that share its handler, or of other tenants.
    pub size_to_look_ahead: usize,
    /// When the window's size was last about right.
    needed_at: Time,
    /// When the window last held a delivery.
    used_at: Time,
    pub has_other_consumers: bool,
    /// When the size was set to 0. This is cleared once the queue has all that was handed back since.
    zeroed_at: Option<Time>,
    /// Since the last tick, the window has been full and unable to grow while its jobs were in the way.
    is_crowded: bool,
}

impl Window {
    /// Lets the window grow again, on a new connection or after a pause.
    pub fn open(&mut self, settings: QueueSettings) {
        (self.settings, self.budget, self.is_open) = (settings, settings.budget, true);
    }

    pub fn close(&mut self, now: Time) {
        self.is_open = false;
        self.shrink_to_zero(now);
    }

    /// The queue has back all that was handed back, so a new window would get that first.
    pub fn note_handed_back(&mut self) {
        self.zeroed_at = None;
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Whether the size is 0. An open window can have that size too, as when a body has found no room.
    pub fn is_zero(&self) -> bool {
        self.size == 0
    }

    /// Whether the broker would deliver a further message, if it had one.
    pub fn has_room(&self) -> bool {
        self.held_in_current < self.size
    }

    pub fn is_half_full(&self) -> bool {
        self.held > 0 && 2 * self.held >= self.size
    }

    /// How many deliveries the window has when it is full, without those that are held up. Backlogs are measured against
    /// this, as a window is nearly empty for a moment whenever its copies have been confirmed.
    pub fn capacity(&self) -> usize {
        self.usable_size().max(self.held - self.held_up)
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Whether a body of this size can be held. A single body always can.
    pub fn has_bytes_for(&self, bytes: usize) -> bool {
        self.held == 0 || self.held_bytes + bytes <= self.budget
    }

    /// Whether a delivery with a body of this size can be taken to run.
    pub fn has_room_for(&mut self, bytes: usize) -> bool {
        self.largest_recent_body = self.largest_recent_body.max(Some(bytes));
        // Once a delivery has been handed back, those after it are too, so that they stay in order.
        self.overflowed |= self.size > 0 && !self.has_bytes_for(bytes);
        self.size > 0 && !self.overflowed
    }

    /// Returns the serial to give to `remove`.
    pub fn add(&mut self, bytes: usize) -> u64 {
        self.held_in_current += 1;
        self.held += 1;
        self.held_bytes += bytes;
        self.serial
    }

    pub fn remove(&mut self, serial: u64, bytes: usize) {
        self.held_in_current -= usize::from(serial == self.serial);
        self.held -= 1;
        self.held_bytes -= bytes;
    }

    /// Counts a job towards the queue's speed. Acks are no measure of that, as they can be held up and then come
    /// all at once.
    pub fn note_end(&mut self) {
        self.ended += 1;
    }

    pub fn note_held_up(&mut self, serial: u64) {
        self.held_up_in_current += usize::from(serial == self.serial);
        self.held_up += 1;
    }

    pub fn undo_held_up(&mut self, serial: u64) {
        self.held_up_in_current -= usize::from(serial == self.serial);
        self.held_up -= 1;
    }

    fn replace(&mut self, size: usize) -> usize {
        self.held_up_in_current = 0;
        self.held_in_current = 0;
        self.size = size;
        self.overflowed = false;
        self.serial += 1;
        size
    }

    fn shrink_to_zero(&mut self, now: Time) -> usize {
        if self.size > 0 {
            self.zeroed_at = Some(now);
        }
        self.replace(0)
    }

    /// The size for jobs that do not wait.
    fn usual_size(&self, slots: usize) -> usize {
        self.settings
            .prefetch
            .unwrap_or((2 * slots).max(self.size_for_speed).max(self.size_to_look_ahead))
    }

    /// How many bodies fit in this many bytes. Before the first has come, an automatic window
    /// expects the worst. Sizes count in powers of two, so that the answer seldom changes.
    fn bodies_in(&self, bytes: usize) -> usize {
        let unknown = if self.settings.prefetch.is_some() { 1 } else { self.settings.largest_body };
        bytes / self.largest_recent_body.unwrap_or(unknown).next_power_of_two()
    }

    /// How many more deliveries are sure to stay within the bytes.
    fn room(&self) -> usize {
        let free = self.budget.saturating_sub(self.held_bytes);
        // What the current window still allows may be on its way.
        let room =
            self.bodies_in(free).saturating_sub(self.size.saturating_sub(self.held_in_current));
        let one_fits = self.size == 0
            && (self.held == 0 || self.largest_recent_body.is_some_and(|size| size <= free));
        room.max(usize::from(one_fits))
    }

    /// The part of the window that is not taken up by deliveries that are held up.
    fn usable_size(&self) -> usize {
        self.size.saturating_sub(self.held_up_in_current)
    }

    /// The most that the usable size can be, if the largest recent bodies replace the small ones.
    fn widest_for_bytes(&self) -> usize {
        (self.usable_size() + self.room()).min(self.bodies_in(self.budget).max(1))
    }

    /// Returns a new size if the window must grow, or 0 if it must stop to keep within its bytes.
    pub fn adjust(&mut self, demand: &Demand, now: Time) -> Option<usize> {
        if self.overflowed {
            return Some(self.shrink_to_zero(now));
        }
        // A new window would overtake what is yet to be handed back, so it waits, though not for a long
        // job.
        let is_overdue = |since| demand.has_idle_slot && now - since >= REOPEN_AFTER;
        if !self.is_open || self.zeroed_at.is_some_and(|since| !is_overdue(since)) {
            return None;
        }
        let usable = self.usable_size();
        let Some(wanted) = self.wanted_size(demand).filter(|&wanted| wanted > usable) else {
            self.is_crowded |= demand.is_in_the_way && !self.has_room();
            return None;
        };
        self.size += wanted - usable;
        self.needed_at = now;
        self.zeroed_at = None;
        Some(self.size)
    }

    /// The usable size to grow to, if that is worth a further subscription.
    fn wanted_size(&self, demand: &Demand) -> Option<usize> {
        let (usual, usable) = (self.usual_size(demand.slots), self.usable_size());
        if self.held_up_in_current > 0 && 2 * usable <= usual {
            // The steps grow, or a narrow window would take thousands of them.
            let step = usual.max(self.held_up_in_current / 4);
            let most = MAX_HELD_UP.saturating_sub(self.held_up);
            return Some(step.min(most).min(self.widest_for_bytes()));
        }
        // Once `MAX_HELD_UP` are held up they count as held, so they fill `widest` below and stop the growth.
        let held = if self.held_up < MAX_HELD_UP { self.held - self.held_up } else { self.held };
        // An automatic window wants a job waiting for each that runs, and at most `MAX_WAITING` beyond the slots.
        let least = self.settings.prefetch.unwrap_or(2 * demand.slots);
        let widest = self.settings.prefetch.unwrap_or(least.max(demand.slots + MAX_WAITING));
        // With a slot idle, the held jobs cannot use it, so the window doubles to reach others. It does so before it is
        // full, as a nearly full window lets in only a few jobs at a time. The deliveries of a replaced window take no
        // room in this one, so they are no reason to widen it.
        let is_nearly_full = 3 * (self.held_in_current - self.held_up_in_current) >= 2 * usable;
        let wanted = if demand.has_idle_slot && demand.is_in_the_way && is_nearly_full {
            usual.max(2 * usable)
        } else {
            usual
        };
        // Deliveries of a replaced window count in `held` too. If they already fill the widest window, this one stays small.
        let wanted = wanted.min(if held < widest { widest } else { least });
        let wanted = wanted.min(self.widest_for_bytes());
        // Each step costs a subscription, so it must double the size or reach a bound.
        let is_at_a_bound =
            self.held_up_in_current == 0 && [widest, least, MAX_WAITING].contains(&wanted);
        (wanted >= 2 * usable || is_at_a_bound).then_some(wanted)
    }

    /// Measures the last tick. Returns a narrower size, if the window has long been too wide. `blocked`
    /// counts the waiting jobs that justify a wide window: all of them if a slot is idle, and otherwise all but those
    /// that need only a slot or Redis's first answer.
    pub fn measure(&mut self, slots: usize, blocked: usize, now: Time) -> Option<usize> {
        let ended = std::mem::take(&mut self.ended);
        // A tick comes late on a busy machine.
        let tick = (now - std::mem::replace(&mut self.measured_at, now)).max(TICK);
        let ended_in_window_depth = (ended as f64 * WINDOW_DEPTH.div_duration_f64(tick)) as usize;
        // Slow jobs that began together end together, which is no sign of speed.
        self.size_for_speed = if ended > slots { ended_in_window_depth } else { 0 };
        // The largest size fades while jobs flow, so that one large body does not keep the window narrow.
        if ended > 0 && self.size > 0 {
            self.largest_recent_body = self.largest_recent_body.map(|size| size - size / 32);
        }
        if ended + self.held > 0 {
            self.used_at = now;
        }
        let (usual, is_fixed) = (self.usual_size(slots), self.settings.prefetch.is_some());
        // The factors leave slack, as to narrow a window is to replace it. One that has doubled once is within it.
        let needed = if is_fixed && self.held_up == 0 { usual } else { 2 * usual + 4 * blocked };
        if self.usable_size() <= needed.max(self.held_up_in_current) {
            self.needed_at = now;
        }
        if now - self.needed_at < SHRINK_AFTER {
            None
        } else if self.has_other_consumers || is_fixed {
            Some(self.replace(usual.min(self.widest_for_bytes())))
        } else {
            // With no other consumer, a wide window keeps jobs from nobody. It is given up only once it has long been
            // empty, when there are no deliveries whose order could be lost.
            (now - self.used_at >= SHRINK_AFTER).then(|| self.shrink_to_zero(now))
        }
    }

    pub fn take_crowded(&mut self) -> bool {
        std::mem::take(&mut self.is_crowded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Demand = Demand { slots: 4, has_idle_slot: true, is_in_the_way: true };

    fn open(prefetch: Option<usize>, budget: usize) -> Window {
        let mut window = Window::default();
        window.open(QueueSettings {
            prefetch,
            budget,
            largest_body: 1024,
            ..QueueSettings::default()
        });
        window
    }

    /// Holds up every delivery that comes. Returns how many did, and how often the window grew.
    fn deliveries_until_stalled(prefetch: Option<usize>, budget: usize) -> (usize, usize) {
        let (mut window, mut steps) = (open(prefetch, budget), 0);
        while let Some(size) = window.adjust(&IDLE, Time::ZERO) {
            steps += 1;
            for _ in window.held..size {
                assert!(window.has_room_for(1024));
                let serial = window.add(1024);
                window.note_held_up(serial);
            }
        }
        (window.held, steps)
    }

    /// Holds so many deliveries while the window grows as it will, and returns their serials.
    fn hold_with_an_idle_slot(window: &mut Window, count: usize) -> Vec<u64> {
        window.adjust(&IDLE, Time::ZERO);
        let hold = |_| {
            let serial = window.add(1);
            window.adjust(&IDLE, Time::ZERO);
            serial
        };
        (0..count).map(hold).collect()
    }

    #[test]
    fn a_short_stall_does_not_cost_a_window_its_deliveries() {
        let mut window = open(None, 1 << 30);
        window.has_other_consumers = true;
        hold_with_an_idle_slot(&mut window, 8);
        assert_eq!((window.size, window.measure(4, 0, SHRINK_AFTER)), (16, None));
    }

    #[test]
    fn the_deliveries_of_a_replaced_window_do_not_widen_the_new_one() {
        let mut window = open(None, 1 << 30);
        window.has_other_consumers = true;
        let serials = hold_with_an_idle_slot(&mut window, 100);
        assert_eq!(window.measure(4, 0, SHRINK_AFTER), Some(8));
        assert_eq!(window.adjust(&IDLE, SHRINK_AFTER), None);

        serials.into_iter().for_each(|serial| window.remove(serial, 1));
        window.measure(4, 0, SHRINK_AFTER + TICK);
        assert_eq!(window.adjust(&IDLE, SHRINK_AFTER + TICK), None);
    }

    #[test]
    fn a_window_grows_with_the_jobs_that_end_in_a_given_time_however_late_the_tick() {
        for (ticks, grown) in [(1, Some(32)), (4, None)] {
            let mut window = open(None, 1 << 30);
            assert_eq!(window.adjust(&IDLE, Time::ZERO), Some(8));
            (0..8).for_each(|_| window.note_end());
            window.measure(4, 0, TICK * ticks);
            assert_eq!(window.adjust(&IDLE, TICK * ticks), grown);
        }
    }

    #[test]
    fn deliveries_that_are_held_up_make_room_up_to_their_count_and_the_bytes() {
        for prefetch in [None, Some(4)] {
            let (held, steps) = deliveries_until_stalled(prefetch, 1 << 30);
            assert!(held == MAX_HELD_UP && steps < 50, "{held} in {steps} steps");
            assert_eq!(deliveries_until_stalled(prefetch, 100 << 10).0, 100);
        }
    }

    #[test]
    fn after_an_overflow_a_window_waits_for_what_was_handed_back_but_not_for_a_long_job() {
        for is_handed_back in [true, false] {
            let mut window = open(None, 8 << 10);
            assert_eq!(window.adjust(&IDLE, Time::ZERO), Some(8));
            let serial = window.add(7 << 10);
            assert!(!window.has_room_for(2 << 10) && !window.has_room_for(1));
            assert_eq!(window.adjust(&IDLE, Time::ZERO), Some(0));
            window.remove(serial, 7 << 10);
            assert_eq!(window.adjust(&IDLE, REOPEN_AFTER / 2), None);

            if is_handed_back {
                window.note_handed_back();
            }
            let now = if is_handed_back { REOPEN_AFTER / 2 } else { REOPEN_AFTER };
            assert_eq!(window.adjust(&IDLE, now), Some(4));
        }
    }

    #[test]
    fn a_wide_window_narrows_under_its_jobs_only_if_other_replicas_can_take_them() {
        for has_other_consumers in [true, false] {
            let mut window = open(None, 1 << 30);
            window.has_other_consumers = has_other_consumers;
            let serials = hold_with_an_idle_slot(&mut window, 40);
            assert_eq!(window.size, 64);
            assert_eq!(window.measure(4, 0, SHRINK_AFTER), has_other_consumers.then_some(8));

            serials.into_iter().for_each(|serial| window.remove(serial, 1));
            assert_eq!(window.measure(40, 0, SHRINK_AFTER), None);
            assert_eq!(window.measure(4, 0, 2 * SHRINK_AFTER), (!has_other_consumers).then_some(0));
        }
    }
}
