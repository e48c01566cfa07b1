//! Settling deliveries in bulk.
//!
//! One "multiple" ack settles every earlier tag of its channel, running jobs included. So a single
//! task settles all of a channel's deliveries, and uses that form only below the oldest open tag.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use tokio::sync::mpsc;

#[derive(Clone, Copy)]
pub(super) enum Settlement {
    Ack(u64),
    Requeue(u64),
    /// All before this is sent, and the task ends.
    Close,
}

/// Which tags are unsettled: `open`, and all above `highest`. Tags count from 1 without gaps.
#[derive(Default)]
struct Ledger {
    highest: u64,
    open: BTreeSet<u64>,
}

impl Ledger {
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

/// Ends with the channel. The broker then requeues whatever was not settled.
pub(super) async fn settle_all(
    channel: Channel,
    mut settlements: mpsc::UnboundedReceiver<Settlement>,
) -> lapin::Result<()> {
    let (mut ledger, mut batch, mut closing) = (Ledger::default(), Vec::new(), false);
    while !closing && settlements.recv_many(&mut batch, usize::from(u16::MAX)).await > 0 {
        let (mut acks, mut requeues) = (Vec::new(), Vec::new());
        for settlement in batch.drain(..) {
            match settlement {
                Settlement::Ack(tag) => acks.push(tag),
                Settlement::Requeue(tag) => requeues.push(tag),
                Settlement::Close => closing = true,
            }
        }
        // Requeues go first, or a multiple ack would take them with it.
        requeues.sort_unstable();
        for &tag in &requeues {
            ledger.settle(tag);
            channel.basic_nack(tag, BasicNackOptions { multiple: false, requeue: true }).await?;
        }
        let (run, singles) = ledger.ack(&mut acks);
        let acks =
            run.map(|tag| (tag, true)).into_iter().chain(singles.iter().map(|&tag| (tag, false)));
        try_join_all(
            acks.map(|(tag, multiple)| channel.basic_ack(tag, BasicAckOptions { multiple })),
        )
        .await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::Ledger;

    #[test]
    fn a_multiple_ack_never_covers_an_unsettled_delivery() {
        let mut ledger = Ledger::default();
        assert_eq!(ledger.ack(&mut [2, 1, 5, 4]), (Some(2), &[4, 5][..]));
        assert_eq!(ledger.ack(&mut [6]), (None, &[6][..]));
        assert_eq!(ledger.ack(&mut [3, 8]), (Some(3), &[8][..]));
        ledger.settle(7);
        assert_eq!(ledger.ack(&mut [10, 9]), (Some(10), &[][..]));
    }
}
