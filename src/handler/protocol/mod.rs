//! The JSON that `process`, `exec` and `http` handlers are sent and answer with, as
//! docs/handlers.md describes it.
//!
//! - `document.rs` writes the job document, which is the handler's input.
//! - `find_reply.rs` finds the reply in the handler's output.
//! - `reply.rs` parses the reply. A new outcome or field goes there.

mod document;
mod find_reply;
mod reply;

pub(crate) use document::encode_document;
pub(super) use find_reply::{
    ParsedLine, find_reply_in_line, find_reply_in_output, seq_of_partial_reply,
};
pub(super) use reply::too_large;
pub(crate) use reply::{parse_committed_outputs, why_unreadable};

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
