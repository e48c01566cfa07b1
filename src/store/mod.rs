//! Redis: the lock table, state, records and the fleet's notes. No other module knows `redis`.
//!
//! A [`Store`] is one session. Its callers make [`LockClient`] of the lock table, which is one Lua
//! script (`lua/table`).

mod backup;
mod batch;
mod claim;
mod connect;
mod debounce;
mod durability;
mod entry;
mod error;
mod fan_in;
mod fleet;
mod handle;
mod health;
mod history;
mod listing;
mod liveness;
mod marks;
mod news;
mod operator;
mod permissions;
mod places;
mod questions;
mod receipt;
mod receipt_repair;
mod record;
mod replication;
mod report;
mod request;
mod requests;
mod schedules;
mod scripts;
mod sequencing;
mod server;
mod session;
mod state;
#[cfg(test)]
mod tests;
mod wire;
mod witness;

pub(crate) use backup::Saved;
pub(crate) use claim::{
    Change, Commit, CopyRecord, DoneJob, Limit, LockRequest, PlaceChange, Records,
};
pub(crate) use debounce::{Arrival, DebouncedJob};
pub(crate) use durability::{Durability, Position, Replication};
pub(crate) use error::StoreError;
pub(crate) use fan_in::{Children, EndedChild, NewFanIn, Progress, ThenJob};
pub(crate) use fleet::{Controls, job_label};
pub(crate) use handle::Store;
pub(crate) use history::{Author, HistoryWrite, PastChange};
pub(crate) use listing::{ListedLock, LockKind, Party};
pub(crate) use news::{Committed, Follower, Grant, LockEvent};
pub(crate) use operator::{
    CANCEL_LIFE, Cancel, LostReplica, MAX_CANCELS, Order, Ordered, Standing,
};
pub(crate) use places::{Head, OrderSummary, PlaceSet, Places, Retirement};
pub(crate) use questions::{Answer, HeldJob, Question, Subject};
pub(crate) use receipt::{Effect, Match, MatchRules, Receipt, Release};
pub(crate) use record::{Outputs, record_name, record_name_with_result};
pub(crate) use report::{JobReport, LocalLine, Report, RunningJob, WaitingJob};
pub(crate) use request::Request;
pub(crate) use requests::LockClient;
pub(crate) use schedules::Tick;
pub(crate) use sequencing::{
    Entry, Lead, Move, PlaceStanding, Role, Sequencing, Step, Stepped, Turns,
};
pub(crate) use server::ServerSettings;
pub(crate) use session::SessionRole;
pub(crate) use witness::ExpectedWitness;
