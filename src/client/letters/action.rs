//! Replays, deletes or runs letters, given their ids.
//!
//! On an ordered queue, a replay also ends the halt of the job's place, and a deletion frees the place.

use std::collections::{HashMap, HashSet};
use std::mem::take;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout};

use super::listing::LetterListing;
use super::reader::{LetterReader, ProgressCallback};
use super::selection::Selection;
use crate::broker::{Letter, LetterKind, is_full_batch};
use crate::client::Client;
use crate::config::Rate;
use crate::error::Error;
use crate::job::DeathReason;
use crate::store::{Places, TaskLabels, job_label};

/// How long a replay waits for Redis to say which jobs are cancelled.
const CANCELS_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CANCELS_NAMED: usize = 10;
const NEEDS_FORCE_REMARK: &str = "stayed, as a job with the reason \"uncommitted\" or \"maybe_done\" may have \
                           taken effect. Delete its letter if it has, and replay it with --force if not.";

#[derive(Clone, Copy)]
pub(crate) enum LetterAction {
    /// Sends dead letters back to their queue, as attempt 1. Without `force`, the letters of jobs
    /// that may have taken effect stay.
    Replay { rate: Option<Rate>, force: bool },
    /// Deletes dead letters.
    Purge,
    /// Runs delayed jobs now.
    Run { rate: Option<Rate> },
}

impl LetterAction {
    /// The kind of letter that the action applies to.
    pub fn kind(self) -> LetterKind {
        if let Self::Run { .. } = self { LetterKind::Delayed } else { LetterKind::Dead }
    }

    /// The word that reports the action, in messages and as a field of the API's response.
    pub fn participle(self) -> &'static str {
        match self {
            Self::Replay { .. } => "replayed",
            Self::Purge => "deleted",
            Self::Run { .. } => "started",
        }
    }
}

/// The outcome of an action, whether or not it ran to its end.
#[derive(Default)]
pub(crate) struct ActionOutcome {
    /// The ids of the letters that the action has changed.
    pub done: Vec<String>,
    /// The name and id of each job that was not replayed because it is cancelled.
    pub cancelled: Vec<(String, String)>,
    /// Whether Redis failed to say which jobs are cancelled.
    pub cancels_unknown: bool,
    /// The ids of the letters that were not replayed because their jobs may have taken effect.
    pub needs_force: Vec<String>,
    /// The number of letters that were not replayed because they are no jobs. A job whose headers do not fit in its
    /// dead letter gets such a second letter, which holds only them.
    pub header_letters: u64,
    /// The ids of the letters that were no longer in the queue.
    pub missing: Vec<String>,
}

