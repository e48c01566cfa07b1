//! Starts child processes, reads their output and ends them, for both `process` and `exec`
//! handlers.

mod death_signal;
mod logging;
mod memory;
mod output;
mod process_group;
mod program;

pub(super) use logging::{LogThrottle, MAX_LOG_LINE, OutputTail, printable};
pub(super) use memory::resident_memory;
pub(super) use output::{ChildOutput, OutputLine, Stream};
pub(crate) use process_group::{ProcessExit, ProcessGroup};
pub(super) use program::Program;
