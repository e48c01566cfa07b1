//! A model of RabbitMQ: one queue, each replica's window on it, and the delay queues.

use std::collections::VecDeque;
use std::time::Duration;

#[derive(Clone, Default)]
struct Consumer {
    /// The serial of the current window.
    window: u64,
    size: usize,
    /// How many more deliveries the window has room for.
    credit: usize,
}

pub struct Broker {
    /// The indexes of the jobs that are ready.
    pub queue: VecDeque<usize>,
    consumers: Vec<Consumer>,
}

impl Broker {
    pub fn new(replicas: usize) -> Self {
        Self { queue: VecDeque::new(), consumers: vec![Consumer::default(); replicas] }
    }

    /// Gives the next job to a replica that has room, going round the replicas from `first`. Returns the replica,
    /// the job and the window.
    pub fn deliver(&mut self, first: usize) -> Option<(usize, usize, u64)> {
        let count = self.consumers.len();
        let mut replicas = (0..count).map(|offset| (first + offset) % count);
        let replica = replicas.find(|&replica| self.consumers[replica].credit > 0)?;
        let work = self.queue.pop_front()?;
        self.consumers[replica].credit -= 1;
        Some((replica, work, self.consumers[replica].window))
    }

    /// An ack makes room only in the window that its delivery came in.
    pub fn ack(&mut self, replica: usize, window: u64) {
        let consumer = &mut self.consumers[replica];
        consumer.credit += usize::from(consumer.window == window);
    }

    pub fn resize(&mut self, replica: usize, size: usize) {
        let consumer = &mut self.consumers[replica];
        if size < consumer.size {
            *consumer = Consumer { window: consumer.window + 1, size: 0, credit: 0 };
        }
        consumer.credit += size - std::mem::replace(&mut consumer.size, size);
    }
}

/// Delay queues have steps of 100 ms, and round up to six significant bits.
pub fn as_the_broker_delays(delay: Duration) -> Duration {
    let steps = delay.as_millis().div_ceil(100) as u64;
    let coarse = 1 << (u64::BITS - steps.leading_zeros()).saturating_sub(6);
    Duration::from_millis(100 * steps.next_multiple_of(coarse))
}
