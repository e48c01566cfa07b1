//! What a replica keeps for one queue across all its elections and its terms as the sequencer.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;
use tracing::warn;

use super::held_messages::TICK;
use super::status::SequencerStatus;
use super::windows::SequencerWindows;
use crate::broker::Delivery;
use crate::store::{OrderSummary, SequencerClient};
use crate::telemetry::OrderMetrics;
use crate::worker::event::Events;
use crate::worker::shared::Shared;

pub(super) struct SequencerContext {
    pub shared: Arc<Shared>,
    /// The queue's index in `shared.queues`.
    pub queue: usize,
    pub events: Events,
    pub sequencing: SequencerClient,
    pub metrics: OrderMetrics,
    pub priority_warning: Once,
    /// The latest epoch of the queue's places that this replica has seen, or 0. Such an epoch begins when
    /// Redis may have lost places, and is not the namespace's epoch.
    pub epoch: AtomicU64,
    pub windows: Mutex<SequencerWindows>,
}

impl SequencerContext {
    pub fn name(&self) -> &str {
        &self.shared.queues[self.queue]
    }

    pub fn status(&self) -> &SequencerStatus {
        &self.shared.sequencers[self.queue]
    }

    /// The length of the sequencer's lease, which is renewed at each tick.
    pub fn lease(&self) -> Duration {
        (*self.shared.config().locks.lease).max(4 * TICK)
    }

    /// Whether the sequencer must wait because Redis has lost data. Places and receipts that were stored
    /// meanwhile would vanish when that data is restored.
    pub fn waits_for_data(&self) -> bool {
        self.shared.epoch_unless_lost().is_err() && self.shared.config().needs_state(self.name())
    }

    /// No setting shows whether producers send priorities, so `doctor` cannot warn of them.
    pub fn warn_of_priority(&self, delivery: &Delivery) {
        if delivery.message().properties.priority.is_some_and(|priority| priority > 0) {
            let why = "a message has a priority, so RabbitMQ may let it overtake earlier ones";
            self.priority_warning.call_once(|| warn!(queue = self.name(), "{why}; send none"));
        }
    }

    pub fn update_metrics(&self, summary: &OrderSummary) {
        let metrics = &self.metrics;
        // A `running` job has its turn. The summary's `waiting` includes the parked jobs, and the metric does not.
        metrics.running.set(summary.running as i64);
        metrics.blocked.set(summary.in_turn_but_unforwarded as i64);
        metrics.halted.set(summary.halted as i64);
        metrics.waiting.set(summary.waiting.saturating_sub(summary.parked) as i64);
        metrics.parked.set(summary.parked as i64);
        metrics.oldest_turn.set((summary.oldest_turn_ms / 1000) as i64);
    }
}
