//! Cancelling a job, and saying what that has done.

use serde::Serialize;

use super::Client;
use super::whereabouts::{Sighting, Whereabouts};
use crate::error::Error;
use crate::job::MAX_MESSAGE_ID;
use crate::store::{CANCEL_LIFE, MAX_CANCELS, Order, Ordered, PlaceSet, job_label};

/// What came of a cancel, or of taking one back.
#[derive(Serialize)]
pub(crate) struct Cancelled {
    /// False if it was so already.
    changed: bool,
    /// The id that was taken to be meant.
    id: String,
    /// Where the job was: `running`, `waiting`, `halted`, `done` or `not seen`.
    #[serde(skip_serializing_if = "Option::is_none")]
    was: Option<&'static str>,
    /// All of it, for people.
    pub message: String,
}

impl Client {
    /// Spaces around the id count only if a job that has them is found.
    pub(crate) async fn cancel(&self, job: &str, id: &str) -> Result<Cancelled, Error> {
        let id =
            if id.trim() == id { id.to_owned() } else { self.find_job(job, id, None).await?.id };
        self.check_id(job, &id)?;
        let (store, mut ordered) = (self.store().await?, Ok(Ordered::AlreadySo));
        let order = async { ordered = store.order(Order::Cancel { job, id: &id }).await };
        let seen = self.find_after(job, &id, order).await?;
        let changed = match ordered? {
            Ordered::TooManyCancels => {
                return Err(Error::other(format!(
                    "{MAX_CANCELS} cancels stand already, which is the most; `status` lists the \
                     latest, and `cancel --undo` takes one back"
                )));
            }
            ordered => ordered == Ordered::Changed,
        };
        let (was, what) = outcome(&seen, self.give_up_places(&seen).await?);
        let days = CANCEL_LIFE.as_secs() / (24 * 3600);
        let mut message = format!(
            "{job} {id:?} {what} For {days} days a job with this id is dropped when it arrives."
        );
        seen.unsearched.iter().for_each(|part| message += &format!(" Not searched: {part}."));
        Ok(Cancelled { changed, id, was: Some(was), message })
    }

    /// Frees the keys that a cancelled job of an ordered queue holds back, and says how it held them.
    async fn give_up_places(&self, seen: &Whereabouts) -> Result<Option<PlaceSet>, Error> {
        let queue = &self.job_config(&seen.job)?.queue;
        let Some(places) = self.places(queue).await? else { return Ok(None) };
        // A replica frees the place of a job that it holds, once that has stopped or has sent its messages.
        let is_held = seen.found.iter().any(|sighting| {
            matches!(
                sighting,
                Sighting::Running { .. }
                    | Sighting::Waiting { replica: Some(_), .. }
                    | Sighting::Done { .. }
            )
        });
        let (names, mut freed) = (self.config().names_of(&seen.job), None);
        for set in
            [(!is_held).then_some(PlaceSet::Turns), Some(PlaceSet::Halted)].into_iter().flatten()
        {
            for (_, name) in names.iter().filter(|(its_queue, _)| its_queue == queue) {
                if places.give_up(&job_label(name, &seen.id), set).await? > 0 {
                    freed = Some(set);
                }
            }
        }
        Ok(freed)
    }

    pub(crate) async fn undo_cancel(&self, job: &str, given: &str) -> Result<Cancelled, Error> {
        self.check_id(job, given)?;
        for id in [given, given.trim()] {
            if self.store().await?.order(Order::Uncancel { job, id }).await? == Ordered::Changed {
                let message = format!("{job} {id:?} may run again.");
                return Ok(Cancelled { changed: true, id: id.to_owned(), was: None, message });
            }
        }
        let message = format!("{job} {given:?} was not cancelled.");
        Ok(Cancelled { changed: false, id: given.to_owned(), was: None, message })
    }

    fn check_id(&self, job: &str, id: &str) -> Result<(), Error> {
        self.job_config(job)?;
        let longest = self.config().bounds.key_length.0.max(MAX_MESSAGE_ID);
        if !(1..=longest).contains(&id.len()) {
            return Err(Error::invalid(format!("a job's id has from 1 to {longest} bytes")));
        }
        Ok(())
    }
}

/// The record is read after the cancel, which every later commit obeys. So "done" is final.
fn outcome(seen: &Whereabouts, freed: Option<PlaceSet>) -> (&'static str, String) {
    let found = seen.found.iter().rev().find_map(|sighting| match sighting {
        Sighting::Done { at, .. } => {
            let at = at.as_ref().map(|at| format!(" at {at}")).unwrap_or_default();
            Some(("done", format!("was already done{at}, and stays done.")))
        }
        Sighting::Running { replica, .. } => {
            Some(("running", format!("was running on {replica}, and is being stopped.")))
        }
        Sighting::Waiting { .. } => Some(("waiting", "was waiting, and will not run.".to_owned())),
        _ => None,
    });
    let halted = "had halted its keys, which are free now; its dead letter stays.";
    let unseen = "was not stopped: no replica has it, and it is not remembered as done. It may be \
                  queued, delayed or dead, or the id may be wrong.";
    let (was, what) = match freed {
        Some(PlaceSet::Halted) => ("halted", halted),
        Some(PlaceSet::Turns) => {
            ("waiting", "was queued or delayed, and will not run; its keys are free now.")
        }
        None => ("not seen", unseen),
    };
    found.unwrap_or((was, what.to_owned()))
}
