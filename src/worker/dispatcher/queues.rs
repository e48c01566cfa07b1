//! Opening and closing queues, and passing admission's wishes for their windows on to their intakes.

use tracing::info;

use super::state::{Dispatcher, QueueState};
use crate::admission::QueueSettings;
use crate::config::{Config, Prefetch};
use crate::worker::event::IntakeCommand;

/// A window is *fixed* if it cannot be resized, only stopped and started. That is so for a queue that has a single
/// active consumer or is auto-delete. Otherwise `prefetch = "auto"` lets admission size it.
fn queue_settings(config: &Config, queue: &str, has_fixed_window: bool) -> QueueSettings {
    // A fixed window that the config gives no size has one job waiting for each that runs.
    let prefetch = match config.queues[queue].prefetch {
        Prefetch::Auto => has_fixed_window.then_some(2 * config.pool.concurrency),
        Prefetch::Fixed(size) => Some(size.into()),
    };
    // The budget is the most bytes of bodies that may be held. A fixed window has none, as a delivery that it had no
    // room for would come straight back to us, out of order.
    let budget = if has_fixed_window { usize::MAX } else { config.held_bytes_share(queue) };
    QueueSettings { prefetch, budget, largest_body: config.bounds.body.0 }
}

impl QueueState {
    /// Without a connection the command is dropped. The broker has all deliveries back then anyway.
    fn send(&self, command: IntakeCommand) {
        if let Some(commands) = &self.commands {
            let _ = commands.send(command);
        }
    }
}

impl Dispatcher {
    /// Opens each queue that is connected and neither paused nor draining, and closes the others. A closed queue takes
    /// no deliveries, and hands back its jobs that have not started.
    pub(super) fn update_queues(&mut self) {
        // Whether a queue is paused must be known before its first job starts.
        let Some(controls) = &self.controls else { return };
        let config = self.shared.config();
        for (index, (queue, name)) in self.queues.iter_mut().zip(&self.shared.queues).enumerate() {
            let is_paused = controls.paused.contains(name);
            let paused_gauge = &self.shared.metrics.queues[name].paused;
            if is_paused != (paused_gauge.get() == 1) {
                info!(queue = name, "{}", if is_paused { "paused" } else { "resumed" });
                paused_gauge.set(is_paused.into());
            }
            let is_open = queue.commands.is_some() && !is_paused && !self.is_draining;
            if !is_open {
                self.admission.close_queue(index);
                queue.send(IntakeCommand::Resize(0));
            } else if !queue.is_open {
                let settings = queue_settings(&config, name, queue.has_fixed_window);
                self.admission.open_queue(index, settings);
            }
            queue.is_open = is_open;
        }
    }

    pub(super) fn on_disconnected(&mut self, queue: usize) {
        self.queues[queue].commands = None;
        self.update_queues();
        // Only jobs that have started are left. Each takes over its message if that is redelivered to this replica.
        let of_queue = self.jobs.iter().filter(|(_, job)| job.queue == queue);
        self.disconnected.extend(of_queue.map(|(&id, _)| id));
    }

    pub(super) fn resize_window(&self, queue: usize, window: usize) {
        self.queues[queue].send(IntakeCommand::Resize(window));
    }

    pub(super) fn send_hand_backs(&mut self) {
        for queue in &mut self.queues {
            for delivery in std::mem::take(&mut queue.to_hand_back) {
                queue.send(IntakeCommand::HandBack(delivery));
            }
        }
    }
}
