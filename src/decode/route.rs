//! Finds the job that takes a message, by the job's name in leasehold's own header or by the message's type.

use crate::broker::MAX_HEADER_BYTES;
use crate::config::{Config, JobConfig};
use crate::job::{DeathReason, FailureCause, Fields, Message};

/// The job that takes a message, if that can be told without reading its body.
pub(crate) fn route_without_body<'a>(
    config: &'a Config,
    queue: &'a str,
    message: &Message,
) -> Option<&'a str> {
    // A body that is larger than this is not read.
    let body_bound = 0;
    route(config, queue, message, &Fields::new(message, body_bound)).ok()
}

/// Returns the name of the job that takes a message, or why no job does.
pub(super) fn route<'a>(
    config: &'a Config,
    queue: &'a str,
    message: &Message,
    fields: &Fields,
) -> Result<&'a str, FailureCause> {
    let find = |takes: &dyn Fn(&str, &JobConfig) -> bool| {
        config.jobs_of(queue).find(|(name, job)| takes(name, job)).map(|(name, _)| name.as_str())
    };
    let unrouted = |why| FailureCause::new(DeathReason::Unrouted, why);
    if let Some(named) = &message.own_headers.job {
        // The header may have a name that the job had before a rename.
        let called = config.job_by_any_name(named).map(|(name, _)| name.as_str());
        return find(&|name, _| Some(name) == called)
            .ok_or_else(|| unrouted(format!("this queue has no job named {named:?}")));
    }
    let is_typed = config.jobs_of(queue).any(|(_, job)| !job.types.is_empty());
    let type_from = config.queues[queue].type_from.iter().filter(|_| is_typed);
    let job_for_type = |kind: &str| find(&|_, job| job.types.iter().any(|taken| taken == kind));

    let mut first_type = None;
    let mut job_by_class = None;
    let mut unreadable = None;
    let mut type_bytes = 0;
    for kind in type_from.flat_map(|template| template.render_any(fields)) {
        let Ok(kind) = kind.map_err(|error| unreadable = Some(error)) else { continue };
        if let Some(name) = job_for_type(&kind) {
            return Ok(name);
        }
        // A match by .NET class counts only if no later type matches exactly.
        job_by_class = job_by_class.or_else(|| dotnet_classes(&kind).find_map(job_for_type));
        type_bytes += kind.len();
        // This bounds the work for one message, whose types come from its body or its headers.
        if type_bytes > config.bounds.body.0.max(MAX_HEADER_BYTES) {
            let problem = "the types that the message offers have more bytes than bounds.body";
            return Err(FailureCause::new(DeathReason::TooLarge, problem));
        }
        first_type.get_or_insert(kind);
    }
    // An unreadable type must not fall to the job without a `type`, which would run without the locks
    // of the job that may have been meant.
    if let (None, Some(error)) = (job_by_class, unreadable) {
        return Err(error.into());
    }
    job_by_class.or_else(|| find(&|_, job| job.types.is_empty())).ok_or_else(|| {
        unrouted(match first_type {
            Some(kind) => {
                format!("no job takes the type {:?}", kind.chars().take(200).collect::<String>())
            }
            None => "the message has no type, and every job of this queue has one".to_owned(),
        })
    })
}

/// The names in a list of .NET types, such as `Shop.Charge, Shop, Version=1.0;Shop.ICharge, Shop`. Each
/// class is given by itself, and with more and more of its assembly's name. Text counts as such a list if it has
/// an assembly after a comma, or if all of its parts are names with a namespace. Other text gives no names.
fn dotnet_classes(kind: &str) -> impl Iterator<Item = &str> {
    let is_class = |name: &str| name.contains('.') && !name.contains(['=', '/']);
    let is_list = kind.contains(", ") || kind.split(';').all(is_class);
    let classes = is_list.then(|| kind.split(';')).into_iter().flatten();
    classes
        .map(str::trim)
        .flat_map(|class| class.match_indices(", ").map(|(end, _)| &class[..end]).chain([class]))
}
