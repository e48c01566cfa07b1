//! Joins the namespace on a new connection: `join.lua` compares what Redis has with what this session has seen.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use redis::aio::MultiplexedConnection;

use super::{Session, SessionRole, UNUSED_STATE_BOUND};
use crate::store::durability::position::NamespaceSummary;
use crate::store::error::{FORMAT, StoreError};
use crate::store::script::JOIN;
use crate::store::script::reply::decode;

/// What a session tells `join.lua`, which describes each field.
#[derive(serde::Serialize)]
struct JoiningSession {
    seen: (u64, u64),
    commit: (u64, u64),
    has_state: bool,
    epochs: Vec<u64>,
    longest_lease: u64,
    is_replica: bool,
    is_durable: bool,
}

impl Session {
    pub(super) async fn join(
        &self,
        connection: &mut MultiplexedConnection,
    ) -> Result<(), StoreError> {
        let known = self.durability.borrow().clone();
        let caller = JoiningSession {
            seen: (known.seen.epoch, known.seen.token),
            commit: (known.commit.epoch, known.commit.token),
            has_state: known.has_state(),
            epochs: known.known_epochs(),
            longest_lease: self.longest_lease.load(Ordering::Relaxed),
            is_replica: self.role == SessionRole::Replica,
            is_durable: is_durable(connection).await?,
        };
        let mut script = self.script(&JOIN);
        script.arg((FORMAT, &self.id, UNUSED_STATE_BOUND));
        script.arg(rmp_serde::to_vec_named(&caller).unwrap_or_default());
        let (summary, last_tokens, migrated_at): (NamespaceSummary, _, _) =
            decode(&script.invoke_async::<Vec<u8>>(connection).await?)?;
        self.checkpointed_jobs.add(&summary.checkpointed_jobs);
        self.migrated_at.store(migrated_at, Ordering::Relaxed);
        self.durability.send_modify(|durability| durability.note_join(&summary, last_tokens));
        Ok(())
    }
}

/// Whether Redis is known to write each command to its disk before it answers. Hosted services rename
/// or forbid CONFIG, and the answer is then false.
async fn is_durable(connection: &mut MultiplexedConnection) -> Result<bool, StoreError> {
    let mut command = redis::cmd("CONFIG");
    command.arg("GET").arg("appendonly").arg("appendfsync");
    let settings: HashMap<String, String> = match command.query_async(connection).await {
        Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => HashMap::new(),
        settings => settings?,
    };
    let is = |name, value| settings.get(name).is_some_and(|set| set == value);
    Ok(is("appendonly", "yes") && is("appendfsync", "always"))
}
