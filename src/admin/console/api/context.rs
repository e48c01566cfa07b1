//! What all routes share, and how an action is run.

use std::sync::Arc;

use axum::Json;
use axum::extract::{ConnectInfo, State};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tracing::{info, warn};

use super::refusal::{Answer, Peer};
use super::searches::Searches;
use crate::broker::shorten;
use crate::client::{Client, FleetStatus};
use crate::error::Error;
use crate::worker::Worker;

/// Of a request in the log, as it may name thousands of letters.
const REQUEST_LOGGED: usize = 4096;

pub(super) type Shared = State<Arc<Api>>;

pub(super) struct Api {
    pub worker: Arc<Worker>,
    /// With connections of its own, so that no job waits behind the operator.
    pub client: Client,
    pub latest: Mutex<Latest>,
    pub searches: Searches,
}

#[derive(Default)]
pub(super) struct Latest {
    pub status: Option<(Instant, Arc<FleetStatus>)>,
    pub thorough_at: Option<Instant>,
}

/// Runs an action to its end and logs it, even if its caller hangs up.
pub(super) async fn act<R: Serialize, W: Future<Output = Result<Value, Error>> + Send + 'static>(
    State(api): Shared,
    ConnectInfo(peer): Peer,
    action: &'static str,
    request: R,
    work: impl FnOnce(Arc<Api>, R) -> W,
) -> Answer {
    let (asked, work) =
        (shorten(&json!(request).to_string(), REQUEST_LOGGED), work(api.clone(), request));
    let acting = tokio::spawn(async move {
        let outcome = work.await;
        match &outcome {
            Ok(answer) => info!(action, request = asked, %answer, %peer, "console action"),
            Err(error) => warn!(action, request = asked, %error, %peer, "console action failed"),
        }
        api.latest.lock().await.status = None;
        outcome
    });
    Ok(Json(acting.await.map_err(Error::other)??))
}
