//! Publishing.
//!
//! - `outgoing`: building new jobs, copies, dead letters and answers.
//! - `publisher`: sending them on a pool of channels, and waiting for confirms.

pub(super) mod outgoing;
pub(super) mod publisher;
