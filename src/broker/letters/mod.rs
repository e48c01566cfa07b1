//! Reading letters for an operator.
//!
//! - `letter`: one letter, and its id.
//! - `session`: one pass over the letters, which keeps, sends back or removes each.
//! - `browser`: taking a queue's messages, and handing them back as they were.

mod browser;
pub(super) mod letter;
pub(super) mod session;
