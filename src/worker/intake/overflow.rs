//! Consuming a queue's overflow queues, on the queue's own connection and each in a task of its own.
//!
//! A replica consumes every overflow queue that exists, whatever its config says, so no job is stranded in one. Once it
//! has the first of them, a delivery from the spare tells admission of each further one. Until then it must ask the
//! broker, which logs every miss as an error. So it asks only when it connects, when `Intake::may_have_overflow` gives it
//! a reason, and otherwise about once a minute, as the queue's depth is measured.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::Intake;
use super::source::SourceIntake;
use crate::admission::Source;
use crate::backoff::Backoff;
use crate::broker::{BrokerError, Consumer, OverflowOpener};
use crate::worker::event::ReplicaEvent;

/// How often the replica looks whether its count of the queue's depth has found overflow queues.
const KNOWN_PERIOD: Duration = Duration::from_secs(5);
/// The least time between two searches, however many reasons there are.
const SEARCH_PAUSE: Duration = Duration::from_secs(10);

pub(super) struct OverflowIntake {
    intake: Arc<Intake>,
    opener: OverflowOpener,
    /// How many overflow queues admission wants.
    wanted: watch::Receiver<usize>,
    /// Each task consumes one overflow queue, and returns the error that has ended that.
    consumers: JoinSet<Option<BrokerError>>,
    closing: CancellationToken,
}

impl OverflowIntake {
    pub fn new(intake: &Arc<Intake>, consumer: &Consumer, wanted: watch::Receiver<usize>) -> Self {
        let (opener, (consumers, closing)) = (OverflowOpener::beside(consumer), Default::default());
        Self { intake: intake.clone(), opener, wanted, consumers, closing }
    }

    /// Runs until the consumer of an overflow queue fails.
    pub async fn consume(&mut self) -> Result<Infallible, BrokerError> {
        let mut backoff = Backoff::reconnecting();
        self.find().await;
        let mut may_search_at = Instant::now();
        loop {
            let wanted = self.opener.known().max(*self.wanted.borrow_and_update());
            let mut pause = KNOWN_PERIOD;
            if let Err(error) = self.open_up_to(wanted).await {
                self.intake
                    .events
                    .send(ReplicaEvent::OverflowQueueRefused { queue: self.intake.queue });
                if backoff.is_worth_a_warning() {
                    warn!(queue = self.intake.name(), "cannot open an overflow queue: {error}");
                }
                pause = backoff.next();
            }
            let reason_to_search = async {
                sleep_until(may_search_at).await;
                self.intake.may_have_overflow.notified().await;
            };
            tokio::select! {
                Some(ended) = self.consumers.join_next() => {
                    return Err(ended.ok().flatten().unwrap_or(BrokerError::ConsumerEnded));
                }
                Ok(()) = self.wanted.changed() => {}
                () = reason_to_search, if self.consumers.is_empty() => {
                    self.find().await;
                    may_search_at = Instant::now() + SEARCH_PAUSE;
                }
                () = sleep(pause) => {}
            }
        }
    }

    async fn find(&self) {
        if let Err(error) = self.opener.find().await {
            debug!(queue = self.intake.name(), "cannot look for overflow queues: {error}");
        }
    }

    async fn open_up_to(&mut self, count: usize) -> Result<(), BrokerError> {
        for number in self.consumers.len()..count {
            let mut consumer = self.opener.open(number).await?;
            let (intake, closing) = (self.intake.clone(), self.closing.clone());
            let (commands, mut inbox) = mpsc::unbounded_channel();
            let source = Source { queue: intake.queue, overflow: Some(number) };
            intake.events.send(ReplicaEvent::OverflowQueueOpened {
                queue: source.queue,
                number,
                commands,
            });
            self.consumers.spawn(async move {
                let mut source = SourceIntake::new(&intake, source.overflow);
                let ended =
                    closing.run_until_cancelled(source.consume(&mut consumer, &mut inbox)).await;
                drop(inbox);
                consumer.close_channels().await;
                ended?.err()
            });
        }
        Ok(())
    }

    /// Sends the pending acks of all overflow queues, and closes their channels.
    pub async fn close(mut self) {
        self.closing.cancel();
        while self.consumers.join_next().await.is_some() {}
    }
}
