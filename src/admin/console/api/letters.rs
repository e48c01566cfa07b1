//! The routes for dead letters and delayed jobs.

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

use super::context::{Api, Shared, act};
use super::refusal::{Answer, Body, Params, Peer, Refusal};
use super::searches::{Page, SEARCH_LIFE, Search};
use crate::broker::{Among, Letter};
use crate::client::{self, Action, LetterSummary, Mended, Progress, Selection};
use crate::config::Config;
use crate::error::Error;
use crate::job::random_id;

const DEFAULT_LETTERS: u64 = 100;
const MAX_LETTERS: u64 = 500;
const MAX_BODY_SHOWN: usize = 32 * 1024;
/// Once a search has kept this much, further letters keep only the very start of their body.
const ROOM_FOR_BODIES: usize = 32 << 20;
const BODY_START: usize = 200;

pub(super) fn router() -> Router<Arc<Api>> {
    let reading = |among| {
        Router::new()
            .route("/", get(move |api, selection| search(api, selection, among)))
            .route("/page", get(page))
            .route("/progress", get(move |api, queue| progress(api, queue, among)))
    };
    let acting = |name, action| post(move |api, peer, body| mend(api, peer, body, name, action));
    let dead = reading(Among::Dead)
        .route("/replay", acting("replay", Action::Replay { rate: None, force: false }))
        .route("/purge", acting("purge", Action::Purge));
    let delayed = reading(Among::Delayed).route("/run", acting("run", Action::Run(None)));
    Router::new().nest("/dead", dead).nest("/delayed", delayed)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PageOf {
    search: String,
    group: Option<usize>,
    #[serde(default)]
    offset: usize,
    limit: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Queue {
    queue: String,
}

/// The letters of an earlier search: all, a group, or some by their ids.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Searched {
    search: String,
    group: Option<usize>,
    letter: Option<HashSet<String>>,
}

fn page_size(limit: Option<u64>) -> usize {
    limit.unwrap_or(DEFAULT_LETTERS).min(MAX_LETTERS) as usize
}

fn kept_search(api: &Api, id: &str) -> Result<Arc<Mutex<Search>>, Refusal> {
    let gone = "this replica no longer has that search; search again";
    api.searches.get(id).ok_or_else(|| Refusal::new(StatusCode::GONE, gone))
}

/// Notes a reading's progress until it is dropped.
pub(super) fn observer<'a>(api: &'a Api, among: Among, queue: &'a str) -> impl Fn(Progress) + Sync {
    struct Noting<'a>(&'a Api, Among, &'a str);
    impl Noting<'_> {
        fn note(&self, progress: Option<Progress>) {
            self.0.searches.note_progress(self.1, self.2, progress);
        }
    }
    impl Drop for Noting<'_> {
        fn drop(&mut self) {
            self.note(None);
        }
    }
    let noting = Noting(api, among, queue);
    move |progress| noting.note(Some(progress))
}

async fn search(State(api): Shared, selection: Params<Selection>, among: Among) -> Answer<Page> {
    let Query(mut selection) = selection?;
    let size = page_size(selection.limit.take());
    // It runs to its end even if its caller hangs up, as letters may be in the middle of being copied.
    let reading = tokio::spawn(async move {
        let (mut kept, Selection { queue, .. }) = (0, selection.clone());
        let mut render = |letter: &Letter| {
            let most = if kept < ROOM_FOR_BODIES { MAX_BODY_SHOWN } else { BODY_START };
            let text = preview(letter, api.client.config(), most);
            kept += text.len();
            text
        };
        let read_at = SystemTime::now();
        let listing = api
            .client
            .list_letters(among, &selection, &mut render, &observer(&api, among, &queue))
            .await?;
        let (id, filters, gone) = (random_id(), selection.filters(), HashSet::new());
        let mut search = Search { id: id.clone(), among, queue, filters, read_at, listing, gone };
        let page = search.page(None, 0, size);
        api.searches.keep(search);
        tokio::spawn(async move {
            tokio::time::sleep(SEARCH_LIFE).await;
            api.searches.forget(&id);
        });
        page
    });
    Ok(Json(reading.await.map_err(Error::other)??))
}

