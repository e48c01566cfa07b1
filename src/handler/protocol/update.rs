//! Parses the lines with which a `process` child speaks of a job that it has not finished.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::reply::one_line;
use crate::job::{Progress, RunUpdate, approximately};

/// A line with any other field is more likely a reply that lacks its `outcome`, of which the log must warn.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(in crate::handler) struct UpdateLine {
    pub seq: u64,
    /// The child has had a stop notice for the job, and will reply once the job's code has ended.
    #[serde(default)]
    pub stopping: bool,
    checkpoint: Option<Box<RawValue>>,
    #[serde(default, deserialize_with = "approximately")]
    progress: Option<Value>,
}

impl UpdateLine {
    pub(super) fn parse(line: &[u8]) -> Option<Self> {
        let says_something =
            |it: &Self| it.stopping || it.checkpoint.is_some() || it.progress.is_some();
        serde_json::from_slice(line).ok().filter(says_something).filter(|_| line.starts_with(b"{"))
    }

    pub fn into_update(self) -> RunUpdate {
        update_of(self.checkpoint, self.progress)
    }
}

pub(super) fn update_of(checkpoint: Option<Box<RawValue>>, progress: Option<Value>) -> RunUpdate {
    RunUpdate {
        checkpoint: checkpoint.map(one_line),
        progress: progress.as_ref().map(Progress::from_json),
    }
}
