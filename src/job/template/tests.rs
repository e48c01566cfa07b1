//! Tests of parsing and rendering templates.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::*;
use crate::job::Message;

fn message(body: &str) -> Message {
    Message { body: body.into(), routing_key: "bank".into(), ..Message::default() }
}

fn keys(template: &str, body: &str) -> Result<Vec<String>, String> {
    let (template, message): (Template, _) = (template.parse()?, message(body));
    let mut keys = Vec::new();
    let rendered = template.render_each(&Fields::new(&message, usize::MAX), |key| {
        keys.push(key);
        Ok::<_, TemplateError>(())
    });
    rendered.map(|()| keys).map_err(|error| error.to_string())
}

#[test]
fn a_number_and_its_text_make_one_key() {
    for body in [r#"{"n":42}"#, r#"{"n":42.0}"#, r#"{"n":"42"}"#, "\u{feff}{\"n\": 4.2e1}"] {
        assert_eq!(keys("k:${payload.n}", body).unwrap(), ["k:42"]);
    }
}

#[test]
fn integers_keep_every_digit() {
    let body = r#"[[9007199254740993, 123456789012345678901234567891, 9007199254740993.0]]"#;
    let expected = ["9007199254740993", "123456789012345678901234567891", "9007199254740993"];
    assert_eq!(keys("${payload[0][*]}", body).unwrap(), expected);
}

