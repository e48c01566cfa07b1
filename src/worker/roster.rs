//! The jobs that are running now.
//!
//! A job goes on when its connection drops, and the broker delivers its message again. If that
//! comes to this replica, it becomes the running job's delivery. So a job longer than its
//! connections, or than the broker's ack timeout, still ends and is acked.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::path::Job;
use crate::broker::{Delivery, Origin};
use crate::job::Message;
use crate::store::RunningJob;

#[derive(Default)]
pub(super) struct Roster(Mutex<State>);

#[derive(Default)]
struct State {
    entries: HashMap<u64, Entry>,
    serial: u64,
}

struct Entry {
    job: Arc<str>,
    id: Arc<str>,
    attempt: u32,
    started: Instant,
    message: Arc<Message>,
    origin: Origin,
    /// The redelivery that has replaced the job's own delivery.
    heir: Option<Delivery>,
}

pub(super) struct OnDuty<'a> {
    roster: &'a Roster,
    serial: u64,
}

impl Roster {
    pub fn enlist(&self, job: &Job, delivery: &Delivery) -> OnDuty<'_> {
        let entry = Entry {
            job: job.lane.name.clone(),
            id: job.id.clone(),
            attempt: job.attempts_spent() + 1,
            started: Instant::now(),
            message: job.message.clone(),
            origin: delivery.origin(),
            heir: None,
        };
        let mut state = self.0.lock();
        state.serial += 1;
        let serial = state.serial;
        state.entries.insert(serial, entry);
        OnDuty { roster: self, serial }
    }

    /// Gives a delivery to the running job that has lost it. Returns it if there is none.
    pub fn offer(&self, job: &str, delivery: Delivery) -> Option<Delivery> {
        if !delivery.is_redelivered() || !delivery.is_current() {
            return Some(delivery);
        }
        let mut state = self.0.lock();
        let is_bereft = |entry: &&mut Entry| {
            *entry.job == *job && !entry.origin.is_current() && entry.message == *delivery.message()
        };
        let Some(entry) = state.entries.values_mut().find(is_bereft) else { return Some(delivery) };
        entry.origin = delivery.origin();
        entry.heir = Some(delivery);
        None
    }

    pub fn len(&self) -> usize {
        self.0.lock().entries.len()
    }

    pub fn oldest(&self, count: usize) -> Vec<RunningJob> {
        let state = self.0.lock();
        let mut entries: Vec<_> = state.entries.values().collect();
        entries.sort_unstable_by_key(|entry| entry.started);
        let report = |entry: &Entry| RunningJob {
            job: entry.job.to_string(),
            id: entry.id.to_string(),
            attempt: entry.attempt,
            age_ms: entry.started.elapsed().as_millis() as u64,
        };
        entries.into_iter().take(count).map(report).collect()
    }
}

impl OnDuty<'_> {
    /// Ends the entry, and replaces the job's delivery with its heir, if one came.
    pub fn discharge(self, delivery: &mut Delivery) {
        if let Some(heir) =
            self.roster.0.lock().entries.remove(&self.serial).and_then(|entry| entry.heir)
        {
            delivery.pass_to(heir);
        }
    }
}
