//! The dispatcher's loop: take in what has happened, and carry out what admission makes of it.

use std::future::poll_fn;
use std::task::Poll;
use std::time::UNIX_EPOCH;

use futures_util::StreamExt;
use futures_util::future::OptionFuture;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{MissedTickBehavior, interval};
use tracing::{info, warn};

use super::confirmations::next_change;
use super::state::{Dispatcher, Queue, admission_settings};
use crate::admission::{Action, JobId, TICK};
use crate::store::LockClient;
use crate::worker::event::{Command, Event};
use crate::worker::fate::{Fate, Interruption};
use crate::worker::received::Prepared;

/// Redis is attended to after at most so many events.
const MAX_EVENTS: usize = 128;
/// This much news takes longer to act on than a call to Redis takes to send.
const MUCH_NEWS: usize = 16;
/// The replica's report is brought up to date at every so many ticks.
const TICKS_TO_A_REPORT: u64 = 4;

/// Cancel safe.
fn next_prepared(queues: &mut [Queue]) -> impl Future<Output = (JobId, Prepared)> {
    poll_fn(|context| {
        let mut polled = queues.iter_mut().map(|queue| queue.preparing.poll_next_unpin(context));
        let prepared =
            polled.find_map(|poll| if let Poll::Ready(prepared) = poll { prepared } else { None });
        prepared.map_or(Poll::Pending, Poll::Ready)
    })
}

impl Dispatcher {
    /// Ends when the worker has drained. The requests that it returns have releases left to send.
    pub async fn run(mut self, mut inbox: UnboundedReceiver<Event>) -> Option<LockClient> {
        let mut ticker = interval(TICK);
        ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut events, mut ticks) = (Vec::new(), 0_u64);
        while !(self.is_draining && self.admission.is_empty()) {
            let (mut news, mut prepared, mut is_tick) = (Vec::new(), None, false);
            tokio::select! {
                biased;
                Some(heard) = OptionFuture::from(self.requests.as_mut().map(LockClient::next)) => news = heard,
                _ = ticker.tick() => is_tick = true,
                () = next_change(self.durability.as_mut()), if !self.unconfirmed.is_empty() => {}
                next = next_prepared(&mut self.queues) => prepared = Some(next),
                _ = inbox.recv_many(&mut events, MAX_EVENTS) => {}
            }
            if let Some(requests) = self.requests.as_mut().filter(|_| news.len() >= MUCH_NEWS) {
                requests.send_now().await;
            }
            self.read_clock();
            // After a freeze, this is how no job starts on a lease that has ended.
            news.extend(
                self.requests
                    .as_mut()
                    .map(|requests| requests.take_events(self.now))
                    .unwrap_or_default(),
            );
            for (group, news) in news {
                self.hear(group, news);
            }
            if let Some((id, prepared)) = prepared {
                self.admit(id, prepared);
            }
            events.drain(..).for_each(|event| self.handle(event));
            if is_tick {
                ticks += 1;
                self.tick(ticks);
            }
            self.carry_out_decisions();
        }
        self.requests
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Delivered { queue, delivery, bytes } => self.receive(queue, delivery, bytes),
            Event::HandedBack { queue } => self.admission.handed_back(queue),
            Event::Counted { queue, has_others } => self.admission.set_shared(queue, has_others),
            Event::Reassessed { job, prepared } => self.admit(job, *prepared),
            Event::BatchEnded { first, ending } => self.end_batch(first, ending),
            Event::Ended { job, ending, verdict } => self.end_run(job, ending, verdict),
            Event::Settled { job } => self.admission.settled(job),
            Event::HeldUp { job } => self.admission.set_aside(job),
            Event::Connected { queue, commands, has_fixed_window } => {
                self.queues[queue].has_fixed_window = has_fixed_window;
                self.queues[queue].commands = Some(commands);
                self.admission.handed_back(queue);
                self.update_queues();
            }
            Event::Disconnected { queue } => self.lose_connection(queue),
            Event::Ordered(orders) => {
                self.orders = Some(orders);
                self.check_handlers();
                self.check_redis();
                self.update_queues();
                self.cancel_jobs();
                self.stop_cancelled_batches();
            }
            Event::Asked(subject, asker) => drop(asker.send(self.answer(&subject))),
            Event::Reconfigured => {
                self.admission.tune(&admission_settings(&self.shared, &self.shared.config()))
            }
            Event::WitnessChanged => self.check_handlers(),
            Event::DeliveriesConfirmed { has_receipts } => self.end_outage(has_receipts),
            Event::Drain => {
                info!(running = self.runs.len(), "draining");
                self.is_draining = true;
                self.update_queues();
            }
            Event::Halt => {
                warn!(
                    running = self.runs.len(),
                    "the drain is over; stopping the jobs that still run and handing them back"
                );
                self.runs
                    .values_mut()
                    .for_each(|(run, _)| run.interrupt(Interruption::Drain, self.now, None));
            }
        }
    }

    fn tick(&mut self, ticks: u64) {
        self.runs.values_mut().for_each(|(run, _)| run.enforce_timeout(self.now));
        self.check_handlers();
        self.check_redis();
        self.set_unconfirmed_aside();
        self.admission.tick();
        if ticks.is_multiple_of(TICKS_TO_A_REPORT) {
            self.note_activity();
        }
    }

    /// Carrying one out can be news to admission, so this goes on until it has nothing to add.
    fn carry_out_decisions(&mut self) {
        loop {
            self.settle_confirmed();
            let actions = self.admission.decide();
            if actions.is_empty() {
                break;
            }
            actions.into_iter().for_each(|action| self.carry_out(action));
        }
        self.send_returns();
        self.set_gauges();
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Ask { group, job, keeps } => self.ask(group, job, keeps),
            Action::Extend { group, jobs } => self.extend(group, jobs),
            Action::Start { job, group, lock_wait } => self.start(job, group, lock_wait),
            Action::StartBatch { jobs, group, lock_wait } => {
                self.start_batch(jobs, group, lock_wait)
            }
            Action::Commit { group, jobs, except } => self.commit(group, jobs, except),
            Action::Release { group } => self.end_group(group, false),
            Action::Abandon { group } => self.end_group(group, true),
            Action::Settle { job: id } => {
                let Some(job) = self.remove(id) else { return };
                let fate = match job.fate {
                    Some(Fate::Done(outputs)) if job.was_done_before => Fate::Duplicate(outputs),
                    fate => fate.unwrap_or(Fate::Requeued),
                };
                self.settle_with(id, job.received, fate, job.turn);
            }
            Action::Defer { job: id, delay, since } => {
                let Some(job) = self.remove(id) else { return };
                self.settle(
                    id,
                    job.received,
                    Fate::Deferred { delay, waiting_since: Some(UNIX_EPOCH + since) },
                );
            }
            Action::HandBack { job } => self.hand_back(job),
            Action::Resize { queue, window } => {
                self.queues[queue]
                    .commands
                    .iter()
                    .for_each(|commands| drop(commands.send(Command::Resize(window))));
            }
        }
    }
}
