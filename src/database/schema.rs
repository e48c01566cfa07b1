//! Installs and upgrades the PostgreSQL schema `leasehold`, and checks its version.

use tokio_postgres::Client;

use super::connect::connect;
use super::error::DatabaseError;
use super::pool::ConnectionPool;
use crate::config::DatabaseConfig;

/// One script that brings a database from any earlier version, or from none, to [`SCHEMA_VERSION`].
///
/// Each version's file changes tables and types, and skips itself if the database has that version. A
/// released one never changes. Functions are defined once, as they are today, and are replaced on
/// every run. `begin.sql` and `end.sql` both name the current version.
pub(crate) const SCHEMA: &str = concat!(
    include_str!("migrations/begin.sql"),
    "\n",
    include_str!("migrations/version_1.sql"),
    "\n",
    include_str!("migrations/version_2.sql"),
    "\n",
    include_str!("json.sql"),
    "\n",
    include_str!("receipts.sql"),
    "\n",
    include_str!("claims.sql"),
    "\n",
    include_str!("commit.sql"),
    "\n",
    include_str!("outbox.sql"),
    "\n",
    include_str!("relay.sql"),
    "\n",
    include_str!("migrations/end.sql"),
);
pub(crate) const SCHEMA_VERSION: i32 = 2;

const READ_VERSION: &str = "SELECT leasehold.version()";
/// The end of a query that has one row if `leasehold.version()` exists. `p` is that function, and `n` its schema.
const FROM_VERSION_FUNCTION: &str = "FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace \
                                     WHERE n.nspname = 'leasehold' AND p.proname = 'version'";
/// The start of a migration's transaction. An upgrade that waits for a lock holds up every job
/// behind it, so it soon gives up.
const BEGIN_MIGRATION: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
     SET LOCAL idle_in_transaction_session_timeout = '5s'; \
     SELECT pg_advisory_xact_lock(hashtext('leasehold'), hashtext('migrate')); \
     SET LOCAL lock_timeout = '2s'";

pub(super) async fn check(pool: &ConnectionPool) -> Result<(), DatabaseError> {
    match pool.query_value(READ_VERSION, &[]).await? {
        SCHEMA_VERSION => Ok(()),
        version @ ..SCHEMA_VERSION => Err(DatabaseError::OlderSchema(version)),
        version => Err(DatabaseError::NewerSchema(version)),
    }
}

/// Whether our role has the rights of the schema's owner, and may create objects in it.
pub(super) async fn may_upgrade(pool: &ConnectionPool) -> Result<bool, DatabaseError> {
    let statement = format!(
        "SELECT pg_has_role(p.proowner, 'USAGE') AND has_schema_privilege(n.oid, 'CREATE') \
         {FROM_VERSION_FUNCTION}"
    );
    pool.query_value(&statement, &[]).await
}

/// Installs or upgrades the schema, and returns false if it was up to date already. Several callers
/// may run at once.
pub(super) async fn migrate(settings: &DatabaseConfig) -> Result<bool, DatabaseError> {
    let connection = connect(settings).await?;
    let found = install(&connection.client).await;
    // A missing right is not reported as `Denied` here, because the grants that `Denied` advises
    // would not let the role create objects.
    match found.map_err(|error| DatabaseError::unavailable(&error))? {
        Some(version) if version > SCHEMA_VERSION => Err(DatabaseError::NewerSchema(version)),
        found => Ok(found != Some(SCHEMA_VERSION)),
    }
}

/// Runs the script if the schema is missing or older, and returns the version that the database had
/// before.
async fn install(client: &Client) -> Result<Option<i32>, tokio_postgres::Error> {
    client.batch_execute(BEGIN_MIGRATION).await?;
    let version_function =
        client.query_typed(&format!("SELECT {FROM_VERSION_FUNCTION}"), &[]).await?;
    let mut found = None;
    if !version_function.is_empty()
        && let Some(row) = client.query_typed(READ_VERSION, &[]).await?.pop()
    {
        found = Some(row.try_get(0)?);
    }
    if found.is_none_or(|version| version < SCHEMA_VERSION) {
        client.batch_execute(SCHEMA).await?;
    }
    client.batch_execute("COMMIT").await.map(|()| found)
}
