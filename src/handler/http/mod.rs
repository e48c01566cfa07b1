//! The `http` handler: one POST for each call.

mod client;
mod tls;

use std::time::{Duration, SystemTime};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use reqwest::{RequestBuilder, Response, StatusCode};
use tokio::time::Instant;

use super::breaker::Breaker;
use super::child::printable;
use super::codes::FailureCodes;
use super::protocol::{self, FIRST_SEQ};
use super::result::HandlerResult;
use super::stop::{self, StopSignal};
use crate::config::{HandlerConfig, HandlerInput, Size};
use crate::job::{CallStatus, Done, JobDocument, Message, Reply, RetryAfter};
use client::EndpointClient;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);
/// How many bytes of a failed response's body go into the error.
const ERROR_BODY_BYTES: usize = 1000;
/// The characters that are percent-encoded in a job's id, besides all that are not ASCII.
const ENCODED_IN_JOB_ID: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

pub(crate) struct HttpHandler {
    client: EndpointClient,
    headers: HeaderMap,
    /// With `HandlerInput::Job`, the request has the job document and the response has a reply. Otherwise the
    /// request has the message's body, and any 2xx status means done.
    input: HandlerInput,
    codes: FailureCodes,
    reply_bound: Size,
    /// This breaker pauses calls while no connection can be made. Only then is it certain that a
    /// job did not run.
    pub(super) breaker: Breaker,
}

impl HttpHandler {
    pub(super) fn new(
        config: &HandlerConfig,
        job_timeout: Duration,
        reply_bound: Size,
    ) -> Result<Self, String> {
        let url = config.url.clone().ok_or("give a `url`")?;
        // An endpoint that drops packets must be found down before the job is found slow.
        let connect_timeout = CONNECT_TIMEOUT.min(job_timeout / 2);
        let reject_by_default = &[];
        Ok(Self {
            client: EndpointClient::new(
                url,
                config.tls.clone().unwrap_or_default(),
                connect_timeout,
            )?,
            headers: extra_headers(config)?,
            input: config.input.unwrap_or_default(),
            codes: FailureCodes::new(config, reject_by_default),
            reply_bound,
            breaker: Breaker::with_connect_timeout(connect_timeout),
        })
    }

    pub(super) async fn call(&self, document: JobDocument, mut stop: StopSignal) -> HandlerResult {
        if self.breaker.is_paused() {
            return HandlerResult::Unavailable;
        }
        tokio::select! {
            biased;
            result = self.post(&document) => result,
            _ = stop::requested(&mut stop) => HandlerResult::Abandoned,
        }
    }

    async fn post(&self, document: &JobDocument) -> HandlerResult {
        let request = self.request(document);
        let sent_at = Instant::now();
        let cause = match request.send().await {
            Ok(response) => {
                self.breaker.reset();
                return if response.status().is_success() {
                    self.read_success(response, &document.status).await
                } else {
                    self.read_failure(response).await
                };
            }
            Err(cause) => cause.without_url(),
        };
        match self.client.why_unreachable(&cause, sent_at).await {
            Some(error) => {
                self.breaker.trip(&error);
                HandlerResult::Unavailable
            }
            None => HandlerResult::Disconnected { error: self.client.describe_error(&cause) },
        }
    }

    fn request(&self, document: &JobDocument) -> RequestBuilder {
        let message = &document.message;
        let (body, content_type, encoding) = match self.input {
            HandlerInput::Job => {
                (protocol::encode_document(document, FIRST_SEQ), "application/json", None)
            }
            HandlerInput::Body | HandlerInput::Argument => {
                (message.body.clone(), content_type(message), compression(message))
            }
        };
        let id = utf8_percent_encode(&document.id, ENCODED_IN_JOB_ID);
        let deadline = humantime::format_rfc3339_millis(document.deadline);
        let job_headers = [
            ("content-type", Some(content_type.to_owned())),
            ("content-encoding", encoding.map(str::to_owned)),
            ("leasehold-job", Some(document.job.to_string())),
            ("leasehold-job-id", Some(id.to_string())),
            ("leasehold-idempotency-key", Some(document.idempotency_key())),
            ("leasehold-attempt", Some(document.attempt.to_string())),
            ("leasehold-fence", document.fence.map(|fence| fence.to_string())),
            ("leasehold-deadline", Some(deadline.to_string())),
            ("leasehold-claim", document.claim.clone()),
            ("traceparent", document.traceparent.clone()),
            // The client omits this header for an empty body, and some servers refuse that.
            ("content-length", Some(body.len().to_string())),
        ];
        let job_headers = job_headers.into_iter().filter_map(|(name, value)| {
            Some((HeaderName::from_static(name), HeaderValue::try_from(value?).ok()?))
        });
        self.client.post().headers(job_headers.collect()).headers(self.headers.clone()).body(body)
    }

