//! Finding a job by its id, wherever it is.

use std::collections::HashMap;
use std::time::Duration;

use serde::Serialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep};

use super::Client;
use super::enqueue::Remembered;
use super::letters::{Observer, Selection};
use crate::broker::{Among, Letter};
use crate::error::Error;
use crate::store::{
    Answer, HeldJob, ListedLock, LockKind, Order, Progress, Question, Report, Store, Subject,
    job_label, record_name,
};

/// A replica looks for questions twice a second.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const ANSWER_POLL: Duration = Duration::from_millis(50);
/// Producers can send one id any number of times.
const MAX_COPIES: u64 = 20;

/// All that is known of the jobs with one id. There can be several: one done, and a copy dead.
#[derive(Serialize)]
pub(crate) struct Whereabouts {
    pub job: String,
    /// Without the spaces around it, unless the job has them.
    pub id: String,
    /// In the order of the variants. Empty if it was not seen.
    pub found: Vec<Sighting>,
    /// Where we could not look, in sentences.
    pub unsearched: Vec<String>,
    /// For how long a job that is done is remembered.
    pub remember_ms: u64,
}

#[derive(Serialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub(crate) enum Sighting {
    Running {
        replica: String,
        attempt: u32,
        age_ms: u64,
    },
    /// In a replica, or with no `replica` for its turn in an ordered queue.
    Waiting {
        replica: Option<String>,
        age_ms: Option<u64>,
        behind: Vec<Blocker>,
    },
    Delayed(Lying),
    Dead(Lying),
    Done {
        at: Option<String>,
        result: Box<RawValue>,
    },
    /// It has replied with `then`.
    Parent(Progress),
    Cancelled {
        age_ms: u64,
    },
}

/// A dead letter or a delayed job.
#[derive(Serialize, serde::Deserialize)]
pub(crate) struct Lying {
    pub letter: String,
    /// When it died, or is due.
    pub at: Option<String>,
    pub reason: String,
    /// Those that it has spent.
    pub attempts: u32,
    pub error: String,
}

/// A job that holds a key which another waits for.
#[derive(Serialize)]
pub(crate) struct Blocker {
    pub key: String,
    pub job: String,
    pub id: String,
    /// It is a dead letter of an ordered queue.
    pub halted: bool,
}

impl Client {
    /// With an `observer` it also reads the delayed jobs and the dead letters, which takes longer.
    /// A server that is down only leaves its part unsearched.
    pub(crate) async fn find_job(
        &self,
        job: &str,
        id: &str,
        observer: Option<Observer<'_>>,
    ) -> Result<Whereabouts, Error> {
        let exact = self.find_exactly(job, id, observer).await?;
        if id.trim() == id || !exact.found.is_empty() {
            return Ok(exact);
        }
        self.find_exactly(job, id.trim(), observer).await
    }

    async fn find_exactly(
        &self,
        job: &str,
        id: &str,
        observer: Option<Observer<'_>>,
    ) -> Result<Whereabouts, Error> {
        let order = async {
            if let Ok(store) = self.store().await {
                // If this fails, the replicas are reported as not having answered.
                let _ = store.order(Order::Answer).await;
            }
        };
        let mut seen = self.find_after(job, id, order).await?;
        let Some(observer) = observer else { return Ok(seen) };
        let queue = self.job_config(job)?.queue.clone();
        let (job, id, limit) = (Some(job.to_owned()), Some(id.to_owned()), Some(MAX_COPIES));
        let selection = Selection { queue, job, id, limit, ..Selection::default() };
        for among in [Among::Delayed, Among::Dead] {
            match self.find_letters(among, &selection, observer).await {
                Ok(letters) => seen.found.extend(letters),
                Err(error) => seen.unsearched.push(format!("{}s: {error}", among.noun())),
            }
        }
        seen.found.sort_by_key(Sighting::stage);
        Ok(seen)
    }

    async fn find_letters(
        &self,
        among: Among,
        selection: &Selection,
        observer: Observer<'_>,
    ) -> Result<Vec<Sighting>, Error> {
        let mut render = |letter: &Letter| {
            let Letter { letter, time, reason, attempts, error, .. } = letter;
            let [letter, reason, error] = [letter, reason, error].map(String::clone);
            let lying = Lying { letter, at: time.clone(), reason, attempts: *attempts, error };
            serde_json::to_string(&lying).unwrap_or_default()
        };
        let mut listing = self.list_letters(among, selection, &mut render, observer).await?;
        let exact: Vec<_> =
            (0..listing.entries.len()).filter(|&at| listing.entries[at].has_exact_id).collect();
        let sighting = if among == Among::Dead { Sighting::Dead } else { Sighting::Delayed };
        let read =
            |at| serde_json::from_str(&listing.text(at)?).map(sighting).map_err(Error::other);
        exact.into_iter().map(read).collect()
    }

    /// What Redis and the replicas know of a job as they hear of an order, which `order` gives.
    pub(super) async fn find_after(
        &self,
        job: &str,
        id: &str,
        order: impl Future<Output = ()>,
    ) -> Result<Whereabouts, Error> {
        let mut seen = Whereabouts {
            job: job.to_owned(),
            id: id.to_owned(),
            found: Vec::new(),
            unsearched: Vec::new(),
            remember_ms: self.job_config(job)?.remember().as_millis() as u64,
        };
        let subject = Subject::Job(job_label(job, id));
        let question =
            async { Ok::<_, Error>(self.store().await?.post_question(subject).await?) }.await;
        order.await;
        if let Err(error) = async { self.search_fleet(&question?, &mut seen).await }.await {
            seen.unsearched.push(format!("running, waiting, done and cancelled jobs: {error}"));
        }
        Ok(seen)
    }

