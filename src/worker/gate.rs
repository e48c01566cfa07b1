//! A semaphore with lanes. Each lane has a size of its own, and lanes that wait take turns.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Priority {
    Urgent,
    Normal,
}

#[derive(Clone)]
pub(super) struct Gate(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    size: usize,
    taken: usize,
    lanes: Vec<LaneState>,
    /// The lane that was served last.
    served: usize,
}

#[derive(Default)]
struct LaneState {
    size: usize,
    taken: usize,
    /// By priority.
    waiting: [VecDeque<oneshot::Sender<Permit>>; 2],
}

pub(super) struct Permit {
    gate: Gate,
    lane: usize,
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.gate.change(|state| {
            state.taken -= 1;
            state.lanes[self.lane].taken -= 1;
        });
    }
}

impl State {
    fn has_room(&self, lane: usize) -> bool {
        self.taken < self.size && self.lanes[lane].taken < self.lanes[lane].size
    }

    fn take(&mut self, lane: usize) {
        self.taken += 1;
        self.lanes[lane].taken += 1;
    }

    /// Takes a place for the next waiter that there is room for.
    fn admit(&mut self) -> Option<(usize, oneshot::Sender<Permit>)> {
        for step in 1..=self.lanes.len() {
            let lane = (self.served + step) % self.lanes.len();
            if !self.has_room(lane) {
                continue;
            }
            let mut waiters = self.lanes[lane]
                .waiting
                .iter_mut()
                .flat_map(|queue| std::iter::from_fn(|| queue.pop_front()));
            if let Some(waiter) = waiters.find(|waiter| !waiter.is_closed()) {
                self.served = lane;
                self.take(lane);
                return Some((lane, waiter));
            }
        }
        None
    }
}

impl Gate {
    /// Lets nobody through until it is resized.
    pub fn new(lanes: usize) -> Self {
        let lanes = std::iter::repeat_with(LaneState::default).take(lanes).collect();
        Self(Arc::new(Mutex::new(State { lanes, ..State::default() })))
    }

    /// Makes a change, and then admits all that there is room for: nobody ever waits beside a free place.
    fn change(&self, change: impl FnOnce(&mut State)) {
        let admitted: Vec<_> = {
            let mut state = self.0.lock();
            change(&mut state);
            std::iter::from_fn(|| state.admit()).collect()
        };
        // Outside the lock: if the waiter has just left, its permit is dropped here.
        for (lane, waiter) in admitted {
            let _ = waiter.send(Permit { gate: self.clone(), lane });
        }
    }

    /// Permits beyond a smaller size stay valid; they are not replaced.
    pub fn resize(&self, size: usize, lanes: &[usize]) {
        self.change(|state| {
            state.size = size;
            for (lane, &size) in state.lanes.iter_mut().zip(lanes) {
                lane.size = size;
                lane.waiting
                    .iter_mut()
                    .for_each(|queue| queue.retain(|waiter| !waiter.is_closed()));
            }
        });
    }

    /// `None` if the waiter was shed. Cancel safe.
    pub async fn enter(&self, lane: usize, priority: Priority) -> Option<Permit> {
        let admitted = {
            let mut state = self.0.lock();
            if state.has_room(lane) {
                state.take(lane);
                return Some(Permit { gate: self.clone(), lane });
            }
            let (waiter, admitted) = oneshot::channel();
            state.lanes[lane].waiting[priority as usize].push_back(waiter);
            admitted
        };
        admitted.await.ok()
    }

    /// A permit now, room or not; others then wait the longer.
    pub fn force(&self, lane: usize) -> Permit {
        self.0.lock().take(lane);
        Permit { gate: self.clone(), lane }
    }

    /// Turns away a lane's waiters, but for the first `keep` of each priority.
    pub fn shed(&self, lane: usize, keep: usize) {
        self.0.lock().lanes[lane].waiting.iter_mut().for_each(|queue| queue.truncate(keep));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::Priority::{Normal, Urgent};
    use super::*;

    #[test]
    fn lanes_take_turns_and_the_urgent_go_first_in_theirs() {
        let gate = Gate::new(2);
        gate.resize(1, &[1, 1]);
        let mut held = Some(gate.force(0));
        let asked = [
            ("a1", 0, Normal),
            ("a2", 0, Normal),
            ("a!", 0, Urgent),
            ("b1", 1, Normal),
            ("b2", 1, Normal),
        ];
        let mut waiters: Vec<_> =
            asked.map(|(name, lane, priority)| (name, Box::pin(gate.enter(lane, priority)))).into();

        let mut order = Vec::new();
        for _ in 0..=asked.len() {
            let mut admitted = Vec::new();
            waiters.retain_mut(|(name, waiter)| {
                waiter.now_or_never().map(|permit| admitted.push((*name, permit))).is_none()
            });
            assert!(admitted.len() <= 1, "the gate let two through");
            if let Some((name, permit)) = admitted.pop() {
                order.push(name);
                held = permit;
            }
            drop(held.take());
        }
        assert_eq!(order, ["b1", "a!", "b2", "a1", "a2"]);
    }
}
