//! The server's settings that bear on jobs, for `doctor`.

use std::collections::BTreeMap;

use super::connect::Connections;
use super::error::DatabaseError;

pub(crate) struct ServerFacts {
    pub version: String,
    /// Those of `fsync`, `synchronous_commit` and `autovacuum` that are off, for our role.
    pub switched_off: Vec<String>,
}

pub(super) async fn read_facts(connections: &Connections) -> Result<ServerFacts, DatabaseError> {
    let statement = "SELECT name, setting FROM pg_settings \
                     WHERE name IN ('server_version', 'fsync', 'synchronous_commit', 'autovacuum')";
    let rows = connections.query(statement, &[]).await?;
    let settings = rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
    let mut settings: BTreeMap<String, String> = settings.collect::<Result<_, DatabaseError>>()?;
    let version = settings.remove("server_version").unwrap_or_default();
    let off = settings.into_iter().filter(|(_, value)| value == "off");
    Ok(ServerFacts { version, switched_off: off.map(|(name, _)| name).collect() })
}
