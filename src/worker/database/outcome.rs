//! The outcome of a job with a database. What the database says of the job's claim outranks whatever
//! the handler has replied. There is no I/O here.

use std::time::Duration;

use tracing::warn;

use crate::config::{Config, JobConfig};
use crate::database::{CommittedTransaction, RevokeAnswer};
use crate::handler::{
    CommittedOutputs, HandlerResult, parse_committed_failure, parse_committed_outputs,
    why_unreadable,
};
use crate::job::{DeathReason, Done, Reply, RetryAfter, name_messages};
use crate::worker::batch::reply::{CalledJob, CalledJobs};
use crate::worker::outcome::{Attempts, Deferral, Interruption, Outcome, Success, outcome_of_run};
use crate::worker::reply_checks::check_messages;

/// How long a job is deferred when another transaction keeps its rows locked, or its batch has yet to send its messages.
const BUSY_DELAY: Duration = Duration::from_secs(1);
/// So many waits for a batch's messages spend no attempt.
const MAX_WAITS_FOR_SENDER: u32 = 15;

/// What became of a call's claim, for one of its jobs.
pub(crate) enum ClaimResult {
    /// The handler did not run, as the database is down, the job was told to stop, or another job of its batch is done.
    NotIssued,
    /// The handler did not run, as another transaction stays open on the job's rows.
    Busy,
    /// The handler did not run, as the job has committed in an earlier run.
    DoneBefore(CommittedTransaction),
    Committed(CommittedTransaction),
    /// The job's batch has committed, and has listed the job as failed in this way.
    Failed(Box<Reply>),
    /// The handler answered `done` without a commit. This is the error of the job's dead letter.
    Uncommitted(String),
    /// The handler did not commit, and did not say that it had.
    Unused {
        /// The handler had been told to stop before it ended.
        was_stopped: bool,
    },
    /// The handler could not commit, as a later job took over its keys or the database lost the claim.
    Void,
    /// The drain is over, and the database has not answered.
    Unknown,
}

impl ClaimResult {
    /// Returns a result for each answer. `result` must be the handler's own, as the checks of a reply turn a faulty
    /// `done` into a retry.
    pub fn after_run(
        revoked: Vec<RevokeAnswer>,
        result: &HandlerResult,
        was_stopped: bool,
    ) -> Vec<Self> {
        let result_of = |(index, answer)| match answer {
            RevokeAnswer::Committed(commit) => Self::Committed(commit),
            RevokeAnswer::Failed(entry) => Self::Failed(parse_committed_failure(&entry).into()),
            RevokeAnswer::Unused => {
                Self::if_answered_done(result, index).unwrap_or(Self::Unused { was_stopped })
            }
            RevokeAnswer::Void => Self::if_answered_done(result, index).unwrap_or(Self::Void),
        };
        revoked.into_iter().enumerate().map(result_of).collect()
    }

    /// The result for the call's job at `index`, which has not committed, if the handler may have said that it is done.
    fn if_answered_done(result: &HandlerResult, index: usize) -> Option<Self> {
        let HandlerResult::Replied(reply) = result else { return None };
        // `why_unreadable` gives a cause if `reply` only stands in for one that was malformed or too large.
        let answer = match (reply, why_unreadable(reply)) {
            (Reply::Done(done), _) if done.failure_of(index).is_some() => return None,
            (Reply::Done(_), _) => "the handler answered done".to_owned(),
            (_, why) => format!("the handler may have answered done ({})", why?),
        };
        Some(Self::Uncommitted(format!(
            "{answer}, but no transaction of it has committed with leasehold.commit(claim) in the job's \
             database; its writes may be in the database all the same, so the job is not run again"
        )))
    }

    /// Whether this run or an earlier one has committed the job, as done or as failed.
    pub fn has_committed(&self) -> bool {
        matches!(self, Self::Committed(_) | Self::DoneBefore(_) | Self::Failed(_))
    }

    /// Whether the job's outcome is its own, however the call has gone for the other jobs of its batch.
    pub fn decides_alone(&self) -> bool {
        self.has_committed() || matches!(self, Self::Uncommitted(_))
    }
}

/// Adds the jobs that a batch has committed as failed to its reply, so that the reply's messages go to a job that is done.
pub(in crate::worker) fn add_committed_failures(done: &mut Done, claims: &[ClaimResult]) {
    for (index, claim) in claims.iter().enumerate() {
        if let ClaimResult::Failed(reply) = claim
            && done.failure_of(index).is_none()
        {
            done.each.get_or_insert_default().failed.push((index, (**reply).clone()));
        }
    }
}

