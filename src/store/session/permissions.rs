//! Checks, before any job runs, that Redis's user may do what jobs need.

use std::sync::LazyLock;

use redis::Script;
use redis::aio::MultiplexedConnection;

use crate::store::error::StoreError;
use crate::store::script::command_words;

static PERMISSIONS: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("permissions.lua")));

/// Lists the commands, the kinds of key and the channels that the user may not use.
pub(super) async fn forbidden(
    connection: &mut MultiplexedConnection,
    prefix: &str,
) -> Result<(Vec<String>, Vec<String>, Vec<String>), StoreError> {
    let mut script = PERMISSIONS.key(format!("{prefix}meta"));
    Ok(script.arg(command_words()).invoke_async(connection).await?)
}

/// Fails if commands or keys are forbidden.
pub(super) async fn check(
    connection: &mut MultiplexedConnection,
    prefix: &str,
) -> Result<(), StoreError> {
    let (commands, keys, _) = forbidden(connection, prefix).await?;
    if commands.is_empty() && keys.is_empty() {
        return Ok(());
    }
    let rules: String =
        commands.iter().map(|command| format!(" +{}", command.to_lowercase())).collect();
    Err(StoreError::Unavailable(format!(
        "its user may not use {}; run: redis-cli ACL SETUSER <user> '~{prefix}*'{rules}",
        [commands, keys].concat().join(", ")
    )))
}
