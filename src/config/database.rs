//! The `[databases]` section, which says how to connect to a PostgreSQL in which jobs commit or are sent.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DatabaseUrl, Secret, TlsConfig, UnreadableCredentialFile, Verification};

#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct DatabaseConfig {
    /// A postgres:// URL, or keywords as in "host=db dbname=shop". It means what it does to libpq.
    pub url: DatabaseUrl,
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

    /// The PEM files that the `tls` table names, or else the URL.
    pub fn tls_files(&self) -> TlsConfig {
        // In `sslrootcert`, "system" names the system's authorities, which are the default.
        let in_url = |name| self.url.get(name).filter(|&file| file != "system").map(PathBuf::from);
        let TlsConfig { ca_file, cert_file, key_file } = self.tls.clone();
        TlsConfig {
            ca_file: ca_file.or(in_url("sslrootcert")),
            cert_file: cert_file.or(in_url("sslcert")),
            key_file: key_file.or(in_url("sslkey")),
        }
    }

    /// The URL's `sslmode`. A `tls` table or the system's authorities ask for more than libpq's default.
    fn ssl_mode(&self) -> &str {
        let expects_tls =
            self.tls != TlsConfig::default() || self.url.get("sslrootcert") == Some("system");
        match self.url.get("sslmode") {
            None | Some("prefer" | "allow") if expects_tls => "verify-full",
            mode => mode.unwrap_or("prefer"),
        }
    }

    pub fn tls_use(&self) -> TlsUse {
        match self.ssl_mode() {
            "disable" => TlsUse::Never,
            "allow" => TlsUse::IfNeeded,
            "prefer" => TlsUse::Preferred,
            _ => TlsUse::Always,
        }
    }

    pub fn verification(&self) -> Verification {
        match (self.ssl_mode(), self.tls_files().ca_file) {
            ("verify-full", _) => Verification::AuthorityAndName,
            (_, Some(_)) => Verification::Authority,
            // Anybody can get a certificate from a public authority, so only the name then proves anything.
            ("verify-ca", None) => Verification::AuthorityAndName,
            _ if self.url.get("sslrootcert") == Some("system") => Verification::AuthorityAndName,
            _ => Verification::Nothing,
        }
    }
}

/// When a connection to a database has TLS.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TlsUse {
    Never,
    /// Plain text is tried first.
    IfNeeded,
    /// TLS is tried first.
    Preferred,
    Always,
}
