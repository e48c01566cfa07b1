//! A delivery: a message that the broker holds for us until we ack it, reject it or hand it back.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use lapin::ChannelStatus;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::ack_watch::{AckStage, AckWatcher};
use super::hand_back_order::HandedBack;
use super::settler::SettlerRequest;
use crate::broker::message::incoming::IncomingMessage;
use crate::job::{Lineage, Message, Place};

/// What a delivery needs to know of the channel and the queue that it came from.
pub(super) struct ChannelContext {
    /// A number that no other channel of this process has.
    pub serial: u64,
    pub status: ChannelStatus,
    pub to_settler: mpsc::UnboundedSender<SettlerRequest>,
    /// Counts the channel's deliveries that exist. `held_bytes` sums their bodies.
    pub unsettled: TaskTracker,
    pub held_bytes: AtomicUsize,
    pub delay_prefix: String,
    /// The queue's number, if it is an overflow queue.
    pub overflow_number: Option<usize>,
    /// The queue's `x-message-ttl`.
    pub message_ttl: Option<Duration>,
    /// Whether the queue moves a rejected message to our dead letters.
    pub keeps_rejected: bool,
    /// After this many deliveries a message is replaced with a copy, to keep it below the delivery limit.
    pub deliveries_before_copy: u32,
}

/// What a delivery is for, by the state of its channel when it arrived. Only a draining channel has
/// deliveries that are not to run.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DeliveryPurpose {
    Run,
    HandBack,
    /// The delivery is to be replaced with a copy, which another channel gets.
    Redistribute,
}

/// A delivery is settled when it is dropped. Unless a method has said otherwise, it is handed back.
pub(crate) struct Delivery {
    pub(in crate::broker) incoming: IncomingMessage,
    /// Builds the request that the channel's settler gets when the delivery is dropped.
    on_drop: fn(&Self, Vec<AckWatcher>) -> SettlerRequest,
    watchers: Vec<AckWatcher>,
    tag: u64,
    /// The number of the subscription that the delivery came to.
    subscription: usize,
    purpose: DeliveryPurpose,
    context: Arc<ChannelContext>,
    _counted: TaskTrackerToken,
}

impl Delivery {
    pub(super) fn new(
        incoming: IncomingMessage,
        tag: u64,
        subscription: usize,
        purpose: DeliveryPurpose,
        context: Arc<ChannelContext>,
    ) -> Self {
        context.held_bytes.fetch_add(incoming.message.body.len(), Ordering::Relaxed);
        Self {
            incoming,
            on_drop: |delivery, _| SettlerRequest::HandBack(delivery.as_handed_back()),
            watchers: Vec::new(),
            tag,
            subscription,
            purpose,
            _counted: context.unsettled.token(),
            context,
        }
    }

    pub fn purpose(&self) -> DeliveryPurpose {
        self.purpose
    }

    pub fn message(&self) -> &Arc<Message> {
        &self.incoming.message
    }

    pub fn lineage(&self) -> &Lineage {
        self.incoming.lineage()
    }

    /// Sets the lineage that the delivery's copies carry from now on.
    pub fn set_lineage(&mut self, lineage: Lineage) {
        self.incoming.lineage = Box::new(lineage).into();
    }

    /// Registers `call`, which gets true once the delivery's ack is safe, and false if the delivery
    /// ends in any other way. It must not block.
    pub fn watch_ack(&mut self, call: impl FnOnce(bool) + Send + Sync + 'static) {
        self.watchers.push(AckWatcher::new(AckStage::Safe, call));
    }

    /// Registers `call`, which runs as soon as the broker is known to have received the delivery's ack.
    pub fn on_ack_received(&mut self, call: impl FnOnce() + Send + Sync + 'static) {
        self.watchers.push(AckWatcher::new(AckStage::Received, move |is_received| {
            if is_received {
                call();
            }
        }));
    }

    /// Takes over the watchers of a local delivery that [`Self::local_delivery`] has made.
    pub fn add_watchers(&mut self, watchers: Vec<AckWatcher>) {
        self.watchers.extend(watchers);
    }

    /// The number of the overflow queue that the delivery has come from, if any.
    pub fn overflow_number(&self) -> Option<usize> {
        self.context.overflow_number
    }

    pub fn channel_serial(&self) -> u64 {
        self.context.serial
    }

    pub fn tag(&self) -> u64 {
        self.tag
    }

    pub(super) fn as_handed_back(&self) -> HandedBack {
        HandedBack { tag: self.tag, subscription: self.subscription }
    }

    pub fn is_redelivered(&self) -> bool {
        self.incoming.is_redelivered
    }

    /// How often a quorum queue has delivered the message before.
    pub fn earlier_deliveries(&self) -> u32 {
        if self.is_redelivered() { self.incoming.headers().delivery_count() } else { 0 }
    }

    /// Whether the message must be replaced with a copy, before its queue drops it.
    pub fn is_near_delivery_limit(&self) -> bool {
        self.earlier_deliveries() >= self.context.deliveries_before_copy
    }

    /// Whether the job must not run here, and a copy must replace the delivery.
    pub fn must_be_copied(&self) -> bool {
        self.purpose == DeliveryPurpose::Redistribute || self.is_near_delivery_limit()
    }

    pub fn header_bytes(&self) -> usize {
        self.incoming.headers().size()
    }

    /// Names the parts that cannot be read, if there are any. The message has placeholders for them.
    pub fn unreadable_parts(&self) -> Option<String> {
        self.incoming.originals.as_ref().map(|originals| originals.parts.join(", "))
    }

