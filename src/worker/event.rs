//! What the worker's other tasks tell the dispatcher, and what the dispatcher tells a queue's intake.

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{oneshot, watch};

use super::database::outcome::ClaimResult;
use super::job::Job;
use super::prepare::decoding::DecodedMessage;
use super::series::SeriesHandle;
use crate::admission::{JobId, Source};
use crate::broker::Delivery;
use crate::handler::HandlerResult;
use crate::job::Priorities;
use crate::store::{Controls, QuestionSubject, Receipt, ReplicaAnswer};
use crate::telemetry::OutcomeLabel;

/// The way to the dispatcher.
#[derive(Clone)]
pub(super) struct Events(pub UnboundedSender<Event>);

impl Events {
    pub fn send(&self, event: impl Into<Event>) {
        // Sending fails only once the dispatcher has ended, when nothing is left to tell it.
        let _ = self.0.send(event.into());
    }
}

pub(super) enum Event {
    Job(JobEvent),
    Replica(ReplicaEvent),
}

impl From<JobEvent> for Event {
    fn from(event: JobEvent) -> Self {
        Self::Job(event)
    }
}

impl From<ReplicaEvent> for Event {
    fn from(event: ReplicaEvent) -> Self {
        Self::Replica(event)
    }
}

/// Something that moves one job along its path. They stand in the order of that path.
pub(super) enum JobEvent {
    Delivered {
        /// Here and in every other event, a queue is given by its index.
        queue: usize,
        delivery: Delivery,
        /// What the body counts for in the config's `bounds.held`, which limits the bytes that a replica holds.
        bytes: usize,
    },
    DeliveredLocally(Box<LocalDelivery>),
    /// A delivery that took time to decode has become a job.
    Decoded(JobId, Box<Job>),
    /// Redis has answered what had to be known of the job before its admission.
    LookedUp(JobId, Box<Job>),
    /// A call of a handler has ended. The call is known by its `first` job.
    CallEnded {
        first: JobId,
        result: HandlerResult,
        /// For a job with a database, this says whether the job has committed there.
        claims: Vec<ClaimResult>,
    },
    /// A publish to an overflow queue has ended, and each of its jobs is acked or handed back.
    SetAside {
        queue: usize,
        overflow: usize,
        jobs: Vec<JobId>,
    },
    /// The job waits for a server that does not answer, or does not take its messages.
    HeldUp(JobId),
    /// The job's task has ended. It has the label with which it acked the delivery, if it did.
    Settled(JobId, Option<OutcomeLabel>),
}

/// A job that the replica's own sequencer gives it, as the next of a series.
pub(super) struct LocalDelivery {
    pub queue: usize,
    pub delivery: Delivery,
    pub bytes: usize,
    /// What the sequencer has decoded, unless an earlier local delivery has taken that.
    pub decoded: Option<Box<DecodedMessage>>,
    pub receipt: Option<Receipt>,
    pub series: SeriesHandle,
}

/// Something that concerns a queue or the whole replica.
pub(super) enum ReplicaEvent {
    /// The queue has a new connection, which takes no message until it is given a window.
    Connected {
        queue: usize,
        commands: UnboundedSender<IntakeCommand>,
        connection: QueueConnection,
    },
    /// The connection has a consumer of one more overflow queue, which also waits to be given a window.
    OverflowQueueOpened {
        queue: usize,
        number: usize,
        commands: UnboundedSender<IntakeCommand>,
    },
    /// The next overflow queue cannot be opened. The intake keeps trying.
    OverflowQueueRefused {
        queue: usize,
    },
    Disconnected {
        queue: usize,
    },
    /// The broker has received all deliveries that were handed back since the window was last set to 0.
    HandedBack(Source),
    /// The broker has counted a source's messages, and whether other replicas take from it.
    Counted {
        source: Source,
        /// This is `None` if the count has failed.
        ready: Option<u32>,
        has_others: bool,
    },
    /// The operator has paused, resumed or cancelled something.
    ControlsChanged(Controls),
    /// A handler's monitor has started, or has cancelled tasks.
    MonitorsChanged,
    /// The operator asks what this replica holds of a job or a lock.
    Asked(QuestionSubject, oneshot::Sender<ReplicaAnswer>),
    Reconfigured,
    /// Jobs or acks that have waited for the witness may go on.
    WitnessChanged,
    /// The check after an outage of Redis has ended. It sends Redis the receipts that it lacks, and then asks the
    /// broker whether their deliveries can still be acked. Without `has_receipts`, Redis failed again during it.
    DeliveriesConfirmed {
        has_receipts: bool,
    },
    /// The dispatcher is to start no more jobs, and to end when none is left.
    Drain,
    /// The drain's deadline has passed, so the jobs that still run are to be stopped.
    DrainTimedOut,
}

/// What the dispatcher needs to know of a queue that has been connected.
pub(super) struct QueueConnection {
    /// Tells the intake how many overflow queues to open in all.
    pub wanted_overflow_queues: watch::Sender<usize>,
    /// The window keeps the first size that it is given, and can then only be stopped and started. That is so
    /// for a queue that has a single active consumer or is auto-delete.
    pub has_fixed_window: bool,
    pub priorities: Priorities,
}

/// A command to the intake of one source.
pub(super) enum IntakeCommand {
    /// Sets the queue's window to this many deliveries.
    Resize(usize),
    /// This is sent after any resize, or the delivery would come straight back to this replica.
    HandBack(Delivery),
    /// Has the broker count the messages of an overflow queue.
    Count,
}
