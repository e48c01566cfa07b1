//! A message that the broker holds for us until it is settled.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use lapin::ChannelStatus;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::ack_watch::{AckWatcher, Stage};
use super::acks::Settlement;
use super::envelope::Received;
use super::hand_back_order::HandedBack;
use crate::job::{Lineage, Message, Place};

/// What a delivery needs of the channel and the queue that it came from.
pub(super) struct Source {
    /// No other channel of this process has the same.
    pub serial: u64,
    pub status: ChannelStatus,
    pub settlements: mpsc::UnboundedSender<Settlement>,
    /// The deliveries that exist, and the bytes in their bodies.
    pub unsettled: TaskTracker,
    pub held_bytes: AtomicUsize,
    pub delay_prefix: String,
    /// The queue moves a rejected message to our dead letters.
    pub keeps_rejected: bool,
    pub deliveries_before_copy: u32,
}

/// What a delivery is for, by the state of its channel when it arrived. `retired` explains that.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DeliveryPurpose {
    Run,
    HandBack,
    /// It is to be replaced with a copy, which another channel gets.
    PassOn,
}

/// Dropping it hands it back.
pub(crate) struct Delivery {
    pub(super) received: Received,
    redelivered: bool,
    settlement: fn(&Self, Vec<AckWatcher>) -> Settlement,
    watchers: Vec<AckWatcher>,
    tag: u64,
    /// The number of the subscription that it came to.
    pub(super) subscription: usize,
    purpose: DeliveryPurpose,
    source: Arc<Source>,
    _counted: TaskTrackerToken,
}

impl Delivery {
    pub(super) fn new(
        received: Received,
        tag: u64,
        redelivered: bool,
        purpose: DeliveryPurpose,
        source: Arc<Source>,
    ) -> Self {
        source.held_bytes.fetch_add(received.message.body.len(), Ordering::Relaxed);
        Self {
            received,
            redelivered,
            settlement: |delivery, _| Settlement::HandBack(delivery.as_handed_back()),
            watchers: Vec::new(),
            tag,
            subscription: 0,
            purpose,
            _counted: source.unsettled.token(),
            source,
        }
    }

    pub fn purpose(&self) -> DeliveryPurpose {
        self.purpose
    }

    pub fn message(&self) -> &Arc<Message> {
        &self.received.message
    }

    pub fn lineage(&self) -> &Lineage {
        self.received.lineage()
    }

    /// Its copies carry this lineage from now on.
    pub fn set_lineage(&mut self, lineage: Lineage) {
        self.received.lineage = Box::new(lineage).into();
    }

    /// Has `call` told whether the delivery's ack is safe, once that is known. It is told false if the
    /// delivery ends in any other way, and must not block.
    pub fn watch_ack(&mut self, call: impl FnOnce(bool) + Send + Sync + 'static) {
        self.watchers.push(AckWatcher::new(Stage::Safe, call));
    }

    /// Has `call` called as soon as the broker is known to have received the delivery's ack.
    pub fn on_ack_received(&mut self, call: impl FnOnce() + Send + Sync + 'static) {
        let call_if_received = move |is_received: bool| is_received.then(call).unwrap_or_default();
        self.watchers.push(AckWatcher::new(Stage::Received, call_if_received));
    }

    /// Takes over the watchers of a stand-in from `lend`.
    pub fn add_watchers(&mut self, watchers: Vec<AckWatcher>) {
        self.watchers.extend(watchers);
    }

    pub fn channel_serial(&self) -> u64 {
        self.source.serial
    }

    pub fn tag(&self) -> u64 {
        self.tag
    }

    pub(super) fn as_handed_back(&self) -> HandedBack {
        HandedBack { tag: self.tag, subscription: self.subscription }
    }

    pub fn is_redelivered(&self) -> bool {
        self.redelivered
    }

    /// How often a quorum queue has delivered it before.
    pub fn earlier_deliveries(&self) -> u32 {
        if self.redelivered { self.received.headers().delivery_count() } else { 0 }
    }

    /// Whether it is to be replaced with a copy, before its queue drops it.
    pub fn is_near_delivery_limit(&self) -> bool {
        self.earlier_deliveries() >= self.source.deliveries_before_copy
    }

    /// Whether its job is not to run here, and a copy is to take its place.
    pub fn must_be_copied(&self) -> bool {
        self.purpose == DeliveryPurpose::PassOn || self.is_near_delivery_limit()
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
        let rest = self.message().own_headers.due?.duration_since(SystemTime::now()).ok()?;
        self.was_delayed().then_some(rest)
    }

