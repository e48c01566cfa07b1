//! Settling deliveries in bulk.
//!
//! One "multiple" ack settles every earlier tag of its channel, running jobs included. So a single
//! task settles all of a channel's deliveries, and uses that form only below the oldest open tag.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::ack_watch::{AckWatcher, Stage, report_received_acks, report_safe_acks};

/// An ack costs the broker more than a delivery does. So it waits this long for others to join it,
/// unless a quarter of the window is waiting: the broker must not run out of room to deliver.
const LINGER: Duration = Duration::from_millis(2);

pub(super) enum Settlement {
    Ack(u64, Vec<AckWatcher>),
    Requeue(u64),
    /// Nothing is sent, so the message goes back when its channel closes.
    Leave,
    /// The broker dead-letters it.
    Reject(u64),
    /// It settles nothing, and its watcher only waits for an answer from the broker.
    RoundTrip(AckWatcher),
    /// Nothing is sent until the next `Window`. It is answered with what has been sent.
    Hold(oneshot::Sender<OpenTags>),
    /// The consumer's window is now this large.
    Window(u16),
    /// All before this is sent, and the task ends.
    Close,
}

/// Which tags are unsettled: `open`, and all above `highest`. Tags count from 1 without gaps.
#[derive(Clone, Default)]
pub(super) struct OpenTags {
    highest: u64,
    open: BTreeSet<u64>,
}

impl OpenTags {
    /// How many of the tags above this one are settled.
    pub fn settled_after(&self, tag: u64) -> u64 {
        self.highest.saturating_sub(tag) - self.open.range(tag + 1..).count() as u64
    }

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
    window: u16,
    is_held: bool,
    closing: bool,
}

impl Batch {
    fn add(&mut self, settlement: Option<Settlement>) {
        match settlement {
            Some(Settlement::Ack(tag, watchers)) => {
                self.acks.push(tag);
                self.watchers.extend(watchers);
            }
            Some(Settlement::Requeue(tag)) => self.nacks.push((tag, true)),
            Some(Settlement::Reject(tag)) => self.nacks.push((tag, false)),
            Some(Settlement::Leave) => {}
            Some(Settlement::RoundTrip(watcher)) => self.watchers.push(watcher),
            Some(Settlement::Hold(answer)) => {
                self.is_held = true;
                let _ = answer.send(self.open_tags.clone());
            }
            Some(Settlement::Window(window)) => (self.window, self.is_held) = (window, false),
            Some(Settlement::Close) | None => self.closing = true,
        }
    }

    async fn gather(&mut self, settlements: &mut mpsc::UnboundedReceiver<Settlement>) {
        self.add(settlements.recv().await);
        let filling = async {
            while !self.closing && self.acks.len() < usize::from(self.window / 4) {
                self.add(settlements.recv().await);
            }
        };
        let _ = timeout(LINGER, filling).await;
        while let Ok(settlement) = settlements.try_recv() {
            self.add(Some(settlement));
        }
        while self.is_held && !self.closing {
            self.add(settlements.recv().await);
        }
    }
}

/// Ends with the channel. The broker then requeues whatever was not settled.
pub(super) async fn settle_all(
    channel: Channel,
    settlements: mpsc::UnboundedReceiver<Settlement>,
) -> lapin::Result<()> {
    let closing = CancellationToken::new();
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
    let sending = async {
        let _closing = closing.drop_guard_ref();
        send_settlements(&channel, settlements, pass_on).await
    };
    tokio::try_join!(
        sending,
        report_received_acks(&channel, until_received),
        report_safe_acks(&channel, until_safe, &closing)
    )
    .map(drop)
}

/// Passes on the watchers of each batch of acks once it is sent.
async fn send_settlements(
    channel: &Channel,
    mut settlements: mpsc::UnboundedReceiver<Settlement>,
    pass_on: impl Fn(Vec<AckWatcher>),
) -> lapin::Result<()> {
    let mut batch = Batch::default();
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
        batch.acks.clear();
        pass_on(std::mem::take(&mut batch.watchers));
    }
    Ok(())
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

    #[test]
    fn settled_tags_are_counted_past_those_that_are_open() {
        let mut open_tags = OpenTags::default();
        open_tags.ack(&mut [1, 2, 5, 7]);
        assert_eq!([0, 2, 4, 5, 7, 9].map(|tag| open_tags.settled_after(tag)), [4, 2, 2, 1, 0, 0]);
    }
}
