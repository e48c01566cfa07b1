//! Redis's side of ordered queues, which docs/order.md describes.
//!
//! One replica at a time, the *sequencer*, gives each job a *place* in the order of the queue. A place *has its
//! turn* once no earlier place conflicts with it. A *halt* is a dead letter that keeps its place. A *term* is
//! one sequencer's time in that role, and a *step* is one of its calls to Redis. A *source* is one of the
//! queues from which the sequencer takes messages.
//!
//! - `sequencing.rs` and `sequencing.lua` have the sequencer's calls.
//! - `places.rs` has the calls of other replicas and of the operator, and `halts.lua` serves the operator's.
//! - `places.lua` stores the places, and gives them their turns.

pub(super) mod places;
pub(super) mod sequencing;
