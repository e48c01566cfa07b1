//! The state that all routes share, and the wrapper that runs and logs an operator's action.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::{ConnectInfo, State};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tracing::{info, warn};

use super::error::ApiResult;
use super::searches::LetterSearches;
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
    pub searches: Arc<LetterSearches>,
}

#[derive(Default)]
pub(super) struct StatusCache {
    /// The latest status, and when it was read.
    pub status: Option<(Instant, Arc<FleetStatus>)>,
    pub last_search_for_unknown_delay_queues: Option<Instant>,
}

/// A request that names only a queue.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct QueueRequest {
    pub queue: String,
}

/// Runs an action to its end even if the caller disconnects, logs it, and clears the cached status.
pub(super) async fn run_action(
    State(api): ApiState,
    ConnectInfo(peer): Peer,
    action: &'static str,
    request: Value,
    work: impl Future<Output = Result<Value, Error>> + Send + 'static,
) -> ApiResult {
    let request = truncate_middle(&request.to_string(), MAX_REQUEST_LOGGED);
    run_to_end(async move {
        let outcome = work.await;
        match &outcome {
            Ok(answer) => info!(action, request, %answer, %peer, "console action"),
            Err(error) => warn!(action, request, %error, %peer, "console action failed"),
        }
        api.status_cache.lock().await.status = None;
        outcome
    })
    .await
}

/// Runs `work` in a task of its own, so that a caller who disconnects cannot stop it halfway.
pub(super) async fn run_to_end<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> ApiResult<T> {
    Ok(Json(tokio::spawn(work).await.map_err(Error::other)??))
}
