//! Opens a connection to the first of a URL's servers that can be used, and limits how long we wait for a server.

use std::time::Duration;

use tokio::time::timeout;
use tokio_postgres::config::{ChannelBinding, SslMode, TargetSessionAttrs};
use tokio_postgres::error::SqlState;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, Config, NoTls, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::error::{DatabaseError, cause_of};
use crate::config::{DatabaseConfig, DatabaseServer, TlsUse};
use crate::tls::PemFiles;

/// The time allowed for one call. None of our calls waits for a handler.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
/// The time that each server has to accept a connection and its login, unless the URL has a `connect_timeout`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Connection {
    pub client: Client,
    _task: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

fn time_for_one_server(settings: &DatabaseConfig) -> Duration {
    let seconds = settings.url.number("connect_timeout").filter(|&seconds| seconds > 0);
    seconds.map_or(CONNECT_TIMEOUT, |seconds| Duration::from_secs(seconds.into()))
}

/// Opens a connection. The password and the PEM files are read again each time.
pub(super) async fn connect(settings: &DatabaseConfig) -> Result<Connection, DatabaseError> {
    let login = login_of(settings)?;
    let mut servers = settings.url.servers().to_vec();
    if settings.url.get("load_balance_hosts") == Some("random") {
        fastrand::shuffle(&mut servers);
    }
    let (limit, mut causes) = (time_for_one_server(settings), Vec::new());
    for server in &servers {
        let opened = timeout(limit, open_server(login.clone(), server, settings)).await;
        match opened.unwrap_or_else(|_| Err(format!("it has not answered in {limit:?}"))) {
            Ok(connection) => return Ok(connection),
            Err(cause) if servers.len() == 1 => causes.push(cause),
            Err(cause) => causes.push(format!("{}:{}: {cause}", server.host, server.port)),
        }
    }
    Err(DatabaseError::Unavailable(causes.join("; ")))
}

/// Returns the client's settings that are the same for each of the URL's servers.
fn login_of(settings: &DatabaseConfig) -> Result<Config, DatabaseError> {
    let (url, mut config) = (&settings.url, Config::new());
    let name = url.get("application_name").or(url.get("fallback_application_name"));
    config.application_name(name.unwrap_or("leasehold"));
    url.get("user").map(|user| config.user(user));
    url.get("dbname").map(|dbname| config.dbname(dbname));
    url.get("options").map(|options| config.options(options));
    let password =
        settings.read_password().map_err(|cause| DatabaseError::Unavailable(cause.to_string()))?;
    let password = password.as_ref().map(|secret| secret.expose()).or(url.get("password"));
    password.map(|password| config.password(password));
    config.channel_binding(match url.get("channel_binding") {
        Some("require") => ChannelBinding::Require,
        Some("disable") => ChannelBinding::Disable,
        _ => ChannelBinding::Prefer,
    });
    // Nearly every call of ours writes, so a standby is passed over whatever the URL allows.
    if url.servers().len() > 1 || url.get("target_session_attrs").is_some_and(|it| it != "any") {
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    }

    // To libpq, a zero stands for the system's default.
    let positive = |name| url.number(name).filter(|&number| number > 0);
    let seconds = |name| positive(name).map(|seconds| Duration::from_secs(seconds.into()));
    config.keepalives(url.number("keepalives") != Some(0));
    seconds("keepalives_idle").map(|idle| config.keepalives_idle(idle));
    seconds("keepalives_interval").map(|interval| config.keepalives_interval(interval));
    positive("keepalives_count").map(|count| config.keepalives_retries(count));
    positive("tcp_user_timeout")
        .map(|ms| config.tcp_user_timeout(Duration::from_millis(ms.into())));
    Ok(config)
}

async fn open_server(
    mut config: Config,
    server: &DatabaseServer,
    settings: &DatabaseConfig,
) -> Result<Connection, String> {
    config.host(&server.host).port(server.port);
    server.address.map(|address| config.hostaddr(address));
    let without_tls = || async { open(config.clone().ssl_mode(SslMode::Disable), NoTls).await };
    // PostgreSQL offers no TLS on a Unix socket, and libpq ignores `sslmode` there.
    let tls_use = if server.is_socket() { TlsUse::Never } else { settings.tls_use() };
    if tls_use == TlsUse::Never {
        return without_tls().await.map_err(|error| cause_of(&error));
    }
    let tls =
        PemFiles::read(&settings.tls_files())?.postgres_client_config(settings.verification())?;
    // With `Prefer`, the client library goes on in plain text by itself if the server has no TLS.
    let mode = if tls_use == TlsUse::Preferred { SslMode::Prefer } else { SslMode::Require };
    let with_tls =
        || async { open(config.clone().ssl_mode(mode), MakeRustlsConnect::new(tls)).await };
    match tls_use {
        TlsUse::Preferred => try_both(with_tls(), without_tls(), "without TLS").await,
        TlsUse::IfNeeded => try_both(without_tls(), with_tls(), "with TLS").await,
        TlsUse::Always | TlsUse::Never => with_tls().await.map_err(|error| cause_of(&error)),
    }
}

async fn open<T>(config: &Config, tls: T) -> Result<Connection, tokio_postgres::Error>
where
    T: MakeTlsConnect<Socket, Stream: Send + 'static>,
{
    let (client, connection_task) = config.connect(tls).await?;
    Ok(Connection { client, _task: AbortOnDropHandle::new(tokio::spawn(connection_task)) })
}

/// Connects in the `first` way. As libpq does, this tries the `second` if the handshake of TLS fails, or if
/// pg_hba.conf takes no connection of the first kind.
async fn try_both(
    first: impl Future<Output = Result<Connection, tokio_postgres::Error>>,
    second: impl Future<Output = Result<Connection, tokio_postgres::Error>>,
    second_is: &str,
) -> Result<Connection, String> {
    let error = match first.await {
        Ok(connection) => return Ok(connection),
        Err(error) => error,
    };
    // The client tells the kinds of its own errors apart only in their text.
    let has_failed_handshake = error.to_string().contains("TLS handshake");
    let is_refused = error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION);
    if !has_failed_handshake && !is_refused {
        return Err(cause_of(&error));
    }
    second.await.map_err(|second_error| {
        let mut causes = vec![cause_of(&error), cause_of(&second_error)];
        causes.dedup();
        causes.join(&format!("; and {second_is}: "))
    })
}

/// Limits the wait for a connection, which may have to try each server, or to be given back by another call.
pub(super) async fn with_connect_timeout<T>(
    settings: &DatabaseConfig,
    connecting: impl Future<Output = Result<T, DatabaseError>>,
) -> Result<T, DatabaseError> {
    let servers = u32::try_from(settings.url.servers().len()).unwrap_or(u32::MAX);
    let for_all = time_for_one_server(settings).saturating_mul(servers);
    within(for_all.saturating_add(CONNECT_TIMEOUT), connecting).await
}

pub(super) async fn with_response_timeout<T>(
    call: impl Future<Output = Result<T, DatabaseError>>,
) -> Result<T, DatabaseError> {
    within(RESPONSE_TIMEOUT, call).await
}

async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, DatabaseError>>,
) -> Result<T, DatabaseError> {
    let timed_out = || DatabaseError::Unavailable(format!("it has not answered in {limit:?}"));
    timeout(limit, call).await.unwrap_or_else(|_| Err(timed_out()))
}