/// Decides the job's outcome. `interruption` is why the job was told to stop, if it was. A `done` reply in `result`
/// must have passed `reply_checks`.
pub(in crate::worker) fn outcome_of_claim(
    claim: ClaimResult,
    result: HandlerResult,
    interruption: Option<Interruption>,
    job @ &CalledJob { attempts, has_place, .. }: &CalledJob,
    &CalledJobs { settings, config, .. }: &CalledJobs,
) -> Outcome {
    // The time that the database took is not the handler's, so it cannot make the job time out.
    let other_than_timeout = interruption.filter(|why| !matches!(why, Interruption::Timeout(_)));
    // A job that did not run, or could not commit, ends as if its handler were down, and so spends no attempt.
    let without_run =
        || outcome_of_run(HandlerResult::Unavailable, other_than_timeout, attempts, settings);
    // Outputs that cannot be sent are retried after the usual delay, as another replica may have the config that they need.
    let done = |success: Result<Success, String>| {
        success.map_or_else(|error| attempts.fail(error), Outcome::Done)
    };
    match claim {
        // The job's `remember` is over. A commit in Redis would write a record, and so start it afresh.
        ClaimResult::DoneBefore(commit) if commit.is_expired => {
            duplicate_of(commit, attempts, settings, config)
        }
        ClaimResult::DoneBefore(commit) if commit.awaits_sender && has_place => {
            wait_for_sender(job)
        }
        // The job commits in Redis, so that Redis knows of it, and is then settled as a duplicate.
        ClaimResult::DoneBefore(commit) => {
            let success = success_of(commit, Done::new(), settings, config);
            done(success.map(|success| Success { was_done_before: true, ..success }))
        }
        ClaimResult::Committed(commit) => {
            let lacks_done_reply = !matches!(result, HandlerResult::Replied(Reply::Done(_)));
            let success = success_of(commit, reply_after_commit(result), settings, config);
            done(success.map(|success| Success { lacks_done_reply, ..success }))
        }
        ClaimResult::Failed(reply) => {
            outcome_of_run(HandlerResult::Replied(*reply), None, attempts, settings)
        }
        ClaimResult::Uncommitted(error) => attempts.reject(DeathReason::Uncommitted, error),
        ClaimResult::Unused { was_stopped } => {
            let interruption = if was_stopped { interruption } else { other_than_timeout };
            outcome_of_run(result, interruption, attempts, settings)
        }
        ClaimResult::Busy if other_than_timeout.is_none() => {
            Outcome::Deferred(Deferral::NotDue(BUSY_DELAY))
        }
        ClaimResult::Void => {
            warn!("the claim became void; nothing was committed, and the job will run again");
            without_run()
        }
        ClaimResult::NotIssued | ClaimResult::Busy => without_run(),
        ClaimResult::Unknown => Outcome::Requeued,
    }
}

/// The outcome of a job that is done, and that keeps its place in an ordered queue so that no later job on its keys sends
/// anything before its batch has. The job that sends for the batch may have become a dead letter, so after some time this
/// one fails too, and then holds its keys only if the queue's `after_dead` says so.
fn wait_for_sender(job: &CalledJob) -> Outcome {
    if job.defer_replies < MAX_WAITS_FOR_SENDER {
        // Only this kind of deferral is counted in the job's headers.
        return Outcome::Deferred(Deferral::AskedByHandler(Some(RetryAfter::Exactly(BUSY_DELAY))));
    }
    job.attempts.fail(
        "the job has committed, but another job of its batch has not sent the batch's messages; mend \
         and replay that job, and then this one, which does not run again",
    )
}

/// If the messages that a batch has just committed cannot be sent, this makes its jobs with a place wait for their sender.
pub(in crate::worker) fn hold_back_unless_sendable(
    claims: Vec<ClaimResult>,
    call: &CalledJobs,
) -> Vec<ClaimResult> {
    let is_unsendable = |claim: &ClaimResult| match claim {
        ClaimResult::Committed(commit) => {
            stored_outputs(commit, call.settings, call.config).is_err()
        }
        _ => false,
    };
    let has_places = call.members.len() > 1 && call.members.iter().any(|job| job.has_place);
    if !has_places || !claims.iter().any(is_unsendable) {
        return claims;
    }
    let hold_back = |(claim, job): (_, &CalledJob)| match claim {
        ClaimResult::Committed(commit) if commit.awaits_sender && job.has_place => {
            ClaimResult::DoneBefore(commit)
        }
        other => other,
    };
    claims.into_iter().zip(&call.members).map(hold_back).collect()
}

