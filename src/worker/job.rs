//! A job: one delivery, and all that the replica knows of it from its arrival to its ack.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use serde_json::value::RawValue;
use tokio::time::Instant;
use tracing::error_span;

use super::batch::ack_order::AckOrder;
use super::crash_guard::marks::CrashHistory;
use super::database::session::DatabaseSession;
use super::job_log::JobLog;
use super::outcome::{Attempts, Outcome};
use super::shared::{JobType, Shared};
use crate::broker::Delivery;
use crate::config::{Config, JobConfig, RetryConfig};
use crate::decode::Timing;
use crate::job::{JobDocument, Message};
use crate::store::{
    CheckpointName, DebouncedJob, Grant, LockRequest, Outputs, Position, Receipt, Store,
};
use crate::telemetry::{OutcomeLabel, Span};

static EMPTY_REQUEST: LazyLock<Arc<LockRequest>> = LazyLock::new(Arc::default);

/// Every delivery becomes a `Job`, even one that cannot be decoded. A job has one owner at a time: the
/// task that prepares it, then the dispatcher's table, and then the task that settles it.
pub(super) struct Job {
    pub shared: Arc<Shared>,
    /// The config at the time of the job's arrival.
    pub config: Arc<Config>,
    pub delivery: Delivery,
    /// The index of the job's queue in `Shared::queues`.
    pub queue: usize,
    pub arrived: Instant,
    pub span: Span,
    /// The job's line in the log, if the config has `log.jobs`.
    pub log: Option<Box<JobLog>>,
    /// Tells the dispatcher that the job waits for a server. It is set while a task owns the job.
    pub on_held_up: Option<Box<dyn Fn() + Send + Sync>>,

    // Decoding sets these.
    /// The type is `None` if no job of the config takes the message.
    pub job_type: Option<Arc<JobType>>,
    /// The id is `None` if decoding failed before it found one.
    pub id: Option<Arc<str>>,
    /// The message has no id, so this delivery has been given one, which a redelivery will not have.
    pub has_generated_id: bool,
    /// The idempotency key that the job had under each earlier name that `formerly` lists in its config. Outputs that
    /// are sent again from such a name's record derive their ids from that key, as they did the first time.
    pub former_idempotency_keys: Vec<String>,
    /// The attempts that were spent before this delivery's run.
    pub spent_attempts: u32,
    /// When the job may start, and when it expires.
    pub timing: Timing,
    /// The job's tenant, if its queue has `fair_by`.
    pub tenant: Option<Arc<str>>,
    /// Decoding has found nothing that keeps the job from running. Until then `request` is empty.
    pub has_lock_request: bool,
    /// What the job asks of Redis: its locks, and the records that would make it a duplicate.
    pub request: Arc<LockRequest>,

    // Each of these is set only for a job that uses the feature.
    pub receipt: Option<Receipt>,
    pub debounced: Option<Arc<DebouncedJob>>,
    /// What is known of the crashes during a redelivered job's earlier runs.
    pub crash_history: Option<Arc<CrashHistory>>,
    /// For a `then` job, how the children of its fan-in have ended.
    pub children: Option<Arc<RawValue>>,
    /// Where the job's checkpoint is kept, if it may have one.
    pub checkpoint_name: Option<Arc<CheckpointName>>,
    /// In a batch, the job that sends for them all may have to be acked before the others.
    pub ack_order: Option<AckOrder>,

    // The dispatcher sets these as the job locks, runs and commits.
    /// Redis's answer to the request, which is kept from its arrival to the start of the run.
    pub grant: Option<Grant>,
    /// The token of the lease of the job's latest run.
    pub token: Option<u64>,
    /// The handler has been called for this delivery.
    pub has_run: bool,
    /// How often an optimistic run has had to be repeated.
    pub conflicts: u32,
    pub outcome: Option<Outcome>,
    /// Redis's replicas must have all writes up to this position before the job is settled.
    pub redis_position: Option<Position>,
    /// The job's commit in Redis has freed its place in an ordered queue.
    pub has_freed_place: bool,
}

impl Job {
    pub fn new(
        shared: &Arc<Shared>,
        config: Arc<Config>,
        queue: usize,
        delivery: Delivery,
        job_type: Option<Arc<JobType>>,
        id: Option<Arc<str>>,
    ) -> Box<Self> {
        let message = delivery.message();
        let span = shared.tracer.delivery_span(&shared.queues[queue], message, delivery.tag());
        span.set_attribute(
            "leasehold.job",
            job_type.as_ref().map_or("", |job_type| &job_type.name),
        );
        Box::new(Self {
            shared: shared.clone(),
            queue,
            arrived: Instant::now(),
            span,
            log: config.log.jobs.then(|| JobLog::new(message)),
            on_held_up: None,
            job_type,
            id,
            has_generated_id: false,
            former_idempotency_keys: Vec::new(),
            spent_attempts: message.own_headers.attempts,
            timing: Timing::default(),
            tenant: None,
            has_lock_request: false,
            request: EMPTY_REQUEST.clone(),
            receipt: None,
            debounced: None,
            crash_history: None,
            children: None,
            checkpoint_name: None,
            ack_order: None,
            grant: None,
            token: None,
            has_run: false,
            conflicts: 0,
            outcome: None,
            redis_position: None,
            has_freed_place: false,
            config,
            delivery,
        })
    }

    pub fn message(&self) -> &Arc<Message> {
        self.delivery.message()
    }

