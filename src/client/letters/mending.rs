//! Replaying and deleting letters, by their ids.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout};

use super::{Observer, Pass, Selection};
use crate::broker::{Among, Letter, is_full_batch};
use crate::client::Client;
use crate::config::Rate;
use crate::error::Error;
use crate::job::DeathReason;
use crate::store::{Places, job_label};

/// How long a replay waits to hear from Redis which jobs are cancelled.
const CANCELS_TIMEOUT: Duration = Duration::from_secs(5);
const CANCELS_NAMED: usize = 10;
const NEEDS_FORCE: &str = "stayed, as a job with the reason \"uncommitted\" or \"maybe_done\" may have \
                           taken effect. Delete its letter if it has, and replay it with --force if not.";

#[derive(Clone, Copy)]
pub(crate) enum Action {
    /// Sends dead letters back to their queue, as attempt 1. Without `force`, the letters of jobs
    /// that may have taken effect stay.
    Replay {
        rate: Option<Rate>,
        force: bool,
    },
    Purge,
    /// Ends the wait of delayed jobs.
    Run(Option<Rate>),
}

impl Action {
    pub fn among(self) -> Among {
        if let Self::Run(_) = self { Among::Delayed } else { Among::Dead }
    }

    /// What it has done to a letter.
    pub fn participle(self) -> &'static str {
        match self {
            Self::Replay { .. } => "replayed",
            Self::Purge => "deleted",
            Self::Run(_) => "started",
        }
    }
}

/// What came of an action, whether or not it ran to its end.
#[derive(Default)]
pub(crate) struct Mended {
    /// The ids of the letters that it has changed.
    pub done: Vec<String>,
    /// The jobs that stay dead, as a replica would drop them: each one's name and id.
    pub cancelled: Vec<(String, String)>,
    /// Redis could not say which jobs are cancelled.
    pub cancels_unknown: bool,
    /// The ids of the letters that stay, as their jobs may have taken effect.
    pub needs_force: Vec<String>,
    /// Letters that stay, as they only hold the headers of another.
    pub not_jobs: u64,
    /// The ids of those that were no longer there.
    pub missing: Vec<String>,
}

impl Mended {
    /// What the operator must know besides the number of letters, in sentences.
    pub fn remarks(&self) -> Vec<String> {
        let named = self.cancelled.iter().take(CANCELS_NAMED);
        let mut named: Vec<_> = named.map(|(job, id)| format!("{job} {id:?}")).collect();
        named.extend((self.cancelled.len() > CANCELS_NAMED).then(|| "…".to_owned()));
        let cancelled = format!(
            "stayed, as a replica would drop a job that is cancelled: {}. Undo the cancel, and \
             replay again.",
            named.join(", ")
        );
        let counts = [
            (self.cancelled.len() as u64, cancelled.as_str()),
            (self.needs_force.len() as u64, NEEDS_FORCE),
            (self.not_jobs, "stayed, as a letter with the reason \"headers\" is no job."),
            (self.missing.len() as u64, "had already gone."),
        ];
        let counts = counts.into_iter().filter(|(count, _)| *count > 0);
        let unknown = "Redis did not answer, so a job that is cancelled was not held back.";
        let unknown = self.cancels_unknown.then(|| unknown.to_owned());
        counts.map(|(count, what)| format!("{count} {what}")).chain(unknown).collect()
    }
}

fn may_have_taken_effect(letter: &Letter) -> bool {
    [DeathReason::Uncommitted, DeathReason::MaybeDone]
        .iter()
        .any(|reason| letter.reason == reason.as_str())
}

struct Mending<'a> {
    pass: Pass<'a>,
    /// Of an ordered queue whose dead letters are mended.
    places: Option<Places>,
    /// When the next job may be sent.
    due: Instant,
    mended: &'a mut Mended,
}

impl Client {
    /// Acts on the letters with these ids. No letter is lost if it fails, or is dropped, part of the way.
    pub(crate) async fn mend(
        &self,
        action: Action,
        queue: &str,
        letters: Vec<String>,
        observer: Observer<'_>,
        mended: &mut Mended,
    ) -> Result<(), Error> {
        self.check_queue(queue)?;
        if letters.is_empty() {
            return Ok(());
        }
        let places = if action.among() == Among::Dead { self.places(queue).await? } else { None };
        let pass = Pass::open(self, action.among(), queue, observer).await?;
        let mut mending = Mending { pass, places, due: Instant::now(), mended };
        let outcome = mending.run(action, letters).await;
        // Even after a failure, so that the removals made until then reach the broker.
        let closed = mending.pass.reading.close().await;
        outcome.and(closed.map_err(Error::from)).map_err(|cause| {
            let (done, verb) = (mended.done.len(), action.participle());
            let progress = format!("{done} {verb} before that; the rest are where they were");
            Error::new(cause.kind(), format!("{cause} ({progress})"))
        })
    }

    /// Deletes all dead letters without reading them, which also works during an alarm, and returns
    /// their number. `None` if the selection is narrower, or the letters have places to free.
    pub(crate) async fn purge_unread(
        &self,
        selection: &Selection,
        observer: Observer<'_>,
    ) -> Result<Option<u64>, Error> {
        let is_all = selection.filters().is_empty() && selection.limit.is_none();
        if !is_all || self.places(&selection.queue).await?.is_some() {
            return Ok(None);
        }
        let mut reading = Pass::open(self, Among::Dead, &selection.queue, observer).await?.reading;
        let deleted = reading.purge().await?;
        reading.close().await?;
        Ok(Some(deleted.into()))
    }
}

