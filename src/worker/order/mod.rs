//! Ordered queues. One replica at a time is a queue's sequencer: it gives each job a place in Redis,
//! and keeps the job back until no earlier one conflicts with it. So replicas only ever receive jobs
//! that have their turn, and admit, retry and defer them like any other. A job's commit frees its place.
//!
//! `election` finds the sequencer, and `term` is its work, which `hand` decides. `retire` clears up
//! after a queue that is no longer ordered.

mod arrival;
mod election;
mod hand;
mod post;
mod retire;
mod round;
mod term;
mod windows;

pub(super) use election::keep_sequencing;
pub(super) use retire::Retirements;
