//! Admission: which job starts, what is asked of Redis, what is deferred, and how many deliveries
//! are taken. It does no I/O and has no clock. The worker tells it what happens, and carries out the
//! [`Action`]s that it decides on; `simulation` does the same for a whole fleet, in memory.
//!
//! A job waits in the replica's own `lines`, then for `slots`, then for Redis, and runs in one of the
//! `groups`, which `batches` also are. `waiting` keeps those that wait out of the way, and `tuning` has all the constants.

mod batches;
mod events;
mod groups;
mod lines;
mod pace;
#[cfg(test)]
mod simulation;
mod slots;
mod state;
mod terms;
mod tuning;
mod waiting;
mod window;

pub(crate) use state::Admission;
pub(crate) use terms::{
    Action, BatchSettings, CommitResult, GroupId, JobId, Mode, Needs, QueueSettings, RunResult,
    Settings, Time, TypeSettings,
};
pub(crate) use tuning::TICK;
