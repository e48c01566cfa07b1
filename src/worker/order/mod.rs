//! Ordered queues. One replica at a time is a queue's sequencer: it gives each job a place in Redis,
//! and keeps the job back until no earlier one conflicts with it. So replicas only ever receive jobs
//! that have their turn, and admit, retry and defer them like any other. A job's commit frees its place.
//!
//! `election` finds the sequencer, and `term` is its work, which `held_messages` decides. `retire` clears up
//! after a queue that is no longer ordered.

mod cleanup;
mod context;
mod debounced_messages;
mod election;
mod held_messages;
mod message_summary;
mod rotation;
mod sequencer;
pub(super) mod status;
mod windows;

pub(super) use cleanup::OrderCleanup;
pub(super) use election::keep_sequencing;
