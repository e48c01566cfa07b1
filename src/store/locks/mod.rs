//! The lock table, which grants jobs their keys and takes their commits.
//!
//! - `request.rs` and `commit.rs` are what a caller sends, and `event.rs` is what it gets back.
//! - `client/` sends them, and renews the leases. `single.rs` wraps a client for just one request.
//! - `listing.rs` lists the locks for the operator.
//! - In Redis, `requests.lua` stores the requests, `locks.lua` the holders and `lines.lua` the waiters.
//!   `extend.lua` adds followers, `commit.lua` commits, and `uncontended.lua` is the fast path.

pub(super) mod client;
pub(super) mod commit;
pub(super) mod event;
pub(super) mod listing;
pub(super) mod request;
pub(super) mod single;
