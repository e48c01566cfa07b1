//! What the worker's other tasks tell the dispatcher, and what it tells a queue's intake.

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::database::Verdict;
use super::received::Prepared;
use crate::admission::JobId;
use crate::broker::Delivery;
use crate::handler::HandlerResult;
use crate::store::{Answer, Controls, Subject};

/// Sending fails only once the dispatcher has ended, when nothing is left to tell.
pub(super) type Events = UnboundedSender<Event>;

pub(super) enum Event {
    /// The queue has a new connection, which takes nothing until it is given a window.
    Connected {
        queue: usize,
        commands: UnboundedSender<Command>,
        /// Its first window cannot be changed, only stopped and started.
        has_fixed_window: bool,
    },
    Disconnected {
        queue: usize,
    },
    Delivered {
        queue: usize,
        delivery: Delivery,
        /// What its body counts for in `bounds.held`.
        bytes: usize,
    },
    /// The broker has back all that was handed back since the queue's window was last set to 0.
    HandedBack {
        queue: usize,
    },
    /// The queue's consumers have been counted.
    Counted {
        queue: usize,
        has_others: bool,
    },
    /// It has been matched or looked up, or the crash-loop guard has been asked about it again.
    Reassessed {
        job: JobId,
        prepared: Box<Prepared>,
    },
    Ended {
        job: JobId,
        ending: HandlerResult,
        /// Set if the job has a database.
        verdict: Option<Box<Verdict>>,
    },
    BatchEnded {
        first: JobId,
        ending: HandlerResult,
    },
    /// The broker does not take what must be published before its ack.
    HeldUp {
        job: JobId,
    },
    Settled {
        job: JobId,
    },
    Ordered(Controls),
    Asked(Subject, oneshot::Sender<Answer>),
    Reconfigured,
    /// Jobs or acks that have waited for the witness may go on.
    WitnessChanged,
    /// The broker has answered after an outage of Redis, unless Redis failed again before it had the receipts.
    DeliveriesConfirmed {
        has_receipts: bool,
    },
    /// Start no more jobs, and end when none is left.
    Drain,
    /// Stop the jobs that still run.
    Halt,
}

pub(super) enum Command {
    Resize(usize),
    /// It comes after the resize, or the delivery would come straight back to us.
    HandBack(Delivery),
}
