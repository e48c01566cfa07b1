//! The queues that leasehold keeps beside a work queue.

use super::harm::Role;
use crate::broker::{
    dead_name, delay_queue_names, like_a_delay_queue, like_a_side_queue, sequencer_lock_name,
};
use crate::config::{ORDER_SUFFIXES, QueueConfig, QueueKind};
use crate::job::MAX_DELAY;

/// One queue, or all the delay queues of one.
pub(super) struct SideQueues {
    pub role: Role,
    /// What findings call them.
    pub label: String,
    pub names: Vec<String>,
    /// The kind that they are declared as.
    pub kind: &'static str,
    /// A name that no queue has, but that the patterns for these match.
    pub probe_name: String,
}

impl SideQueues {
    pub fn of(queue: &str, config: &QueueConfig) -> Vec<Self> {
        let mut all = vec![Self::single(Role::Dead, queue, "dead")];
        all.extend(with_delays(queue, config).iter().map(|queue| Self::delays_of(queue)));
        if config.is_sequenced() {
            let [mut turns, waiting, parked] =
                ORDER_SUFFIXES.map(|suffix| Self::single(Role::Ordered, queue, suffix));
            if config.kind == QueueKind::Classic {
                turns.kind = "classic";
            }
            all.extend([turns, waiting, parked]);
        }
        all
    }

    fn single(role: Role, queue: &str, suffix: &str) -> Self {
        let (name, probe_name) = (format!("{queue}.{suffix}"), like_a_side_queue(queue, suffix));
        Self { role, label: name.clone(), names: vec![name], kind: "quorum", probe_name }
    }

    fn delays_of(queue: &str) -> Self {
        Self {
            role: Role::Delay,
            label: format!("{queue}.delay.*"),
            names: delay_queue_names(queue, MAX_DELAY),
            kind: "quorum",
            probe_name: like_a_delay_queue(queue),
        }
    }
}

/// The work queue, and those beside it that are no delay queues.
pub(super) fn without_delay_queues(queue: &str, config: &QueueConfig) -> Vec<String> {
    let of_order = order_suffixes(config).iter().map(|suffix| format!("{queue}.{suffix}"));
    let lock = config.is_sequenced().then(|| sequencer_lock_name(queue));
    [queue.to_owned(), dead_name(queue)].into_iter().chain(of_order).chain(lock).collect()
}

/// The queue whose delay queues hold the retries.
pub(super) fn retried_in(queue: &str, config: &QueueConfig) -> String {
    order_suffixes(config).first().map_or(queue.to_owned(), |turns| format!("{queue}.{turns}"))
}

/// The queues that have delay queues of their own.
pub(super) fn with_delays(queue: &str, config: &QueueConfig) -> Vec<String> {
    let mut queues = vec![queue.to_owned(), retried_in(queue, config)];
    queues.dedup();
    queues
}

pub(super) fn order_suffixes(config: &QueueConfig) -> &'static [&'static str] {
    if config.is_sequenced() { &ORDER_SUFFIXES } else { &[] }
}