    async fn search_fleet(&self, question: &Question, seen: &mut Whereabouts) -> Result<(), Error> {
        let (store, job, id) = (self.store().await?, seen.job.clone(), seen.id.clone());
        let (label, settings) = (job_label(&job, &id), self.job_config(&job)?);
        let (reports, mut answers) = await_answers(store, question).await?;
        let locks = store.list_locks().await?;
        for report in reports {
            let held = answers.remove(&report.id).map(|answer| answer.jobs).unwrap_or_else(|| {
                let most = "it did not answer, so only its latest report was read";
                seen.unsearched.push(format!("the replica {}: {most}", report.name()));
                as_reported(&report, &job, &id)
            });
            seen.found.extend(held.iter().map(|held| sighting(held, &report, &locks, &label)));
        }
        let names = self.config().names_of(&job);
        let mut behind = Vec::new();
        for (queue, name) in names.iter().filter(|(queue, _)| *queue == settings.queue) {
            let Some(places) = self.places(queue).await? else { break };
            let heads = places.blockers(&job_label(name, &id)).await?.into_iter();
            behind.extend(heads.map(|it| Blocker {
                halted: it.is_halted(),
                key: it.key,
                job: it.job,
                id: it.id,
            }));
        }
        if !behind.is_empty() {
            seen.found.push(Sighting::Waiting { replica: None, age_ms: None, behind });
        }
        if let Some(Remembered { at, result }) = self.remembered(&job, &id).await? {
            let at = at.map(|at| humantime::format_rfc3339_millis(at).to_string());
            seen.found.push(Sighting::Done { at, result });
        }
        let mut progress = None;
        for (queue, name) in names {
            progress =
                progress.or(store.fan_in_progress(&record_name(queue, name, &id, None)).await?);
        }
        seen.found.extend(progress.map(Sighting::Parent));
        let cancel = store.cancel_ages(&[label]).await?.pop().flatten();
        seen.found.extend(cancel.map(|age_ms| Sighting::Cancelled { age_ms }));
        Ok(())
    }
}

impl Sighting {
    fn stage(&self) -> u8 {
        match self {
            Self::Running { .. } => 0,
            Self::Waiting { .. } => 1,
            Self::Delayed(_) => 2,
            Self::Dead(_) => 3,
            Self::Done { .. } => 4,
            Self::Parent(_) => 5,
            Self::Cancelled { .. } => 6,
        }
    }
}

/// The live replicas, and by session the answers of those that gave one in time.
pub(super) async fn await_answers(
    store: &Store,
    question: &Question,
) -> Result<(Vec<Report>, HashMap<String, Answer>), Error> {
    let (reports, deadline) = (store.reports().await?, Instant::now() + ANSWER_TIMEOUT);
    loop {
        let answers = store.answers(question).await?;
        let is_awaited = |report: &Report| !answers.contains_key(&report.id);
        if !reports.iter().any(is_awaited) || Instant::now() >= deadline {
            return Ok((reports, answers));
        }
        sleep(ANSWER_POLL).await;
    }
}

fn as_reported(report: &Report, job: &str, id: &str) -> Vec<HeldJob> {
    let running = report.running.iter().filter(|run| run.job == job && run.id == id);
    let running = running.map(|run| HeldJob {
        is_running: true,
        attempt: run.attempt,
        age_ms: run.age_ms,
        ..HeldJob::default()
    });
    let lines = report.lines.iter().flat_map(|line| line.first.iter().map(move |it| (line, it)));
    let waiting = lines.filter(|(_, it)| it.job == job && it.id == id).map(|(line, waiter)| {
        let writes = Vec::from_iter(line.lock.strip_prefix("lock:").map(str::to_owned));
        HeldJob { age_ms: waiter.age_ms, writes, ..HeldJob::default() }
    });
    running.chain(waiting).collect()
}

fn sighting(held: &HeldJob, report: &Report, locks: &[ListedLock], label: &str) -> Sighting {
    let HeldJob { attempt, age_ms, .. } = *held;
    if held.is_running {
        return Sighting::Running { replica: report.name(), attempt, age_ms };
    }
    let mut behind = Vec::new();
    for lock in locks {
        let is_in_the_way = |mode| match lock.kind {
            LockKind::Key if mode == "write" && held.reads.contains(&lock.key) => true,
            LockKind::Key => held.writes.contains(&lock.key),
            LockKind::Limit => held.limit.as_ref() == Some(&lock.key),
            LockKind::Id => false,
        };
        let holders = lock.holders.iter().filter(|holder| is_in_the_way(holder.mode));
        let others = holders.filter(|holder| job_label(&holder.job, &holder.id) != label);
        behind.extend(others.take(MAX_COPIES as usize).map(|holder| Blocker {
            key: lock.key.clone(),
            job: holder.job.clone(),
            id: holder.id.clone(),
            halted: false,
        }));
    }
    Sighting::Waiting { replica: Some(report.name()), age_ms: Some(age_ms), behind }
}
