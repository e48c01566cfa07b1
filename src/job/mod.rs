//! The data that a job is made of: its message, its keys, its templates and its reply. Nothing here does I/O.

mod backlog;
mod call_status;
mod death;
mod document;
mod ending;
mod ids;
mod json;
mod lineage;
mod message;
mod origin;
mod outbox;
mod payload;
mod place;
mod priority;
mod progress;
mod publication;
mod reply;
mod task;
mod template;
mod unix_time;

pub(crate) use backlog::{BacklogId, MAX_OVERFLOW_QUEUES, SetAside};
pub use call_status::StopReason;
pub(crate) use call_status::{CallStatus, RunUpdate, TimeoutStart};
pub(crate) use death::{DeathReason, FailureCause};
pub(crate) use document::{JobDocument, Keys};
pub(crate) use ending::Ending;
pub(crate) use ids::{Identity, digest, random_id};
pub(crate) use json::{approximate_json, approximately};
pub(crate) use lineage::Lineage;
pub(crate) use message::{
    MAX_MESSAGE_ID_LENGTH, Message, OLDEST_DEBOUNCED, OwnHeaders, Properties,
};
pub(crate) use origin::Origin;
pub(crate) use outbox::{Destination, OutboxMessage};
pub(crate) use payload::{NoPayload, without_byte_order_mark};
pub(crate) use place::{Place, SequencerSource};
pub(crate) use priority::Priorities;
pub(crate) use progress::Progress;
pub(crate) use publication::Publication;
pub use reply::Done;
pub(crate) use reply::{EachJob, FanIn, FollowUp, MAX_DELAY, Reply, RetryAfter, name_messages};
pub(crate) use task::{Task, TaskFormat, TaskMessage};
pub(crate) use template::{Fields, Template, TemplateError};
pub(crate) use unix_time::{MAX_UNIX_SECONDS, seconds_of_unix_time};
