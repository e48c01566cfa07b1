//! Handing a channel's last deliveries back in their order.
//!
//! A window grows by one more subscription on its channel. We avoid cancelling a subscription to a quorum queue,
//! because the queue would not take its deliveries back if the channel's node crashed.
//!
//! At a close the broker takes deliveries back one subscription after the other, which shuffles
//! those of a window that has grown. Nacks keep their order, but only once the subscriptions are
//! cancelled, or each message would come straight back. That is the one case in which we cancel on
//! a quorum queue: at the very end, when no job of the channel runs, and only where the order would
//! otherwise be lost.

use std::time::Duration;

use lapin::Channel;
use lapin::options::{BasicCancelOptions, BasicNackOptions};
use lapin::types::ShortString;
use tokio::time::sleep;

use crate::broker::error::{BrokerError, with_timeout};

/// Nacks are sent this many at a time, with a pause between. Once a quorum queue has 32 of a channel's requests
/// unanswered, RabbitMQ holds further nacks back and groups them by subscription, which loses their order.
const NACKS_AT_ONCE: usize = 16;
const PAUSE_AFTER_NACKS: Duration = Duration::from_millis(5);

/// A delivery that has been handed back, and that the broker has not been told of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HandedBack {
    pub tag: u64,
    /// Subscriptions are numbered in the order in which they began.
    pub subscription: usize,
}

/// Cancels the subscriptions and nacks the deliveries, unless closing the channel keeps their order.
pub(crate) async fn cancel_and_nack_to_keep_order(
    channel: &Channel,
    subscription_tags: &mut Vec<ShortString>,
    deliveries: Vec<HandedBack>,
) -> Result<(), BrokerError> {
    let nacks = nacks_for_order(deliveries);
    if nacks.is_empty() {
        return Ok(());
    }
    cancel_subscriptions(channel, subscription_tags).await?;
    for tags in nacks.chunks(NACKS_AT_ONCE) {
        for &tag in tags {
            channel.basic_nack(tag, BasicNackOptions { multiple: true, requeue: true }).await?;
        }
        sleep(PAUSE_AFTER_NACKS).await;
    }
    Ok(())
}

/// Cancels subscriptions from the last tag to the first, and removes each tag as it does so.
pub(super) async fn cancel_subscriptions(
    channel: &Channel,
    tags: &mut Vec<ShortString>,
) -> Result<(), BrokerError> {
    while let Some(tag) = tags.pop() {
        with_timeout(channel.basic_cancel(tag, BasicCancelOptions::default())).await?;
    }
    Ok(())
}

/// Returns the tags to nack, each with all before it. There are none if a close keeps the order.
fn nacks_for_order(mut deliveries: Vec<HandedBack>) -> Vec<u64> {
    deliveries.sort_unstable();
    if deliveries.is_sorted_by_key(|delivery| delivery.subscription) {
        return Vec::new();
    }
    let runs = deliveries.chunk_by(|one, next| one.subscription == next.subscription);
    runs.filter_map(|run| Some(run.last()?.tag)).collect()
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
