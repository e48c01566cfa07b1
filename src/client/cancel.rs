//! Cancels a job or undoes a cancel, and describes the effect to the operator.

use serde::{Deserialize, Serialize};

use super::Client;
use super::job_ids::{MatchingJob, describe_job};
use super::job_search::{JobLocation, JobSearchResult};
use super::letters::ProgressCallback;
use crate::error::Error;
use crate::job::MAX_MESSAGE_ID_LENGTH;
use crate::store::{CANCEL_LIFE, ControlAnswer, ControlChange, MAX_CANCELS, PlaceSet, job_label};

#[derive(Deserialize, Serialize, clap::Args)]
#[serde(deny_unknown_fields)]
pub(crate) struct CancelRequest {
    /// The job's name in the config, or just the id of a Celery or Dramatiq task
    job: String,
    /// The job's id, as `enqueue` and `status` print it, or its task's id
    #[arg(allow_hyphen_values = true)]
    id: Option<String>,
    /// Let jobs with this id run again; one that was already dropped does not come back
    #[arg(long)]
    #[serde(default)]
    undo: bool,
}

/// The outcome of a cancel, or of undoing one.
#[derive(Serialize)]
pub(crate) struct CancelOutcome {
    /// False if the job was already cancelled, or for an undo if it was not cancelled.
    changed: bool,
    /// The id that was acted on, which may be the given id without its surrounding spaces.
    id: String,
    /// Where the job was: `running`, `waiting`, `halted`, `delayed`, `dead`, `done` or `not seen`.
    #[serde(skip_serializing_if = "Option::is_none")]
    was: Option<&'static str>,
    /// The whole outcome in sentences, for the operator.
    pub message: String,
}

impl Client {
    /// With `on_progress`, a task that no replica has is also looked for among the delayed jobs and dead letters.
    pub(crate) async fn cancel_or_undo(
        &self,
        request: &CancelRequest,
        on_progress: Option<ProgressCallback<'_>>,
    ) -> Result<CancelOutcome, Error> {
        let (job, id) = self.job_and_id(&request.job, request.id.as_deref())?;
        if request.undo {
            self.undo_cancel(job, id).await
        } else {
            self.cancel(job, id, on_progress).await
        }
    }

    /// Cancels a job. Spaces around the id are ignored, unless a job that has them is found.
    async fn cancel(
        &self,
        job: &str,
        id: &str,
        on_progress: Option<ProgressCallback<'_>>,
    ) -> Result<CancelOutcome, Error> {
        let mut id = id.to_owned();
        if id.trim() != id {
            let on_progress = None;
            id = self.find_job(job, &id, on_progress).await?.id;
        }
        self.check_id(job, &id)?;
        let store = self.store().await?;
        // The cancel announces the question, as any change of the controls does.
        let question = self.add_job_question(job, &id).await;
        let labels = &[job_label(job, &id)];
        let stored = store.change_controls(ControlChange::Cancel { labels }).await;
        let mut search = self.search_with_question(job, &id, question).await?;
        let changed = match stored? {
            ControlAnswer::TooManyCancels => {
                return Err(Error::other(format!(
                    "{MAX_CANCELS} cancels stand already, which is the most; `status` lists the \
                     latest, and `cancel --undo` takes one back"
                )));
            }
            stored => stored == ControlAnswer::Changed,
        };
        let (candidates, mut freed) = (self.candidates(job, &id)?, None);
        for candidate in &candidates {
            freed = self.free_places(candidate, &search).await?.or(freed);
        }
        // Most tasks that are cancelled wait for their time, and the operator must be able to tell one from a wrong id.
        let is_task = candidates.iter().any(|it| it.settings.task_format.is_some());
        let is_unseen = search.found.iter().all(|it| matches!(it, JobLocation::Cancelled { .. }));
        if let Some(on_progress) = on_progress.filter(|_| is_task && is_unseen && freed.is_none()) {
            self.search_queues(&mut search, on_progress).await?;
        }
        let (was, sentence) = describe_cancel(&search, freed);
        let days = CANCEL_LIFE.as_secs() / (24 * 3600);
        let mut message = format!(
            "{} {sentence} For {days} days a job with this id is dropped when it arrives.",
            describe_job(job, &id)
        );
        for part in &search.unsearched {
            message += &format!(" Not searched: {part}.");
        }
        Ok(CancelOutcome { changed, id, was: Some(was), message })
    }

