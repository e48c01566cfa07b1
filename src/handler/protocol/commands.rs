//! The lines of the `process` protocol that are neither a job nor a reply. docs/handlers.md describes each.
//!
//! A process writes a *command* to ask something of the daemon. The daemon writes a *notice* only to a child that has asked
//! for its kind, or to the processes of a handler that has a monitor. So any other child can take each line for a job.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::job::StopReason;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(in crate::handler) enum ProcessCommand {
    /// Asks for these kinds of `JobNotice`.
    Notices(Vec<NoticeKind>),
    /// Replaces a running job's timeout with so many seconds from now.
    SetTimeout {
        seq: u64,
        seconds: f64,
        #[serde(default, rename = "final")]
        is_final: bool,
    },
    ToMonitor(Box<RawValue>),

    // The others are a monitor's.
    Started {
        /// A plain child would run jobs just as this process does, so the two roles need not stay in one process.
        #[serde(default)]
        may_separate: bool,
    },
    ToChildren(Box<RawValue>),
    Cancel(TaskCancel),
    /// Asks for the running jobs. The documents of those that are `known` by their `seq` are left out.
    ListRunning {
        #[serde(default)]
        known: Vec<u64>,
    },
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TaskCancel {
    pub task_ids: Vec<String>,
    /// Without this, a run that has begun goes on and commits.
    #[serde(default)]
    pub stop_running: bool,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::handler) enum NoticeKind {
    Drain,
    Stop,
}

/// A notice about one of a child's jobs.
#[derive(Serialize)]
#[serde(untagged)]
pub(in crate::handler) enum JobNotice {
    Drain { seq: u64, notice: NoticeKind },
    Stop { seq: u64, stop: StopReason },
}

/// A notice that only the processes of a handler with a monitor get.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::handler) enum MonitorNotice<'a> {
    FromChild(&'a RawValue),
    FromMonitor(&'a RawValue),
    Draining {},
    Running {
        jobs: Vec<ListedJob>,
        /// The process id of each child.
        children: Vec<i32>,
        /// How many calls the children have been given, for each job's `type` or else its name.
        calls: BTreeMap<&'a str, u64>,
    },
}

#[derive(Serialize)]
pub(in crate::handler) struct ListedJob {
    pub seq: u64,
    pub pid: i32,
    pub age_ms: u64,
    pub document: Option<Box<RawValue>>,
}

pub(in crate::handler) fn parse_command(line: &[u8]) -> Option<ProcessCommand> {
    // Most lines are replies, and a parser's error would cost each of them more than this look at its start.
    let may_be_command = line.starts_with(b"{") && !line.starts_with(b"{\"seq\"");
    may_be_command.then(|| serde_json::from_slice(line).ok())?
}

impl JobNotice {
    pub fn drain(seq: u64) -> Self {
        Self::Drain { seq, notice: NoticeKind::Drain }
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }
}

impl MonitorNotice<'_> {
    pub fn encode(&self) -> Vec<u8> {
        // Serializing cannot fail, as every map has text keys.
        serde_json::to_vec(self).unwrap_or_default()
    }
}
