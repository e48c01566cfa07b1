//! Whether Redis's writes are safe, and whether Redis has lost any.
//!
//! - `position.rs` tracks which writes are confirmed, and which a failover has undone.
//! - `replication.rs` and `replication.lua` wait for Redis's replicas, and `checks.rs` has their state.
//! - `witness.rs` and `witness.lua` detect a loss that happened while no daemon ran.
//! - `eviction.lua` detects evicted keys, and `loss.lua` records any loss.

pub(super) mod checks;
pub(super) mod position;
mod replication;
pub(super) mod witness;
