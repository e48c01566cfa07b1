//! How far this replica has come in checking and writing the witness. Jobs and acks wait for that.
//!
//! The witness is a set of exchanges in RabbitMQ. Their existence records that the namespace has been used,
//! that it has held state, and the token of a recent commit.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::config::Config;
use crate::store::Durability;

pub(in crate::worker) struct WitnessStatus {
    /// The queues that have a witness, which are those whose jobs have keys.
    pub(super) queues: Vec<String>,
    /// Those of `queues` that have places in Redis.
    pub(super) ordered_queues: Vec<String>,
    /// The epoch of Redis that has been compared with the witness.
    pub(super) checked_epoch: AtomicU64,
    /// The witness says that the namespace has held state.
    pub(super) knows_of_state: AtomicBool,
    /// RabbitMQ's user may not declare the witness's exchanges.
    pub(super) is_forbidden: AtomicBool,
}

impl WitnessStatus {
    pub fn new(config: &Config) -> Self {
        let has_keys = |queue: &&String| config.jobs_of(queue).any(|(_, job)| job.has_keys());
        let queues: Vec<_> =
            config.work_queues().map(|(name, _)| name).filter(has_keys).cloned().collect();
        Self {
            ordered_queues: queues
                .iter()
                .filter(|&queue| config.queues[queue].ordered)
                .cloned()
                .collect(),
            queues,
            checked_epoch: AtomicU64::new(0),
            knows_of_state: AtomicBool::new(false),
            is_forbidden: AtomicBool::new(false),
        }
    }

    pub(super) fn is_kept(&self) -> bool {
        !self.queues.is_empty() && !self.is_forbidden.load(Ordering::Relaxed)
    }

    /// Whether the witness is kept up with the tokens of new commits. Without state or places, it is
    /// written only once.
    pub(super) fn follows_commits(&self, durability: &Durability) -> bool {
        durability.has_state() || !self.ordered_queues.is_empty()
    }

    /// Whether Redis has been compared with the witness in this epoch, so that jobs may use it.
    pub fn has_checked(&self, durability: &Durability) -> bool {
        !self.is_kept() || self.checked_epoch.load(Ordering::Relaxed) == durability.epoch()
    }

    /// Whether jobs may be acked. No commit of state is acked before the witness could tell of its loss.
    pub fn allows_acks(&self, durability: &Durability) -> bool {
        // `has_state` says that some commit has set state, and `is_lost` that a loss is already known.
        let is_needed = self.is_kept() && durability.has_state() && !durability.is_lost();
        !is_needed || self.knows_of_state.load(Ordering::Relaxed)
    }
}
