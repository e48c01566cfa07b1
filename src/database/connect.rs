//! Opens a connection to PostgreSQL, with or without TLS, and limits how long we wait for the server.

use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio::time::timeout;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::error::SqlState;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, Config, NoTls, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::error::{DatabaseError, cause_of};
use crate::config::{DatabaseConfig, TlsMode};
use crate::tls::{PemFiles, unverified_client_config};

/// The time allowed for connecting and one call together. None of our calls waits for a handler.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Connection {
    pub client: Client,
    _task: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

/// Opens a connection. The password and the PEM files are read again each time.
pub(super) async fn connect(settings: &DatabaseConfig) -> Result<Connection, DatabaseError> {
    let url = &settings.url;
    let mut config = Config::new();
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

    // A host that decodes to a path names a Unix socket, on which PostgreSQL offers no TLS.
    let is_socket = matches!(config.get_hosts(), [Host::Unix(_)]);
    match settings.tls_mode() {
        TlsMode::Verified => {
            let tls = PemFiles::read(&settings.tls).and_then(|pems| pems.client_config());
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
    let (client, connection_task) = config.connect(tls).await?;
    Ok(Connection { client, _task: AbortOnDropHandle::new(tokio::spawn(connection_task)) })
}

/// Connects with TLS if it can. The client library falls back to plain text by itself if the server
/// has no TLS. As libpq does, this function also tries plain text if the handshake fails, or if
/// pg_hba.conf takes no connection with TLS.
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

pub(super) async fn with_response_timeout<T>(
    call: impl Future<Output = Result<T, DatabaseError>>,
) -> Result<T, DatabaseError> {
    let timed_out =
        || DatabaseError::Unavailable(format!("it has not answered in {RESPONSE_TIMEOUT:?}"));
    timeout(RESPONSE_TIMEOUT, call).await.unwrap_or_else(|_| Err(timed_out()))
}
