//! Decodes a message into its job's name, id, keys, limit and times. Nothing here does I/O.

mod route;
mod tasks;
mod timing;

use std::sync::Arc;

use crate::broker::MAX_HEADER_BYTES;
use crate::config::{Bounds, Config, JobConfig};
use crate::job::{
    DeathReason, FailureCause, Fields, Identity, Keys, Message, NoPayload, Origin, Template,
    TemplateError, random_id,
};
use crate::store::{Limit, double_record_name, record_name};
use route::route;
pub(crate) use route::route_without_body;
pub(crate) use tasks::job_id_of_task;
pub(crate) use timing::Timing;

/// What a job's templates make of one message.
pub(crate) struct DecodedJob {
    pub id: Arc<str>,
    /// Whether the message has no id, so that `id` was made up just now.
    pub has_generated_id: bool,
    /// The framework's own id, if the job runs a task of Celery or Dramatiq.
    pub task_id: Option<String>,
    pub keys: Arc<Keys>,
    pub limit: Option<Limit>,
    /// The job's tenant, if its queue has `fair_by`.
    pub tenant: Option<Arc<str>>,
    pub timing: Timing,
    pub debounce_key: Option<String>,
    pub former_identities: Vec<FormerIdentity>,
}

/// What a message was to a job that took it under an earlier config.
pub(crate) struct FormerIdentity {
    /// The name of the record that the job writes when it commits, so that the former job knows a duplicate. If the
    /// former job has no `id` template, this is the half of its double name that includes the body.
    pub record_to_write: String,
    /// The same name, or the whole double name if the former job has no `id` template. A look-up tries both halves,
    /// so it finds `record_to_write` as well as a record that the former job wrote itself.
    pub record_to_look_up: String,
    pub idempotency_key: String,
}

impl From<TemplateError> for FailureCause {
    fn from(error: TemplateError) -> Self {
        let reason =
            if error.is_too_large() { DeathReason::TooLarge } else { DeathReason::Template };
        Self::new(reason, error)
    }
}

/// A body of more bytes than this can take a millisecond or more to read.
pub(crate) const MAX_QUICK_BODY: usize = 64 * 1024;

/// Tenants are told apart by this many bytes of their names.
const MAX_TENANT_NAME: usize = 512;

/// Whether `route_and_decode` may take too long for a thread that also renews leases.
pub(crate) fn is_slow(message: &Message) -> bool {
    message.body.len() > MAX_QUICK_BODY || message.compression().is_some()
}

/// Routes and decodes a message. Returns the name of the job that takes it, if any, and the decoded
/// message or why it cannot run. `header_bytes` is the size of the message's headers on the wire.
pub(crate) fn route_and_decode<'a>(
    config: &'a Config,
    queue: &'a str,
    message: &Message,
    header_bytes: usize,
) -> (Option<&'a str>, Result<DecodedJob, FailureCause>) {
    let expected = tasks::as_templates_expect(config, queue, message);
    let fields = Fields::new(&expected, config.bounds.body.0);
    let name = route(config, queue, message, &fields);
    let decoded = check_body(message, &config.bounds).and_then(|()| {
        if header_bytes > MAX_HEADER_BYTES {
            return Err(too_large(format!(
                "the headers have {header_bytes} bytes, and the most is {MAX_HEADER_BYTES}"
            )));
        }
        decode_fields(config, name.clone()?, message, &fields)
    });
    let name = name.ok();
    let with_id = |death| {
        let id = name.and_then(|name| id_of(&config.jobs[name], message, &fields).ok()?);
        FailureCause { id: id.map(Arc::from), ..death }
    };
    (name, decoded.map_err(with_id))
}

fn check_body(message: &Message, bounds: &Bounds) -> Result<(), FailureCause> {
    let (size, bound) = (message.body.len(), bounds.body);
    if size > bound.0 {
        return Err(too_large(format!("the body has {size} bytes, and bounds.body is {bound}")));
    }
    Ok(())
}

fn too_large(problem: String) -> FailureCause {
    FailureCause::new(DeathReason::TooLarge, problem)
}

/// Decodes a message for the job `name`, which must be one of the config's.
pub(crate) fn decode(
    config: &Config,
    name: &str,
    message: &Message,
) -> Result<DecodedJob, FailureCause> {
    check_body(message, &config.bounds)?;
    let expected = tasks::as_templates_expect(config, &config.jobs[name].queue, message);
    decode_fields(config, name, message, &Fields::new(&expected, config.bounds.body.0))
}

/// The framework's own id in a message for the job `name`, if that job runs a task of Celery or Dramatiq.
pub(crate) fn task_id(config: &Config, name: &str, message: &Message) -> Option<String> {
    tasks::task_id(config.jobs.get(name)?, &Fields::new(message, config.bounds.body.0))
}

