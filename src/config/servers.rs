//! The `[amqp]` and `[redis]` sections, which say how to connect to RabbitMQ and Redis.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smart_default::SmartDefault;

use super::secret::read_file;
use super::values::{OneOrMany, impl_config_value};
use super::{Period, Secret, SecretUrl, UnreadableCredentialFile};

#[derive(Clone, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AmqpConfig {
    /// An amqp:// or amqps:// URL, or a list of a cluster's nodes.
    #[default(OneOrMany::of_default("amqp://guest:guest@127.0.0.1:5672/%2f"))]
    pub url: OneOrMany<SecretUrl>,
    /// Replaces the URL's password; any character may stand in it as it is.
    pub password: Option<Secret>,
    /// A file that holds the password. It is read again for each connection.
    pub password_file: Option<PathBuf>,
    pub tls: TlsConfig,
    /// The broker's `consumer_timeout`: how long it lets a delivery go without an ack.
    #[default(Period::seconds(30 * 60))]
    pub ack_timeout: Period,
    /// The broker's management API, as http(s)://host:15672, which shows its policies. Unless this
    /// URL has a login, that of `url` is used.
    pub management_url: Option<SecretUrl>,
}

#[derive(Clone, SmartDefault, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RedisConfig {
    /// A redis:// or rediss:// URL, or a list of a Cluster's nodes.
    #[default(OneOrMany::of_default("redis://127.0.0.1:6379"))]
    pub url: OneOrMany<SecretUrl>,
    /// Replaces the URL's password; any character may stand in it as it is.
    pub password: Option<Secret>,
    /// A file that holds the password. It is read again for each connection.
    pub password_file: Option<PathBuf>,
    pub tls: TlsConfig,
    /// Asks Sentinel for the primary's address, in place of the one in `url`.
    pub sentinel: Option<SentinelConfig>,
    /// With "auto", a job is acked once every Redis replica that is online has its commit. With a
    /// number, that many must have a grant or a commit before it counts.
    #[default(WaitForReplicas::Auto)]
    pub wait_for_replicas: WaitForReplicas,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum WaitForReplicas {
    Auto,
    Count(u8),
}

impl_config_value!(WaitForReplicas, ["string", "integer"]);

impl FromStr for WaitForReplicas {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "auto" => Ok(Self::Auto),
            count => count.parse().map(Self::Count).map_err(|_| {
                format!(
                    "{text:?} is not a number of replicas; write \"auto\" or a number from 0 to 255"
                )
            }),
        }
    }
}

impl fmt::Display for WaitForReplicas {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::Count(count) => count.fmt(formatter),
        }
    }
}

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SentinelConfig {
    /// The name under which the sentinels know the primary.
    pub name: String,
    /// The sentinels' URLs.
    pub url: OneOrMany<SecretUrl>,
    /// The sentinels' own password.
    pub password: Option<Secret>,
    /// A file that holds it.
    pub password_file: Option<PathBuf>,
}

impl AmqpConfig {
    pub fn read_password(&self) -> Result<Option<Secret>, UnreadableCredentialFile> {
        Secret::read(&self.password, &self.password_file)
    }
}

impl RedisConfig {
    pub fn read_password(&self) -> Result<Option<Secret>, UnreadableCredentialFile> {
        Secret::read(&self.password, &self.password_file)
    }
}

impl SentinelConfig {
    pub fn read_password(&self) -> Result<Option<Secret>, UnreadableCredentialFile> {
        Secret::read(&self.password, &self.password_file)
    }
}

/// PEM files for a URL whose scheme asks for TLS.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TlsConfig {
    /// A private certificate authority to trust.
    pub ca_file: Option<PathBuf>,
    /// The client's certificate chain.
    pub cert_file: Option<PathBuf>,
    /// The client's private key.
    pub key_file: Option<PathBuf>,
}

/// What is checked of a server's certificate.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verification {
    Nothing,
    /// A trusted authority has issued the certificate, for whatever name.
    Authority,
    AuthorityAndName,
}

impl TlsConfig {
    pub fn read_ca(&self) -> Result<Option<String>, UnreadableCredentialFile> {
        self.ca_file.as_deref().map(read_file).transpose()
    }

    /// Reads the client's certificate chain and its key.
    pub fn read_identity(&self) -> Result<Option<(String, String)>, UnreadableCredentialFile> {
        let (Some(cert), Some(key)) = (&self.cert_file, &self.key_file) else { return Ok(None) };
        Ok(Some((read_file(cert)?, read_file(key)?)))
    }
}
