//! The sequencer's loop for one term, from its first delivery to the end of its connection or its lease.
//!
//! Each message gets a place, is copied to the queue that `HeldMessages` chooses, and is acked once Redis
//! has noted the move. So if Redis says that a place's message is in a queue, it is there, and a crash at
//! worst makes a second copy.
//!
//! A *source* is a queue that the sequencer reads: the producers' queue, the waiting queue or the parked queue. A
//! *rotation* reaches jobs in the middle of a source by moving those before them to its back. A *step* is one call to
//! Redis, and a *survey* asks it which places have their turn, as notices can be lost. An *outbox* has the messages
//! whose copies are to go to one queue. A `MessageId` is a place and a message's number, and the place 0 means none.
//!
//! `steps` has `start_call` and `on_step_answer`, and `copies` has the methods that publish and report on the outboxes.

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
use super::held_messages::{Action, HeldMessages, MessageId, TICK, Time};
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
const MAX_MESSAGES_PER_CALL: usize = 256;
/// The job after one that was this quick gets a local delivery: it runs in this replica, as forwarding it
/// through the broker would take longer than the job.
const QUICK_JOB: Duration = Duration::from_millis(25);
/// The most local deliveries at once. They are so few that the other replicas still get their share.
const MAX_LOCAL_DELIVERIES: usize = 16;
/// How long a waiting job of the producers' queue is held unacked, before it is moved to the waiting queue.
const MAX_HOLD: Duration = Duration::from_secs(30);
/// A waiting job that has been delivered this often is moved at the next tick, as its delivery limit is
/// near.
const MAX_DELIVERIES_TO_HOLD: u32 = 3;
/// The task yields after this many deliveries. Buffered deliveries never make it wait, and reading a whole
/// window of them would hold up renewals and heartbeats.
const YIELD_AFTER: u64 = 16;
/// How long the end of a term waits for the publishes and the step that are under way.
const FINISH_TIMEOUT: Duration = Duration::from_millis(400);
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

/// A message that the sequencer has received and not yet acked.
struct SequencedMessage {
    delivery: Arc<Delivery>,
    source: SequencerSource,
    summary: MessageSummary,
    /// This is kept in case the job runs in this replica, which then need not decode it again.
    decoded: Option<Box<DecodedMessage>>,
    /// Redis is to create the place if it is missing. Either this term has given the place out, or it is not above
    /// `Sequencer::epoch`, so that Redis has dropped it while its message was waiting or parked.
    is_new: bool,
    /// The callbacks that wait for the ack of the job's local delivery, if it had one. They move to the real ack.
    watchers: Vec<AckWatcher>,
    receipt: Option<Receipt>,
    /// A publish of the message's copy has failed, and may have reached the broker all the same.
    may_be_sent_twice: bool,
}

/// The result of something that the sequencer has been waiting for, other than a step.
enum FinishedTask {
    /// A publish from one outbox has ended. There is a `failure` if any of its copies has failed.
    Published {
        to: Option<SequencerSource>,
        confirmed: Vec<MessageId>,
        failed: Vec<MessageId>,
        failure: Option<PublishFailure>,
    },
    /// Nothing was published, as a redelivery has taken over the receipt of one of the deliveries.
    ReceiptTakenOver,
    /// The dispatcher has acked a local delivery that had these watchers, or with `None` has handed it
    /// back.
    LocalDeliveryEnded { id: MessageId, watchers: Option<Vec<AckWatcher>> },
    /// The broker has counted a source's messages. The last field is the `StepReply::unread` that the count
    /// was made for, if any.
    Counted(SequencerSource, Result<QueueCounts, BrokerError>, Option<u64>),
}

/// What the sequencer has yet to tell Redis, or is telling it in the current step.
#[derive(Default)]
struct PendingUpdates {
    /// The messages for whose places Redis is to give a status.
    status_requests: VecDeque<MessageId>,
    moves: Vec<(MessageId, MessageMove)>,
    /// The places whose messages are not in the source that should have them.
    lost: Vec<(Place, SequencerSource)>,
    wants_survey: bool,
}

