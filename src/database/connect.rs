//! Connections, and one transaction on any of them. Nothing is kept in a session, so a pooler in
//! transaction mode may stand in between.

use std::time::Duration;

use deadpool::managed::{self, Metrics, Object, Pool, PoolError, RecycleError, RecycleResult};
use futures_util::future::join3;
use percent_encoding::percent_decode_str;
use tokio::time::timeout;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::error::SqlState;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::types::{FromSqlOwned, ToSql, Type};
use tokio_postgres::{Client, Config, NoTls, Row, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::error::{DatabaseError, cause_of};
use crate::config::{DatabaseConfig, TlsMode};
use crate::tls::{Pems, unverified_client_config};

/// One for each kind of batch, one for upkeep, and two for the jobs whose rows are locked.
const MAX_CONNECTIONS: usize = 6;
/// For connecting and a call together. None of our calls waits for a handler.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
/// A role's default may be another level. A replica that freezes in mid-call must not keep its locks.
const BEGIN: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'";

pub(super) struct Connection {
    pub client: Client,
    _task: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

/// Reads the password and the PEM files again for each connection.
pub(super) async fn connect(settings: &DatabaseConfig) -> Result<Connection, DatabaseError> {
    let (url, mut config) = (&settings.url, Config::new());
    config
        .host(percent_decode_str(url.host()).decode_utf8_lossy())
        .port(url.expose().port().unwrap_or(5432))
        .application_name("leasehold")
        .connect_timeout(RESPONSE_TIMEOUT / 2);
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

    let is_socket = matches!(config.get_hosts(), [Host::Unix(_)]);
    match settings.tls_mode() {
        TlsMode::Verified => {
            let tls = Pems::read(&settings.tls).and_then(|pems| pems.client_config());
            let tls = MakeRustlsConnect::new(tls.map_err(DatabaseError::Unavailable)?);
            let opened = open(config.ssl_mode(SslMode::Require), tls).await;
            opened.map_err(|error| DatabaseError::unavailable(&error))
        }
        TlsMode::Preferred if !is_socket => open_preferring_tls(&mut config).await,
        TlsMode::Preferred | TlsMode::Off => {
            open(&config, NoTls).await.map_err(|error| DatabaseError::unavailable(&error))
        }
    }
}

async fn open<T>(config: &Config, tls: T) -> Result<Connection, tokio_postgres::Error>
where
    T: MakeTlsConnect<Socket, Stream: Send + 'static>,
{
    let (client, link) = config.connect(tls).await?;
    Ok(Connection { client, _task: AbortOnDropHandle::new(tokio::spawn(link)) })
}

/// The client goes on in plain text by itself if the server has no TLS. As libpq does, this also
/// tries plain text if the handshake fails, or pg_hba.conf takes no connection with TLS.
async fn open_preferring_tls(config: &mut Config) -> Result<Connection, DatabaseError> {
    let tls = unverified_client_config().map_err(DatabaseError::Unavailable)?;
    let first = match open(config.ssl_mode(SslMode::Prefer), MakeRustlsConnect::new(tls)).await {
        Ok(connection) => return Ok(connection),
        Err(error) => error,
    };
    // The client tells the kinds of its own errors apart only in their text.
    let has_failed_handshake = first.to_string().contains("TLS handshake");
    let is_refused = first.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION);
    if !has_failed_handshake && !is_refused {
        return Err(DatabaseError::unavailable(&first));
    }
    open(config, NoTls).await.map_err(|second| {
        let mut causes = vec![cause_of(&first), cause_of(&second)];
        causes.dedup();
        DatabaseError::Unavailable(causes.join("; and without TLS: "))
    })
}

pub(super) async fn in_time<T>(
    call: impl Future<Output = Result<T, DatabaseError>>,
) -> Result<T, DatabaseError> {
    let silent =
        || DatabaseError::Unavailable(format!("it has not answered in {RESPONSE_TIMEOUT:?}"));
    timeout(RESPONSE_TIMEOUT, call).await.unwrap_or_else(|_| Err(silent()))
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
