//! Serves the console, which is the operator's web page and the API behind it. Any replica can
//! serve it, and it shows the whole fleet.

mod access;
mod api;

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{from_fn_with_state, map_response};
use axum::routing::get;

use crate::config::ConfigError;
use crate::worker::Worker;
use access::AccessPolicy;

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The path, content type and content of each static file. The files hold no data of the fleet, so
/// they are served without the console's access token.
const ASSETS: [(&str, &str, &str); 18] = [
    ("/", "text/html; charset=utf-8", include_str!("assets/index.html")),
    ("/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/console.css", "text/css; charset=utf-8", include_str!("assets/console.css")),
    ("/main.js", SCRIPT, include_str!("assets/main.js")),
    ("/api.js", SCRIPT, include_str!("assets/api.js")),
    ("/dom.js", SCRIPT, include_str!("assets/dom.js")),
    ("/format.js", SCRIPT, include_str!("assets/format.js")),
    ("/plots.js", SCRIPT, include_str!("assets/plots.js")),
    ("/overview.js", SCRIPT, include_str!("assets/overview.js")),
    ("/order.js", SCRIPT, include_str!("assets/order.js")),
    ("/jobs.js", SCRIPT, include_str!("assets/jobs.js")),
    ("/locks.js", SCRIPT, include_str!("assets/locks.js")),
    ("/address.js", SCRIPT, include_str!("assets/address.js")),
    ("/health.js", SCRIPT, include_str!("assets/health.js")),
    ("/job.js", SCRIPT, include_str!("assets/job.js")),
    ("/letter.js", SCRIPT, include_str!("assets/letter.js")),
    ("/letters.js", SCRIPT, include_str!("assets/letters.js")),
    ("/state.js", SCRIPT, include_str!("assets/state.js")),
];

/// Builds the console's routes. Serve them with the peer's address as `ConnectInfo`, because each
/// action is logged with that address.
pub(crate) fn router(worker: Arc<Worker>) -> Result<Router, ConfigError> {
    let policy = Arc::new(AccessPolicy::new(&worker.config().console)?);
    let api = api::router(worker).layer(from_fn_with_state(policy, access::check_request));
    let mut page = Router::new();
    for (path, content_type, content) in ASSETS {
        page = page.route(path, get(async move || ([(CONTENT_TYPE, content_type)], content)));
    }
    Ok(page.nest("/api", api).layer(map_response(access::add_security_headers)))
}
