//! The task that sends a channel's acks and nacks, in batches.
//!
//! One "multiple" ack settles every earlier tag of its channel, running jobs included. So a single
//! task, the *settler*, settles all of a channel's deliveries, and uses that form only below the
//! oldest tag that is still unsettled.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::ack_watch::{AckStage, AckWatcher, report_acks};
use super::hand_back_order::HandedBack;

/// An ack costs the broker more than a delivery does. So an ack waits this long for others to join it,
/// unless a quarter of the window is waiting: the broker must not run out of room to deliver.
const LINGER: Duration = Duration::from_millis(2);

/// The channel stays open this long after its last ack. A quorum queue's channel holds acks back
/// while many are under way, and forgets them when it closes.
const TIME_TO_FLUSH_ACKS: Duration = Duration::from_millis(100);

/// Each `u64` is a delivery tag.
pub(super) enum SettlerRequest {
    Ack(u64, Vec<AckWatcher>),
    /// The ack is sent only as the channel closes, so it makes no room for another delivery before.
    AckAtClose(u64, Vec<AckWatcher>),
    HandBack(HandedBack),
    /// Nothing is sent, so the message goes back when its channel closes.
    Leave,
    /// The broker dead-letters the message.
    Reject(u64),
    /// Nothing is settled, and the watcher only waits for an answer from the broker.
    RoundTrip(AckWatcher),
    /// The channel's window is now this large.
    Window(usize),
    /// From now on, deliveries that are handed back stay with the channel and are not nacked. A channel that
    /// drains asks for this, as each nack would bring it another delivery.
    KeepHandedBack,
    /// The deliveries that have stayed with the channel so far are nacked.
    NackHandedBack,
    /// All earlier requests are sent, and the settler ends.
    Close,
}

/// Tracks which tags are unsettled: those in `open`, and all above `highest`. Tags count from 1
/// without gaps.
#[derive(Default)]
struct OpenTags {
    highest: u64,
    open: BTreeSet<u64>,
}

impl OpenTags {
    fn settle(&mut self, tag: u64) {
        self.open.extend(self.highest + 1..tag);
        self.open.remove(&tag);
        self.highest = self.highest.max(tag);
    }

    /// Settles `tags`. Returns the tag to ack with all before it, and the tags to ack one by one.
    fn ack<'a>(&mut self, tags: &'a mut [u64]) -> (Option<u64>, &'a [u64]) {
        tags.sort_unstable();
        tags.iter().for_each(|&tag| self.settle(tag));
        let oldest_open = self.open.first().copied().unwrap_or(u64::MAX);
        let (run, singles) = tags.split_at(tags.partition_point(|&tag| tag < oldest_open));
        (run.last().copied(), singles)
    }
}

/// The acks and nacks to send next, and the state that lasts from one batch to the next.
#[derive(Default)]
struct AckBatch {
    /// The tags that earlier batches have left unsettled.
    open_tags: OpenTags,
    acks: Vec<u64>,
    watchers: Vec<AckWatcher>,
    /// Each nack is a tag, and whether its message goes back to its queue.
    nacks: Vec<(u64, bool)>,
    /// The deliveries that stay with the channel. This is `Some` after `KeepHandedBack`.
    handed_back: Option<Vec<HandedBack>>,
    acks_at_close: Vec<(u64, Vec<AckWatcher>)>,
    window: usize,
    closing: bool,
}

impl AckBatch {
    fn add(&mut self, request: SettlerRequest) {
        match request {
            SettlerRequest::Ack(tag, watchers) => {
                self.acks.push(tag);
                self.watchers.extend(watchers);
            }
            SettlerRequest::AckAtClose(tag, watchers) => self.acks_at_close.push((tag, watchers)),
            SettlerRequest::HandBack(delivery) => match &mut self.handed_back {
                Some(kept) => kept.push(delivery),
                None => self.nacks.push((delivery.tag, true)),
            },
            SettlerRequest::Reject(tag) => self.nacks.push((tag, false)),
            SettlerRequest::Leave => {}
            SettlerRequest::RoundTrip(watcher) => self.watchers.push(watcher),
            SettlerRequest::Window(window) => self.window = window,
            SettlerRequest::KeepHandedBack => self.handed_back = Some(Vec::new()),
            SettlerRequest::NackHandedBack => {
                if let Some(kept) = &mut self.handed_back {
                    self.nacks.extend(kept.drain(..).map(|delivery| (delivery.tag, true)));
                }
            }
            SettlerRequest::Close => {
                self.closing = true;
                for (tag, watchers) in std::mem::take(&mut self.acks_at_close) {
                    self.add(SettlerRequest::Ack(tag, watchers));
                }
            }
        }
    }