    async fn read_success(&self, mut response: Response, status: &CallStatus) -> HandlerResult {
        let wants_reply = self.input == HandlerInput::Job;
        // A body that is not needed is read too: only then can the connection be used again.
        let (mut body, mut length) = (Vec::new(), 0);
        let reply = loop {
            match response.chunk().await {
                Ok(Some(chunk)) if length + chunk.len() <= self.reply_bound.0 => {
                    length += chunk.len();
                    body.extend_from_slice(if wants_reply { &chunk } else { &[] });
                }
                _ if !wants_reply => break Reply::Done(Done::new()),
                Ok(Some(_)) => break protocol::too_large(self.reply_bound),
                Ok(None) => {
                    let found = protocol::find_reply_in_output(&body);
                    status.update(found.update);
                    break found.reply;
                }
                Err(cause) => {
                    let error = self.client.describe_error(&cause.without_url());
                    return HandlerResult::Disconnected { error };
                }
            }
        };
        HandlerResult::Replied(reply)
    }

    async fn read_failure(&self, mut response: Response) -> HandlerResult {
        let status = response.status();
        let header = response.headers().get(RETRY_AFTER);
        let after = header.and_then(|value| retry_after(value.to_str().ok()?, SystemTime::now()));
        let mut body = Vec::new();
        while body.len() <= ERROR_BODY_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
        body.truncate(ERROR_BODY_BYTES);

        let mut error = format!("the endpoint answered {status}");
        if status.is_redirection() {
            error.push_str(" (redirects are not followed)");
        }
        if !body.trim_ascii().is_empty() {
            error = format!("{error}: {}", printable(body.trim_ascii()));
        }
        match self.codes.reply_for(Some(status.as_u16()), error, after.map(RetryAfter::AtLeast)) {
            // A gateway has given up on the endpoint behind it, which may work on.
            Reply::Retry { error, after: None } if status == StatusCode::GATEWAY_TIMEOUT => {
                HandlerResult::Disconnected { error }
            }
            reply => HandlerResult::Replied(reply),
        }
    }
}

fn extra_headers(config: &HandlerConfig) -> Result<HeaderMap, String> {
    let headers = config.headers.iter().map(|(name, value)| {
        let header = HeaderName::try_from(name)
            .map_err(|_| format!("{name:?} in `headers` is not a header's name"))?;
        let mut value = HeaderValue::try_from(value.expose().trim()).map_err(|_| {
            format!(
                "the value of {name:?} in `headers` has a line break or another control character"
            )
        })?;
        value.set_sensitive(true);
        Ok((header, value))
    });
    headers.collect()
}

fn content_type(message: &Message) -> &str {
    let given = message.properties.content_type.as_deref();
    let usable = given
        .filter(|text| !text.is_empty() && text.bytes().all(|byte| matches!(byte, b' '..=b'~')));
    usable.unwrap_or_else(|| {
        if message.payload().is_some() { "application/json" } else { "application/octet-stream" }
    })
}

/// Returns the message's content encoding, if that names a compression. AMQP producers also put a
/// character set in this property, which an HTTP server would refuse.
fn compression(message: &Message) -> Option<&str> {
    let encoding = message.properties.content_encoding.as_deref();
    encoding.filter(|name| matches!(*name, "gzip" | "deflate" | "br" | "zstd"))
}

/// Parses a `Retry-After` header, which is a number of seconds or an HTTP date.
fn retry_after(text: &str, now: SystemTime) -> Option<Duration> {
    let wait = match text.parse::<f64>() {
        Ok(seconds) if seconds >= 0.0 => {
            Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
        }
        _ => httpdate::parse_http_date(text).ok()?.duration_since(now).ok()?,
    };
    Some(wait.min(MAX_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_and_is_capped() {
        let now = httpdate::parse_http_date("Wed, 21 Oct 2015 07:28:00 GMT").unwrap();
        let seconds = |text| retry_after(text, now).map(|wait| wait.as_secs());
        assert_eq!(seconds("3"), Some(3));
        assert_eq!(seconds("Wed, 21 Oct 2015 07:29:30 GMT"), Some(90));
        assert_eq!(seconds("99999999999999999999999999"), Some(24 * 3600));
        for useless in ["Wed, 21 Oct 2015 07:00:00 GMT", "-1", "NaN", "soon", ""] {
            assert_eq!(seconds(useless), None, "{useless}");
        }
    }
}
