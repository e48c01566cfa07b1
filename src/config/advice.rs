//! What to write for a key whose value is missing or of the wrong sort, as the schema tells it.
//! The libraries' own messages name Rust's types.

use serde_json::Value;

const WRONG_SORT: [&str; 2] = ["must be ", "enum "];

/// Rewords a message of the form "KEY: PROBLEM". One that already says enough stays as it is.
pub(super) fn add(message: String, schema: &Value) -> String {
    let missing = message.strip_prefix("missing configuration field ");
    let advised = match (missing, message.split_once(": ")) {
        (Some(key), _) => {
            let key = key.trim_matches('"').replace(']', "].").replace("..", ".");
            let advice = expected(&key, schema).unwrap_or_else(|| "given".to_owned());
            Some(format!("{key}: is missing; it must be {advice}"))
        }
        (_, Some((key, "invalid socket address syntax"))) => {
            Some(format!("{key}: must be an IP address and a port, as in \"127.0.0.1:9464\""))
        }
        (_, Some((key, problem))) if WRONG_SORT.iter().any(|start| problem.starts_with(start)) => {
            expected(key, schema).map(|advice| format!("{key}: must be {advice}"))
        }
        _ => None,
    };
    advised.unwrap_or(message)
}

/// `None` for a key that takes values of several sorts: its own type explains those.
fn expected(key: &str, schema: &Value) -> Option<String> {
    let path: Vec<_> = key.split(['.', '[', ']']).filter(|name| !name.is_empty()).collect();
    let forms = forms_of(find(schema, &path, schema)?, schema);
    let words = forms
        .iter()
        .flat_map(|form| form["enum"].as_array().into_iter().flatten().chain(form.get("const")));
    let words: Vec<_> = words.map(Value::to_string).collect();
    let [form] = forms[..] else { return (words.len() >= forms.len()).then(|| one_of(&words)) };
    if !words.is_empty() {
        return Some(one_of(&words));
    }
    let sort = match &form["type"] {
        Value::Array(sorts) if sorts.len() == 2 && sorts[1] == "null" => &sorts[0],
        sort => sort,
    };
    Some(match (sort.as_str()?, form["properties"].as_object()) {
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

fn one_of(words: &[String]) -> String {
    format!("one of {}", words.join(", "))
}

fn find<'a>(node: &'a Value, path: &[&str], schema: &'a Value) -> Option<&'a Value> {
    let Some((name, rest)) = path.split_first() else { return Some(node) };
    forms_of(node, schema).into_iter().find_map(|form| {
        if let Some(below) = form["properties"].get(name).or(form.get("items")) {
            return find(below, rest, schema);
        }
        // The name of a job or a queue may have dots.
        let entry = form.get("additionalProperties").filter(|entry| entry.is_object())?;
        (0..=rest.len()).find_map(|skipped| find(entry, &rest[skipped..], schema))
    })
}

/// The forms that a value may take, but for null.
fn forms_of<'a>(node: &'a Value, schema: &'a Value) -> Vec<&'a Value> {
    let target = node["$ref"].as_str().and_then(|to| schema.pointer(to.trim_start_matches('#')));
    let lists = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|list| node[list].as_array());
    let parts: Vec<_> = lists.flatten().chain(target).collect();
    if parts.is_empty() && node["type"] != "null" {
        return vec![node];
    }
    parts.into_iter().flat_map(|part| forms_of(part, schema)).collect()
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn a_value_of_the_wrong_sort_is_told_what_to_be() {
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
        ] {
            let error = Config::from_toml(text).unwrap_err().to_string();
            assert!(error.starts_with(key) && error.contains(advice), "{text}: {error}");
        }
    }
}
