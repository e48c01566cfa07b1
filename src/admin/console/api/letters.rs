//! The routes that search, page through and act on dead letters and delayed jobs.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::context::{Api, ApiState, Peer, QueueRequest, run_action, run_to_end};
use super::error::{ApiError, ApiResult, JsonInput, QueryInput};
use super::searches::{LetterPage, LetterSearch};
use crate::broker::{Letter, LetterKind};
use crate::client::{
    ActionOutcome, LetterAction, LetterBody, LetterSummary, ReadProgress, Selection,
};
use crate::config::Config;
use crate::error::Error;
use crate::job::random_id;

const DEFAULT_PAGE_SIZE: u64 = 100;
const MAX_PAGE_SIZE: u64 = 500;
const MAX_BODY_SHOWN: usize = 32 * 1024;
/// Once a search has kept this many bytes, further letters keep only `SHORT_BODY_SHOWN` of their body.
const SEARCH_TEXT_BUDGET: usize = 32 << 20;
const SHORT_BODY_SHOWN: usize = 200;

pub(super) fn router() -> Router<Arc<Api>> {
    let read_routes = |kind| {
        Router::new()
            .route("/", get(move |api, selection| search(api, selection, kind)))
            .route("/page", get(page))
            .route("/progress", get(move |api, queue| progress(api, queue, kind)))
    };
    let action_route = |action| post(move |api, peer, body| handle_action(api, peer, body, action));
    let dead = read_routes(LetterKind::Dead)
        .route("/replay", action_route(LetterAction::Replay { rate: None, force: false }))
        .route("/purge", action_route(LetterAction::Purge));
    let delayed = read_routes(LetterKind::Delayed)
        .route("/run", action_route(LetterAction::Run { rate: None }));
    Router::new().nest("/dead", dead).nest("/delayed", delayed)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PageRequest {
    search: String,
    /// The number of an *error group*: the search's letters that have the same job, reason and error.
    group: Option<usize>,
    #[serde(default)]
    offset: usize,
    limit: Option<u64>,
}

/// Selects letters of an earlier search for an action: all of them, one error group, or some by their ids.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SearchActionRequest {
    search: String,
    group: Option<usize>,
    letter: Option<HashSet<String>>,
}

fn page_size(limit: Option<u64>) -> usize {
    limit.unwrap_or(DEFAULT_PAGE_SIZE).min(MAX_PAGE_SIZE) as usize
}

fn find_search(api: &Api, id: &str) -> Result<Arc<Mutex<LetterSearch>>, ApiError> {
    let gone = "this replica no longer has that search; search again";
    api.searches.get(id).ok_or_else(|| ApiError::new(StatusCode::GONE, gone))
}

async fn search(
    State(api): ApiState,
    selection: QueryInput<Selection>,
    kind: LetterKind,
) -> ApiResult<LetterPage> {
    let Query(mut selection) = selection?;
    let size = page_size(selection.limit.take());
    // Reading replaces letters near their delivery limit with copies, and stopping halfway
    // would leave them out of order.
    run_to_end(async move {
        let mut bytes_kept = 0;
        let mut render = |letter: &Letter| {
            let max_body =
                if bytes_kept < SEARCH_TEXT_BUDGET { MAX_BODY_SHOWN } else { SHORT_BODY_SHOWN };
            let text = preview(letter, api.client.config(), max_body);
            bytes_kept += text.len();
            text
        };
        let read_at = SystemTime::now();
        let on_progress = api.searches.progress_recorder(kind, &selection.queue);
        let listing = api.client.list_letters(kind, &selection, &mut render, &on_progress).await?;
        let filters = selection.describe_filters();
        let mut search =
            LetterSearch { id: random_id(), filters, read_at, listing, gone: HashSet::new() };
        let (group, offset) = (None, 0);
        let page = search.page(group, offset, size);
        api.searches.clone().keep(search);
        page
    })
    .await
}

/// Renders a letter as JSON for the page. The body is sent as a string, because a body that is cut
/// is no longer JSON, and because a browser would round its numbers.
fn preview(letter: &Letter, config: &Config, max_body: usize) -> String {
    #[derive(Serialize)]
    struct Preview<'a> {
        #[serde(flatten)]
        summary: LetterSummary<'a>,
        body: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        body_base64: Option<String>,
        body_kind: &'static str,
        body_bytes: usize,
        body_truncated: bool,
    }

    let body = LetterBody::of(letter.message(), config);
    let size = body.bytes().len();
    let start = &body.bytes()[..size.min(max_body)];
    let preview = Preview {
        summary: letter.into(),
        body: &String::from_utf8_lossy(start),
        body_base64: matches!(body, LetterBody::Binary(_)).then(|| BASE64_STANDARD.encode(start)),
        body_kind: body.kind(),
        body_bytes: size,
        body_truncated: size > max_body,
    };
    serde_json::to_string(&preview).unwrap_or_default()
}

