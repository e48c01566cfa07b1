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
use crate::client::{Client, FleetStatus, JobSearchResult};
use crate::error::Error;
use crate::store::{PastChange, job_label};
use crate::worker::Worker;
use context::{Api, ApiState, Peer, QueueRequest, run_action};
pub(super) use error::ApiError;
use error::{ApiResult, JsonInput, QueryInput};

/// A status is cached for this long, so that more open pages put no more load on the servers.
const STATUS_CACHE_TTL: Duration = Duration::from_secs(1);
/// A status waits this long for a server. The page must get it before `STALE_MS` in health.js has
/// passed, or the page reports that its replica does not answer.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);
/// How often a status is *thorough*, which means that it looks for delay queues that other processes have added.
/// That is done seldom, as the broker logs an error whenever it is asked for one that does not exist.
const THOROUGH_PERIOD: Duration = Duration::from_secs(30);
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
struct CancelRequest {
    job: String,
    id: String,
    #[serde(default)]
    undo: bool,
}

/// Asks to free the first place on a key of an ordered queue, so that the jobs behind it get their turn.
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
    if let Some((_, status)) =
        cache.status.as_ref().filter(|(at, _)| at.elapsed() < STATUS_CACHE_TTL)
    {
        return Json(status.clone());
    }
    let thorough = cache.thorough_at.is_none_or(|at| at.elapsed() > THOROUGH_PERIOD);
    let status = api.client.status(thorough, STATUS_TIMEOUT, Some(api.worker.describe())).await;
    if thorough {
        cache.thorough_at = Some(Instant::now());
    }
    let status = Arc::new(status);
    cache.status = Some((Instant::now(), status.clone()));
    Json(status)
}

async fn locks(State(api): ApiState, filter: QueryInput<LocksRequest>) -> ApiResult {
    let (locks, max_shown) = match filter?.0 {
        LocksRequest { prefix, all: true } => {
            (api.client.lock_with_all_waiters(&prefix).await?, usize::MAX)
        }
        LocksRequest { prefix, .. } => (api.client.locks(&prefix).await?, MAX_HOLDERS_OR_WAITERS),
    };
    // `awaited_by` counts all waiters, of which `waiters` may list only the first.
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
    // Reading dead letters replaces them with copies if they are near their delivery limit. The search has a task of
    // its own, so that a caller who disconnects cannot stop it between making a copy and removing the original.
    let task = tokio::spawn(async move {
        let on_progress =
            letters::progress_recorder(&api, LetterKind::Dead, &api.client.job_config(&job)?.queue);
        api.client.find_job(&job, &id, if quick { None } else { Some(&on_progress) }).await
    });
    Ok(Json(task.await.map_err(Error::other)??))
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
    let action = if paused { "pause" } else { "resume" };
    run_action(api, peer, action, body?.0, move |api, QueueRequest { queue }| async move {
        Ok(json!(api.client.set_paused(&queue, paused).await?))
    })
    .await
}

async fn cancel(api: ApiState, peer: Peer, body: JsonInput<CancelRequest>) -> ApiResult {
    run_action(api, peer, "cancel", body?.0, |api, CancelRequest { job, id, undo }| async move {
        let outcome = if undo {
            api.client.undo_cancel(&job, &id).await
        } else {
            api.client.cancel(&job, &id).await
        };
        Ok(json!(outcome?))
    })
    .await
}

async fn skip(api: ApiState, peer: Peer, body: JsonInput<SkipRequest>) -> ApiResult {
    run_action(api, peer, "skip", body?.0, |api, SkipRequest { queue, key, job, id }| async move {
        if job.is_none() && id.is_some() {
            return Err(Error::invalid("give `job` with `id`"));
        }
        let label = job.map(|job| job_label(&job, &id.unwrap_or_default()));
        Ok(json!(api.client.skip(&queue, &key, label.as_deref()).await?))
    })
    .await
}