/// The body goes as text: the start of JSON is not JSON, and a browser would round its numbers.
fn preview(letter: &Letter, config: &Config, most: usize) -> String {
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

    let body = client::Body::of(letter.message(), config);
    let (size, is_binary) = (body.bytes().len(), matches!(body, client::Body::Binary(_)));
    let start = &body.bytes()[..size.min(most)];
    let preview = Preview {
        summary: letter.into(),
        body: &String::from_utf8_lossy(start),
        body_base64: is_binary.then(|| BASE64_STANDARD.encode(start)),
        body_kind: body.kind(),
        body_bytes: size,
        body_truncated: size > most,
    };
    serde_json::to_string(&preview).unwrap_or_default()
}

async fn page(State(api): Shared, wanted: Params<PageOf>) -> Answer<Page> {
    let Query(PageOf { search, group, offset, limit }) = wanted?;
    Ok(Json(kept_search(&api, &search)?.lock().page(group, offset, page_size(limit))?))
}

async fn progress(
    State(api): Shared,
    queue: Params<Queue>,
    among: Among,
) -> Answer<Option<Progress>> {
    Ok(Json(api.searches.progress(among, &queue?.queue)))
}

fn parse<T: serde::de::DeserializeOwned>(request: Value) -> Result<T, Refusal> {
    serde_json::from_value(request)
        .map_err(|why| Refusal::new(StatusCode::UNPROCESSABLE_ENTITY, why))
}

async fn mend(
    api: Shared,
    peer: Peer,
    body: Body<Value>,
    name: &'static str,
    mut action: Action,
) -> Answer {
    let Json(mut request) = body?;
    if let Action::Replay { force, .. } = &mut action
        && let Some(given) = request.as_object_mut().and_then(|fields| fields.remove("force"))
    {
        *force = parse(given)?;
    }
    // The log must show that a replay was forced.
    let name = if let Action::Replay { force: true, .. } = action { "force-replay" } else { name };
    if request.get("search").is_none() {
        let selection: Selection = parse(request)?;
        let work = move |api: Arc<Api>, selection| async move {
            mend_selection(&api, action, selection).await
        };
        return act(api, peer, name, selection, work).await;
    }
    let Searched { search, group, letter } = parse(request.clone())?;
    let search = kept_search(&api, &search)?;
    let (queue, letters) = {
        let search = search.lock();
        if search.among != action.among() {
            return Err(
                Error::invalid(format!("that search was for {}s", search.among.noun())).into()
            );
        }
        let mut letters = search.listing.letters(group);
        letters.retain(|id| letter.as_ref().is_none_or(|wanted| wanted.contains(id)));
        letters.retain(|id| !search.gone.contains(id));
        (request["queue"], request["filters"]) = (json!(search.queue), json!(search.filters));
        (search.queue.clone(), letters)
    };
    act(api, peer, name, request, move |api, _| async move {
        let mut mended = Mended::default();
        let observer = observer(&api, action.among(), &queue);
        let outcome = api.client.mend(action, &queue, letters, &observer, &mut mended).await;
        search.lock().gone.extend(mended.done.iter().chain(&mended.missing).cloned());
        outcome.map(|()| answer(action, &mended))
    })
    .await
}

async fn mend_selection(api: &Api, action: Action, selection: Selection) -> Result<Value, Error> {
    let (client, observer) = (&api.client, observer(api, action.among(), &selection.queue));
    if let Action::Purge = action
        && let Some(deleted) = client.purge_unread(&selection, &observer).await?
    {
        return Ok(json!({ "deleted": deleted }));
    }
    let mut render = |_: &Letter| String::new();
    let listing = client.list_letters(action.among(), &selection, &mut render, &observer).await?;
    let mut mended = Mended::default();
    client.mend(action, &selection.queue, listing.letters(None), &observer, &mut mended).await?;
    Ok(answer(action, &mended))
}

fn answer(action: Action, mended: &Mended) -> Value {
    let mut answer = json!({ action.participle(): mended.done.len() });
    if !mended.needs_force.is_empty() {
        answer["needs_force"] = json!(mended.needs_force.len());
    }
    if let remarks @ [_, ..] = mended.remarks().as_slice() {
        answer["remarks"] = json!(remarks);
    }
    answer
}
