//! What one reply to a batch means for each of its jobs.

use serde_json::value::RawValue;

use super::vet::vet;
use crate::config::{Config, JobConfig};
use crate::job::{Done, EachJob, Keys, Reply};

pub(crate) struct Member<'a> {
    pub keys: &'a Keys,
    /// A redelivery of it is known to be done, by its record or its receipt.
    pub can_send_again: bool,
    /// It has a place in an ordered queue.
    pub has_place: bool,
}

/// A vetted reply for each job; or the failure of the whole batch.
///
/// One job that is done carries the state and all that is to be sent. It is one that can send that again
/// after a crash, if any can. Next it is one that has a place, which holds later jobs back until all is sent.
pub(crate) fn share_out(
    mut done: Done,
    members: &[Member],
    job: &JobConfig,
    config: &Config,
) -> Result<Vec<Reply>, Box<Reply>> {
    let refuse = |error| Box::new(Reply::Retry { error, after: None });
    let EachJob { failed, results, malformed } = *done.each.take().unwrap_or_default();
    if let Some(cause) = malformed {
        return Err(refuse(format!("the reply is malformed: {cause}")));
    }
    let failures = failures_by_index(failed, members.len()).map_err(refuse)?;
    let results = match (results, done.result.take()) {
        (Some(results), _) if results.len() != members.len() => {
            let (given, jobs) = (results.len(), members.len());
            return Err(refuse(format!("the reply has {given} `results` for a batch of {jobs}")));
        }
        (Some(results), _) => results.into_iter().map(Some).collect(),
        (None, result) => vec![result; members.len()],
    };

    let succeeded = || (0..members.len()).filter(|&index| failures[index].is_none());
    let carrier = succeeded()
        .min_by_key(|&index| (!members[index].can_send_again, !members[index].has_place));
    let written = succeeded().flat_map(|index| members[index].keys.write());
    let keys = Keys::new(written.cloned().collect(), Vec::new());
    if let Some(key) = done.state.keys().find(|key| carrier.is_some() && !keys.writes(key)) {
        let error =
            format!("the reply sets {key:?}, which no job of the batch that is done writes");
        return Err(refuse(error));
    }
    let share = |(index, (failure, result)): (usize, (Option<Reply>, Option<Box<RawValue>>))| {
        failure.map(Ok).unwrap_or_else(|| {
            let own = if Some(index) == carrier { std::mem::take(&mut done) } else { Done::new() };
            let result = result.filter(|result| result.get() != "null");
            match vet(Reply::Done(Done { result, ..own }), &keys, job, config) {
                reply @ Reply::Done(_) => Ok(reply),
                refusal => Err(refusal.into()),
            }
        })
    };
    failures.into_iter().zip(results).enumerate().map(share).collect()
}

fn failures_by_index(
    failed: Vec<(usize, Reply)>,
    jobs: usize,
) -> Result<Vec<Option<Reply>>, String> {
    let mut failures: Vec<_> = (0..jobs).map(|_| None).collect();
    for (index, reply) in failed {
        let problem = match (failures.get_mut(index), &reply) {
            (None, _) => format!("but the batch's indexes are 0 to {}", jobs - 1),
            (Some(Some(_)), _) => "twice".to_owned(),
            (_, Reply::Done(_) | Reply::Unavailable { .. }) => {
                "with an outcome that is not retry, reject or defer".to_owned()
            }
            (Some(failure), _) => {
                *failure = Some(reply);
                continue;
            }
        };
        return Err(format!("the reply's `failed` has the index {index}, {problem}"));
    }
    Ok(failures)
}
