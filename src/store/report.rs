//! What a replica tells the fleet about itself. Newer replicas may add fields.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Report {
    /// Its session.
    pub id: String,
    pub host: String,
    pub pid: u32,
    pub version: String,
    pub uptime_ms: u64,
    pub ready: bool,
    /// Why it is not ready.
    pub troubles: Vec<String>,
    pub draining: bool,
    pub slots: usize,
    /// For each of its queues, whether it has paused it.
    pub paused: BTreeMap<String, bool>,
    /// By job name.
    pub jobs: BTreeMap<String, JobReport>,
    /// The oldest of its running jobs.
    pub running: Vec<RunningJob>,
    /// The longest of its own lines. Redis's lines have only the jobs at their heads.
    pub lines: Vec<LocalLine>,
    /// The age of the running job that started last.
    pub youngest_run_ms: u64,
    /// How many Redis servers confirm its commits, the primary included.
    pub redis_copies: u32,
}

impl Report {
    /// What people call the replica.
    pub fn name(&self) -> String {
        format!("{}/{}", self.host, self.pid)
    }

    /// A sum over its jobs.
    pub fn total(&self, of: impl Fn(&JobReport) -> u64) -> u64 {
        self.jobs.values().map(of).sum()
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct JobReport {
    pub running: u64,
    pub waiting: u64,
    pub handler_down: bool,
    /// Deliveries settled since the replica started, by outcome.
    pub outcomes: BTreeMap<String, u64>,
    /// Runs of the handler since then, and their total time.
    pub runs: u64,
    pub run_seconds: f64,
    /// Rising times in seconds, each with the number of runs that took no longer.
    pub run_buckets: Vec<(f64, u64)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RunningJob {
    pub job: String,
    pub id: String,
    pub attempt: u32,
    pub age_ms: u64,
}

/// The jobs that wait for one lock inside a replica.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LocalLine {
    pub lock: String,
    pub count: usize,
    /// The first of them, in order.
    pub first: Vec<WaitingJob>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct WaitingJob {
    pub job: String,
    pub id: String,
    pub writes: bool,
    pub age_ms: u64,
}