    /// Whether it has come out of one of its queue's delay queues.
    pub fn was_delayed(&self) -> bool {
        let deaths = self.received.headers().deaths();
        let mut queues =
            deaths.as_array().into_iter().flatten().filter_map(|it| it["queue"].as_str());
        queues.any(|queue| queue.starts_with(&self.source.delay_prefix))
    }

    /// False once its channel has closed: it can no longer be acked, and will be delivered again.
    pub fn is_current(&self) -> bool {
        !self.source.settlements.is_closed() && self.source.status.connected()
    }

    /// As `is_current`, but it asks the broker when it is first polled. A connection can be dead for two
    /// heartbeats before we notice.
    pub fn confirm_current(&self) -> impl Future<Output = bool> + use<> {
        let settlements = self.source.settlements.clone();
        async move {
            let (answered, answer) = oneshot::channel();
            let watcher = AckWatcher::new(Stage::Received, move |is_open| {
                let _ = answered.send(is_open);
            });
            let _ = settlements.send(Settlement::RoundTrip(watcher));
            answer.await == Ok(true)
        }
    }

    /// Becomes `redelivery`, a later delivery of the same message.
    pub fn replace_with(&mut self, mut redelivery: Self) {
        redelivery.received.given_id = self.received.given_id.take();
        redelivery.set_lineage(Lineage { was_redelivered: true, ..self.lineage().clone() });
        redelivery.watchers = std::mem::take(&mut self.watchers);
        *self = redelivery;
    }

    /// Sets the message id of its copies, if it has none.
    pub fn give_id(&mut self, id: Arc<str>) {
        self.received.given_id = Some(id);
    }

    /// So that its copies do not start an `expires` that is a duration afresh.
    pub fn fix_expiry(&mut self, time: SystemTime) {
        Arc::make_mut(&mut self.received.message).own_headers.expires = Some(time);
    }

    /// A stand-in with a place, which settles nothing in the broker, and its watchers if it is acked.
    pub fn lend(
        &self,
        place: Place,
    ) -> (Self, impl Future<Output = Option<Vec<AckWatcher>>> + use<>) {
        let (settlements, mut settled) = mpsc::unbounded_channel();
        let source = Source {
            serial: self.source.serial,
            status: self.source.status.clone(),
            settlements,
            unsettled: TaskTracker::new(),
            held_bytes: 0.into(),
            delay_prefix: self.source.delay_prefix.clone(),
            keeps_rejected: false,
            deliveries_before_copy: self.source.deliveries_before_copy,
        };
        let received = self.received.with_place(place);
        let lent = Self::new(received, self.tag, false, DeliveryPurpose::Run, Arc::new(source));
        let broker = self.source.settlements.clone();
        let watchers = async move {
            loop {
                match settled.recv().await? {
                    Settlement::Ack(_, watchers) => return Some(watchers),
                    Settlement::RoundTrip(watcher) => {
                        drop(broker.send(Settlement::RoundTrip(watcher)))
                    }
                    _ => return None,
                }
            }
        };
        (lent, watchers)
    }

    /// Dropping it now leaves it with its channel. The broker keeps the order only of what it takes
    /// back from a channel that closes.
    pub fn keep_in_order(&mut self) {
        self.settlement = |_, _| Settlement::Leave;
    }

    pub fn ack(mut self) {
        self.settlement = match self.purpose {
            DeliveryPurpose::Run => |delivery, watchers| Settlement::Ack(delivery.tag, watchers),
            DeliveryPurpose::HandBack | DeliveryPurpose::PassOn => {
                |delivery, watchers| Settlement::AckAtClose(delivery.tag, watchers)
            }
        };
    }

    /// Whether `reject` is sure to keep the message.
    pub fn can_reject(&self) -> bool {
        self.source.keeps_rejected
    }

    /// Has the broker itself move it to the dead letters, which takes no copy.
    pub fn reject(mut self) {
        if self.can_reject() {
            self.settlement = |delivery, _| Settlement::Reject(delivery.tag);
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        self.source.held_bytes.fetch_sub(self.received.message.body.len(), Ordering::Relaxed);
        let watchers = std::mem::take(&mut self.watchers);
        let _ = self.source.settlements.send((self.settlement)(self, watchers));
    }
}
