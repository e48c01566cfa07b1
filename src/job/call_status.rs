//! What a running call's handler and the worker tell each other, between the job document and the reply.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::progress::Progress;

/// Why a job is told to stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum StopReason {
    /// The job has run for its `timeout`.
    Timeout,
    /// The operator has cancelled the job, or it has given a checkpoint that cannot be saved.
    Cancel,
    /// The job's lease is lost, or is about to be.
    Lease,
    /// The drain has reached its deadline.
    Drain,
}

impl StopReason {
    /// Whether the job's keys cannot be held for it any longer, so that its code must end at once.
    pub(crate) fn must_end_now(self) -> bool {
        matches!(self, Self::Lease | Self::Drain)
    }
}

/// What a handler says of a job that it has not finished.
#[derive(Debug, Default)]
pub(crate) struct RunUpdate {
    pub checkpoint: Option<Box<RawValue>>,
    pub progress: Option<Progress>,
}

/// From when a call's timeout counts.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum TimeoutStart {
    #[default]
    StartOfCall,
    /// The call waits for a child process to start, which is no fault of the job's.
    AwaitingChild,
    At(Instant),
    /// The child has replaced the timeout with one of its own, which its task enforces.
    Replaced,
}

/// The handler writes here as often as it likes, and only the latest values are kept. The worker looks now and then.
#[derive(Debug, Default)]
pub(crate) struct CallStatus(Mutex<CallState>);

#[derive(Debug, Default)]
struct CallState {
    checkpoint: Option<Arc<RawValue>>,
    is_checkpoint_new: bool,
    progress: Option<Box<Progress>>,
    timeout_start: TimeoutStart,
    stop_reason: Option<StopReason>,
    has_handler_seen_stop: bool,
}

impl CallStatus {
    /// Takes note of what an earlier run of the job has saved.
    pub fn resume_from(&self, checkpoint: Arc<RawValue>, progress: Option<Progress>) {
        let mut state = self.0.lock();
        (state.checkpoint, state.progress) = (Some(checkpoint), progress.map(Box::new));
    }

    pub fn update(&self, RunUpdate { checkpoint, progress }: RunUpdate) {
        let mut state = self.0.lock();
        if let Some(progress) = progress {
            state.progress = Some(Box::new(progress));
        }
        let known = state.checkpoint.as_deref().map_or("null", RawValue::get);
        if let Some(checkpoint) = checkpoint.filter(|it| it.get() != known && it.get() != "null") {
            (state.checkpoint, state.is_checkpoint_new) = (Some(checkpoint.into()), true);
        }
    }

    /// Returns the checkpoint if it has changed since this was last called.
    pub fn take_new_checkpoint(&self) -> Option<Arc<RawValue>> {
        let mut state = self.0.lock();
        std::mem::take(&mut state.is_checkpoint_new).then(|| state.checkpoint.clone())?
    }

    pub fn progress(&self) -> Option<Progress> {
        self.0.lock().progress.as_deref().cloned()
    }

    pub fn set_timeout_start(&self, start: TimeoutStart) {
        self.0.lock().timeout_start = start;
    }

    /// Whether a call that was `started` then has run for its `timeout` by `now`.
    pub fn has_timed_out(&self, started: Instant, timeout: Duration, now: Instant) -> bool {
        // The first comparison spares the usual call the lock.
        now >= started + timeout
            && match self.0.lock().timeout_start {
                TimeoutStart::StartOfCall => true,
                TimeoutStart::At(start) => now >= start + timeout,
                TimeoutStart::AwaitingChild | TimeoutStart::Replaced => false,
            }
    }

    /// Keeps the first reason, unless only a later one `must_end_now`. Returns the reason that stands.
    pub fn set_stop_reason(&self, reason: StopReason) -> StopReason {
        let known = &mut self.0.lock().stop_reason;
        known.take_if(|known| reason.must_end_now() && !known.must_end_now());
        *known.get_or_insert(reason)
    }

    pub fn stop_reason(&self) -> Option<StopReason> {
        self.0.lock().stop_reason
    }

    /// As `stop_reason`, for the job's own code.
    pub fn show_stop_reason_to_handler(&self) -> Option<StopReason> {
        let mut state = self.0.lock();
        state.has_handler_seen_stop = state.stop_reason.is_some();
        state.stop_reason
    }

    pub fn has_handler_seen_stop(&self) -> bool {
        self.0.lock().has_handler_seen_stop
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_checkpoint_that_differs_from_the_last_is_new() {
        let json = |text: &str| RawValue::from_string(text.to_owned()).unwrap();
        let status = CallStatus::default();
        let new_after = |texts: &[&str]| {
            for text in texts {
                status.update(RunUpdate { checkpoint: Some(json(text)), progress: None });
            }
            status.take_new_checkpoint().map(|checkpoint| checkpoint.get().to_owned())
        };
        status.resume_from(json("1").into(), None);
        assert_eq!(new_after(&["1", "null"]), None);
        assert_eq!(new_after(&["2", "3", "3"]).as_deref(), Some("3"));
        assert_eq!(new_after(&[]), None);
    }

    #[test]
    fn a_lost_lease_replaces_a_timeout_and_is_itself_never_replaced() {
        let status = CallStatus::default();
        let after = |reason| status.set_stop_reason(reason);
        use StopReason::{Cancel, Drain, Lease, Timeout};
        assert_eq!(
            [Timeout, Cancel, Lease, Cancel, Drain].map(after),
            [Timeout, Timeout, Lease, Lease, Lease]
        );
    }
}
