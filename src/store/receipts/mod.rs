//! Receipts, which keep a redelivery or a second copy of a message from being applied again.
//!
//! RabbitMQ delivers a message again if its ack is lost, however late, and a copy that we publish may
//! then exist beside it. So Redis has receipts of each delivery: that it has arrived, that its job has
//! committed, and that a copy of it is about to be published. They are removed once the delivery's ack
//! is known to be safe. The receipts that stay tell a redelivery which lineage it belongs to, and tell
//! every message of that lineage whether its job is done.
//!
//! A receipt's *holder* names one delivery. Its *stem* is the text that all receipts of that delivery
//! begin with. A *first* message is one as its producer sent it, and not a copy. A delivery is *taken*
//! once a redelivery has replaced it, and may then have no effect.
//!
//! Receipts are added and removed, in order, by the worker's *lock client*, the task that calls the lock table.
//!
//! - `delivery.rs` is the worker's handle on one delivery's receipts, and `name.rs` builds their text.
//! - `relay.rs` is the receipt that a replica holds for a message that it sends from an outbox.
//! - `matching.rs` matches a redelivery with its earlier delivery.
//! - `updates.rs` queues the changes that Redis has yet to get.
//! - `repair.rs` puts the receipts right after a failover.
//! - `liveness.rs` tells whether other replicas may have taken this replica's deliveries.
//! - `receipts.lua` has the rules that Redis applies.

pub(super) mod delivery;
pub(super) mod liveness;
pub(super) mod matching;
pub(super) mod name;
pub(super) mod relay;
mod repair;
pub(super) mod updates;
