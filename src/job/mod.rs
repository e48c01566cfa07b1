//! The data that a job is made of: its message, its keys, its templates and its reply. Nothing here does I/O.

mod death;
mod digest;
mod document;
mod identity;
mod json;
mod lineage;
mod message;
mod origin;
mod payload;
mod place;
mod publication;
mod reply;
mod template;

pub(crate) use death::{DeathCause, DeathReason};
pub(crate) use digest::{digest, random_id};
pub(crate) use document::{JobDocument, Keys};
pub(crate) use identity::Identity;
pub(crate) use json::approximate_json;
pub(crate) use lineage::Lineage;
// `OLDEST_DEBOUNCED` is the debounce number of a job that was delayed before its job type had a `debounce`.
pub(crate) use message::{
    MAX_MESSAGE_ID_LENGTH, Message, OLDEST_DEBOUNCED, OwnHeaders, Properties,
};
pub(crate) use origin::Origin;
pub(crate) use payload::{NoPayload, without_byte_order_mark};
pub(crate) use place::{Place, SequencerSource};
pub(crate) use publication::Publication;
pub use reply::Done;
pub(crate) use reply::{EachJob, FanIn, FollowUp, MAX_DELAY, Reply, RetryAfter, name_messages};
pub(crate) use template::{Fields, Template, TemplateError};
