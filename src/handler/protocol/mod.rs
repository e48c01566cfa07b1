//! The JSON that `process`, `exec` and `http` handlers are sent and answer with, as
//! docs/handlers.md describes it.
//!
//! `document` encodes the job document, whose `seq` is a number that its reply repeats. `find_reply` picks a reply out
//! of a handler's output, and `reply` parses it.

mod document;
mod find_reply;
mod reply;

pub(super) use document::FIRST_SEQ;
pub(crate) use document::encode_document;
pub(super) use find_reply::{
    ParsedLine, find_reply_in_line, find_reply_in_output, seq_of_cut_off_reply,
};
pub(super) use reply::too_large;
pub(crate) use reply::{parse_committed_failure, parse_committed_outputs, why_unreadable};

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
