//! Opening the overflow queues that the sequencer turns out to need during its term, one at a time.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::sleep;
use tracing::warn;

use super::Sequencer;
use super::copies::Outbox;
use crate::broker::{BrokerError, Consumer, SequencerConsumers};
use crate::job::SequencerSource;

/// After a refusal, as at the broker's limit on queues, further keys share the waiting queue for this long.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(10);

impl Sequencer<'_> {
    pub(super) fn open_overflow_queue(&mut self, consumers: &SequencerConsumers) {
        let overflow = &mut self.held.overflow;
        self.wanted_overflow_queues = overflow.take_wanted().unwrap_or(self.wanted_overflow_queues);
        if self.opening.is_some() || overflow.len() >= self.wanted_overflow_queues {
            return;
        }
        let pause = if overflow.is_refused { PAUSE_AFTER_REFUSAL } else { Duration::ZERO };
        let window = self.context.windows.lock().of(SequencerSource::Overflow(overflow.len()));
        let opening = consumers.open_next_overflow_queue(window);
        let opening = async move {
            sleep(pause).await;
            (opening.await, window)
        };
        self.opening = Some(opening.boxed());
    }

    pub(super) fn on_overflow_queue_opened(
        &mut self,
        opened: Result<Consumer, BrokerError>,
        window: usize,
        consumers: &mut SequencerConsumers,
    ) {
        self.opening = None;
        match opened {
            Ok(consumer) => {
                consumers.add_overflow_queue(consumer);
                self.outboxes.push(Outbox::default());
                self.held.add_source(window);
                // The queue is used only once a count has shown that it is empty.
                if let Some(source) = self.held.sources().last() {
                    self.count_messages(consumers, source, None);
                }
            }
            Err(error) => {
                if !std::mem::replace(&mut self.held.overflow.is_refused, true) {
                    warn!(queue = self.context.name(), "cannot open an overflow queue: {error}");
                }
            }
        }
    }
}
