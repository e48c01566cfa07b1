//! Finds the Redis node that has our namespace, and connects to it.
//!
//! A namespace lives in one Cluster slot, so one node is all that we ever talk to, whether Redis
//! runs alone, under Sentinel or as a Cluster.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo,
    ProtocolVersion, PushInfo, PushKind, RedisConnectionInfo, RedisFuture, RedisResult,
    TlsCertificates, Value, from_redis_value_ref,
};
use tokio::sync::mpsc;

use crate::config::{RedisConfig, Secret, SecretUrl, SentinelConfig, TlsConfig};
use crate::store::error::StoreError;

/// Redis counts as silent if it takes longer than this to accept a connection or to answer.
pub(in crate::store) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);
/// There are several sentinels, so a silent one is given up on sooner.
const SENTINEL_TIMEOUT: Duration = Duration::from_secs(1);
const REDIS_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;
/// The search for the primary follows redirects through at most this many nodes.
const MAX_NODES_ASKED: usize = 3;

type Address = (String, u16);

/// A node, with all that is needed to log in to it.
pub(in crate::store) struct Node {
    client: Client,
    pub address: Address,
    database: i64,
}

/// Sends a connection to one IP address, whatever name its certificate is checked for.
struct ResolveTo(IpAddr);

impl AsyncDNSResolver for ResolveTo {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move { Ok(Box::new(std::iter::once(SocketAddr::new(self.0, port))) as _) })
    }
}

fn address_of(url: &SecretUrl, default_port: u16) -> Address {
    (url.host().to_owned(), url.expose().port().unwrap_or(default_port))
}

fn unavailable(problem: impl std::fmt::Display) -> StoreError {
    StoreError::Unavailable(problem.to_string())
}

