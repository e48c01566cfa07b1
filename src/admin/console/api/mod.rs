//! The console's JSON API: the commands' own views and actions, over HTTP.

mod context;
mod letters;
mod refusal;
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

use crate::broker::Among;
use crate::client::{Client, FleetStatus, Whereabouts};
use crate::error::Error;
use crate::store::{PastChange, job_label};
use crate::worker::Worker;
use context::{Api, Shared, act};
pub(super) use refusal::Refusal;
use refusal::{Answer, Body, Params, Peer};

/// However many pages are open, the servers are asked no more often than this.
const STATUS_LIFE: Duration = Duration::from_secs(1);
/// Shorter than the silence after which the page takes its replica for gone.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);
/// How often to look for delay queues that others have added.
const THOROUGH_PERIOD: Duration = Duration::from_secs(30);
const MAX_LOCKS: usize = 200;
const MAX_PARTIES: usize = 20;
const MAX_CHANGES: u32 = 100;

pub(super) fn router(worker: Arc<Worker>) -> Router {
    let client = Client::new((*worker.config()).clone());
    let api = Api { worker, client, latest: Default::default(), searches: Default::default() };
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
        .fallback(async || Refusal::new(StatusCode::NOT_FOUND, "the API has no such route"))
        .with_state(Arc::new(api))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LockFilter {
    #[serde(default)]
    prefix: String,
    /// `prefix` is one whole key, and all of its line is wanted.
    #[serde(default)]
    all: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Key {
    key: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JobId {
    job: String,
    id: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JobSearch {
    job: String,
    id: String,
    /// Leaves out the delayed jobs and the dead letters.
    #[serde(default)]
    quick: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Queue {
    queue: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Cancel {
    job: String,
    id: String,
    #[serde(default)]
    undo: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Skip {
    queue: String,
    key: String,
    /// The job that is expected to be first.
    job: Option<String>,
    id: Option<String>,
}

async fn status(State(api): Shared) -> Json<Arc<FleetStatus>> {
    let mut latest = api.latest.lock().await;
    if let Some((_, status)) = latest.status.as_ref().filter(|(at, _)| at.elapsed() < STATUS_LIFE) {
        return Json(status.clone());
    }
    let thorough = latest.thorough_at.is_none_or(|at| at.elapsed() > THOROUGH_PERIOD);
    let status = api.client.status(thorough, STATUS_TIMEOUT, Some(api.worker.describe())).await;
    if thorough {
        latest.thorough_at = Some(Instant::now());
    }
    Json(latest.status.insert((Instant::now(), Arc::new(status))).1.clone())
}

async fn locks(State(api): Shared, filter: Params<LockFilter>) -> Answer {
    let (locks, most) = match filter?.0 {
        LockFilter { prefix, all: true } => (api.client.whole_line(&prefix).await?, usize::MAX),
        LockFilter { prefix, .. } => (api.client.locks(&prefix).await?, MAX_PARTIES),
    };
    let shown = locks.iter().take(MAX_LOCKS).map(|lock| {
        let [holders, waiters] =
            [&lock.holders, &lock.waiters].map(|all| &all[..all.len().min(most)]);
        json!({
            "kind": lock.kind, "key": lock.key,
            "held_by": lock.holders.len(), "holders": holders,
            "awaited_by": lock.awaited_by, "waiters": waiters,
        })
    });
    Ok(Json(json!({ "total": locks.len(), "locks": Vec::from_iter(shown) })))
}

async fn job(State(api): Shared, wanted: Params<JobSearch>) -> Answer<Whereabouts> {
    let Query(JobSearch { job, id, quick }) = wanted?;
    // It runs to its end even if its caller hangs up, as letters may be in the middle of being copied.
    let finding = tokio::spawn(async move {
        let observer = letters::observer(&api, Among::Dead, &api.client.job_config(&job)?.queue);
        api.client.find_job(&job, &id, if quick { None } else { Some(&observer) }).await
    });
    Ok(Json(finding.await.map_err(Error::other)??))
}

async fn history(State(api): Shared, key: Params<Key>) -> Answer<Vec<PastChange>> {
    let changes = api.client.store().await?.history(&key?.key, MAX_CHANGES).await;
    Ok(Json(changes.map_err(Error::from)?))
}

async fn state(State(api): Shared, key: Params<Key>) -> Answer<Option<Box<RawValue>>> {
    Ok(Json(api.client.state(&key?.key).await?))
}

async fn result(State(api): Shared, job: Params<JobId>) -> Answer<Box<RawValue>> {
    let Query(JobId { job, id }) = job?;
    let unknown = "no such job is remembered: it is not done, or its `remember` is over";
    let result = api.client.result(&job, &id).await?;
    result.map(Json).ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, unknown))
}

async fn set_paused(api: Shared, peer: Peer, body: Body<Queue>, paused: bool) -> Answer {
    let action = if paused { "pause" } else { "resume" };
    act(api, peer, action, body?.0, move |api, Queue { queue }| async move {
        Ok(json!(api.client.set_paused(&queue, paused).await?))
    })
    .await
}

async fn cancel(api: Shared, peer: Peer, body: Body<Cancel>) -> Answer {
    act(api, peer, "cancel", body?.0, |api, Cancel { job, id, undo }| async move {
        let client = &api.client;
        Ok(json!(if undo {
            client.undo_cancel(&job, &id).await?
        } else {
            client.cancel(&job, &id).await?
        }))
    })
    .await
}

async fn skip(api: Shared, peer: Peer, body: Body<Skip>) -> Answer {
    act(api, peer, "skip", body?.0, |api, Skip { queue, key, job, id }| async move {
        let label = job.map(|job| job_label(&job, &id.unwrap_or_default()));
        Ok(json!(api.client.skip(&queue, &key, label.as_deref()).await?))
    })
    .await
}