impl Mending<'_> {
    async fn run(&mut self, action: Action, letters: Vec<String>) -> Result<(), Error> {
        // Two delayed jobs that are the same in all have one id, and are both listed.
        let (mut wanted, mut batch) = (HashMap::<_, usize>::new(), Vec::new());
        letters.into_iter().for_each(|id| *wanted.entry(id).or_default() += 1);
        while !wanted.is_empty()
            && let Some(letter) = self.pass.next().await?
        {
            match wanted.get_mut(&letter.letter) {
                Some(1) => drop(wanted.remove(&letter.letter)),
                Some(count) => *count -= 1,
                None => {
                    self.pass.reading.keep(letter).await?;
                    continue;
                }
            }
            let rate = match action {
                Action::Purge => {
                    self.delete(letter).await?;
                    continue;
                }
                Action::Replay { force: false, .. } if may_have_taken_effect(&letter) => {
                    self.mended.needs_force.push(letter.letter.clone());
                    self.pass.reading.keep(letter).await?;
                    continue;
                }
                Action::Replay { rate, .. } | Action::Run(rate) => rate,
            };
            // Where it goes depends on its place, and when it goes on the rate.
            if rate.is_some() || letter.message().own_headers.place.is_some() {
                if let Err(error) = self.make_way(std::mem::take(&mut batch), rate).await {
                    self.pass.reading.keep(letter).await?;
                    return Err(error);
                }
                self.send_back(vec![letter]).await?;
                continue;
            }
            batch.push(letter);
            if is_full_batch(&batch) {
                self.send_back(std::mem::take(&mut batch)).await?;
            }
        }
        self.mended.missing = wanted.into_keys().collect();
        self.send_back(batch).await
    }

    async fn delete(&mut self, letter: Letter) -> Result<(), Error> {
        if let Some((places, place)) = self.places.as_ref().zip(letter.message().own_headers.place)
            && let Err(error) = places.free(place).await
        {
            self.pass.reading.keep(letter).await?;
            return Err(error.into());
        }
        self.pass.reading.remove(&letter).await?;
        self.mended.done.push(letter.letter);
        Ok(())
    }

    /// Sends the letters before one that goes alone, and waits until that may go.
    async fn make_way(&mut self, before: Vec<Letter>, rate: Option<Rate>) -> Result<(), Error> {
        self.send_back(before).await?;
        let Some(rate) = rate else { return Ok(()) };
        self.pass.reading.flush().await?;
        sleep_until(self.due).await;
        // Time lost to a slow broker is not made up for in a burst.
        self.due = (self.due + rate.interval()).max(Instant::now());
        Ok(())
    }

    /// Sends letters with no place, or one alone.
    async fn send_back(&mut self, batch: Vec<Letter>) -> Result<(), Error> {
        let batch = self.keep_those_that_cannot_run(batch).await?;
        let Some(first) = batch.first() else { return Ok(()) };
        let place = self.places.as_ref().zip(first.message().own_headers.place);
        // The halt ends first, as the job may be dead again at once.
        let keeps_place = match place {
            Some((places, place)) => places.resume(place).await,
            None => Ok(first.among == Among::Delayed),
        };
        let sent = match keeps_place {
            Ok(keeps_place) => {
                let done = &mut self.mended.done;
                self.pass.reading.send_back(batch, keeps_place, done).await.map_err(Error::from)
            }
            Err(error) => {
                for letter in batch {
                    self.pass.reading.keep(letter).await?;
                }
                Err(error.into())
            }
        };
        if let Some((places, place)) = place.filter(|_| sent.is_err()) {
            let _ = places.halt(place).await;
        }
        sent
    }

    async fn keep_those_that_cannot_run(
        &mut self,
        batch: Vec<Letter>,
    ) -> Result<Vec<Letter>, Error> {
        let name = |letter: &Letter| letter.job.clone().zip(letter.id.clone()).unwrap_or_default();
        let labels = batch.iter().map(name).map(|(job, id)| job_label(&job, &id)).collect();
        let is_dead = batch.first().is_some_and(|letter| letter.among == Among::Dead);
        let cancels = if is_dead { self.cancels(labels).await } else { Vec::new() };
        let mut rest = Vec::new();
        for (at, letter) in batch.into_iter().enumerate() {
            if !letter.is_job() {
                self.mended.not_jobs += 1;
            } else if cancels.get(at).is_some_and(Option::is_some) {
                self.mended.cancelled.push(name(&letter));
            } else {
                rest.push(letter);
                continue;
            }
            self.pass.reading.keep(letter).await?;
        }
        Ok(rest)
    }

    /// Nothing if Redis cannot say: dead letters can be replayed without it.
    async fn cancels(&mut self, labels: Vec<String>) -> Vec<Option<u64>> {
        let client = self.pass.client;
        if client.config().redis.is_none() || self.mended.cancels_unknown {
            return Vec::new();
        }
        let asking = async { client.store().await.ok()?.cancel_ages(&labels).await.ok() };
        let ages = timeout(CANCELS_TIMEOUT, asking).await.ok().flatten();
        self.mended.cancels_unknown = ages.is_none();
        ages.unwrap_or_default()
    }
}
