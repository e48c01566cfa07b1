//! Checking that a `done` reply can be committed, and that all which it asks to send can be sent. That
//! comes before the commit, as afterwards it is too late to fail the attempt. There is no I/O here.

use std::fmt;

use serde_json::value::RawValue;

use crate::broker::{NewJob, check_headers, check_publication};
use crate::config::{Bounds, Config, JobConfig, Size};
use crate::decode::decode;
use crate::job::{Done, FanIn, FollowUp, MAX_DELAY, MAX_MESSAGE_ID_LENGTH, Publication, Reply};
use crate::store::Outputs;

/// A fan-in has at most this many children, as Redis reads the results of all of them in one step.
const MAX_CHILDREN: usize = 10_000;

/// The messages that a reply, or the stored outputs of one, asks to send.
pub(super) struct Messages<'a> {
    enqueue: &'a [FollowUp],
    publish: &'a [Publication],
    then: Option<&'a FanIn>,
}

impl<'a> From<&'a Done> for Messages<'a> {
    fn from(done: &'a Done) -> Self {
        Self { enqueue: &done.enqueue, publish: &done.publish, then: done.then.as_deref() }
    }
}

impl<'a> From<&'a Outputs> for Messages<'a> {
    fn from(outputs: &'a Outputs) -> Self {
        Self { enqueue: &outputs.enqueue, publish: &outputs.publish, then: outputs.then.as_deref() }
    }
}

/// The reply that a `done` reply counts as if it is refused with this error.
pub(super) fn refusal(error: String) -> Box<Reply> {
    Box::new(Reply::Retry { error, after: None })
}

/// Checks the sizes and the messages of a `done` reply. An error is the reply that it counts as instead.
pub(super) fn check_done(
    done: &Done,
    settings: &JobConfig,
    config: &Config,
) -> Result<(), Box<Reply>> {
    if let Some(error) = find_oversize(done, &config.bounds) {
        return Err(Box::new(Reply::TooLarge { error }));
    }
    check_messages(done.into(), Some(settings), config).map_err(refusal)?;
    check_no_nul_in_ids(done).and_then(|()| check_tasks(done, config)).map_err(refusal)
}

/// A message id with a NUL would be sent with U+FFFD in its place. This is no part of `check_messages`, as outputs
/// that an earlier release has committed with such an id must still be sent.
fn check_no_nul_in_ids(done: &Done) -> Result<(), String> {
    let has_nul = |id: &Option<String>| id.as_ref().is_some_and(|id| id.contains('\0'));
    let mut follow_ups = done.enqueue.iter().chain(done.then.iter().map(|then| &then.job));
    if let Some(FollowUp { job, .. }) = follow_ups.find(|follow_up| has_nul(&follow_up.id)) {
        return Err(format!("the reply enqueues {job:?}, with an id that has a NUL"));
    }
    if let Some(Publication { exchange, .. }) =
        done.publish.iter().find(|message| has_nul(&message.id))
    {
        return Err(format!("the reply publishes to {exchange:?}, but an id must have no NUL"));
    }
    Ok(())
}

/// The message that a follow-up becomes, but for the id that it is given if it has none.
fn as_new_job<'a>(follow_up: &'a FollowUp, config: &'a Config) -> NewJob<'a> {
    let FollowUp { job, payload, id, headers, .. } = follow_up;
    let new = NewJob::new(config, job, id.as_deref().unwrap_or_default(), payload.get());
    NewJob { headers: headers.as_ref(), ..new }
}

/// Refuses a follow-up for a task of Celery or Dramatiq whose payload cannot be that task's arguments.
fn check_tasks(done: &Done, config: &Config) -> Result<(), String> {
    done.enqueue.iter().chain(done.then.iter().map(|then| &then.job)).try_for_each(|follow_up| {
        let refused = |why| format!("the reply enqueues {:?}, but {why}", follow_up.job);
        as_new_job(follow_up, config).task_message().map(drop).map_err(refused)
    })
}

/// `settings` are those of the job that sends the messages, if the config has that job.
pub(super) fn check_messages(
    messages: Messages,
    settings: Option<&JobConfig>,
    config: &Config,
) -> Result<(), String> {
    check_follow_ups(messages.enqueue, config)?;
    check_then(messages.then, messages.enqueue.len(), config)?;
    check_publications(messages.publish, settings.map_or(&[], |settings| &settings.publish_to))
}

