//! The console's JSON API: the commands' own views and actions, over HTTP.

use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{ConnectInfo, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::broker::DeadLetter;
use crate::client::{Client, FleetStatus, Obituary, Selection};
use crate::error::{Error, ErrorKind};
use crate::worker::Worker;

/// However many pages are open, the servers are asked no more often than this.
const STATUS_LIFE: Duration = Duration::from_secs(1);
/// How often to look for delay queues that others have added.
const THOROUGH_PERIOD: Duration = Duration::from_secs(30);
const MAX_LOCKS: usize = 200;
const MAX_PARTIES: usize = 20;
const DEFAULT_LETTERS: u64 = 100;
const MAX_LETTERS: u64 = 500;
const MAX_LETTERS_EXAMINED: u64 = 10_000;
const MAX_BODY_SHOWN: usize = 32 * 1024;

struct Api {
    worker: Arc<Worker>,
    /// With connections of its own, so that no job waits behind the operator.
    client: Client,
    latest: Mutex<Latest>,
    /// A pass over dead letters hides them from any other, so they take turns.
    dead_letters: Mutex<()>,
}

#[derive(Default)]
struct Latest {
    status: Option<(Instant, Arc<FleetStatus>)>,
    thorough_at: Option<Instant>,
}

type Shared = State<Arc<Api>>;
type Peer = ConnectInfo<SocketAddr>;
type Params<T> = Result<Query<T>, QueryRejection>;
type Body<T> = Result<Json<T>, JsonRejection>;
type Answer<T = Value> = Result<Json<T>, Refusal>;

pub(super) fn router(worker: Arc<Worker>) -> Router {
    let client = Client::new((*worker.config()).clone());
    let api = Api { worker, client, latest: Mutex::default(), dead_letters: Mutex::default() };
    Router::new()
        .route("/status", get(status))
        .route("/locks", get(locks))
        .route("/dead", get(dead))
        .route("/state", get(state))
        .route("/result", get(result))
        .route("/pause", post(|api, peer, body| set_paused(api, peer, body, true)))
        .route("/resume", post(|api, peer, body| set_paused(api, peer, body, false)))
        .route("/cancel", post(cancel))
        .route("/dead/replay", post(replay))
        .route("/dead/purge", post(purge))
        .fallback(async || Refusal::new(StatusCode::NOT_FOUND, "the API has no such route"))
        .with_state(Arc::new(api))
}

/// An error, answered as `{"error": …}`.
pub(super) struct Refusal(StatusCode, String);

impl Refusal {
    pub fn new(status: StatusCode, error: impl ToString) -> Self {
        Self(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Invalid => Self::new(StatusCode::BAD_REQUEST, error),
            ErrorKind::Unavailable => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

impl From<QueryRejection> for Refusal {
    fn from(rejection: QueryRejection) -> Self {
        Self::new(rejection.status(), rejection.body_text())
    }
}

impl From<JsonRejection> for Refusal {
    fn from(rejection: JsonRejection) -> Self {
        Self::new(rejection.status(), rejection.body_text())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LockFilter {
    #[serde(default)]
    prefix: String,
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

async fn status(State(api): Shared) -> Json<Arc<FleetStatus>> {
    let mut latest = api.latest.lock().await;
    if let Some((_, status)) = latest.status.as_ref().filter(|(at, _)| at.elapsed() < STATUS_LIFE) {
        return Json(status.clone());
    }
    let thorough = latest.thorough_at.is_none_or(|at| at.elapsed() > THOROUGH_PERIOD);
    let mut status = api.client.status(thorough).await;
    if !status.uses_redis || status.redis_error.is_some() {
        // The others cannot be heard, but this replica can still speak for itself.
        status.replicas = vec![api.worker.describe()];
    }
    if thorough {
        latest.thorough_at = Some(Instant::now());
    }
    Json(latest.status.insert((Instant::now(), Arc::new(status))).1.clone())
}

async fn locks(State(api): Shared, filter: Params<LockFilter>) -> Answer {
    let locks = api.client.locks(&filter?.prefix).await?;
    let shown = locks.iter().take(MAX_LOCKS).map(|lock| {
        let [holders, waiters] =
            [&lock.holders, &lock.waiters].map(|all| &all[..all.len().min(MAX_PARTIES)]);
        json!({
            "kind": lock.kind, "key": lock.key,
            "held_by": lock.holders.len(), "holders": holders,
            "awaited_by": lock.waiters.len(), "waiters": waiters,
        })
    });
    Ok(Json(json!({ "total": locks.len(), "locks": Vec::from_iter(shown) })))
}

async fn dead(State(api): Shared, selection: Params<Selection>) -> Answer {
    let Query(mut selection) = selection?;
    selection.limit = Some(selection.limit.unwrap_or(DEFAULT_LETTERS).min(MAX_LETTERS));
    let mut letters = Vec::new();
    let reader = |letter| {
        letters.push(preview(&letter));
        ControlFlow::Continue(())
    };
    let _turn = api.dead_letters.lock().await;
    let pass = api.client.dead_letters(&selection).await?;
    let progress = pass.within(MAX_LETTERS_EXAMINED).list(reader).await?;
    Ok(Json(json!({ "total": progress.total, "examined": progress.examined, "letters": letters })))
}

/// The body goes as text: the start of JSON is not JSON, and a browser would round its numbers.
fn preview(letter: &DeadLetter) -> Value {
    let body = &letter.message().body;
    let mut preview = json!(Obituary::from(letter));
    preview["body"] = String::from_utf8_lossy(&body[..body.len().min(MAX_BODY_SHOWN)]).into();
    preview["body_bytes"] = body.len().into();
    preview["body_truncated"] = (body.len() > MAX_BODY_SHOWN).into();
    preview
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
        Ok(json!({ "changed": api.client.set_cancelled(&job, &id, !undo).await? }))
    })
    .await
}

async fn replay(api: Shared, peer: Peer, body: Body<Selection>) -> Answer {
    act(api, peer, "replay", body?.0, |api, selection| async move {
        let _turn = api.dead_letters.lock().await;
        let progress = api.client.dead_letters(&selection).await?.replay(None).await?;
        Ok(json!({ "replayed": progress.selected }))
    })
    .await
}

async fn purge(api: Shared, peer: Peer, body: Body<Selection>) -> Answer {
    act(api, peer, "purge", body?.0, |api, selection| async move {
        let _turn = api.dead_letters.lock().await;
        let progress = api.client.dead_letters(&selection).await?.purge().await?;
        Ok(json!({ "deleted": progress.selected }))
    })
    .await
}

/// Runs an action to its end and logs it, even if its caller hangs up.
async fn act<R: Serialize, W: Future<Output = Result<Value, Error>> + Send + 'static>(
    State(api): Shared,
    ConnectInfo(peer): Peer,
    action: &'static str,
    request: R,
    work: impl FnOnce(Arc<Api>, R) -> W,
) -> Answer {
    let (asked, work) = (json!(request).to_string(), work(api.clone(), request));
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
