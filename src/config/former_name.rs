//! A job's `formerly`: the names that it had before it was renamed, moved to another queue, or split off from another
//! job. Records are also looked for under those names, so a duplicate is still known after such a change.

use std::fmt;
use std::str::FromStr;

use super::values::impl_config_value;

/// A former name is written as `job` or `job@queue`. No job's name has an `@`.
#[derive(Clone, Debug)]
pub(crate) struct FormerName {
    pub job: String,
    queue: Option<String>,
}

impl_config_value!(FormerName, "string");

impl FormerName {
    /// The queue that the job had under this name, given the queue that it has now.
    pub fn queue_of<'a>(&'a self, present: &'a str) -> &'a str {
        self.queue.as_deref().unwrap_or(present)
    }
}

impl FromStr for FormerName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (job, queue) =
            text.split_once('@').map_or((text, None), |(job, queue)| (job, Some(queue)));
        if job.is_empty() || queue == Some("") {
            return Err("write a job's name, or NAME@QUEUE for one that had another queue");
        }
        Ok(Self { job: job.to_owned(), queue: queue.map(str::to_owned) })
    }
}

impl fmt::Display for FormerName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.job)?;
        self.queue.as_ref().map_or(Ok(()), |queue| write!(formatter, "@{queue}"))
    }
}