async fn page(State(api): ApiState, wanted: QueryInput<PageRequest>) -> ApiResult<LetterPage> {
    let Query(PageRequest { search, group, offset, limit }) = wanted?;
    Ok(Json(find_search(&api, &search)?.lock().page(group, offset, page_size(limit))?))
}

async fn progress(
    State(api): ApiState,
    queue: QueryInput<QueueRequest>,
    kind: LetterKind,
) -> ApiResult<Option<ReadProgress>> {
    Ok(Json(api.searches.progress(kind, &queue?.queue)))
}

fn parse<T: serde::de::DeserializeOwned>(request: Value) -> Result<T, ApiError> {
    serde_json::from_value(request)
        .map_err(|why| ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, why))
}

/// Applies an action to the letters of an earlier `search`, or else to a selection that is read now.
async fn handle_action(
    api: ApiState,
    peer: Peer,
    body: JsonInput<Value>,
    mut action: LetterAction,
) -> ApiResult {
    let Json(mut request) = body?;
    if let LetterAction::Replay { force, .. } = &mut action
        && let Some(given) = request.as_object_mut().and_then(|fields| fields.remove("force"))
    {
        *force = parse(given)?;
    }
    // A forced replay also sends the letters of jobs that may have taken effect, so the log must show it.
    let name = match action {
        LetterAction::Replay { force: true, .. } => "force-replay",
        LetterAction::Replay { force: false, .. } => "replay",
        LetterAction::Purge => "purge",
        LetterAction::Run { .. } => "run",
    };
    if request.get("search").is_none() {
        let selection: Selection = parse(request)?;
        let logged = json!(selection);
        let work = apply_to_selection(api.0.clone(), action, selection);
        return run_action(api, peer, name, logged, work).await;
    }
    let SearchActionRequest { search, group, letter } = parse(request.clone())?;
    let search = find_search(&api, &search)?;
    let (queue, letters) = {
        let LetterSearch { listing, filters, gone, .. } = &*search.lock();
        if listing.kind != action.kind() {
            let why = format!("that search was for {}s", listing.kind.noun());
            return Err(Error::invalid(why).into());
        }
        let mut letters = listing.letter_ids(group);
        letters.retain(|id| letter.as_ref().is_none_or(|wanted| wanted.contains(id)));
        letters.retain(|id| !gone.contains(id));
        // These two fields are added only for the log.
        request["queue"] = json!(listing.queue);
        request["filters"] = json!(filters);
        (listing.queue.clone(), letters)
    };
    run_action(api.clone(), peer, name, request, async move {
        let mut outcome = ActionOutcome::default();
        let on_progress = api.searches.progress_recorder(action.kind(), &queue);
        let result =
            api.client.apply_action(action, &queue, letters, &on_progress, &mut outcome).await;
        search.lock().gone.extend(outcome.done.iter().chain(&outcome.missing).cloned());
        result.map(|()| action_response(action, &outcome))
    })
    .await
}

async fn apply_to_selection(
    api: Arc<Api>,
    action: LetterAction,
    selection: Selection,
) -> Result<Value, Error> {
    let client = &api.client;
    let on_progress = api.searches.progress_recorder(action.kind(), &selection.queue);
    if let LetterAction::Purge = action
        && let Some(deleted) = client.try_purge_unread(&selection, &on_progress).await?
    {
        return Ok(json!({ "deleted": deleted }));
    }
    let listing = client.list_without_text(action.kind(), &selection, &on_progress).await?;
    Ok(action_response(action, &client.apply_to_listing(action, &listing, &on_progress).await?))
}

fn action_response(action: LetterAction, outcome: &ActionOutcome) -> Value {
    let mut response = json!({ action.participle(): outcome.done.len() });
    if !outcome.needs_force.is_empty() {
        response["needs_force"] = json!(outcome.needs_force.len());
    }
    if let remarks @ [_, ..] = outcome.remarks().as_slice() {
        response["remarks"] = json!(remarks);
    }
    response
}
