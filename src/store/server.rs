//! The server's own settings, as far as they bear on keeping locks and commits.

use std::collections::HashMap;

use redis::InfoDict;
use redis::aio::MultiplexedConnection;

use super::{Store, StoreError, permissions};

/// What a hosted service does not tell is `None`.
#[derive(Default)]
pub(crate) struct ServerSettings {
    pub version: Option<String>,
    /// `maxmemory-policy`.
    pub eviction: Option<String>,
    pub is_full: bool,
    /// `appendonly`.
    pub appends: Option<bool>,
    /// `appendfsync`.
    pub fsync: Option<String>,
    pub cannot_save: bool,
    pub replicas: u64,
}

/// Whether Redis writes each command to its disk before it answers. Hosted services rename or forbid
/// CONFIG, and then that is not known.
pub(super) async fn is_durable(connection: &mut MultiplexedConnection) -> Result<bool, StoreError> {
    let mut command = redis::cmd("CONFIG");
    command.arg("GET").arg("appendonly").arg("appendfsync");
    let settings: HashMap<String, String> = match command.query_async(connection).await {
        Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => HashMap::new(),
        settings => settings?,
    };
    let is = |name, value| settings.get(name).is_some_and(|set| set == value);
    Ok(is("appendonly", "yes") && is("appendfsync", "always"))
}

impl Store {
    /// Resolves once Redis answers, though it may grant nothing.
    pub async fn answering(&self) {
        self.0.session.until(|health| health.connection().is_ok()).await;
    }

    /// What the user lacks to publish on our channels, if anything.
    pub async fn check_channels(&self) -> Result<Option<String>, StoreError> {
        permissions::check_channels(&mut self.connection()?, &self.key("")).await
    }

    /// Reads INFO where it can, as hosted services often forbid CONFIG.
    pub async fn server_settings(&self) -> Result<ServerSettings, StoreError> {
        let (info,): (InfoDict,) = self.query(redis::pipe().cmd("INFO")).await?;
        let config: Result<(HashMap<String, String>,), _> =
            self.query(redis::pipe().cmd("CONFIG").arg("GET").arg("appendfsync")).await;
        let number = |key| info.get::<u64>(key).unwrap_or(0);
        let has_failed = |key| info.get::<String>(key).is_some_and(|status| status == "err");
        Ok(ServerSettings {
            version: info.get("redis_version"),
            eviction: info.get("maxmemory_policy"),
            is_full: (1..=number("used_memory")).contains(&number("maxmemory")),
            appends: info.get::<u8>("aof_enabled").map(|enabled| enabled == 1),
            fsync: config.ok().and_then(|(mut config,)| config.remove("appendfsync")),
            cannot_save: has_failed("aof_last_write_status")
                || has_failed("rdb_last_bgsave_status"),
            replicas: number("connected_slaves"),
        })
    }
}
