//! Which child takes the next job.

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;

use super::conversation::Order;

/// The way to a child. It carries at most `in_flight` jobs, and the orders to stop them.
pub(super) type Door = UnboundedSender<Order>;

pub(super) struct Seats {
    seats: Mutex<Vec<Seat>>,
    in_flight: usize,
    changed: Notify,
}

#[derive(Default)]
struct Seat {
    /// Set while its child takes jobs.
    door: Option<Door>,
    running: usize,
    /// The jobs that its child may still be given.
    quota: u64,
    /// Its children keep ending before they answer.
    failing: bool,
}

impl Seats {
    pub fn new(count: usize, in_flight: usize) -> Self {
        let seats = std::iter::repeat_with(Seat::default).take(count).collect();
        Self { seats: Mutex::new(seats), in_flight, changed: Notify::new() }
    }

    pub fn is_up(&self) -> bool {
        self.seats.lock().iter().any(|seat| !seat.failing)
    }

    pub async fn any_open(&self) {
        self.when(|seats| seats.iter().any(|seat| seat.door.is_some()).then_some(())).await;
    }

    /// Takes room for one job in the least busy child; `None` if the handler is down. Cancel safe.
    pub async fn take_room(&self) -> Option<Door> {
        self.when(|seats| {
            if seats.iter().all(|seat| seat.failing) {
                return Some(None);
            }
            let with_room = seats
                .iter_mut()
                .filter(|seat| seat.door.is_some() && seat.running < self.in_flight);
            let seat = with_room.min_by_key(|seat| seat.running)?;
            seat.running += 1;
            seat.quota -= 1;
            Some(if seat.quota == 0 { seat.door.take() } else { seat.door.clone() })
        })
        .await
    }

    pub fn open(&self, seat: usize, door: Door, quota: u64) {
        self.change(seat, |seat| {
            *seat = Seat { door: Some(door), running: 0, quota, failing: false }
        });
    }

    pub fn give_room_back(&self, seat: usize) {
        self.change(seat, |seat| seat.running -= 1);
    }

    pub fn close(&self, seat: usize) {
        self.change(seat, |seat| seat.door = None);
    }

    pub fn mark_failing(&self, seat: usize) {
        self.change(seat, |seat| seat.failing = true);
    }

    fn change(&self, seat: usize, change: impl FnOnce(&mut Seat)) {
        change(&mut self.seats.lock()[seat]);
        self.changed.notify_waiters();
    }

    async fn when<T>(&self, mut look: impl FnMut(&mut [Seat]) -> Option<T>) -> T {
        loop {
            // Made before the look, so that it hears of a change just after.
            let changed = self.changed.notified();
            if let Some(found) = look(&mut self.seats.lock()) {
                return found;
            }
            changed.await;
        }
    }
}
