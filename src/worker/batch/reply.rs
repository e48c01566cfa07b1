//! Splitting a call's `done` reply into a checked reply for each of its jobs. There is no I/O here.

use std::collections::HashSet;

use crate::admission::PerJob;
use crate::config::{Config, JobConfig};
use crate::job::{Done, EachJob, Keys, Reply};
use crate::worker::outcome::Attempts;
use crate::worker::reply_checks::{check_done, check_own_duplicates, refusal};

/// The jobs that a handler was called for.
pub(crate) struct CalledJobs<'a> {
    /// The jobs' name in the config.
    pub name: &'a str,
    pub settings: &'a JobConfig,
    pub config: &'a Config,
    pub members: PerJob<CalledJob<'a>>,
}

/// What must be known of one job to say what a call's result means for it.
pub(crate) struct CalledJob<'a> {
    pub id: &'a str,
    pub keys: &'a Keys,
    pub attempts: Attempts,
    /// How often the job's handler has deferred it.
    pub defer_replies: u32,
    pub is_cancelled: bool,
    /// A redelivery of the job would find its outputs, in its record or its receipt.
    pub can_send_again: bool,
    /// The job has a place in an ordered queue.
    pub has_place: bool,
}

/// Returns a reply for each job. An error is the reply that the whole call counts as instead.
///
/// One job that is done, the *sender*, gets the state and all that is to be sent. The best sender is
/// one that can send that again after a crash. The next best has a place, which holds later jobs back
/// until all is sent.
pub(in crate::worker) fn split_reply(
    mut done: Done,
    call: &CalledJobs,
) -> Result<PerJob<Reply>, Box<Reply>> {
    let CalledJobs { name, settings, config, members } = call;
    // A follow-up that would be dropped as a duplicate of its own job is refused, and a `refusal` counts as a
    // `retry` reply. A job with a database has committed by now, so `settle` deals with such a follow-up.
    if settings.database.is_none() && (!done.enqueue.is_empty() || done.then.is_some()) {
        let follow_ups = done.enqueue.iter().chain(done.then.iter().map(|then| &then.job));
        let ids: Vec<_> = members.iter().map(|member| member.id).collect();
        check_own_duplicates(follow_ups, name, &ids, config).map_err(refusal)?;
    }
    // A batch's reply may list the jobs that have failed, by index, and give a result for each job.
    let EachJob { failed, results } = done.each.take().map(|each| *each).unwrap_or_default();
    let failures = failures_by_index(failed, members.len()).map_err(refusal)?;
    let results = match (results, done.result.take()) {
        (Some(results), _) if results.len() != members.len() => {
            let (given, jobs) = (results.len(), members.len());
            return Err(refusal(format!("the reply has {given} `results` for a batch of {jobs}")));
        }
        (Some(results), _) => results.into_iter().map(Some).collect(),
        (None, result) => PerJob::from_elem(result, members.len()),
    };

    let succeeded = (0..members.len()).filter(|&index| failures[index].is_none());
    let sender = (succeeded.clone())
        .min_by_key(|&index| (!members[index].can_send_again, !members[index].has_place));
    if sender.is_some() {
        check_state(&done, succeeded.map(|index| members[index].keys), settings)
            .map_err(refusal)?;
    }
    let mut replies = PerJob::with_capacity(members.len());
    for (index, (failure, result)) in failures.into_iter().zip(results).enumerate() {
        if let Some(failure) = failure {
            replies.push(failure);
            continue;
        }
        let mut share = if Some(index) == sender { std::mem::take(&mut done) } else { Done::new() };
        share.result = result.filter(|result| result.get() != "null");
        check_done(&share, settings, config)?;
        replies.push(Reply::Done(share));
    }
    Ok(replies)
}

/// Checks that the reply sets only write keys. `keys` are those of the jobs that are done.
fn check_state<'a>(
    done: &Done,
    keys: impl Iterator<Item = &'a Keys>,
    settings: &JobConfig,
) -> Result<(), String> {
    if done.state.is_empty() {
        return Ok(());
    }
    if settings.database.is_some() {
        let error = "the reply sets `state`, but a job with a database keeps its state there";
        return Err(error.to_owned());
    }
    let write_keys: HashSet<_> = keys.flat_map(Keys::write).collect();
    let Some(key) = done.state.keys().find(|key| !write_keys.contains(key)) else { return Ok(()) };
    Err(match settings.batch {
        Some(_) => format!("the reply sets {key:?}, which no job of the batch that is done writes"),
        None => format!("the reply sets {key:?}, which is not among the job's write keys"),
    })
}

/// Spreads a reply's `failed` over a list that has an entry for each of the call's `jobs`.
fn failures_by_index(
    failed: Vec<(usize, Reply)>,
    jobs: usize,
) -> Result<PerJob<Option<Reply>>, String> {
    let mut failures: PerJob<_> = (0..jobs).map(|_| None).collect();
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
