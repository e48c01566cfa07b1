//! Giving a channel's last deliveries back in their order.
//!
//! At a close the broker takes deliveries back one subscription after the other, which shuffles those of
//! a window that has grown. Nacks keep their order, but only once the subscriptions are cancelled, or each
//! message would come straight back. That is the one case in which we cancel on a quorum queue: at the very
//! end, when no job of the channel runs, and only where the order would otherwise be lost.

use std::time::Duration;

use lapin::Channel;
use lapin::options::BasicNackOptions;
use tokio::time::sleep;

/// With 32 requests under way, a quorum queue's channel sorts further ones by subscription.
const NACKS_AT_ONCE: usize = 16;
const TIME_FOR_NACKS: Duration = Duration::from_millis(5);

/// A delivery that has been handed back, and that the broker has not been told of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct HandedBack {
    pub tag: u64,
    /// Subscriptions are numbered in the order in which they began.
    pub subscription: usize,
}

/// The tags to nack, each with all before it; none if a close keeps the order.
pub(super) fn nacks_for_order(mut deliveries: Vec<HandedBack>) -> Vec<u64> {
    deliveries.sort_unstable();
    if deliveries.is_sorted_by_key(|delivery| delivery.subscription) {
        return Vec::new();
    }
    let runs = deliveries.chunk_by(|one, next| one.subscription == next.subscription);
    runs.filter_map(|run| Some(run.last()?.tag)).collect()
}

pub(super) async fn send_nacks(channel: &Channel, tags: &[u64]) -> lapin::Result<()> {
    for some in tags.chunks(NACKS_AT_ONCE) {
        for &tag in some {
            channel.basic_nack(tag, BasicNackOptions { multiple: true, requeue: true }).await?;
        }
        sleep(TIME_FOR_NACKS).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_deliveries_that_a_close_would_shuffle_are_nacked() {
        let nacks = |subscriptions: &[usize]| {
            let handed_back = |(&subscription, tag)| HandedBack { tag, subscription };
            nacks_for_order(subscriptions.iter().zip(1..).map(handed_back).collect())
        };

        assert!(nacks(&[0, 0, 1, 1, 2]).is_empty());
        assert_eq!(nacks(&[1, 1, 2, 0, 0, 1]), [2, 3, 5, 6]);
    }
}
