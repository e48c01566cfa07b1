//! Finding and mending dead letters and delayed jobs, for the commands and the console alike.
//!
//! A [`Selection`] is read into a [`Listing`], which has the ids of its letters. An action is given
//! ids and nothing else, so it changes only letters that were listed, and each of them once.

mod listing;
mod mending;
mod selection;
mod shown;

use serde::Serialize;

use super::Client;
use crate::broker::{Among, Letter, Reading};
use crate::decode;
use crate::error::Error;
pub(crate) use listing::Listing;
pub(crate) use mending::{Action, Mended};
pub(crate) use selection::Selection;
pub(crate) use shown::{Body, LetterSummary};

/// How far a reading has come.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Progress {
    /// Another reader has the letters.
    pub waiting: bool,
    /// Letters that were there when it began.
    pub total: u64,
    pub examined: u64,
}

/// Is told of each step of a reading.
pub(crate) type Observer<'a> = &'a (dyn Fn(Progress) + Sync);

/// A reading whose letters have their id, and their job by its present name.
struct Pass<'a> {
    client: &'a Client,
    queue: &'a str,
    reading: Reading<'a>,
    progress: Progress,
    observer: Observer<'a>,
}

impl<'a> Pass<'a> {
    async fn open(
        client: &'a Client,
        among: Among,
        queue: &'a str,
        observer: Observer<'a>,
    ) -> Result<Self, Error> {
        client.check_queue(queue)?;
        let waiting = || observer(Progress { waiting: true, ..Progress::default() });
        let reading = client.broker().read(queue, among, &waiting).await?;
        let progress = Progress { total: reading.total(), ..Progress::default() };
        Ok(Self { client, queue, reading, progress, observer })
    }

    async fn next(&mut self) -> Result<Option<Letter>, Error> {
        (self.observer)(self.progress);
        // In a daemon, this shares its thread with the renewal of leases.
        tokio::task::coop::consume_budget().await;
        let Some(mut letter) = self.reading.next().await? else { return Ok(None) };
        self.progress.examined += 1;
        if !letter.is_identified() {
            let (job, decoded) =
                decode::identify(self.client.config(), self.queue, letter.message(), 0);
            let id = decoded.map_or_else(|death| death.id, |it| (!it.anonymous).then_some(it.id));
            letter.job = job.map(str::to_owned).or(letter.job);
            letter.id = id.as_deref().map(str::to_owned).or(letter.id);
        }
        let called = letter.job.as_deref().and_then(|job| self.client.config().job_called(job));
        letter.job = called.map(|(name, _)| name.clone()).or(letter.job);
        Ok(Some(letter))
    }
}