/// Refuses a follow-up that would be dropped as a duplicate of the job that enqueues it. `ids` are
/// those of the jobs that the reply is for, and `job` is their name.
pub(super) fn check_own_duplicates<'a>(
    mut follow_ups: impl Iterator<Item = &'a FollowUp>,
    job: &str,
    ids: &[&str],
    config: &Config,
) -> Result<(), String> {
    let Some(settings) = config.jobs.get(job) else { return Ok(()) };
    // Only an `id` template is checked, as it can give a follow-up its parent's id by mistake.
    let Some(template) = &settings.id else { return Ok(()) };
    follow_ups.try_for_each(|follow_up| {
        // A follow-up may use a job's former name. One that is delayed past `remember` finds no record.
        let is_same_job = config.job_by_any_name(&follow_up.job).is_some_and(|(name, _)| name == job);
        if !is_same_job || follow_up.delay() >= settings.remember() {
            return Ok(());
        }
        // Decode the message that the follow-up would become, to learn its id.
        match decode(config, job, &as_new_job(follow_up, config).as_received(&settings.queue)) {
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

/// Describes the first part of a reply that is past its bound.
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
    let payloads =
        done.enqueue.iter().chain(done.then.iter().map(|then| &then.job)).map(|follow_up| {
            check(
                format_args!("the payload for {:?}", follow_up.job),
                &follow_up.payload,
                "body",
                bounds.body,
            )
        });
    let published = done.publish.iter().map(|message| {
        check(
            format_args!("the payload for {:?}", message.exchange),
            message.payload(),
            "body",
            bounds.body,
        )
    });
    state.chain(result).chain(payloads).chain(published).flatten().next()
}

fn check_then(then: Option<&FanIn>, children: usize, config: &Config) -> Result<(), String> {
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
fn check_publications(all: &[Publication], allowed: &[String]) -> Result<(), String> {
    all.iter().try_for_each(|message| {
        let checked = if allowed.contains(&message.exchange) {
            check_publication(message)
        } else {
            Err("that exchange is not in the job's `publish_to`".to_owned())
        };
        checked.map_err(|why| format!("the reply publishes to {:?}, but {why}", message.exchange))
    })
}

fn check_follow_ups(follow_ups: &[FollowUp], config: &Config) -> Result<(), String> {
    follow_ups.iter().try_for_each(|follow_up| {
        let problem = if config.job_by_any_name(&follow_up.job).is_none() {
            "which is not a job in the config".to_owned()
        } else if follow_up.delay() > MAX_DELAY {
            "with a delay of more than 30 days".to_owned()
        } else if follow_up
            .id
            .as_ref()
            .is_some_and(|id| !(1..=MAX_MESSAGE_ID_LENGTH).contains(&id.len()))
        {
            format!("with an id that is not 1 to {MAX_MESSAGE_ID_LENGTH} bytes long")
        } else if let Some(Err(why)) = follow_up.headers.as_ref().map(check_headers) {
            format!("but {why}")
        } else {
            return Ok(());
        };
        Err(format!("the reply enqueues {:?}, {problem}", follow_up.job))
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
            let follow_up = FollowUp {
                job: job.to_owned(),
                payload: RawValue::NULL.to_owned(),
                id: Some(id.to_owned()),
                delay_ms: days * 86_400_000,
                headers: None,
            };
            check_follow_ups(&[follow_up], &config)
        };

        assert_eq!(check("known", "id", 30), Ok(()));
        assert!(check("known", "id", 31).unwrap_err().contains("more than 30 days"));
        assert!(check("known", "", 0).unwrap_err().contains("1 to 255 bytes"));
        assert!(check("other", "id", 0).unwrap_err().contains("not a job in the config"));
    }

    #[test]
    fn a_nul_in_any_text_that_amqp_would_change_is_refused() {
        let text = "namespace = 'n'\namqp.url = 'amqp://localhost'\nredis.url = 'redis://localhost'\n\
                    jobs.known = { queue = 'q', publish_to = 'events' }";
        let config = Config::from_toml(text).unwrap();
        let replies = |text: &str| {
            let publishing = |field: &str, value| {
                let message = serde_json::json!({ "exchange": "events", field: value });
                Done {
                    publish: vec![serde_json::from_str(&message.to_string()).unwrap()],
                    ..Done::new()
                }
            };
            let follow_up = || FollowUp {
                job: "known".to_owned(),
                payload: RawValue::NULL.to_owned(),
                id: Some(text.to_owned()),
                delay_ms: 0,
                headers: None,
            };
            [
                publishing("routing_key", serde_json::json!(text)),
                publishing("headers", serde_json::json!({ text: 1 })),
                publishing("id", serde_json::json!(text)),
                Done { enqueue: vec![follow_up()], ..Done::new() },
                Done { then: Some(FanIn::new(follow_up())), ..Done::new() },
            ]
        };
        let is_refused = |done: Done| match check_done(&done, &config.jobs["known"], &config) {
            Ok(()) => false,
            Err(reply) => {
                assert!(matches!(*reply, Reply::Retry { error, .. } if error.contains("NUL")));
                true
            }
        };

        assert_eq!(replies("a\0b").map(is_refused), [true; 5]);
        assert_eq!(replies("a\u{fffd}b").map(is_refused), [false; 5]);
        // Outputs that are committed already must still be sent.
        let [_, _, with_ids @ ..] = replies("a\0b");
        for done in &with_ids {
            assert_eq!(check_messages(done.into(), Some(&config.jobs["known"]), &config), Ok(()));
        }
    }
}
