//! Explains why a config could not be deserialized, in the manual's words and not in Rust's.
//!
//! The error of the `config` crate gives the key at fault, and the JSON schema says what that key
//! takes. The messages of that crate and of serde are not shown, as they quote values, and a value
//! may be a password. A *form* is one of the alternatives that the schema allows for a key.

use config::ConfigError::{self as Cause, At, NotFound, Type};
use config::ValueKind;
use serde_json::Value as Schema;

use super::ConfigError;
use super::handler::HANDLER_CHOICES;

pub(super) fn explain(error: Cause, given: &ValueKind, root: &Schema) -> ConfigError {
    let (key, cause) = match &error {
        NotFound(key) => return explain_missing(key, given, root),
        At { key, error, .. } => (key.as_deref().unwrap_or_default(), &**error),
        Type { key, .. } => (key.as_deref().unwrap_or_default(), &error),
        _ => ("", &error),
    };
    let problem = match find(key, given, root, root) {
        Some((value, forms)) => describe_problem(key, value, &forms, cause),
        None => "is not valid".to_owned(),
    };
    if key.is_empty() { ConfigError(problem) } else { ConfigError::at(key, problem) }
}

fn explain_missing(key: &str, given: &ValueKind, root: &Schema) -> ConfigError {
    // The `config` crate puts no dot after an index, as in `bindings[0]exchange`.
    let (table, name) = key.split_at(key.rfind(['.', ']']).map_or(0, |at| at + 1));
    let table = table.strip_suffix('.').unwrap_or(table);
    let key = format!("{table}.{name}");
    let expected = find(table, given, root, root)
        .and_then(|(_, forms)| forms.iter().find_map(|form| form["properties"].get(name)))
        .and_then(|schema| describe_expected(&key, &forms_of(schema, root)));
    let expected = expected.as_deref().unwrap_or("given");
    ConfigError::at(key, format!("is missing; it must be {expected}"))
}

fn describe_problem(key: &str, value: &ValueKind, forms: &[&Schema], cause: &Cause) -> String {
    let known = forms.iter().find_map(|form| form["properties"].as_object());
    if let (ValueKind::Table(table), Some(known)) = (value, known)
        && let Some(unknown) = table.keys().filter(|name| !known.contains_key(*name)).min()
    {
        return describe_unknown_key(unknown, known.keys().map(String::as_str).collect());
    }
    // A key that takes free text is read by a parser of ours, whose message is written for people.
    let takes_free_text = forms.iter().any(|form| {
        form.get("enum").is_none() && (form["type"] == "string" || form["type"][0] == "string")
    });
    let expected = describe_expected(key, forms);
    let must_be = |fallback| format!("must be {}", expected.as_deref().unwrap_or(fallback));
    match cause {
        Type { expected, .. } => must_be(expected),
        _ if matches!(key, "admin.listen" | "console.listen") => {
            r#"must be an IP address and a port, as in "127.0.0.1:9464""#.to_owned()
        }
        // Only a job's `handler` takes either text or a table.
        _ if takes_free_text && known.is_some() => must_be(HANDLER_CHOICES),
        _ if takes_free_text => cause.to_string(),
        _ => must_be("of another type"),
    }
}

fn describe_unknown_key(unknown: &str, known: Vec<&str>) -> String {
    // A known key is suggested if it is at most two edits away.
    match known.iter().map(|key| (strsim::damerau_levenshtein(key, unknown), key)).min() {
        Some((..=2, nearest)) => format!("unknown key `{unknown}`; did you mean `{nearest}`?"),
        _ => format!("unknown key `{unknown}`; the keys here are {}", known.join(", ")),
    }
}

/// Says what to write for a key. Returns `None` for a key that takes values of several types.
fn describe_expected(key: &str, forms: &[&Schema]) -> Option<String> {
    let [form] = forms else { return None };
    if let Some(words) = form["enum"].as_array() {
        let words: Vec<_> = words.iter().map(Schema::to_string).collect();
        return Some(format!("one of {}", words.join(", ")));
    }
    // The type of an optional key is a list, as in ["string", "null"].
    let json_type = if form["type"][1] == "null" { &form["type"][0] } else { &form["type"] };
    Some(match (json_type.as_str()?, form["properties"].as_object()) {
        ("object", Some(keys)) => {
            let keys: Vec<_> = keys.keys().map(String::as_str).collect();
            format!("a table; its keys are {}", keys.join(", "))
        }
        ("object", None) => format!("a table with an entry for each name, as in {key}.NAME"),
        ("array", _) => r#"a list in brackets, as in ["a", "b"]"#.to_owned(),
        ("boolean", _) => "true or false".to_owned(),
        ("integer", _) => "a whole number that is not negative or huge".to_owned(),
        ("string", _) => "one piece of text, in quotes".to_owned(),
        _ => return None,
    })
}

