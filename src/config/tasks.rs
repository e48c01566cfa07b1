//! Tells which jobs run a task of Celery or Dramatiq, as the messages that we send to those must be in the framework's format.

use super::{Config, JobConfig};
use crate::job::{Task, TaskFormat};

/// A part of a command has several words if it is a script for a shell.
fn has_word(part: &str, word: &str) -> bool {
    part.split_whitespace().any(|each| each == word)
}

impl Config {
    /// The format of the job's messages, if its handler is our worker for a framework.
    pub(crate) fn task_format_of(&self, job: &JobConfig) -> Option<TaskFormat> {
        let runs = |module| {
            job.handler.iter().flat_map(|it| &it.command).any(|part| has_word(part, module))
        };
        if runs("leasehold.celery") {
            let mut type_from = self.queues.get(&job.queue)?.type_from.iter();
            let is_in_body = type_from.next().is_some_and(|it| it.to_string() == "${payload.task}");
            return Some(if is_in_body { TaskFormat::CeleryProtocol1 } else { TaskFormat::Celery });
        }
        runs("leasehold.dramatiq").then_some(TaskFormat::Dramatiq)
    }

    pub(super) fn task_names_of<'a>(&self, job: &'a JobConfig) -> impl Iterator<Item = &'a str> {
        let has_tasks = self.task_format_of(job).is_some();
        job.types.iter().filter(move |_| has_tasks).map(String::as_str)
    }

    /// The task that a sender means by `name`, which is one that `job_by_any_name` takes.
    pub(crate) fn task_named(&self, name: &str) -> Option<Task<'_>> {
        let (_, job) = self.job_by_any_name(name)?;
        let format = self.task_format_of(job)?;
        let only_task = || self.task_names_of(job).next().filter(|_| job.types.len() == 1);
        let name = self.task_names_of(job).find(|&task| task == name).or_else(only_task);
        Some(Task { format, name, queue: &job.queue })
    }
}
