//! Which child takes the next job.

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::request::Requests;

pub(super) struct Pool {
    members: Mutex<Vec<Member>>,
    in_flight: usize,
    changed: Notify,
}

/// One of the `processes`, through all the children that replace each other in it.
#[derive(Default)]
struct Member {
    /// Set while its child takes jobs.
    requests: Option<Requests>,
    running: usize,
    /// The jobs that its child may still be given.
    quota: u64,
    /// Its children keep ending before they answer.
    failing: bool,
}

impl Pool {
    pub fn new(count: usize, in_flight: usize) -> Self {
        let members = std::iter::repeat_with(Member::default).take(count).collect();
        Self { members: Mutex::new(members), in_flight, changed: Notify::new() }
    }

    pub fn is_up(&self) -> bool {
        self.members.lock().iter().any(|member| !member.failing)
    }

    pub async fn any_open(&self) {
        self.when(|members| members.iter().any(|member| member.requests.is_some()).then_some(()))
            .await;
    }

    /// Takes room for one job in the least busy child; `None` if the handler is down. Cancel safe.
    pub async fn take_room(&self) -> Option<Requests> {
        self.when(|members| {
            if members.iter().all(|member| member.failing) {
                return Some(None);
            }
            let with_room = members
                .iter_mut()
                .filter(|member| member.requests.is_some() && member.running < self.in_flight);
            let member = with_room.min_by_key(|member| member.running)?;
            member.running += 1;
            member.quota -= 1;
            Some(if member.quota == 0 { member.requests.take() } else { member.requests.clone() })
        })
        .await
    }

    pub fn open(&self, member: usize, requests: Requests, quota: u64) {
        self.change(member, |member| {
            *member = Member { requests: Some(requests), running: 0, quota, failing: false }
        });
    }

    pub fn give_room_back(&self, member: usize) {
        self.change(member, |member| member.running -= 1);
    }

    pub fn close(&self, member: usize) {
        self.change(member, |member| member.requests = None);
    }

    pub fn mark_failing(&self, member: usize) {
        self.change(member, |member| member.failing = true);
    }

    fn change(&self, member: usize, change: impl FnOnce(&mut Member)) {
        change(&mut self.members.lock()[member]);
        self.changed.notify_waiters();
    }

    async fn when<T>(&self, mut look: impl FnMut(&mut [Member]) -> Option<T>) -> T {
        loop {
            // Made before the look, so that it hears of a change just after.
            let changed = self.changed.notified();
            if let Some(found) = look(&mut self.members.lock()) {
                return found;
            }
            changed.await;
        }
    }
}
