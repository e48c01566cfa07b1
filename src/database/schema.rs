//! Installing the schema, and knowing its version.

use tokio_postgres::Client;

use super::connect::{Connections, connect, in_time};
use super::error::DatabaseError;
use crate::config::DatabaseConfig;

pub(crate) const SCHEMA: &str = include_str!("schema.sql");
pub(crate) const VERSION: i32 = 1;

const READ_VERSION: &str = "SELECT leasehold.version()";

fn accept(version: i32) -> Result<(), DatabaseError> {
    if version > VERSION { Err(DatabaseError::NewerSchema(version)) } else { Ok(()) }
}

pub(super) async fn check(connections: &Connections) -> Result<(), DatabaseError> {
    accept(connections.value(READ_VERSION, &[]).await?)
}

/// Returns false if the schema was there already. Several callers may run at once.
pub(super) async fn migrate(settings: &DatabaseConfig) -> Result<bool, DatabaseError> {
    let connection = in_time(connect(settings)).await?;
    let found = install(&connection.client).await;
    // Lacking the right to create is not what the grants of the daemon's role would mend.
    let found = found.map_err(|error| DatabaseError::unavailable(&error))?;
    found.map_or(Ok(true), |version| accept(version).map(|()| false))
}

/// Returns the version that it found instead.
async fn install(client: &Client) -> Result<Option<i32>, tokio_postgres::Error> {
    let alone = "BEGIN ISOLATION LEVEL READ COMMITTED; \
                 SELECT pg_advisory_xact_lock(hashtext('leasehold'), hashtext('migrate'))";
    client.batch_execute(alone).await?;
    let ours = "SELECT FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace \
                WHERE n.nspname = 'leasehold' AND p.proname = 'version'";
    let found = if client.query_typed(ours, &[]).await?.is_empty() {
        client.batch_execute(SCHEMA).await?;
        None
    } else {
        client.query_typed(READ_VERSION, &[]).await?.pop().map(|row| row.try_get(0)).transpose()?
    };
    client.batch_execute("COMMIT").await.map(|()| found)
}
