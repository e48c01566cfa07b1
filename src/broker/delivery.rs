//! A message that the broker holds for us until it is settled.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use lapin::ChannelStatus;
use tokio::sync::mpsc;

use super::acks::Settlement;
use super::envelope::Received;
use crate::job::{Message, Place};

/// What a delivery needs of the channel and the queue that it came from.
pub(super) struct Source {
    pub status: ChannelStatus,
    pub settlements: mpsc::UnboundedSender<Settlement>,
    pub delay_prefix: String,
    /// The queue moves a rejected message to our dead letters.
    pub keeps_rejected: bool,
}

/// Dropping it hands it back.
pub(crate) struct Delivery {
    pub(super) received: Received,
    redelivered: bool,
    settlement: fn(u64) -> Settlement,
    tag: u64,
    source: Arc<Source>,
}

impl Delivery {
    pub(super) fn new(
        received: Received,
        tag: u64,
        redelivered: bool,
        source: Arc<Source>,
    ) -> Self {
        Self { received, redelivered, settlement: Settlement::Requeue, tag, source }
    }

    pub fn message(&self) -> &Arc<Message> {
        &self.received.message
    }

    pub fn tag(&self) -> u64 {
        self.tag
    }

    pub fn is_redelivered(&self) -> bool {
        self.redelivered
    }

    /// How often a quorum queue has delivered it before.
    pub fn earlier_deliveries(&self) -> u32 {
        if self.redelivered { self.received.headers().delivery_count() } else { 0 }
    }

    pub fn header_bytes(&self) -> usize {
        self.received.headers().size()
    }

    /// The parts that cannot be read, if it has any; its `message` has stand-ins for them.
    pub fn unreadable_parts(&self) -> Option<String> {
        self.received.originals.as_ref().map(|originals| originals.parts.join(", "))
    }

    /// What is left of its delay, if a delay queue has let it go too soon. A message that was not
    /// delayed is never early, whatever its sender's clock says.
    pub fn early_by(&self) -> Option<Duration> {
        let rest = self.message().trail.due?.duration_since(SystemTime::now()).ok()?;
        let deaths = self.received.headers().deaths();
        let mut queues = deaths.as_array()?.iter().filter_map(|death| death["queue"].as_str());
        queues.any(|queue| queue.starts_with(&self.source.delay_prefix)).then_some(rest)
    }

    /// False once its channel has closed: it can no longer be acked, and will be delivered again.
    pub fn is_current(&self) -> bool {
        !self.source.settlements.is_closed() && self.source.status.connected()
    }

    /// Becomes `redelivery`, a later delivery of the same message.
    pub fn replace_with(&mut self, mut redelivery: Self) {
        redelivery.received.given_id = self.received.given_id.take();
        *self = redelivery;
    }

    /// Sets the message id of its copies, if it has none.
    pub fn give_id(&mut self, id: Arc<str>) {
        self.received.given_id = Some(id);
    }

    /// So that its copies do not start an `expires` that is a duration afresh.
    pub fn fix_expiry(&mut self, time: SystemTime) {
        Arc::make_mut(&mut self.received.message).trail.expires = Some(time);
    }

    /// A stand-in with a place, which settles nothing in the broker, and whether that is acked.
    pub fn lend(&self, place: Place) -> (Self, impl Future<Output = bool> + use<>) {
        let (settlements, mut settled) = mpsc::unbounded_channel();
        let source = Source {
            status: self.source.status.clone(),
            settlements,
            delay_prefix: self.source.delay_prefix.clone(),
            keeps_rejected: false,
        };
        let lent = Self::new(self.received.with_place(place), self.tag, false, Arc::new(source));
        (lent, async move { matches!(settled.recv().await, Some(Settlement::Ack(_))) })
    }

    pub fn ack(mut self) {
        self.settlement = Settlement::Ack;
    }

    /// Whether `reject` is sure to keep the message.
    pub fn can_reject(&self) -> bool {
        self.source.keeps_rejected
    }

    /// Has the broker itself move it to the dead letters, which takes no copy.
    pub fn reject(mut self) {
        if self.can_reject() {
            self.settlement = Settlement::Reject;
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        let _ = self.source.settlements.send((self.settlement)(self.tag));
    }
}
