//! What a run amounts to, given what the database says of its claim.

use std::time::Duration;

use tracing::warn;

use crate::config::{Config, JobConfig};
use crate::database::Commit;
use crate::handler::{HandlerResult, read_outputs, why_unreadable};
use crate::job::{DeathCause, DeathReason, Done, Reply, name_messages};
use crate::store::Outputs;
use crate::worker::fate::{self, Conclusion, Fate, Interruption};
use crate::worker::vet::{check_follow_ups, check_publications, check_then};

/// For a job whose rows another transaction has locked.
const BUSY_DELAY: Duration = Duration::from_secs(1);

pub(in crate::worker) enum Verdict {
    /// The handler did not run, as the database is down or the job was told to stop.
    NotIssued,
    /// The handler did not run, as a transaction stays open on the job's rows.
    Busy,
    /// The handler did not run, as the job is done.
    DoneBefore(Commit),
    Committed(Commit),
    /// The handler answered `done` with no commit, whether or not its claim still stood. This
    /// is the error of its dead letter.
    Uncommitted(String),
    /// `was_stopped` is set if the handler had been told to stop before it ended.
    Unused {
        was_stopped: bool,
    },
    /// Another job overtook it, or the database lost it.
    Void,
    /// The drain is over, and the database has not said.
    Unknown,
}

impl Verdict {
    pub fn is_done(&self) -> bool {
        matches!(self, Self::Committed(_) | Self::DoneBefore(_))
    }
}

/// A reply in `ending` must have been vetted.
pub(in crate::worker) fn conclude(
    verdict: Verdict,
    ending: HandlerResult,
    interruption: Option<Interruption>,
    job: &JobConfig,
    config: &Config,
) -> Conclusion {
    // The time that the database took is not the handler's.
    let but_timeout = interruption.filter(|why| !matches!(why, Interruption::Timeout(_)));
    let done = |commit, reply| match outputs_of(commit, reply, job, config) {
        Ok(done) => Conclusion::Commit(done),
        // Another replica may have the config that they need.
        Err(error) => Conclusion::Settle(Fate::failed(error, None)),
    };
    match verdict {
        // A record in Redis would start the job's `remember` afresh.
        Verdict::DoneBefore(commit) if commit.is_expired => {
            Conclusion::Settle(as_duplicate(commit, job, config))
        }
        Verdict::DoneBefore(commit) => done(commit, Done::new()),
        Verdict::Committed(commit) => done(commit, reply_after_commit(ending)),
        Verdict::Uncommitted(error) => {
            Conclusion::Settle(Fate::Rejected(DeathCause::new(DeathReason::Uncommitted, error)))
        }
        Verdict::Unused { was_stopped } => {
            fate::conclude(ending, if was_stopped { interruption } else { but_timeout })
        }
        Verdict::Busy if but_timeout.is_none() => Conclusion::Settle(Fate::NotDue(BUSY_DELAY)),
        Verdict::Void => {
            warn!("the claim became void; nothing was committed, and the job will run again");
            fate::conclude(HandlerResult::Unavailable, but_timeout)
        }
        Verdict::NotIssued | Verdict::Busy => {
            fate::conclude(HandlerResult::Unavailable, but_timeout)
        }
        Verdict::Unknown => Conclusion::Settle(Fate::Requeued),
    }
}

/// Why a job that gave this reply with no commit must not run again, if it must not. The reply must
/// not have been vetted, as that turns a faulty `done` into a retry.
pub(crate) fn uncommitted_error(reply: &Reply) -> Option<String> {
    let answer = match reply {
        Reply::Done(_) => "the handler answered done".to_owned(),
        other => format!("the handler may have answered done ({})", why_unreadable(other)?),
    };
    Some(format!(
        "{answer}, but no transaction of it has committed with leasehold.commit(claim) in the job's \
         database; its writes may be in the database all the same, so the job is not run again"
    ))
}

/// The fate of a delivery whose job has committed in an earlier run.
pub(super) fn as_duplicate(commit: Commit, job: &JobConfig, config: &Config) -> Fate {
    match outputs_of(commit, Done::new(), job, config) {
        Ok(Done { result, enqueue, publish, then, .. }) => {
            Fate::Duplicate(Outputs { result, enqueue, publish, then, ..Outputs::default() })
        }
        Err(error) => Fate::Rejected(DeathCause::new(DeathReason::Exhausted, error)),
    }
}

fn reply_after_commit(ending: HandlerResult) -> Done {
    let error = match ending {
        HandlerResult::Replied(Reply::Done(done)) => return done,
        HandlerResult::Replied(
            Reply::Retry { error, .. } | Reply::Reject { error } | Reply::TooLarge { error },
        )
        | HandlerResult::Disconnected { error } => Some(error),
        _ => None,
    };
    warn!(
        error,
        "the handler did not end well, but its transaction has committed: the job is done"
    );
    Done::new()
}

/// What a job that has committed sends out: what its transaction stored, and then what its `reply` adds.
pub(crate) fn outputs_of(
    commit: Commit,
    mut reply: Done,
    job: &JobConfig,
    config: &Config,
) -> Result<Done, String> {
    let stored = commit.outputs.as_deref().map_or_else(|| Ok(Done::new()), read_outputs);
    let stored = stored.and_then(|stored| {
        check_follow_ups(&stored.enqueue, config)?;
        check_then(stored.then.as_deref(), stored.enqueue.len(), config)?;
        check_publications(&stored.publish, &job.publish_to).map(|()| stored)
    });
    let stored = stored.map_err(|cause| {
        format!("the job has committed, but the outputs that it stored cannot be sent: {cause}")
    })?;
    reply.result = stored.result.or(reply.result);
    reply.then = stored.then.or(reply.then);
    reply.enqueue.splice(..0, stored.enqueue);
    reply.publish.splice(..0, stored.publish);
    name_messages(&commit.idempotency_key, &mut reply.enqueue, &mut reply.publish);
    Ok(reply)
}
