//! Consuming one *source*, which is a work queue or one of its overflow queues.
//!
//! A window that is narrowed or set to 0 leaves a *draining channel*. Deliveries that the replica hands back reach the
//! queue only when that channel closes, after its last job is settled. To *redistribute* those is to return them
//! sooner. `ReplicaEvent::HandedBack` says that the queue has them all again.

use std::convert::Infallible;
use std::iter::successors;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::debug;

use super::Intake;
use crate::admission::Source;
use crate::broker::{BrokerError, Consumer, QueueCounts};
use crate::config::Prefetch;
use crate::worker::event::{IntakeCommand, JobEvent, ReplicaEvent};
use crate::worker::prepare::decoding::held_size;

/// How often a connection that takes nothing is checked.
const CHECK_PERIOD: Duration = Duration::from_millis(250);
/// How often a work queue's messages and consumers are counted. Admission says when to count an overflow queue's.
const COUNT_PERIOD: Duration = Duration::from_millis(500);
/// A window with no `prefetch` is widened in steps that end at powers of two, from this one on. Each
/// step is a subscription, and replicas that have the same steps get equal shares of the jobs.
const FIRST_STEP: usize = 16;

/// The source's counts, with how many subscriptions the consumer had before the broker counted.
type Counting = Fuse<BoxFuture<'static, (Option<QueueCounts>, usize)>>;

fn count_after(pause: Duration, consumer: &Consumer) -> Counting {
    let (counting, subscriptions) = (consumer.count(), consumer.subscriptions());
    let counting = async move {
        sleep(pause).await;
        (counting.await.ok(), subscriptions)
    };
    counting.boxed().fuse()
}

pub(super) struct SourceIntake<'a> {
    intake: &'a Intake,
    source: Source,
    /// At the last count the source had consumers of other replicas. Until the first, it is taken to have none.
    has_others: bool,
    /// At the last count the source had messages that no replica held.
    has_backlog: bool,
    /// How many deliveries have come since the last count, and whether those before it were a burst.
    deliveries: usize,
    had_burst: bool,
}

impl<'a> SourceIntake<'a> {
    pub fn new(intake: &'a Intake, overflow: Option<usize>) -> Self {
        let source = Source { queue: intake.queue, overflow };
        Self {
            intake,
            source,
            has_others: false,
            has_backlog: false,
            deliveries: 0,
            had_burst: false,
        }
    }

    pub async fn consume(
        &mut self,
        consumer: &mut Consumer,
        commands: &mut mpsc::UnboundedReceiver<IntakeCommand>,
    ) -> Result<Infallible, BrokerError> {
        let (Intake { shared, events, .. }, source) = (self.intake, self.source);
        let mut check = interval(CHECK_PERIOD);
        check.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.choose_order_of_hand_backs(consumer);
        let mut counting = self.next_count(consumer);
        let mut handing_back = Fuse::<BoxFuture<()>>::terminated();
        loop {
            tokio::select! {
                biased;
                Some(command) = commands.recv() => match command {
                    IntakeCommand::Resize(size) => {
                        self.resize(consumer, size).await?;
                        if size == 0 {
                            handing_back = consumer.draining_channels().wait_until_handed_back().boxed().fuse();
                        }
                    }
                    IntakeCommand::HandBack(delivery) => drop(delivery),
                    IntakeCommand::Count => counting = count_after(Duration::ZERO, consumer),
                },
                () = &mut handing_back => events.send(ReplicaEvent::HandedBack(source)),
                _ = check.tick() => {
                    consumer.check_open()?;
                    self.redistribute_when_due(consumer);
                }
                delivery = consumer.next() => {
                    let delivery = delivery?;
                    self.deliveries += 1;
                    let bytes = held_size(shared, &delivery).await;
                    events.send(JobEvent::Delivered { queue: source.queue, delivery, bytes });
                }
                // A count comes after the deliveries before it, so that an empty queue has none still on their way.
                (counts, own_before) = &mut counting => {
                    self.on_counts(counts, own_before, consumer);
                    counting = self.next_count(consumer);
                }
            }
        }
    }

    fn next_count(&self, consumer: &Consumer) -> Counting {
        match self.source.overflow {
            None => count_after(COUNT_PERIOD, consumer),
            Some(_) => Fuse::terminated(),
        }
    }

    /// Acts on the broker's counts, which are `None` if the count has failed.
    fn on_counts(&mut self, counts: Option<QueueCounts>, own_before: usize, consumer: &Consumer) {
        // Zeros can be a real count only while this replica has no subscription.
        let counts = counts.filter(|counts| own_before == 0 || !counts.may_be_unanswered());
        if let Some(QueueCounts { ready, consumers }) = counts {
            // The broker counts each subscription as a consumer.
            let has_others = consumers as usize > own_before.max(consumer.subscriptions());
            let has_burst = 2 * std::mem::take(&mut self.deliveries) > consumer.window();
            let has_calmed = self.has_backlog && ready == 0 || self.had_burst && !has_burst;
            // Another replica may have set aside the jobs that have gone, or have left jobs aside as it stopped.
            if has_others && has_calmed || self.has_others && !has_others {
                self.intake.may_have_overflow.notify_one();
            }
            (self.has_others, self.has_backlog, self.had_burst) =
                (has_others, ready > 0, has_burst);
            self.choose_order_of_hand_backs(consumer);
        }
        let (source, has_others) = (self.source, self.has_others);
        let ready = counts.map(|counts| counts.ready);
        self.intake.events.send(ReplicaEvent::Counted { source, ready, has_others });
    }

    fn redistribute_when_due(&self, consumer: &Consumer) {
        // The deliveries of draining channels are not redistributed in a pause, as no replica would run them.
        let is_paused = self.intake.metrics.paused.get() == 1;
        if !is_paused && (self.has_others || consumer.window() > 0) {
            // They are due later if the queue has a backlog, as no replica is idle then.
            consumer.draining_channels().redistribute_when_due(self.has_backlog);
        }
    }

    /// Deliveries are handed back in their order only where that helps. Several replicas keep no order anyway, and on
    /// an ordered queue the places keep it.
    fn choose_order_of_hand_backs(&self, consumer: &Consumer) {
        let has_places = self.intake.shared.config().queues[self.intake.name()].ordered;
        consumer.draining_channels().set_keeps_order(!self.has_others && !has_places);
    }

    async fn resize(&self, consumer: &mut Consumer, size: usize) -> Result<(), BrokerError> {
        let (intake, queue) = (self.intake, self.intake.name());
        debug!(queue, overflow = self.source.overflow, prefetch = size, "resizing the window");
        let is_automatic = intake.shared.config().queues[queue].prefetch == Prefetch::Auto;
        if is_automatic && !consumer.has_fixed_window() {
            let from = Some(consumer.window()).filter(|&window| window <= size).unwrap_or(0);
            let steps = successors(Some(FIRST_STEP), |step| step.checked_mul(2));
            for step in steps.skip_while(|&step| step <= from).take_while(|&step| step < size) {
                consumer.set_window(step).await?;
            }
        }
        consumer.set_window(size).await?;
        if self.source.overflow.is_none() {
            intake.metrics.prefetch.set(size as i64);
            intake.note_consuming();
        }
        Ok(())
    }
}
