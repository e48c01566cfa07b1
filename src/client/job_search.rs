//! Finds a job by its id, in the outboxes, the replicas and Redis, and among the delayed jobs and dead letters.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::value::RawValue;

use super::Client;
use super::job_ids::MatchingJob;
use super::letters::{ProgressCallback, Selection};
use super::outbox::UnsentJob;
use super::questions::await_answers;
use super::result::DoneJob;
use crate::broker::{Letter, LetterKind};
use crate::error::Error;
use crate::job::Progress;
use crate::store::{
    ANY_JOB, ControlChange, FanInProgress, HeldJob, ListedLock, LockKind, Question,
    QuestionSubject, Report, SavedCheckpoint, job_label, record_name,
};

/// A search lists at most this many letters of a kind, or holders of a lock. Producers can send one
/// id any number of times.
const MAX_MATCHES: u64 = 20;

/// All that is known of the jobs with one id. There can be several, such as one that is done and a
/// second copy that is dead.
#[derive(Serialize)]
pub(crate) struct JobSearchResult {
    pub job: String,
    /// The given id, without the spaces around it unless a job really has them.
    pub id: String,
    /// Where the job was found. The list is empty if it was not found.
    pub found: Vec<JobLocation>,
    /// The last checkpoint that a job with this id has saved, if that job is not done.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<FoundCheckpoint>,
    /// A description of each place that could not be searched, with the reason.
    pub unsearched: Vec<String>,
    /// For how long a job that is done is remembered.
    pub remember_ms: u64,
}

#[derive(Serialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub(crate) enum JobLocation {
    Running {
        replica: String,
        attempt: u32,
        age_ms: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        progress: Option<Progress>,
    },
    /// The job waits in a replica or, if `replica` is `None`, for its turn in an ordered queue.
    Waiting {
        replica: Option<String>,
        age_ms: Option<u64>,
        behind: Vec<BlockingJob>,
    },
    /// The job's message waits in a database's outbox.
    Unsent(UnsentJob),
    Delayed(FoundLetter),
    Dead(FoundLetter),
    Done {
        at: Option<String>,
        result: Box<RawValue>,
    },
    /// The job has replied with `then`, and this is the progress of its children.
    Parent(FanInProgress),
    Cancelled {
        age_ms: u64,
    },
}

#[derive(Serialize)]
pub(crate) struct FoundCheckpoint {
    /// When the checkpoint was saved.
    pub at: String,
    pub value: Box<RawValue>,
    /// How far the job had come by then.
    pub progress: Option<Progress>,
}

/// A dead letter or a delayed job.
#[derive(Serialize, serde::Deserialize)]
pub(crate) struct FoundLetter {
    pub letter: String,
    /// When the job died, or when it is due.
    pub at: Option<String>,
    pub reason: String,
    /// The number of attempts that the job has spent.
    pub attempts: u32,
    pub error: String,
}

/// A job that holds a key for which the searched job waits.
#[derive(Serialize)]
pub(crate) struct BlockingJob {
    pub key: String,
    pub job: String,
    pub id: String,
    /// Whether the blocking job is a dead letter of an ordered queue.
    pub halted: bool,
}

impl Client {
    /// Searches for a job. If `on_progress` is given, the search includes the outboxes, the delayed jobs and
    /// the dead letters, which takes longer. A server that is down is listed as unsearched, and is not an
    /// error.
    pub(crate) async fn find_job(
        &self,
        job: &str,
        id: &str,
        on_progress: Option<ProgressCallback<'_>>,
    ) -> Result<JobSearchResult, Error> {
        let exact = self.find_exactly(job, id, on_progress).await?;
        if id.trim() == id || !exact.found.is_empty() {
            return Ok(exact);
        }
        self.find_exactly(job, id.trim(), on_progress).await
    }

    async fn find_exactly(
        &self,
        job: &str,
        id: &str,
        on_progress: Option<ProgressCallback<'_>>,
    ) -> Result<JobSearchResult, Error> {
        // The outboxes come first, as a job may move on from there while the search is under way.
        let (mut unsent, mut unread) = (Vec::new(), Vec::new());
        let mut jobs: Vec<_> = self.candidates(job, id)?.iter().map(|it| it.job).collect();
        jobs.dedup();
        if on_progress.is_some() {
            (unsent, unread) = Box::pin(self.find_unsent(&jobs, id)).await;
        }
        let question = self.add_job_question(job, id).await;
        if let Ok(store) = self.store().await {
            // If this fails, the replicas are reported as not having answered.
            let _ = store.change_controls(ControlChange::AnnounceQuestion).await;
        }
        let mut search = self.search_with_question(job, id, question).await?;
        let Some(on_progress) = on_progress else { return Ok(search) };
        search.found.extend(unsent.into_iter().take(MAX_MATCHES as usize).map(JobLocation::Unsent));
        search.unsearched.extend(unread);
        self.search_queues(&mut search, on_progress).await?;
        Ok(search)
    }

