//! Settling deliveries in bulk.
//!
//! One "multiple" ack settles every earlier tag of its channel, running jobs included. So a single
//! task settles all of a channel's deliveries, and uses that form only below the oldest open tag.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::ack_watch::{AckWatcher, Stage, report_received_acks, report_safe_acks};
use super::hand_back_order::HandedBack;

/// An ack costs the broker more than a delivery does. So it waits this long for others to join it,
/// unless a quarter of the window is waiting: the broker must not run out of room to deliver.
const LINGER: Duration = Duration::from_millis(2);

/// A quorum queue's channel holds acks back while many are under way, and forgets them when it closes.
const TIME_TO_FLUSH_ACKS: Duration = Duration::from_millis(100);

pub(super) enum Settlement {
    Ack(u64, Vec<AckWatcher>),
    /// The ack is sent only as the channel closes, so it makes no room for another delivery before.
    AckAtClose(u64, Vec<AckWatcher>),
    HandBack(HandedBack),
    /// Nothing is sent, so the message goes back when its channel closes.
    Leave,
    /// The broker dead-letters it.
    Reject(u64),
    /// It settles nothing, and its watcher only waits for an answer from the broker.
    RoundTrip(AckWatcher),
    /// The channel's window is now this large.
    Window(usize),
    /// From now on, what is handed back stays with the channel.
    KeepHandedBack,
    /// What has stayed with the channel so far is nacked.
    NackHandedBack,
    /// All before this is sent, and the task ends.
    Close,
}

/// Which tags are unsettled: `open`, and all above `highest`. Tags count from 1 without gaps.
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

    /// Settles `tags`. Returns the one to ack with all before it, and those to ack one by one.
    fn ack<'a>(&mut self, tags: &'a mut [u64]) -> (Option<u64>, &'a [u64]) {
        tags.sort_unstable();
        tags.iter().for_each(|&tag| self.settle(tag));
        let oldest_open = self.open.first().copied().unwrap_or(u64::MAX);
        let (run, singles) = tags.split_at(tags.partition_point(|&tag| tag < oldest_open));
        (run.last().copied(), singles)
    }
}

/// What is to be sent next.
#[derive(Default)]
struct Batch {
    /// As the batches before it left them.
    open_tags: OpenTags,
    acks: Vec<u64>,
    watchers: Vec<AckWatcher>,
    /// Each tag, and whether it goes back to its queue.
    nacks: Vec<(u64, bool)>,
    /// Set while what is handed back stays with the channel.
    handed_back: Option<Vec<HandedBack>>,
    acks_at_close: Vec<(u64, Vec<AckWatcher>)>,
    window: usize,
    closing: bool,
}

impl Batch {
    fn add(&mut self, settlement: Option<Settlement>) {
        match settlement {
            Some(Settlement::Ack(tag, watchers)) => {
                self.acks.push(tag);
                self.watchers.extend(watchers);
            }
            Some(Settlement::AckAtClose(tag, watchers)) => self.acks_at_close.push((tag, watchers)),
            Some(Settlement::HandBack(delivery)) => match &mut self.handed_back {
                Some(kept) => kept.push(delivery),
                None => self.nacks.push((delivery.tag, true)),
            },
            Some(Settlement::Reject(tag)) => self.nacks.push((tag, false)),
            Some(Settlement::Leave) => {}
            Some(Settlement::RoundTrip(watcher)) => self.watchers.push(watcher),
            Some(Settlement::Window(window)) => self.window = window,
            Some(Settlement::KeepHandedBack) => self.handed_back = Some(Vec::new()),
            Some(Settlement::NackHandedBack) => {
                let kept = self.handed_back.iter_mut().flat_map(std::mem::take);
                self.nacks.extend(kept.map(|delivery| (delivery.tag, true)));
            }
            Some(Settlement::Close) | None => {
                self.closing = true;
                for (tag, watchers) in std::mem::take(&mut self.acks_at_close) {
                    self.add(Some(Settlement::Ack(tag, watchers)));
                }
            }
        }
    }

    async fn gather(&mut self, settlements: &mut mpsc::UnboundedReceiver<Settlement>) {
        self.add(settlements.recv().await);
        let filling = async {
            while !self.closing && self.acks.len() < self.window / 4 {
                self.add(settlements.recv().await);
            }
        };
        let _ = timeout(LINGER, filling).await;
        while let Ok(settlement) = settlements.try_recv() {
            self.add(Some(settlement));
        }
    }
}

/// Ends with the channel. The broker then requeues whatever was not settled. Once `closing` is
/// cancelled, acks count as safe after a shorter wait. Returns what has stayed with the channel.
pub(super) async fn settle_all(
    channel: Channel,
    settlements: mpsc::UnboundedReceiver<Settlement>,
    closing: CancellationToken,
) -> lapin::Result<Vec<HandedBack>> {
    let (to_received, until_received) = mpsc::unbounded_channel();
    let (to_safe, until_safe) = mpsc::unbounded_channel();
    let pass_on = move |watchers: Vec<AckWatcher>| {
        let (received, safe) =
            watchers.into_iter().partition::<Vec<_>, _>(|it| it.stage() == Stage::Received);
        for (sender, watchers) in [(&to_received, received), (&to_safe, safe)] {
            if !watchers.is_empty() {
                let _ = sender.send(watchers);
            }
        }
    };
    tokio::try_join!(
        send_settlements(&channel, settlements, pass_on),
        report_received_acks(&channel, until_received),
        report_safe_acks(&channel, until_safe, &closing)
    )
    .map(|(handed_back, ..)| handed_back)
}

/// Passes on the watchers of each batch of acks once it is sent.
async fn send_settlements(
    channel: &Channel,
    mut settlements: mpsc::UnboundedReceiver<Settlement>,
    pass_on: impl Fn(Vec<AckWatcher>),
) -> lapin::Result<Vec<HandedBack>> {
    let (mut batch, mut may_close_at) = (Batch::default(), Instant::now());
    while !batch.closing {
        batch.gather(&mut settlements).await;
        // Nacks go first, or a multiple ack would take them with it.
        batch.nacks.sort_unstable();
        for (tag, requeue) in batch.nacks.drain(..) {
            batch.open_tags.settle(tag);
            channel.basic_nack(tag, BasicNackOptions { multiple: false, requeue }).await?;
        }
        let (run, singles) = batch.open_tags.ack(&mut batch.acks);
        let acks =
            run.map(|tag| (tag, true)).into_iter().chain(singles.iter().map(|&tag| (tag, false)));
        try_join_all(
            acks.map(|(tag, multiple)| channel.basic_ack(tag, BasicAckOptions { multiple })),
        )
        .await?;
        if !batch.acks.is_empty() {
            may_close_at = Instant::now() + TIME_TO_FLUSH_ACKS;
        }
        batch.acks.clear();
        pass_on(std::mem::take(&mut batch.watchers));
    }
    drop((settlements, pass_on));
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
