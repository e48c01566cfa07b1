//! What the end of a call means for each of its jobs. The daemon and `leasehold try` both decide that
//! here. There is no I/O, and `outcome/tests.rs` has the table of cases.

use crate::admission::PerJob;
use crate::handler::HandlerResult;
use crate::job::Reply;
use crate::worker::batch::reply::{CalledJob, CalledJobs, split_reply};
use crate::worker::database::outcome::{ClaimResult, outcome_of_claim};
use crate::worker::outcome::{Interruption, Outcome, RerunCause, outcome_of_run};

pub(crate) struct CallEnd {
    pub result: HandlerResult,
    /// Why the replica told the call to stop, if it did.
    pub interruption: Option<Interruption>,
    /// What the database says of the job's claim, if the job has a database.
    pub claim: Option<ClaimResult>,
}

impl CallEnd {
    /// Whether the handler may still be at work elsewhere, so that its locks must be left to lapse.
    pub fn may_still_run(&self) -> bool {
        // An `Abandoned` call was told to stop and may not have. A `Disconnected` one lost its connection first.
        // A transaction that has committed is over, wherever its handler is.
        matches!(self.result, HandlerResult::Abandoned | HandlerResult::Disconnected { .. })
            && !self.claim.as_ref().is_some_and(ClaimResult::has_committed)
    }
}

/// Returns an outcome for each of the call's jobs, in their order.
pub(crate) fn outcomes_of_call(end: CallEnd, call: &CalledJobs) -> PerJob<Outcome> {
    let CallEnd { result, interruption, claim } = end;
    let Some(first) = call.members.first() else { return PerJob::new() };
    let result = match result {
        HandlerResult::Replied(Reply::Done(done)) => match split_reply(done, call) {
            Ok(replies) if claim.is_none() && interruption != Some(Interruption::Cancel) => {
                let outcome_of = |(reply, member): (Reply, &CalledJob)| {
                    let result = HandlerResult::Replied(reply);
                    outcome_of_run(result, None, member.attempts, call.settings)
                };
                return replies.into_iter().zip(&call.members).map(outcome_of).collect();
            }
            // A job with a database is alone in its call, and a cancel outranks any reply.
            Ok(mut replies) => HandlerResult::Replied(replies.swap_remove(0)),
            // A reply that cannot be accepted is replaced with one that fails the call.
            Err(refusal) => HandlerResult::Replied(*refusal),
        },
        other => other,
    };
    let outcome = match claim {
        Some(claim) => outcome_of_claim(claim, result, interruption, first.attempts, call),
        None => outcome_of_run(result, interruption, first.attempts, call.settings),
    };
    match &call.members[..] {
        [_] => PerJob::from([outcome]),
        members => members.iter().map(|member| share_of(&outcome, member)).collect(),
    }
}

/// What it means for one job of a batch that the call as a whole has not succeeded.
fn share_of(outcome: &Outcome, member: &CalledJob) -> Outcome {
    match outcome {
        // Nothing tells which job is to blame, so none spends an attempt. The batch's halves run by themselves,
        // and are halved again until a job fails alone.
        Outcome::Retried { cause, .. } | Outcome::Dead { cause, .. } => {
            Outcome::RerunInReplica(RerunCause::BatchFailed(cause.error.clone()))
        }
        Outcome::Cancelled if member.is_cancelled => Outcome::Cancelled,
        Outcome::Cancelled => Outcome::RerunInReplica(RerunCause::OtherJobCancelled),
        Outcome::Deferred(deferral) => Outcome::Deferred(deferral.clone()),
        Outcome::RerunInReplica(cause) => Outcome::RerunInReplica(cause.clone()),
        _ => Outcome::Requeued,
    }
}
