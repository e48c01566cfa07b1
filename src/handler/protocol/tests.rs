use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::*;
use crate::handler::tests::document;
use crate::job::{Done, Keys, MAX_DELAY, Reply, RetryAfter};

fn reply(line: &str) -> Reply {
    match find_reply_in_line(line.as_bytes()).0 {
        ParsedLine::Reply { seq: 7, reply, .. } => reply,
        other => panic!("{line} is {other:?}"),
    }
}

fn done(reply: Reply) -> Done {
    match reply {
        Reply::Done(done) => done,
        other => panic!("{other:?}"),
    }
}

fn is_malformed(reply: &Reply) -> bool {
    matches!(reply, Reply::Retry { error, .. } if error.starts_with("the reply is malformed"))
}

#[test]
fn a_document_is_one_line_with_its_numbers_untouched() {
    let mut document = document(
        "\u{feff}{\r\n  \"n\": 9007199254740993,\n  \"s\": \"a\\nb\u{2028}\"\n}\n".as_bytes(),
    );
    document.keys = Keys::new(vec!["w".into()], vec!["r".into()]).into();
    document.state =
        ["[\n1.10, 1e400]", "null"].map(|text| RawValue::from_string(text.into()).unwrap()).into();
    let line = String::from_utf8(encode_document(&document, 7)).unwrap();
    assert!(!line.contains(['\n', '\r', '\u{2028}']), "{line}");
    assert!(
        line.contains(r#""n": 9007199254740993,"#) && line.contains(r#""a\nb\u2028""#),
        "{line}"
    );
    assert!(
        line.ends_with(
            r#""keys":{"write":["w"],"read":["r"]},"state":{"w":[ 1.10, 1e400],"r":null}}"#
        ),
        "{line}"
    );
}

#[test]
fn only_a_body_that_is_not_json_is_given_in_base64() {
    let read = |body: &[u8]| {
        serde_json::from_slice::<Value>(&encode_document(&document(body), 1)).unwrap()
    };
    assert_eq!(
        (&read(b"\xff\0")["payload"], &read(b"\xff\0")["body_base64"]),
        (&Value::Null, &json!("/wA="))
    );
    assert_eq!(read(b"")["body_base64"], "");
    assert_eq!(read(b"null").get("body_base64"), None);
}

#[test]
fn a_reply_keeps_its_numbers_and_its_deletions() {
    let done = done(reply(
        r#"{"seq":7,"outcome":"done","state":{"a":123456789012345678901234567890,"b":null},"result":0.10,
            "enqueue":[{"job":"j","payload":1e400,"delay":"5m","id":9007199254740993},{"job":"k","delay":1.5}]}"#,
    ));
    assert_eq!(
        (done.state["a"].get(), done.state["b"].get()),
        ("123456789012345678901234567890", "null")
    );
    assert_eq!(done.result.unwrap().get(), "0.10");
    let follow_ups: Vec<_> = done
        .enqueue
        .iter()
        .map(|job| (job.payload.get(), job.id.as_deref(), job.delay_ms))
        .collect();
    assert_eq!(follow_ups, [("1e400", Some("9007199254740993"), 300_000), ("null", None, 1500)]);
}

