//! Opening connections.

use std::sync::atomic::{AtomicUsize, Ordering};

use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::uri::AMQPUri;
use lapin::{Connection, ConnectionProperties, DefaultConnectionBuilder};

use super::{BrokerError, PATIENCE, in_time};
use crate::config::{AmqpConfig, SecretUrl};

/// In seconds, unless the URL asks for another. A dead peer is noticed after two.
const HEARTBEAT: u16 = 10;

pub(super) struct Connector {
    config: AmqpConfig,
    /// The URL to try first: the last that worked.
    preferred: AtomicUsize,
}

impl Connector {
    pub fn new(config: AmqpConfig) -> Self {
        Self { config, preferred: AtomicUsize::new(0) }
    }

    /// Tries each node once. `purpose` names the connection in the broker's listings.
    pub async fn connect(&self, purpose: &str) -> Result<Connection, BrokerError> {
        let urls = self.config.url.iter().enumerate().cycle();
        let mut failure = BrokerError::Silent;
        for (index, url) in
            urls.skip(self.preferred.load(Ordering::Relaxed)).take(self.config.url.len())
        {
            match self.connect_to(url, purpose).await {
                Ok(connection) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    return Ok(connection);
                }
                Err(cause) => {
                    failure =
                        BrokerError::Connect { url: url.to_string(), cause: cause.to_string() }
                }
            }
        }
        Err(failure)
    }

    async fn connect_to(
        &self,
        url: &SecretUrl,
        purpose: &str,
    ) -> Result<Connection, Box<dyn std::error::Error + Send + Sync>> {
        // The library's parser quotes the URL in its errors, so it is not shown the password.
        let mut public = url.expose().clone();
        let _ = public.set_password(None);
        let mut uri: AMQPUri = public.as_str().parse()?;
        if let Some(password) = self.config.read_password()?.or_else(|| url.password()) {
            password.expose().clone_into(&mut uri.authority.userinfo.password);
        }
        if uri.vhost.is_empty() {
            uri.vhost = "/".to_owned();
        }
        uri.query.heartbeat.get_or_insert(HEARTBEAT);
        uri.query.connection_timeout.get_or_insert(PATIENCE.as_millis() as u64 / 2);

        let tls = &self.config.tls;
        let identity = tls
            .read_identity()?
            .map(|(cert, key)| OwnedIdentity::PKCS8 { pem: cert.into(), key: key.into() });
        let name = format!("leasehold: {purpose}");
        let builder = DefaultConnectionBuilder::new()?
            .with_uri(uri)
            .with_tls_config(OwnedTLSConfig { identity, cert_chain: tls.read_ca()? })
            .with_properties(ConnectionProperties::default().with_connection_name(name.into()));
        in_time(builder.connect()).await.map_err(|error| match error {
            BrokerError::Amqp(cause) => cause.into(),
            other => other.into(),
        })
    }
}

/// Closes politely, if the broker lets us do so at once.
pub(super) async fn close(connection: &Connection) {
    let closing = connection.close(200, "closing".into());
    let _ = tokio::time::timeout(std::time::Duration::from_secs(1), closing).await;
}
