//! The state that all routes share, and the wrapper that runs and logs an operator's action.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::{ConnectInfo, State};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tracing::{info, warn};

use super::error::ApiResult;
use super::searches::Searches;
use crate::broker::truncate_middle;
use crate::client::{Client, FleetStatus};
use crate::error::Error;
use crate::worker::Worker;

/// A request is cut to this length in the log, as it may name thousands of letters.
const MAX_REQUEST_LOGGED: usize = 4096;

pub(super) type ApiState = State<Arc<Api>>;
pub(super) type Peer = ConnectInfo<SocketAddr>;

pub(super) struct Api {
    pub worker: Arc<Worker>,
    /// The client has its own connections, so that no job waits behind an operator's request.
    pub client: Client,
    pub status_cache: Mutex<StatusCache>,
    pub searches: Searches,
}

#[derive(Default)]
pub(super) struct StatusCache {
    /// The latest status, and when it was read.
    pub status: Option<(Instant, Arc<FleetStatus>)>,
    /// When a status last included the search for delay queues that other processes have declared.
    /// Most leave it out, as the broker logs an error for each such queue that does not exist.
    pub thorough_at: Option<Instant>,
}

/// A request that names only a queue.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct QueueRequest {
    pub queue: String,
}

/// Runs an action to its end even if the caller disconnects, logs it, and clears the cached status.
pub(super) async fn run_action<
    R: Serialize,
    W: Future<Output = Result<Value, Error>> + Send + 'static,
>(
    State(api): ApiState,
    ConnectInfo(peer): Peer,
    action: &'static str,
    request: R,
    work: impl FnOnce(Arc<Api>, R) -> W,
) -> ApiResult {
    let logged = truncate_middle(&json!(request).to_string(), MAX_REQUEST_LOGGED);
    let work = work(api.clone(), request);
    let task = tokio::spawn(async move {
        let outcome = work.await;
        match &outcome {
            Ok(answer) => info!(action, request = logged, %answer, %peer, "console action"),
            Err(error) => warn!(action, request = logged, %error, %peer, "console action failed"),
        }
        api.status_cache.lock().await.status = None;
        outcome
    });
    Ok(Json(task.await.map_err(Error::other)??))
}