pub(super) struct Sequencer<'a> {
    context: &'a SequencerContext,
    began: Instant,
    held: HeldMessages,
    /// This is false if the queue has a sequencer only for `debounce`. Its jobs then get no places.
    is_ordered: bool,
    debounce: DebouncedMessages,
    messages: FxHashMap<MessageId, SequencedMessage>,
    /// What carries over from step to step, such as the term, the last place and the serial, which numbers the steps so
    /// that a late one cannot run after its successor.
    step: Step,
    /// The last place from before Redis began the queue's places anew, and dropped all up to this one.
    epoch: Place,
    last_message_number: u64,
    /// The places of the messages that earlier sequencers left unacked, the latest first. They are found by
    /// fingerprint, a digest that is the same for each delivery of a message.
    awaited_places: HashMap<String, Vec<Place>>,
    pending_updates: PendingUpdates,
    updates_in_call: PendingUpdates,
    call: Option<BoxFuture<'a, Result<StepReply, StoreError>>>,
    answered_at: Instant,
    /// The latest `StepReply::halts`, which changes whenever a halt begins or ends.
    halts: Option<u64>,
    /// The latest `StepReply::unread`, which asks for all waiting and parked messages to be read, and how
    /// many of those two sources have yet to be counted for that.
    unread: Option<(u64, usize)>,
    /// The outbox of forwarded jobs, and then one for each source. `outbox_of` gives the index.
    outboxes: [Outbox; 4],
    tasks: FuturesUnordered<BoxFuture<'a, FinishedTask>>,
    /// How many jobs the `unsettled` metric counts because their copies are held up.
    blocked_jobs: usize,
    local_deliveries: usize,
    counts_under_way: usize,
}

/// The index of the outbox for a source, or with `None` of the outbox for the queue that the replicas
/// consume.
fn outbox_of(to: Option<SequencerSource>) -> usize {
    to.map_or(0, |source| 1 + source as usize)
}

impl<'a> Sequencer<'a> {
    /// `windows` has the size for each source. `follows_dead_node` says that the RabbitMQ node of an
    /// earlier sequencer is down.
    pub fn new(
        context: &'a SequencerContext,
        mut lease_reply: LeaseReply,
        windows: [usize; 3],
        follows_dead_node: bool,
    ) -> Self {
        let (mut held, mut awaited_places) =
            (HeldMessages::new(windows), HashMap::<_, Vec<_>>::new());
        lease_reply.unsent.sort_unstable();
        for (place, fingerprint) in lease_reply.unsent.into_iter().rev() {
            awaited_places.entry(fingerprint).or_default().push(place);
        }
        if awaited_places.is_empty() {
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
            debounce: DebouncedMessages::new(lease_reply.term, lease_reply.is_first_term),
            messages: FxHashMap::default(),
            step: Step { term: lease_reply.term, last: lease_reply.last, ..Step::default() },
            epoch: lease_reply.summary.epoch.unwrap_or(0),
            last_message_number: 0,
            awaited_places,
            pending_updates: PendingUpdates::default(),
            updates_in_call: PendingUpdates::default(),
            call: None,
            answered_at: Instant::now(),
            halts: None,
            unread: None,
            outboxes: Default::default(),
            tasks: FuturesUnordered::new(),
            blocked_jobs: 0,
            local_deliveries: 0,
            counts_under_way: 0,
        }
    }

    fn now(&self) -> Time {
        self.began.elapsed()
    }

