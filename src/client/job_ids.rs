//! The ways in which an operator names a job: by its name and its id, or by the id of its Celery or Dramatiq task.

use super::Client;
use crate::config::JobConfig;
use crate::decode::job_id_of_task;
use crate::error::Error;
use crate::store::{ANY_JOB, REVOKED, TaskLabels, job_label};

/// A job that the operator may mean.
pub(super) struct MatchingJob<'a> {
    pub job: &'a str,
    pub settings: &'a JobConfig,
    pub id: String,
}

/// Names a job at the start of a sentence.
pub(crate) fn describe_job(job: &str, id: &str) -> String {
    format!("{} {id:?}", if job == ANY_JOB { "The task" } else { job })
}

impl Client {
    /// Reads the arguments of a command that takes a job's name and its id, or else a task's id alone.
    pub(crate) fn job_and_id<'a>(
        &self,
        first: &'a str,
        second: Option<&'a str>,
    ) -> Result<(&'a str, &'a str), Error> {
        match second {
            // `status` lists a revoked task under this name.
            Some(id) if first == REVOKED => Ok((ANY_JOB, id)),
            Some(id) => Ok((first, id)),
            None if self.config().jobs.contains_key(first) => {
                Err(Error::invalid(format!("give the id after the job's name, {first}")))
            }
            None => Ok((ANY_JOB, first)),
        }
    }

    /// The jobs that a name and an id may stand for. A task's id stands for its first try.
    pub(super) fn candidates<'a>(
        &'a self,
        job: &'a str,
        id: &str,
    ) -> Result<Vec<MatchingJob<'a>>, Error> {
        let mut jobs = Vec::new();
        if job == ANY_JOB {
            let all = self.config().jobs.iter().map(|(name, settings)| (name.as_str(), settings));
            jobs.extend(all.filter(|(_, settings)| settings.task_format.is_some()));
        } else {
            jobs.push((job, self.job_config(job)?));
        }
        if jobs.is_empty() {
            return Err(Error::invalid(
                "give the job's name and then its id; only a Celery or Dramatiq task can be named by its id alone",
            ));
        }
        let mut candidates = Vec::new();
        for (job, settings) in jobs {
            let of_task = job_id_of_task(settings, id).filter(|of_task| of_task != id);
            let ids = of_task.into_iter().chain([id.to_owned()]);
            candidates.extend(ids.map(|id| MatchingJob { job, settings, id }));
        }
        Ok(candidates)
    }

    /// All labels under which a job with this name and id may be cancelled.
    pub(super) fn cancel_labels(&self, job: &str, id: &str) -> Vec<String> {
        let mut labels = Vec::new();
        for (name, settings) in &self.config().jobs {
            match settings.task_format {
                Some(_) if job == name || job == ANY_JOB => {
                    labels.extend(TaskLabels::new(name, id).into_all());
                }
                None if job == name => labels.push(job_label(name, id)),
                _ => {}
            }
        }
        labels.sort_unstable();
        labels.dedup();
        labels
    }
}
