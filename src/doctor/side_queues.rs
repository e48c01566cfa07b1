//! Names a work queue's side queues. A queue with a sequencer has three more of them: `.ordered`,
//! for the jobs that have their turn, `.waiting` and `.parked`.

use super::queue_settings::QueueRole;
use crate::broker::{
    dead_queue_name, delay_queue_names, delay_queue_probe_name, sequencer_lock_name,
    side_queue_probe_name,
};
use crate::config::{QueueConfig, QueueKind, SEQUENCER_QUEUE_SUFFIXES};
use crate::job::MAX_DELAY;

/// Side queues that are checked as one: a single queue, or all the delay queues of one queue.
pub(super) struct SideQueues {
    pub role: QueueRole,
    /// The name by which findings refer to these queues.
    pub label: String,
    pub names: Vec<String>,
    /// The queue type that these queues are declared with.
    pub kind: &'static str,
    /// An unused name that a policy's pattern for these queues matches. The doctor declares a temporary queue under it,
    /// to see what policies do to that.
    pub probe_queue_name: String,
}

impl SideQueues {
    pub fn of(queue: &str, config: &QueueConfig) -> Vec<Self> {
        let mut all = vec![Self::single(QueueRole::Dead, queue, "dead")];
        all.extend(queues_with_delays(queue, config).iter().map(|queue| Self::delays_of(queue)));
        if config.is_sequenced() {
            let [mut turns, waiting, parked] = SEQUENCER_QUEUE_SUFFIXES
                .map(|suffix| Self::single(QueueRole::Ordered, queue, suffix));
            // Replicas take their jobs from `turns`, so it has the work queue's type.
            if config.kind == QueueKind::Classic {
                turns.kind = "classic";
            }
            all.extend([turns, waiting, parked]);
        }
        all
    }

    fn single(role: QueueRole, queue: &str, suffix: &str) -> Self {
        let (name, probe_queue_name) =
            (format!("{queue}.{suffix}"), side_queue_probe_name(queue, suffix));
        Self { role, label: name.clone(), names: vec![name], kind: "quorum", probe_queue_name }
    }

    fn delays_of(queue: &str) -> Self {
        Self {
            role: QueueRole::Delay,
            label: format!("{queue}.delay.*"),
            names: delay_queue_names(queue, MAX_DELAY),
            kind: "quorum",
            probe_queue_name: delay_queue_probe_name(queue),
        }
    }
}

/// Returns the names of the work queue and of its side queues other than delay queues.
pub(super) fn non_delay_queue_names(queue: &str, config: &QueueConfig) -> Vec<String> {
    let of_order = order_suffixes(config).iter().map(|suffix| format!("{queue}.{suffix}"));
    let lock = config.is_sequenced().then(|| sequencer_lock_name(queue));
    [queue.to_owned(), dead_queue_name(queue)].into_iter().chain(of_order).chain(lock).collect()
}

/// Returns the queue whose delay queues hold the retries.
pub(super) fn retry_queue(queue: &str, config: &QueueConfig) -> String {
    order_suffixes(config).first().map_or(queue.to_owned(), |turns| format!("{queue}.{turns}"))
}

/// Returns the queues that have delay queues of their own.
pub(super) fn queues_with_delays(queue: &str, config: &QueueConfig) -> Vec<String> {
    let mut queues = vec![queue.to_owned(), retry_queue(queue, config)];
    queues.dedup();
    queues
}

pub(super) fn order_suffixes(config: &QueueConfig) -> &'static [&'static str] {
    if config.is_sequenced() { &SEQUENCER_QUEUE_SUFFIXES } else { &[] }
}
