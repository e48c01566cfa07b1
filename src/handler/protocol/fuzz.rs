//! Fuzz tests that damage replies, and compare what is parsed with what `serde_json` reads.

use serde_json::Value;

use super::{
    CutOffLine, FoundReply, ParsedLine, find_reply_in_line, find_reply_in_output,
    parse_cut_off_line,
};
use crate::fuzz::{self, Grammar};
use crate::job::Reply;

const REPLIES: Grammar = Grammar {
    samples: &[
        r#"{"seq":7,"outcome":"done","state":{"a":1,"b":null},"state_expiry":{"a":"1h 30m"}}"#,
        r#"{"seq":7,"outcome":"done","state":{"a":[{"outcome":"done"}]},"result":"}{\""}"#,
        r#"{"outcome":"done","enqueue":[{"job":"j","payload":{},"delay":1.5,"id":81}],"seq":7}"#,
        r#"{"seq":7,"outcome":"retry","error":{"outcome":"done"},"after":"30s"}"#,
        r#"working...{"seq":7,"outcome":"defer","after":1e300}"#,
        "{\"level\":1}\n{\n  \"outcome\": \"reject\",\n  \"error\": \"no\"\n}\nbye\n",
    ],
    words: &["{", "}", "[", "]", ",", ":", "\n", "\n{", "null", "\"outcome\"", "\"seq\":8,", "ns"],
};

/// Returns whether `reply` is `done`. If so, asserts that it holds what `written` says.
fn is_done_as_written(reply: &Reply, written: &Value) -> bool {
    let Reply::Done(done) = reply else { return false };
    assert_eq!(written["outcome"], "done");
    let state = done.state.iter().map(|(key, value)| {
        assert!(!value.get().contains(['\n', '\r']));
        (key.clone(), serde_json::from_str(value.get()).unwrap())
    });
    let expected = written["state"].as_object().cloned().unwrap_or_default();
    assert_eq!(state.collect::<serde_json::Map<_, _>>(), expected);
    assert_eq!(done.enqueue.len(), written["enqueue"].as_array().map_or(0, Vec::len));
    true
}

#[test]
fn a_line_is_done_only_as_it_is_written() {
    fuzz::run(
        |rng| REPLIES.bytes(rng),
        |line| {
            let guessed = parse_cut_off_line(line);
            let (ParsedLine::Reply { seq, reply, .. }, start) = find_reply_in_line(line) else {
                return false;
            };
            let Ok(written) = serde_json::from_slice(&line[start..]) else { return false };
            let is_done = is_done_as_written(&reply, &written);
            assert!(
                !is_done
                    || written["seq"] == seq
                        && (start > 0 || guessed == Some(CutOffLine::Reply(seq)))
            );
            is_done
        },
    );
}

#[test]
fn output_that_is_one_reply_is_done_only_as_it_is_written() {
    fuzz::run(
        |rng| REPLIES.text(rng),
        |output| {
            let FoundReply { reply, range: place, .. } = find_reply_in_output(output.as_bytes());
            assert!(output.get(place).is_some());
            let written = serde_json::from_str::<Value>(output).unwrap_or_default();
            written.get("outcome").is_some() && is_done_as_written(&reply, &written)
        },
    );
}
