//! Connections, and one transaction on any of them. Nothing is kept in a session, so a pooler in
//! transaction mode may stand in between.

use std::time::Duration;

use deadpool::managed::{self, Metrics, Object, Pool, PoolError, RecycleError, RecycleResult};
use futures_util::future::join3;
use percent_encoding::percent_decode_str;
use tokio::time::timeout;
use tokio_postgres::config::SslMode;
use tokio_postgres::types::{FromSqlOwned, ToSql, Type};
use tokio_postgres::{Client, NoTls, Row};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::error::DatabaseError;
use crate::config::DatabaseConfig;
use crate::tls::Pems;

/// One for each kind of batch, one for upkeep, and two for the jobs whose rows are locked.
const MOST_CONNECTIONS: usize = 6;
/// For connecting and a call together. None of our calls waits for a handler.
const PATIENCE: Duration = Duration::from_secs(10);
/// A role's default may be another level. A replica that freezes in mid-call must not keep its locks.
const BEGIN: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'";

pub(super) struct Connection {
    pub client: Client,
    _task: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

/// Reads the password and the PEM files again for each connection.
pub(super) async fn connect(settings: &DatabaseConfig) -> Result<Connection, DatabaseError> {
    let (url, mut config) = (&settings.url, tokio_postgres::Config::new());
    config
        .host(percent_decode_str(url.host()).decode_utf8_lossy())
        .port(url.expose().port().unwrap_or(5432))
        .application_name("leasehold")
        .connect_timeout(PATIENCE / 2);
    if let Some(user) = url.username() {
        config.user(user);
    }
    if !url.path().is_empty() {
        config.dbname(url.path());
    }
    let password =
        settings.read_password().map_err(|cause| DatabaseError::Unavailable(cause.to_string()))?;
    if let Some(password) = password.or_else(|| url.password()) {
        config.password(password.expose());
    }

    let failed = |error| DatabaseError::unavailable(&error);
    let (client, task) = if settings.has_tls() {
        let tls = Pems::read(&settings.tls).and_then(|pems| pems.client_config());
        let tls = MakeRustlsConnect::new(tls.map_err(DatabaseError::Unavailable)?);
        let (client, link) =
            config.ssl_mode(SslMode::Require).connect(tls).await.map_err(failed)?;
        (client, tokio::spawn(link))
    } else {
        let (client, link) = config.connect(NoTls).await.map_err(failed)?;
        (client, tokio::spawn(link))
    };
    Ok(Connection { client, _task: AbortOnDropHandle::new(task) })
}

pub(super) async fn in_time<T>(
    call: impl Future<Output = Result<T, DatabaseError>>,
) -> Result<T, DatabaseError> {
    let silent = || DatabaseError::Unavailable(format!("it has not answered in {PATIENCE:?}"));
    timeout(PATIENCE, call).await.unwrap_or_else(|_| Err(silent()))
}

struct Connector(DatabaseConfig);

impl managed::Manager for Connector {
    type Type = Connection;
    type Error = DatabaseError;

    async fn create(&self) -> Result<Connection, DatabaseError> {
        connect(&self.0).await
    }

    async fn recycle(&self, old: &mut Connection, _: &Metrics) -> RecycleResult<DatabaseError> {
        if old.client.is_closed() { Err(RecycleError::message("closed")) } else { Ok(()) }
    }
}

/// They are made when first needed.
#[derive(Clone)]
pub(super) struct Connections(Pool<Connector>);

impl Connections {
    pub fn new(settings: &DatabaseConfig) -> Self {
        let pool = Pool::builder(Connector(settings.clone())).max_size(MOST_CONNECTIONS).build();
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
        let mut used = None;
        let rows = in_time(async {
            let connection = self.0.get().await.map_err(|error| match error {
                PoolError::Backend(error) => error,
                other => DatabaseError::Unavailable(other.to_string()),
            })?;
            let client = &used.insert(connection).client;
            // Requests are sent in the order in which they are first polled.
            let (begun, rows, committed) = join3(
                client.batch_execute(BEGIN),
                client.query_typed(statement, parameters),
                client.batch_execute("COMMIT"),
            )
            .await;
            Ok(begun.and(rows).and_then(|rows| committed.map(|()| rows))?)
        })
        .await;
        // After a failover, every old connection is silent or leads to a standby.
        if let Err(DatabaseError::Unavailable(_)) = rows {
            drop(used.map(Object::take));
            self.0.retain(|_, _| false);
        }
        rows
    }

    /// As `query`, for a statement that gives one value.
    pub async fn value<T: FromSqlOwned>(
        &self,
        statement: &str,
        parameters: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<T, DatabaseError> {
        let row = self.query(statement, parameters).await?.pop();
        Ok(row.ok_or_else(|| DatabaseError::Unavailable("it gave no row".into()))?.try_get(0)?)
    }
}
