//! The settings and state that a `process` handler's calls and child tasks share.

use tokio_util::sync::CancellationToken;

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
    pub reply_bound: Size,
    pub pool: ChildPool,
    /// This is cancelled when the handler shuts down, and no child is started after that.
    pub shutdown: CancellationToken,
}