    /// Waits for one request, and then for at most [`LINGER`] for more.
    async fn gather(&mut self, requests: &mut mpsc::UnboundedReceiver<SettlerRequest>) {
        self.add(requests.recv().await.unwrap_or(SettlerRequest::Close));
        let filling = async {
            while !self.closing && self.acks.len() < self.window / 4 {
                self.add(requests.recv().await.unwrap_or(SettlerRequest::Close));
            }
        };
        let _ = timeout(LINGER, filling).await;
        while let Ok(request) = requests.try_recv() {
            self.add(request);
        }
    }
}

/// Runs the settler until the channel closes, when the broker requeues whatever was not settled.
/// Once `closing` is cancelled, acks count as safe after a shorter wait. Returns the deliveries
/// that have stayed with the channel.
pub(super) async fn settle_all(
    channel: Channel,
    requests: mpsc::UnboundedReceiver<SettlerRequest>,
    closing: CancellationToken,
) -> lapin::Result<Vec<HandedBack>> {
    let (to_received, until_received) = mpsc::unbounded_channel();
    let (to_safe, until_safe) = mpsc::unbounded_channel();
    let on_sent = move |watchers: Vec<AckWatcher>| {
        let (at_broker, safe): (Vec<_>, Vec<_>) =
            watchers.into_iter().partition(|watcher| watcher.stage == AckStage::Received);
        for (sender, watchers) in [(&to_received, at_broker), (&to_safe, safe)] {
            if !watchers.is_empty() {
                let _ = sender.send(watchers);
            }
        }
    };
    tokio::try_join!(
        send_batches(&channel, requests, on_sent),
        report_acks(&channel, AckStage::Received, until_received, &closing),
        report_acks(&channel, AckStage::Safe, until_safe, &closing)
    )
    .map(|(handed_back, ..)| handed_back)
}

/// Sends batch after batch, and gives the watchers of each to `on_sent` once it is sent.
async fn send_batches(
    channel: &Channel,
    mut requests: mpsc::UnboundedReceiver<SettlerRequest>,
    on_sent: impl Fn(Vec<AckWatcher>),
) -> lapin::Result<Vec<HandedBack>> {
    let mut batch = AckBatch::default();
    let mut may_close_at = Instant::now();
    while !batch.closing {
        batch.gather(&mut requests).await;
        // Nacks go first, or a multiple ack would take them with it.
        batch.nacks.sort_unstable();
        for (tag, requeue) in batch.nacks.drain(..) {
            batch.open_tags.settle(tag);
            channel.basic_nack(tag, BasicNackOptions { multiple: false, requeue }).await?;
        }
        let (multiple, singles) = batch.open_tags.ack(&mut batch.acks);
        let ack = |tag, multiple| channel.basic_ack(tag, BasicAckOptions { multiple });
        let multiple = multiple.map(|tag| ack(tag, true));
        try_join_all(multiple.into_iter().chain(singles.iter().map(|&tag| ack(tag, false))))
            .await?;
        if !batch.acks.is_empty() {
            may_close_at = Instant::now() + TIME_TO_FLUSH_ACKS;
        }
        batch.acks.clear();
        on_sent(std::mem::take(&mut batch.watchers));
    }
    // Deliveries now see that they cannot be acked, and the two reporting futures of `settle_all` can end.
    drop((requests, on_sent));
    sleep_until(may_close_at).await;
    Ok(batch.handed_back.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::OpenTags;

    #[test]
    fn a_multiple_ack_never_covers_an_unsettled_delivery() {
        let mut open_tags = OpenTags::default();
        assert_eq!(open_tags.ack(&mut [2, 1, 5, 4]), (Some(2), &[4, 5][..]));
        assert_eq!(open_tags.ack(&mut [6]), (None, &[6][..]));
        assert_eq!(open_tags.ack(&mut [3, 8]), (Some(3), &[8][..]));
        open_tags.settle(7);
        assert_eq!(open_tags.ack(&mut [10, 9]), (Some(10), &[][..]));
    }
}
