//! One call of a job's handler.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::{OptionFuture, join_all};
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::Instrument;

use super::database::{Verdict, under_claim};
use super::debounce::may_start;
use super::fate::Interruption;
use super::guard::{Mark, Suspicion};
use super::shared::Shared;
use crate::config::Period;
use crate::database::Claim;
use crate::handler::HandlerResult;
use crate::job::{JobDocument, Message};
use crate::store::DebouncedJob;
use crate::telemetry::Span;

/// From asking a job to stop to killing it.
pub(crate) const STOP_GRACE: Duration = Duration::from_secs(2);

pub(super) struct Run {
    pub started: Instant,
    pub interruption: Option<Interruption>,
    timeout: Period,
    stop: watch::Sender<Option<Instant>>,
    _span: Span,
}

/// What a run is made of.
pub(super) struct Call {
    pub job_type: usize,
    pub document: JobDocument,
    pub timeout: Period,
    /// One for each of its jobs that has been redelivered.
    pub suspicions: Vec<Arc<Suspicion>>,
    /// One for each of its jobs that has a `debounce`.
    pub debounced: Vec<Arc<DebouncedJob>>,
    /// For a job with a database.
    pub claim: Option<Claim>,
    pub span: Span,
    pub logs: tracing::Span,
}

impl Run {
    /// `ended` is called once the handler is gone, or cannot be waited for.
    pub fn start(
        shared: &Arc<Shared>,
        call: Call,
        now: Instant,
        ended: impl FnOnce(HandlerResult, Option<Box<Verdict>>) + Send + 'static,
    ) -> Self {
        let Call { job_type, document, timeout, suspicions, debounced, claim, span, logs } = call;
        let (stop, stopping) = watch::channel(None);
        if suspicions.is_empty() && debounced.is_empty() && claim.is_none() {
            let ended = |ending| ended(ending, None);
            shared.types[job_type].handler.begin(document, stopping, logs, ended);
        } else {
            let shared = shared.clone();
            let wrapped = async move {
                if !may_start(&shared, &debounced).await {
                    return ended(HandlerResult::Unavailable, None);
                }
                let job_type = &shared.types[job_type];
                let marked = async {
                    // A crash is then this job's own, and not that of another's body.
                    let is_alone = suspicions.iter().any(|it| it.must_run_alone());
                    let _no_decoding =
                        OptionFuture::from(is_alone.then(|| shared.decoders.take_all())).await;
                    let marks = join_all(suspicions.iter().map(|it| shared.guard.mark(it))).await;
                    let ending = job_type.handler.call(document, stopping.clone()).await;
                    join_all(marks.into_iter().map(Mark::clear)).await;
                    ending
                };
                let Some((link, claim)) = job_type.database.as_ref().zip(claim) else {
                    return ended(marked.await, None);
                };
                let (ending, verdict) =
                    under_claim(link, &claim, stopping.clone(), &shared.draining, marked).await;
                ended(ending, Some(verdict.into()));
            };
            tokio::spawn(wrapped.instrument(logs));
        }
        Self { started: now, interruption: None, timeout, stop, _span: span }
    }

    /// Tells the handler to stop. It is killed after its grace, or at `gone_by` if that is sooner.
    pub fn interrupt(&mut self, why: Interruption, now: Instant, gone_by: Option<Instant>) {
        self.interruption.get_or_insert(why);
        let force_at = gone_by.into_iter().fold(now + STOP_GRACE, Instant::min);
        self.stop
            .send_modify(|time| *time = Some(time.map_or(force_at, |time| time.min(force_at))));
    }

    pub fn enforce_timeout(&mut self, now: Instant) {
        if self.interruption.is_none() && now >= self.started + *self.timeout {
            self.interrupt(Interruption::Timeout(self.timeout), now, None);
        }
    }
}

/// Zero unless the message says when it was due or sent.
pub(super) fn time_in_queue(message: &Message, now: SystemTime) -> Duration {
    let sent = message
        .properties
        .timestamp
        .and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
    message
        .own_headers
        .due
        .or(sent)
        .and_then(|due| now.duration_since(due).ok())
        .unwrap_or_default()
}
