//! The part of a job's path that is in the user's PostgreSQL.
//!
//! Before the handler runs, the replica issues a *claim* in the database. The handler passes that claim to
//! `leasehold.commit` in its own transaction, which succeeds only while the claim stands. After the run the
//! replica revokes the claim, and so learns for certain whether the job has committed.
//!
//! `claim` wraps a run in that. `outcome` lets the database's answer outrank the handler's reply. `settle`
//! has the database agree with a job's end before its ack. `session` is the replica's use of one database.

pub(super) mod claim;
pub(super) mod outcome;
pub(super) mod session;
pub(super) mod settle;
