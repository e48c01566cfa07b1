//! Opening and closing queues, and passing admission's wishes for their windows on to their intakes.

use tokio::sync::mpsc::UnboundedSender;
use tracing::info;

use super::state::{Dispatcher, IntakeLink, QueueState};
use crate::admission::{QueueSettings, Source};
use crate::broker::Delivery;
use crate::config::{Config, Prefetch};
use crate::job::Priorities;
use crate::worker::event::{IntakeCommand, QueueConnection};

/// A window is *fixed* if it cannot be resized, only stopped and started. That is so for a queue that has a single
/// active consumer or is auto-delete. Otherwise `prefetch = "auto"` lets admission size it.
fn queue_settings(config: &Config, queue: &str, connection: &QueueConnection) -> QueueSettings {
    let has_fixed_window = connection.has_fixed_window;
    // A fixed window that the config gives no size has one job waiting for each that runs.
    let prefetch = match config.queues[queue].prefetch {
        Prefetch::Auto => has_fixed_window.then_some(2 * config.pool.slots()),
        Prefetch::Fixed(size) => Some(size.into()),
    };
    QueueSettings {
        prefetch,
        // A fixed window has no budget, as a delivery that it had no room for would come straight back, out of order.
        budget: if has_fixed_window { usize::MAX } else { config.held_bytes_share(queue) },
        largest_body: config.bounds.body.0,
        is_fair: config.queues[queue].fair_by.is_some(),
        has_priorities: matches!(connection.priorities, Priorities::UpTo(_)),
        // All replicas consume an overflow queue, and it outlives its work queue. The first would defeat a single
        // active consumer, and the second auto-delete.
        has_overflow_queues: !has_fixed_window,
    }
}

impl IntakeLink {
    /// Without a connection the command is dropped. The broker has all deliveries back then anyway.
    fn send(&self, command: IntakeCommand) {
        if let Some(commands) = &self.commands {
            let _ = commands.send(command);
        }
    }
}

impl QueueState {
    fn intake_of(&mut self, overflow: Option<usize>) -> &mut IntakeLink {
        overflow.map_or(&mut self.intake, |number| &mut self.overflow[number].intake)
    }

    fn intakes(&mut self) -> impl Iterator<Item = &mut IntakeLink> {
        let of_overflow = self.overflow.iter_mut().map(|overflow| &mut overflow.intake);
        [&mut self.intake].into_iter().chain(of_overflow)
    }

    pub fn hand_back(&mut self, delivery: Delivery) {
        self.intake_of(delivery.overflow_number()).to_hand_back.push(delivery);
    }

    pub fn want_overflow_queues(&mut self, count: usize) {
        self.wanted_overflow_queues = count;
        if let Some(connection) = &self.connection {
            connection.wanted_overflow_queues.send_replace(count);
        }
    }
}

impl Dispatcher {
    pub(super) fn on_connected(
        &mut self,
        queue: usize,
        commands: UnboundedSender<IntakeCommand>,
        connection: QueueConnection,
    ) {
        let state = &mut self.queues[queue];
        (state.intake.commands, state.connection) = (Some(commands), Some(connection));
        state.want_overflow_queues(state.wanted_overflow_queues);
        // Admission need not wait any more for the broker to receive what was handed back earlier.
        self.admission.handed_back(Source::work_queue(queue));
        self.admission.work_queue_counted(queue, 0, false);
        self.update_queues();
    }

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
            let may_open =
                !is_paused && !self.is_draining && self.shared.have_monitors_started(name);
            let connection = queue.connection.as_ref().filter(|_| may_open);
            match connection {
                None => {
                    self.admission.close_queue(index);
                    queue.intake.send(IntakeCommand::Resize(0));
                }
                Some(connection) if !queue.is_open => {
                    self.admission.open_queue(index, queue_settings(&config, name, connection));
                }
                Some(_) => {}
            }
            queue.is_open = connection.is_some();
        }
    }

    pub(super) fn on_disconnected(&mut self, queue: usize) {
        self.queues[queue].connection = None;
        self.queues[queue].intakes().for_each(|intake| intake.commands = None);
        self.update_queues();
        // Only jobs that have started are left. Each takes over its message if that is redelivered to this replica.
        let of_queue = self.jobs.iter().filter(|(_, job)| job.queue == queue);
        self.disconnected.extend(of_queue.map(|(&id, _)| id));
    }

    pub(super) fn on_counted(&mut self, source: Source, ready: Option<u32>, has_others: bool) {
        match (source.overflow, ready) {
            (Some(number), _) => self.admission.overflow_queue_counted(source.queue, number, ready),
            (None, Some(ready)) => {
                self.admission.work_queue_counted(source.queue, ready, has_others)
            }
            (None, None) => {}
        }
    }

    pub(super) fn command_intake(&mut self, source: Source, command: IntakeCommand) {
        self.queues[source.queue].intake_of(source.overflow).send(command);
    }

    pub(super) fn send_hand_backs(&mut self) {
        for intake in self.queues.iter_mut().flat_map(QueueState::intakes) {
            for delivery in std::mem::take(&mut intake.to_hand_back) {
                intake.send(IntakeCommand::HandBack(delivery));
            }
        }
    }
}
