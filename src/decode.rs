//! From a message to its job, id and keys. No I/O.

mod timing;

use std::sync::Arc;

use crate::broker::MAX_HEADERS;
use crate::config::{Bounds, Config, JobConfig};
use crate::job::{
    DeathCause, DeathReason, Fields, Identity, Keys, Message, NoPayload, Origin, Template,
    TemplateError, random_id,
};
use crate::store::{Limit, record_name, record_name_with_result};
pub(crate) use timing::Timing;

pub(crate) struct Decoded {
    pub id: Arc<str>,
    /// The message has no id, so `id` was made up just now.
    pub anonymous: bool,
    pub keys: Arc<Keys>,
    pub limit: Option<Limit>,
    pub timing: Timing,
    /// The key of its `debounce`.
    pub debounce: Option<String>,
    pub former: Vec<Former>,
}

/// What a message was to a job that took it under an earlier config.
pub(crate) struct Former {
    /// The record by which that job knows a duplicate.
    pub record: String,
    /// The name under which Redis is asked for it, which also finds a record that has a result.
    pub sought_record: String,
    pub idempotency_key: String,
}

impl From<TemplateError> for DeathCause {
    fn from(error: TemplateError) -> Self {
        Self::new(
            if error.is_too_large() { DeathReason::TooLarge } else { DeathReason::Template },
            error,
        )
    }
}

/// A larger body can take a millisecond or more to read.
pub(crate) const QUICK_BODY: usize = 64 * 1024;

/// Whether `identify` may take too long for a thread that also renews leases.
pub(crate) fn is_slow(message: &Message) -> bool {
    message.body.len() > QUICK_BODY || message.compression().is_some()
}

/// The job that takes a message, if any; and the message's id and keys, or why it cannot run.
/// `header_bytes` is the size of its headers on the wire.
pub(crate) fn identify<'a>(
    config: &'a Config,
    queue: &'a str,
    message: &Message,
    header_bytes: usize,
) -> (Option<&'a str>, Result<Decoded, DeathCause>) {
    let fields = Fields::new(message, config.bounds.body.0);
    let name = route(config, queue, message, &fields);
    let decoded = check_body(message, &config.bounds)
        .and_then(|()| {
            too_large(header_bytes > MAX_HEADERS, || {
                format!("the headers have {header_bytes} bytes, and the most is {MAX_HEADERS}")
            })
        })
        .and_then(|()| decode_fields(config, name.clone()?, message, &fields));
    let name = name.ok();
    let with_id = |death| {
        let id = name.and_then(|name| id_of(&config.jobs[name], message, &fields).ok()?);
        DeathCause { id: id.map(Arc::from), ..death }
    };
    (name, decoded.map_err(with_id))
}

/// The job that takes a message, if that can be told without reading its body.
pub(crate) fn route_without_body<'a>(
    config: &'a Config,
    queue: &'a str,
    message: &Message,
) -> Option<&'a str> {
    route(config, queue, message, &Fields::new(message, 0)).ok()
}

/// The name of the job that takes a message; or why none does.
fn route<'a>(
    config: &'a Config,
    queue: &'a str,
    message: &Message,
    fields: &Fields,
) -> Result<&'a str, DeathCause> {
    let find = |takes: &dyn Fn(&str, &JobConfig) -> bool| {
        config.jobs_of(queue).find(|(name, job)| takes(name, job)).map(|(name, _)| name.as_str())
    };
    let unrouted = |why| DeathCause::new(DeathReason::Unrouted, why);
    if let Some(named) = &message.own_headers.job {
        let called = config.job_called(named).map(|(name, _)| name.as_str());
        return find(&|name, _| Some(name) == called)
            .ok_or_else(|| unrouted(format!("this queue has no job named {named:?}")));
    }
    let is_typed = config.jobs_of(queue).any(|(_, job)| !job.types.is_empty());
    let type_from = config.queues[queue].type_from.iter().filter(|_| is_typed);
    let taker = |kind: &str| find(&|_, job| job.types.iter().any(|taken| taken == kind));

    let (mut first, mut by_class, mut unreadable, mut bytes) = (None, None, None, 0);
    for kind in type_from.flat_map(|template| template.render_any(fields)) {
        let Ok(kind) = kind.map_err(|error| unreadable = Some(error)) else { continue };
        if let Some(name) = taker(&kind) {
            return Ok(name);
        }
        by_class = by_class.or_else(|| dotnet_classes(&kind).find_map(taker));
        bytes += kind.len();
        too_large(bytes > config.bounds.body.0.max(MAX_HEADERS), || {
            "the types that the message offers have more bytes than bounds.body".to_owned()
        })?;
        first.get_or_insert(kind);
    }
    // The job without a type would run without the locks of the job that may have been meant.
    if let (None, Some(error)) = (by_class, unreadable) {
        return Err(error.into());
    }
    by_class.or_else(|| find(&|_, job| job.types.is_empty())).ok_or_else(|| {
        unrouted(match first {
            Some(kind) => {
                format!("no job takes the type {:?}", kind.chars().take(200).collect::<String>())
            }
            None => "the message has no type, and every job of this queue has one".to_owned(),
        })
    })
}

