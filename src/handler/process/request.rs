//! What a call asks of the task that talks to a child.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use crate::handler::ending::HandlerResult;

/// The `seq` of a handler's first job.
pub(super) const FIRST_SEQ: u64 = 1;

/// It carries at most `in_flight` jobs, and the requests to stop them.
pub(super) type Requests = mpsc::UnboundedSender<Request>;

pub(super) enum Request {
    /// Dropping `caller` tells it that the job did not run to its end, through no fault of its own.
    Run {
        seq: u64,
        job: Arc<str>,
        id: Arc<str>,
        line: Vec<u8>,
        caller: oneshot::Sender<HandlerResult>,
    },
    Stop {
        seq: u64,
        force_at: Instant,
    },
}