/// The job's id, from its `id` template or else the message id. A message may have neither.
fn id_of(
    job: &JobConfig,
    message: &Message,
    fields: &Fields,
) -> Result<Option<String>, FailureCause> {
    // A schedule's payload is the same each time, and would give each of its jobs the same id.
    let is_scheduled = message.own_headers.origin.as_deref() == Some(&Origin::Schedule);
    let template = job.id.as_ref().filter(|_| !is_scheduled);
    let own = template.map(|template| template.render(fields)).transpose()?;
    Ok(own.or_else(|| message.properties.message_id.clone()))
}

/// Returns what the message was under each of the job's former names, which its `formerly` lists. A name
/// under which the message has no id is left out.
fn former_identities(
    config: &Config,
    job: &JobConfig,
    message: &Message,
    fields: &Fields,
) -> Vec<FormerIdentity> {
    let known = job.formerly.iter().filter_map(|name| {
        // A job that this one was split from is still there, and has its own rule for ids.
        let former_job = config.jobs.get(&name.job).unwrap_or(job);
        let id = id_of(former_job, message, fields).ok()??;
        let (queue, job) = (name.queue_of(&job.queue), name.job.as_str());
        // Without an `id` template, a duplicate must have the same body as well as the same message id.
        let body = former_job.id.is_none().then_some(message.body.as_slice());
        let idempotency_key = Identity { queue, job, id: &id, body }.idempotency_key();
        let record_to_write = record_name(queue, job, &id, body);
        let record_to_look_up = body.map_or_else(
            || record_to_write.clone(),
            |body| double_record_name(queue, job, &id, body),
        );
        Some(FormerIdentity { record_to_write, record_to_look_up, idempotency_key })
    });
    known.collect()
}

fn decode_fields(
    config: &Config,
    name: &str,
    message: &Message,
    fields: &Fields,
) -> Result<DecodedJob, FailureCause> {
    let (job, bounds) = (&config.jobs[name], &config.bounds);
    tasks::require_readable_name(job, message)?;
    // A handler that gets only the body's bytes can run without the inflated payload.
    if job.is_given_payload()
        && message.compression().is_some()
        && matches!(fields.payload(), Err(NoPayload::TooLarge))
    {
        let problem =
            format!("the body inflates to more than bounds.body, which is {}", bounds.body);
        return Err(too_large(problem));
    }
    let render = |template: &Template| check_length(template, template.render(fields)?, bounds);
    let id = match (&job.id, id_of(job, message, fields)?) {
        (Some(template), Some(id)) => Some(check_length(template, id, bounds)?),
        (_, id) => id,
    };
    let keys = Keys::new(
        render_keys(&job.write, fields, bounds)?,
        render_keys(&job.read, fields, bounds)?,
    );
    check_key_count(keys.len(), bounds)?;
    let limit = job.limit.as_ref().map(|limit| {
        let key = limit.key.as_ref().map_or_else(|| Ok(name.to_owned()), render)?;
        Ok::<_, FailureCause>(Limit { key, running: limit.running, rate: limit.rate })
    });
    let debounce_key = match &job.debounce {
        Some(debounce) => Some(debounce.key.as_ref().map_or(Ok(String::new()), render)?),
        None => None,
    };
    Ok(DecodedJob {
        debounce_key,
        has_generated_id: id.is_none(),
        id: id.unwrap_or_else(random_id).into(),
        task_id: tasks::task_id(job, fields),
        keys: keys.into(),
        limit: limit.transpose()?,
        tenant: config.queues[&job.queue]
            .fair_by
            .as_ref()
            .map(|template| tenant_of(template, fields)),
        timing: Timing::of(job, message, fields)?,
        former_identities: former_identities(config, job, message, fields),
    })
}

/// Fairness is no reason to fail a job. So all messages in which the template finds no text are one more tenant, with
/// the empty name, and a very long name is cut.
fn tenant_of(template: &Template, fields: &Fields) -> Arc<str> {
    let name = template.render(fields).unwrap_or_default();
    name[..name.floor_char_boundary(MAX_TENANT_NAME)].into()
}

fn render_keys(
    templates: &[Template],
    fields: &Fields,
    bounds: &Bounds,
) -> Result<Vec<String>, FailureCause> {
    let mut keys = Vec::new();
    for template in templates {
        template.render_each(fields, |key| {
            keys.push(check_length(template, key, bounds)?);
            // Equal keys count once, but there is no need to make a million to find too many.
            if keys.len() > 2 * bounds.keys {
                keys.sort_unstable();
                keys.dedup();
                check_key_count(keys.len(), bounds)?;
            }
            Ok::<_, FailureCause>(())
        })?;
    }
    Ok(keys)
}

fn check_length(
    template: &Template,
    text: String,
    bounds: &Bounds,
) -> Result<String, FailureCause> {
    let (size, bound) = (text.len(), bounds.key_length);
    if size > bound.0 {
        let problem =
            format!("\"{template}\" makes {size} bytes, and bounds.key_length is {bound}");
        return Err(too_large(problem));
    }
    Ok(text)
}

fn check_key_count(keys: usize, bounds: &Bounds) -> Result<(), FailureCause> {
    if keys > bounds.keys {
        let problem = format!("the job has more keys than bounds.keys, which is {}", bounds.keys);
        return Err(too_large(problem));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
