//! Admission decides which job starts, what is asked of Redis, which job is deferred, and how many
//! deliveries are taken from each queue. It does no I/O and has no clock. The dispatcher tells it what
//! happens, calls `decide`, and carries out the [`Action`]s that it gets back.
//!
//! A job first waits in the replica's own *line* for each of its locks. Once no job ahead of it conflicts with it, it
//! is *eligible*, and waits for a slot to be reserved. Only then does it ask Redis for its locks, so a busy key takes
//! no slot and a full replica takes no key. Waiting jobs must not stall their queue: they *yield* their position in the
//! lines of keys that they do not wait for, the window grows, and as a last resort they are deferred.
//!
//! - `interface`: the types that the dispatcher passes in and gets back.
//! - `inputs`: the methods that the dispatcher calls, and `decide`.
//! - `state`: the stages of a job, and the bookkeeping of each change of stage.
//! - `lines` and `slots`: the two things that a job waits for in the replica.
//! - `groups`: a lock request, up to its commit or release. `batches` forms the groups that are batches.
//! - `waiting`: which jobs yield or are deferred. `pace` estimates how long they would wait.
//! - `window`: the size of each queue's window.
//! - `tuning`: all the constants.
//! - `simulation`: tests that run a whole fleet in memory.

mod batches;
mod groups;
mod inputs;
mod interface;
mod lines;
mod pace;
#[cfg(test)]
mod simulation;
mod slots;
mod state;
mod tuning;
mod waiting;
mod window;

pub(crate) use interface::{
    Action, BatchSettings, CommitResult, GroupId, JobId, Mode, Needs, PerJob, QueueSettings,
    RunResult, Settings, Time, TypeSettings,
};
pub(crate) use state::Admission;
pub(crate) use tuning::TICK;
