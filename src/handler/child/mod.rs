//! Child processes, as `process` and `exec` handlers both need them.

mod group;
mod lifeline;
mod output;
mod program;

pub(crate) use group::{Exit, Group};
pub(super) use output::{LONGEST_LOG_LINE, Line, Output, Stream, Tail, printable};
pub(super) use program::Program;
