//! The state of a session's checks that Redis's replicas have its writes. `replication.rs` runs them.

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::store::error::StoreError;

#[derive(Clone, Default)]
pub(in crate::store) struct ReplicationCheck {
    /// Checks are numbered in the order in which they begin.
    pub number: u64,
    /// The number of servers that have the check's write, the primary included.
    pub copies: u32,
    /// The check waited for at least one replica.
    pub has_replicas: bool,
    /// This is set if too few replicas confirmed the write.
    pub shortfall: Option<StoreError>,
}

#[derive(Default)]
pub(in crate::store) struct ReplicationChecks {
    pub latest: watch::Sender<ReplicationCheck>,
    /// The number of checks that have begun.
    pub begun: Mutex<u64>,
    /// Until this time a write needs no check, as the last one found no replica to wait for.
    pub needless_until: Mutex<Option<Instant>>,
    /// This asks for a check at once.
    pub wanted_now: Notify,
    /// This asks for a check within some milliseconds, so that several writes can share it.
    pub wanted_soon: Notify,
}