    /// Frees a cancelled job's places in an ordered queue, so that the jobs behind it can run.
    /// Returns the set that a place was freed from, if any.
    async fn free_places(
        &self,
        candidate: &MatchingJob<'_>,
        search: &JobSearchResult,
    ) -> Result<Option<PlaceSet>, Error> {
        let queue = &candidate.settings.queue;
        let Some(places) = self.places(queue).await? else { return Ok(None) };
        // If a replica holds the job, that replica frees the place itself, once the job has stopped
        // or its messages are published.
        let is_held = search.found.iter().any(|location| {
            matches!(
                location,
                JobLocation::Running { .. }
                    | JobLocation::Waiting { replica: Some(_), .. }
                    | JobLocation::Done { .. }
            )
        });
        let sets: &[_] =
            if is_held { &[PlaceSet::Halted] } else { &[PlaceSet::Turns, PlaceSet::Halted] };
        let names = self.config().stored_names_of(candidate.job);
        let mut freed = None;
        for &set in sets {
            for (_, name) in names.iter().filter(|(name_queue, _)| name_queue == queue) {
                if places.give_up(&job_label(name, &candidate.id), set).await? > 0 {
                    freed = Some(set);
                }
            }
        }
        Ok(freed)
    }

    async fn undo_cancel(&self, job: &str, given_id: &str) -> Result<CancelOutcome, Error> {
        self.check_id(job, given_id)?;
        for id in [given_id, given_id.trim()] {
            let undo = ControlChange::Uncancel { labels: &self.cancel_labels(job, id) };
            if self.store().await?.change_controls(undo).await? == ControlAnswer::Changed {
                let message = format!("{} may run again.", describe_job(job, id));
                return Ok(CancelOutcome { changed: true, id: id.to_owned(), was: None, message });
            }
        }
        let message = format!("{} was not cancelled.", describe_job(job, given_id));
        Ok(CancelOutcome { changed: false, id: given_id.to_owned(), was: None, message })
    }

    fn check_id(&self, job: &str, id: &str) -> Result<(), Error> {
        self.candidates(job, id)?;
        // An id comes from a template, which has a key's bound, or else from the message's own id.
        let max_length = self.config().bounds.key_length.0.max(MAX_MESSAGE_ID_LENGTH);
        if !(1..=max_length).contains(&id.len()) {
            return Err(Error::invalid(format!("a job's id has from 1 to {max_length} bytes")));
        }
        Ok(())
    }
}

/// Returns where the job was, and a sentence on what the cancel did to it. The job's record was
/// read after the cancel, and the cancel prevents any later commit, so "done" is final.
fn describe_cancel(search: &JobSearchResult, freed: Option<PlaceSet>) -> (&'static str, String) {
    // A search finds `Done` after `Running` and `Waiting`, so in reverse "done" outranks them.
    let found = search.found.iter().rev().find_map(|location| match location {
        JobLocation::Done { at, .. } => {
            let at = at.as_ref().map(|at| format!(" at {at}")).unwrap_or_default();
            Some(("done", format!("was already done{at}, and stays done.")))
        }
        JobLocation::Running { replica, .. } => {
            Some(("running", format!("was running on {replica}, and is being stopped.")))
        }
        JobLocation::Waiting { .. } => {
            Some(("waiting", "was waiting, and will not run.".to_owned()))
        }
        JobLocation::Delayed(_) => Some(("delayed", "was delayed, and will not run.".to_owned())),
        JobLocation::Dead(_) => Some(("dead", "was a dead letter, and stays one.".to_owned())),
        _ => None,
    });
    let halted = "had halted its keys, which are free now; its dead letter stays.";
    let queued = "was queued or delayed, and will not run; its keys are free now.";
    let unseen = "was not stopped: no replica has it, and it is not remembered as done. It may be \
                  queued, delayed or dead, or the id may be wrong.";
    let (was, sentence) = match freed {
        Some(PlaceSet::Halted) => ("halted", halted),
        Some(PlaceSet::Turns) => ("waiting", queued),
        None => ("not seen", unseen),
    };
    found.unwrap_or((was, sentence.to_owned()))
}
