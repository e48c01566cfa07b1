//! Child processes, as `process` and `exec` handlers both need them.

mod death_signal;
mod group;
mod output;
mod program;

pub(crate) use group::{Exit, Group};
pub(super) use output::{Line, MAX_LOG_LINE, Output, Pace, Stream, Tail, printable};
pub(super) use program::Program;
