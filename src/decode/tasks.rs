//! Reads the message of a Celery or Dramatiq task.
//!
//! Celery's worker takes both versions of its protocol, while a queue's templates are written for one. A message of the
//! other version must still reach its job and take its locks, so the templates are given a translation of it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::value::{RawValue, to_raw_value};

use crate::config::{Config, JobConfig};
use crate::job::{DeathReason, FailureCause, Fields, Message, Task, TaskFormat, Template};

/// The content types of Celery's serializers other than JSON.
const OTHER_SERIALIZERS: [&str; 3] =
    ["application/x-python-serialize", "application/x-msgpack", "application/x-yaml"];

type Object<'a> = BTreeMap<String, &'a RawValue>;

/// Returns the message as the templates of `queue` expect it. Its handler still gets it as it was sent.
pub(super) fn as_templates_expect<'a>(
    config: &Config,
    queue: &str,
    message: &'a Message,
) -> Cow<'a, Message> {
    let has_task_header = || message.headers.contains_key("task");
    // Protocol 2 has its arguments in a list. Some clients send its headers with the body of protocol 1.
    let has_list = || message.json_bytes().starts_with(b"[");
    let bound = config.bounds.body.0;
    let translation = match config.queues[queue].task_format {
        Some(TaskFormat::Celery) if !(has_task_header() && has_list()) => {
            to_protocol_2(message, bound)
        }
        Some(TaskFormat::CeleryProtocol1) if has_task_header() => to_protocol_1(message, bound),
        _ => None,
    };
    translation.map_or(Cow::Borrowed(message), Cow::Owned)
}

fn to_protocol_2(message: &Message, bound: usize) -> Option<Message> {
    let payload = message.read_payload(bound).ok()?;
    let mut fields: Object = serde_json::from_str(payload.get()).ok()?;
    if !(fields.contains_key("task") || message.headers.contains_key("task")) {
        return None;
    }
    let args = fields.remove("args").map_or("[]", RawValue::get);
    let kwargs = fields.remove("kwargs").map_or("{}", RawValue::get);
    let mut translation = message.with_body(format!("[{args},{kwargs},{{}}]").into_bytes());
    for (name, value) in fields {
        let value = serde_json::from_str(value.get()).unwrap_or_default();
        translation.headers.entry(name).or_insert(value);
    }
    Some(translation)
}

fn to_protocol_1(message: &Message, bound: usize) -> Option<Message> {
    let mut fields = BTreeMap::new();
    for (name, value) in &message.headers {
        fields.insert(name.clone(), to_raw_value(value).ok()?);
    }
    if let Ok(payload) = message.read_payload(bound) {
        let parts: Vec<Box<RawValue>> = serde_json::from_str(payload.get()).unwrap_or_default();
        fields.extend(["args", "kwargs"].map(str::to_owned).into_iter().zip(parts));
        fields.extend(serde_json::from_str::<BTreeMap<_, _>>(payload.get()).unwrap_or_default());
    }
    Some(message.with_body(serde_json::to_vec(&fields).ok()?))
}

/// Refuses a Celery task whose name is in a body that only Python can read. It would go to the job for all other
/// tasks, and run without its own job's locks.
pub(super) fn require_readable_name(
    job: &JobConfig,
    message: &Message,
) -> Result<(), FailureCause> {
    let content_type = message.properties.content_type.as_deref().unwrap_or_default();
    let is_hidden = job.task_format.is_some_and(TaskFormat::is_celery)
        && OTHER_SERIALIZERS.contains(&content_type)
        && !message.headers.contains_key("task");
    if is_hidden {
        let error = format!(
            "the task's name is inside a body of {content_type}, so its job cannot be found; send it as JSON, or \
             with Celery's protocol 2"
        );
        return Err(FailureCause::new(DeathReason::Template, error));
    }
    Ok(())
}

/// The id that the framework has given a task. All of the task's retries have it, while each is a job of its own.
pub(super) fn task_id(job: &JobConfig, fields: &Fields) -> Option<String> {
    static TEMPLATES: LazyLock<[Option<Template>; 2]> = LazyLock::new(|| {
        ["${headers.id ?? payload.id}", "${payload.message_id}"].map(|source| source.parse().ok())
    });
    let [of_celery, of_dramatiq] = &*TEMPLATES;
    let template = if job.task_format?.is_celery() { of_celery } else { of_dramatiq };
    template.as_ref()?.render(fields).ok()
}

/// The id that a job has on the first try of the task with this id, if the task's arguments are no part of it.
pub(crate) fn job_id_of_task(job: &JobConfig, task_id: &str) -> Option<String> {
    let task = Task { format: job.task_format?, name: Some(""), queue: &job.queue };
    let made = task.message(task_id, "null", None).ok()??;
    let headers = made.headers.into_iter().map(|(name, value)| (name.to_owned(), value.into()));
    let message =
        Message { body: made.body.into_bytes(), headers: headers.collect(), ..Message::default() };
    job.id.as_ref()?.render(&Fields::new(&message, usize::MAX)).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::decode::route_and_decode;

    fn config(part: &str, account: &str) -> Config {
        Config::from_toml(&format!(
            r#"
            queues.q.type_from = "${{{part}.task}}"
            [defaults]
            queue = "q"
            handler = {{ kind = "process", command = ["python3", "-m", "leasehold.celery", "app"] }}
            id = "${{{part}.id}}:${{{part}.retries ?? '0'}}"
            run_at = "${{{part}.eta}}"
            [jobs.other]
            [jobs.charge]
            type = "shop.charge"
            write = ["account:${{{account}}}"]
            "#
        ))
        .unwrap()
    }

    fn message(headers: Value, payload: Value) -> Message {
        let headers = headers.as_object().unwrap().clone();
        Message { headers, body: payload.to_string().into(), ..Message::default() }
    }

    #[test]
    fn each_protocol_reaches_its_job_and_its_lock_under_the_templates_of_either() {
        let eta = "2031-05-17T09:00:00";
        let about = json!({"task": "shop.charge", "id": "t", "retries": 2, "eta": eta});
        let mut whole = about.clone();
        whole["args"] = json!([42]);
        let messages = [
            message(json!({}), whole),
            message(about.clone(), json!([[42], {}, {}])),
            message(about, json!({"args": [42], "kwargs": {}})),
        ];
        for config in [config("headers", "payload[0][0]"), config("payload", "payload.args[0]")] {
            for message in &messages {
                let (name, decoded) = route_and_decode(&config, "q", message, 0);
                let decoded = decoded.unwrap();
                assert_eq!((name, &*decoded.id), (Some("charge"), "t:2"));
                assert_eq!(decoded.task_id.as_deref(), Some("t"));
                assert_eq!(decoded.keys.write(), ["account:42"]);
                let due = decoded.timing.run_at.map(humantime::format_rfc3339).unwrap();
                assert_eq!(due.to_string(), format!("{eta}Z"));
            }
            assert_eq!(job_id_of_task(&config.jobs["charge"], "t").as_deref(), Some("t:0"));
        }
    }

    #[test]
    fn a_pickled_task_of_protocol_1_does_not_run_without_its_lock() {
        let mut pickled = Message { body: vec![0x80, 4], ..Message::default() };
        pickled.properties.content_type = Some(OTHER_SERIALIZERS[0].to_owned());
        let config = config("headers", "payload[0][0]");
        let error = route_and_decode(&config, "q", &pickled, 0).1.err().unwrap().error;
        assert!(error.contains("protocol 2"), "{error}");
    }
}
