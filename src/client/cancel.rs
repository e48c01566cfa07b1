//! Cancels a job or undoes a cancel, and describes the effect to the operator.

use serde::Serialize;

use super::Client;
use super::job_search::{JobLocation, JobSearchResult};
use crate::error::Error;
use crate::job::MAX_MESSAGE_ID_LENGTH;
use crate::store::{CANCEL_LIFE, ControlAnswer, ControlChange, MAX_CANCELS, PlaceSet, job_label};

/// The outcome of a cancel, or of undoing one.
#[derive(Serialize)]
pub(crate) struct CancelOutcome {
    /// False if the job was already cancelled, or for an undo if it was not cancelled.
    changed: bool,
    /// The id that was acted on, which may be the given id without its surrounding spaces.
    id: String,
    /// Where the job was: `running`, `waiting`, `halted`, `done` or `not seen`.
    #[serde(skip_serializing_if = "Option::is_none")]
    was: Option<&'static str>,
    /// The whole outcome in sentences, for the operator.
    pub message: String,
}

impl Client {
    /// Cancels a job. Spaces around the id are ignored, unless a job that has them is found.
    pub(crate) async fn cancel(&self, job: &str, id: &str) -> Result<CancelOutcome, Error> {
        // The search returns the id under which it has found the job. `None` asks for no reports of progress.
        let id =
            if id.trim() == id { id.to_owned() } else { self.find_job(job, id, None).await?.id };
        self.check_id(job, &id)?;
        let store = self.store().await?;
        let mut stored = Ok(ControlAnswer::AlreadySo);
        let send_cancel =
            async { stored = store.change_controls(ControlChange::Cancel { job, id: &id }).await };
        // The search asks the replicas whether they hold the job, by storing that question in Redis. Replicas look
        // for questions when a control is sent, so the search then runs `send_cancel`.
        let search = self.find_after_control(job, &id, send_cancel).await?;
        let changed = match stored? {
            ControlAnswer::TooManyCancels => {
                return Err(Error::other(format!(
                    "{MAX_CANCELS} cancels stand already, which is the most; `status` lists the \
                     latest, and `cancel --undo` takes one back"
                )));
            }
            stored => stored == ControlAnswer::Changed,
        };
        let (was, sentence) = describe_cancel(&search, self.free_places(&search).await?);
        let days = CANCEL_LIFE.as_secs() / (24 * 3600);
        let mut message = format!(
            "{job} {id:?} {sentence} For {days} days a job with this id is dropped when it arrives."
        );
        for part in &search.unsearched {
            message += &format!(" Not searched: {part}.");
        }
        Ok(CancelOutcome { changed, id, was: Some(was), message })
    }

    /// Frees a cancelled job's places in an ordered queue, so that the jobs behind it can run.
    /// Returns the set that a place was freed from, if any.
    async fn free_places(&self, search: &JobSearchResult) -> Result<Option<PlaceSet>, Error> {
        let queue = &self.job_config(&search.job)?.queue;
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
        // `Turns` has the places that have their turn, and `Halted` those that dead letters keep.
        let sets: &[_] =
            if is_held { &[PlaceSet::Halted] } else { &[PlaceSet::Turns, PlaceSet::Halted] };
        // A place may be stored under the job's name, or under a former one.
        let names = self.config().stored_names_of(&search.job);
        let mut freed = None;
        for &set in sets {
            for (_, name) in names.iter().filter(|(name_queue, _)| name_queue == queue) {
                if places.give_up(&job_label(name, &search.id), set).await? > 0 {
                    freed = Some(set);
                }
            }
        }
        Ok(freed)
    }

    pub(crate) async fn undo_cancel(
        &self,
        job: &str,
        given_id: &str,
    ) -> Result<CancelOutcome, Error> {
        self.check_id(job, given_id)?;
        for id in [given_id, given_id.trim()] {
            if self.store().await?.change_controls(ControlChange::Uncancel { job, id }).await?
                == ControlAnswer::Changed
            {
                let message = format!("{job} {id:?} may run again.");
                return Ok(CancelOutcome { changed: true, id: id.to_owned(), was: None, message });
            }
        }
        let message = format!("{job} {given_id:?} was not cancelled.");
        Ok(CancelOutcome { changed: false, id: given_id.to_owned(), was: None, message })
    }

    fn check_id(&self, job: &str, id: &str) -> Result<(), Error> {
        self.job_config(job)?;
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
    // The locations are sorted with `Running` first and `Done` late, so in reverse "done" outranks the others.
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
        _ => None,
    });
    let halted = "had halted its keys, which are free now; its dead letter stays.";
    let unseen = "was not stopped: no replica has it, and it is not remembered as done. It may be \
                  queued, delayed or dead, or the id may be wrong.";
    let (was, sentence) = match freed {
        Some(PlaceSet::Halted) => ("halted", halted),
        Some(PlaceSet::Turns) => {
            ("waiting", "was queued or delayed, and will not run; its keys are free now.")
        }
        None => ("not seen", unseen),
    };
    found.unwrap_or((was, sentence.to_owned()))
}
