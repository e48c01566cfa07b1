//! Validates a handler's settings.

use std::collections::HashMap;

use super::require::{CONCURRENCY, ValidationResult, require, require_range};
use super::servers::validate_server;
use crate::config::{HandlerConfig, HandlerInput, HandlerKind, MonitorProcess};

/// Celery counts this limit in kilobytes. Such a number, copied with no unit, is below this many bytes.
const MIN_MAX_MEMORY: usize = 4_000_000;

pub(super) fn validate_handler(section: &str, handler: &HandlerConfig) -> ValidationResult {
    use HandlerKind::{Exec, Http, Process};
    let key = |field: &str| format!("{section}.{field}");
    let fields: [(&str, bool, &[HandlerKind]); 15] = [
        ("command", !handler.command.is_empty(), &[Process, Exec]),
        ("env", !handler.env.is_empty(), &[Process, Exec]),
        ("dir", handler.dir.is_some(), &[Process, Exec]),
        ("processes", handler.processes.is_some(), &[Process]),
        ("in_flight", handler.in_flight.is_some(), &[Process]),
        ("max_jobs", handler.max_jobs.is_some(), &[Process]),
        ("max_memory", handler.max_memory.is_some(), &[Process]),
        ("monitor", handler.monitor.is_some(), &[Process]),
        ("input", handler.input.is_some(), &[Exec, Http]),
        ("reject_on", handler.reject_on.is_some(), &[Exec, Http]),
        ("defer_on", handler.defer_on.is_some(), &[Exec, Http]),
        ("unavailable_on", handler.unavailable_on.is_some(), &[Exec, Http]),
        ("url", handler.url.is_some(), &[Http]),
        ("headers", !handler.headers.is_empty(), &[Http]),
        ("tls", handler.tls.is_some(), &[Http]),
    ];
    for (field, given, kinds) in fields {
        let problem = format!("does not apply to a handler of kind {:?}; remove it", handler.kind)
            .to_lowercase();
        require(!given || kinds.contains(&handler.kind), key(field), problem)?;
    }
    require_range(key("processes"), handler.processes, 1..=1024)?;
    require_range(key("in_flight"), handler.in_flight, CONCURRENCY)?;
    require(
        handler.max_jobs != Some(0),
        key("max_jobs"),
        "must be at least 1; leave it out to keep children for good",
    )?;
    require(
        handler.max_memory.is_none_or(|size| size.0 >= MIN_MAX_MEMORY),
        key("max_memory"),
        "is less than any process has; write a size with its unit, such as \"512MiB\"",
    )?;
    require(
        handler.max_memory.is_none() || cfg!(target_os = "linux"),
        key("max_memory"),
        "works only on Linux; remove it",
    )?;
    require(
        handler.monitor != Some(MonitorProcess::Child) || handler.processes() == 1,
        key("monitor"),
        "\"child\" is for a handler with one child; write \"separate\", or set processes = 1",
    )?;
    let mut lists_by_code = HashMap::new();
    for (list, codes) in [
        ("reject_on", &handler.reject_on),
        ("defer_on", &handler.defer_on),
        ("unavailable_on", &handler.unavailable_on),
    ] {
        for &code in codes.iter().flatten() {
            require_range(key(list), code, if handler.kind == Http { 300..=599 } else { 1..=255 })?;
            let first = *lists_by_code.entry(code).or_insert(list);
            require(
                first == list,
                key(list),
                format!("{code} is also in {first}; keep it in one"),
            )?;
        }
    }
    if handler.kind != Http {
        let named = handler.command.first().is_some_and(|program| !program.is_empty());
        return require(
            named,
            key("command"),
            "give the program and its arguments, as in [\"python3\", \"handler.py\"]",
        );
    }
    require(
        handler.input != Some(HandlerInput::Argument),
        key("input"),
        "\"argument\" is for exec; write \"body\" or \"job\"",
    )?;
    let tls = handler.tls.clone().unwrap_or_default();
    validate_server(section, handler.url.as_slice(), "http", &tls)
}
