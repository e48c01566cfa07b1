//! The settings and state that a `process` handler's calls and child tasks share.

use tokio_util::sync::CancellationToken;

use super::monitor::Monitor;
use super::pool::ChildPool;
use crate::config::Size;
use crate::handler::child::Program;

pub(super) struct ProcessContext {
    /// The only job that the handler runs, for the log. It is set if `handler_name` is not.
    pub job_name: Option<String>,
    /// The handler's name in the config's `handlers`, for the log.
    pub handler_name: Option<String>,
    pub program: Program,
    /// How many calls a child may have at once.
    pub in_flight: usize,
    /// After how many answered calls a child is replaced.
    pub max_jobs: u64,
    pub max_memory: Option<Size>,
    pub reply_bound: Size,
    pub pool: ChildPool,
    pub monitor: Option<Monitor>,
    /// This is cancelled when the replica begins to drain.
    pub draining: CancellationToken,
    /// This is cancelled when the handler shuts down, and no child is started after that.
    pub shutdown: CancellationToken,
    /// This is cancelled when the shutdown can wait no longer for children that are cleaning up.
    pub out_of_time: CancellationToken,
}

/// What one of a handler's processes does. A child has its index in the pool.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ProcessRole {
    Child(usize),
    Monitor,
    /// The process is the handler's only child, and its monitor.
    Both,
}

impl ProcessRole {
    pub fn child_index(self) -> Option<usize> {
        match self {
            Self::Child(index) => Some(index),
            Self::Monitor => None,
            Self::Both => Some(0),
        }
    }

    pub fn is_monitor(self) -> bool {
        matches!(self, Self::Monitor | Self::Both)
    }
}

impl ProcessContext {
    /// The variables that tell a process what it is. docs/handlers.md describes them.
    pub fn environment(&self, role: ProcessRole) -> Vec<(&'static str, String)> {
        let role_name = match role {
            ProcessRole::Child(_) => "child",
            ProcessRole::Monitor => "monitor",
            ProcessRole::Both => "both",
        };
        let handler = self.handler_name.clone().or(self.job_name.clone()).unwrap_or_default();
        vec![
            ("LEASEHOLD_ROLE", role_name.to_owned()),
            ("LEASEHOLD_HANDLER", handler),
            ("LEASEHOLD_PID", std::process::id().to_string()),
            ("LEASEHOLD_PROCESSES", self.pool.size().to_string()),
            ("LEASEHOLD_IN_FLIGHT", self.in_flight.to_string()),
            ("LEASEHOLD_CHILD_INDEX", role.child_index().unwrap_or_default().to_string()),
        ]
    }
}
