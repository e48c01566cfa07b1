//! Records, which remember that a job is done and what it sent out.
//!
//! - `record.rs` has a record's name and contents.
//! - `lookup.rs` reads the record of one job.
//! - `backup.rs` reads and writes records in bulk, for exports and imports.
//! - `records.lua` stores and expires them.

pub(super) mod backup;
mod lookup;
pub(super) mod record;
