//! What a replica tells the fleet about itself. Newer replicas may add fields.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::job::Progress;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Report {
    /// The id of the replica's session.
    pub id: String,
    pub host: String,
    pub pid: u32,
    pub version: String,
    pub uptime_ms: u64,
    pub ready: bool,
    /// The reasons why the replica is not ready.
    pub troubles: Vec<String>,
    pub draining: bool,
    pub slots: usize,
    /// For each of the replica's queues, this says whether the replica has paused it.
    pub paused: BTreeMap<String, bool>,
    pub jobs: BTreeMap<String, JobReport>,
    /// The oldest of the replica's running jobs.
    pub running: Vec<RunningJob>,
    /// The longest of the replica's own lines, of which Redis knows only the head.
    pub lines: Vec<LocalLine>,
    /// For each queue with `fair_by`, the tenants that have the most jobs waiting.
    pub tenants: Vec<TenantReport>,
    /// The age of the running job that started last.
    pub youngest_run_ms: u64,
    /// The number of Redis servers that confirm the replica's commits, the primary included.
    pub redis_copies: u32,
}

impl Report {
    /// The name under which the replica is shown to people.
    pub fn name(&self) -> String {
        format!("{}/{}", self.host, self.pid)
    }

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
    /// The number of deliveries settled since the replica started, by outcome.
    pub outcomes: BTreeMap<String, u64>,
    /// The number of the handler's runs since the replica started. `run_seconds` is their total time.
    pub runs: u64,
    pub run_seconds: f64,
    /// A histogram of the runs: rising times in seconds, each with the number of runs that took no
    /// longer.
    pub run_buckets: Vec<(f64, u64)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RunningJob {
    pub job: String,
    pub id: String,
    pub attempt: u32,
    pub age_ms: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<Progress>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TenantReport {
    pub queue: String,
    pub tenant: String,
    pub running: u64,
    /// How many of the tenant's jobs wait in the replica.
    pub held: u64,
    /// The replica's estimate of how many wait in overflow queues, which is about the whole fleet.
    pub set_aside: u64,
}

/// The jobs that wait for one lock inside a replica.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LocalLine {
    pub lock: String,
    pub count: usize,
    /// The first of the waiting jobs, in order.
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
