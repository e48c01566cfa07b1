//! The order in which the jobs of a batch are acked.

use tokio::sync::watch;

/// One job of a batch sends the outputs of them all. Where no record keeps those, a crash before the sending must have
/// all of the jobs run again. So the job that sends is acked first, and the others wait to hear of that.
pub(in crate::worker) enum AckOrder {
    /// This job sends the outputs, and sets the value to true once it has been acked.
    First(watch::Sender<bool>),
    Later(watch::Receiver<bool>),
}
