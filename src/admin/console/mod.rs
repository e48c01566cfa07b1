//! The operator's page, and the API behind it. Any replica serves it, and it shows the whole fleet.

mod api;
mod guard;

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{from_fn_with_state, map_response};
use axum::routing::get;

use crate::config::ConfigError;
use crate::worker::Worker;
use guard::Guard;

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Path, type and content. They hold nothing of the fleet's, so they need no token.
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
    ("/place.js", SCRIPT, include_str!("assets/place.js")),
    ("/health.js", SCRIPT, include_str!("assets/health.js")),
    ("/job.js", SCRIPT, include_str!("assets/job.js")),
    ("/letter.js", SCRIPT, include_str!("assets/letter.js")),
    ("/letters.js", SCRIPT, include_str!("assets/letters.js")),
    ("/state.js", SCRIPT, include_str!("assets/state.js")),
];

/// It must be served with the peer's address as `ConnectInfo`, which the log of actions names.
pub(crate) fn router(worker: Arc<Worker>) -> Result<Router, ConfigError> {
    let guard = Arc::new(Guard::new(&worker.config().console)?);
    let api = api::router(worker).layer(from_fn_with_state(guard, guard::admit));
    let page = ASSETS.into_iter().fold(Router::new(), |page, (path, kind, content)| {
        page.route(path, get(async move || ([(CONTENT_TYPE, kind)], content)))
    });
    Ok(page.nest("/api", api).layer(map_response(guard::confine)))
}
