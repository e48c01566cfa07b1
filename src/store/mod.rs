//! Everything that leasehold keeps in Redis. No other module uses the `redis` crate.
//!
//! A [`Store`] (`handle.rs`) is one session with Redis, and each feature adds its methods to that type. A
//! feature's folder has both its Rust and its Lua.
//!
//! | Module | What it is for |
//! |---|---|
//! | `session` | The connection, and reconnecting |
//! | `script` | The main Lua script's assembly, calls and replies |
//! | `locks` | Lock requests, leases and commits |
//! | `state` | The state of keys, and their histories |
//! | `records` | The records of done jobs |
//! | `receipts` | The receipts of deliveries |
//! | `durability` | Waiting for Redis's replicas, and detecting lost data |
//! | `order` | The places of ordered queues |
//! | `fleet` | Replicas' reports, and the operator's controls |
//! | `checkpoints`, `fan_in`, `debounce`, `schedules`, `crash_guard` | Redis's side of the features with those names |

mod checkpoints;
mod crash_guard;
mod debounce;
mod durability;
mod error;
mod fan_in;
mod fleet;
mod handle;
mod locks;
mod order;
mod receipts;
mod records;
mod schedules;
mod script;
mod session;
mod state;
#[cfg(test)]
mod tests;

pub(crate) use checkpoints::{CheckpointDiscard, CheckpointName, CheckpointWrite, SavedCheckpoint};
pub(crate) use debounce::{DebouncedArrival, DebouncedJob};
pub(crate) use durability::position::{Durability, Position, Replication};
pub(crate) use durability::witness::ExpectedWitness;
pub(crate) use error::StoreError;
pub(crate) use fan_in::{EndedChild, FanInChildren, FanInProgress, NewFanIn, ThenJob};
pub(crate) use fleet::cancels::{
    ANY_JOB, CANCEL_LIFE, Cancels, MAX_CANCELS, REVOKED, TaskLabels, job_label,
};
pub(crate) use fleet::controls::{ActiveControls, Cancel, ControlAnswer, ControlChange};
pub(crate) use fleet::heartbeat::Controls;
pub(crate) use fleet::questions::{HeldJob, Question, QuestionSubject, ReplicaAnswer};
pub(crate) use fleet::replicas::LostReplica;
pub(crate) use fleet::report::{
    JobReport, LocalLine, Report, RunningJob, TenantReport, WaitingJob,
};
pub(crate) use handle::Store;
pub(crate) use locks::client::LockClient;
pub(crate) use locks::commit::{Commit, DoneJob, PlaceChange, StateChange};
pub(crate) use locks::event::{CommitAnswer, Follower, Grant, LockEvent};
pub(crate) use locks::listing::{ListedLock, ListedRequest, LockKind};
pub(crate) use locks::request::{CopyRecord, Limit, LockRequest, Records};
pub(crate) use locks::single::SingleLock;
pub(crate) use order::places::{FirstPlace, OrderSummary, PlaceRemoval, PlaceSet, Places};
pub(crate) use order::sequencing::{
    LeaseReply, MessageMove, PlaceStatus, SequencerClient, SequencerRole, Step, StepMessage,
    StepReply, TurnNotice, TurnNotices, UnsentPlace,
};
pub(crate) use receipts::delivery::{MatchRules, PendingEffect, Receipt, ReceiptRelease};
pub(crate) use receipts::matching::RedeliveryMatch;
pub(crate) use receipts::relay::RelayReceipt;
pub(crate) use records::backup::StoredValue;
pub(crate) use records::record::{Outputs, double_record_name, record_name};
pub(crate) use schedules::TickStatus;
pub(crate) use session::SessionRole;
pub(crate) use session::server::ServerSettings;
pub(crate) use state::history::{ChangeAuthor, HistoryWrite, PastChange};
