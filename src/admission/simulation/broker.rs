//! A model of RabbitMQ: one work queue with its overflow queues, and each replica's window on each of them.

use std::collections::VecDeque;

#[derive(Clone, Default)]
struct Consumer {
    /// The serial of the current window.
    window: u64,
    size: usize,
    /// How many more deliveries the window has room for.
    credit: usize,
}

struct Queue {
    /// The indexes of the jobs that are ready.
    jobs: VecDeque<usize>,
    /// The consumer of each replica.
    consumers: Vec<Consumer>,
}

/// Says where a delivery has come from, and so which window its ack makes room in.
#[derive(Clone, Copy)]
pub struct Origin {
    pub overflow: Option<usize>,
    window: u64,
}

pub struct Broker {
    replicas: usize,
    /// The work queue, and then the overflow queues that have been declared.
    queues: Vec<Queue>,
}

impl Broker {
    pub fn new(replicas: usize) -> Self {
        let mut broker = Self { replicas, queues: Vec::new() };
        broker.queue(None);
        broker
    }

    /// Declares the queue if it is missing.
    fn queue(&mut self, overflow: Option<usize>) -> &mut Queue {
        let index = overflow.map_or(0, |number| number + 1);
        let consumers = vec![Consumer::default(); self.replicas];
        let new = || Queue { jobs: VecDeque::new(), consumers: consumers.clone() };
        self.queues.resize_with(self.queues.len().max(index + 1), new);
        &mut self.queues[index]
    }

    /// The jobs that are ready in the work queue, or in one of its overflow queues.
    pub fn jobs(&mut self, overflow: Option<usize>) -> &mut VecDeque<usize> {
        &mut self.queue(overflow).jobs
    }

    pub fn overflow_queues(&self) -> usize {
        self.queues.len() - 1
    }

    /// Gives the next job of some queue to a replica that has room, going round the replicas from `first`. Returns the
    /// replica and the job.
    pub fn deliver(&mut self, first: usize) -> Option<(usize, usize, Origin)> {
        let mut queues = self.queues.iter_mut().enumerate().filter(|(_, it)| !it.jobs.is_empty());
        queues.find_map(|(index, Queue { jobs, consumers })| {
            let mut replicas = (0..self.replicas).map(|offset| (first + offset) % self.replicas);
            let replica = replicas.find(|&replica| consumers[replica].credit > 0)?;
            consumers[replica].credit -= 1;
            let origin =
                Origin { overflow: index.checked_sub(1), window: consumers[replica].window };
            Some((replica, jobs.pop_front()?, origin))
        })
    }

    /// An ack makes room only in the window that its delivery came in.
    pub fn ack(&mut self, replica: usize, origin: Origin) {
        let consumer = &mut self.queue(origin.overflow).consumers[replica];
        consumer.credit += usize::from(consumer.window == origin.window);
    }

    pub fn resize(&mut self, replica: usize, overflow: Option<usize>, size: usize) {
        let consumer = &mut self.queue(overflow).consumers[replica];
        if size < consumer.size {
            *consumer = Consumer { window: consumer.window + 1, size: 0, credit: 0 };
        }
        consumer.credit += size - std::mem::replace(&mut consumer.size, size);
    }
}
