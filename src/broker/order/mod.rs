//! The broker's side of an ordered queue `Q`.
//!
//! The sequencer forwards each job that has its turn to `Q.ordered`, which all replicas consume. Jobs with a
//! long wait go to `Q.waiting` or to an overflow queue meanwhile, and jobs behind a halt to `Q.parked`.
//!
//! - `sequencer_consumers`: the sequencer's connection, and its consumer of each source.
//! - `sequencer_lock`: making sure that no earlier sequencer is still connected.
//! - `return_jobs`: moving jobs back to `Q` once it is no longer ordered.

pub(super) mod return_jobs;
pub(super) mod sequencer_consumers;
pub(super) mod sequencer_lock;
