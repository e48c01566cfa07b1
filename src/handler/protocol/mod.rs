//! The JSON that `process`, `exec` and `http` handlers are sent and answer with, as
//! docs/handlers.md describes it.
//!
//! `document` encodes the job document, whose `seq` is a number that its reply repeats. `find_reply` picks a reply out
//! of a handler's output, and `reply` parses it. `update` and `commands` have the other lines of a `process` handler.

mod commands;
mod document;
mod find_reply;
mod reply;
mod update;

pub(crate) use commands::TaskCancel;
pub(super) use commands::{
    JobNotice, ListedJob, MonitorNotice, NoticeKind, ProcessCommand, parse_command,
};
pub(crate) use document::encode_document;
pub(super) use document::{FIRST_SEQ, encode_ending};
pub(super) use find_reply::{
    CutOffLine, FoundReply, ParsedLine, find_reply_in_line, find_reply_in_output,
    parse_cut_off_line,
};
pub(super) use reply::too_large;
pub(crate) use reply::{
    CommittedOutputs, parse_committed_failure, parse_committed_outputs, why_unreadable,
};
pub(super) use update::UpdateLine;

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
