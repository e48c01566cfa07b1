//! The user's PostgreSQL, in which a job's transaction commits exactly once. This is the only code
//! that knows its client. The rules are in `schema.sql` and `receipts.sql`.

mod batch;
mod claim;
mod connect;
mod error;
mod handle;
mod schema;
mod server;

pub(crate) use claim::{Claim, Commit, Receipt, Revoked, Subject, Terms};
pub(crate) use error::DatabaseError;
pub(crate) use handle::Database;
pub(crate) use schema::{SCHEMA, VERSION};
pub(crate) use server::ServerFacts;
