//! Redis's side of the witness, and the ending of a loss. `witness.lua` carries out the operations.
//!
//! The witness is an exchange in RabbitMQ whose name has the position of a recent commit. A Redis that does
//! not know that position has lost data. In this file a commit's *position* is only its token, with no epoch.
//!
//! A loss ends when the operator accepts it, or imports an *export* that has every lost commit. An export is what
//! `leasehold state export` prints, and it ends with the positions of `witnessed_positions`.

use serde::{Deserialize, Serialize};

use crate::store::error::StoreError;
use crate::store::handle::Store;

/// What Redis says that the witness on one queue should be. All numbers are positions of commits.
#[derive(Debug, Deserialize)]
pub(crate) struct ExpectedWitness {
    /// The positions that replicas have begun to write to the witness.
    pub positions: Vec<u64>,
    /// The latest commit. The witness may name it although `positions` does not, if Redis was restored from just
    /// before the witness was written.
    pub commit: u64,
    /// The positions that end an export which has been imported whole.
    pub imported: Vec<u64>,
    /// The latest commit that Redis is known to have lost, or 0.
    pub lost_commit: u64,
    /// A loss has been accepted since the witness was last written, so the witness proves nothing.
    pub is_excused: bool,
}

/// A verb that has an `epoch` fails unless Redis is still in that epoch.
#[derive(Serialize)]
#[serde(tag = "verb", rename_all = "snake_case")]
enum Verb<'a> {
    ReadWitness { queue: &'a str },
    BeginWitness { queue: &'a str, epoch: u64, is_ordered: bool, is_urgent: bool },
    EndWitness { queue: &'a str, position: u64 },
    NoteLoss { epoch: u64, has_state: bool },
    ListWitnessed,
    NoteImport { positions: &'a [u64] },
    AcceptLoss { epoch: Option<u64> },
}

impl Store {
    pub async fn expected_witness(&self, queue: &str) -> Result<ExpectedWitness, StoreError> {
        self.read_data(Verb::ReadWitness { queue }).await
    }

    /// Returns the position to write to the witness, followed by the positions that it replaces. The
    /// list is empty while data is lost. Unless `is_urgent`, it is also empty while the witness is current, or if a
    /// write began in the last five seconds. A write is urgent in a new epoch, for the first state, and as a replica
    /// stops. The witness follows the commits only if there is state to lose, or the queue `is_ordered`.
    pub async fn begin_witness(
        &self,
        queue: &str,
        epoch: u64,
        is_ordered: bool,
        is_urgent: bool,
    ) -> Result<Vec<u64>, StoreError> {
        self.change_data(Verb::BeginWitness { queue, epoch, is_ordered, is_urgent }).await
    }

    /// Notes that the witness now names `position`, and no earlier one.
    pub async fn end_witness(&self, queue: &str, position: u64) -> Result<(), StoreError> {
        self.change_data::<bool>(Verb::EndWitness { queue, position }).await.map(drop)
    }

    /// Notes that the witness has seen data that Redis lacks in `epoch`. `has_state` says that the namespace has
    /// ever held state, which the caller learns from whether a separate RabbitMQ exchange exists. Only then do jobs
    /// wait for the operator.
    pub async fn note_loss(&self, epoch: u64, has_state: bool) -> Result<(), StoreError> {
        self.change_data::<bool>(Verb::NoteLoss { epoch, has_state }).await.map(drop)
    }

    /// Notes that all of an export has been imported, given the positions that end it.
    pub async fn note_import(&self, positions: &[u64]) -> Result<(), StoreError> {
        self.change_data::<bool>(Verb::NoteImport { positions }).await.map(drop)
    }

    /// Accepts Redis's data as it is, and returns whether Redis was known to have lost data. With an `epoch` this
    /// fails if Redis has left it. The operator's `accept-loss` gives none, and so accepts whatever Redis has now.
    pub async fn accept_loss(&self, epoch: Option<u64>) -> Result<bool, StoreError> {
        self.change_data(Verb::AcceptLoss { epoch }).await
    }

    /// The position of the latest commit, and of each earlier one that a witness may name. A witness
    /// lags behind after a crash, or after a client has written while no replica ran.
    pub async fn witnessed_positions(&self) -> Result<Vec<u64>, StoreError> {
        self.read_data(Verb::ListWitnessed).await
    }
}
