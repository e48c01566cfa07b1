//! The start of a job's path: queues, their deliveries, and admitting those as jobs.

use std::collections::BTreeMap;

use futures_util::FutureExt;
use tracing::info;

use super::state::{Dispatcher, Job};
use crate::admission::{JobId, QueueSettings};
use crate::broker::{Delivery, DeliveryPurpose};
use crate::config::{Config, Prefetch};
use crate::decode;
use crate::telemetry::OutcomeLabel;
use crate::worker::event::{Command, Event};
use crate::worker::fate::Fate;
use crate::worker::look_up::look_up;
use crate::worker::prepare::{is_slow, note_hand_back, prepare, prepare_slowly, prepare_to_copy};
use crate::worker::received::Prepared;
use crate::worker::redelivery::{await_match, await_verdict};
use crate::worker::settle::record_outcome;

fn queue_settings(config: &Config, queue: &str, has_fixed_window: bool) -> QueueSettings {
    let prefetch = match config.queues[queue].prefetch {
        Prefetch::Auto => has_fixed_window.then_some(2 * config.pool.concurrency),
        Prefetch::Fixed(size) => Some(size.into()),
    };
    // What a fixed window has no room for would come straight back to us, out of order.
    let budget = if has_fixed_window { usize::MAX } else { config.held_share(queue) };
    QueueSettings { prefetch, budget, largest_body: config.bounds.body.0 }
}

impl Dispatcher {
    /// Opens the queues that are to be consumed, and closes the others.
    pub(super) fn update_queues(&mut self) {
        // Whether a queue is paused must be known before its first job starts.
        let Some(orders) = &self.orders else { return };
        let config = self.shared.config();
        for (index, (queue, name)) in self.queues.iter_mut().zip(&self.shared.queues).enumerate() {
            let (is_paused, paused) =
                (orders.paused.contains(name), &self.shared.metrics.queues[name].paused);
            if is_paused != (paused.get() == 1) {
                info!(queue = name, "{}", if is_paused { "paused" } else { "resumed" });
                paused.set(is_paused.into());
            }
            let is_open = queue.commands.is_some() && !is_paused && !self.is_draining;
            if !is_open {
                self.admission.close_queue(index);
                queue.commands.iter().for_each(|commands| drop(commands.send(Command::Resize(0))));
            } else if !queue.is_open {
                let settings = queue_settings(&config, name, queue.has_fixed_window);
                self.admission.open_queue(index, settings);
            }
            queue.is_open = is_open;
        }
    }

    pub(super) fn lose_connection(&mut self, queue: usize) {
        self.queues[queue].commands = None;
        self.update_queues();
        let of_queue = self.jobs.iter().filter(|(_, job)| job.received.queue == queue);
        self.disconnected.extend(of_queue.map(|(&id, _)| id));
    }

    /// Whether a delivery is taken, to run or to be copied. If not, it is handed back.
    fn takes(&mut self, queue: usize, delivery: &Delivery, bytes: usize) -> bool {
        match delivery.purpose() {
            // Handing it back would bring it nearer its delivery limit.
            _ if delivery.is_near_delivery_limit() => true,
            DeliveryPurpose::Run => self.admission.has_room_for(queue, bytes),
            DeliveryPurpose::PassOn => self.admission.has_bytes_for(queue, bytes),
            DeliveryPurpose::HandBack => false,
        }
    }

    pub(super) fn receive(&mut self, queue: usize, delivery: Delivery, bytes: usize) {
        let Some(mut delivery) = self.rejoin(queue, delivery) else { return };
        if !self.takes(queue, &delivery, bytes) {
            note_hand_back(&self.shared, queue, &delivery);
            return self.queues[queue].returns.push(delivery);
        }
        self.last_job += 1;
        let id = self.last_job;
        self.admission.delivered(id, queue, bytes);
        // A retired channel acks a copied delivery only as it closes.
        if delivery.is_near_delivery_limit() && delivery.purpose() == DeliveryPurpose::Run {
            self.shared.decoders.hold_until_ack(&mut delivery);
        }
        // Its copy must not wait for, or risk, the decoding of a body that may kill the daemon.
        if delivery.must_be_copied() && decode::is_slow(delivery.message()) {
            return self.admit(id, prepare_to_copy(&self.shared, queue, delivery));
        }
        if self.queues[queue].preparing.is_empty() && !is_slow(&delivery) {
            return self.admit(id, prepare(&self.shared, queue, delivery));
        }
        let preparing = prepare_slowly(self.shared.clone(), queue, delivery);
        self.queues[queue]
            .preparing
            .push_back(preparing.map(move |prepared| (id, prepared)).boxed());
    }

