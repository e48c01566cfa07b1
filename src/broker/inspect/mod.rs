//! Finding out how the broker is set up.
//!
//! - `inspector`: the questions of `leasehold doctor` and of a starting replica.
//! - `policies`: reading policies from the management API.
//! - `probe`: measuring policies and limits by trying them.
//! - `delivery_limit`: how often a message can be delivered before the broker drops it.

pub(super) mod delivery_limit;
pub(super) mod inspector;
pub(super) mod policies;
pub(super) mod probe;
