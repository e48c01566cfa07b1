//! Child processes, as `process` and `exec` handlers both need them.

mod death_signal;
mod group;
mod output;
mod program;

pub(crate) use group::{Exit, Group};
pub(super) use output::{LONGEST_LOG_LINE, Line, Output, Pace, Stream, Tail, printable};
pub(super) use program::Program;
