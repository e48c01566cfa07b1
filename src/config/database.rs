//! The `[databases]` section, which says how to connect to a PostgreSQL in which jobs commit.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Secret, SecretUrl, TlsConfig, UnreadableCredentialFile};

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct DatabaseConfig {
    /// A postgres:// URL. With `?sslmode=verify-full` the connection has TLS.
    pub url: SecretUrl,
    /// Replaces the URL's password; any character may stand in it as it is.
    pub password: Option<Secret>,
    /// A file that holds the password. It is read again for each connection.
    pub password_file: Option<PathBuf>,
    #[serde(default)]
    pub tls: TlsConfig,
}

impl DatabaseConfig {
    pub fn read_password(&self) -> Result<Option<Secret>, UnreadableCredentialFile> {
        Secret::read(&self.password, &self.password_file)
    }

    pub(super) fn ssl_mode(&self) -> Option<String> {
        let modes = self.url.expose().query_pairs().filter(|(name, _)| name == "sslmode");
        modes.last().map(|(_, mode)| mode.into_owned())
    }

    pub fn tls_mode(&self) -> TlsMode {
        match self.ssl_mode().as_deref() {
            Some("disable") => TlsMode::Off,
            None | Some("prefer") if self.tls == TlsConfig::default() => TlsMode::Preferred,
            _ => TlsMode::Verified,
        }
    }
}

/// What a database's `sslmode` and `tls` table ask for.
#[derive(Clone, Copy)]
pub(crate) enum TlsMode {
    Off,
    /// The connection uses TLS with any certificate if the server offers it, and otherwise plain text,
    /// as in libpq.
    Preferred,
    /// The connection must use TLS, and the server's certificate and name are verified.
    Verified,
}
