//! Lists, replays and deletes letters, for the commands and the console.
//!
//! In this module a *letter* is a dead letter or a delayed job, and a *reading* is one pass through
//! all of a queue's letters of either kind. Each letter has an id of its own, apart from its job's id.
//!
//! A [`Selection`] is read into a [`Listing`], which has the ids of its letters. An action is given
//! ids and nothing else, so it changes only letters that were listed, and each of them once.

mod action;
mod display;
mod listing;
mod reader;
mod selection;

pub(crate) use action::{ActionOutcome, LetterAction};
pub(crate) use display::{LetterBody, LetterSummary};
pub(crate) use listing::Listing;
pub(crate) use reader::{ProgressCallback, ReadProgress};
pub(crate) use selection::Selection;