#[test]
fn a_wildcard_makes_a_key_for_each_element() {
    let template = "$$${routing_key}:${payload.items[*]['s}k.u']}";
    assert_eq!(
        keys(template, r#"{"items":[{"s}k.u":1},{"s}k.u":"b"}]}"#).unwrap(),
        ["$bank:1", "$bank:b"]
    );
    assert_eq!(keys(template, r#"{"items":[]}"#).unwrap(), [""; 0]);
}

#[test]
fn a_job_is_never_under_locked() {
    for (body, problem) in [
        (r#"{"items":[{"sku":1},{}]}"#, "is missing"),
        (r#"{"items":[{"sku":null}]}"#, "is null"),
        (r#"{"items":[{"sku":""}]}"#, "is empty"),
        (r#"{"items":[{"sku":[1]}]}"#, "is an array"),
        (r#"{"items":[{"sku":{}}]}"#, "is an object"),
        (r#"{"items":7}"#, "is not a list"),
        ("{}", "is missing"),
        ("<xml/>", "cannot be read as JSON"),
    ] {
        let error = keys("s:${payload.items[*].sku}", body).unwrap_err();
        assert!(error.contains(problem) && error.contains("s:${payload.items[*].sku}"), "{error}");
    }
}

#[test]
fn a_type_is_any_element_of_an_array_and_may_be_missing() {
    let template: Template = "${payload.types}".parse().unwrap();
    let types = |body| {
        let message = message(body);
        let fields = Fields::new(&message, usize::MAX);
        template.render_any(&fields).map(Result::unwrap).collect::<Vec<_>>()
    };
    assert_eq!(types(r#"{"types":["a",null,"b"]}"#), ["a", "b"]);
    assert_eq!(types("{}"), [""; 0]);
}

#[test]
fn what_a_field_that_is_not_named_holds_makes_no_difference() {
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    for odd in [r#""\ud83d""#, r#"{"\udc00":1}"#, "1e999", "NaN", "[Infinity,-Infinity]", &deep] {
        let body = format!(r#"{{"odd":{odd}, "items":[{{"odd" : {odd},"sku":"NaN","n":2}}]}}"#);
        for path in ["items[0].sku", "items[*].sku", "items[?@.n > 1].sku", "items[-1:].sku"] {
            assert_eq!(keys(&format!("${{payload.{path}}}"), &body).unwrap(), ["NaN"], "{path}");
        }
    }
}

#[test]
fn a_search_gives_values_as_they_were_written() {
    let body = r#"{"x":1e999,"a":[{"n":9007199254740993.0},{"n":0.5,"n":"\ufffd"},{"n":1e400}]}"#;
    let expected = ["9007199254740993", "\u{fffd}", &format!("1{}", "0".repeat(400))];
    assert_eq!(keys("${payload..n}", body).unwrap(), expected);
    for template in ["${payload.n}", "${payload..n}"] {
        let error = keys(template, r#"{"n":"a\ud83d"}"#).unwrap_err();
        assert!(error.contains("half of a surrogate pair"), "{error}");
    }
}

#[test]
fn a_search_that_could_overlook_a_value_fails() {
    let body =
        |levels| format!(r#"{{"n":1,"a":{}{{"n":2}}{}}}"#, "[".repeat(levels), "]".repeat(levels));
    assert_eq!(keys("${payload..n}", &body(125)).unwrap(), ["1", "2"]);
    assert!(keys("${payload..n}", &body(126)).unwrap_err().contains("127 levels"));
}

#[test]
fn only_an_empty_array_gives_no_keys() {
    for path in ["..account", ".items..account", ".items[?@.a > 1].a", ".items[5:]", ".none.*"] {
        let template = format!("${{payload{path}}}");
        let error = keys(&template, r#"{"items":[{"a":1}],"none":{}}"#).unwrap_err();
        assert!(error.contains("matches nothing"), "{error}");
    }
    assert_eq!(keys("${payload.items[?@.a > 1].a}", r#"{"items":[]}"#).unwrap(), [""; 0]);
}

#[test]
fn a_name_is_found_however_it_is_escaped() {
    let body = r#"{"it's \"a\\":{"\u00e9":1,"é":2}}"#;
    for path in [r#"['it\'s "a\\'].é"#, r#"[ "it's \"a\\" ] ['\u00E9']"#] {
        assert_eq!(keys(&format!("${{payload{path}}}"), body).unwrap(), ["2"], "{path}");
    }
}

#[test]
fn the_first_alternative_that_has_a_value_is_taken() {
    let template = "a:${payload[1].account ?? payload[0][0] ?? 'no ?? }one'}";
    for (body, key) in [
        (r#"[[1],{"account":2}]"#, "a:2"),
        (r#"[[1],{"account":false}]"#, "a:false"),
        (r#"[[1],{"account":null}]"#, "a:1"),
        (r#"[[1],{"account":""}]"#, "a:1"),
        ("[[1],{}]", "a:1"),
        ("[[],{}]", "a:no ?? }one"),
    ] {
        assert_eq!(keys(template, body).unwrap(), [key], "{body}");
    }
    for (body, problem) in [(r#"[[1],{"account":[2]}]"#, "is an array"), ("[[1],{", "EOF")] {
        assert!(keys(template, body).unwrap_err().contains(problem), "{body}");
    }
    assert!(keys("${payload.a??payload.b}", "{}").unwrap_err().contains("is missing"));
}

#[test]
fn an_alternative_may_have_a_wildcard() {
    let keys = |body| keys("${payload.all[*].n ?? payload.n}", body);
    assert_eq!(keys(r#"{"all":[{"n":1},{"n":2}],"n":3}"#).unwrap(), ["1", "2"]);
    assert_eq!(keys(r#"{"all":null,"n":3}"#).unwrap(), ["3"]);
    assert_eq!(keys(r#"{"all":[],"n":3}"#).unwrap(), [""; 0]);
    assert!(keys(r#"{"all":[{}],"n":3}"#).unwrap_err().contains("is missing"));
}

#[test]
fn an_optional_value_may_be_absent_but_not_wrong() {
    let template: Template = "${payload.at}".parse().unwrap();
    let at = |body| template.render_optional(&Fields::new(&message(body), usize::MAX)).ok();
    assert_eq!(at(r#"{"at":5}"#), Some(Some("5".to_owned())));
    assert_eq!([at("{}"), at(r#"{"at":null}"#), at("<xml/>")], [const { Some(None) }; 3]);
    assert_eq!([at(r#"{"at":[]}"#), at(r#"{"at":"#)], [None, None]);
}

#[test]
fn a_mistake_is_named() {
    for (template, problem) in [
        ("${body.a}", "must start with payload"),
        ("${payload.a", "never closed"),
        ("${'a' ?? payload.a}", "only the last"),
        ("${'a'}", "only the last"),
        ("${payload.a ?? ''}", "not empty"),
        ("${payload.a ?? 0}", "in single quotes"),
        ("$5", "$$ for a dollar sign"),
        ("${headers.x-tenant}", "['x-name']"),
        ("${payload[*][*]}", "more than one wildcard"),
        ("${payload[*]}${headers.*}", "only one wildcard"),
    ] {
        let error = template.parse::<Template>().unwrap_err();
        assert!(error.contains(problem), "{template}: {error}");
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let scalar = prop_oneof![any::<i8>().prop_map(Value::from), Just(Value::from(1.5))];
    scalar.prop_recursive(3, 20, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::btree_map("[ab]", inner, 0..3).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_template_or_body_panics_or_makes_an_empty_key(
        template in r#"[a$é]{0,2}\$\{(payload|headers)(\.a|\[0\]|\[\*\]|\.\.a|\[\?@\.a\]|\[-1:\]|[.\[\]'"\\(é*]){0,4}\}?"#,
        body in r#"(\{"a":|\[){0,2}(1|-0\.0|1e400|1e-400|""|"é"|null|\PC{0,3})(\}|\]){0,2}"#,
    ) {
        for key in keys(&template, &body).unwrap_or_default() {
            prop_assert!(!key.is_empty());
        }
    }

    #[test]
    fn a_path_selects_what_the_jsonpath_library_does(
        path in r"(\.a|\['b'\]|\[0\]|\[-1\]){0,2}(\[\*\]|\.\.a|\[1:\])?(\.a|\[1\])?",
        body in any_json(),
    ) {
        let query = serde_json_path::JsonPath::parse(&format!("${path}")).unwrap();
        let mut expected: Vec<String> = query.query(&body).iter().map(|found| found.to_string()).collect();
        match keys(&format!("${{payload{path}}}"), &format!("{body:#}")) {
            Ok(mut keys) => {
                keys.sort();
                expected.sort();
                prop_assert_eq!(keys, expected);
            }
            // Some element may lack the value, which the library passes over.
            Err(error) if path.contains(['*', ':']) || path.contains("..") => prop_assert!(error.contains(&path)),
            Err(_) => prop_assert!(expected.iter().all(|found| found.parse::<f64>().is_err())),
        }
    }

    #[test]
    fn any_integer_is_its_own_key(digits in "-?[1-9][0-9]{0,60}", zeros in r"(\.0{1,3})?") {
        prop_assert_eq!(keys("${payload.n}", &format!(r#"{{"n":{digits}{zeros}}}"#)), Ok(vec![digits]));
    }
}

#[test]
fn a_value_that_kombu_has_tagged_makes_the_key_of_the_plain_one() {
    let key = |kind: &str, value: &str| {
        keys("${payload[0]}", &format!(r#"[{{"__type__": "{kind}", "__value__": {value}}}]"#))
    };
    let uuid = "0f8fad5b-d9cb-469f-a165-70867728950e";
    let hex = format!(r#"{{"hex": "{}"}}"#, uuid.replace('-', ""));
    assert_eq!(key("uuid", &hex).unwrap(), [uuid]);
    assert_eq!(key("date", r#""2031-01-02""#).unwrap(), ["2031-01-02"]);
    assert_eq!(key("decimal", r#""1.50""#).unwrap(), ["1.5"]);
    assert_eq!(key("decimal", r#""1E+2""#).unwrap(), ["100"]);
    for (kind, value) in [("uuid", r#"{"hex": "z"}"#), ("decimal", r#""NaN""#), ("set", "[1]")] {
        assert!(key(kind, value).unwrap_err().contains("is an object"), "{value}");
    }
}
