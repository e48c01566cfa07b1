//! From the end of a run to the job's fate: a commit, or a release.

use super::path::{Fate, Job, Rerun};
use super::run::{Interruption, Run};
use super::wait::Grant;
use crate::config::Config;
use crate::handler::Ending;
use crate::job::{Death, Done, FollowUp, Keys, MAX_DELAY, MAX_MESSAGE_ID, Reason, Reply};
use crate::store::{Commit, Committed, Outputs};

/// Whether a handler's success can be committed; if not, it is a failed attempt.
pub(crate) fn check_done(done: &Done, keys: &Keys, config: &Config) -> Result<(), String> {
    let bounds = &config.bounds;
    for (key, value) in &done.state {
        if !keys.writes(key) {
            return Err(format!("the reply sets {key:?}, which is not among the job's write keys"));
        }
        if value.get().len() > bounds.state.0 {
            return Err(format!(
                "the state of {key:?} has {} bytes, and bounds.state is {}",
                value.get().len(),
                bounds.state
            ));
        }
    }
    if done.result.as_ref().is_some_and(|result| result.get().len() > bounds.reply.0) {
        return Err(format!("the result is larger than bounds.reply, which is {}", bounds.reply));
    }
    check_follow_ups(&done.enqueue, config)
}

pub(super) fn check_follow_ups(follow_ups: &[FollowUp], config: &Config) -> Result<(), String> {
    follow_ups.iter().try_for_each(|next| {
        let problem = if !config.jobs.contains_key(&next.job) {
            "which is not a job in the config".to_owned()
        } else if next.payload.get().len() > config.bounds.body.0 {
            format!("with a payload larger than bounds.body, which is {}", config.bounds.body)
        } else if next.delay() > MAX_DELAY {
            "with a delay of more than 30 days".to_owned()
        } else if next.id.as_ref().is_some_and(|id| !(1..=MAX_MESSAGE_ID).contains(&id.len())) {
            format!("with an id that is not 1 to {MAX_MESSAGE_ID} bytes long")
        } else {
            return Ok(());
        };
        Err(format!("the reply enqueues {:?}, {problem}", next.job))
    })
}

impl Job<'_> {
    /// The keys are free when this returns, unless the handler may still be at work.
    pub async fn conclude(
        &self,
        Run { ending, interruption }: Run,
        mut grant: Grant,
    ) -> Result<Fate, Rerun> {
        let abandoned = matches!(ending, Ending::Abandoned);
        let concluded = match (ending, interruption) {
            (_, Some(Interruption::Cancel)) => Ok(Fate::Cancelled),
            // Work that finished as it was being stopped is kept, if the lease still allows.
            (Ending::Replied(Reply::Done(done)), _) => self.commit(done, &mut grant).await,
            (_, Some(Interruption::LeaseLost)) => Err(Rerun::LeaseLost),
            (_, Some(Interruption::Drain)) => Ok(Fate::Requeued),
            (ending, Some(Interruption::Timeout)) => {
                let hint = if let Ending::Stopped { hint: Some(hint) } = ending {
                    format!("; {hint}")
                } else {
                    String::new()
                };
                Ok(Fate::failed(format!("timed out after {}{hint}", self.settings.timeout), None))
            }
            (Ending::Replied(Reply::Retry { error, after }), None) => {
                Ok(Fate::failed(error, after))
            }
            (Ending::Replied(Reply::Reject { error }), None) => {
                Ok(Fate::Dead(Death::new(Reason::Rejected, error)))
            }
            (Ending::Unavailable | Ending::Stopped { .. } | Ending::Abandoned, None) => {
                Err(Rerun::HandlerUnavailable)
            }
        };
        if let Some(lease) = grant.lease {
            self.lane.metrics.lock_hold.observe(grant.since.elapsed().as_secs_f64());
            if abandoned {
                lease.abandon();
            }
        }
        concluded
    }

    async fn commit(&self, done: Done, grant: &mut Grant) -> Result<Fate, Rerun> {
        if let Err(error) = check_done(&done, &self.claim.keys, self.config) {
            return Ok(Fate::failed(error, None));
        }
        let outputs = Outputs { result: done.result, enqueue: done.enqueue };
        let Some(lease) = &mut grant.lease else { return Ok(Fate::Done(outputs)) };
        let commit = Commit {
            state: &done.state,
            state_expiry: self.settings.state_expiry.map(|expiry| *expiry),
            records: &self.records,
            outputs: &outputs,
            remember: self.remember,
        };
        // The turn is kept through the commit, so that a successor on the same key finds the slot
        // free; but not through an outage.
        let committed = match lease.try_commit(&commit).await {
            Ok(committed) => committed,
            Err(_) => {
                grant.turn = None;
                lease.commit(&commit).await
            }
        };
        match committed {
            Committed::Yes => Ok(Fate::Done(outputs)),
            Committed::Cancelled => Ok(Fate::Cancelled),
            Committed::LeaseLost => Err(Rerun::LeaseLost),
            Committed::Conflict => Err(Rerun::Conflict),
        }
    }
}
