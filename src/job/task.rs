//! Makes the message for a task of Celery or Dramatiq out of a payload that has only the task's arguments.
//!
//! A job's templates read its message as the framework's own producers write it. So this is done as the job is sent,
//! and cannot be left to the handler.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::value::RawValue;
use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TaskFormat {
    Celery,
    CeleryProtocol1,
    Dramatiq,
}

impl TaskFormat {
    pub fn is_celery(self) -> bool {
        self != Self::Dramatiq
    }
}

/// The task that a job runs.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    pub format: TaskFormat,
    /// The task's name, unless the job takes several tasks and the sender has named none of them.
    pub name: Option<&'a str>,
    pub queue: &'a str,
}

pub(crate) struct TaskMessage {
    pub body: String,
    pub headers: Vec<(&'static str, String)>,
}

type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// The JSON of a call's arguments.
struct CallArguments {
    by_position: String,
    by_name: String,
    /// In Celery's protocol 2, the third part of a body, which has the task's callbacks and its chain.
    embedded: String,
}

impl Task<'_> {
    /// Returns the message that calls the task, or `None` if the sender has given a whole message of the framework's.
    pub fn message(
        &self,
        id: &str,
        payload: &str,
        headers: Option<&Map<String, Value>>,
    ) -> Result<Option<TaskMessage>, String> {
        let fields: Option<Fields> = serde_json::from_str(payload).ok();
        let has = |name| fields.as_ref().is_some_and(|fields| fields.contains_key(name));
        let is_whole = match self.format {
            TaskFormat::Dramatiq => has("actor_name") && has("message_id"),
            TaskFormat::Celery | TaskFormat::CeleryProtocol1 => {
                headers.is_some_and(|headers| headers.contains_key("task"))
                    || has("task") && has("id") && (has("args") || has("kwargs"))
            }
        };
        if is_whole {
            return Ok(None);
        }
        let name = self.name.ok_or(
            "it does not say which task to run, as the job's `type` is not one task; \
             give the task a job of its own",
        )?;
        let CallArguments { by_position, by_name, embedded } =
            read_arguments(payload.trim(), fields)?;
        let [quoted_name, quoted_id, queue] = [name, id, self.queue].map(Value::from);
        let arguments = format!(r#""args":{by_position},"kwargs":{by_name}"#);
        let (body, headers) = match self.format {
            TaskFormat::Celery => {
                let headers = [("lang", "py"), ("task", name), ("id", id), ("root_id", id)];
                let headers = headers.map(|(name, value)| (name, value.to_owned()));
                (format!("[{by_position},{by_name},{embedded}]"), headers.into())
            }
            TaskFormat::CeleryProtocol1 => {
                (format!(r#"{{"task":{quoted_name},"id":{quoted_id},{arguments}}}"#), Vec::new())
            }
            TaskFormat::Dramatiq => {
                let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
                let names = format!(r#""queue_name":{queue},"actor_name":{quoted_name}"#);
                let stamp =
                    format!(r#""message_id":{quoted_id},"message_timestamp":{}"#, now.as_millis());
                (format!(r#"{{{names},{arguments},"options":{{}},{stamp}}}"#), Vec::new())
            }
        };
        Ok(Some(TaskMessage { body, headers }))
    }
}

/// `fields` are the payload's, if it is an object.
fn read_arguments(payload: &str, fields: Option<Fields>) -> Result<CallArguments, String> {
    let arguments = |by_position: &str, by_name: &str| CallArguments {
        by_position: by_position.to_owned(),
        by_name: by_name.to_owned(),
        embedded: "{}".to_owned(),
    };
    let starts = |value: &RawValue, bracket| value.get().starts_with(bracket);
    if let Some(fields) = fields {
        let is_call = fields.iter().all(|(name, value)| {
            name == "args" && starts(value, '[') || name == "kwargs" && starts(value, '{')
        });
        let field = |name, default| fields.get(name).map_or(default, |value| value.get());
        let spelled_out = || arguments(field("args", "[]"), field("kwargs", "{}"));
        return Ok(if is_call { spelled_out() } else { arguments("[]", payload) });
    }
    let Ok(elements) = serde_json::from_str::<Vec<&RawValue>>(payload) else {
        let by_position = if payload == "null" { "[]".to_owned() } else { format!("[{payload}]") };
        return Ok(arguments(&by_position, "{}"));
    };
    match elements[..] {
        [list, object] if starts(list, '[') && starts(object, '{') => Err(
            r#"a list and an object may be two arguments, or `args` and `kwargs`; write {"args": […], "kwargs": {…}}"#
                .to_owned(),
        ),
        [list, object, third] if starts(list, '[') && starts(object, '{') && is_embedded(third) => {
            Ok(CallArguments { embedded: third.get().to_owned(), ..arguments(list.get(), object.get()) })
        }
        _ => Ok(arguments(payload, "{}")),
    }
}

fn is_embedded(value: &RawValue) -> bool {
    let is_known = |name: &String| ["callbacks", "errbacks", "chain", "chord"].contains(&&**name);
    serde_json::from_str::<Fields>(value.get()).is_ok_and(|fields| fields.keys().all(is_known))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn body(format: TaskFormat, payload: &str) -> Result<Option<String>, String> {
        let task = Task { format, name: Some("shop.pay"), queue: "q" };
        Ok(task.message("i", payload, None)?.map(|message| message.body))
    }

    #[test]
    fn each_way_to_write_arguments_gives_celerys_body() {
        let cases = [
            ("null", "[[],{},{}]"),
            ("{}", "[[],{},{}]"),
            ("42", "[[42],{},{}]"),
            (r#""\ud83d""#, r#"[["\ud83d"],{},{}]"#),
            ("[42, 1e300]", "[[42, 1e300],{},{}]"),
            (r#"{"a": 1}"#, r#"[[],{"a": 1},{}]"#),
            (r#"{"args": 1}"#, r#"[[],{"args": 1},{}]"#),
            (r#"{"task": 1, "id": 2}"#, r#"[[],{"task": 1, "id": 2},{}]"#),
            (r#"{"args": [[1], {}], "kwargs": {"a": 1}}"#, r#"[[[1], {}],{"a": 1},{}]"#),
            (r#"[[1], {"a": 1}, {"chain": null}]"#, r#"[[1],{"a": 1},{"chain": null}]"#),
            (r#"[[1], {}, {"b": 2}]"#, r#"[[[1], {}, {"b": 2}],{},{}]"#),
        ];
        for (payload, expected) in cases {
            assert_eq!(body(TaskFormat::Celery, payload), Ok(Some(expected.to_owned())));
        }
        assert!(body(TaskFormat::Celery, "[[1], {}]").unwrap_err().contains("two arguments"));
    }

    #[test]
    fn the_other_formats_have_the_name_in_the_body_and_a_whole_message_stays_as_it_is() {
        let expected = r#"{"task":"shop.pay","id":"i","args":[1],"kwargs":{}}"#;
        assert_eq!(body(TaskFormat::CeleryProtocol1, "1"), Ok(Some(expected.to_owned())));
        assert_eq!(body(TaskFormat::Celery, expected), Ok(None));

        let message = body(TaskFormat::Dramatiq, r#"{"a": 1}"#).unwrap().unwrap();
        let fields: Value = serde_json::from_str(&message).unwrap();
        assert_eq!(
            (&fields["actor_name"], &fields["kwargs"]["a"]),
            (&"shop.pay".into(), &1.into())
        );
        assert_eq!(body(TaskFormat::Dramatiq, &message), Ok(None));
    }
}