    /// What is left of the message's delay, if a delay queue has let it go too soon. A message that
    /// was not delayed is never early, whatever its sender's clock says.
    pub fn early_by(&self) -> Option<Duration> {
        let rest = self.message().own_headers.due?.duration_since(SystemTime::now()).ok()?;
        self.was_delayed().then_some(rest)
    }

    /// For how long the broker would have kept the message in its queue, going by the message and by the queue's arguments.
    pub fn time_to_live(&self) -> Option<Duration> {
        let own = self
            .incoming
            .headers()
            .0
            .expiration()
            .as_ref()
            .and_then(|text| text.as_str().parse().ok());
        own.map(Duration::from_millis).into_iter().chain(self.context.message_ttl).min()
    }

    /// Whether the message has come out of one of its queue's delay queues.
    pub fn was_delayed(&self) -> bool {
        let deaths = self.incoming.headers().deaths();
        let mut queues =
            deaths.as_array().into_iter().flatten().filter_map(|death| death["queue"].as_str());
        queues.any(|queue| queue.starts_with(&self.context.delay_prefix))
    }

    /// Whether the delivery can still be acked. Once its channel has closed, it will be delivered again.
    pub fn can_be_acked(&self) -> bool {
        !self.context.to_settler.is_closed() && self.context.status.connected()
    }

    /// Asks the broker, when first polled, whether the delivery can still be acked. Without asking,
    /// a connection can be dead for two heartbeats before we notice.
    pub fn confirm_can_be_acked(&self) -> impl Future<Output = bool> + use<> {
        let to_settler = self.context.to_settler.clone();
        async move {
            let (answered, answer) = oneshot::channel();
            let watcher = AckWatcher::new(AckStage::Received, move |is_open| {
                let _ = answered.send(is_open);
            });
            let _ = to_settler.send(SettlerRequest::RoundTrip(watcher));
            answer.await == Ok(true)
        }
    }

    /// Replaces this delivery with a later one of the same message, and keeps its id, lineage and watchers.
    pub fn replace_with(&mut self, mut redelivery: Self) {
        redelivery.incoming.assigned_id = self.incoming.assigned_id.take();
        redelivery.set_lineage(Lineage { was_redelivered: true, ..self.lineage().clone() });
        redelivery.watchers = std::mem::take(&mut self.watchers);
        *self = redelivery;
    }

    /// Sets the message id that copies get, if the message has none.
    pub fn assign_id(&mut self, id: Arc<str>) {
        self.incoming.assigned_id = Some(id);
    }

    /// Records when the job expires, so that its copies do not start an `expires` duration afresh.
    pub fn set_expiry(&mut self, time: SystemTime) {
        Arc::make_mut(&mut self.incoming.message).own_headers.expires = Some(time);
    }

    /// Makes a *local delivery*: a twin of this one with a place, by which the sequencer's own replica runs the job
    /// without a trip through the queue that jobs are forwarded to. Settling it settles nothing in the broker.
    /// The future gives its watchers if it is acked, and `None` if it ends in any other way.
    pub fn local_delivery(
        &self,
        place: Place,
    ) -> (Self, impl Future<Output = Option<Vec<AckWatcher>>> + use<>) {
        let (to_settler, mut settled) = mpsc::unbounded_channel();
        let context = ChannelContext {
            serial: self.context.serial,
            status: self.context.status.clone(),
            to_settler,
            unsettled: TaskTracker::new(),
            held_bytes: 0.into(),
            delay_prefix: self.context.delay_prefix.clone(),
            overflow_number: None,
            message_ttl: None,
            keeps_rejected: false,
            deliveries_before_copy: self.context.deliveries_before_copy,
        };
        let incoming = self.incoming.with_place(place);
        // A local delivery is never handed back to the broker, so its subscription does not matter.
        let subscription = 0;
        let local =
            Self::new(incoming, self.tag, subscription, DeliveryPurpose::Run, Arc::new(context));
        let broker = self.context.to_settler.clone();
        let watchers = async move {
            loop {
                match settled.recv().await? {
                    SettlerRequest::Ack(_, watchers) => return Some(watchers),
                    SettlerRequest::RoundTrip(watcher) => {
                        drop(broker.send(SettlerRequest::RoundTrip(watcher)))
                    }
                    _ => return None,
                }
            }
        };
        (local, watchers)
    }

    /// Makes the delivery stay with its channel when it is dropped, in place of being nacked. The
    /// broker keeps the order only of what it takes back from a channel that closes.
    pub fn leave_with_channel(&mut self) {
        self.on_drop = |_, _| SettlerRequest::Leave;
    }

    pub fn ack(mut self) {
        self.on_drop = match self.purpose {
            DeliveryPurpose::Run => {
                |delivery, watchers| SettlerRequest::Ack(delivery.tag, watchers)
            }
            // An ack now would make room for one more delivery on the draining channel.
            DeliveryPurpose::HandBack | DeliveryPurpose::Redistribute => {
                |delivery, watchers| SettlerRequest::AckAtClose(delivery.tag, watchers)
            }
        };
    }

    /// Whether `reject` is sure to keep the message.
    pub fn can_reject(&self) -> bool {
        self.context.keeps_rejected
    }

    /// Has the broker itself move the message to the dead letters, which needs no copy.
    pub fn reject(mut self) {
        if self.can_reject() {
            self.on_drop = |delivery, _| SettlerRequest::Reject(delivery.tag);
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        self.context.held_bytes.fetch_sub(self.incoming.message.body.len(), Ordering::Relaxed);
        let watchers = std::mem::take(&mut self.watchers);
        let _ = self.context.to_settler.send((self.on_drop)(self, watchers));
    }
}