impl Node {
    /// Describes the node at `address`, with the scheme, login and database of `url`. Under TLS its
    /// certificate must be for `name`.
    fn new(
        url: &SecretUrl,
        address: Address,
        name: &str,
        password: Option<Secret>,
        tls: &TlsConfig,
    ) -> Result<Self, StoreError> {
        let database = url.path().parse().unwrap_or(0);
        let mut login =
            RedisConnectionInfo::default().set_protocol(ProtocolVersion::RESP3).set_db(database);
        if let Some(username) = url.username() {
            login = login.set_username(username);
        }
        if let Some(password) = password.or_else(|| url.password()) {
            login = login.set_password(password.expose());
        }
        let info = |address: ConnectionAddr| {
            // A call that we have given up on, and have repeated, must not reach Redis later still.
            // With no linger time, closing the socket discards what it has not sent.
            let tcp = TcpSettings::default().set_nodelay(true).set_linger_time(Duration::ZERO);
            address
                .into_connection_info()
                .map(|info| info.set_redis_settings(login).set_tcp_settings(tcp))
        };
        let (host, port) = (name.to_owned(), address.1);
        let client = if url.expose().scheme() == "rediss" {
            let identity = tls.read_identity()?;
            let certificates = TlsCertificates {
                root_cert: tls.read_ca()?.map(String::into_bytes),
                client_tls: identity.map(|(cert, key)| ClientTlsConfig {
                    client_cert: cert.into(),
                    client_key: key.into(),
                }),
            };
            let address = ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None };
            Client::build_with_tls(info(address)?, certificates)?
        } else {
            Client::open(info(ConnectionAddr::Tcp(host, port))?)?
        };
        Ok(Self { client, address, database })
    }

    /// Connects to the node at `address`. A Cluster and Sentinel announce IP addresses, while
    /// certificates mostly name hosts. So a node that is known by its IP address may instead have a
    /// certificate for a host in `redis.url`.
    async fn open(
        config: &RedisConfig,
        url: &SecretUrl,
        address: Address,
    ) -> Result<(Self, MultiplexedConnection), StoreError> {
        let is_ip = address.0.parse::<IpAddr>().is_ok();
        let mut other_names = config.url.iter().map(SecretUrl::host).filter(|_| is_ip);
        let mut name = address.0.as_str();
        loop {
            let node = Self::new(url, address.clone(), name, config.read_password()?, &config.tls)?;
            match node.connect(AsyncConnectionConfig::new(), RESPONSE_TIMEOUT).await {
                // The `redis` crate gives only the text of a TLS error.
                Err(error) if error.to_string().contains("not valid for name") => {
                    name = other_names.find(|other| *other != name).ok_or(error)?;
                }
                connected => return Ok((node, connected?)),
            }
        }
    }

    /// Connects to the primary that holds `key`, starting at `address` and following a Cluster's
    /// redirects.
    async fn open_primary(
        config: &RedisConfig,
        url: &SecretUrl,
        mut address: Address,
        key: &str,
    ) -> Result<(Self, MultiplexedConnection), StoreError> {
        for _ in 0..MAX_NODES_ASKED {
            let (node, mut connection) = Self::open(config, url, address).await?;
            // The probe is a write, so that a Cluster redirects it and a replica of Redis refuses it.
            // It changes nothing.
            let Err(error) = redis::cmd("HDEL").arg(key).arg("").exec_async(&mut connection).await
            else {
                return Ok((node, connection));
            };
            // ASK means that the slot is moving, and no node can serve the namespace until it has moved.
            if error.code() == Some("ASK") {
                return Err(error.into());
            }
            address =
                match error.redirect_node().and_then(|(target, _slot)| target.rsplit_once(':')) {
                    // An empty host means the one that answered.
                    Some(("", port)) => (node.address.0, port.parse().map_err(unavailable)?),
                    Some((host, port)) => (host.to_owned(), port.parse().map_err(unavailable)?),
                    None => return Err(node.error_with_address(error)),
                };
        }
        Err(unavailable("the Cluster's nodes do not agree on who has this namespace's slot"))
    }

    fn error_with_address(&self, error: redis::RedisError) -> StoreError {
        unavailable(format_args!("{}:{}: {error}", self.address.0, self.address.1))
    }

    async fn connect(
        &self,
        options: AsyncConnectionConfig,
        time_limit: Duration,
    ) -> Result<MultiplexedConnection, StoreError> {
        let mut options =
            options.set_connection_timeout(Some(time_limit)).set_response_timeout(Some(time_limit));
        if let Ok(ip) = self.address.0.parse() {
            options = options.set_dns_resolver(ResolveTo(ip));
        }
        self.client
            .get_multiplexed_async_connection_with_config(&options)
            .await
            .map_err(|error| self.error_with_address(error))
    }

    pub async fn another_connection(&self) -> Result<MultiplexedConnection, StoreError> {
        self.connect(AsyncConnectionConfig::new(), RESPONSE_TIMEOUT).await
    }

    /// Subscribes on a connection of its own: Redis drops a subscriber whose replies pile up.
    pub async fn subscribe(&self, channel: &str) -> Result<Subscription, StoreError> {
        let (sender, pushes) = mpsc::unbounded_channel();
        let mut connection = self
            .connect(AsyncConnectionConfig::new().set_push_sender(sender), RESPONSE_TIMEOUT)
            .await?;
        match redis::cmd("SSUBSCRIBE").arg(channel).exec_async(&mut connection).await {
            // A user without the permission can do without messages, as whoever waits for one also polls.
            Err(error) if error.code() != Some("NOPERM") => Err(error.into()),
            _ => Ok(Subscription {
                connection,
                messages: ChannelMessages(pushes),
                database: self.database,
            }),
        }
    }
}

/// Finds the primary. It remembers a Cluster's nodes, as those in the config may be the ones that fail.
#[derive(Default)]
pub(in crate::store) struct PrimaryFinder {
    cluster: Vec<Address>,
}

