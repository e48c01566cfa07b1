//! The dispatcher's loop. Each turn takes in what has happened, and then carries out what admission
//! makes of it. Whatever concerns a single job goes to `advance`, in `path.rs`.

use std::future::{pending, poll_fn};
use std::task::Poll;

use futures_util::StreamExt;
use futures_util::future::OptionFuture;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};
use tracing::{error, info, warn};

use super::path::PathEvent;
use super::state::{Dispatcher, QueueState, admission_settings};
use super::table::MissingEntry;
use crate::admission::TICK;
use crate::store::{Durability, LockClient};
use crate::worker::event::{Event, JobEvent, ReplicaEvent};
use crate::worker::outcome::Interruption;

/// A turn takes at most this many events, so that Redis's answers and renewals do not wait for long.
const MAX_EVENTS: usize = 128;
/// With this many lock events waiting, the next call to Redis is sent first, so that Redis is not idle
/// while we handle them.
const MANY_LOCK_EVENTS: usize = 16;
/// The replica's report is brought up to date once in this many ticks.
const TICKS_PER_REPORT: u64 = 4;
/// New checkpoints are saved once in this many ticks, which is four times a second.
const TICKS_PER_SAVE: u64 = 10;

/// Resolves when the oldest of any queue's deliveries that are being decoded is ready. Cancel safe.
fn next_decoded(queues: &mut [QueueState]) -> impl Future<Output = JobEvent> {
    poll_fn(|context| {
        for queue in queues.iter_mut() {
            if let Poll::Ready(Some(event)) = queue.decoding.poll_next_unpin(context) {
                return Poll::Ready(event);
            }
        }
        Poll::Pending
    })
}

/// Resolves when Redis's replicas may have confirmed more writes. Cancel safe.
async fn next_confirmation(durability: Option<&mut watch::Receiver<Durability>>) {
    match durability {
        Some(durability) => drop(durability.changed().await),
        None => pending().await,
    }
}

/// Logs that a job, a group or some other thing that the dispatcher should have is missing. The other jobs go on
/// after such a bug, except in a debug build, where it must fail the tests.
fn report_bug(result: Result<(), MissingEntry>) {
    if let Err(missing) = &result {
        error!("a bug in leasehold may have stalled a job: {missing}");
    }
    debug_assert!(result.is_ok());
}

impl Dispatcher {
    /// Ends when the worker has drained. The lock client that it returns has releases left to send.
    pub async fn run(mut self, mut inbox: UnboundedReceiver<Event>) -> Option<LockClient> {
        let mut ticker = interval(TICK);
        ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut events, mut ticks) = (Vec::new(), 0_u64);
        while !(self.is_draining && self.admission.is_empty()) {
            let (mut lock_events, mut is_tick) = (Vec::new(), false);
            // `unreplicated` has the jobs that have ended, and wait for Redis's replicas before they are settled.
            tokio::select! {
                biased;
                Some(next) = OptionFuture::from(self.locks.as_mut().map(LockClient::next)) => lock_events = next,
                _ = ticker.tick() => is_tick = true,
                () = next_confirmation(self.durability.as_mut()), if !self.unreplicated.is_empty() => {}
                decoded = next_decoded(&mut self.queues) => events.push(decoded.into()),
                _ = inbox.recv_many(&mut events, MAX_EVENTS) => {}
            }
            if let Some(locks) = &mut self.locks
                && lock_events.len() >= MANY_LOCK_EVENTS
            {
                locks.send_now().await;
            }
            self.read_clock();
            // The process may have been frozen, and no job may start on a lease that has ended meanwhile.
            if let Some(locks) = &mut self.locks {
                lock_events.extend(locks.take_events(self.now));
            }
            for (group, event) in lock_events {
                report_bug(self.advance(PathEvent::Redis(group, event)));
            }
            for event in events.drain(..) {
                report_bug(match event {
                    Event::Job(event) => self.advance(PathEvent::Task(event)),
                    Event::Replica(event) => self.on_replica_event(event),
                });
            }
            if is_tick {
                ticks += 1;
                self.tick(ticks);
            }
            self.carry_out_decisions();
        }
        self.locks
    }

    fn on_replica_event(&mut self, event: ReplicaEvent) -> Result<(), MissingEntry> {
        match event {
            ReplicaEvent::Connected { queue, commands, connection } => {
                self.on_connected(queue, commands, connection)
            }
            ReplicaEvent::OverflowQueueOpened { queue, number, commands } => {
                self.on_overflow_queue_opened(queue, number, commands)
            }
            ReplicaEvent::OverflowQueueRefused { queue } => {
                self.admission.overflow_queue_refused(queue)
            }
            ReplicaEvent::Disconnected { queue } => self.on_disconnected(queue),
            ReplicaEvent::HandedBack(source) => self.admission.handed_back(source),
            ReplicaEvent::Counted { source, ready, has_others } => {
                self.on_counted(source, ready, has_others)
            }
            ReplicaEvent::ControlsChanged(controls) => {
                self.controls = Some(controls);
                self.update_startable_job_types();
                self.update_redis_status();
                self.update_queues();
                self.cancel_jobs()?;
            }
            ReplicaEvent::MonitorsChanged => {
                self.update_queues();
                self.cancel_jobs()?;
            }
            // The operator asks what this replica holds of a job or a lock.
            ReplicaEvent::Asked(subject, asker) => drop(asker.send(self.answer(&subject))),
            ReplicaEvent::Reconfigured => {
                self.admission
                    .set_settings(&admission_settings(&self.shared, &self.shared.config()));
            }
            ReplicaEvent::WitnessChanged => self.update_startable_job_types(),
            // After an outage, Redis counts as up only once it has our receipts, and we have checked which
            // deliveries can still be acked. Without `has_receipts`, Redis failed again during that check.
            ReplicaEvent::DeliveriesConfirmed { has_receipts } => self.end_outage(has_receipts),
            ReplicaEvent::Drain => {
                info!(running = self.calls.len(), "draining");
                self.is_draining = true;
                self.update_queues();
            }
            ReplicaEvent::DrainTimedOut => {
                warn!(
                    running = self.calls.len(),
                    "the drain is over; stopping the jobs that still run and handing them back"
                );
                for call in self.calls.values_mut() {
                    // With no deadline of its own, the handler gets the usual grace before it is killed.
                    call.handler.interrupt(Interruption::Drain, self.now, None);
                }
            }
        }
        Ok(())
    }

    fn tick(&mut self, ticks: u64) {
        for call in self.calls.values_mut() {
            call.handler.enforce_timeout(self.now);
        }
        self.update_startable_job_types();
        self.update_redis_status();
        self.hold_up_unreplicated();
        self.admission.tick();
        self.note_fast_types();
        self.series.tick();
        if ticks.is_multiple_of(TICKS_PER_SAVE) {
            report_bug(self.save_checkpoints());
        }
        if ticks.is_multiple_of(TICKS_PER_REPORT) {
            self.note_activity();
        }
    }

    /// Carrying out one decision can lead admission to more, so this goes on until it has none.
    fn carry_out_decisions(&mut self) {
        loop {
            self.settle_replicated();
            let for_series = self.series.take_actions();
            let has_series_moved = !for_series.is_empty();
            for action in for_series {
                report_bug(self.advance(PathEvent::Series(action)));
            }
            let actions = self.admission.decide();
            if actions.is_empty() && !has_series_moved {
                break;
            }
            for action in actions {
                report_bug(self.advance(PathEvent::Admission(action)));
            }
        }
        self.start_copies();
        self.send_hand_backs();
        self.set_gauges();
    }
}
