//! The methods by which the dispatcher tells admission of queues, and of their overflow queues.

use super::interface::{Action, QueueSettings, Source};
use super::queue::OverflowSource;
use super::state::{Admission, Stage};

impl Admission {
    pub fn open_queue(&mut self, queue: usize, settings: QueueSettings) {
        self.queues[queue].settings = settings;
        for source in self.queues[queue].sources(queue) {
            self.window_mut(source).open(settings);
        }
    }

    /// Stops the deliveries of a queue and of its overflow queues, and hands back its jobs that have not started.
    pub fn close_queue(&mut self, queue: usize) {
        if !self.queues[queue].window.is_open() {
            return;
        }
        for source in self.queues[queue].sources(queue) {
            self.queues[queue].window_of_mut(source.overflow).close(self.now);
            self.actions.push(Action::Resize { source, window: 0 });
        }
        for id in self.waiting_jobs(|job| job.source.queue == queue) {
            self.leave_group(id);
            if self.jobs[&id].stage != Stage::Settling {
                self.enqueue(id);
            }
        }
    }

    /// Notes that an overflow queue is consumed, for the first time or on a new connection. It has no window yet.
    pub fn overflow_queue_opened(&mut self, queue: usize, number: usize) {
        let state = &mut self.queues[queue];
        state.overflow.note_opened(number);
        state.overflow_sources.resize_with(state.overflow.len(), OverflowSource::default);
        let window = &mut state.overflow_sources[number].window;
        window.close(self.now);
        window.note_handed_back();
        window.has_other_consumers = state.window.has_other_consumers;
        if state.window.is_open() {
            window.open(state.settings);
        }
        self.count_overflow_queues(queue);
    }

    /// Notes that the next overflow queue cannot be opened for now.
    pub fn overflow_queue_refused(&mut self, queue: usize) {
        self.queues[queue].overflow.is_refused = true;
    }

    /// Takes the answer to [`Action::Count`], which is `None` if the count has failed.
    pub fn overflow_queue_counted(&mut self, queue: usize, number: usize, ready: Option<u32>) {
        self.queues[queue].overflow.note_count(number, ready);
    }

    /// Takes the broker's count of the messages in a work queue, and whether other replicas consume it.
    pub fn work_queue_counted(&mut self, queue: usize, ready: u32, has_other_consumers: bool) {
        self.queues[queue].ready = ready;
        for source in self.queues[queue].sources(queue) {
            self.window_mut(source).has_other_consumers = has_other_consumers;
        }
    }

    /// Whether a delivery of this size can be taken. If it cannot, the caller must hand it back.
    pub fn has_room_for(&mut self, source: Source, bytes: usize) -> bool {
        self.queues[source.queue].share_bytes();
        self.window_mut(source).has_room_for(bytes)
    }

    /// Whether a body of this size can be held, even if the queue is closed.
    pub fn has_bytes_for(&mut self, source: Source, bytes: usize) -> bool {
        self.queues[source.queue].share_bytes();
        self.window(source).has_bytes_for(bytes)
    }

    /// Notes that the broker has received every delivery that was handed back since the window was set to
    /// 0.
    pub fn handed_back(&mut self, source: Source) {
        self.window_mut(source).note_handed_back();
    }

    /// Widens or stops the windows of a queue as they need it, and opens the overflow queues that are wanted.
    pub(super) fn adjust_sources(&mut self, queue: usize) {
        self.queues[queue].share_bytes();
        let of_work_queue = self.demand(Source::work_queue(queue));
        for source in self.queues[queue].sources(queue) {
            let state = &mut self.queues[queue];
            let demand = state.demand_on(source.overflow, of_work_queue);
            let resized = state.window_of_mut(source.overflow).adjust(&demand, self.now);
            self.actions.extend(resized.map(|window| Action::Resize { source, window }));
        }
        let wanted = self.queues[queue].overflow.take_wanted();
        self.actions.extend(wanted.map(|count| Action::OpenOverflowQueues { queue, count }));
    }
}