    /// A job goes on when its connection drops, and the broker delivers its message again. If that
    /// comes here, it becomes the job's delivery. So a job longer than its connections, or than the
    /// broker's ack timeout, still ends and is acked. Returns a delivery that is no such job's.
    fn rejoin(&mut self, queue: usize, delivery: Delivery) -> Option<Delivery> {
        if !delivery.is_redelivered() || !delivery.is_current() {
            return Some(delivery);
        }
        let is_same = |id: &&JobId| {
            let received = &self.jobs[*id].received;
            received.queue == queue && received.delivery.message() == delivery.message()
        };
        let Some(&id) = self.disconnected.iter().find(is_same) else { return Some(delivery) };
        self.disconnected.remove(&id);
        self.admission.redelivered(id);
        let job = self.jobs.get_mut(&id)?;
        job.received.delivery.replace_with(delivery);
        self.shared.types[job.runnable.job_type].metrics.outcomes.count(OutcomeLabel::Duplicate);
        None
    }

    pub(super) fn admit(&mut self, id: JobId, (received, runnable): Prepared) {
        let runnable = match runnable {
            Ok(runnable) if self.is_cancelled(&runnable) => Err(Fate::Cancelled),
            other => other,
        };
        match runnable {
            Ok(runnable) if received.is_unmatched() => {
                let (shared, events) = (self.shared.clone(), self.events.clone());
                self.admission.set_aside(id);
                tokio::spawn(async move {
                    let prepared = Box::new(await_match(&shared, received, runnable).await);
                    let _ = events.send(Event::Reassessed { job: id, prepared });
                });
            }
            Ok(runnable) if runnable.needs_look_up => {
                let (shared, events) = (self.shared.clone(), self.events.clone());
                tokio::spawn(async move {
                    let set_aside = || drop(events.send(Event::HeldUp { job: id }));
                    let prepared = look_up(&shared, (received, runnable), &set_aside).await;
                    let _ = events.send(Event::Reassessed { job: id, prepared: prepared.into() });
                });
            }
            Ok(runnable) if runnable.awaits_verdict() => {
                let (shared, events) = (self.shared.clone(), self.events.clone());
                tokio::spawn(async move {
                    let prepared = Box::new(await_verdict(&shared, received, runnable).await);
                    let _ = events.send(Event::Reassessed { job: id, prepared });
                });
            }
            Ok(runnable) => {
                let (arrived, changes) = (self.now, BTreeMap::new());
                let job = Job {
                    received,
                    runnable,
                    arrived,
                    grant: None,
                    fence: None,
                    changes,
                    history: Vec::new(),
                    fate: None,
                    conflicts: 0,
                    has_run: false,
                    was_done_before: false,
                    turn: None,
                };
                self.jobs.insert(id, Box::new(job));
                self.state_needs(id);
            }
            Err(fate) => {
                self.admission.withdraw(id);
                self.settle(id, received, fate);
            }
        }
    }

    pub(super) fn state_needs(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        let (config, message) = (&job.received.config, job.received.delivery.message());
        self.admission.admit(id, job.runnable.needs(job.settings(&self.shared), config, message));
    }

    pub(super) fn hand_back(&mut self, id: JobId) {
        let Some(job) = self.remove(id) else { return };
        let received = job.received;
        record_outcome(
            &self.shared,
            received.job_type,
            received.span,
            received.log,
            OutcomeLabel::Requeued,
        );
        self.queues[received.queue].returns.push(received.delivery);
        self.admission.settled(id);
    }

    /// Without a connection they are dropped: the broker has them back already.
    pub(super) fn send_returns(&mut self) {
        for queue in &mut self.queues {
            for delivery in queue.returns.drain(..) {
                if let Some(commands) = &queue.commands {
                    let _ = commands.send(Command::HandBack(delivery));
                }
            }
        }
    }
}
