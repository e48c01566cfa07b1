//! Checking that a handler's success can be committed.

use std::fmt;

use serde_json::value::RawValue;

use crate::broker::{NewJob, check_publication};
use crate::config::{Bounds, Config, JobConfig, Size};
use crate::decode::decode;
use crate::job::{Done, FanIn, FollowUp, Keys, MAX_DELAY, MAX_MESSAGE_ID, Publication, Reply};

/// Redis reads the endings of all children in one step.
const MAX_CHILDREN: usize = 10_000;

/// A handler's reply as it counts: a success that cannot be committed is none.
pub(crate) fn vet(reply: Reply, keys: &Keys, job: &JobConfig, config: &Config) -> Reply {
    let Reply::Done(done) = &reply else { return reply };
    if job.database.is_some() && !done.state.is_empty() {
        let error = "the reply sets `state`, but a job with a database keeps its state there";
        return Reply::Retry { error: error.to_owned(), after: None };
    }
    if let Some(key) = done.state.keys().find(|key| !keys.writes(key)) {
        let error = format!("the reply sets {key:?}, which is not among the job's write keys");
        return Reply::Retry { error, after: None };
    }
    if let Some(error) = find_oversize(done, &config.bounds) {
        return Reply::TooLarge { error };
    }
    check_follow_ups(&done.enqueue, config)
        .and_then(|()| check_then(done.then.as_deref(), done.enqueue.len(), config))
        .and_then(|()| check_publications(&done.publish, &job.publish_to))
        .map_or_else(|error| Reply::Retry { error, after: None }, |()| reply)
}

/// Fails a success that enqueues a job which would be dropped as a duplicate of the one that replies.
/// `ids` are those of the jobs of the name `job` that the reply is for.
pub(crate) fn refuse_own_duplicate(
    reply: Reply,
    job: &str,
    ids: &[&str],
    config: &Config,
) -> Reply {
    let Reply::Done(done) = &reply else { return reply };
    let follow_ups = done.enqueue.iter().chain(done.then.iter().map(|then| &then.job));
    match check_own_duplicates(follow_ups, job, ids, config) {
        Ok(()) => reply,
        Err(error) => Reply::Retry { error, after: None },
    }
}

pub(super) fn check_own_duplicates<'a>(
    mut follow_ups: impl Iterator<Item = &'a FollowUp>,
    job: &str,
    ids: &[&str],
    config: &Config,
) -> Result<(), String> {
    let Some(settings) = config.jobs.get(job) else { return Ok(()) };
    let Some(template) = &settings.id else { return Ok(()) };
    follow_ups.try_for_each(|next| {
        let is_same_job = config.job_called(&next.job).is_some_and(|(name, _)| name == job);
        if !is_same_job || next.delay() >= settings.remember() {
            return Ok(());
        }
        let new = NewJob::new(job, next.id.as_deref().unwrap_or_default(), next.payload.get());
        match decode(config, job, &new.as_received(&settings.queue)) {
            Ok(decoded) if ids.contains(&&*decoded.id) => Err(format!(
                "the reply enqueues {job:?} with this job's own id, {:?}, so that would be dropped as a \
                 duplicate; the id comes from `id = \"{template}\"`, so add to that template a field \
                 that differs from step to step, such as ${{payload.step}}",
                decoded.id
            )),
            _ => Ok(()),
        }
    })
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
    let payloads = done.enqueue.iter().chain(done.then.iter().map(|then| &then.job)).map(|next| {
        check(format_args!("the payload for {:?}", next.job), &next.payload, "body", bounds.body)
    });
    let published = done.publish.iter().map(|it| {
        check(format_args!("the payload for {:?}", it.exchange), it.payload(), "body", bounds.body)
    });
    state.chain(result).chain(payloads).chain(published).flatten().next()
}

pub(super) fn check_then(
    then: Option<&FanIn>,
    children: usize,
    config: &Config,
) -> Result<(), String> {
    let Some(then) = then else { return Ok(()) };
    if children > MAX_CHILDREN {
        return Err(format!(
            "the reply has `then` and {children} follow-ups, and the most is {MAX_CHILDREN}"
        ));
    }
    if config.redis.is_none() {
        return Err("the reply has `then`, which needs Redis; add [redis] to the config".to_owned());
    }
    check_follow_ups(std::slice::from_ref(&then.job), config)
}

/// `allowed` is the job's `publish_to`.
pub(super) fn check_publications(all: &[Publication], allowed: &[String]) -> Result<(), String> {
    all.iter().try_for_each(|message| {
        let checked = if allowed.contains(&message.exchange) {
            check_publication(message)
        } else {
            Err("that exchange is not in the job's `publish_to`".to_owned())
        };
        checked.map_err(|why| format!("the reply publishes to {:?}, but {why}", message.exchange))
    })
}

pub(super) fn check_follow_ups(follow_ups: &[FollowUp], config: &Config) -> Result<(), String> {
    follow_ups.iter().try_for_each(|next| {
        let problem = if config.job_called(&next.job).is_none() {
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
