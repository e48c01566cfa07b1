//! Admission decides which job starts, what is asked of Redis, which job is set aside, and how many
//! deliveries are taken from each queue. It does no I/O and has no clock. The dispatcher tells it what
//! happens, calls `decide`, and carries out the [`Action`]s that it gets back.
//!
//! A job first waits in the replica's own *line* for each of its locks. Once no job ahead of it conflicts with it, it
//! is *eligible*, and waits for a slot to be reserved. Only then does it ask Redis for its locks, so a busy key takes
//! no slot and a full replica takes no key. Waiting jobs must not stall their queue: they *yield* their position in the
//! lines of keys that they do not wait for, the window grows, and then their backlog is set aside in an overflow queue.
//!
//! - `interface`: the types that the dispatcher passes in and gets back.
//! - `inputs`: the methods that the dispatcher calls about jobs, and `decide`. `sources` has those about queues.
//! - `state`: the stages of a job, and the bookkeeping of each change of stage.
//! - `lines` and `slots`: the two things that a job waits for in the replica.
//! - `tenants`: which tenant gets the next slot. `shares` charges each for its handler time.
//! - `groups`: a lock request, up to its commit or release. `batches` forms the groups that are batches.
//! - `waiting`: the review of waiting jobs at each tick. `backlogs` decides which of them are set aside.
//! - `overflow`: which backlog has which overflow queue.
//! - `queue`: one work queue with its overflow queues. `window` sizes the window on each of them.
//! - `load`: what the metrics and `status` show of a queue's load.
//! - `tuning`: all the constants.
//! - `simulation`: tests that run a whole fleet in memory.

mod backlogs;
mod batches;
mod groups;
mod inputs;
mod interface;
mod lines;
mod load;
mod overflow;
mod queue;
mod shares;
#[cfg(test)]
mod simulation;
mod slots;
mod sources;
mod state;
mod tenants;
mod tuning;
mod waiting;
mod window;

pub(crate) use interface::{
    Action, BatchSettings, CommitResult, GroupId, JobId, Mode, Needs, PerJob, QueueSettings,
    RunResult, Settings, Source, TenantLoad, Time, TypeSettings,
};
pub(crate) use overflow::{Choice, OverflowQueues};
pub(crate) use state::Admission;
pub(crate) use tuning::{COPY_TIME, KEPT_PART, LONG_BACKLOG_PART, MIN_LONG_BACKLOG, TICK};
