//! The order in which the jobs of a batch are acked.

use tokio::sync::watch;

/// One job of a batch sends the outputs of them all. If neither a record nor a receipt keeps those, a crash before the
/// sending must have all of the jobs run again. So a sender with no record is acked first, and the others wait for it.
pub(in crate::worker) enum AckOrder {
    /// This job sends the outputs, and sets the value to true once it has been acked.
    First(watch::Sender<bool>),
    Later(watch::Receiver<bool>),
}
