//! The dispatcher: the one task that moves every job of the replica along its path.
//!
//! **Start with `path`**, whose one function tells a job's life from top to bottom. Its steps are in
//! `admit`, `lock`, `run`, `commit` and `settle`. `series` keeps the order of jobs from the replica's own sequencer,
//! and `overflow` sets jobs aside.
//!
//! The dispatcher decides little itself. It tells `crate::admission` what happens, and carries out what
//! that decides. It never waits for anything but its next event, so whatever takes time runs in another
//! task and comes back as an event. `main_loop` waits for those events, and `state` is what the
//! dispatcher holds. `queues`, `availability` and `activity` concern the replica as a whole.

mod activity;
mod admit;
mod availability;
mod checkpoints;
mod commit;
mod lock;
mod main_loop;
mod overflow;
mod path;
mod queues;
mod run;
mod series;
mod settle;
mod state;
mod table;

pub(super) use state::Dispatcher;
