//! What a call asks of the task that talks to a child.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use crate::handler::result::HandlerResult;

/// The channel to a child's task. It needs no bound, as it carries at most as many calls as the config's
/// `in_flight` allows a child, and the requests to stop them.
pub(super) type RequestSender = mpsc::UnboundedSender<ChildRequest>;

pub(super) enum ChildRequest {
    /// Sends the job document `line` to the child. Dropping `caller` tells the caller that the job
    /// did not run to its end, through no fault of its own.
    Run {
        seq: u64,
        job: Arc<str>,
        id: Arc<str>,
        line: Vec<u8>,
        caller: oneshot::Sender<HandlerResult>,
    },
    /// Stops the call `seq`, by stopping the whole child. A child that still runs at `force_at` is killed.
    Stop { seq: u64, force_at: Instant },
}