/// The names in a list of .NET types, such as `Shop.Charge, Shop, Version=1.0;Shop.ICharge, Shop`:
/// each class by itself, and with more and more of its assembly's name. Other text has none.
fn dotnet_classes(kind: &str) -> impl Iterator<Item = &str> {
    let is_class = |name: &str| name.contains('.') && !name.contains(['=', '/']);
    let is_list = kind.contains(", ") || kind.split(';').all(is_class);
    let classes = is_list.then(|| kind.split(';')).into_iter().flatten();
    classes
        .map(str::trim)
        .flat_map(|class| class.match_indices(", ").map(|(end, _)| &class[..end]).chain([class]))
}

fn check_body(message: &Message, bounds: &Bounds) -> Result<(), DeathCause> {
    let (size, bound) = (message.body.len(), bounds.body);
    too_large(size > bound.0, || format!("the body has {size} bytes, and bounds.body is {bound}"))
}

fn too_large(is: bool, what: impl FnOnce() -> String) -> Result<(), DeathCause> {
    if is { Err(DeathCause::new(DeathReason::TooLarge, what())) } else { Ok(()) }
}

/// What a message is to the job `name`, which must be one of the config's.
pub(crate) fn decode(
    config: &Config,
    name: &str,
    message: &Message,
) -> Result<Decoded, DeathCause> {
    check_body(message, &config.bounds)?;
    decode_fields(config, name, message, &Fields::new(message, config.bounds.body.0))
}

/// `None` for a message that has no id.
fn id_of(
    job: &JobConfig,
    message: &Message,
    fields: &Fields,
) -> Result<Option<String>, DeathCause> {
    // A schedule's payload is the same each time, and would give each of its jobs the same id.
    let is_scheduled = message.own_headers.origin.as_deref() == Some(&Origin::Schedule);
    let template = job.id.as_ref().filter(|_| !is_scheduled);
    let own = template.map(|template| template.render(fields)).transpose()?;
    Ok(own.or_else(|| message.properties.message_id.clone()))
}

fn former(config: &Config, job: &JobConfig, message: &Message, fields: &Fields) -> Vec<Former> {
    let known = job.formerly.iter().filter_map(|name| {
        // A job that this one was split from is still there, and has its own rule for ids.
        let rule = config.jobs.get(&name.job).unwrap_or(job);
        let id = id_of(rule, message, fields).ok()??;
        let (queue, job) = (name.queue_of(&job.queue), name.job.as_str());
        let body = rule.id.is_none().then_some(message.body.as_slice());
        let idempotency_key = Identity { queue, job, id: &id, body }.idempotency_key();
        let record = record_name(queue, job, &id, body);
        let sought_record = body
            .map_or_else(|| record.clone(), |body| record_name_with_result(queue, job, &id, body));
        Some(Former { record, sought_record, idempotency_key })
    });
    known.collect()
}

fn decode_fields(
    config: &Config,
    name: &str,
    message: &Message,
    fields: &Fields,
) -> Result<Decoded, DeathCause> {
    let (job, bounds) = (&config.jobs[name], &config.bounds);
    if job.is_given_payload() && message.compression().is_some() {
        too_large(matches!(fields.payload(), Err(NoPayload::TooLarge)), || {
            format!("the body inflates to more than bounds.body, which is {}", bounds.body)
        })?;
    }
    let bounded = |template: &Template, text: String| {
        let (size, bound) = (text.len(), bounds.key_length);
        too_large(size > bound.0, || {
            format!("\"{template}\" makes {size} bytes, and bounds.key_length is {bound}")
        })
        .map(|()| text)
    };
    let render = |template: &Template| bounded(template, template.render(fields)?);
    let render_all = |templates: &[Template]| {
        let mut keys = Vec::new();
        for template in templates {
            template.render_each(fields, |key| {
                keys.push(bounded(template, key)?);
                // Equal keys count once, but there is no need to make a million to find too many.
                if keys.len() > 2 * bounds.keys {
                    keys.sort_unstable();
                    keys.dedup();
                    check_count(keys.len(), bounds)?;
                }
                Ok::<_, DeathCause>(())
            })?;
        }
        Ok::<_, DeathCause>(keys)
    };

    let id = match (&job.id, id_of(job, message, fields)?) {
        (Some(template), Some(id)) => Some(bounded(template, id)?),
        (_, id) => id,
    };
    let keys = Keys::new(render_all(&job.write)?, render_all(&job.read)?);
    check_count(keys.len(), bounds)?;
    let limit = job.limit.as_ref().map(|limit| {
        let key = limit.key.as_ref().map_or_else(|| Ok(name.to_owned()), render)?;
        Ok::<_, DeathCause>(Limit { key, running: limit.running, rate: limit.rate })
    });
    let debounce =
        job.debounce.as_ref().map(|it| it.key.as_ref().map_or(Ok(String::new()), render));
    Ok(Decoded {
        debounce: debounce.transpose()?,
        anonymous: id.is_none(),
        id: id.unwrap_or_else(random_id).into(),
        keys: keys.into(),
        limit: limit.transpose()?,
        timing: Timing::of(job, message, fields)?,
        former: former(config, job, message, fields),
    })
}

fn check_count(keys: usize, bounds: &Bounds) -> Result<(), DeathCause> {
    too_large(keys > bounds.keys, || {
        format!("the job has more keys than bounds.keys, which is {}", bounds.keys)
    })
}

#[cfg(test)]
mod tests;