    /// The job's name in the config.
    pub fn name(&self) -> Option<&str> {
        self.job_type.as_ref().map(|job_type| &*job_type.name)
    }

    pub fn settings(&self) -> Option<&JobConfig> {
        self.config.jobs.get(self.name()?)
    }

    pub fn queue_name(&self) -> &str {
        &self.shared.queues[self.queue]
    }

    /// The id by which logs and fan-ins name the job, which for want of its own is its message's.
    pub fn shown_id(&self) -> Option<&str> {
        self.id.as_deref().or(self.message().properties.message_id.as_deref())
    }

    pub fn store(&self) -> Option<&Store> {
        self.shared.store.as_ref()
    }

    pub fn database(&self) -> Option<&DatabaseSession> {
        self.job_type.as_ref()?.database()
    }

    pub fn retry_settings(&self) -> RetryConfig {
        self.settings().map_or_else(RetryConfig::default, |settings| settings.retry)
    }

    /// `unrouted` counts the deliveries since the last attempt for which a replica had no job. They spend no
    /// attempt.
    pub fn attempts(&self) -> Attempts {
        Attempts {
            spent: self.spent_attempts,
            unrouted: self.message().own_headers.unrouted_count,
            allowed: self.retry_settings().attempts,
        }
    }

    /// Makes room in the queue's window, so that a job which waits for a server keeps no other job out.
    pub fn note_held_up(&self) {
        if let Some(tell_dispatcher) = &self.on_held_up {
            tell_dispatcher();
        }
    }

    /// Whether to keep trying a server. A delivery that can no longer be acked comes again anyway,
    /// and a drain does not wait for a server that is down.
    pub fn is_worth_waiting(&self) -> bool {
        self.delivery.can_be_acked() && !self.shared.draining.is_cancelled()
    }

    /// Whether the producer gets an answer on the message's `reply_to`. It does if the message says that its sender
    /// waits for one, or if the queue answers every message.
    pub fn is_to_be_answered(&self) -> bool {
        let message = self.message();
        message.properties.reply_to.is_some()
            && (message.own_headers.is_result_awaited
                || self.config.queues[self.queue_name()].answer)
    }

    /// Whether a job that is done with these outputs has anything to send before its ack.
    pub fn has_to_send(&self, outputs: &Outputs) -> bool {
        // The end of a child or a `then` job must be reported to its fan-in. A scheduled job has an origin too, and so
        // counts here, though it has nothing to report.
        let has_origin = self.message().own_headers.origin.is_some();
        outputs.has_messages() || self.is_to_be_answered() || has_origin
    }

    pub fn is_revoked(&self) -> bool {
        let labels = self.request.task_labels.as_ref();
        labels.is_some_and(|labels| self.shared.cancels.lock().contains(&labels.revoked))
    }

    /// Whether the job has a place in an ordered queue that no commit has freed.
    pub fn holds_place(&self) -> bool {
        self.message().own_headers.place.is_some() && !self.has_freed_place
    }

    /// The trace context that the job's handler and its messages continue.
    pub fn traceparent(&self, span: &Span) -> Option<String> {
        span.traceparent().or_else(|| self.message().text_header("traceparent").map(str::to_owned))
    }

    /// The job's document, with no state, for a run that starts `now` within `span`.
    pub fn document(&self, job_type: &JobType, span: &Span, now: SystemTime) -> JobDocument {
        let settings = &self.config.jobs[&*job_type.name];
        JobDocument {
            queue: job_type.queue.clone(),
            job: job_type.name.clone(),
            id: self.id.clone().unwrap_or_else(|| self.shown_id().unwrap_or_default().into()),
            has_own_id: settings.id.is_some(),
            attempt: self.spent_attempts + 1,
            fence: self.token.filter(|_| !self.request.keys.is_empty()),
            claim: None,
            message: self.message().clone(),
            keys: self.request.keys.clone(),
            state: Vec::new(),
            children: self.children.clone(),
            checkpoint: None,
            status: Arc::default(),
            jobs: Vec::new(),
            deadline: now + *settings.timeout,
            traceparent: self.traceparent(span),
        }
    }

    /// Why a job that has its locks must not start after all.
    pub fn outcome_before_start(&self, now: SystemTime) -> Option<Outcome> {
        // The broker has the message again, and another replica may have run and forgotten it by now.
        if self.receipt.is_some() && !self.delivery.can_be_acked() {
            return Some(Outcome::Requeued);
        }
        // A later job with the same debounce key has come.
        if self.debounced.as_ref().is_some_and(|debounced| debounced.is_overtaken()) {
            return Some(Outcome::Superseded);
        }
        self.timing.check_expiry(now).err().map(|cause| self.attempts().dead_without_run(cause))
    }

    /// The span that names the job in log lines.
    pub fn log_span(&self) -> tracing::Span {
        let (job, id) = (self.name().unwrap_or_default(), self.shown_id());
        error_span!("job", job, id, trace_id = self.span.trace_id())
    }

    /// Counts, logs and traces how the job has ended. Dropping the returned delivery hands it back.
    pub fn finish(self: Box<Self>, label: OutcomeLabel) -> (Delivery, Option<Receipt>) {
        if let Some(log) = &self.log {
            log.write(self.name(), self.shown_id(), self.arrived, label);
        }
        match &self.job_type {
            Some(job_type) => job_type.metrics.outcomes.count(label),
            None => self.shared.metrics.unrouted.count(label),
        }
        self.span.finish(label);
        (self.delivery, self.receipt)
    }
}
