//! The console's JSON API. Its routes offer over HTTP what the commands show and do.

mod context;
mod error;
mod letters;
mod searches;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use tokio::time::Instant;

use crate::broker::LetterKind;
use crate::client::{CancelRequest, Client, FleetStatus, JobSearchResult};
use crate::error::Error;
use crate::store::{PastChange, job_label};
use crate::worker::Worker;
use context::{Api, ApiState, Peer, QueueRequest, run_action, run_to_end};
pub(super) use error::ApiError;
use error::{ApiResult, JsonInput, QueryInput};

/// A status is cached for this long, so that more open pages put no more load on the servers.
const STATUS_CACHE_TTL: Duration = Duration::from_secs(1);
/// A status waits this long for a server. The page must get it before `STALE_MS` in health.js has
/// passed, or the page reports that its replica does not answer.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);
/// A status seldom looks for delay queues that other processes have added, as the broker logs each miss as an error.
const FIND_DELAY_QUEUES_PERIOD: Duration = Duration::from_secs(30);
const MAX_LOCKS: usize = 200;
const MAX_HOLDERS_OR_WAITERS: usize = 20;
const MAX_CHANGES: u32 = 100;

pub(super) fn router(worker: Arc<Worker>) -> Router {
    let client = Client::new((*worker.config()).clone());
    let api =
        Api { worker, client, status_cache: Default::default(), searches: Default::default() };
    letters::router()
        .route("/status", get(status))
        .route("/locks", get(locks))
        .route("/job", get(job))
        .route("/state", get(state))
        .route("/history", get(history))
        .route("/result", get(result))
        .route("/pause", post(|api, peer, body| set_paused(api, peer, body, true)))
        .route("/resume", post(|api, peer, body| set_paused(api, peer, body, false)))
        .route("/cancel", post(cancel))
        .route("/order/skip", post(skip))
        .fallback(async || ApiError::new(StatusCode::NOT_FOUND, "the API has no such route"))
        .with_state(Arc::new(api))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LocksRequest {
    #[serde(default)]
    prefix: String,
    /// If set, `prefix` is one whole key, and every job that waits for it is listed.
    #[serde(default)]
    all: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KeyRequest {
    key: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ResultRequest {
    job: String,
    id: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JobRequest {
    job: String,
    id: String,
    /// If set, the search leaves out the delayed jobs and the dead letters.
    #[serde(default)]
    quick: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct SkipRequest {
    queue: String,
    key: String,
    /// The name and id of the job that must be first on the key, if only that job may be skipped.
    job: Option<String>,
    id: Option<String>,
}

async fn status(State(api): ApiState) -> Json<Arc<FleetStatus>> {
    let mut cache = api.status_cache.lock().await;
    if let Some((read_at, status)) = &cache.status
        && read_at.elapsed() < STATUS_CACHE_TTL
    {
        return Json(status.clone());
    }
    let find_unknown_delay_queues = cache
        .last_search_for_unknown_delay_queues
        .is_none_or(|at| at.elapsed() > FIND_DELAY_QUEUES_PERIOD);
    let own_report = Some(api.worker.describe());
    let status = api.client.status(find_unknown_delay_queues, STATUS_TIMEOUT, own_report).await;
    if find_unknown_delay_queues {
        cache.last_search_for_unknown_delay_queues = Some(Instant::now());
    }
    let status = Arc::new(status);
    cache.status = Some((Instant::now(), status.clone()));
    Json(status)
}

async fn locks(State(api): ApiState, filter: QueryInput<LocksRequest>) -> ApiResult {
    let Query(LocksRequest { prefix, all }) = filter?;
    let (locks, max_shown) = match all {
        true => (api.client.lock_with_all_waiters(&prefix).await?, usize::MAX),
        false => (api.client.locks(&prefix).await?, MAX_HOLDERS_OR_WAITERS),
    };
    let shown = locks.iter().take(MAX_LOCKS).map(|lock| {
        let [holders, waiters] =
            [&lock.holders, &lock.waiters].map(|all| &all[..all.len().min(max_shown)]);
        json!({
            "kind": lock.kind, "key": lock.key,
            "held_by": lock.holders.len(), "holders": holders,
            "awaited_by": lock.awaited_by, "waiters": waiters,
        })
    });
    Ok(Json(json!({ "total": locks.len(), "locks": Vec::from_iter(shown) })))
}

async fn job(State(api): ApiState, request: QueryInput<JobRequest>) -> ApiResult<JobSearchResult> {
    let Query(JobRequest { job, id, quick }) = request?;
    // Reading may replace a letter with a copy, and must not stop before it has removed the original.
    run_to_end(async move {
        let queue = &api.client.job_config(&job)?.queue;
        let on_progress = api.searches.progress_recorder(LetterKind::Dead, queue);
        api.client.find_job(&job, &id, if quick { None } else { Some(&on_progress) }).await
    })
    .await
}

async fn history(State(api): ApiState, key: QueryInput<KeyRequest>) -> ApiResult<Vec<PastChange>> {
    let changes = api.client.store().await?.history(&key?.key, MAX_CHANGES).await;
    Ok(Json(changes.map_err(Error::from)?))
}

async fn state(
    State(api): ApiState,
    key: QueryInput<KeyRequest>,
) -> ApiResult<Option<Box<RawValue>>> {
    Ok(Json(api.client.state(&key?.key).await?))
}

async fn result(State(api): ApiState, job: QueryInput<ResultRequest>) -> ApiResult<Box<RawValue>> {
    let Query(ResultRequest { job, id }) = job?;
    let unknown = "no such job is remembered: it is not done, or its `remember` is over";
    let result = api.client.result(&job, &id).await?;
    result.map(Json).ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, unknown))
}

async fn set_paused(
    api: ApiState,
    peer: Peer,
    body: JsonInput<QueueRequest>,
    paused: bool,
) -> ApiResult {
    let (Json(request), client) = (body?, api.client.clone());
    let action = if paused { "pause" } else { "resume" };
    let logged = json!(request);
    let work = async move { Ok(json!(client.set_paused(&request.queue, paused).await?)) };
    run_action(api, peer, action, logged, work).await
}

async fn cancel(api: ApiState, peer: Peer, body: JsonInput<CancelRequest>) -> ApiResult {
    let (Json(request), client) = (body?, api.client.clone());
    let logged = json!(request);
    let work = async move { Ok(json!(client.cancel_or_undo(&request, None).await?)) };
    run_action(api, peer, "cancel", logged, work).await
}

async fn skip(api: ApiState, peer: Peer, body: JsonInput<SkipRequest>) -> ApiResult {
    let (Json(request), client) = (body?, api.client.clone());
    run_action(api, peer, "skip", json!(request), async move {
        let SkipRequest { queue, key, job, id } = request;
        if job.is_none() && id.is_some() {
            return Err(Error::invalid("give `job` with `id`"));
        }
        let label = job.map(|job| job_label(&job, &id.unwrap_or_default()));
        Ok(json!(client.skip(&queue, &key, label.as_deref()).await?))
    })
    .await
}