#[test]
fn null_and_empty_parts_are_as_none() {
    for parts in
        [r#""state":null,"enqueue":null,"result":null,"after":null"#, r#""state":[],"enqueue":[]"#]
    {
        let done = done(reply(&format!("\u{feff}{{\"seq\":7,\"outcome\":\"done\",{parts}}}\r")));
        assert!(done.state.is_empty() && done.enqueue.is_empty() && done.result.is_none());
    }
}

#[test]
fn after_is_text_or_seconds_and_is_capped() {
    let cases = [
        ("\"1m 30s\"", 90),
        ("90", 90),
        ("-3", 0),
        ("\"60days\"", MAX_DELAY.as_secs()),
        ("1e300", MAX_DELAY.as_secs()),
    ];
    for (written, seconds) in cases {
        let reply = reply(&format!(r#"{{"seq":7,"outcome":"retry","after":{written}}}"#));
        assert!(
            matches!(reply, Reply::Retry { after, .. } if after == Some(RetryAfter::Exactly(Duration::from_secs(seconds)))),
            "{written}"
        );
    }
}

#[test]
fn a_malformed_reply_fails_its_job_at_once() {
    for rest in [
        r#""ok"}"#,
        r#""done","state":[1]}"#,
        r#""done","state":{"a":NaN}}"#,
        r#""done","enqueue":[{"jbo":"j","payload":1}]}"#,
        r#""done","enqueue":[{"job":"j","id":""}]}"#,
        r#""done","failed":0}"#,
        r#""done","failed":["a"]}"#,
        r#""done","results":{"a":1}}"#,
        r#""reject","failed":true}"#,
        r#""retry","after":"soon"}"#,
        r#""done"} and more"#,
    ] {
        assert!(is_malformed(&reply(&format!(r#"{{"seq":7,"outcome":{rest}"#))), "{rest}");
    }
}

#[test]
fn failed_and_results_are_parsed_with_the_reply() {
    let each_job = done(reply(
        r#"{"seq":7,"outcome":"done","results":[0.10,null,[
            1]],"failed":[{"index":1},{"index":2,"outcome":"reject","error":"no"}]}"#,
    ))
    .each
    .unwrap();
    let results: Vec<_> = each_job.results.iter().flatten().map(|result| result.get()).collect();
    assert_eq!(results, ["0.10", "null", "[1]"]);
    assert!(matches!(
        &each_job.failed[..],
        [(1, Reply::Retry { .. }), (2, Reply::Reject { error, .. })] if error == "no"
    ));
    assert!(
        done(reply(r#"{"seq":7,"outcome":"done","failed":null,"results":null}"#)).each.is_none()
    );
}

#[test]
fn a_wrong_type_in_failed_or_results_is_malformed_and_names_the_field() {
    for field in ["failed", "results"] {
        let line = format!(r#"{{"seq":7,"outcome":"done","{field}":3}}"#);
        for parsed in [reply(&line), find_reply_in_output(line.as_bytes()).reply] {
            let error = why_unreadable(&parsed).unwrap();
            assert!(
                error.starts_with(&format!("the reply is malformed: in `{field}`, ")),
                "{error}"
            );
        }
    }
}

#[test]
fn other_lines_answer_no_job() {
    for line in ["", "starting", r#"{"level":"info"}"#, r#"[7,"done",null,null,null,null,null]"#] {
        assert!(matches!(find_reply_in_line(line.as_bytes()).0, ParsedLine::Output), "{line}");
    }
    for line in [
        r#"{"outcome":"done"}"#,
        "{'seq': 7, 'outcome': 'done'}",
        r#"{"seq":7}"#,
        r#"got {"payload":{"seq":7,"outcome":"done"}}"#,
    ] {
        assert!(
            matches!(find_reply_in_line(line.as_bytes()).0, ParsedLine::Malformed(_)),
            "{line}"
        );
    }
}

#[test]
fn a_reply_is_found_among_other_output() {
    let output = "starting\n{\"level\":1}\n{\n  \"outcome\": \"done\",\n  \"state\": {\"a\": [\n    1\n  ]}\n}\nbye\n";
    let FoundReply { reply, range: place, .. } = find_reply_in_output(output.as_bytes());
    assert_eq!(done(reply).state["a"].get(), "[1]");
    assert_eq!(
        (&output[..place.start], &output[place.end..]),
        ("starting\n{\"level\":1}\n", "\nbye\n")
    );
}

#[test]
fn an_inner_object_that_starts_a_line_is_not_taken_for_the_reply() {
    for reply in [
        "{\n\"outcome\":\"done\",\n\"state\":{\"a\":[\n{\"outcome\":\"done\"}\n]}\n}",
        "{\n\"state\":{\"a\":[\n{\"outcome\":\"done\"}\n]},\n\"outcome\":\"done\"\n}",
    ] {
        let output = format!("{{oops\n{{\"level\":1}}\n{reply}\nbye\n");
        assert_eq!(
            done(find_reply_in_output(output.as_bytes()).reply).state["a"].get(),
            r#"[{"outcome":"done"}]"#
        );
    }
}

#[test]
fn no_reply_means_done_but_half_of_one_does_not() {
    for output in ["", "OK\n", "{}", r#"{"sent":true}"#, r#"{"failed":0,"results":3}"#] {
        assert!(done(find_reply_in_output(output.as_bytes()).reply).state.is_empty());
    }
    for output in [
        r#"{"state":{"a":1}}"#,
        r#"{"then":{"job":"report","payload":1}}"#,
        "{oops",
        "{'outcome': 'done'}",
        r#"Warning: x{"result":{"outcome":"done"}"#,
    ] {
        assert!(is_malformed(&find_reply_in_output(output.as_bytes()).reply), "{output}");
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let text = prop_oneof![
        ".{0,8}",
        Just("outcome".to_owned()),
        Just("seq".to_owned()),
        Just(" \n{".to_owned())
    ];
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<i64>().prop_map(Value::from),
        text.clone().prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 16, 4, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((text.clone(), inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_state_comes_through_compact_or_pretty(value in any_json(), noise in "[a-z \n]{0,20}") {
        let written = json!({"seq": 7, "outcome": "done", "state": {"key": value}});
        let pretty = find_reply_in_output(format!("{noise}\n{written:#}\n{noise}").as_bytes()).reply;
        for read in [reply(&written.to_string()), pretty] {
            let state = done(read).state;
            prop_assert!(!state["key"].get().contains('\n'));
            prop_assert_eq!(&serde_json::from_str::<Value>(state["key"].get()).unwrap(), &value);
        }
    }

    #[test]
    fn a_reply_is_found_after_text_with_no_newline(value in any_json(), noise in r#"[a-z.\r"\\]{1,9}(\{\})?"#) {
        let written = json!({"seq": 7, "outcome": "done", "state": {"key": value}});
        let pretty = find_reply_in_output(format!("{noise}{written:#}\n").as_bytes()).reply;
        for read in [reply(&format!("{{{noise}{written}")), pretty] {
            let state = done(read).state;
            prop_assert_eq!(&serde_json::from_str::<Value>(state["key"].get()).unwrap(), &value);
        }
    }

    #[test]
    fn a_reply_that_is_cut_short_is_never_done(value in any_json(), place in any::<prop::sample::Index>()) {
        let written = json!({"seq": 7, "outcome": "done", "state": {"key": value}}).to_string().into_bytes();
        let start = &written[..=place.index(written.len() - 1)];
        let is_done = matches!(find_reply_in_line(start).0, ParsedLine::Reply { reply: Reply::Done(_), .. });
        prop_assert!(!is_done && is_malformed(&find_reply_in_output(start).reply));
    }

    #[test]
    fn a_damaged_reply_is_done_only_if_it_still_says_so(
        value in any_json(),
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let mut written = json!({"seq": 7, "outcome": "done", "result": value}).to_string().into_bytes();
        for (place, byte) in damage {
            *place.get_mut(&mut written) = byte;
        }
        prop_assert!(written.get(find_reply_in_output(&written).range).is_some());
        if let ParsedLine::Reply { reply: Reply::Done(_), .. } = find_reply_in_line(&written).0 {
            prop_assert!(String::from_utf8_lossy(&written).contains(r#""outcome":"done""#));
        }
    }
}

#[test]
fn a_line_is_an_update_only_if_it_has_no_field_of_a_reply() {
    let checkpoint_in = |line: &str| match find_reply_in_line(line.as_bytes()) {
        (ParsedLine::Update(update), _) => update.into_update().checkpoint.map(|it| it.to_string()),
        _ => None,
    };
    assert_eq!(checkpoint_in(r#"{"seq":7,"checkpoint":1.50}"#).unwrap(), "1.50");
    assert_eq!(
        checkpoint_in(r#"working...{"checkpoint":[1],"progress":"half","seq":7}"#).unwrap(),
        "[1]"
    );
    assert_eq!(checkpoint_in(r#"{"seq":7,"checkpoint":1,"state":{"a":1}}"#), None);
    assert_eq!(checkpoint_in(r#"{"level":30,"job":{"seq":7,"checkpoint":1}}"#), None);
}

#[test]
fn a_cut_off_line_is_recognised_after_text_with_no_newline() {
    let parse = |line: &str| parse_cut_off_line(line.as_bytes());
    let checkpoint = parse(r#"working...{"seq":7,"checkpoint":"xx"#);
    assert!(matches!(checkpoint, Some(CutOffLine::Checkpoint(7))));
    let reply = parse(r#"working...{"seq":7,"outcome":"defer","checkpoint":"xx"#);
    assert!(matches!(reply, Some(CutOffLine::Reply(7))));
    assert!(parse(r#"working...{"seq":7,"rows":"xx"#).is_none());
}
