//! The sequencer's loop for one term, from its first delivery to the end of its connection or its lease.
//!
//! Each message gets a place, is copied to the queue that `HeldMessages` chooses, and is acked once Redis
//! has noted the move. So if Redis says that a place's message is in a queue, it is there, and a crash at
//! worst makes a second copy.
//!
//! A *survey* asks Redis which places have their turn, as its notices of that can be lost. An *outbox* has the messages
//! whose copies are to go to one queue.
//!
//! `receiving` finds a delivery's place, `steps` calls Redis, `forwarding` sends a message on, and `copies` publishes.
//! `overflow` opens the overflow queues.

mod copies;
mod forwarding;
mod overflow;
mod receiving;
mod steps;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rustc_hash::FxHashMap;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

use super::context::SequencerContext;
use super::debounced_messages::DebouncedMessages;
use super::held_messages::{HeldMessages, MessageId, TICK, Time};
use super::message_summary::MessageSummary;
use crate::broker::{AckWatcher, BrokerError, Consumer, Delivery, QueueCounts, SequencerConsumers};
use crate::job::{Place, SequencerSource};
use crate::store::{
    LeaseReply, MessageMove, Receipt, Step, StepReply, StoreError, TurnNotice, TurnNotices,
};
use crate::worker::prepare::decoding::DecodedMessage;
use crate::worker::series::SeriesId;
use crate::worker::series::forming::SeriesForming;
use copies::{EndedPublish, Outbox};
use receiving::AwaitedPlaces;

/// The most messages of one step or one publish.
const MAX_MESSAGES_PER_CALL: usize = 256;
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
    /// Redis keeps a lineage id with each place, for its message's redelivery. This message may have taken the id of
    /// any of these places, whose messages equal it. Redis must forget their ids before this one is sent, or a
    /// redelivery that got the same id would pass for its duplicate.
    places_losing_lineage: Vec<Place>,
    /// This is kept in case the job runs in this replica, which then need not decode it again.
    decoded: Option<Box<DecodedMessage>>,
    /// Redis is to create the place if it is missing. Either this term has given the place out, or it is not above
    /// `Sequencer::last_dropped_place`, so that Redis has dropped it while its message was waiting or parked.
    is_new: bool,
    /// The callbacks that wait for the ack of the job's local delivery, once that is acked. They move to the real ack.
    local_watchers: Option<Vec<AckWatcher>>,
    /// A local delivery of the job has ended with no ack. Whatever caused that, such as a pause, could do so again and
    /// again, so only a job that ends just before it brings about another.
    has_come_back: bool,
    receipt: Option<Receipt>,
    /// A publish of the message's copy has failed, and may have reached the broker all the same.
    may_be_sent_twice: bool,
}

/// The result of something that the sequencer has been waiting for, other than a step.
enum FinishedTask {
    Published(EndedPublish),
    /// Nothing was published, as a redelivery has taken over the receipt of one of the deliveries.
    ReceiptTakenOver,
    /// The dispatcher has acked a local delivery that had these watchers, or with `None` has handed it
    /// back.
    LocalDeliveryEnded {
        id: MessageId,
        series: SeriesId,
        watchers: Option<Vec<AckWatcher>>,
    },
    /// The broker has counted a source's messages, perhaps for the `Reread` with this id.
    Counted {
        source: SequencerSource,
        counts: Result<QueueCounts, BrokerError>,
        for_reread: Option<u64>,
    },
}

/// Redis may lack the places of waiting and parked messages, and has asked for them all to be read again. Each of
/// their queues is counted, and then that many of its messages are read and moved to its back.
struct Reread {
    /// Redis gives the id. It is sent back at the end, so that Redis clears this request and no newer one.
    id: u64,
    uncounted_sources: usize,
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
    /// Decides where each of `messages` goes, from its stage and from what is known of the sources.
    held: HeldMessages,
    /// This is false if the queue has a sequencer only for `debounce`. Its jobs then get no places.
    is_ordered: bool,
    debounce: DebouncedMessages,
    messages: FxHashMap<MessageId, SequencedMessage>,
    /// What carries over from step to step, such as the term, the last place and the serial, which numbers the steps so
    /// that a late one cannot run after its successor.
    step: Step,
    /// The last place from before Redis began the queue's places anew, and dropped all up to this one.
    last_dropped_place: Place,
    last_message_serial: u64,
    awaited_places: AwaitedPlaces,
    pending_updates: PendingUpdates,
    updates_in_call: PendingUpdates,
    call: Option<BoxFuture<'a, Result<StepReply, StoreError>>>,
    answered_at: Instant,
    /// Redis changes this value whenever a halt begins or ends.
    halts_version: Option<u64>,
    reread: Option<Reread>,
    /// The outbox of forwarded jobs, and then one for each source. `outbox_of` gives the index.
    outboxes: Vec<Outbox>,
    /// The overflow queue that is being opened. It yields the consumer with its window.
    opening: Option<BoxFuture<'static, (Result<Consumer, BrokerError>, usize)>>,
    /// How many overflow queues there should be.
    wanted_overflow_queues: usize,
    tasks: FuturesUnordered<BoxFuture<'a, FinishedTask>>,
    /// How many jobs the `unsettled` metric counts because their copies are held up.
    blocked_jobs: usize,
    series: SeriesForming<MessageId>,
    counts_under_way: usize,
}

/// The index of the outbox for a source, or with `None` of the outbox for the queue that the replicas
/// consume.
fn outbox_of(to: Option<SequencerSource>) -> usize {
    to.map_or(0, |source| 1 + source.index())
}

