//! Reads a queue's letters one by one, identifies the job of each, and reports the progress.

use serde::Serialize;

use crate::broker::{Letter, LetterKind, LetterSession};
use crate::client::Client;
use crate::decode;
use crate::error::Error;

/// How far a reading has come.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct ReadProgress {
    /// Whether this reading still waits for another reader to finish.
    pub waiting: bool,
    /// The number of letters that were there when the reading began.
    pub total: u64,
    pub examined: u64,
}

pub(crate) type ProgressCallback<'a> = &'a (dyn Fn(ReadProgress) + Sync);

pub(super) struct LetterReader<'a> {
    pub client: &'a Client,
    queue: &'a str,
    pub reading: LetterSession<'a>,
    pub progress: ReadProgress,
    on_progress: ProgressCallback<'a>,
}

impl<'a> LetterReader<'a> {
    pub async fn open(
        client: &'a Client,
        kind: LetterKind,
        queue: &'a str,
        on_progress: ProgressCallback<'a>,
    ) -> Result<Self, Error> {
        client.check_queue(queue)?;
        let waiting = || on_progress(ReadProgress { waiting: true, ..ReadProgress::default() });
        let reading = client.broker().read_letters(queue, kind, &waiting).await?;
        let progress = ReadProgress { total: reading.total(), ..ReadProgress::default() };
        Ok(Self { client, queue, reading, progress, on_progress })
    }

    pub async fn next(&mut self) -> Result<Option<Letter>, Error> {
        (self.on_progress)(self.progress);
        // Yield now and then, because in a daemon this task shares its thread with lease renewal.
        tokio::task::coop::consume_budget().await;
        let Some(mut letter) = self.reading.next().await? else { return Ok(None) };
        self.progress.examined += 1;
        // If no replica has written the job's name and id on the letter, they are decoded from its message.
        if !letter.is_identified() {
            // The size of the headers is only checked against a bound, which does not matter here.
            let (config, header_bytes) = (self.client.config(), 0);
            let (job, decoded) =
                decode::route_and_decode(config, self.queue, letter.message(), header_bytes);
            // A message that cannot run may still have an id. One that was made up just now names nothing.
            let id = decoded
                .map_or_else(|death| death.id, |job| (!job.has_generated_id).then_some(job.id));
            letter.job = job.map(str::to_owned).or(letter.job);
            letter.job_id = id.as_deref().map(str::to_owned).or(letter.job_id);
        }
        // The letter may have a name that is now in some job's `formerly`.
        let configured =
            letter.job.as_deref().and_then(|job| self.client.config().job_by_any_name(job));
        letter.job = configured.map(|(name, _)| name.clone()).or(letter.job);
        let task_id = |job| decode::task_id(self.client.config(), job, letter.message());
        letter.task_id = letter.job.as_deref().and_then(task_id);
        Ok(Some(letter))
    }
}
