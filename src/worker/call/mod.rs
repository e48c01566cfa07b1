//! One call of a handler, for one job or for a batch: starting it, and telling it to stop.
//! `outcomes` says what its end means for each job.

pub(super) mod outcomes;

use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::Instant;
use tracing::Instrument;

use super::checkpoints::{self, CheckpointLookup};
use super::crash_guard::marks::CrashHistory;
use super::crash_guard::run_marked;
use super::database::claim::run_under_claim;
use super::database::outcome::ClaimResult;
use super::debounce;
use super::outcome::Interruption;
use super::shared::{JobType, Shared};
use crate::config::Period;
use crate::database::Claim;
use crate::handler::{HandlerResult, STOP_GRACE};
use crate::job::{CallStatus, JobDocument, Reply, StopReason};
use crate::store::DebouncedJob;
use crate::telemetry::Span;

/// All that a call needs.
pub(super) struct NewCall {
    pub job_type: Arc<JobType>,
    pub document: JobDocument,
    pub timeout: Period,
    /// The crash history of each of the call's jobs that has been redelivered.
    pub crash_histories: Vec<Arc<CrashHistory>>,
    /// An entry for each of the call's jobs that has a `debounce`.
    pub debounced: Vec<Arc<DebouncedJob>>,
    /// The claim of a call whose jobs have a database.
    pub claim: Option<Claim>,
    /// This is set if the job may have a checkpoint.
    pub checkpoint: Option<CheckpointLookup>,
    pub trace_span: Span,
    pub log_span: tracing::Span,
}

pub(super) struct RunningCall {
    pub started: Instant,
    /// The first reason for which the handler was told to stop, or else a cancel that came later.
    pub interruption: Option<Interruption>,
    /// The reply that fails a call whose checkpoint cannot be saved.
    pub checkpoint_failure: Option<Box<Reply>>,
    pub status: Arc<CallStatus>,
    timeout: Period,
    /// Tells the handler to stop, and at what time it is killed.
    stop: watch::Sender<Option<Instant>>,
    /// The span is only held, so that it ends with the call.
    _trace_span: Span,
}

impl NewCall {
    /// Starts the call. `on_end` is called once the handler is gone, or cannot be waited for.
    pub fn start(
        self,
        shared: &Arc<Shared>,
        now: Instant,
        on_end: impl FnOnce(HandlerResult, Vec<ClaimResult>) + Send + 'static,
    ) -> RunningCall {
        let Self {
            job_type,
            mut document,
            crash_histories,
            debounced,
            claim,
            checkpoint,
            log_span,
            ..
        } = self;
        let status = document.status.clone();
        let (stop, stopping) = watch::channel(None);
        if crash_histories.is_empty()
            && debounced.is_empty()
            && claim.is_none()
            && checkpoint.is_none()
        {
            // Most calls have nothing around them, and so need no task.
            job_type
                .handler
                .start_call(document, stopping, log_span, |result| on_end(result, Vec::new()));
        } else {
            let shared = shared.clone();
            let task = async move {
                // A job is superseded, or Redis could not say. With `Unavailable` the jobs start again at no
                // attempt, and a superseded one then ends.
                if !debounce::may_start(&shared, &debounced).await {
                    return on_end(HandlerResult::Unavailable, Vec::new());
                }
                if let Some(lookup) = checkpoint
                    && let Err(result) = checkpoints::load(&shared, &lookup, &mut document).await
                {
                    return on_end(result, Vec::new());
                }
                let handler = job_type.handler.call(document, stopping.clone());
                // A redelivered job has a mark while it runs, which only a crash does not clear.
                let run = run_marked(&shared, &crash_histories, handler);
                let Some((session, claim)) = job_type.database().zip(claim) else {
                    return on_end(run.await, Vec::new());
                };
                let (result, claims) =
                    run_under_claim(session, &claim, stopping, &shared.draining, run).await;
                on_end(result, claims);
            };
            tokio::spawn(task.instrument(log_span));
        }
        let (timeout, _trace_span) = (self.timeout, self.trace_span);
        RunningCall {
            started: now,
            interruption: None,
            checkpoint_failure: None,
            status,
            timeout,
            stop,
            _trace_span,
        }
    }
}

impl RunningCall {
    /// Tells the handler to stop. It is killed after `STOP_GRACE`, or at `gone_by` if that is sooner.
    pub fn interrupt(&mut self, why: Interruption, now: Instant, gone_by: Option<Instant>) {
        // A job can run on for long after its timeout, and must not be retried if it is cancelled meanwhile.
        if self.interruption.is_none() || why == Interruption::Cancel {
            self.interruption = Some(why);
        }
        self.stop(why.into(), now, gone_by);
    }

    /// Stops a call whose checkpoint cannot be saved. It ends with this reply.
    pub fn fail_for_checkpoint(&mut self, checkpoint_failure: Box<Reply>, now: Instant) {
        self.checkpoint_failure.get_or_insert(checkpoint_failure);
        self.stop(StopReason::Cancel, now, None);
    }

    fn stop(&self, reason: StopReason, now: Instant, gone_by: Option<Instant>) {
        self.status.set_stop_reason(reason);
        self.stop.send_modify(|kill_at| {
            *kill_at = [*kill_at, gone_by, Some(now + STOP_GRACE)].into_iter().flatten().min();
        });
    }

    pub fn enforce_timeout(&mut self, now: Instant) {
        let is_stopped = self.interruption.is_some() || self.checkpoint_failure.is_some();
        if !is_stopped && self.status.has_timed_out(self.started, *self.timeout, now) {
            self.interrupt(Interruption::Timeout(self.timeout), now, None);
        }
    }
}
