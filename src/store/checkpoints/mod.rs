//! The checkpoints of jobs, which `checkpoints.lua` describes.
//!
//! A checkpoint is saved with the renewal or the release of its job's lease, and the job's commit removes it. It is read
//! after the grant, when no earlier run can save one any more.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::error::StoreError;
use super::handle::Store;
use super::records::record::record_name;
use crate::job::{Message, Progress, digest};

/// The field of a dead job's checkpoint begins with this, as in `checkpoints.lua`.
const DEAD: &str = "dead ";

/// Where Redis keeps the checkpoint of one job.
#[derive(Debug, Serialize)]
pub(crate) struct CheckpointName {
    /// The job's key, and then those that it had under its former names.
    pub(super) keys: Vec<String>,
    /// The digest of the job's body. A message that has the job's id and another body asks for other work, so it must
    /// not go on from this checkpoint. The digest has a debounced job's number too, as the next job of a burst is sent
    /// because something has changed.
    pub(super) field: String,
}

/// A checkpoint that is yet to be saved, as `checkpoints.save` takes it.
#[derive(Debug, Serialize)]
pub(crate) struct CheckpointWrite {
    job: String,
    key: String,
    field: String,
    json: String,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct SavedCheckpoint {
    /// When Redis saved the checkpoint. The time is stored outside the JSON.
    #[serde(skip)]
    pub saved_at: Timestamp,
    pub checkpoint: Box<RawValue>,
    pub progress: Option<Progress>,
}

/// The names of the job types that have ever saved a checkpoint, as far as a session has heard.
#[derive(Default)]
pub(super) struct CheckpointedJobs(RwLock<BTreeSet<String>>);

/// What becomes of the checkpoint of a job that has ended without a commit, as `checkpoints.discard` takes it.
#[derive(Debug, Serialize)]
#[serde(tag = "verb", rename = "discard_checkpoint")]
pub(crate) struct CheckpointDiscard {
    pub name: Arc<CheckpointName>,
    /// The job is dead, so a replay of its letter may still go on from the checkpoint.
    pub keeps_for_replay: bool,
    /// The token of the job's last run, if it has had one. A checkpoint that a later run has saved stays.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<u64>,
}

/// `stored_names` are the pairs of queue and name under which a job type may be stored.
fn keys_of(stored_names: &[(&str, &str)], id: &str) -> Vec<String> {
    let key = |&(queue, job)| format!("checkpoints:{}", record_name(queue, job, id, None));
    stored_names.iter().map(key).collect()
}

impl CheckpointName {
    pub fn new(stored_names: &[(&str, &str)], id: &str, message: &Message) -> Arc<Self> {
        let number = message.own_headers.debounce_number.unwrap_or_default().to_be_bytes();
        Arc::new(Self { keys: keys_of(stored_names, id), field: digest(&[&message.body, &number]) })
    }
}

impl CheckpointWrite {
    pub fn new(
        job: &str,
        name: &CheckpointName,
        checkpoint: &RawValue,
        progress: Option<Progress>,
    ) -> Self {
        let saved = SavedCheckpoint {
            saved_at: Timestamp::default(),
            checkpoint: checkpoint.to_owned(),
            progress,
        };
        Self {
            job: job.to_owned(),
            key: name.keys.first().cloned().unwrap_or_default(),
            field: name.field.clone(),
            json: serde_json::to_string(&saved).unwrap_or_default(),
        }
    }
}

impl SavedCheckpoint {
    fn parse(value: &str) -> Result<Self, StoreError> {
        let mut parts = value.splitn(3, ' ').skip(1);
        let saved_at = parts
            .next()
            .and_then(|time| Timestamp::from_millisecond(time.parse().ok()?).ok())
            .unwrap_or_default();
        serde_json::from_str(parts.next().unwrap_or_default())
            .map(|saved| Self { saved_at, ..saved })
            .map_err(|cause| StoreError::Malformed(format!("a checkpoint: {cause}")))
    }
}

impl CheckpointedJobs {
    /// Takes in the list that a reply has. Replies can overtake each other, so no name is ever removed.
    pub fn add(&self, names: &str) {
        for name in names.split_whitespace() {
            if !self.0.read().contains(name) {
                self.0.write().insert(name.to_owned());
            }
        }
    }
}

impl Store {
    /// Whether a job of this type had ever saved a checkpoint when Redis last answered.
    pub fn has_checkpoints_of(&self, job: &str) -> bool {
        self.0.session.checkpointed_jobs.0.read().contains(job)
    }

    /// Reads the checkpoint from which a run goes on. That of a dead job counts only if the job `is_replayed`, so a job
    /// that is sent anew starts from its beginning.
    pub async fn read_checkpoint(
        &self,
        name: &CheckpointName,
        is_replayed: bool,
    ) -> Result<Option<SavedCheckpoint>, StoreError> {
        let mut reads = redis::pipe();
        for key in &name.keys {
            reads.hget(self.key(key), &name.field);
            if is_replayed {
                reads.hget(self.key(key), [DEAD, &name.field].concat());
            }
        }
        let values: Vec<Option<String>> = self.query(&reads).await?;
        values.iter().flatten().next().map(|value| SavedCheckpoint::parse(value)).transpose()
    }

    /// Reads the latest checkpoint that any job with this id has saved, whatever its body.
    pub async fn latest_checkpoint(
        &self,
        stored_names: &[(&str, &str)],
        id: &str,
    ) -> Result<Option<SavedCheckpoint>, StoreError> {
        let mut reads = redis::pipe();
        for key in keys_of(stored_names, id) {
            reads.hgetall(self.key(key));
        }
        let hashes: Vec<HashMap<String, String>> = self.query(&reads).await?;
        let saved =
            hashes.iter().flat_map(HashMap::values).map(|value| SavedCheckpoint::parse(value));
        Ok(saved.collect::<Result<Vec<_>, _>>()?.into_iter().max_by_key(|saved| saved.saved_at))
    }

    pub async fn discard_checkpoint(&self, discard: &CheckpointDiscard) -> Result<(), StoreError> {
        self.change_data(discard).await
    }
}