impl<'a> Sequencer<'a> {
    /// `windows` has the size for each source. `follows_dead_node` says that the RabbitMQ node of an
    /// earlier sequencer is down.
    pub fn new(
        context: &'a SequencerContext,
        lease_reply: LeaseReply,
        windows: &[usize],
        follows_dead_node: bool,
    ) -> Self {
        let mut held = HeldMessages::new(windows);
        // `unsent` has the places whose messages earlier sequencers left unacked, and which are to be redelivered.
        if lease_reply.unsent.is_empty() {
            held.stop_expecting_redeliveries(Time::ZERO);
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
            // A queue's epoch is named by the last place before it.
            last_dropped_place: lease_reply.summary.epoch.unwrap_or(0),
            last_message_serial: 0,
            awaited_places: AwaitedPlaces::new(lease_reply.unsent),
            pending_updates: PendingUpdates::default(),
            updates_in_call: PendingUpdates::default(),
            call: None,
            answered_at: Instant::now(),
            halts_version: None,
            reread: None,
            outboxes: (0..=windows.len()).map(|_| Outbox::default()).collect(),
            opening: None,
            wanted_overflow_queues: 0,
            tasks: FuturesUnordered::new(),
            blocked_jobs: 0,
            series: SeriesForming::new(),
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
            for (id, action) in self.held.decide() {
                self.carry_out(id, action);
            }
            self.extend_series();
            self.open_overflow_queue(consumers);
            self.start_publishes();
            self.start_call();
            tokio::select! {
                biased;
                () = &mut drained => return self.finish(consumers).await,
                () = self.debounce.failure() => return Err(SequencerError::Deposed),
                _ = ticker.tick() => self.tick(consumers)?,
                Some(reply) = OptionFuture::from(self.call.as_mut()) => self.on_step_answer(reply, consumers)?,
                Some(notice) = turns.next() => match notice {
                    TurnNotice::Turn { place, previous_job_took, is_confirmed: true } => {
                        self.held.give_turn(place, Some(previous_job_took), self.now());
                    }
                    TurnNotice::Turn { place, previous_job_took, is_confirmed: false } => {
                        let ids = self.held.note_unconfirmed_turn(place, previous_job_took);
                        self.pending_updates.status_requests.extend(ids);
                    }
                    TurnNotice::StepWanted => self.pending_updates.wants_survey = true,
                },
                Some(finished) = self.tasks.next() => self.on_task_finished(finished)?,
                Some((opened, window)) = OptionFuture::from(self.opening.as_mut()) => {
                    self.on_overflow_queue_opened(opened, window, consumers)
                }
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
        self.held.sources().any(|source| {
            let window = self.held.window(source);
            // A wider window needs a new term, which would restart a rotation, so that it might never end.
            let may_change = windows.of(source) < window || !self.is_rotating();
            may_change && windows.must_change(source, window, consumers.held_bytes(source))
        })
    }

    fn is_rotating(&self) -> bool {
        self.reread.is_some() || self.held.is_rotating()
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
        self.context
            .status()
            .set_held_bytes(self.held.sources().map(|source| consumers.held_bytes(source)).sum());
        self.report_blocked_copies();
        self.held.tick(self.now());
        self.pending_updates.wants_survey = true;
        // The answer to a count would wait behind the bodies that are not being read.
        if self.counts_under_way == 0 && self.has_room_for_bodies(consumers) {
            for source in self.held.sources() {
                if self.held.wants_count(source) {
                    self.count_messages(consumers, source, None);
                }
            }
        }
        Ok(())
    }

    fn count_messages(
        &mut self,
        consumers: &SequencerConsumers,
        source: SequencerSource,
        for_reread: Option<u64>,
    ) {
        self.counts_under_way += 1;
        if for_reread.is_none() {
            self.held.note_count_begun(source);
        }
        let counted = move |counts| FinishedTask::Counted { source, counts, for_reread };
        self.tasks.push(consumers.count(source).map(counted).boxed());
    }

    fn on_task_finished(&mut self, finished: FinishedTask) -> Result<(), SequencerError> {
        match finished {
            FinishedTask::Published(publish) => self.on_publish_ended(publish),
            // Only the end of the connection hands a delivery back in its order.
            FinishedTask::ReceiptTakenOver => return Err(SequencerError::Deposed),
            FinishedTask::LocalDeliveryEnded { id, series, watchers } => {
                self.on_local_delivery_ended(id, series, watchers)
            }
            FinishedTask::Counted { source, counts, for_reread } => {
                self.counts_under_way -= 1;
                match self.reread.as_mut().filter(|reread| Some(reread.id) == for_reread) {
                    Some(reread) => {
                        reread.uncounted_sources -= 1;
                        self.held.rotate_whole(source, counts?.ready);
                    }
                    None => self.held.on_counts(source, counts?, self.now()),
                }
            }
        }
        Ok(())
    }
}

impl Drop for Sequencer<'_> {
    fn drop(&mut self) {
        // A local job that still runs may yet commit, and its redelivery is then a duplicate. That redelivery would
        // void the commit if it found a delivery that has not ended.
        let receipts = self.messages.values().filter_map(|message| message.receipt.as_ref());
        receipts.filter(|receipt| receipt.has_twin()).for_each(Receipt::note_ended);
        self.set_blocked(0);
        self.context.status().set_held_bytes(0);
    }
}
