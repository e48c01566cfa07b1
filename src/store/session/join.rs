//! Joins the namespace on a new connection: `join.lua` compares what Redis has with what this session has
//! seen.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use redis::aio::MultiplexedConnection;

use super::{Session, SessionRole};
use crate::store::durability::position::Position;
use crate::store::error::{FORMAT, StoreError};
use crate::store::script::JOIN;
use crate::store::script::reply::decode;

impl Session {
    /// Runs `join.lua`, which finds out whether Redis still has all that this session has seen.
    pub(super) async fn join(
        &self,
        connection: &mut MultiplexedConnection,
    ) -> Result<(), StoreError> {
        #[derive(serde::Serialize)]
        struct Caller {
            /// The latest position that this session has seen.
            seen: Position,
            /// The latest commit that is confirmed. Redis has lost data if it lacks this.
            commit: Position,
            /// A confirmed commit has set state in the namespace, so a loss of data may have taken state.
            has_state: bool,
            /// The epochs whose last tokens the script returns, which tell what writes have survived.
            epochs: Vec<u64>,
            /// If Redis may have forgotten locks, it grants none until a lease of this many ms has ended.
            longest_lease: u64,
            /// The caller is a replica of the fleet, and not a client such as a command.
            is_replica: bool,
            is_durable: bool,
        }

        let known = self.durability.borrow().clone();
        let caller = Caller {
            seen: known.seen,
            commit: known.commit,
            has_state: known.has_state(),
            epochs: known.known_epochs(),
            longest_lease: self.longest_lease.load(Ordering::Relaxed),
            is_replica: self.role == SessionRole::Replica,
            is_durable: is_durable(connection).await?,
        };
        let mut script = self.script(&JOIN);
        // `FORMAT` is the version of the layout of our Redis keys. `join.lua` takes the same first three arguments as
        // the main script, where `state_bound` caps the state in a grant. A join asks for no grant, so 0 is a filler.
        let state_bound = 0;
        script
            .arg((FORMAT, &self.id, state_bound))
            .arg(rmp_serde::to_vec_named(&caller).unwrap_or_default());
        // `migrated_at` is the token at which the namespace was migrated from the older layout, or 0.
        let (summary, last_tokens, migrated_at) =
            decode(&script.invoke_async::<Vec<u8>>(connection).await?)?;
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
