//! Whether Redis's writes are safe, and whether Redis has lost any.
//!
//! - `position.rs` tracks which writes are confirmed, and which a failover has undone.
//! - `replication.rs` and `replication.lua` wait for Redis's replicas to confirm writes. Each such wait is a *check*,
//!   and `checks.rs` holds a session's latest result and its requests for the next check.
//! - `witness.rs` and `witness.lua` detect a loss that happened while no daemon ran.
//! - `eviction.lua` detects evicted keys, and `loss.lua` records any loss.

pub(super) mod checks;
pub(super) mod position;
mod replication;
pub(super) mod witness;
