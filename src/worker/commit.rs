//! From the end of a run to the job's fate: a commit, or a release.

use std::fmt;

use serde_json::value::RawValue;

use super::path::{Fate, Job, Rerun};
use super::run::{Interruption, Run};
use super::wait::Grant;
use crate::config::{Bounds, Config, Size};
use crate::handler::Ending;
use crate::job::{Death, Done, FollowUp, Keys, MAX_DELAY, MAX_MESSAGE_ID, Reason, Reply};
use crate::store::{Commit, Committed, Outputs};

/// A handler's reply as it counts: a success that cannot be committed is none.
pub(crate) fn vet(reply: Reply, keys: &Keys, config: &Config) -> Reply {
    let Reply::Done(done) = &reply else { return reply };
    if let Some(key) = done.state.keys().find(|key| !keys.writes(key)) {
        let error = format!("the reply sets {key:?}, which is not among the job's write keys");
        return Reply::Retry { error, after: None };
    }
    if let Some(error) = find_oversize(done, &config.bounds) {
        return Reply::TooLarge { error };
    }
    check_follow_ups(&done.enqueue, config)
        .map_or_else(|error| Reply::Retry { error, after: None }, |()| reply)
}

fn find_oversize(done: &Done, bounds: &Bounds) -> Option<String> {
    let check = |what: fmt::Arguments, json: &RawValue, name: &str, bound: Size| {
        let size = json.get().len();
        (size > bound.0).then(|| format!("{what} has {size} bytes, and bounds.{name} is {bound}"))
    };
    let state = done.state.iter().map(|(key, value)| {
        check(format_args!("the state of {key:?}"), value, "state", bounds.state)
    });
    let result = done
        .result
        .iter()
        .map(|result| check(format_args!("the result"), result, "reply", bounds.reply));
    let payloads = done.enqueue.iter().map(|next| {
        check(format_args!("the payload for {:?}", next.job), &next.payload, "body", bounds.body)
    });
    state.chain(result).chain(payloads).flatten().next()
}

pub(super) fn check_follow_ups(follow_ups: &[FollowUp], config: &Config) -> Result<(), String> {
    follow_ups.iter().try_for_each(|next| {
        let problem = if !config.jobs.contains_key(&next.job) {
            "which is not a job in the config".to_owned()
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
        let ending = match ending {
            Ending::Replied(reply) => Ending::Replied(vet(reply, &self.claim.keys, self.config)),
            other => other,
        };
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
                Ok(Fate::Rejected(Death::new(Reason::Rejected, error)))
            }
            (Ending::Replied(Reply::TooLarge { error }), None) => {
                Ok(Fate::Rejected(Death::new(Reason::TooLarge, error)))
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
                Box::pin(lease.commit(&commit)).await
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_follow_up_that_cannot_be_sent_as_asked_is_refused() {
        let text = "namespace = 'n'\namqp.url = 'amqp://localhost'\njobs.known.queue = 'q'";
        let config = Config::from_toml(text).unwrap();
        let check = |job: &str, id: &str, days: u64| {
            let next = FollowUp {
                job: job.to_owned(),
                payload: RawValue::NULL.to_owned(),
                id: Some(id.to_owned()),
                delay_ms: days * 86_400_000,
            };
            check_follow_ups(&[next], &config)
        };

        assert_eq!(check("known", "id", 30), Ok(()));
        assert!(check("known", "id", 31).unwrap_err().contains("more than 30 days"));
        assert!(check("known", "", 0).unwrap_err().contains("1 to 255 bytes"));
        assert!(check("other", "id", 0).unwrap_err().contains("not a job in the config"));
    }
}
