//! Listing, replaying and purging dead letters, for the commands and the console alike.

use std::ops::ControlFlow;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::time::{Instant, sleep_until, timeout};

use super::Client;
use super::enqueue::PUBLISH_PATIENCE;
use crate::broker::{DeadLetter, DeadLetters};
use crate::config::Rate;
use crate::error::{Error, ErrorKind};
use crate::job::{Properties, digest};

/// Which of a queue's dead letters are meant: the oldest `limit` of those that match every filter.
/// A misspelt filter would select them all, so an unknown field is an error.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Selection {
    pub queue: String,
    pub job: Option<String>,
    pub reason: Option<String>,
    pub id: Option<String>,
    pub fingerprint: Option<String>,
    pub limit: Option<u64>,
}

impl Selection {
    pub fn has_filter(&self) -> bool {
        [&self.job, &self.reason, &self.id, &self.fingerprint].into_iter().any(Option::is_some)
    }

    fn matches(&self, letter: &DeadLetter) -> bool {
        (self.job.is_none() || self.job == letter.job)
            && (self.id.is_none() || self.id == letter.id)
            && self.reason.as_ref().is_none_or(|reason| *reason == letter.reason)
            && self.fingerprint.as_ref().is_none_or(|wanted| *wanted == fingerprint(letter))
    }
}

/// Names one letter, though its id may be missing or shared.
fn fingerprint(letter: &DeadLetter) -> String {
    let [job, id, died_at] = [&letter.job, &letter.id, &letter.died_at]
        .map(|text| text.as_deref().unwrap_or_default().as_bytes());
    digest(&[job, id, died_at, letter.error.as_bytes(), &letter.message().body])
}

/// All that is shown of a dead letter, but its body.
#[derive(Serialize)]
pub(crate) struct Obituary<'a> {
    job: Option<&'a str>,
    id: Option<&'a str>,
    reason: &'a str,
    error: &'a str,
    attempts: u32,
    died_at: Option<&'a str>,
    headers: &'a Map<String, Value>,
    properties: &'a Properties,
    routing_key: &'a str,
    fingerprint: String,
}

impl<'a> From<&'a DeadLetter> for Obituary<'a> {
    fn from(letter: &'a DeadLetter) -> Self {
        let message = letter.message();
        Self {
            job: letter.job.as_deref(),
            id: letter.id.as_deref(),
            reason: &letter.reason,
            error: &letter.error,
            attempts: letter.attempts,
            died_at: letter.died_at.as_deref(),
            headers: &message.headers,
            properties: &message.properties,
            routing_key: &message.routing_key,
            fingerprint: fingerprint(letter),
        }
    }
}

/// How far a pass has come.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Progress {
    /// Letters in the queue when the pass began.
    pub total: u64,
    pub examined: u64,
    /// Those that were listed, replayed or purged.
    pub selected: u64,
}

/// One pass over a selection. No letter is lost if it fails, or is dropped, part of the way.
pub(crate) struct Pass<'a> {
    letters: DeadLetters<'a>,
    selection: &'a Selection,
    progress: Progress,
    horizon: u64,
    observer: Box<dyn Fn(Progress) + Send + Sync + 'a>,
}

impl Client {
    pub(crate) async fn dead_letters<'a>(
        &'a self,
        selection: &'a Selection,
    ) -> Result<Pass<'a>, Error> {
        self.check_queue(&selection.queue)?;
        let letters = self.broker().dead_letters(&selection.queue).await?;
        let progress = Progress { total: letters.unread().into(), ..Progress::default() };
        Ok(Pass { letters, selection, progress, horizon: u64::MAX, observer: Box::new(drop) })
    }
}

impl<'a> Pass<'a> {
    /// Looks no further than the oldest `horizon` letters.
    pub fn within(self, horizon: u64) -> Self {
        Self { horizon, ..self }
    }

    /// Tells `observer` of each step.
    pub fn observed(self, observer: impl Fn(Progress) + Send + Sync + 'a) -> Self {
        Self { observer: Box::new(observer), ..self }
    }

    /// Shows each letter to `reader` until that has had enough, and leaves them all where they are.
    pub async fn list(
        mut self,
        mut reader: impl FnMut(DeadLetter) -> ControlFlow<()>,
    ) -> Result<Progress, Error> {
        while let Some(letter) = self.next().await? {
            self.progress.selected += 1;
            if reader(letter).is_break() {
                break;
            }
        }
        self.finish().await
    }

    pub async fn count(mut self) -> Result<Progress, Error> {
        if self.selection.has_filter() {
            return self.list(|_| ControlFlow::Continue(())).await;
        }
        self.progress.selected = self.progress.total.min(self.limit());
        self.finish().await
    }

    /// Sends each job back to its queue as attempt 1.
    pub async fn replay(mut self, rate: Option<Rate>) -> Result<Progress, Error> {
        let replayed = self.replay_each(rate.map_or(Duration::ZERO, Rate::interval)).await;
        self.conclude(replayed, "replayed").await
    }

    pub async fn purge(mut self) -> Result<Progress, Error> {
        let purged = self.purge_each().await;
        self.conclude(purged, "deleted").await
    }

    async fn replay_each(&mut self, interval: Duration) -> Result<(), Error> {
        let mut due = Instant::now();
        while let Some(letter) = self.next().await? {
            if !letter.is_job() {
                continue;
            }
            if !interval.is_zero() {
                sleep_until(due).await;
                // Time lost to a slow broker is not made up for in a burst.
                due = (due + interval).max(Instant::now());
            }
            let blocked = "RabbitMQ does not confirm; run `rabbitmq-diagnostics alarms`";
            let replayed = timeout(PUBLISH_PATIENCE, self.letters.replay(letter)).await;
            replayed.map_err(|_| Error::new(ErrorKind::Unavailable, blocked))??;
            self.progress.selected += 1;
        }
        Ok(())
    }

    async fn purge_each(&mut self) -> Result<(), Error> {
        if !self.selection.has_filter() && self.limit() >= self.progress.total {
            self.progress.selected = self.letters.purge().await?.into();
            self.progress.examined = self.progress.total;
        }
        while let Some(letter) = self.next().await? {
            self.letters.remove(letter).await?;
            self.progress.selected += 1;
        }
        Ok(())
    }

    fn limit(&self) -> u64 {
        self.selection.limit.unwrap_or(u64::MAX)
    }

    async fn next(&mut self) -> Result<Option<DeadLetter>, Error> {
        while self.progress.selected < self.limit() && self.progress.examined < self.horizon {
            (self.observer)(self.progress);
            let Some(letter) = self.letters.next().await? else { break };
            self.progress.examined += 1;
            if self.selection.matches(&letter) {
                return Ok(Some(letter));
            }
        }
        Ok(None)
    }

    /// Closes even after a failure, so that the removals made until then reach the broker.
    async fn conclude(self, outcome: Result<(), Error>, verb: &str) -> Result<Progress, Error> {
        let done = self.progress.selected;
        outcome.and(self.finish().await).map_err(|cause| {
            let rest = "the rest are still among the dead letters";
            Error::new(cause.kind(), format!("{cause} ({done} {verb} before that; {rest})"))
        })
    }

    async fn finish(self) -> Result<Progress, Error> {
        self.letters.close().await?;
        Ok(self.progress)
    }
}
