//! What a call asks of the task that talks to a child.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use crate::handler::result::HandlerResult;
use crate::job::JobDocument;

/// The channel to a child's task. It needs no bound, as it carries only the calls of jobs that the replica holds, the
/// requests to stop them, and notices, which the task takes at once.
pub(super) type RequestSender = mpsc::UnboundedSender<ChildRequest>;

pub(super) enum ChildRequest {
    /// Sends `line` to the child, which must reply to it. Dropping `caller` tells the caller that the call
    /// did not run to its end, through no fault of its own.
    Call { seq: u64, subject: CallSubject, line: Vec<u8>, caller: oneshot::Sender<HandlerResult> },
    /// Stops the call `seq`, whose status has the reason. `child_task/stopping.rs` says what happens at `force_at`.
    Stop { seq: u64, force_at: Instant },
    /// Stops the whole child. Its jobs that were not being stopped run again at no attempt.
    StopChild,
    /// Sends a line that has no reply.
    Notify(Vec<u8>),
    /// Sends the monitor's note for the children, which replaces any earlier one that is still unsent.
    Note(Vec<u8>),
}

pub(super) enum CallSubject {
    /// The call runs a job, and takes up some of the child's capacity.
    Job { document: Arc<JobDocument> },
    /// The call tells a monitor how a job has ended.
    Ending { document: Arc<JobDocument> },
}

impl CallSubject {
    pub fn is_ending(&self) -> bool {
        matches!(self, Self::Ending { .. })
    }

    pub fn document(&self) -> &JobDocument {
        let (Self::Job { document } | Self::Ending { document }) = self;
        document
    }
}