/// The outcome of a delivery whose job has committed in an earlier run. Either the job is past its `remember`, or this
/// delivery was about to end as dead, cancelled or superseded when `end_unless_done` in settle.rs found that commit.
/// Both are settled as they are, with no retry, so stored outputs that cannot be used make a dead letter at once, with
/// the reason `Exhausted` even if attempts are left.
pub(super) fn duplicate_of(
    commit: CommittedTransaction,
    attempts: Attempts,
    settings: &JobConfig,
    config: &Config,
) -> Outcome {
    match success_of(commit, Done::new(), settings, config) {
        Ok(success) => Outcome::Duplicate(success.outputs),
        Err(error) => attempts.reject(DeathReason::Exhausted, error),
    }
}

/// Returns the `Success::contradiction` of each job of a batch with a database, and otherwise nothing. `result` must be the
/// handler's own, as a reply that the checks refuse can list a failure too.
pub(in crate::worker) fn find_contradictions(
    claims: &[ClaimResult],
    result: &HandlerResult,
    settings: &JobConfig,
) -> Vec<Option<Box<str>>> {
    let (HandlerResult::Replied(Reply::Done(done)), Some(_)) = (result, settings.batch) else {
        return Vec::new();
    };
    let contradiction = |(index, claim): (usize, &ClaimResult)| {
        let is_committed = matches!(claim, ClaimResult::Committed(_));
        done.failure_of(index).filter(|_| is_committed).map(describe_contradiction)
    };
    claims.iter().enumerate().map(contradiction).collect()
}

fn describe_contradiction(failure: &Reply) -> Box<str> {
    let error = match failure {
        Reply::Retry { error, .. } | Reply::Reject { error, .. } => error,
        _ => "it was to be deferred",
    };
    format!(
        "the reply lists this job as failed, but its batch's transaction has committed it as done, so \
         it will not run again under this id; give `failed` to leasehold.commit, and if the job took \
         no effect, send it again with a new id. The handler's error: {error}"
    )
    .into()
}

/// A job that has committed is done however its handler ends, but only a `done` reply adds outputs.
fn reply_after_commit(result: HandlerResult) -> Done {
    let error = match result {
        HandlerResult::Replied(Reply::Done(done)) => return done,
        HandlerResult::Replied(
            Reply::Retry { error, .. } | Reply::Reject { error, .. } | Reply::TooLarge { error },
        )
        | HandlerResult::TimedOut { error }
        | HandlerResult::Disconnected { error } => Some(error),
        HandlerResult::Replied(Reply::Defer { .. } | Reply::Unavailable { .. })
        | HandlerResult::Unavailable
        | HandlerResult::Stopped { .. }
        | HandlerResult::Abandoned => None,
    };
    warn!(
        error,
        "the handler did not end well, but its transaction has committed: the job is done"
    );
    Done::new()
}

fn stored_outputs(
    commit: &CommittedTransaction,
    settings: &JobConfig,
    config: &Config,
) -> Result<CommittedOutputs, String> {
    let unsendable = |cause| {
        format!("the job has committed, but the outputs that it stored cannot be sent: {cause}")
    };
    let stored =
        commit.outputs.as_deref().map(parse_committed_outputs).transpose().map_err(unsendable)?;
    let stored = stored.unwrap_or_default();
    check_messages((&stored.done).into(), Some(settings), config).map_err(unsendable)?;
    Ok(stored)
}

/// A job that has committed sends what its transaction stored, and then what its `reply` adds.
fn success_of(
    commit: CommittedTransaction,
    mut reply: Done,
    settings: &JobConfig,
    config: &Config,
) -> Result<Success, String> {
    let CommittedOutputs { done: stored, is_result_fallback } =
        stored_outputs(&commit, settings, config)?;
    reply.result = if is_result_fallback {
        reply.result.or(stored.result)
    } else {
        stored.result.or(reply.result)
    };
    reply.then = stored.then.or(reply.then);
    reply.enqueue.splice(..0, stored.enqueue);
    reply.publish.splice(..0, stored.publish);
    // Each message that has no id gets one made of the job's idempotency key and its index.
    name_messages(&commit.idempotency_key, &mut reply.enqueue, &mut reply.publish);
    Ok(Success { is_confirmed: commit.is_confirmed, ..Success::new(reply, settings) })
}
