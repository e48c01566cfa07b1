//! Decides who may use the console's API, and sets the security headers of every response.
//!
//! If a token is configured, a request must carry it. No browser sends a bearer token by itself, so
//! another site cannot make such a request.
//!
//! Without a token the console listens on loopback, and the danger is another site's page in the
//! operator's browser. That page may call our address, which shows in `Origin` and
//! `Sec-Fetch-Site`. Or it may point its own name at our address (DNS rebinding), which shows in
//! `Host`.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::api::ApiError;
use crate::config::{ConfigError, ConsoleConfig};
use crate::job::digest;

/// With these headers the page runs only its own scripts, cannot turn text into markup, and cannot
/// be framed.
const SECURITY_HEADERS: [(&str, &str); 5] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
    ),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub(super) struct AccessPolicy {
    /// The digest of the token. Comparing digests keeps even the token's length from showing in the
    /// time that a check takes.
    token_digest: Option<String>,
}

impl AccessPolicy {
    pub fn new(config: &ConsoleConfig) -> Result<Self, ConfigError> {
        let key = if config.token_file.is_some() { "console.token_file" } else { "console.token" };
        let token = config.read_token().map_err(|error| ConfigError::at(key, error.to_string()))?;
        let token = token.as_ref().map(|token| token.expose().trim());
        if token.is_some_and(str::is_empty) {
            return Err(ConfigError::at(key, "is empty; `openssl rand -hex 32` makes a token"));
        }
        if token.is_some_and(|token| !token.bytes().all(|byte| matches!(byte, b' '..=b'~'))) {
            return Err(ConfigError::at(key, "must be one line of ASCII, to fit an HTTP header"));
        }
        Ok(Self { token_digest: token.map(|token| digest(&[token.as_bytes()])) })
    }

    fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        if let Some(expected) = &self.token_digest {
            let given = digest(&[header("authorization").map_or("", bearer_token).as_bytes()]);
            let is_right = given.as_bytes().ct_eq(expected.as_bytes()).into();
            let advice = "send the console's token, as `Authorization: Bearer TOKEN`";
            return require(is_right, StatusCode::UNAUTHORIZED, advice);
        }
        let host = header("host").unwrap_or_default();
        let advice = "with no token the console answers only as localhost or a loopback address; \
                      to use another name, set console.token";
        require(is_loopback(host), StatusCode::FORBIDDEN, advice)?;
        let is_same_origin =
            matches!(header("sec-fetch-site"), None | Some("same-origin" | "none"))
                && header("origin")
                    .is_none_or(|origin| origin.strip_prefix("http://") == Some(host));
        require(is_same_origin, StatusCode::FORBIDDEN, "the console does not answer other sites")
    }
}

fn require(condition: bool, status: StatusCode, advice: &str) -> Result<(), ApiError> {
    if condition { Ok(()) } else { Err(ApiError::new(status, advice)) }
}

fn bearer_token(authorization: &str) -> &str {
    let credentials = authorization.split_once(' ');
    let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    bearer.map_or("", |(_, token)| token.trim())
}

/// Whether a `Host` header names this machine. Any port is accepted, as a tunnel may change the
/// port.
fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}

pub(super) async fn check_request(
    State(policy): State<Arc<AccessPolicy>>,
    request: Request,
    next: Next,
) -> Response {
    match policy.check(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(error) => ([("www-authenticate", "Bearer")], error).into_response(),
    }
}

pub(super) async fn add_security_headers(mut response: Response) -> Response {
    for (name, value) in SECURITY_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
