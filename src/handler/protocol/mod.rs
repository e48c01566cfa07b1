//! What handlers are sent and what they answer, as JSON.

mod document;
mod reply;

pub(crate) use document::encode_document;
pub(super) use reply::{Parsed, read_line, read_output, seq_of_reply, too_large};
pub(crate) use reply::{read_outputs, why_unreadable};

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
