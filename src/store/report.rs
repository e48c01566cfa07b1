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
    pub draining: bool,
    pub slots: usize,
    /// By job name.
    pub jobs: BTreeMap<String, JobReport>,
    /// The oldest of its running jobs.
    pub running: Vec<RunningJob>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct JobReport {
    pub running: u64,
    pub waiting: u64,
    /// Deliveries settled since the replica started, by outcome.
    pub outcomes: BTreeMap<String, u64>,
    /// Runs of the handler since then, and their total time.
    pub runs: u64,
    pub run_seconds: f64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RunningJob {
    pub job: String,
    pub id: String,
    pub attempt: u32,
    pub age_ms: u64,
}