    /// Runs the term. This ends without an error only when the worker drains.
    pub async fn run(
        &mut self,
        consumers: &mut SequencerConsumers,
        turns: &mut TurnNotices,
    ) -> Result<(), SequencerError> {
        let mut ticker = interval(TICK);
        ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut drained = std::pin::pin!(self.context.shared.draining.cancelled());
        let mut received = 0_u64;
        loop {
            if self.must_change_a_window(consumers) {
                return self.finish(consumers).await.and(Err(SequencerError::WindowChanged));
            }
            let has_room = self.has_room_for_bodies(consumers);
            if !has_room {
                self.held.make_room_for_bodies();
            }
            self.held.decide().into_iter().for_each(|(id, action)| self.carry_out(id, action));
            self.start_publishes();
            self.start_call();
            tokio::select! {
                biased;
                () = &mut drained => return self.finish(consumers).await,
                () = self.debounce.failure() => return Err(SequencerError::Deposed),
                _ = ticker.tick() => self.tick(consumers)?,
                Some(reply) = OptionFuture::from(self.call.as_mut()) => self.on_step_answer(reply, consumers)?,
                // A notice of the place 0 says that a step would give more places their turn. A notice is not final
                // if Redis has replicas, as they may lack the commit that it tells of. A step then asks again.
                // `after` is how long the job before this place held its keys.
                Some((place, after)) = turns.next() => {
                    if place == 0 {
                        self.pending_updates.wants_survey = true;
                    } else if turns.are_final() {
                        self.held.give_turn(place, Some(after), self.now());
                    } else {
                        self.pending_updates.status_requests.extend(self.held.waiting(Some(place)));
                    }
                }
                Some(finished) = self.tasks.next() => self.on_task_finished(finished)?,
                delivered = consumers.next(), if has_room => {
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

    /// Windows follow the size of the bodies, so that what is held fits a budget of bytes. A change ends the term.
    fn must_change_a_window(&self, consumers: &SequencerConsumers) -> bool {
        let windows = self.context.windows.lock();
        SequencerSource::ALL.into_iter().any(|source| {
            let window = self.held.window(source);
            // A wider window needs a new term, which would restart a rotation, so that it might never end.
            let may_change = windows.of(source) < window || !self.is_rotating();
            may_change && windows.must_change(source, window, consumers.held_bytes(source))
        })
    }

    fn is_rotating(&self) -> bool {
        self.unread.is_some() || self.held.is_rotating()
    }

    /// The sources share a connection, so none is read while the producers' queue has used up its bytes.
    fn has_room_for_bodies(&self, consumers: &SequencerConsumers) -> bool {
        consumers.held_bytes(SequencerSource::Queue)
            <= self.context.windows.lock().budget_of(SequencerSource::Queue)
    }

    /// Lets the copies that are under way be confirmed and their messages acked, so that none runs twice.
    async fn finish(&mut self, consumers: &mut SequencerConsumers) -> Result<(), SequencerError> {
        let deadline = Instant::now() + FINISH_TIMEOUT;
        loop {
            self.pending_updates = PendingUpdates {
                moves: std::mem::take(&mut self.pending_updates.moves),
                ..PendingUpdates::default()
            };
            self.start_call();
            tokio::select! {
                () = sleep_until(deadline), if self.call.is_some() || !self.tasks.is_empty() => break,
                Some(reply) = OptionFuture::from(self.call.as_mut()) => self.on_step_answer(reply, consumers)?,
                Some(finished) = self.tasks.next() => self.on_task_finished(finished)?,
                else => break,
            }
        }
        Ok(())
    }

    fn tick(&mut self, consumers: &SequencerConsumers) -> Result<(), SequencerError> {
        consumers.check_open()?;
        self.context.status().set_held_bytes(
            SequencerSource::ALL.map(|source| consumers.held_bytes(source)).iter().sum(),
        );
        self.report_blocked_copies();
        self.held.tick(self.now());
        self.pending_updates.wants_survey = true;
        // The answer to a count would wait behind the bodies that are not being read.
        if self.counts_under_way == 0 && self.has_room_for_bodies(consumers) {
            let wanted =
                SequencerSource::ALL.into_iter().filter(|&source| self.held.wants_count(source));
            wanted
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|source| self.count(consumers, source, None));
        }
        Ok(())
    }

    fn count(
        &mut self,
        consumers: &SequencerConsumers,
        source: SequencerSource,
        unread: Option<u64>,
    ) {
        self.counts_under_way += 1;
        let counting = consumers.count(source);
        self.tasks.push(
            counting.map(move |counts| FinishedTask::Counted(source, counts, unread)).boxed(),
        );
    }

    async fn receive(
        &mut self,
        source: SequencerSource,
        mut delivery: Delivery,
    ) -> Result<(), SequencerError> {
        let SequencerContext { shared, queue, .. } = self.context;
        self.context.windows.lock().note_body(delivery.message().body.len());
        let decoded = decode_any_body(shared, *queue, &mut delivery).await;
        let summary = message_summary::read(&delivery, &decoded);
        let mut leaves_at = Time::MAX;
        let (place, is_new) = match (source, &summary) {
            // A message has no summary if it is no job, or is not due yet.
            (SequencerSource::Queue, None) => {
                tokio::spawn(message_summary::settle_without_place(
                    shared.clone(),
                    *queue,
                    delivery,
                    decoded,
                ));
                return Ok(());
            }
            // A debounced job is numbered first. With a place, it would hold back the later jobs that are
            // to supersede it.
            (SequencerSource::Queue, Some(MessageSummary { key_to_number: Some(key), .. })) => {
                self.debounce.spawn(shared, *queue, key.clone(), delivery, decoded);
                return Ok(());
            }
            (SequencerSource::Queue, Some(summary)) => {
                self.context.warn_of_priority(&delivery);
                if let Some(time) = summary.expires {
                    delivery.set_expiry(time);
                }
                let is_near_delivery_limit =
                    delivery.earlier_deliveries() >= MAX_DELIVERIES_TO_HOLD;
                // The hold ends well before the broker's timeout for an ack.
                let hold = MAX_HOLD.min(*shared.config().amqp.ack_timeout / 4);
                leaves_at = self.now() + if is_near_delivery_limit { Duration::ZERO } else { hold };
                self.place_of(summary, delivery.is_redelivered())
            }
            _ => {
                let place = delivery.message().own_headers.place.unwrap_or(0);
                (place, place <= self.epoch)
            }
        };
        self.last_message_number += 1;
        let id = (place, self.last_message_number);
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
        let message = SequencedMessage {
            delivery: delivery.into(),
            source,
            summary: summary.unwrap_or_default(),
            decoded: Some(decoded.into()),
            is_new,
            watchers: Vec::new(),
            receipt: receipt.filter(|_| matched.is_ok()),
            may_be_sent_twice: false,
        };
        self.messages.insert(id, message);
        if place == 0 {
            self.outboxes[outbox_of(None)].ids.push_back(id);
        } else {
            self.held.insert(id, source, leaves_at);
            self.pending_updates.status_requests.push_back(id);
        }
        matched.map_err(SequencerError::from)
    }

    /// Returns the place of a message from the producers' queue, and whether that place is new. A
    /// redelivery gets the place that it had, and a job that needs no place gets 0.
    fn place_of(&mut self, summary: &MessageSummary, is_redelivered: bool) -> (Place, bool) {
        if summary.keys.is_empty() || !self.is_ordered {
            return (0, false);
        }
        if self.held.expects_redeliveries() {
            if let Some(place) =
                self.awaited_places.get_mut(&summary.fingerprint).and_then(Vec::pop)
            {
                return (place, false);
            }
            if !is_redelivered {
                self.held.end_redeliveries(self.now());
            }
        }
        self.step.last += 1;
        (self.step.last, true)
    }

    fn carry_out(&mut self, id: MessageId, action: Action) {
        let Some(message) = self.messages.get_mut(&id) else { return };
        // A local delivery runs again if this replica stops before the ack, so its job must be remembered.
        // A redelivered message gets none, as it may be what crashed the last sequencer.
        let may_run_locally = message.summary.is_remembered
            && !message.delivery.is_redelivered()
            && message.summary.inflated_bytes <= MAX_QUICK_BODY;
        match action {
            Action::Forward { after: Some(after) }
                if after < QUICK_JOB
                    && may_run_locally
                    && self.local_deliveries < MAX_LOCAL_DELIVERIES =>
            {
                let (delivery, settling) = message.delivery.local_delivery(id.0);
                let (queue, bytes) = (self.context.queue, message.summary.inflated_bytes);
                self.context.events.send(JobEvent::Delivered {
                    queue,
                    delivery,
                    bytes,
                    decoded: message.decoded.take(),
                });
                self.local_deliveries += 1;
                let finished = move |watchers| FinishedTask::LocalDeliveryEnded { id, watchers };
                self.tasks.push(settling.map(finished).boxed());
            }
            Action::Forward { .. } => self.outboxes[outbox_of(None)].ids.push_back(id),
            Action::Move(to) => self.outboxes[outbox_of(Some(to))].ids.push_back(id),
            Action::Drop => self.ack(id),
        }
    }

    fn ack(&mut self, id: MessageId) {
        self.held.release(id);
        if let Some(message) = self.messages.remove(&id)
            && let Some(mut delivery) = Arc::into_inner(message.delivery)
        {
            delivery.add_watchers(message.watchers);
            // While a second copy may still come, the job's commit must stay known.
            let release = if message.may_be_sent_twice {
                ReceiptRelease::Keep
            } else {
                ReceiptRelease::Sent { follow_ups: Vec::new() }
            };
            receipts::ack(delivery, message.receipt, release);
        }
    }

    fn on_task_finished(&mut self, finished: FinishedTask) -> Result<(), SequencerError> {
        match finished {
            FinishedTask::Published { to, confirmed, failed, failure } => {
                if failure.as_ref().is_some_and(|failure| failure.may_have_published) {
                    for id in &failed {
                        self.messages
                            .entry(*id)
                            .and_modify(|message| message.may_be_sent_twice = true);
                    }
                }
                self.outboxes[outbox_of(to)].note_end(confirmed.len(), failed, failure);
                if let Some(source) = to {
                    self.held.note_arrival(source);
                }
                confirmed.into_iter().for_each(|id| self.note_sent(id, to));
            }
            // Only the end of the connection hands a delivery back in its order.
            FinishedTask::ReceiptTakenOver => return Err(SequencerError::Deposed),
            FinishedTask::LocalDeliveryEnded { id, watchers } => {
                self.local_deliveries -= 1;
                if let Some(watchers) = watchers {
                    self.messages.entry(id).and_modify(|message| message.watchers = watchers);
                    self.note_sent(id, None);
                } else {
                    self.outboxes[outbox_of(None)].ids.push_back(id);
                }
            }
            FinishedTask::Counted(source, counts, unread) => {
                self.counts_under_way -= 1;
                match self.unread.as_mut().filter(|(current, _)| Some(*current) == unread) {
                    Some((_, uncounted)) => {
                        *uncounted -= 1;
                        self.held.rotate_whole(source, counts?.ready);
                    }
                    None => self.held.on_counts(source, counts?, self.now()),
                }
            }
        }
        Ok(())
    }

    /// Queues a message's move for a step to tell Redis, after which the message is acked. One with no place is
    /// acked at once.
    fn note_sent(&mut self, id: MessageId, to: Option<SequencerSource>) {
        match self.messages.get(&id) {
            Some(message) if id.0 > 0 => self
                .pending_updates
                .moves
                .push((id, MessageMove { place: id.0, from: message.source, to })),
            _ => self.ack(id),
        }
    }
}

impl Drop for Sequencer<'_> {
    fn drop(&mut self) {
        self.set_blocked(0);
        self.context.status().set_held_bytes(0);
    }
}
