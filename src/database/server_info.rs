//! Reads the server's version and the settings that bear on jobs, for `doctor`.

use std::collections::BTreeMap;

use super::error::DatabaseError;
use super::pool::ConnectionPool;

pub(crate) struct ServerInfo {
    pub version: String,
    /// Which of the settings `fsync`, `synchronous_commit` and `autovacuum` are off for our role.
    pub switched_off: Vec<String>,
}

pub(super) async fn read_server_info(pool: &ConnectionPool) -> Result<ServerInfo, DatabaseError> {
    let statement = "SELECT name, setting FROM pg_settings \
                     WHERE name IN ('server_version', 'fsync', 'synchronous_commit', 'autovacuum')";
    let rows = pool.query(statement, &[]).await?;
    let settings = rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
    let mut settings: BTreeMap<String, String> = settings.collect::<Result<_, DatabaseError>>()?;
    let version = settings.remove("server_version").unwrap_or_default();
    let off = settings.into_iter().filter(|(_, value)| value == "off");
    Ok(ServerInfo { version, switched_off: off.map(|(name, _)| name).collect() })
}