impl PrimaryFinder {
    /// Returns the primary that holds `key`, and a connection to it. The URLs are tried in turn.
    pub async fn find(
        &mut self,
        config: &RedisConfig,
        key: &str,
    ) -> Result<(Node, MultiplexedConnection), StoreError> {
        let mut failure = unavailable("redis.url is empty");
        let Some(first) = config.url.iter().next() else { return Err(failure) };
        if let Some(sentinel) = &config.sentinel {
            let primary = Sentinels::new(sentinel, &config.tls).primary().await?;
            return Node::open_primary(config, first, primary, key).await;
        }

        let mut candidates: Vec<_> =
            config.url.iter().map(|url| (url, address_of(url, REDIS_PORT))).collect();
        for address in &self.cluster {
            if candidates.iter().all(|(_, known)| known != address) {
                candidates.push((first, address.clone()));
            }
        }
        for (url, address) in candidates {
            match Node::open_primary(config, url, address, key).await {
                Ok((node, mut connection)) => {
                    self.cluster = cluster_nodes(&mut connection).await.unwrap_or_default();
                    return Ok((node, connection));
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

/// Lists the nodes of the Cluster. This fails on a Redis that is not a Cluster.
async fn cluster_nodes(connection: &mut MultiplexedConnection) -> RedisResult<Vec<Address>> {
    // A range of slots is its two ends and then its nodes; a node begins with its host and port.
    let ranges: Vec<Vec<Value>> =
        redis::cmd("CLUSTER").arg("SLOTS").query_async(connection).await?;
    let address = |node: &Value| match node.as_sequence()? {
        [host, port, ..] => from_redis_value_ref(host).ok().zip(from_redis_value_ref(port).ok()),
        _ => None,
    };
    Ok(ranges.iter().flatten().filter_map(address).collect())
}

pub(in crate::store) struct Subscription {
    pub connection: MultiplexedConnection,
    pub messages: ChannelMessages,
    pub database: i64,
}

pub(in crate::store) struct ChannelMessages(mpsc::UnboundedReceiver<PushInfo>);

impl ChannelMessages {
    /// Waits for the next message. This is cancel safe.
    pub async fn next(&mut self) -> Result<Vec<u8>, StoreError> {
        while let Some(PushInfo { kind, mut data }) = self.0.recv().await {
            match (kind, data.pop()) {
                (PushKind::SMessage, Some(Value::BulkString(message))) => return Ok(message),
                (PushKind::Disconnection | PushKind::SUnsubscribe, _) => break,
                _ => {}
            }
        }
        Err(unavailable("the connection was closed"))
    }
}

/// The sentinels, with a connection to the last one that answered.
pub(in crate::store) struct Sentinels<'a> {
    config: &'a SentinelConfig,
    tls: &'a TlsConfig,
    connection: Option<MultiplexedConnection>,
}

impl<'a> Sentinels<'a> {
    pub fn new(config: &'a SentinelConfig, tls: &'a TlsConfig) -> Self {
        Self { config, tls, connection: None }
    }

    pub async fn primary(&mut self) -> Result<Address, StoreError> {
        if let Some(connection) = self.connection.take()
            && let Ok(address) = self.ask(connection).await
        {
            return Ok(address);
        }
        let mut failure = unavailable("redis.sentinel.url is empty");
        for url in self.config.url.iter() {
            let (address, password) =
                (address_of(url, SENTINEL_PORT), self.config.read_password()?);
            let node = Node::new(url, address, url.host(), password, self.tls)?;
            let asked = async {
                self.ask(node.connect(AsyncConnectionConfig::new(), SENTINEL_TIMEOUT).await?).await
            };
            match asked.await {
                Ok(address) => return Ok(address),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Whether the sentinel that has just answered reaches enough others to rule out a failover that it
    /// knows nothing of. If our user may not ask this, the sentinel is believed.
    pub async fn has_quorum(&mut self) -> bool {
        let Some(connection) = &mut self.connection else { return false };
        let mut check = redis::cmd("SENTINEL");
        let checked = check.arg("CKQUORUM").arg(&self.config.name).exec_async(connection).await;
        checked.err().is_none_or(|error| error.code() == Some("NOPERM"))
    }

    async fn ask(&mut self, mut connection: MultiplexedConnection) -> Result<Address, StoreError> {
        let name = &self.config.name;
        let mut command = redis::cmd("SENTINEL");
        command.arg("GET-MASTER-ADDR-BY-NAME").arg(name);
        let address: Option<Address> = command.query_async(&mut connection).await?;
        self.connection = Some(connection);
        address.ok_or_else(|| {
            unavailable(format_args!(
                "Sentinel knows no primary named {name:?}; check redis.sentinel.name"
            ))
        })
    }
}
