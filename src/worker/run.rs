//! One call of a job's handler, under its timeout and its lease.

use std::pin::pin;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::path::Job;
use super::pool::Slot;
use super::wait::{Counted, Grant};
use crate::handler::Ending;
use crate::job::Document;

/// From asking a job to stop to killing it.
pub(crate) const STOP_GRACE: Duration = Duration::from_secs(2);

/// Why a job was told to stop.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Interruption {
    Timeout,
    LeaseLost,
    Drain,
    Cancel,
}

pub(super) struct Run {
    pub ending: Ending,
    pub interruption: Option<Interruption>,
}

impl Job<'_> {
    pub async fn run(&self, _slot: Slot<'_>, grant: &mut Grant) -> Run {
        let metrics = &self.lane.metrics;
        let _running = Counted::new(&metrics.running);
        let mark = match &self.suspicion {
            None => None,
            Some(suspicion) => tokio::select! {
                mark = Box::pin(self.worker.guard.mark(suspicion)) => Some(mark),
                _ = grant.keep() => return Run { ending: Ending::Stopped { hint: None }, interruption: Some(Interruption::LeaseLost) },
            },
        };

        let (span, started, now) = (self.span.child("handler"), Instant::now(), SystemTime::now());
        metrics.queued.observe(self.time_in_queue(now).max(started - self.received).as_secs_f64());
        let document = Document {
            job: self.lane.name.clone(),
            id: self.id.clone(),
            attempt: self.attempts_spent() + 1,
            fence: grant
                .lease
                .as_ref()
                .filter(|_| !self.claim.keys.is_empty())
                .map(|lease| lease.token()),
            message: self.message.clone(),
            keys: self.claim.keys.clone(),
            state: std::mem::take(&mut grant.state),
            deadline: now + *self.settings.timeout,
            traceparent: span
                .traceparent()
                .or_else(|| self.message.text_header("traceparent").map(str::to_owned)),
        };
        let run = self.call(document, grant).await;
        metrics.duration.observe(started.elapsed().as_secs_f64());
        if let Some(mark) = mark {
            mark.clear();
        }
        run
    }

    /// Zero unless the message says when it was due or sent.
    fn time_in_queue(&self, now: SystemTime) -> Duration {
        let sent = self
            .message
            .properties
            .timestamp
            .and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
        self.message
            .trail
            .due
            .or(sent)
            .and_then(|due| now.duration_since(due).ok())
            .unwrap_or_default()
    }

    async fn call(&self, document: Document, grant: &mut Grant) -> Run {
        let (stop, stopping) = watch::channel(None);
        let mut call = pin!(self.lane.handler.call(document, stopping));
        let (interruption, gone_by) = tokio::select! {
            biased;
            ending = &mut call => return Run { ending, interruption: None },
            gone_by = grant.keep() => (Interruption::LeaseLost, Some(gone_by)),
            () = sleep(*self.settings.timeout) => (Interruption::Timeout, None),
            () = self.worker.halting.cancelled() => (Interruption::Drain, None),
            () = self.cancelled() => (Interruption::Cancel, None),
        };

        // The keys are kept until the handler is gone; if they cannot be, it goes sooner.
        let grace_ends = Instant::now() + STOP_GRACE;
        stop.send_replace(Some(gone_by.map_or(grace_ends, |time| time.min(grace_ends))));
        let ending = tokio::select! {
            ending = &mut call => ending,
            gone_by = grant.keep(), if gone_by.is_none() => {
                stop.send_replace(Some(gone_by.min(grace_ends)));
                call.await
            }
        };
        Run { ending, interruption: Some(interruption) }
    }
}
