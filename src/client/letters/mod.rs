//! Lists, replays and deletes letters, for the commands and the console.
//!
//! A *reading* is one pass through a queue's letters of one kind. A letter has an id of its own, apart from its job's.
//!
//! A [`Selection`] is read into a [`LetterListing`], which has the ids of its letters. An action is given
//! ids and nothing else, so it changes only letters that were listed, and each of them once.

mod action;
mod display;
mod listing;
mod reader;
mod selection;

pub(crate) use action::{ActionOutcome, LetterAction};
pub(crate) use display::{LetterBody, LetterSummary};
pub(crate) use listing::LetterListing;
pub(crate) use reader::{ProgressCallback, ReadProgress};
pub(crate) use selection::Selection;
