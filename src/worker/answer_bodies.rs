//! The bodies of the answers that go to a message's `reply_to`. There is no I/O here.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use serde_json::value::RawValue;

use crate::job::Message;

/// A result that stands for several answers.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SeveralAnswers<'a> {
    #[serde(borrow)]
    leasehold_answers: Vec<&'a RawValue>,
}

/// The fields by which the payload of NestJS's `send()` is known.
#[derive(Deserialize)]
struct NestRequest {
    #[serde(rename = "pattern")]
    _pattern: IgnoredAny,
    #[serde(rename = "id")]
    _id: IgnoredAny,
}

/// The answers for a job that is done, in their order.
pub(super) fn of_result<'a>(request: &Message, result: &'a RawValue) -> Vec<&'a str> {
    let json = result.get();
    // A caller that awaits the result takes one answer.
    let may_be_several = !request.own_headers.is_result_awaited && json.starts_with('{');
    match may_be_several.then(|| serde_json::from_str::<SeveralAnswers>(json)) {
        Some(Ok(several)) => several.leasehold_answers.into_iter().map(RawValue::get).collect(),
        _ => vec![json],
    }
}

/// The answer for a job that has ended with `error`, for which its handler may have `given` one of its own.
pub(super) fn of_error(request: &Message, error: &str, given: Option<&RawValue>) -> String {
    if let Some(given) = given.filter(|_| !request.own_headers.is_result_awaited) {
        return given.get().to_owned();
    }
    // Nest's client reads no header, and takes a body for a success if it lacks `err` or has a field that Nest does not know.
    let payload = request.json_bytes();
    let body =
        if payload.starts_with(b"{") && serde_json::from_slice::<NestRequest>(payload).is_ok() {
            json!({ "err": { "status": "error", "message": error }, "isDisposed": true })
        } else {
            json!({ "error": error })
        };
    body.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(body: &str, is_result_awaited: bool) -> Message {
        let mut message = Message { body: body.into(), ..Message::default() };
        message.own_headers.is_result_awaited = is_result_awaited;
        message
    }

    #[test]
    fn only_a_nest_request_gets_err_and_only_a_producer_gets_the_handlers_own_answer() {
        let (nest, given) = (r#"{"pattern":"sum","data":[],"id":"1"}"#, Some(RawValue::TRUE));
        assert!(of_error(&request(nest, false), "no", None).contains(r#""message":"no""#));
        assert_eq!(of_error(&request(r#"{"id":1}"#, false), "no", None), r#"{"error":"no"}"#);
        assert_eq!(of_error(&request(nest, false), "no", given), "true");
        assert_eq!(of_error(&request("1", true), "no", given), r#"{"error":"no"}"#);
    }

    #[test]
    fn a_result_stands_for_several_answers_unless_it_is_awaited() {
        let json = r#"{"leasehold_answers":[1.0,{"a":2}]}"#;
        let result = RawValue::from_string(json.to_owned()).unwrap();
        assert_eq!(of_result(&request("1", false), &result), ["1.0", r#"{"a":2}"#]);
        assert_eq!(of_result(&request("1", true), &result), [json]);
    }
}
