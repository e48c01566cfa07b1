//! Talks to the user's PostgreSQL, in which a job's transaction commits exactly once. This is the
//! only code that knows the client library. The rules are SQL functions, in the `.sql` files
//! beside this one. A job takes these steps, each a method of [`Database`]:
//!
//! 1. Before a run, the daemon *issues* a claim, with a random token that lets this run commit. A claim that a later
//!    one on the same keys has replaced is *void*, and cannot commit.
//! 2. After the run, the daemon *revokes* the claim, and so learns for certain whether it committed.
//! 3. Once the job's outputs are sent, the daemon *confirms* the job, which starts its `remember`. A job that has
//!    stored no messages needs no confirmation.
//! 4. Once the message's ack is safe, the daemon *releases* the delivery's receipt.
//!
//! The same database has the [`Outbox`], in which applications leave messages for the replicas to send.

mod call_queue;
mod claim;
mod connect;
mod error;
mod operations;
mod outbox;
mod pacing;
mod pool;
mod schema;

pub(crate) use claim::{Claim, CommittedTransaction, JobRows, Receipt, RevokeAnswer};
pub(crate) use error::{DatabaseError, retry_only_if_busy};
pub(crate) use operations::{Database, ServerInfo};
pub(crate) use outbox::{
    DestinationStatus, MAX_COUNTED, Outbox, OutboxFilter, OutboxRow, RelayIdentity, Round,
    RowFailure,
};
pub(crate) use schema::{SCHEMA, SCHEMA_VERSION};
