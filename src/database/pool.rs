//! A pool of connections, which runs each statement in a transaction of its own. Nothing is kept in
//! a session, so a pooler in transaction mode, such as PgBouncer, may stand before the server.

use deadpool::managed::{self, Metrics, Object, Pool, PoolError, RecycleError, RecycleResult};
use futures_util::TryFutureExt;
use futures_util::future::join3;
use tokio_postgres::Row;
use tokio_postgres::types::{FromSqlOwned, ToSql, Type};

use super::connect::{Connection, connect, with_connect_timeout, with_response_timeout};
use super::error::DatabaseError;
use crate::config::DatabaseConfig;

/// Claims, revocations and confirmations are each combined into one statement at a time, and so take three connections.
/// One is for checks and for deleting expired rows, and one for the outbox. Two are for requests that get a statement to themselves after
/// meeting a locked row, which may keep their connections while they wait for that row.
const MAX_CONNECTIONS: usize = 7;
/// The start of each transaction. It names the isolation level, as a role's default may be another.
/// The timeout keeps a replica that freezes in mid-call from holding on to its row locks.
const BEGIN: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'";

struct Connector(DatabaseConfig);

impl managed::Manager for Connector {
    type Type = Connection;
    type Error = DatabaseError;

    async fn create(&self) -> Result<Connection, DatabaseError> {
        Box::pin(connect(&self.0)).await
    }

    async fn recycle(&self, old: &mut Connection, _: &Metrics) -> RecycleResult<DatabaseError> {
        if old.client.is_closed() { Err(RecycleError::message("closed")) } else { Ok(()) }
    }
}

/// The connections to one database, each opened when it is first needed.
#[derive(Clone)]
pub(super) struct ConnectionPool(Pool<Connector>);

impl ConnectionPool {
    pub fn new(settings: &DatabaseConfig) -> Self {
        let pool = Pool::builder(Connector(settings.clone())).max_size(MAX_CONNECTIONS).build();
        #[allow(clippy::expect_used, reason = "only a pool with timeouts can fail to be built")]
        Self(pool.expect("the pool has no timeouts"))
    }

    pub fn settings(&self) -> &DatabaseConfig {
        &self.0.manager().0
    }

    /// Runs one statement in a transaction of its own, in one round trip.
    pub async fn query(
        &self,
        statement: &str,
        parameters: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<Row>, DatabaseError> {
        let connecting = self.0.get().map_err(|error| match error {
            PoolError::Backend(error) => error,
            other => DatabaseError::Unavailable(other.to_string()),
        });
        let mut used = None;
        let calling = async {
            let connection = with_connect_timeout(self.settings(), connecting).await?;
            let client = &used.insert(connection).client;
            with_response_timeout(async {
                // Requests are sent in the order in which they are first polled.
                let (begun, rows, committed) = join3(
                    client.batch_execute(BEGIN),
                    client.query_typed(statement, parameters),
                    client.batch_execute("COMMIT"),
                )
                .await;
                Ok(begun.and(rows).and_then(|rows| committed.map(|()| rows))?)
            })
            .await
        };
        let rows = calling.await;
        // Drop the idle connections too: after a failover, every old one is silent or leads to a
        // standby.
        if let Err(DatabaseError::Unavailable(_)) = rows {
            drop(used.map(Object::take));
            self.0.retain(|_, _| false);
        }
        rows
    }

    /// Runs a statement that gives one row, as `query` does.
    pub async fn query_row(
        &self,
        statement: &str,
        parameters: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Row, DatabaseError> {
        let row = self.query(statement, parameters).await?.pop();
        row.ok_or_else(|| DatabaseError::Unavailable("it gave no row".into()))
    }

    /// Runs a statement that gives one value, as `query` does.
    pub async fn query_value<T: FromSqlOwned>(
        &self,
        statement: &str,
        parameters: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<T, DatabaseError> {
        Ok(self.query_row(statement, parameters).await?.try_get(0)?)
    }
}
