//! Reads the Redis server's own settings, as far as they bear on keeping locks and commits.

use std::collections::HashMap;

use redis::InfoDict;

use super::permissions;
use crate::store::error::StoreError;
use crate::store::handle::Store;

/// The server's settings. A setting that a hosted service hides is `None`.
#[derive(Default)]
pub(crate) struct ServerSettings {
    pub version: Option<String>,
    /// The setting `maxmemory-policy`.
    pub eviction: Option<String>,
    /// Redis has a `maxmemory`, and has reached it.
    pub is_full: bool,
    /// The setting `appendonly`.
    pub appends: Option<bool>,
    /// The setting `appendfsync`.
    pub fsync: Option<String>,
    /// The last write of the append-only file, or the last snapshot, has failed.
    pub cannot_save: bool,
    pub replicas: u64,
}

impl Store {
    /// Resolves once Redis answers, though it may not grant locks yet.
    pub async fn until_answering(&self) {
        self.0.session.until(|health| health.connection().is_ok()).await;
    }

    /// If Redis's user may not publish on our channels, returns the problem and the command that fixes it. The
    /// problem only makes things slower.
    pub async fn check_channels(&self) -> Result<Option<String>, StoreError> {
        let prefix = &self.0.session.prefix;
        let (.., channels) = permissions::forbidden(&mut self.connection()?, prefix).await?;
        Ok((!channels.is_empty()).then(|| {
            format!(
                "its user may not publish on the channels {}…, so waiting jobs and `state watch` must poll; \
                 run: redis-cli ACL SETUSER <user> +spublish +ssubscribe '&{prefix}*'",
                channels.join("… and ")
            )
        }))
    }

    /// Reads INFO where it can, as hosted services often forbid CONFIG.
    pub async fn server_settings(&self) -> Result<ServerSettings, StoreError> {
        let info: InfoDict = self.query_one(redis::pipe().cmd("INFO")).await?;
        let config: Result<HashMap<String, String>, _> =
            self.query_one(redis::pipe().cmd("CONFIG").arg("GET").arg("appendfsync")).await;
        let number = |key| info.get::<u64>(key).unwrap_or(0);
        let has_failed = |key| info.get::<String>(key).is_some_and(|status| status == "err");
        Ok(ServerSettings {
            version: info.get("redis_version"),
            eviction: info.get("maxmemory_policy"),
            is_full: (1..=number("used_memory")).contains(&number("maxmemory")),
            appends: info.get::<u8>("aof_enabled").map(|enabled| enabled == 1),
            fsync: config.ok().and_then(|mut config| config.remove("appendfsync")),
            cannot_save: has_failed("aof_last_write_status")
                || has_failed("rdb_last_bgsave_status"),
            replicas: number("connected_slaves"),
        })
    }
}
