use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::job::Message;

fn message(body: &str) -> Message {
    Message { body: body.into(), routing_key: "bank".into(), ..Message::default() }
}

fn keys(template: &str, body: &str) -> Result<Vec<String>, String> {
    let (template, message): (Template, _) = (template.parse()?, message(body));
    let fields = Fields::new(&message);
    template.render_each(&fields).map(Iterator::collect).map_err(|error| error.to_string())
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
    let types = |body| template.render_any(&Fields::new(&message(body))).collect::<Vec<_>>();
    assert_eq!(types(r#"{"types":["a",null,"b"]}"#), ["a", "b"]);
    assert_eq!(types("{}"), [""; 0]);
}

#[test]
fn a_mistake_is_named() {
    for (template, problem) in [
        ("${body.a}", "must start with payload"),
        ("${payload.a", "never closed"),
        ("$5", "$$ for a dollar sign"),
        ("${headers.x-tenant}", "['x-name']"),
        ("${payload[*][*]}", "more than one wildcard"),
        ("${payload[*]}${headers.*}", "only one wildcard"),
    ] {
        let error = template.parse::<Template>().unwrap_err();
        assert!(error.contains(problem), "{template}: {error}");
    }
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
    fn any_integer_is_its_own_key(digits in "-?[1-9][0-9]{0,60}", zeros in r"(\.0{1,3})?") {
        prop_assert_eq!(keys("${payload.n}", &format!(r#"{{"n":{digits}{zeros}}}"#)), Ok(vec![digits]));
    }
}
