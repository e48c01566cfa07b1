//! The state of keys. Only commits write it.
//!
//! - `read.rs` reads it, and `watch.rs` follows one key's changes.
//! - `history.rs` has the items of a key's history.
//! - `state.lua` makes a commit's writes, and `expiries.lua` expires keys.

pub(super) mod history;
mod read;
mod watch;
