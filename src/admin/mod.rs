//! Serves the health probes and the metrics over HTTP, with no authentication. The operator's web page is in
//! `console`, which is served on an address of its own.

pub(crate) mod console;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;

use crate::worker::Worker;

pub(crate) fn router(worker: Arc<Worker>) -> Router {
    Router::new()
        // This route runs on the runtime that renews leases, so it stops answering if that runtime hangs.
        .route("/livez", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .with_state(worker)
}

async fn readiness(State(worker): State<Arc<Worker>>) -> impl IntoResponse {
    match worker.troubles().as_slice() {
        [] => (StatusCode::OK, "ok\n".to_owned()),
        troubles => (StatusCode::SERVICE_UNAVAILABLE, troubles.join("\n") + "\n"),
    }
}

async fn metrics(State(worker): State<Arc<Worker>>) -> impl IntoResponse {
    let text = worker
        .metrics()
        .render()
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()));
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}
