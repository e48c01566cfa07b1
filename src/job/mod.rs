//! What a job is made of: plain data, with no I/O.

mod death;
mod digest;
mod document;
mod fields;
mod message;
mod number;
mod path;
mod reply;
mod template;

pub(crate) use death::{Death, Reason};
pub(crate) use digest::{digest, random_id};
pub(crate) use document::{Document, Keys};
pub(crate) use fields::Fields;
pub(crate) use message::{MAX_MESSAGE_ID, Message, Properties, Trail};
pub use reply::Done;
pub(crate) use reply::{FollowUp, MAX_DELAY, Reply};
pub(crate) use template::{Template, TemplateError};
