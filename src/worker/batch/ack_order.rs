//! The order in which the jobs of a batch are acked.

use tokio::sync::watch;

/// Where no record keeps what a batch sends, a crash before the sending must have all of its jobs run
/// again. So the job that sends is acked first, and the others wait to hear of that.
pub(in crate::worker) enum AckOrder {
    First(watch::Sender<bool>),
    Later(watch::Receiver<bool>),
}
