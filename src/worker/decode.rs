//! From a message to its job, id and keys. No I/O.

use std::sync::Arc;

use crate::config::{Bounds, Config, JobConfig};
use crate::job::{Death, Fields, Keys, Message, Reason, Template, TemplateError, random_id};
use crate::store::Limit;

pub(crate) struct Decoded {
    pub id: Arc<str>,
    /// The message has no id, so `id` was made up just now.
    pub anonymous: bool,
    pub keys: Arc<Keys>,
    pub limit: Option<Limit>,
}

impl From<TemplateError> for Death {
    fn from(error: TemplateError) -> Self {
        Self::new(Reason::Template, error)
    }
}

/// The name of the job that takes a message; or why none does.
pub(super) fn route<'a>(
    config: &'a Config,
    queue: &'a str,
    message: &Message,
    fields: &Fields,
) -> Result<&'a str, String> {
    let find = |takes: &dyn Fn(&str, &JobConfig) -> bool| {
        config.jobs_of(queue).find(|(name, job)| takes(name, job)).map(|(name, _)| name.as_str())
    };
    if let Some(named) = &message.trail.job {
        return find(&|name, _| name == named)
            .ok_or_else(|| format!("this queue has no job named {named:?}"));
    }
    let is_typed = config.jobs_of(queue).any(|(_, job)| !job.types.is_empty());
    let types: Vec<String> = config.queues[queue]
        .type_from
        .iter()
        .filter(|_| is_typed)
        .flat_map(|template| template.render_any(fields))
        .collect();
    let typed = types.iter().find_map(|kind| find(&|_, job| job.types.contains(kind)));
    typed.or_else(|| find(&|_, job| job.types.is_empty())).ok_or_else(|| match types.first() {
        Some(kind) => {
            format!("no job takes the type {:?}", kind.chars().take(200).collect::<String>())
        }
        None => "the message has no type, and every job of this queue has one".to_owned(),
    })
}

pub(super) fn check_body(message: &Message, bounds: &Bounds) -> Result<(), Death> {
    let (size, bound) = (message.body.len(), bounds.body);
    too_large(size > bound.0, || format!("the body has {size} bytes, and bounds.body is {bound}"))
}

fn too_large(is: bool, what: impl FnOnce() -> String) -> Result<(), Death> {
    if is { Err(Death::new(Reason::TooLarge, what())) } else { Ok(()) }
}

/// `name` must be one of the config's jobs.
pub(crate) fn decode(
    config: &Config,
    name: &str,
    message: &Message,
    fields: &Fields,
) -> Result<Decoded, Death> {
    let (job, bounds) = (&config.jobs[name], &config.bounds);
    check_body(message, bounds)?;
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
            for key in template.render_each(fields)? {
                keys.push(bounded(template, key)?);
                // Equal keys count once, but there is no need to make a million to find too many.
                if keys.len() > 2 * bounds.keys {
                    keys.sort_unstable();
                    keys.dedup();
                    check_count(keys.len(), bounds)?;
                }
            }
        }
        Ok::<_, Death>(keys)
    };

    let id =
        job.id.as_ref().map(render).transpose()?.or_else(|| message.properties.message_id.clone());
    let keys = Keys::new(render_all(&job.write)?, render_all(&job.read)?);
    check_count(keys.len(), bounds)?;
    let limit = job.limit.as_ref().map(|limit| {
        let key = limit.key.as_ref().map_or_else(|| Ok(name.to_owned()), render)?;
        Ok::<_, Death>(Limit { key, running: limit.running, rate: limit.rate })
    });
    Ok(Decoded {
        anonymous: id.is_none(),
        id: id.unwrap_or_else(random_id).into(),
        keys: keys.into(),
        limit: limit.transpose()?,
    })
}

fn check_count(keys: usize, bounds: &Bounds) -> Result<(), Death> {
    too_large(keys > bounds.keys, || {
        format!("the job has more keys than bounds.keys, which is {}", bounds.keys)
    })
}
