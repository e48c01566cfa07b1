//! The broker's side of an ordered queue `Q`.
//!
//! One replica, the *sequencer*, consumes `Q` and gives each job a *place* in the order. When no
//! earlier job conflicts with a job, the sequencer forwards it to `Q.ordered`, which all replicas
//! consume. Jobs with a long wait go to `Q.waiting` meanwhile, and jobs behind a halt to
//! `Q.parked`. The sequencer consumes those two as well, and its three queues are its *sources*.
//!
//! - `sequencer_consumers`: the sequencer's connection, and its consumer of each source.
//! - `sequencer_lock`: making sure that no earlier sequencer is still connected.
//! - `transfer`: moving jobs between these queues.

pub(super) mod sequencer_consumers;
pub(super) mod sequencer_lock;
pub(super) mod transfer;
