//! Tells a handler's monitor of a job whose end the handler may not know, so that a framework can store the task's
//! result and run what follows from it. The job is acked only after that, so a crash repeats the telling.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{sleep, timeout};
use tracing::{error, warn};

use crate::decode;
use crate::handler::HandlerResult;
use crate::job::{DeathReason, Ending, JobDocument, Message, Reply};
use crate::worker::job::Job;
use crate::worker::outcome::Outcome;
use crate::worker::redis_calls::GaveUp;

/// A monitor that fails so often on one ending is not asked again, as the message itself is most likely the cause.
const MAX_FAILURES: u32 = 3;
const PAUSE: Duration = Duration::from_secs(1);
/// A job that has waited this long for the monitor stops counting towards its queue's window.
const HELD_UP_AFTER: Duration = Duration::from_secs(2);

/// Waits for as long as the monitor is down, or says that what it depends on is.
pub(in crate::worker) async fn tell_monitor(job: &Job, outcome: &Outcome) -> Result<(), GaveUp> {
    let Some(job_type) = job.job_type.as_ref().filter(|it| it.handler.has_monitor()) else {
        return Ok(());
    };
    let Some(ending) = ending_of(job, outcome) else { return Ok(()) };
    let document = Arc::new(JobDocument {
        fence: None,
        children: None,
        message: message_for_monitor(job, outcome),
        ..job.document(job_type, &job.span, SystemTime::now())
    });
    let (mut failures, mut has_warned) = (0, false);
    loop {
        let telling = job_type.handler.tell_monitor_of_ending(document.clone(), &ending);
        match await_reply(job, telling).await? {
            HandlerResult::Replied(Reply::Done(_)) => return Ok(()),
            HandlerResult::Replied(Reply::Retry { error, .. } | Reply::Reject { error, .. }) => {
                failures += 1;
                if failures == MAX_FAILURES {
                    error!(error, "the monitor could not report how the job has ended");
                    return Ok(());
                }
            }
            HandlerResult::Replied(Reply::Unavailable { error }) if !has_warned => {
                has_warned = true;
                warn!(error, "the job is held until the monitor can report how it has ended");
            }
            _ => {}
        }
        job.note_held_up();
        sleep(PAUSE).await;
        if !job.is_worth_waiting() {
            return Err(GaveUp);
        }
    }
}

async fn await_reply(
    job: &Job,
    telling: impl Future<Output = HandlerResult>,
) -> Result<HandlerResult, GaveUp> {
    let mut telling = Box::pin(telling);
    loop {
        match timeout(HELD_UP_AFTER, &mut telling).await {
            Ok(result) => return Ok(result),
            Err(_) if job.is_worth_waiting() => job.note_held_up(),
            Err(_) => return Err(GaveUp),
        }
    }
}

fn ending_of<'a>(job: &Job, outcome: &'a Outcome) -> Option<Ending<'a>> {
    let lineage = job.delivery.lineage();
    // An earlier run of this very message may be the one that committed, and may have died just after that.
    let may_have_run = job.has_run || lineage.was_redelivered || lineage.is_replayed;
    Some(match outcome {
        Outcome::Done(success) if success.lacks_done_reply => {
            Ending::Committed { result: success.outputs.result() }
        }
        Outcome::Duplicate(outputs) if may_have_run && job.database().is_some() => {
            Ending::Committed { result: outputs.result() }
        }
        Outcome::Duplicate(_) => Ending::Duplicate,
        Outcome::Cancelled => {
            Ending::Cancelled { was_running: job.has_run, revoked: job.is_revoked() }
        }
        Outcome::Superseded => Ending::Superseded,
        Outcome::MaybeDone(_) => Ending::Dead {
            reason: DeathReason::MaybeDone.as_str(),
            error: "either this message or an equal one has been applied",
        },
        Outcome::Dead { cause, .. } if cause.reason != DeathReason::Rejected => {
            Ending::Dead { reason: cause.reason.as_str(), error: &cause.error }
        }
        _ => return None,
    })
}

/// The job's message, without its body if that is what the job has died of.
fn message_for_monitor(job: &Job, outcome: &Outcome) -> Arc<Message> {
    let (message, bound) = (job.message(), job.config.bounds.body.0);
    let has_crashed = outcome.failure().is_some_and(|cause| cause.reason == DeathReason::Crashed);
    // A job that has a lock request has been decoded, and so is within the bound.
    let is_too_large =
        || !job.has_lock_request && message.inflated_size(bound.saturating_add(1)) > bound;
    // Only a large or compressed body, which `is_slow` finds, can be that.
    if decode::is_slow(message) && (has_crashed || is_too_large()) {
        return Arc::new(message.with_body(Vec::new()));
    }
    message.clone()
}
