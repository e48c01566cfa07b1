//! What a test gives the simulated fleet, which is its setup and its jobs.

use std::time::Duration;

use super::redis::Locks;
use crate::admission::{BatchSettings, QueueSettings};

/// A job for the fleet to run.
#[derive(Clone, Default)]
pub struct Work {
    pub job_type: usize,
    /// The tenant counts only if the queue is fair.
    pub tenant: usize,
    pub priority: u8,
    pub locks: Locks,
    pub takes: Duration,
    pub bytes: usize,
    pub grouped: bool,
    pub fails: bool,
    /// Any batch that has this job fails as a whole.
    pub fails_batch: bool,
}

#[derive(Clone)]
pub struct Setup {
    pub replicas: usize,
    pub pool: usize,
    /// The slots of each type. All share one queue.
    pub slots: Vec<usize>,
    /// The size of a handler that all types share. Without it, each has its own.
    pub shared_handler: Option<usize>,
    /// The batch settings of the first type. The other types have no batches.
    pub batch: Option<BatchSettings>,
    pub queue: QueueSettings,
    pub max_wait: Duration,
    /// The time of a call to Redis.
    pub round_trip: Duration,
    /// The time of one way to or from the broker.
    pub to_broker: Duration,
    /// One in so many runs and commits goes wrong; 0 for none.
    pub faults: u32,
    pub seed: u64,
}

impl Default for Setup {
    fn default() -> Self {
        let queue = QueueSettings {
            budget: 256 << 20,
            largest_body: 16 << 20,
            has_overflow_queues: true,
            ..QueueSettings::default()
        };
        let round_trip = Duration::from_micros(200);
        Self {
            replicas: 1,
            pool: 64,
            slots: vec![64],
            shared_handler: None,
            batch: None,
            queue,
            max_wait: Duration::from_secs(300),
            round_trip,
            to_broker: Duration::from_micros(500),
            faults: 0,
            seed: 0,
        }
    }
}
