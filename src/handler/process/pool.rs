//! Picks the child process of a `process` handler that takes the next call. Each child has capacity for
//! `in_flight` calls at once.

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::request::RequestSender;

pub(super) struct ChildPool {
    children: Mutex<Vec<ChildState>>,
    in_flight: usize,
    changed: Notify,
}

/// A child that replaces another takes over its index.
#[derive(Default)]
struct ChildState {
    /// The channel to the child's task, while the child takes calls.
    requests: Option<RequestSender>,
    running: usize,
    /// How many more calls the child may be given before it reaches the config's `max_jobs`, and is replaced.
    jobs_left: u64,
    /// Whether the children at this index keep ending before they answer, or the next cannot start yet.
    failing: bool,
}

impl ChildPool {
    pub fn new(count: usize, in_flight: usize) -> Self {
        let children = std::iter::repeat_with(ChildState::default).take(count).collect();
        Self { children: Mutex::new(children), in_flight, changed: Notify::new() }
    }

    pub fn size(&self) -> usize {
        self.children.lock().len()
    }

    pub fn is_up(&self) -> bool {
        self.children.lock().iter().any(|child| !child.failing)
    }

    pub async fn wait_until_any_takes_calls(&self) {
        self.wait_for(|children| {
            children.iter().any(|child| child.requests.is_some()).then_some(())
        })
        .await;
    }

    /// Waits until a child has capacity, and reserves it for one call in the least busy child.
    /// Returns `None` if the handler is down. This method is cancel safe.
    pub async fn reserve_capacity(&self) -> Option<RequestSender> {
        self.wait_for(|children| {
            if children.iter().all(|child| child.failing) {
                return Some(None);
            }
            let with_capacity = children
                .iter_mut()
                .filter(|child| child.requests.is_some() && child.running < self.in_flight);
            let child = with_capacity.min_by_key(|child| child.running)?;
            child.running += 1;
            child.jobs_left -= 1;
            Some(if child.jobs_left == 0 { child.requests.take() } else { child.requests.clone() })
        })
        .await
    }

    pub fn start_giving_calls(&self, child_index: usize, requests: RequestSender, jobs_left: u64) {
        self.change(child_index, |child| {
            *child = ChildState { requests: Some(requests), running: 0, jobs_left, failing: false }
        });
    }

    pub fn release_capacity(&self, child_index: usize) {
        self.change(child_index, |child| child.running -= 1);
    }

    pub fn stop_giving_calls(&self, child_index: usize) {
        self.change(child_index, |child| child.requests = None);
    }

    pub fn mark_failing(&self, child_index: usize) {
        self.change(child_index, |child| child.failing = true);
    }

    fn change(&self, child_index: usize, change: impl FnOnce(&mut ChildState)) {
        change(&mut self.children.lock()[child_index]);
        self.changed.notify_waiters();
    }

    /// Waits until `check` returns a value, trying it again after each change.
    async fn wait_for<T>(&self, mut check: impl FnMut(&mut [ChildState]) -> Option<T>) -> T {
        loop {
            // The future is made before the check, so that it is woken by a change just after.
            let changed = self.changed.notified();
            if let Some(found) = check(&mut self.children.lock()) {
                return found;
            }
            changed.await;
        }
    }
}
