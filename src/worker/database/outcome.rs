//! The outcome of a job with a database. What the database says of the job's claim outranks whatever
//! the handler has replied. There is no I/O here.

use std::time::Duration;

use tracing::warn;

use crate::config::{Config, JobConfig};
use crate::database::{CommittedTransaction, RevokeAnswer};
use crate::handler::{HandlerResult, parse_committed_outputs, why_unreadable};
use crate::job::{DeathReason, Done, Reply, name_messages};
use crate::worker::batch::reply::CalledJobs;
use crate::worker::outcome::{Attempts, Deferral, Interruption, Outcome, Success, outcome_of_run};
use crate::worker::reply_checks::check_messages;

/// How long a job is deferred when another transaction keeps its rows locked.
const BUSY_DELAY: Duration = Duration::from_secs(1);

/// What became of a job's claim.
pub(crate) enum ClaimResult {
    /// The handler did not run, as the database is down or the job was told to stop.
    NotIssued,
    /// The handler did not run, as another transaction stays open on the job's rows.
    Busy,
    /// The handler did not run, as the job has committed in an earlier run.
    DoneBefore(CommittedTransaction),
    Committed(CommittedTransaction),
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
    /// `result` must be the handler's own, as the checks of a reply turn a faulty `done` into a retry.
    pub fn after_run(revoked: RevokeAnswer, result: &HandlerResult, was_stopped: bool) -> Self {
        let without_commit = match revoked {
            RevokeAnswer::Committed(commit) => return Self::Committed(commit),
            RevokeAnswer::Unused => Self::Unused { was_stopped },
            RevokeAnswer::Void => Self::Void,
        };
        let HandlerResult::Replied(reply) = result else { return without_commit };
        // `why_unreadable` gives a cause if `reply` only stands in for one that was malformed or too large.
        let answer = match (reply, why_unreadable(reply)) {
            (Reply::Done(_), _) => "the handler answered done".to_owned(),
            (_, Some(why)) => format!("the handler may have answered done ({why})"),
            (_, None) => return without_commit,
        };
        Self::Uncommitted(format!(
            "{answer}, but no transaction of it has committed with leasehold.commit(claim) in the job's \
             database; its writes may be in the database all the same, so the job is not run again"
        ))
    }

    pub fn has_committed(&self) -> bool {
        matches!(self, Self::Committed(_) | Self::DoneBefore(_))
    }
}

/// Decides the job's outcome. `interruption` is why the job was told to stop, if it was. A `done` reply in `result`
/// must have passed `reply_checks`.
pub(in crate::worker) fn outcome_of_claim(
    claim: ClaimResult,
    result: HandlerResult,
    interruption: Option<Interruption>,
    attempts: Attempts,
    &CalledJobs { settings, config, .. }: &CalledJobs,
) -> Outcome {
    // The time that the database took is not the handler's, so it cannot make the job time out.
    let other_than_timeout = interruption.filter(|why| !matches!(why, Interruption::Timeout(_)));
    // A job that did not run, or could not commit, ends as if its handler were down, and so spends no attempt.
    let without_run =
        || outcome_of_run(HandlerResult::Unavailable, other_than_timeout, attempts, settings);
    // With `was_done_before` the job commits in Redis, so that Redis knows of it, and is then settled as a duplicate.
    let done = |commit, reply, was_done_before| match success_of(commit, reply, settings, config) {
        Ok(success) => Outcome::Done(Success { was_done_before, ..success }),
        // The job is retried after its usual delay, as another replica may have the config that the outputs need.
        Err(error) => attempts.fail(error),
    };
    match claim {
        // The job's `remember` is over. A commit in Redis would write a record, and so start it afresh.
        ClaimResult::DoneBefore(commit) if commit.is_expired => {
            duplicate_of(commit, attempts, settings, config)
        }
        ClaimResult::DoneBefore(commit) => done(commit, Done::new(), true),
        ClaimResult::Committed(commit) => done(commit, reply_after_commit(result), false),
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

/// A job that has committed is done however its handler ends, but only a `done` reply adds outputs.
fn reply_after_commit(result: HandlerResult) -> Done {
    let error = match result {
        HandlerResult::Replied(Reply::Done(done)) => return done,
        HandlerResult::Replied(
            Reply::Retry { error, .. } | Reply::Reject { error } | Reply::TooLarge { error },
        )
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

/// A job that has committed sends what its transaction stored, and then what its `reply` adds.
fn success_of(
    commit: CommittedTransaction,
    mut reply: Done,
    settings: &JobConfig,
    config: &Config,
) -> Result<Success, String> {
    let unsendable = |cause| {
        format!("the job has committed, but the outputs that it stored cannot be sent: {cause}")
    };
    let stored =
        commit.outputs.as_deref().map(parse_committed_outputs).transpose().map_err(unsendable)?;
    let stored = stored.unwrap_or_default();
    check_messages((&stored).into(), Some(settings), config).map_err(unsendable)?;
    reply.result = stored.result.or(reply.result);
    reply.then = stored.then.or(reply.then);
    reply.enqueue.splice(..0, stored.enqueue);
    reply.publish.splice(..0, stored.publish);
    // Each message that has no id gets one made of the job's idempotency key and its index.
    name_messages(&commit.idempotency_key, &mut reply.enqueue, &mut reply.publish);
    Ok(Success::new(reply, settings))
}
