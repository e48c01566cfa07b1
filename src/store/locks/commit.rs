//! [`Commit`], which holds all that jobs write when they end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::value::RawValue;

use super::request::LockRequest;
use crate::job::Place;
use crate::store::checkpoints::CheckpointName;
use crate::store::state::history::HistoryWrite;

/// All that one commit writes.
#[derive(Debug, Default)]
pub(crate) struct Commit {
    pub state: BTreeMap<String, StateChange>,
    pub jobs: Vec<DoneJob>,
    /// The additions to the keys' histories, oldest first.
    pub history: Vec<HistoryWrite>,
    /// The request and the fence of a job of the group that still runs. That job keeps its locks.
    pub job_still_running: Option<(Arc<LockRequest>, u64)>,
}

/// One of the jobs that a commit completes.
#[derive(Debug)]
pub(crate) struct DoneJob {
    pub request: Arc<LockRequest>,
    /// The job's outputs, as [`Outputs::to_json`](crate::store::Outputs::to_json) gives them.
    pub outputs: String,
    /// The job's receipts for the follow-ups that it is about to send, by which one that is sent twice is applied
    /// once. Each is given as its *stem*: a receipt's text without the last word, which is its kind.
    pub follow_ups: Vec<String>,
    pub place: Option<PlaceChange>,
    /// The checkpoint that the commit removes, if the job may have one.
    pub checkpoint: Option<Arc<CheckpointName>>,
}

/// What a commit does to the place that its job has in an ordered queue.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct PlaceChange {
    pub queue: String,
    pub place: Place,
    /// The commit frees the place, as the job has nothing to send. Any other job keeps its place until
    /// the broker has all that it sends.
    pub frees: bool,
    /// If the job sends the messages of a whole batch, these are the places of the batch's other jobs.
    /// They last at least as long as this place, so that no later job on their keys overtakes those messages.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<Place>,
}

/// The new state of one key.
#[derive(Debug)]
pub(crate) struct StateChange {
    /// JSON null deletes the key.
    pub value: Box<RawValue>,
    pub expiry: Option<Duration>,
}
