//! Starts child processes, reads their output and ends them, for both `process` and `exec`
//! handlers.

mod death_signal;
mod logging;
mod output;
mod process_group;
mod program;

pub(super) use logging::{LogThrottle, MAX_LOG_LINE, OutputTail, printable};
pub(super) use output::{ChildOutput, Line, Stream};
pub(crate) use process_group::{Exit, ProcessGroup};
pub(super) use program::Program;
