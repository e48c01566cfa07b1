//! Redis: the lock table, state, records and the fleet's notes. No other module knows `redis`.
//!
//! A [`Store`] is one session. Its callers make [`Requests`] of the lock table, which is one Lua
//! script (`lua/table`).

mod backup;
mod batch;
mod claim;
mod connect;
mod debounce;
mod entry;
mod error;
mod fan_in;
mod fleet;
mod handle;
mod history;
mod listing;
mod marks;
mod news;
mod operator;
mod permissions;
mod places;
mod questions;
mod record;
mod report;
mod request;
mod requests;
mod schedules;
mod sequencing;
mod server;
mod session;
mod state;
#[cfg(test)]
mod tests;
mod wire;

pub(crate) use backup::{Kept, Saved};
pub(crate) use claim::{Change, Claim, Commit, Limit, Records};
pub(crate) use debounce::{Arrival, Debounced};
pub(crate) use error::StoreError;
pub(crate) use fan_in::{Children, EndedChild, NewFanIn, Progress, ThenJob};
pub(crate) use fleet::{Orders, job_label};
pub(crate) use handle::Store;
pub(crate) use history::{Author, HistoryWrite, PastChange};
pub(crate) use listing::{ListedLock, LockKind, Party};
pub(crate) use news::{Committed, Follower, Grant, News};
pub(crate) use operator::{
    CANCEL_LIFE, Cancel, LostReplica, MAX_CANCELS, Order, Ordered, Standing,
};
pub(crate) use places::{Head, OrderSummary, PlaceSet, Places, Retirement};
pub(crate) use questions::{Answer, HeldJob, Question, Subject};
pub(crate) use record::{Outputs, record_name};
pub(crate) use report::{JobReport, LocalLine, Report, RunningJob, WaitingJob};
pub(crate) use request::Request;
pub(crate) use requests::Requests;
pub(crate) use schedules::Tick;
pub(crate) use sequencing::{
    Entry, Lead, Move, PlaceStanding, Role, Sequencing, Step, Stepped, Turns,
};
pub(crate) use server::ServerSettings;