    /// Adds the job's delayed copies and dead letters to a search.
    pub(super) async fn search_queues(
        &self,
        search: &mut JobSearchResult,
        on_progress: ProgressCallback<'_>,
    ) -> Result<(), Error> {
        let candidates = self.candidates(&search.job, &search.id)?;
        let queues: BTreeSet<_> = candidates.iter().map(|it| it.settings.queue.clone()).collect();
        for queue in queues {
            self.search_queue(queue, search, on_progress).await;
        }
        search.found.sort_by_key(JobLocation::sort_rank);
        Ok(())
    }

    async fn search_queue(
        &self,
        queue: String,
        search: &mut JobSearchResult,
        on_progress: ProgressCallback<'_>,
    ) {
        let selection = Selection {
            queue: queue.clone(),
            job: Some(search.job.clone()).filter(|job| job != ANY_JOB),
            id: Some(search.id.clone()),
            limit: Some(MAX_MATCHES),
            ..Selection::default()
        };
        for kind in [LetterKind::Delayed, LetterKind::Dead] {
            match self.find_letters(kind, &selection, on_progress).await {
                Ok(letters) => search.found.extend(letters),
                Err(error) => search.unsearched.push(format!("{}s: {error}", kind.noun())),
            }
        }
        // To read an overflow queue would take its jobs from the replicas, and return them out of their order.
        let find_unknown_queues = true;
        if search.found.is_empty()
            && let Ok(depth) = self.broker().depth(&queue, find_unknown_queues).await
            && depth.set_aside > 0
        {
            let count = depth.set_aside;
            search
                .unsearched
                .push(format!("jobs that are set aside, of which {queue:?} has {count}"));
        }
    }

    async fn find_letters(
        &self,
        kind: LetterKind,
        selection: &Selection,
        on_progress: ProgressCallback<'_>,
    ) -> Result<Vec<JobLocation>, Error> {
        let mut render = |letter: &Letter| {
            let Letter { letter_id: letter, time, reason, attempts, error, .. } = letter;
            let [letter, reason, error] = [letter, reason, error].map(String::clone);
            let found =
                FoundLetter { letter, at: time.clone(), reason, attempts: *attempts, error };
            serde_json::to_string(&found).unwrap_or_default()
        };
        let mut listing = self.list_letters(kind, selection, &mut render, on_progress).await?;
        let location =
            if kind == LetterKind::Dead { JobLocation::Dead } else { JobLocation::Delayed };
        let mut found = Vec::new();
        for index in 0..listing.entries.len() {
            // A selection also matches an id that differs only by the spaces around it.
            if listing.entries[index].has_exact_id {
                let letter = serde_json::from_str(&listing.text(index)?).map_err(Error::other)?;
                found.push(location(letter));
            }
        }
        Ok(found)
    }

    /// Asks the replicas whether they hold a job. They see the question once the controls change.
    pub(super) async fn add_job_question(&self, job: &str, id: &str) -> Result<Question, Error> {
        Ok(self.store().await?.add_question(QuestionSubject::Job(job_label(job, id))).await?)
    }

    /// Searches Redis and the replicas' answers. An error in `question` is listed as unsearched.
    pub(super) async fn search_with_question(
        &self,
        job: &str,
        id: &str,
        question: Result<Question, Error>,
    ) -> Result<JobSearchResult, Error> {
        let remembered = self.candidates(job, id)?.into_iter().map(|it| it.settings.remember());
        let mut search = JobSearchResult {
            job: job.to_owned(),
            id: id.to_owned(),
            found: Vec::new(),
            checkpoint: None,
            unsearched: Vec::new(),
            remember_ms: remembered.min().unwrap_or_default().as_millis() as u64,
        };
        if let Err(error) = self.search_replicas_and_redis(question, &mut search).await {
            search.unsearched.push(format!("running, waiting, done and cancelled jobs: {error}"));
        }
        Ok(search)
    }

    async fn search_replicas_and_redis(
        &self,
        question: Result<Question, Error>,
        search: &mut JobSearchResult,
    ) -> Result<(), Error> {
        let JobSearchResult { job, id, found, checkpoint, unsearched, .. } = search;
        let question = question?;
        let store = self.store().await?;
        let candidates = self.candidates(job, id)?;
        let answers = await_answers(store, &question).await?;
        let locks = store.list_locks().await?;
        for (report, answer) in answers {
            let held = answer.map(|answer| answer.jobs).unwrap_or_else(|| {
                let why = "it did not answer, so only its latest report was read";
                unsearched.push(format!("the replica {}: {why}", report.name()));
                candidates.iter().flat_map(|it| find_in_report(&report, it.job, &it.id)).collect()
            });
            found.extend(held.iter().map(|held| locate_held_job(held, &report, &locks)));
        }
        for candidate in &candidates {
            self.search_records(candidate, found).await?;
            *checkpoint = checkpoint.take().or(self.find_checkpoint(candidate).await?);
        }
        let cancels = store.cancel_ages(&self.cancel_labels(job, id)).await?;
        found.extend(
            cancels.into_iter().flatten().min().map(|age_ms| JobLocation::Cancelled { age_ms }),
        );
        Ok(())
    }

