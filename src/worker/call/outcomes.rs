//! What the end of a call means for each of its jobs. The daemon and `leasehold try` both decide that
//! here. There is no I/O, and `outcome/tests.rs` has the table of cases.

use crate::admission::PerJob;
use crate::handler::HandlerResult;
use crate::job::Reply;
use crate::worker::batch::reply::{CalledJob, CalledJobs, split_reply};
use crate::worker::database::outcome::{
    ClaimResult, add_committed_failures, find_contradictions, hold_back_unless_sendable,
    outcome_of_claim,
};
use crate::worker::outcome::{Interruption, Outcome, RerunCause, outcome_of_run};

pub(crate) struct CallEnd {
    pub result: HandlerResult,
    /// Why the replica told the call to stop, if it did.
    pub interruption: Option<Interruption>,
    /// What the database says of each of the call's jobs. The list is empty if they have no database.
    pub claims: Vec<ClaimResult>,
}

impl CallEnd {
    /// The failure for a checkpoint that cannot be saved stands in for any result but work that is finished.
    pub fn new(
        result: HandlerResult,
        checkpoint_failure: Option<Box<Reply>>,
        interruption: Option<Interruption>,
        claims: Vec<ClaimResult>,
    ) -> Self {
        let result = match (result, checkpoint_failure) {
            (result @ HandlerResult::Replied(Reply::Done(_)), _) | (result, None) => result,
            (_, Some(failure)) => HandlerResult::Replied(*failure),
        };
        Self { result, interruption, claims }
    }

    /// Whether the database has a commit of each of the call's jobs.
    pub fn has_committed(&self) -> bool {
        !self.claims.is_empty() && self.claims.iter().all(ClaimResult::has_committed)
    }

    /// Whether the handler may still be at work elsewhere, so that its locks must be left to lapse.
    pub fn may_still_run(&self) -> bool {
        // An `Abandoned` call was told to stop and may not have. A `Disconnected` one lost its connection first.
        // A transaction that has committed is over, wherever its handler is.
        matches!(self.result, HandlerResult::Abandoned | HandlerResult::Disconnected { .. })
            && !self.has_committed()
    }
}

/// Returns an outcome for each of the call's jobs, in their order.
pub(crate) fn outcomes_of_call(end: CallEnd, call: &CalledJobs) -> PerJob<Outcome> {
    let CallEnd { result, interruption, claims } = end;
    let claims = hold_back_unless_sendable(claims, call);
    let mut contradictions = find_contradictions(&claims, &result, call.settings).into_iter();
    // A `done` reply is split into one for each job. Any other result is that of the whole call.
    let (replies, of_call) = match result {
        HandlerResult::Replied(Reply::Done(mut done)) => {
            add_committed_failures(&mut done, &claims);
            match split_reply(done, call) {
                Ok(replies) => (replies, HandlerResult::Unavailable),
                // A reply that cannot be accepted is replaced with one that fails the call.
                Err(refusal) => (PerJob::new(), HandlerResult::Replied(*refusal)),
            }
        }
        other => (PerJob::new(), other),
    };
    let (mut replies, mut claims) = (replies.into_iter(), claims.into_iter());
    let outcome_of = |member: &CalledJob| {
        let (reply, claim) = (replies.next(), claims.next());
        // A cancel outranks any reply, but no other interruption counts once the handler has answered for each job.
        let is_answered = reply.is_some() && interruption != Some(Interruption::Cancel);
        let interruption = interruption.filter(|_| !is_answered);
        let is_own = is_answered || claim.as_ref().is_some_and(ClaimResult::decides_alone);
        let result = reply.map_or_else(|| of_call.clone(), HandlerResult::Replied);
        let mut outcome = match claim {
            Some(claim) => outcome_of_claim(claim, result, interruption, member, call),
            None => outcome_of_run(result, interruption, member.attempts, call.settings),
        };
        if let (Some(contradiction), Outcome::Done(success)) = (contradictions.next(), &mut outcome)
        {
            success.contradiction = contradiction;
        }
        if is_own || call.members.len() == 1 { outcome } else { share_of(outcome, member) }
    };
    call.members.iter().map(outcome_of).collect()
}

/// What it means for one job of a batch that the call as a whole has not succeeded.
fn share_of(outcome: Outcome, member: &CalledJob) -> Outcome {
    match outcome {
        // Nothing tells which job is to blame, so none spends an attempt. The batch's halves run by themselves,
        // and are halved again until a job fails alone.
        Outcome::Retried { cause, .. } | Outcome::Dead { cause, .. } => {
            Outcome::RerunInReplica(RerunCause::BatchFailed(cause.error))
        }
        Outcome::Cancelled if member.is_cancelled => Outcome::Cancelled,
        Outcome::Cancelled => Outcome::RerunInReplica(RerunCause::OtherJobCancelled),
        other => other,
    }
}
