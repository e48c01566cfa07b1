//! Fuzz tests of templates and bodies, which compare the results with the JSON and JSONPath libraries.

use serde_json::Value;
use serde_json_path::JsonPath;

use super::{Template, TemplateError};
use crate::fuzz::{self, Grammar};
use crate::job::{Fields, Message, approximate_json};

const PATHS: Grammar = Grammar {
    samples: &[
        ".a",
        "[0][-1]",
        ".b[*].a",
        "['a'][ \"b\" ]",
        r"['it\'s']",
        "..a",
        ".b[?@.a == 'x' || @.a > 1].a",
        ".b[0:2].a",
        ".b[0,1]['a']",
        ".*",
    ],
    words: &[
        ".a", ".b", "[0]", "[*]", "..", "[", "]", "'", "?", "@", "$", ":", ",", "(", "\\u0061",
    ],
};

const TEMPLATES: Grammar = Grammar {
    samples: &[
        "k:${payload.a}",
        "$$${routing_key}:${payload.b[*].a}",
        "${headers['x-y'] ?? payload[0][0] ?? 'no ?? }one'}",
        "${properties.type ?? payload..a}",
        "${payload.b[?length(@.a) > 0].a}:${payload.a ?? '0'}",
        "${payload.a}${payload.b[-1:]['a']}",
    ],
    words: &["${", "}", "$", "??", "'", "payload", "headers", ".a", "[*]", "..", "[", "]", "\\'"],
};

const BODIES: Grammar = Grammar {
    samples: &[
        r#"{"a": "x", "b": [{"a": 1}, {"a": "y"}], "it's": true}"#,
        r#"{"a": {"b": "z", "b": -1.50e+1}, "b": [{"a": 2.5}, {"\u0061": "\ud83d\ude00"}]}"#,
        r#"[["p", 7], {"a": "q"}, {}]"#,
        r#"{"a": {"__type__": "decimal", "__value__": "1.10"}, "b": [{"a": NaN}, {"a": "\ud83d"}]}"#,
        r#"{"b": [{"a": 123456789012345678901234567890}], "a": "\"\\"}"#,
    ],
    words: &["{", "}", "[", "]", ",", ":", "\"a\":", "null", "NaN", "-Infinity", "\\ud83d", "e-9"],
};

fn keys(template: &Template, fields: &Fields) -> Result<Vec<String>, TemplateError> {
    let mut keys = Vec::new();
    template.render_each(fields, |key| {
        keys.push(key);
        Ok::<_, TemplateError>(())
    })?;
    Ok(keys)
}

fn message(body: &[u8]) -> Message {
    Message { body: body.into(), routing_key: "bank".into(), ..Message::default() }
}

#[test]
fn a_template_gives_whole_keys_or_an_error() {
    fuzz::run(
        |rng| (TEMPLATES.text(rng), BODIES.bytes(rng)),
        |(source, body)| {
            let Ok(template) = source.parse::<Template>() else { return false };
            let message = message(body);
            let fields = Fields::new(&message, usize::MAX);
            let offered: Vec<_> = template.render_any(&fields).flatten().collect();
            let Ok(keys) = keys(&template, &fields) else { return false };
            assert!(keys.iter().all(|key| !key.is_empty()) && keys == offered);
            assert!(template.has_wildcard() || keys.len() == 1);
            true
        },
    );
}

#[test]
fn the_keys_of_a_path_are_all_that_the_library_finds() {
    fuzz::run(
        |rng| (PATHS.text(rng), BODIES.text(rng)),
        |(path, body)| {
            // A `}` or a `??` would end the path within a template.
            if path.contains('}') || path.contains("??") {
                return false;
            }
            let Ok(template) = format!("${{payload{path}}}").parse() else { return false };
            let Ok(query) = JsonPath::parse(&format!("${}", path.trim_end())) else {
                // We also take Unicode's spaces between segments, as text from a web page has them.
                assert!(path.contains(|c: char| c.is_whitespace() && !" \t\r\n".contains(c)));
                return false;
            };
            let message = message(body.as_bytes());
            let keys = keys(&template, &Fields::new(&message, usize::MAX));
            let (Ok(keys), Ok(tree)) = (keys, serde_json::from_str(body)) else { return false };
            let found = query.query(&tree).all();
            assert_eq!(keys.len(), found.len());
            for (key, value) in keys.iter().zip(found) {
                match value {
                    Value::String(text) => assert_eq!(key, text),
                    Value::Number(number) => {
                        let (ours, its) = (key.parse::<f64>().unwrap(), number.as_f64().unwrap());
                        assert!((ours - its).abs() <= its.abs() * 1e-12 + 1e-300);
                    }
                    Value::Bool(truth) => assert_eq!(*key, truth.to_string()),
                    other => assert!(other.get("__value__").is_some()),
                }
            }
            true
        },
    );
}

#[test]
fn any_payload_has_an_approximation_which_is_exact_where_it_can_be() {
    fuzz::run(
        |rng| BODIES.bytes(rng),
        |body| {
            let (message, exact) = (message(body), serde_json::from_slice::<Value>(body));
            let Ok(payload) = message.read_payload(usize::MAX) else {
                assert!(exact.is_err());
                return false;
            };
            let nearest: Value = serde_json::from_str(&approximate_json(&payload)).unwrap();
            assert!(exact.ok().is_none_or(|exact| exact == nearest));
            true
        },
    );
}