/// Follows `key` down from `value` and its `schema`, and returns the value there with its forms.
/// The key is matched against the given names, as the name of a job or a queue may have dots.
fn find<'a>(
    key: &str,
    value: &'a ValueKind,
    schema: &'a Schema,
    root: &'a Schema,
) -> Option<(&'a ValueKind, Vec<&'a Schema>)> {
    let forms = forms_of(schema, root);
    let items = forms.iter().find_map(|form| form.get("items"));
    match (value, items) {
        _ if key.is_empty() => Some((value, forms)),
        (ValueKind::Table(table), _) => table.iter().find_map(|(name, member)| {
            let rest = key.strip_prefix(name)?;
            let schema = forms.iter().find_map(|form| {
                form["properties"].get(name).or(form.get("additionalProperties"))
            })?;
            find(rest.strip_prefix('.').unwrap_or(rest), &member.kind, schema, root)
        }),
        (ValueKind::Array(list), Some(items)) => {
            let (index, rest) = key.strip_prefix('[')?.split_once(']')?;
            find(rest, &list.get(index.parse::<usize>().ok()?)?.kind, items, root)
        }
        // serde reads a list that stands for a table field by field, but the list is the mistake.
        (ValueKind::Array(_), None) if key.starts_with('[') => Some((value, forms)),
        _ => None,
    }
}

/// The forms that `schema` allows, other than null. References are looked up in `root`.
fn forms_of<'a>(schema: &'a Schema, root: &'a Schema) -> Vec<&'a Schema> {
    let target = schema["$ref"].as_str().and_then(|to| root.pointer(to.trim_start_matches('#')));
    let lists = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|list| schema[list].as_array());
    let parts: Vec<_> = lists.flatten().chain(target).collect();
    if parts.is_empty() && schema["type"] != "null" {
        return vec![schema];
    }
    parts.into_iter().flat_map(|part| forms_of(part, root)).collect()
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn a_value_of_the_wrong_type_is_told_what_to_be() {
        let kinds = r#"one of "process", "exec", "http""#;
        for (text, key, advice) in [
            ("jobs.j.handler.command = ['a']", "jobs.j.handler.kind: is missing", kinds),
            ("jobs.j.handler.kind = 'proces'", "jobs.j.handler.kind", kinds),
            ("jobs.'a.b'.locking = 'no'", "jobs.a.b.locking", r#""lease", "optimistic""#),
            ("handlers.h = { kind = 'exec', command = 'cat -n' }", "handlers.h.command", "a list"),
            ("jobs.j.retry = 5", "jobs.j.retry", "its keys are attempts, delay, max_delay"),
            ("defaults.limit = '10/s'", "defaults.limit", "its keys are key, rate, running"),
            ("[[jobs]]", "jobs", "as in jobs.NAME"),
            ("jobs.j.queue = ['a', 'b']", "jobs.j.queue", "one piece of text"),
            ("jobs.j.concurrency = -1", "jobs.j.concurrency", "a whole number"),
            ("queues.q.ordered = 'maybe'", "queues.q.ordered", "true or false"),
            ("queues.q.bindings = [{}]", "queues.q.bindings[0].exchange: is missing", "text"),
            ("admin.listen = ':9464'", "admin.listen", "an IP address and a port"),
            ("log.level = 'trace'", "log.level", r#""error", "warn", "info", "debug""#),
            ("jobs.j.handler = ['a']", "jobs.j.handler", "the name of one of the `handlers`"),
            ("jobs.j.state_expiry = '0s'", "jobs.j.state_expiry", "at least 1ms"),
            ("jobs.j.write = [['a']]", "jobs.j.write", "must be a string"),
            ("jobs.'a[1].b'.retry = 's3cret'", "jobs.a[1].b.retry", "must be a table"),
            ("jobs.j.handler.comand = 's3cret'", "jobs.j.handler", "did you mean `command`"),
            ("s3 = 's3cret'", "unknown key `s3`", "the keys here are"),
        ] {
            let error = Config::from_toml(text).unwrap_err().to_string();
            assert!(error.starts_with(key) && error.contains(advice), "{text}: {error}");
            assert!(!error.contains("s3cret"), "{text}: {error}");
        }
    }
}