impl ActionOutcome {
    /// Returns sentences on what the operator must know besides the number of changed letters.
    pub fn remarks(&self) -> Vec<String> {
        let named = self.cancelled.iter().take(MAX_CANCELS_NAMED);
        let mut named: Vec<_> = named.map(|(job, id)| format!("{job} {id:?}")).collect();
        named.extend((self.cancelled.len() > MAX_CANCELS_NAMED).then(|| "…".to_owned()));
        let cancelled = format!(
            "stayed, as a replica would drop a job that is cancelled: {}. Undo the cancel, and \
             replay again.",
            named.join(", ")
        );
        let counts = [
            (self.cancelled.len() as u64, cancelled.as_str()),
            (self.needs_force.len() as u64, NEEDS_FORCE_REMARK),
            (self.header_letters, "stayed, as a letter with the reason \"headers\" is no job."),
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

/// An action in progress.
struct ActionRunner<'a> {
    reader: LetterReader<'a>,
    /// The queue's places, if the queue is ordered and the action is on dead letters.
    places: Option<Places>,
    /// The earliest time at which the rate allows the next job to be sent.
    next_send_at: Instant,
    outcome: &'a mut ActionOutcome,
}

impl Client {
    pub(crate) async fn apply_to_listing(
        &self,
        action: LetterAction,
        listing: &LetterListing,
        on_progress: ProgressCallback<'_>,
    ) -> Result<ActionOutcome, Error> {
        let (letter_ids, mut outcome) = (listing.letter_ids(None), ActionOutcome::default());
        self.apply_action(action, &listing.queue, letter_ids, on_progress, &mut outcome).await?;
        Ok(outcome)
    }

    /// Applies an action to the letters with these ids, and records what it does in `outcome`. No
    /// letter is lost if this fails part of the way, or if the future is dropped.
    pub(crate) async fn apply_action(
        &self,
        action: LetterAction,
        queue: &str,
        letter_ids: Vec<String>,
        on_progress: ProgressCallback<'_>,
        outcome: &mut ActionOutcome,
    ) -> Result<(), Error> {
        self.check_queue(queue)?;
        if letter_ids.is_empty() {
            return Ok(());
        }
        let places =
            if action.kind() == LetterKind::Dead { self.places(queue).await? } else { None };
        let reader = LetterReader::open(self, action.kind(), queue, on_progress).await?;
        let mut runner = ActionRunner { reader, places, next_send_at: Instant::now(), outcome };
        let result = runner.run(action, letter_ids).await;
        // Close the reading even after a failure, so that the removals so far reach the broker.
        let closed = runner.reader.reading.close().await;
        result.and(closed.map_err(Error::from)).map_err(|cause| {
            let (done, verb) = (outcome.done.len(), action.participle());
            let progress = format!("{done} {verb} before that; the rest are where they were");
            Error::new(cause.kind(), format!("{cause} ({progress})"))
        })
    }

    /// Deletes all dead letters without reading them, which also works during a broker alarm, and
    /// returns their number. Does nothing and returns `None` if the selection has a filter or a
    /// limit, or if the letters have places that must be freed.
    pub(crate) async fn try_purge_unread(
        &self,
        selection: &Selection,
        on_progress: ProgressCallback<'_>,
    ) -> Result<Option<u64>, Error> {
        let is_all = selection.describe_filters().is_empty() && selection.limit.is_none();
        if !is_all || self.places(&selection.queue).await?.is_some() {
            return Ok(None);
        }
        let LetterReader { mut reading, .. } =
            LetterReader::open(self, LetterKind::Dead, &selection.queue, on_progress).await?;
        let deleted = reading.purge().await?;
        reading.close().await?;
        Ok(Some(deleted.into()))
    }
}

impl ActionRunner<'_> {
    async fn run(&mut self, action: LetterAction, letter_ids: Vec<String>) -> Result<(), Error> {
        // Count each id, because two identical delayed jobs have the same id and are both listed.
        let mut wanted = HashMap::<_, usize>::new();
        for id in letter_ids {
            *wanted.entry(id).or_default() += 1;
        }
        let mut batch = Vec::new();
        while !wanted.is_empty()
            && let Some(letter) = self.reader.next().await?
        {
            match wanted.get_mut(&letter.letter_id) {
                Some(1) => drop(wanted.remove(&letter.letter_id)),
                Some(count) => *count -= 1,
                None => {
                    self.reader.reading.keep(letter).await?;
                    continue;
                }
            }
            let rate = match action {
                LetterAction::Purge => {
                    self.delete(letter).await?;
                    continue;
                }
                LetterAction::Replay { force: false, .. } if may_have_taken_effect(&letter) => {
                    self.outcome.needs_force.push(letter.letter_id.clone());
                    self.reader.reading.keep(letter).await?;
                    continue;
                }
                LetterAction::Replay { rate, .. } | LetterAction::Run { rate } => rate,
            };
            // Send a letter alone if it has a place, which decides where it goes, or if a rate
            // decides when it goes.
            if rate.is_some() || letter.message().own_headers.place.is_some() {
                if let Err(error) = self.send_batch_and_wait(take(&mut batch), rate).await {
                    self.reader.reading.keep(letter).await?;
                    return Err(error);
                }
                self.send_back(vec![letter]).await?;
                continue;
            }
            batch.push(letter);
            if is_full_batch(&batch) {
                self.send_back(take(&mut batch)).await?;
            }
        }
        self.outcome.missing = wanted.into_keys().collect();
        self.send_back(batch).await
    }

    async fn delete(&mut self, letter: Letter) -> Result<(), Error> {
        if let Some((places, place)) = self.places.as_ref().zip(letter.message().own_headers.place)
            && let Err(error) = places.free(place).await
        {
            self.reader.reading.keep(letter).await?;
            return Err(error.into());
        }
        self.reader.reading.remove(&letter).await?;
        self.outcome.done.push(letter.letter_id);
        Ok(())
    }

    /// Prepares for a letter that is sent alone: sends the batch before it, and waits for the rate.
    async fn send_batch_and_wait(
        &mut self,
        batch: Vec<Letter>,
        rate: Option<Rate>,
    ) -> Result<(), Error> {
        self.send_back(batch).await?;
        let Some(rate) = rate else { return Ok(()) };
        // A kept letter may have to be replaced with a copy, as when reading has brought it near the queue's
        // delivery limit. Those copies are published before the wait.
        self.reader.reading.flush().await?;
        sleep_until(self.next_send_at).await;
        // If the broker was slow, do not make up for the lost time with a burst.
        self.next_send_at = (self.next_send_at + rate.interval()).max(Instant::now());
        Ok(())
    }

    /// Publishes the letters' jobs and removes the letters. The batch must be either a single
    /// letter, or letters that have no place.
    async fn send_back(&mut self, batch: Vec<Letter>) -> Result<(), Error> {
        let batch = self.filter_runnable(batch).await?;
        let Some(first) = batch.first() else { return Ok(()) };
        let place = self.places.as_ref().zip(first.message().own_headers.place);
        // End the halt before publishing, because the job may die and halt its keys again at once.
        // `resume` ends it, and says whether the job still has its place and its turn.
        let keeps_place = match place {
            Some((places, place)) => places.resume(place).await,
            // A delayed job keeps any place that it has, and has no halt to end.
            None => Ok(first.kind == LetterKind::Delayed),
        };
        let sent = match keeps_place {
            Ok(keeps_place) => {
                let done = &mut self.outcome.done;
                self.reader.reading.send_back(batch, keeps_place, done).await.map_err(Error::from)
            }
            Err(error) => {
                for letter in batch {
                    self.reader.reading.keep(letter).await?;
                }
                Err(error.into())
            }
        };
        if let Some((places, place)) = place.filter(|_| sent.is_err()) {
            let _ = places.halt(place).await;
        }
        sent
    }

    /// Returns the letters whose jobs can run. The others stay in the queue, and are noted in the
    /// outcome.
    async fn filter_runnable(&mut self, batch: Vec<Letter>) -> Result<Vec<Letter>, Error> {
        let job_and_id =
            |letter: &Letter| letter.job.clone().zip(letter.job_id.clone()).unwrap_or_default();
        let is_dead = batch.first().is_some_and(|letter| letter.kind == LetterKind::Dead);
        let labels_of = |letter: &Letter| {
            let (job, id) = job_and_id(letter);
            let of_task = letter.task_id.iter().flat_map(|id| TaskLabels::new(&job, id).into_all());
            of_task.chain([job_label(&job, &id)]).collect::<Vec<_>>()
        };
        let labels = batch.iter().filter(|_| is_dead).flat_map(labels_of).collect();
        let cancelled = self.cancelled_among(labels).await;
        let mut runnable = Vec::new();
        for letter in batch {
            if !letter.is_job() {
                self.outcome.header_letters += 1;
            } else if labels_of(&letter).iter().any(|label| cancelled.contains(label)) {
                self.outcome.cancelled.push(job_and_id(&letter));
            } else {
                runnable.push(letter);
                continue;
            }
            self.reader.reading.keep(letter).await?;
        }
        Ok(runnable)
    }

    /// Returns the labels that are cancelled. It returns none if Redis cannot answer, because dead letters can be
    /// replayed without Redis.
    async fn cancelled_among(&mut self, labels: Vec<String>) -> HashSet<String> {
        let client = self.reader.client;
        if labels.is_empty() || client.config().redis.is_none() || self.outcome.cancels_unknown {
            return HashSet::new();
        }
        let lookup = async { client.store().await.ok()?.cancel_ages(&labels).await.ok() };
        let ages = timeout(CANCELS_TIMEOUT, lookup).await.ok().flatten();
        self.outcome.cancels_unknown = ages.is_none();
        let with_ages = labels.into_iter().zip(ages.unwrap_or_default());
        with_ages.filter_map(|(label, age)| age.and(Some(label))).collect()
    }
}