    async fn find_checkpoint(
        &self,
        candidate: &MatchingJob<'_>,
    ) -> Result<Option<FoundCheckpoint>, Error> {
        let names = self.config().stored_names_of(candidate.job);
        let saved = self.store().await?.latest_checkpoint(&names, &candidate.id).await?;
        Ok(saved.map(|SavedCheckpoint { saved_at, checkpoint, progress }| FoundCheckpoint {
            at: format!("{saved_at:.3}"),
            value: checkpoint,
            progress,
        }))
    }

    /// Finds a job among the places of an ordered queue, the jobs that are done, and the parents of fan-ins.
    async fn search_records(
        &self,
        &MatchingJob { job, settings, ref id }: &MatchingJob<'_>,
        found: &mut Vec<JobLocation>,
    ) -> Result<(), Error> {
        let store = self.store().await?;
        let names = self.config().stored_names_of(job);
        let mut behind = Vec::new();
        for (queue, name) in names.iter().filter(|(queue, _)| *queue == settings.queue) {
            let Some(places) = self.places(queue).await? else { break };
            for first in places.blockers(&job_label(name, id)).await? {
                let halted = first.is_halted();
                behind.push(BlockingJob { key: first.key, job: first.job, id: first.id, halted });
            }
        }
        if !behind.is_empty() {
            found.push(JobLocation::Waiting { replica: None, age_ms: None, behind });
        }
        if let Some(DoneJob { at, result }) = self.find_done_job(job, id).await? {
            let at = at.map(|at| humantime::format_rfc3339_millis(at).to_string());
            found.push(JobLocation::Done { at, result });
        }
        let mut progress = None;
        for (queue, name) in names {
            progress =
                progress.or(store.fan_in_progress(&record_name(queue, name, id, None)).await?);
        }
        found.extend(progress.map(JobLocation::Parent));
        Ok(())
    }
}

impl JobLocation {
    fn sort_rank(&self) -> u8 {
        match self {
            Self::Running { .. } => 0,
            Self::Waiting { .. } | Self::Unsent(_) => 1,
            Self::Delayed(_) => 2,
            Self::Dead(_) => 3,
            Self::Done { .. } => 4,
            Self::Parent(_) => 5,
            Self::Cancelled { .. } => 6,
        }
    }
}

/// Finds the job in the latest report of a replica that has not answered in time, perhaps because it
/// is frozen. A cancel relies on this, so as not to free the place of a job that may still be running.
fn find_in_report(report: &Report, job: &str, id: &str) -> Vec<HeldJob> {
    let mut held = Vec::new();
    for run in report.running.iter().filter(|run| run.job == job && run.id == id) {
        let (attempt, age_ms, progress) = (run.attempt, run.age_ms, run.progress.clone());
        held.push(HeldJob { is_running: true, attempt, age_ms, progress, ..HeldJob::default() });
    }
    for line in &report.lines {
        // A report has only the first jobs of each line. The lock of a key is named "lock:" and that key.
        for waiter in line.first.iter().filter(|waiter| waiter.job == job && waiter.id == id) {
            let writes = Vec::from_iter(line.lock.strip_prefix("lock:").map(str::to_owned));
            held.push(HeldJob { age_ms: waiter.age_ms, writes, ..HeldJob::default() });
        }
    }
    held
}

/// Describes a job that a replica holds. If the job waits, this also finds who holds its locks.
fn locate_held_job(held: &HeldJob, report: &Report, locks: &[ListedLock]) -> JobLocation {
    let HeldJob { attempt, age_ms, .. } = *held;
    if held.is_running {
        return JobLocation::Running {
            replica: report.name(),
            attempt,
            age_ms,
            progress: held.progress.clone(),
        };
    }
    let mut behind = Vec::new();
    for lock in locks {
        let conflicts = |mode| match lock.kind {
            LockKind::Key if mode == "write" && held.reads.contains(&lock.key) => true,
            LockKind::Key => held.writes.contains(&lock.key),
            LockKind::Limit => held.limit.as_ref() == Some(&lock.key),
            LockKind::Id => false,
        };
        let holders = lock.holders.iter().filter(|holder| conflicts(holder.mode));
        let others = holders.filter(|holder| job_label(&holder.job, &holder.id) != held.label);
        behind.extend(others.take(MAX_MATCHES as usize).map(|holder| BlockingJob {
            key: lock.key.clone(),
            job: holder.job.clone(),
            id: holder.id.clone(),
            halted: false,
        }));
    }
    JobLocation::Waiting { replica: Some(report.name()), age_ms: Some(age_ms), behind }
}
