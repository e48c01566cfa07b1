//! Tells which jobs run a task of Celery or Dramatiq, as the messages that we send to those must be in the framework's format.

use super::{Config, JobConfig, QueueConfig};
use crate::job::{Task, TaskFormat};

pub(super) fn task_format_of(job: &JobConfig, queue: &QueueConfig) -> Option<TaskFormat> {
    let handler = job.handler.as_ref()?;
    if handler.runs_celery() {
        let type_from = queue.type_from.iter().next();
        let is_in_body = type_from.is_some_and(|it| it.to_string() == "${payload.task}");
        return Some(if is_in_body { TaskFormat::CeleryProtocol1 } else { TaskFormat::Celery });
    }
    handler.runs_module("leasehold.dramatiq").then_some(TaskFormat::Dramatiq)
}

impl Config {
    pub(super) fn task_names_of<'a>(&self, job: &'a JobConfig) -> impl Iterator<Item = &'a str> {
        let has_tasks = job.task_format.is_some();
        job.types.iter().filter(move |_| has_tasks).map(String::as_str)
    }

    /// The task that a sender means by `name`, which is one that `job_by_any_name` takes.
    pub(crate) fn task_named(&self, name: &str) -> Option<Task<'_>> {
        let (_, job) = self.job_by_any_name(name)?;
        let format = job.task_format?;
        let only_task = || self.task_names_of(job).next().filter(|_| job.types.len() == 1);
        let name = self.task_names_of(job).find(|&task| task == name).or_else(only_task);
        Some(Task { format, name, queue: &job.queue })
    }
}
