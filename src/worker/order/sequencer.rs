//! A sequencer's work, from its first delivery to the end of its connection or its lease.
//!
//! A message gets its place, is copied to where `held` says, and is acked once Redis has noted that. So
//! a place that Redis has in a queue always has a message there, and a crash at worst makes a copy.

mod copies;
mod steps;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rustc_hash::FxHashMap;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

use super::context::SequencerContext;
use super::debounced_messages::DebouncedMessages;
use super::held_messages::{Action, HeldMessages, TICK, Ticket, Time};
use super::message_summary::{self, MessageSummary};
use crate::broker::{AckWatcher, BrokerError, Delivery, QueueCounts, SequencerConsumers};
use crate::decode::MAX_QUICK_BODY;
use crate::job::{Place, SequencerSource};
use crate::store::{
    LeaseReply, MessageMove, Receipt, ReceiptRelease, Step, StepReply, StoreError, TurnNotices,
};
use crate::worker::event::JobEvent;
use crate::worker::prepare::decoding::{DecodedMessage, decode_any_body};
use crate::worker::receipts;
use copies::{Outbox, PublishFailure};

/// The most messages of one step or one publish.
const MAX_TOGETHER: usize = 256;
/// The job after one that was this quick runs in this replica, as the way through the broker would take
/// longer than the job. So few do that the other replicas still get their share.
const QUICK_JOB: Duration = Duration::from_millis(25);
const MAX_LENT: usize = 16;
/// How long a job is held unacked from the producers' queue, and after how many deliveries not at all.
const MAX_HOLD: Duration = Duration::from_secs(30);
const WORN_AFTER: u32 = 3;
/// Buffered deliveries never make the task wait, and reading a window of them would hold up renewals and heartbeats.
const YIELD_AFTER: u64 = 16;
/// How long a drain waits for the messages that are on their way out.
const TO_FINISH: Duration = Duration::from_millis(400);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub(super) enum SequencerError {
    #[error("this replica is not the sequencer any more")]
    Deposed,
    #[error("the sequencer needs other windows for bodies of this size")]
    WindowChanged,
    #[error(transparent)]
    Broker(#[from] BrokerError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

struct SequencedMessage {
    delivery: Arc<Delivery>,
    source: SequencerSource,
    summary: MessageSummary,
    /// This is kept in case the job runs in this replica, which then need not decode it again.
    decoded: Option<Box<DecodedMessage>>,
    /// Its place is ours, or of an earlier epoch, so Redis need not know it.
    is_new: bool,
    /// Those of its stand-in, if the job has run in this replica.
    watchers: Vec<AckWatcher>,
    receipt: Option<Receipt>,
    /// A publish of its copy has failed, and may have reached the broker all the same.
    may_be_sent_twice: bool,
}

/// What the sequencer has been waiting for, apart from Redis.
enum FinishedTask {
    /// The copies for one outbox. There is a `failure` if any of them has failed.
    Published {
        to: Option<SequencerSource>,
        confirmed: Vec<Ticket>,
        failed: Vec<Ticket>,
        failure: Option<PublishFailure>,
    },
    /// Nothing was published, as a redelivery has taken the place of one of the deliveries.
    Taken,
    /// The dispatcher has acked the stand-in, which had these watchers, or has handed it back.
    Lent { ticket: Ticket, watchers: Option<Vec<AckWatcher>> },
    /// With the `unread` for which all of the source is to be read.
    Counted(SequencerSource, Result<QueueCounts, BrokerError>, Option<u64>),
}

/// What has yet to be told to Redis, or is being told.
#[derive(Default)]
struct PendingUpdates {
    entries: VecDeque<Ticket>,
    moves: Vec<(Ticket, MessageMove)>,
    lost: Vec<(Place, SequencerSource)>,
    surveys: bool,
}

pub(super) struct Sequencer<'a> {
    context: &'a SequencerContext,
    began: Instant,
    held: HeldMessages,
    /// Otherwise the queue has a sequencer only for `debounce`, and its jobs get no places.
    is_ordered: bool,
    debounce: DebouncedMessages,
    jobs: FxHashMap<Ticket, SequencedMessage>,
    /// Its term, serial and last place.
    step: Step,
    epoch: Place,
    last_ticket: u64,
    /// By fingerprint, the places of the messages that are to be redelivered, the latest first.
    unclaimed: HashMap<String, Vec<Place>>,
    pending_updates: PendingUpdates,
    updates_in_call: PendingUpdates,
    call: Option<BoxFuture<'a, Result<StepReply, StoreError>>>,
    answered_at: Instant,
    halts: Option<u64>,
    /// Redis's `unread`, and how many sources have yet to be counted for it.
    unread: Option<(u64, usize)>,
    /// For the replicas, and then by source.
    outboxes: [Outbox; 4],
    pending: FuturesUnordered<BoxFuture<'a, FinishedTask>>,
    /// How many jobs count as unsettled, as their copies are not confirmed.
    blocked: usize,
    lent: usize,
    counting: usize,
}

fn outbox_of(to: Option<SequencerSource>) -> usize {
    to.map_or(0, |source| 1 + source as usize)
}

impl<'a> Sequencer<'a> {
    /// `windows` are by source. With `follows_dead_node`, an earlier sequencer's node is down.
    pub fn new(
        context: &'a SequencerContext,
        mut lead: LeaseReply,
        windows: [usize; 3],
        follows_dead_node: bool,
    ) -> Self {
        let (mut held, mut unclaimed) = (HeldMessages::new(windows), HashMap::<_, Vec<_>>::new());
        lead.unsent.sort_unstable();
        for (place, fingerprint) in lead.unsent.into_iter().rev() {
            unclaimed.entry(fingerprint).or_default().push(place);
        }
        if unclaimed.is_empty() {
            held.end_redeliveries(Time::ZERO);
        }
        if follows_dead_node {
            held.expect_late_redeliveries();
        }
        Self {
            context,
            began: Instant::now(),
            held,
            is_ordered: context.shared.config().queues[context.name()].ordered,
            debounce: DebouncedMessages::new(lead.term, lead.is_first_term),
            jobs: FxHashMap::default(),
            step: Step { term: lead.term, last: lead.last, ..Step::default() },
            epoch: lead.summary.epoch.unwrap_or(0),
            last_ticket: 0,
            unclaimed,
            pending_updates: PendingUpdates::default(),
            updates_in_call: PendingUpdates::default(),
            call: None,
            answered_at: Instant::now(),
            halts: None,
            unread: None,
            outboxes: Default::default(),
            pending: FuturesUnordered::new(),
            blocked: 0,
            lent: 0,
            counting: 0,
        }
    }

    fn now(&self) -> Time {
        self.began.elapsed()
    }

    /// Ends without an error when the worker drains.
    pub async fn run(
        &mut self,
        sources: &mut SequencerConsumers,
        turns: &mut TurnNotices,
    ) -> Result<(), SequencerError> {
        let mut ticker = interval(TICK);
        ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut drained = std::pin::pin!(self.context.shared.draining.cancelled());
        let mut received = 0_u64;
        loop {
            if self.must_change_a_window(sources) {
                return self.finish(sources).await.and(Err(SequencerError::WindowChanged));
            }
            let has_room = self.has_room_for_bodies(sources);
            if !has_room {
                self.held.make_room_for_bodies();
            }
            self.held.decide().into_iter().for_each(|(job, action)| self.carry_out(job, action));
            self.start_publishes();
            self.start_call();
            tokio::select! {
                biased;
                () = &mut drained => return self.finish(sources).await,
                () = self.debounce.failure() => return Err(SequencerError::Deposed),
                _ = ticker.tick() => self.tick(sources)?,
                Some(stepped) = OptionFuture::from(self.call.as_mut()) => self.on_step_answer(stepped, sources)?,
                Some((place, after)) = turns.next() => {
                    if place == 0 {
                        self.pending_updates.surveys = true;
                    } else if turns.are_final() {
                        self.held.give_turn(place, Some(after), self.now());
                    } else {
                        self.pending_updates.entries.extend(self.held.waiting(Some(place)));
                    }
                }
                Some(finished) = self.pending.next() => self.on_task_finished(finished)?,
                delivered = sources.next(), if has_room => {
                    let (source, delivery) = delivered?;
                    self.receive(source, delivery).await?;
                    received += 1;
                    if received.is_multiple_of(YIELD_AFTER) {
                        tokio::task::yield_now().await;
                    }
                }
            }
        }
    }

    fn must_change_a_window(&self, sources: &SequencerConsumers) -> bool {
        let windows = self.context.windows.lock();
        SequencerSource::ALL.into_iter().any(|source| {
            let window = self.held.window(source);
            // A new term would start a pass over the waiting jobs again, and might never end it.
            let may_change = windows.of(source) < window || !self.is_reading_through();
            may_change && windows.must_change(source, window, sources.held_bytes(source))
        })
    }

    fn is_reading_through(&self) -> bool {
        self.unread.is_some() || self.held.is_reading_through()
    }

    /// The sources share a connection, so none is read while the producers' queue has used up its bytes.
    fn has_room_for_bodies(&self, sources: &SequencerConsumers) -> bool {
        sources.held_bytes(SequencerSource::Queue)
            <= self.context.windows.lock().budget_of(SequencerSource::Queue)
    }

    /// Lets the copies that are under way be confirmed and their messages acked, so that none runs twice.
    async fn finish(&mut self, sources: &mut SequencerConsumers) -> Result<(), SequencerError> {
        let deadline = Instant::now() + TO_FINISH;
        loop {
            self.pending_updates = PendingUpdates {
                moves: std::mem::take(&mut self.pending_updates.moves),
                ..PendingUpdates::default()
            };
            self.start_call();
            tokio::select! {
                () = sleep_until(deadline), if self.call.is_some() || !self.pending.is_empty() => break,
                Some(stepped) = OptionFuture::from(self.call.as_mut()) => self.on_step_answer(stepped, sources)?,
                Some(finished) = self.pending.next() => self.on_task_finished(finished)?,
                else => break,
            }
        }
        Ok(())
    }

    fn tick(&mut self, sources: &SequencerConsumers) -> Result<(), SequencerError> {
        sources.check_open()?;
        self.context
            .status()
            .set_held_bytes(SequencerSource::ALL.map(|it| sources.held_bytes(it)).iter().sum());
        self.report_blocked_copies();
        self.held.tick(self.now());
        self.pending_updates.surveys = true;
        // The answer to a count would wait behind the bodies that are not being read.
        if self.counting == 0 && self.has_room_for_bodies(sources) {
            let wanted =
                SequencerSource::ALL.into_iter().filter(|&source| self.held.wants_count(source));
            wanted.collect::<Vec<_>>().into_iter().for_each(|it| self.count(sources, it, None));
        }
        Ok(())
    }

    fn count(
        &mut self,
        sources: &SequencerConsumers,
        source: SequencerSource,
        unread: Option<u64>,
    ) {
        self.counting += 1;
        let counting = sources.count(source);
        self.pending
            .push(counting.map(move |it| FinishedTask::Counted(source, it, unread)).boxed());
    }

    async fn receive(
        &mut self,
        source: SequencerSource,
        mut delivery: Delivery,
    ) -> Result<(), SequencerError> {
        let SequencerContext { shared, queue, .. } = self.context;
        self.context.windows.lock().note_body(delivery.message().body.len());
        let decoded = decode_any_body(shared, *queue, &mut delivery).await;
        let (summary, mut leaves_at) = (message_summary::read(&delivery, &decoded), Time::MAX);
        let (place, is_new) = match (source, &summary) {
            (SequencerSource::Queue, None) => {
                tokio::spawn(message_summary::settle_without_place(
                    shared.clone(),
                    *queue,
                    delivery,
                    decoded,
                ));
                return Ok(());
            }
            // With a place, a job would hold back the later ones that are to supersede it.
            (SequencerSource::Queue, Some(MessageSummary { uncounted: Some(key), .. })) => {
                self.debounce.spawn(shared, *queue, key.clone(), delivery, decoded);
                return Ok(());
            }
            (SequencerSource::Queue, Some(summary)) => {
                self.context.warn_of_priority(&delivery);
                summary.expires.into_iter().for_each(|time| delivery.set_expiry(time));
                let is_worn = delivery.earlier_deliveries() >= WORN_AFTER;
                let hold = MAX_HOLD.min(*shared.config().amqp.ack_timeout / 4);
                leaves_at = self.now() + if is_worn { Duration::ZERO } else { hold };
                self.place_of(summary, delivery.is_redelivered())
            }
            _ => {
                let place = delivery.message().own_headers.place.unwrap_or(0);
                (place, place <= self.epoch)
            }
        };
        self.last_ticket += 1;
        let ticket = (place, self.last_ticket);
        let mut receipt = summary
            .as_ref()
            .and_then(|_| message_summary::open_receipt(shared, &decoded, &delivery));
        // The message is kept even after an error. If it were dropped before the connection closes, later
        // messages would pass it.
        let matched = match &mut receipt {
            Some(receipt) => {
                message_summary::match_redelivery(shared, receipt, &mut delivery).await
            }
            None => Ok(()),
        };
        let job = SequencedMessage {
            delivery: delivery.into(),
            source,
            summary: summary.unwrap_or_default(),
            decoded: Some(decoded.into()),
            is_new,
            watchers: Vec::new(),
            receipt: receipt.filter(|_| matched.is_ok()),
            may_be_sent_twice: false,
        };
        self.jobs.insert(ticket, job);
        if place == 0 {
            self.outboxes[0].tickets.push_back(ticket);
        } else {
            self.held.take(ticket, source, leaves_at);
            self.pending_updates.entries.push_back(ticket);
        }
        matched.map_err(SequencerError::from)
    }

    /// The place that a message of the producers' queue had, or else a new one; 0 if it needs none.
    fn place_of(&mut self, summary: &MessageSummary, is_redelivered: bool) -> (Place, bool) {
        if summary.keys.is_empty() || !self.is_ordered {
            return (0, false);
        }
        if self.held.expects_redeliveries() {
            if let Some(place) = self.unclaimed.get_mut(&summary.fingerprint).and_then(Vec::pop) {
                return (place, false);
            }
            if !is_redelivered {
                self.held.end_redeliveries(self.now());
            }
        }
        self.step.last += 1;
        (self.step.last, true)
    }

    fn carry_out(&mut self, ticket: Ticket, action: Action) {
        let Some(job) = self.jobs.get_mut(&ticket) else { return };
        // If we stop before it is acked, it runs again. A redelivered one may be what crashed us.
        let may_lend = job.summary.is_remembered
            && !job.delivery.is_redelivered()
            && job.summary.inflated_bytes <= MAX_QUICK_BODY;
        match action {
            Action::Run { after: Some(after) }
                if after < QUICK_JOB && may_lend && self.lent < MAX_LENT =>
            {
                let (delivery, settling) = job.delivery.local_delivery(ticket.0);
                let (queue, bytes) = (self.context.queue, job.summary.inflated_bytes);
                self.context.events.send(JobEvent::Delivered {
                    queue,
                    delivery,
                    bytes,
                    decoded: job.decoded.take(),
                });
                self.lent += 1;
                let finished = move |watchers| FinishedTask::Lent { ticket, watchers };
                self.pending.push(settling.map(finished).boxed());
            }
            Action::Run { .. } => self.outboxes[0].tickets.push_back(ticket),
            Action::Move(to) => self.outboxes[outbox_of(Some(to))].tickets.push_back(ticket),
            Action::Drop => self.ack(ticket),
        }
    }

    fn ack(&mut self, ticket: Ticket) {
        self.held.release(ticket);
        if let Some(job) = self.jobs.remove(&ticket)
            && let Some(mut delivery) = Arc::into_inner(job.delivery)
        {
            delivery.add_watchers(job.watchers);
            let release = if job.may_be_sent_twice {
                ReceiptRelease::Keep
            } else {
                ReceiptRelease::Sent { follow_ups: Vec::new() }
            };
            receipts::ack(delivery, job.receipt, release);
        }
    }

    fn on_task_finished(&mut self, finished: FinishedTask) -> Result<(), SequencerError> {
        match finished {
            FinishedTask::Published { to, confirmed, failed, failure } => {
                for ticket in
                    failed.iter().filter(|_| failure.as_ref().is_some_and(|it| it.leaves_doubt))
                {
                    self.jobs.entry(*ticket).and_modify(|job| job.may_be_sent_twice = true);
                }
                self.outboxes[outbox_of(to)].note_end(confirmed.len(), failed, failure);
                to.into_iter().for_each(|source| self.held.note_arrival(source));
                confirmed.into_iter().for_each(|ticket| self.note_sent(ticket, to));
            }
            // Only the end of the connection hands a delivery back in its order.
            FinishedTask::Taken => return Err(SequencerError::Deposed),
            FinishedTask::Lent { ticket, watchers } => {
                self.lent -= 1;
                if let Some(watchers) = watchers {
                    self.jobs.entry(ticket).and_modify(|job| job.watchers = watchers);
                    self.note_sent(ticket, None);
                } else {
                    self.outboxes[0].tickets.push_back(ticket);
                }
            }
            FinishedTask::Counted(source, counts, unread) => {
                self.counting -= 1;
                match self.unread.as_mut().filter(|(current, _)| Some(*current) == unread) {
                    Some((_, uncounted)) => {
                        *uncounted -= 1;
                        self.held.read_through(source, counts?.ready);
                    }
                    None => self.held.count(source, counts?, self.now()),
                }
            }
        }
        Ok(())
    }

    fn note_sent(&mut self, ticket: Ticket, to: Option<SequencerSource>) {
        match self.jobs.get(&ticket) {
            Some(job) if ticket.0 > 0 => self
                .pending_updates
                .moves
                .push((ticket, MessageMove { place: ticket.0, from: job.source, to })),
            _ => self.ack(ticket),
        }
    }
}

impl Drop for Sequencer<'_> {
    fn drop(&mut self) {
        self.set_blocked(0);
        self.context.status().set_held_bytes(0);
    }
}
