//! What a handler's calls and its children's tasks have in common.

use tokio_util::sync::CancellationToken;

use super::pool::Pool;
use crate::config::Size;
use crate::handler::child::Program;

pub(super) struct Shared {
    /// For the log, one of the two: the only job that it runs, or its name in `handlers`.
    pub job: Option<String>,
    pub name: Option<String>,
    pub program: Program,
    pub in_flight: usize,
    pub max_jobs: u64,
    pub reply_bound: Size,
    pub pool: Pool,
    pub closing: CancellationToken,
}
