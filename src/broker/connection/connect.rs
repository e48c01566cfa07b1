//! Opening a connection to whichever of the configured RabbitMQ nodes answers.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use async_compat::Compat;
use lapin::options::ConfirmSelectOptions;
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::tcp::{AMQPUriTcpExt, OwnedIdentity, OwnedTLSConfig};
use lapin::uri::AMQPUri;
use lapin::{AsyncTcpStream, Channel, Connect, ConnectionProperties};

use super::frame_filter::FrameFilter;
use crate::broker::error::{BrokerError, RESPONSE_TIMEOUT, with_timeout};
use crate::broker::message::unreadable::UnparsedParts;
use crate::config::{AmqpConfig, SecretUrl};

/// The heartbeat interval, unless the URL asks for another. A dead peer is noticed after two.
const HEARTBEAT_SECONDS: u16 = 10;

#[derive(Clone, Copy)]
pub(crate) enum Transport {
    Direct,
    /// The connection goes through a [`FrameFilter`].
    Filtered,
}

pub(crate) struct Connection {
    inner: lapin::Connection,
    pub frame_filter: Option<Arc<FrameFilter>>,
}

impl Connection {
    pub fn status(&self) -> &lapin::ConnectionStatus {
        self.inner.status()
    }

    pub async fn channel(&self) -> Result<Channel, BrokerError> {
        with_timeout(self.inner.create_channel()).await
    }

    /// Opens a channel on which the broker confirms each message.
    pub async fn confirming_channel(&self) -> Result<Channel, BrokerError> {
        let channel = self.channel().await?;
        with_timeout(channel.confirm_select(ConfirmSelectOptions::default())).await?;
        Ok(channel)
    }

    /// The broker's version, which only a filtered connection knows.
    pub fn broker_version(&self) -> Option<&str> {
        self.frame_filter.as_ref()?.version.get().map(String::as_str)
    }

    /// Takes the parts of a delivery that the frame filter has withheld from `lapin`, if there are any.
    pub fn take_unparsed(&self, channel: &Channel, tag: u64) -> Option<UnparsedParts> {
        self.frame_filter.as_ref()?.take_unparsed(channel.id(), tag)
    }

    /// Closes the connection, and waits only briefly for the broker to agree.
    pub async fn close(&self) {
        let closing = self.inner.close(REPLY_SUCCESS, "closing".into());
        let _ = tokio::time::timeout(Duration::from_secs(1), closing).await;
    }
}

pub(crate) struct Connector {
    pub config: AmqpConfig,
    /// The index of the URL to try first, which is the last that worked.
    preferred: AtomicUsize,
}

impl Connector {
    pub fn new(config: AmqpConfig) -> Self {
        Self { config, preferred: AtomicUsize::new(0) }
    }

    /// Tries each node once. `purpose` names the connection in the broker's listings.
    pub async fn connect(
        &self,
        purpose: &str,
        transport: Transport,
    ) -> Result<Connection, BrokerError> {
        let urls = self.config.url.iter().enumerate().cycle();
        let mut failure = BrokerError::TimedOut;
        for (index, url) in
            urls.skip(self.preferred.load(Ordering::Relaxed)).take(self.config.url.len())
        {
            // Boxed, or every future that may have to connect would carry a TLS handshake's size.
            match Box::pin(self.connect_to(url, purpose, transport)).await {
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
        transport: Transport,
    ) -> Result<Connection, Box<dyn std::error::Error + Send + Sync>> {
        // `lapin` quotes the URL in its parse errors, so it gets the URL without the password.
        let mut public = url.expose().clone();
        let _ = public.set_password(None);
        let mut uri: AMQPUri = public.as_str().parse()?;
        if let Some(password) = self.config.read_password()?.or_else(|| url.password()) {
            password.expose().clone_into(&mut uri.authority.userinfo.password);
        }
        if uri.vhost.is_empty() {
            uri.vhost = "/".to_owned();
        }
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        uri.query.connection_timeout.get_or_insert(RESPONSE_TIMEOUT.as_millis() as u64 / 2);

        let tls = &self.config.tls;
        let identity = tls
            .read_identity()?
            .map(|(cert, key)| OwnedIdentity::PKCS8 { pem: cert.into(), key: key.into() });
        let tls = OwnedTLSConfig { identity, cert_chain: tls.read_ca()? };
        let name = format!("leasehold: {purpose}");
        let properties = ConnectionProperties::default().with_connection_name(name.into());
        match with_timeout(Box::pin(open(uri, tls, properties, transport))).await {
            Ok(connection) => Ok(connection),
            Err(BrokerError::Amqp(cause)) => Err(cause.into()),
            Err(other) => Err(other.into()),
        }
    }
}

async fn open(
    uri: AMQPUri,
    tls: OwnedTLSConfig,
    properties: ConnectionProperties,
    transport: Transport,
) -> lapin::Result<Connection> {
    let runtime = lapin::runtime::default_runtime()?;
    if let Transport::Direct = transport {
        let inner = Connect::connect_with_config(uri, properties, tls, runtime).await?;
        return Ok(Connection { inner, frame_filter: None });
    }
    let frame_filter = Arc::new(FrameFilter::default());
    let broker = uri.connect_with_config_async(tls.as_ref(), &runtime).await?;
    let socket = parking_lot::Mutex::new(Some(frame_filter.start(Compat::new(broker))?));
    // `lapin` asks this closure for its socket. The frame filter has only one, so a second call fails.
    let give_socket = move |_, _| {
        let socket = socket.lock().take().map(|socket| AsyncTcpStream::Plain(Compat::new(socket)));
        std::future::ready(
            socket.ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected).into()),
        )
    };
    let inner = lapin::Connection::connector(uri, runtime, give_socket, properties).await?;
    frame_filter.frame_max.store(inner.configuration().frame_max(), Ordering::Relaxed);
    Ok(Connection { inner, frame_filter: Some(frame_filter) })
}
